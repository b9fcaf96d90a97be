/* _native.Weight: the packed forms of one frozen tensor, and the means to tell that it is unchanged.
 * _compile/watch.py says how writes come to show. */
#include "host.h"

#include "base/memory.h"
#include "base/numbers.h"
#include "ir/formats.h"
#include <string.h>

enum { LANES = 4, BLOCK_BYTES = LANES * sizeof(uint64_t), SAMPLES = 8 };

typedef enum {
    WATCHED,  /* any write disarms its storage; only then are its bytes compared */
    SAMPLED,  /* its version counter and a few of its bytes are compared */
    COMPARED, /* all of its bytes are */
    CHANGED,  /* for good: the packs may be of any state in between */
} check;

typedef struct {
    PyObject ob_base;
    wk_handle handle;
    check check;
    PyObject *tensor; /* only compared: the cache must not keep a weight alive */
    wk_tensor layout;
    int64_t sizes[WK_MAX_RANK], strides[WK_MAX_RANK];
    size_t bytes;
    PyObject *alarms; /* a list whose one item is replaced when the storage may have been written */
    PyObject *alarm_seen, *is_armed, *arm;
    int64_t version;
    uint64_t digest;
} frozen_weight;

static PyTypeObject *frozen_weight_type;
static PyObject *version_name;

static void hash_block(uint64_t hashes[LANES], const char *block) {
    uint64_t words[LANES];
    memcpy(words, block, sizeof words);
    for (int lane = 0; lane < LANES; lane++) hashes[lane] = wk_hash(hashes[lane], words[lane]);
}

static uint64_t digest_of(const frozen_weight *self) {
    const char *data = self->layout.data;
    size_t blocks = self->bytes / BLOCK_BYTES, rest = self->bytes % BLOCK_BYTES;
    uint64_t hashes[LANES] = {0}, digest = 0;
    if (self->check == SAMPLED) {
        /* Each sample has a part to itself, and its own place there, so that they lie in different columns.
         */
        size_t part = blocks / SAMPLES;
        for (size_t i = 0; i < SAMPLES; i++)
            hash_block(hashes, data + (i * part + (uint32_t)wk_hash(0, i) % part) * BLOCK_BYTES);
    } else {
        for (size_t i = 0; i < blocks; i++) hash_block(hashes, data + i * BLOCK_BYTES);
        for (size_t i = self->bytes - rest; i < self->bytes; i++) digest = wk_hash(digest, (uint8_t)data[i]);
    }
    for (int lane = 0; lane < LANES; lane++) digest = wk_hash(digest, hashes[lane]);
    return digest;
}

/* -1, with an exception, for a tensor without a counter. */
static int64_t version_of(PyObject *tensor) {
    PyObject *number = PyObject_GetAttr(tensor, version_name);
    int64_t version = number ? PyLong_AsLongLong(number) : -1;
    Py_XDECREF(number);
    return version;
}

/* The functions below answer 1, 0, or -1 with an exception. */

static int ask(PyObject *question, PyObject *tensor) {
    PyObject *answer = PyObject_CallFunctionObjArgs(question, tensor, NULL);
    int outcome = answer ? answer == Py_True : -1;
    Py_XDECREF(answer);
    return outcome;
}

static bool take_alarm(frozen_weight *self) {
    PyObject *latest = PyList_GetItem(self->alarms, 0), *seen = self->alarm_seen;
    if (latest == seen) return false;
    self->alarm_seen = Py_XNewRef(latest);
    Py_XDECREF(seen);
    return true;
}

static int has_same_contents(frozen_weight *self, PyObject *object) {
    if (self->check == WATCHED) {
        int armed = ask(self->is_armed, object);
        if (armed == 0) armed = ask(self->arm, object);
        if (armed != 1) return armed;
        if (!take_alarm(self)) return 1;
    } else if (self->check == SAMPLED) {
        int64_t version = version_of(object);
        if (version < 0) return -1;
        if (version != self->version || take_alarm(self)) return 0;
    }
    return digest_of(self) == self->digest;
}

static bool has_same_layout(const wk_tensor *a, const wk_tensor *b) {
    if (a->data != b->data || a->rank != b->rank || memcmp(&a->element, &b->element, sizeof a->element) != 0)
        return false;
    for (int axis = 0; axis < a->rank; axis++)
        if (a->sizes[axis] != b->sizes[axis] || a->strides[axis] != b->strides[axis]) return false;
    return true;
}

int wk_py_weight_serves(PyObject *cache, PyObject *object, const wk_tensor *tensor, wk_argument *argument) {
    if (Py_TYPE(cache) != frozen_weight_type)
        return PyErr_SetString(PyExc_TypeError, "expected a Weight"), -1;
    frozen_weight *self = (frozen_weight *)cache;
    if (self->tensor != object || self->check == CHANGED || !has_same_layout(tensor, &self->layout)) return 0;
    int same = has_same_contents(self, object);
    if (same == 0) self->check = CHANGED;
    if (same == 1) *argument = (wk_argument){self->layout.data, &self->handle};
    return same;
}

static int choose_check(frozen_weight *self) {
    self->check = COMPARED;
    if (self->bytes <= (size_t)SAMPLES * BLOCK_BYTES) return 1;
    int armed = ask(self->arm, self->tensor);
    if (armed < 0) return -1;
    self->version = armed ? 0 : version_of(self->tensor);
    if (self->version < 0)
        PyErr_Clear();
    else
        self->check = armed ? WATCHED : SAMPLED;
    return 1;
}

