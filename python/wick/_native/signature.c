/* _native.Signature and _native.overlap. */
#include "signature.h"

#include "call.h"
#include <stdlib.h>
#include <string.h>

typedef enum { TENSOR, FIXED_NUMBER, BOUNDED_NUMBER, ANY_NUMBER } parameter_kind;

typedef struct {
    parameter_kind kind;
    bool written;
    union {
        struct {
            int32_t device_type, rank;
            wk_element_type element;
            size_t bytes; /* from the first element to the end of the last */
            const int64_t *sizes, *strides;
        };
        struct {
            const PyTypeObject *type;
            wk_number value;
            double low, high;
        };
    };
} parameter;

typedef struct {
    PyObject ob_base;
    int count;
    bool writes;
    parameter *parameters;
    int64_t *dimensions; /* every tensor's sizes and strides, side by side: a call reads them in order */
} signature;

static PyTypeObject *signature_type;

/* Overlap */

typedef struct {
    uintptr_t start, end;
    bool written;
} span;

static int compare_starts(const void *first, const void *second) {
    const span *a = first, *b = second;
    return (a->start > b->start) - (a->start < b->start);
}

/* Whether a written span meets any other. */
static bool spans_conflict(span *spans, size_t count) {
    qsort(spans, count, sizeof *spans, compare_starts);
    uintptr_t end_of_any = 0, end_of_written = 0;
    for (const span *next = spans; next < spans + count; next++) {
        if (next->start == next->end) continue;
        if (next->start < (next->written ? end_of_any : end_of_written)) return true;
        if (next->end > end_of_any) end_of_any = next->end;
        if (next->written) end_of_written = next->end;
    }
    return false;
}

static bool inputs_conflict(const signature *self, const wk_argument *inputs, int count, span *spans) {
    size_t span_count = 0;
    for (int i = 0; i < count; i++) {
        const parameter *expected = &self->parameters[i];
        uintptr_t start = (uintptr_t)inputs[i].data;
        if (expected->kind == TENSOR)
            spans[span_count++] = (span){start, start + expected->bytes, expected->written};
    }
    return spans_conflict(spans, span_count);
}

static bool read_spans(PyObject *arguments, PyObject *written, span *spans) {
    for (Py_ssize_t i = 0; i < PyTuple_Size(arguments); i++) {
        PyObject *object = PyTuple_GetItem(arguments, i), *flag = PyTuple_GetItem(written, i);
        wk_tensor tensor;
        if (!flag) return false;
        if (!wk_is_tensor(object)) continue;
        if (!wk_tensor_peek(object, &tensor)) return false;
        uintptr_t start = (uintptr_t)tensor.data;
        spans[i] = (span){start, start + wk_tensor_bytes(&tensor), flag == Py_True};
    }
    return true;
}

static PyObject *overlap(PyObject *Py_UNUSED(module), PyObject *pair) {
    PyObject *arguments, *written;
    if (!PyArg_ParseTuple(pair, "O!O!", &PyTuple_Type, &arguments, &PyTuple_Type, &written)) return NULL;
    if (!wk_dlpack_load()) return NULL;
    size_t count = (size_t)PyTuple_Size(arguments);
    span *spans = wk_alloc_array(count, sizeof *spans);
    if (!spans) return PyErr_NoMemory();
    PyObject *result =
        read_spans(arguments, written, spans) ? PyBool_FromLong(spans_conflict(spans, count)) : NULL;
    wk_free(spans);
    return result;
}

/* Matching */

bool wk_number_read(PyObject *object, wk_number *number) {
    int overflow = 0;
    number->integer = 0;
    if (PyBool_Check(object))
        number->flag = object == Py_True;
    else if (PyLong_Check(object))
        number->integer = PyLong_AsLongLongAndOverflow(object, &overflow);
    else if (PyFloat_Check(object))
        number->real = PyFloat_AsDouble(object);
    else
        return false;
    return !overflow;
}

