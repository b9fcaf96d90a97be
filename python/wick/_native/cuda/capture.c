/* What recording a call as a CUDA graph needs: its signature, a stream, and _native.CudaReport. */
#include "../host.h"
#include "binding.h"
#include <string.h>

_Thread_local wk_cuda_report *wk_py_watching_report;

/* 0 if no recording can stand for a call with this argument, and -1 with an exception. */
static int spell(wk_key *key, PyObject *object, int device, bool moves) {
    if (!wk_is_tensor(object)) {
        wk_host_value value;
        if (!PyLong_CheckExact(object) && !PyFloat_CheckExact(object) && !PyBool_Check(object)) return 0;
        if (!wk_py_host()->read((void **)&object, false, NULL, &value)) return -1;
        wk_key_append(key, (int64_t[]){~(int64_t)value.dtype, value.number.integer}, 2);
        return 1;
    }
    wk_tensor tensor;
    if (!wk_tensor_peek(object, &tensor)) return PyErr_Clear(), 0;
    const bool is_scalar =
        tensor.device_type == WK_DEVICE_CPU && tensor.rank == 0 && tensor.element.bits <= 64;
    if (!is_scalar && (tensor.device_type != WK_DEVICE_CUDA || tensor.device_index != device)) return 0;
    if (!tensor.data && wk_tensor_bytes(&tensor)) return 0;
    int64_t place = moves ? (intptr_t)tensor.data % WK_CUDA_ALIGNMENT : (intptr_t)tensor.data;
    if (is_scalar) place = 0, memcpy(&place, tensor.data, (size_t)wk_element_size(tensor.element));
    wk_key_append(
        key,
        (int64_t[]){tensor.rank << 17 | tensor.element.kind << 9 | tensor.element.bits << 1 | is_scalar,
                    place},
        2);
    if (tensor.rank)
        wk_key_append(key, tensor.sizes, tensor.rank), wk_key_append(key, tensor.strides, tensor.rank);
    return 1;
}

static PyObject *signature(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *arguments;
    int device, outcome = 1;
    const char *moves;
    Py_ssize_t count;
    void *stream;
    if (!PyArg_ParseTuple(args, "O!iy#", &PyList_Type, &arguments, &device, &moves, &count) ||
        !wk_py_host() || !wk_current_stream(device, &stream))
        return NULL;
    if (count != PyList_Size(arguments))
        return PyErr_Format(PyExc_ValueError, "expected a flag for each argument");
    wk_key key;
    wk_key_start(&key);
    wk_key_add(&key, (intptr_t)stream);
    wk_key_add(&key, wk_settings_epoch());
    for (Py_ssize_t i = 0; outcome > 0 && i < count; i++)
        outcome = spell(&key, PyList_GetItem(arguments, i), device, moves[i]);
    PyObject *answer =
        outcome < 0 ? NULL
        : !outcome || key.incomplete
            ? Py_NewRef(Py_None)
            : PyBytes_FromStringAndSize((const char *)key.words, (Py_ssize_t)sizeof *key.words * key.count);
    wk_key_free(&key);
    return answer;
}

static PyObject *new_stream(PyObject *Py_UNUSED(module), PyObject *args) {
    int device;
    void *stream;
    wk_error error;
    if (!PyArg_ParseTuple(args, "i", &device)) return NULL;
    return wk_cuda_new_stream(device, &stream, &error) == WK_OK ? PyLong_FromVoidPtr(stream)
                                                                : wk_py_raise(&error);
}

typedef struct {
    PyObject ob_base;
    wk_cuda_report *report;
} report_object;

static wk_cuda_report *report_of(PyObject *self) { return ((report_object *)self)->report; }

static PyObject *report_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    int device;
    wk_error error;
    if (!PyArg_ParseTuple(args, "i", &device)) return NULL;
    PyObject *self = PyType_GenericAlloc(type, 0);
    if (!self || wk_cuda_report_take(device, &((report_object *)self)->report, &error) == WK_OK) return self;
    Py_DECREF(self);
    return wk_py_raise(&error);
}

static void report_dealloc(PyObject *self) {
    if (report_of(self)) wk_cuda_report_give(report_of(self));
    wk_py_free_instance(self);
}

static PyObject *call_watched(PyObject *self, PyObject *callee) {
    wk_cuda_report *outer = wk_py_watching_report;
    wk_py_watching_report = report_of(self);
    PyObject *answer = PyObject_CallNoArgs(callee);
    wk_py_watching_report = outer;
    return answer;
}

static PyObject *is_used(PyObject *self, PyObject *Py_UNUSED(args)) {
    return PyBool_FromLong(wk_cuda_report_is_used(report_of(self)));
}

static PyObject *clear(PyObject *self, PyObject *Py_UNUSED(args)) {
    return PyBool_FromLong(wk_cuda_report_clear(report_of(self)));
}

int wk_py_add_cuda_capture(PyObject *module) {
    static PyMethodDef functions[] = {{"cuda_signature", signature, METH_VARARGS, NULL},
                                      {"cuda_new_stream", new_stream, METH_VARARGS, NULL},
                                      {0}};
    static PyMethodDef methods[] = {{"call", call_watched, METH_O, NULL},
                                    {"is_used", is_used, METH_NOARGS, NULL},
                                    {"clear", clear, METH_NOARGS, NULL},
                                    {0}};
    static PyType_Slot slots[] = {
        {Py_tp_new, report_new}, {Py_tp_dealloc, report_dealloc}, {Py_tp_methods, methods}, {0}};
    static PyType_Spec spec = {"wick._native.CudaReport", sizeof(report_object), 0, Py_TPFLAGS_DEFAULT,
                               slots};
    if (wk_py_add_type(module, &spec) < 0 ||
        PyModule_AddIntConstant(module, "CUDA_ALIGNMENT", WK_CUDA_ALIGNMENT) < 0)
        return -1;
    return PyModule_AddFunctions(module, functions);
}
