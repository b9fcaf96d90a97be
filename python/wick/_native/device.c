/* The device's hooks and errors, tensors on new storages, and moving memory to and from CPU tensors. */
#include "device.h"

#include "base/numbers.h"
#include <string.h>

/* PyTorch's kernels take no more dimensions than this. */
#define MOST_DIMENSIONS 64

wk_device_hooks wk_device;

void wk_device_recover(void) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyObject *result = PyObject_CallNoArgs(wk_device.recover);
    if (!result) wk_py_raise_later(); /* such as Ctrl-C, which must not be lost */
    Py_XDECREF(result);
    PyErr_Restore(type, value, traceback);
}

PyObject *wk_device_raise(const wk_trace_error *error) {
    wk_status status = error->error.status;
    if (status == WK_BAD_VALUE ? error->occasion != WK_MET_AT_CALL
                               : status == WK_NO_MEMORY || status == WK_INTERNAL)
        wk_device_recover();
    if (status != WK_BAD_VALUE) return wk_py_raise(&error->error);
    const wk_failure *failure = &error->failure;
    double real;
    memcpy(&real, &failure->value, sizeof real);
    PyObject *value = failure->is_real ? PyFloat_FromDouble(real) : PyLong_FromLongLong(failure->value);
    PyObject *exception = PyObject_CallFunction(wk_device.describe_failure, "LNi", (long long)failure->tag,
                                                value, error->occasion == WK_MET_AT_USE);
    if (exception) PyErr_SetObject((PyObject *)Py_TYPE(exception), exception);
    Py_XDECREF(exception);
    return NULL;
}

PyObject *wk_device_none_or_raise(wk_status status, const wk_trace_error *error) {
    return status == WK_OK ? Py_NewRef(Py_None) : wk_device_raise(error);
}

static void *pause_python(int *threads) {
    PyObject *count = PyObject_CallNoArgs(wk_device.get_num_threads);
    *threads = count ? (int)PyLong_AsLong(count) : 1;
    Py_XDECREF(count);
    PyErr_Clear();
    return wk_py_pause();
}

static void resume_python(void *paused) { wk_py_resume(paused); }

static PyObject *start(PyObject *Py_UNUSED(module), PyObject *args) {
    wk_device_hooks given;
    if (!PyArg_ParseTuple(args, "OOOOOO!O!", &given.get_num_threads, &given.get_default_dtype,
                          &given.describe_failure, &given.recover, &given.draw_seed, &PyType_Type,
                          &given.generator_type, &PyTuple_Type, &given.constant_types) ||
        !wk_dlpack_load())
        return NULL;
    if (!wk_device.get_num_threads) wk_trace_start(&(wk_host){pause_python, resume_python});
    Py_INCREF(args); /* keeps the hooks for good */
    wk_device = given;
    Py_RETURN_NONE;
}

bool wk_tensor_window(const wk_tensor *tensor, wk_window *window) {
    if (tensor->rank > WK_MAX_RANK || !wk_element_dtype(tensor->element, &window->dtype)) return false;
    window->address = (wk_address)tensor->data;
    window->shape = (wk_shape){.rank = tensor->rank};
    for (int d = 0; d < tensor->rank; d++) {
        window->shape.sizes[d] = tensor->sizes[d];
        window->strides[d] = tensor->strides[d];
    }
    return true;
}

bool wk_parts_window(const wk_tensor *tensor, wk_window *window) {
    if (tensor->rank >= WK_MAX_RANK || !wk_element_part(tensor->element, &window->dtype)) return false;
    window->address = (wk_address)tensor->data;
    window->shape = (wk_shape){tensor->rank + 1, {2}};
    window->strides[0] = 1;
    for (int d = 0; d < tensor->rank; d++) {
        window->shape.sizes[d + 1] = tensor->sizes[d];
        window->strides[d + 1] = 2 * tensor->strides[d];
    }
    return true;
}