static bool number_matches(const parameter *expected, PyObject *object, wk_number *number) {
    if (Py_TYPE(object) != expected->type || !wk_number_read(object, number)) return false;
    /* Bits are compared, so that NaN matches itself and -0.0 does not match 0.0. */
    if (expected->kind == FIXED_NUMBER) return number->integer == expected->value.integer;
    if (expected->kind == ANY_NUMBER) return true;
    double value = PyFloat_AsDouble(object);
    return expected->low <= value && value <= expected->high;
}

static bool tensor_matches(const parameter *expected, const wk_tensor *tensor) {
    if (tensor->rank != expected->rank || tensor->device_type != expected->device_type ||
        memcmp(&tensor->element, &expected->element, sizeof tensor->element) != 0)
        return false;
    for (int axis = 0; axis < tensor->rank; axis++) {
        if (tensor->sizes[axis] != expected->sizes[axis]) return false;
        if (tensor->strides[axis] != expected->strides[axis] && tensor->sizes[axis] > 1) return false;
    }
    return tensor->data || expected->bytes == 0;
}

static int bind_tensor(const parameter *expected, PyObject *object, PyObject *cache, wk_argument *input) {
    wk_tensor tensor;
    if (cache != Py_None) return wk_pack_cache_for(cache, object, input);
    if (!wk_is_tensor(object)) return 0;
    if (!(expected->written ? wk_tensor_read : wk_tensor_peek)(object, &tensor)) return -1;
    *input = (wk_argument){.data = tensor.data};
    return tensor_matches(expected, &tensor);
}

size_t wk_signature_bytes(PyObject *object) {
    return (size_t)((const signature *)object)->count * (sizeof(parameter) + sizeof(int64_t[2][WK_MAX_RANK]));
}

size_t wk_signature_room(PyObject *object) {
    return (size_t)((const signature *)object)->count *
           (sizeof(wk_argument) + sizeof(wk_number) + sizeof(span));
}

int wk_signature_bind(PyObject *object, PyObject *const *arguments, int count, PyObject *packs,
                      wk_argument *room) {
    const signature *self = (const signature *)object;
    wk_argument *inputs = room;
    wk_number *numbers = (wk_number *)(inputs + self->count);
    if (count > self->count) return 0;
    for (int i = 0; i < count; i++) {
        const parameter *expected = &self->parameters[i];
        PyObject *argument = arguments[i];
        if (expected->kind == TENSOR) {
            PyObject *cache = packs ? PyTuple_GetItem(packs, i) : Py_None;
            int bound = cache ? bind_tensor(expected, argument, cache, &inputs[i]) : -1;
            if (bound != 1) return bound;
        } else {
            if (!number_matches(expected, argument, &numbers[i])) return 0;
            inputs[i] = (wk_argument){.data = &numbers[i]};
        }
    }
    return !self->writes || !inputs_conflict(self, inputs, count, (span *)(numbers + self->count));
}

int wk_signature_count(PyObject *object) {
    if (Py_TYPE(object) == signature_type) return ((const signature *)object)->count;
    PyErr_SetString(PyExc_TypeError, "expected a Signature");
    return -1;
}

PyObject *wk_signature_matches(PyObject *self, PyObject *arguments, PyObject *packs) {
    PyObject **items = wk_py_items(arguments, 0);
    wk_argument *room = items ? wk_alloc(wk_signature_room(self)) : NULL;
    if (items && !room) PyErr_NoMemory();
    int bound = room ? wk_signature_bind(self, items, (int)PyTuple_Size(arguments), packs, room) : -1;
    wk_free((void *)items);
    wk_free(room);
    return bound < 0 ? NULL : PyBool_FromLong(bound);
}

static PyObject *signature_matches(PyObject *self, PyObject *arguments) {
    return wk_signature_matches(self, arguments, NULL);
}

/* Construction */

