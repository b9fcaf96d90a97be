/* The functions through which Python runs or drops pending work, and moves the generator. */
#include "device.h"

/* Lists the addresses of the device tensors that have elements. Returns their count, or -1. */
static int list_addresses(PyObject *objects, wk_address *addresses) {
    int count = 0;
    for (Py_ssize_t i = 0; i < PyTuple_Size(objects); i++) {
        PyObject *object = PyTuple_GetItem(objects, i);
        wk_tensor tensor;
        if (!wk_is_tensor(object)) continue;
        if (!wk_tensor_read(object, &tensor)) return -1;
        if (tensor.device_type == WK_DEVICE_EXTENSION && tensor.data)
            addresses[count++] = (wk_address)tensor.data;
    }
    return count;
}

static PyObject *compute(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *objects;
    int flat;
    if (!PyArg_ParseTuple(args, "O!p", &PyTuple_Type, &objects, &flat)) return NULL;
    wk_address *addresses = wk_alloc_array((size_t)PyTuple_Size(objects), sizeof(wk_address));
    if (!addresses) return PyErr_NoMemory();
    int count = list_addresses(objects, addresses);
    wk_trace_error error;
    PyObject *result =
        count < 0 ? NULL : wk_device_none_or_raise(wk_trace_compute(addresses, count, flat, &error), &error);
    wk_free(addresses);
    return result;
}

static PyObject *sync_all(PyObject *Py_UNUSED(module), PyObject *args) {
    long long update = 0;
    if (!PyArg_ParseTuple(args, "|L", &update)) return NULL;
    wk_trace_error error;
    return wk_device_none_or_raise(wk_trace_sync(update, &error), &error);
}

static PyObject *start_piece(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    wk_trace_start_piece();
    Py_RETURN_NONE;
}

static PyObject *make_checks(PyObject *Py_UNUSED(module), PyObject *all) {
    wk_trace_error error;
    return wk_device_none_or_raise(wk_trace_make_checks(all == Py_True, &error), &error);
}

static PyObject *now(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    return PyLong_FromLongLong(wk_trace_now());
}

static PyObject *drop_since(PyObject *Py_UNUSED(module), PyObject *args) {
    long long time;
    if (!PyArg_ParseTuple(args, "L", &time)) return NULL;
    wk_trace_drop_since(time);
    Py_RETURN_NONE;
}

static PyObject *take_orphans(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    return PyLong_FromLongLong(wk_trace_take_orphans());
}

static PyObject *reads_may_fail(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    return PyBool_FromLong(wk_trace_reads_may_fail());
}

static PyObject *pending(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    return PyLong_FromLong(wk_trace_pending_count());
}

static PyObject *advance_generator(PyObject *Py_UNUSED(module), PyObject *args) {
    long long count;
    if (!PyArg_ParseTuple(args, "L", &count)) return NULL;
    wk_generator old = wk_trace_exchange_generator(NULL, count);
    return wk_py_int_tuple((const int64_t[]){old.seed, old.offset}, 2);
}

static PyObject *set_generator(PyObject *Py_UNUSED(module), PyObject *args) {
    unsigned long long seed, offset; /* "K" wraps, as PyTorch does with negative seeds */
    if (!PyArg_ParseTuple(args, "KK", &seed, &offset)) return NULL;
    wk_trace_exchange_generator(&(wk_generator){(int64_t)seed, (int64_t)offset}, 0);
    Py_RETURN_NONE;
}

PyMethodDef wk_py_barrier_functions[] = {
    {"device_compute", compute, METH_VARARGS, NULL},
    {"device_sync", sync_all, METH_VARARGS, NULL},
    {"device_start_piece", start_piece, METH_NOARGS, NULL},
    {"device_make_checks", make_checks, METH_O, NULL},
    {"device_now", now, METH_NOARGS, NULL},
    {"device_drop_since", drop_since, METH_VARARGS, NULL},
    {"device_take_orphans", take_orphans, METH_NOARGS, NULL},
    {"device_reads_may_fail", reads_may_fail, METH_NOARGS, NULL},
    {"device_pending", pending, METH_NOARGS, NULL},
    {"device_advance_generator", advance_generator, METH_VARARGS, NULL},
    {"device_set_generator", set_generator, METH_VARARGS, NULL},
    {0},
};