/* The bytes from a tensor's first element to the end of its last; the most there can be if that overflows. */
static uint64_t extent_of(const wk_tensor *tensor) {
    uint64_t elements = 1, step, bytes;
    bool overflows = false;
    for (int d = 0; d < tensor->rank; d++) {
        if (tensor->sizes[d] == 0) return 0;
        overflows |= __builtin_mul_overflow(tensor->sizes[d] - 1, tensor->strides[d], &step);
        overflows |= __builtin_add_overflow(elements, step, &elements);
    }
    overflows |= __builtin_mul_overflow(elements, wk_element_size(tensor->element), &bytes);
    return overflows ? UINT64_MAX : bytes;
}

static void release_storage(void *storage) { wk_storage_release(storage); }

/* A device tensor on a new storage, with the dtype and geometry of `like`. */
static PyObject *new_tensor(const wk_tensor *like, int device_index, wk_address *address) {
    wk_trace_error error;
    wk_storage *storage;
    if (wk_storage_new(extent_of(like), &storage, address, &error) != WK_OK) return wk_device_raise(&error);
    wk_tensor tensor = *like;
    tensor.data = (void *)*address; // NOLINT(performance-no-int-to-ptr): never dereferenced
    tensor.device_type = WK_DEVICE_EXTENSION;
    tensor.device_index = device_index;
    return wk_tensor_wrap(&tensor, release_storage, storage);
}

static wk_tensor cpu_tensor(void *data, const wk_window *like, const int64_t *strides) {
    return (wk_tensor){
        data, WK_DEVICE_CPU, 0, like->shape.rank, wk_dtype_element(like->dtype), like->shape.sizes, strides};
}

PyObject *wk_device_tensor_new(wk_window *window, int device_index) {
    wk_tensor like = cpu_tensor(NULL, window, window->strides);
    return new_tensor(&like, device_index, &window->address);
}

PyObject *wk_device_complex_new(wk_window *parts, int device_index) {
    int64_t strides[WK_MAX_RANK];
    wk_tensor like = {.rank = parts->shape.rank - 1,
                      .element = wk_complex_element(parts->dtype),
                      .sizes = parts->shape.sizes + 1,
                      .strides = strides};
    for (int d = 0; d < like.rank; d++) strides[d] = parts->strides[d + 1] / 2;
    return new_tensor(&like, device_index, &parts->address);
}

static PyObject *empty(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *sample, *size_list, *stride_list;
    wk_tensor like;
    int device_index;
    int64_t sizes[MOST_DIMENSIONS], strides[MOST_DIMENSIONS] = {0};
    if (!PyArg_ParseTuple(args, "OOOi", &sample, &size_list, &stride_list, &device_index) ||
        !wk_tensor_read(sample, &like))
        return NULL;
    like.rank = wk_py_read_ints(size_list, sizes, MOST_DIMENSIONS);
    if (like.rank < 0 || wk_py_read_ints(stride_list, strides, MOST_DIMENSIONS) < 0) return NULL;
    like.sizes = sizes;
    like.strides = strides;
    return new_tensor(&like, device_index, &(wk_address){0});
}

static void release_object(void *object) {
    if (!Py_IsInitialized()) return;
    PyGILState_STATE state = PyGILState_Ensure();
    Py_DECREF((PyObject *)object);
    PyGILState_Release(state);
}

static PyObject *upload(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *source;
    int take_over, device_index;
    wk_tensor tensor;
    if (!PyArg_ParseTuple(args, "Opi", &source, &take_over, &device_index) ||
        !wk_tensor_read(source, &tensor))
        return NULL;
    if (tensor.device_type != WK_DEVICE_CPU) return PyErr_Format(PyExc_TypeError, "expected a CPU tensor");

    /* What the IR cannot describe is moved as plain bytes. */
    wk_window window;
    int64_t bytes = (int64_t)extent_of(&tensor);
    bool described = wk_tensor_window(&tensor, &window) || wk_parts_window(&tensor, &window);
    window.address = 0;
    wk_map map = described ? wk_window_map(&window) : (wk_map){0};
    if (!described || !wk_map_is_dense(&window.shape, &map))
        window = (wk_window){.dtype = WK_U8, .shape = {1, {bytes}}, .strides = {1}};

    PyObject *result = new_tensor(&tensor, device_index, &window.address);
    if (!result || bytes == 0) return result;
    wk_trace_error error;
    if (wk_trace_fill(&window, tensor.data, take_over ? release_object : NULL,
                      take_over ? Py_NewRef(source) : NULL, &error) == WK_OK)
        return result;
    Py_DECREF(result);
    return wk_device_raise(&error);
}

