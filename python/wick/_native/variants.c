/* _native.Variants: what one segment has been specialised into, for each set of shapes that it has met.
 *
 * All segments keep their variants in one table that is bounded in bytes. A key holds the tensors' shapes and
 * strides. Which numbers shape a program is known only after lowering, so a segment remembers the patterns
 * that it has met, one byte for each argument: a key also holds each marked number's value, and each marked
 * tensor's identity. The rare variants that differ in something else share an entry. */
#include "call.h"

#include "base/memo.h"
#include "signature.h"

enum { MOST_IN_AN_ENTRY = 4 };

typedef struct {
    PyObject ob_base;
    int64_t serial;
    int result_count;
    PyObject *specialize; /* arguments -> (variant, pattern, bytes) */
    PyObject *patterns;   /* a list of bytes */
    PyObject *last;       /* tried first, and kept whatever the table drops; may be NULL */
} variants;

static PyTypeObject *variants_type;

/* Freeing a variant may run Python code, which must not meet the table halfway through a change. */
static PyObject *dropped;

static void drop_entry(void *entry) {
    if (PyList_Append(dropped, entry) < 0) PyErr_Clear();
    Py_DECREF((PyObject *)entry);
}

static void free_dropped(void) { (void)PyList_SetSlice(dropped, 0, PY_SSIZE_T_MAX, NULL); }

/* An item is a tuple of (variant, bytes), the newest first. The GIL guards the table. */
static wk_memo table = {.byte_limit = WK_PROGRAM_CACHE_BYTES, .drop = drop_entry};

typedef struct {
    PyObject *const *arguments;
    int count;
    PyObject **results;
} call;

static bool spell(wk_key *key, const variants *self, const call *given, PyObject *pattern) {
    const char *marked = PyBytes_AsString(pattern);
    wk_key_start(key);
    wk_key_add(key, self->serial);
    for (int i = 0; i < given->count; i++) {
        PyObject *argument = given->arguments[i];
        wk_tensor tensor;
        wk_number number = {0};
        if (!wk_is_tensor(argument)) {
            if (marked[i]) (void)wk_number_read(argument, &number);
            wk_key_add(key, number.integer);
        } else if (marked[i]) {
            wk_key_add(key, (int64_t)argument);
        } else if (wk_tensor_peek(argument, &tensor)) {
            wk_key_append(key, tensor.sizes, tensor.rank);
            for (int axis = 0; axis < tensor.rank; axis++)
                if (tensor.sizes[axis] > 1) wk_key_add(key, tensor.strides[axis]);
        } else {
            return false;
        }
    }
    return true;
}

static int take_results(const variants *self, PyObject *answer, PyObject **results) {
    if (answer == Py_None) return 0;
    if (!PyTuple_Check(answer) || PyTuple_Size(answer) != self->result_count)
        return PyErr_Format(PyExc_TypeError, "expected a tuple of %d results", self->result_count), -1;
    for (int i = 0; i < self->result_count; i++) results[i] = Py_NewRef(PyTuple_GetItem(answer, i));
    return 1;
}

static int run_python(const variants *self, PyObject *variant, const call *given) {
    PyObject *arguments = wk_py_tuple(given->arguments, given->count);
    PyObject *answer = arguments ? PyObject_CallFunctionObjArgs(variant, arguments, NULL) : NULL;
    int outcome = answer ? take_results(self, answer, given->results) : -1;
    Py_XDECREF(arguments);
    Py_XDECREF(answer);
    return outcome;
}

/* The functions below answer as wk_executable_run does. */

static int try_variant(variants *self, PyObject *variant, const call *given) {
    Py_INCREF(variant);
    int outcome = wk_executable_result_count(variant) == self->result_count
                      ? wk_executable_run(variant, given->arguments, given->count, given->results)
                      : run_python(self, variant, given);
    if (outcome == 1) {
        PyObject *before = self->last;
        self->last = variant;
        variant = before;
    }
    Py_XDECREF(variant);
    return outcome;
}

static int try_pattern(variants *self, PyObject *pattern, const call *given) {
    wk_key key;
    int outcome = spell(&key, self, given, pattern) ? 0 : -1;
    PyObject *entry = outcome == 0 ? Py_XNewRef(wk_memo_find(&table, &key)) : NULL;
    wk_key_free(&key);
    for (Py_ssize_t i = 0; entry && outcome == 0 && i < PyTuple_Size(entry); i++)
        outcome = try_variant(self, PyTuple_GetItem(PyTuple_GetItem(entry, i), 0), given);
    Py_XDECREF(entry);
    return outcome;
}