static bool describe_tensor(PyObject *example, parameter *result, int64_t **free_dimensions) {
    wk_tensor tensor;
    if (!wk_tensor_peek(example, &tensor)) return false;
    if (tensor.rank > WK_MAX_RANK) return PyErr_SetString(PyExc_ValueError, "too many dimensions"), false;
    int64_t *sizes = *free_dimensions, *strides = sizes + tensor.rank;
    *free_dimensions = strides + tensor.rank;
    for (int axis = 0; axis < tensor.rank; axis++) {
        sizes[axis] = tensor.sizes[axis];
        strides[axis] = tensor.strides[axis];
    }
    result->kind = TENSOR;
    result->device_type = tensor.device_type;
    result->rank = tensor.rank;
    result->element = tensor.element;
    result->bytes = wk_tensor_bytes(&tensor);
    result->sizes = sizes;
    result->strides = strides;
    if (tensor.data || result->bytes == 0) return true;
    PyErr_SetString(PyExc_RuntimeError, "wick: a tensor has elements, but its storage has no memory");
    return false;
}

static bool describe_number(PyObject *example, PyObject *limits, parameter *result) {
    if (!wk_number_read(example, &result->value)) {
        PyErr_Format(PyExc_TypeError, "wick: expected a tensor or a number of 64 bits, not %R", example);
        return false;
    }
    result->type = Py_TYPE(example);
    if (limits == Py_None)
        result->kind = FIXED_NUMBER;
    else
        result->kind = PyTuple_Size(limits) == 0 ? ANY_NUMBER : BOUNDED_NUMBER;
    return result->kind != BOUNDED_NUMBER || PyArg_ParseTuple(limits, "dd", &result->low, &result->high);
}

static bool describe(signature *self, PyObject *examples, PyObject *limits, PyObject *written) {
    self->count = (int)PyTuple_Size(examples);
    self->parameters = wk_alloc_array((size_t)self->count, sizeof *self->parameters);
    self->dimensions = wk_alloc_array((size_t)self->count, sizeof(int64_t[2][WK_MAX_RANK]));
    if (!self->parameters || !self->dimensions) return PyErr_NoMemory(), false;
    int64_t *free_dimensions = self->dimensions;
    for (int i = 0; i < self->count; i++) {
        PyObject *example = PyTuple_GetItem(examples, i);
        parameter *result = &self->parameters[i];
        bool described = wk_is_tensor(example) ? describe_tensor(example, result, &free_dimensions)
                                               : describe_number(example, PyTuple_GetItem(limits, i), result);
        if (!described) return false;
        result->written = PyTuple_GetItem(written, i) == Py_True;
        self->writes |= result->written;
    }
    return true;
}

static PyObject *signature_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    PyObject *examples, *limits, *written;
    if (!PyArg_ParseTuple(arguments, "O!O!O!", &PyTuple_Type, &examples, &PyTuple_Type, &limits,
                          &PyTuple_Type, &written))
        return NULL;
    if (PyTuple_Size(limits) != PyTuple_Size(examples) || PyTuple_Size(written) != PyTuple_Size(examples))
        return PyErr_Format(PyExc_ValueError, "expected three tuples of one length");
    PyObject *self = wk_dlpack_load() ? PyType_GenericAlloc(type, 0) : NULL;
    if (self && !describe((signature *)self, examples, limits, written)) Py_CLEAR(self);
    return self;
}

static void signature_dealloc(PyObject *self) {
    wk_free(((signature *)self)->parameters);
    wk_free(((signature *)self)->dimensions);
    wk_py_free_instance(self);
}

int wk_py_add_signature(PyObject *module) {
    static PyMethodDef functions[] = {{"overlap", overlap, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL}};
    static PyMethodDef methods[] = {{"matches", signature_matches, METH_O, NULL}, {NULL, NULL, 0, NULL}};
    static PyType_Slot slots[] = {
        {Py_tp_new, signature_new}, {Py_tp_dealloc, signature_dealloc}, {Py_tp_methods, methods}, {0, NULL}};
    static PyType_Spec spec = {"wick._native.Signature", sizeof(signature), 0, Py_TPFLAGS_DEFAULT, slots};
    signature_type = (PyTypeObject *)PyType_FromSpec(&spec);
    if (!signature_type || PyModule_AddType(module, signature_type) < 0) return -1;
    return PyModule_AddFunctions(module, functions);
}