static void end_loan(void *loan) { wk_loan_end(loan); }

static PyObject *lend(PyObject *Py_UNUSED(module), PyObject *args) {
    unsigned long long address;
    int writable;
    if (!PyArg_ParseTuple(args, "Kp", &address, &writable)) return NULL;
    wk_trace_error error;
    wk_loan *loan;
    void *data;
    uint64_t bytes;
    if (wk_trace_lend(address, writable, &loan, &data, &bytes, &error) != WK_OK)
        return wk_device_raise(&error);
    wk_window window = {.dtype = WK_U8, .shape = {1, {(int64_t)bytes}}, .strides = {1}};
    wk_tensor tensor = cpu_tensor(data, &window, window.strides);
    return wk_tensor_wrap(&tensor, end_loan, loan);
}

static PyObject *peek(PyObject *Py_UNUSED(module), PyObject *object) {
    wk_tensor tensor;
    wk_window window;
    if (!wk_tensor_read(object, &tensor)) return NULL;
    if (!tensor.data || !wk_tensor_window(&tensor, &window)) Py_RETURN_NONE;
    wk_trace_error error;
    wk_loan *loan;
    void *data;
    wk_map layout;
    if (wk_trace_peek(&window, &loan, &data, &layout, &error) != WK_OK) return wk_device_raise(&error);
    tensor = cpu_tensor(data, &window, layout.strides);
    return wk_tensor_wrap(&tensor, end_loan, loan);
}

static PyObject *copy_storage(PyObject *Py_UNUSED(module), PyObject *args) {
    unsigned long long destination, source;
    if (!PyArg_ParseTuple(args, "KK", &destination, &source)) return NULL;
    wk_trace_error error;
    return wk_device_none_or_raise(wk_trace_copy_storage(destination, source, &error), &error);
}

static PyObject *set_precision(PyObject *Py_UNUSED(module), PyObject *args) {
    unsigned long long address;
    unsigned char precision;
    int may_be_rounded;
    const char *importance;
    Py_ssize_t bytes;
    if (!PyArg_ParseTuple(args, "Kbpy#", &address, &precision, &may_be_rounded, &importance, &bytes))
        return NULL;
    if (precision > WK_INT8_OPERANDS) return PyErr_Format(PyExc_ValueError, "there is no such precision");
    wk_trace_error error;
    const wk_weight_marks marks = {precision, may_be_rounded, (const float *)importance,
                                   bytes / (int)sizeof(float)};
    return wk_device_none_or_raise(wk_trace_set_precision(address, &marks, &error), &error);
}

static PyObject *get_precision(PyObject *Py_UNUSED(module), PyObject *args) {
    unsigned long long address;
    if (!PyArg_ParseTuple(args, "K", &address)) return NULL;
    wk_trace_error error;
    wk_weight_marks marks;
    wk_status status = wk_trace_get_precision(address, &marks, &error);
    if (status != WK_OK) return wk_device_none_or_raise(status, &error);
    return Py_BuildValue("iNN", marks.precision, PyBool_FromLong(marks.may_be_rounded),
                         PyBool_FromLong(marks.channels));
}

PyMethodDef wk_py_device_functions[] = {
    {"device_start", start, METH_VARARGS, NULL},
    {"device_empty", empty, METH_VARARGS, NULL},
    {"device_upload", upload, METH_VARARGS, NULL},
    {"device_lend", lend, METH_VARARGS, NULL},
    {"device_peek", peek, METH_O, NULL},
    {"device_copy_storage", copy_storage, METH_VARARGS, NULL},
    {"device_set_precision", set_precision, METH_VARARGS, NULL},
    {"device_get_precision", get_precision, METH_VARARGS, NULL},
    {0},
};