static bool store(const wk_key *key, PyObject *variant, Py_ssize_t bytes) {
    PyObject *newest = Py_BuildValue("(On)", variant, bytes);
    if (!newest) return false;
    PyObject *old = Py_XNewRef(wk_memo_find(&table, key)), *members[MOST_IN_AN_ENTRY] = {newest};
    int count = 1;
    for (; old && count < MOST_IN_AN_ENTRY && count <= PyTuple_Size(old); count++) {
        members[count] = PyTuple_GetItem(old, count - 1);
        bytes += PyLong_AsSsize_t(PyTuple_GetItem(members[count], 1));
    }
    PyObject *entry = wk_py_tuple(members, count);
    if (entry) (void)wk_memo_store(&table, key, entry, (size_t)bytes);
    Py_DECREF(newest);
    Py_XDECREF(old);
    free_dropped();
    return entry != NULL;
}

static bool remember(variants *self, const call *given, PyObject *variant, PyObject *pattern,
                     Py_ssize_t bytes) {
    if (PyBytes_Size(pattern) != given->count)
        return PyErr_SetString(PyExc_ValueError, "a pattern needs one byte for each argument"), false;
    int known = PySequence_Contains(self->patterns, pattern);
    if (known < 0 || (!known && PyList_Append(self->patterns, pattern) < 0)) return false;
    wk_key key;
    bool stored = spell(&key, self, given, pattern) && store(&key, variant, bytes);
    wk_key_free(&key);
    return stored;
}

static int try_new_variant(variants *self, const call *given) {
    PyObject *arguments = wk_py_tuple(given->arguments, given->count), *variant, *pattern;
    PyObject *answer = arguments ? PyObject_CallFunctionObjArgs(self->specialize, arguments, NULL) : NULL;
    Py_ssize_t bytes;
    bool is_made = answer && PyArg_ParseTuple(answer, "OSn", &variant, &pattern, &bytes) &&
                   remember(self, given, variant, pattern, bytes);
    int outcome = is_made ? try_variant(self, variant, given) : -1;
    if (outcome == 0)
        PyErr_SetString(PyExc_RuntimeError, "wick: an argument changed while it was compiled for");
    Py_XDECREF(arguments);
    Py_XDECREF(answer);
    return outcome;
}

bool wk_variants_run(PyObject *object, PyObject *const *arguments, int count, PyObject **results) {
    variants *self = (variants *)object;
    const call given = {arguments, count, results};
    int outcome = self->last ? try_variant(self, self->last, &given) : 0;
    for (Py_ssize_t i = 0; outcome == 0 && i < PyList_Size(self->patterns); i++)
        outcome = try_pattern(self, PyList_GetItem(self->patterns, i), &given);
    if (outcome == 0) outcome = try_new_variant(self, &given);
    return outcome == 1;
}

int wk_variants_result_count(PyObject *object) {
    return Py_TYPE(object) == variants_type ? ((const variants *)object)->result_count : -1;
}

static PyObject *variants_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    static int64_t serials;
    PyObject *specialize;
    int result_count;
    if (!PyArg_ParseTuple(arguments, "Oi", &specialize, &result_count) || !wk_dlpack_load()) return NULL;
    variants *self = (variants *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->serial = serials++;
    self->result_count = result_count;
    self->specialize = Py_NewRef(specialize);
    self->patterns = PyList_New(0);
    if (!self->patterns) Py_CLEAR(self);
    return (PyObject *)self;
}

static void variants_dealloc(PyObject *object) {
    variants *self = (variants *)object;
    Py_DECREF(self->specialize);
    Py_XDECREF(self->patterns);
    Py_XDECREF(self->last);
    wk_py_free_instance(object);
}

static PyObject *variant_bytes(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    return PyLong_FromSize_t(table.bytes);
}

static PyObject *limit_variants(PyObject *Py_UNUSED(module), PyObject *number) {
    size_t before = table.byte_limit, limit = PyLong_AsSize_t(number);
    if (PyErr_Occurred()) return NULL;
    wk_memo_clear(&table);
    table.byte_limit = limit;
    free_dropped();
    return PyLong_FromSize_t(before);
}

int wk_py_add_variants(PyObject *module) {
    static PyMethodDef functions[] = {{"variant_bytes", variant_bytes, METH_NOARGS, NULL},
                                      {"limit_variants", limit_variants, METH_O, NULL},
                                      {0}};
    static PyType_Slot slots[] = {{Py_tp_new, variants_new}, {Py_tp_dealloc, variants_dealloc}, {0}};
    static PyType_Spec spec = {"wick._native.Variants", sizeof(variants), 0, Py_TPFLAGS_DEFAULT, slots};
    dropped = PyList_New(0);
    variants_type = dropped ? (PyTypeObject *)PyType_FromSpec(&spec) : NULL;
    if (!variants_type || PyModule_AddType(module, variants_type) < 0) return -1;
    return PyModule_AddFunctions(module, functions);
}