static bool describe(frozen_weight *self) {
    wk_tensor *layout = &self->layout;
    if (!wk_tensor_peek(self->tensor, layout)) return false;
    if (layout->rank > WK_MAX_RANK) return PyErr_SetString(PyExc_ValueError, "too many dimensions"), false;
    for (int axis = 0; axis < layout->rank; axis++) {
        self->sizes[axis] = layout->sizes[axis];
        self->strides[axis] = layout->strides[axis];
    }
    layout->sizes = self->sizes;
    layout->strides = self->strides;
    self->bytes = layout->data ? wk_tensor_bytes(layout) : 0;
    if (choose_check(self) < 0) return false;
    (void)take_alarm(self);
    self->digest = digest_of(self);
    return true;
}

static bool keep_importance(wk_handle *handle, const char *floats, size_t bytes) {
    if (!bytes) return true;
    if (!(handle->importance = wk_alloc(bytes))) return PyErr_NoMemory(), false;
    memcpy(handle->importance, floats, bytes);
    handle->channels = (int64_t)(bytes / sizeof(float));
    return true;
}

static PyObject *frozen_weight_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    PyObject *object, *alarms, *is_armed, *arm;
    const char *importance;
    Py_ssize_t bytes;
    if (!PyArg_ParseTuple(arguments, "O(O!OO)y#", &object, &PyList_Type, &alarms, &is_armed, &arm,
                          &importance, &bytes))
        return NULL;
    frozen_weight *self = (frozen_weight *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->tensor = object;
    self->alarms = Py_XNewRef(alarms);
    self->is_armed = Py_XNewRef(is_armed);
    self->arm = Py_XNewRef(arm);
    if (!describe(self) || !keep_importance(&self->handle, importance, (size_t)bytes)) Py_CLEAR(self);
    return (PyObject *)self;
}

static void frozen_weight_dealloc(PyObject *object) {
    frozen_weight *self = (frozen_weight *)object;
    wk_handle_clear(&self->handle);
    wk_free(self->handle.importance);
    Py_XDECREF(self->alarms);
    Py_XDECREF(self->alarm_seen);
    Py_XDECREF(self->is_armed);
    Py_XDECREF(self->arm);
    wk_py_free_instance(object);
}

static PyObject *frozen_weight_serves(PyObject *self, PyObject *object) {
    wk_argument input;
    wk_tensor tensor;
    int serves = wk_tensor_peek(object, &tensor) ? wk_py_weight_serves(self, object, &tensor, &input) : -1;
    return serves < 0 ? NULL : PyBool_FromLong(serves);
}

static PyObject *peek_through(PyObject *Py_UNUSED(module), PyObject *means) {
    return wk_dlpack_peek_through(means) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *choose_format(PyObject *Py_UNUSED(module), PyObject *arguments) {
    int precision, is_table;
    long long columns, channels;
    if (!PyArg_ParseTuple(arguments, "iLLp", &precision, &columns, &channels, &is_table)) return NULL;
    wk_format format = wk_choose_format((wk_precision)precision, columns, channels, is_table);
    return format == WK_FORMAT_COUNT ? Py_NewRef(Py_None) : PyLong_FromLong(format);
}

static PyObject *filter_type(PyObject *Py_UNUSED(module), PyObject *arguments) {
    long long given[4 + WK_CONV_SIZE], *at = given;
    if (!PyArg_ParseTuple(arguments, "(LLLL)(LLLLLLL)", at, at + 1, at + 2, at + 3, at + 4, at + 5, at + 6,
                          at + 7, at + 8, at + 9, at + 10))
        return NULL;
    int64_t numbers[WK_COUNT_OF(given)];
    for (int i = 0; i < WK_COUNT_OF(given); i++) numbers[i] = given[i];
    if (numbers[4 + WK_CONV_GROUPS] < 1 || !wk_filter_gains(numbers, numbers + 4)) return Py_NewRef(Py_None);
    const wk_weight_type type = wk_filter_type(numbers);
    return Py_BuildValue("iLL", type.format, (long long)type.columns, (long long)type.channels);
}

int wk_py_add_weight(PyObject *module) {
    static PyMethodDef functions[] = {{"peek_through", peek_through, METH_O, NULL},
                                      {"choose_format", choose_format, METH_VARARGS, NULL},
                                      {"filter_type", filter_type, METH_VARARGS, NULL},
                                      {0}};
    static PyMethodDef methods[] = {{"serves", frozen_weight_serves, METH_O, NULL}, {NULL, NULL, 0, NULL}};
    static PyType_Slot slots[] = {{Py_tp_new, frozen_weight_new},
                                  {Py_tp_dealloc, frozen_weight_dealloc},
                                  {Py_tp_methods, methods},
                                  {0, NULL}};
    static PyType_Spec spec = {"wick._native.Weight", sizeof(frozen_weight), 0, Py_TPFLAGS_DEFAULT, slots};
    version_name = PyUnicode_InternFromString("_version");
    frozen_weight_type = version_name ? (PyTypeObject *)PyType_FromSpec(&spec) : NULL;
    if (!frozen_weight_type || PyModule_AddType(module, frozen_weight_type) < 0) return -1;
    if (PyModule_AddIntConstant(module, "CHANNELS_LAST", WK_CHANNELS_LAST) < 0 ||
        PyModule_AddIntConstant(module, "CHANNELS_NOT_LAST", WK_CHANNELS_NOT_LAST) < 0)
        return -1;
    return PyModule_AddFunctions(module, functions);
}
