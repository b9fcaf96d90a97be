/* The plainest transfers, without Python: `.to(device)`, `.cpu()` and `.item()`. Each function's first
 * argument is the general kernel, which gets every other call, and all of them while a listener watches. */
#include "device.h"
#include "trace/inspect.h"
#include <string.h>

static PyObject *the_device, *unnumbered_device, *cpu;
static PyObject *neutral_options; /* a tuple of the values that ask for no change */
static PyObject *device_name, *dtype_name, *is_neg_name, *clone_name;

/* False, without an exception, unless it is a tensor with elements that DLPack and the IR describe fully. */
static bool read_plain(PyObject *object, wk_tensor *tensor, wk_window *window) {
    if (wk_trace_is_watched() || !wk_is_plain_tensor(object)) return false;
    PyObject *is_negated = PyObject_CallMethodObjArgs(object, is_neg_name, NULL);
    bool is_plain = is_negated == Py_False && wk_tensor_read(object, tensor) && tensor->data &&
                    wk_tensor_window(tensor, window) && wk_shape_count(&window->shape) > 0;
    Py_XDECREF(is_negated);
    if (!is_plain) PyErr_Clear();
    return is_plain;
}

static bool is_neutral(PyObject *value) {
    for (Py_ssize_t i = 0; i < Py_SIZE(neutral_options); i++)
        if (value == PyTuple_GetItem(neutral_options, i)) return true;
    return false;
}

/* The target among the options of `_to_copy`, if they change nothing else. */
static PyObject *sole_target(PyObject *source, PyObject *options) {
    PyObject *name, *value, *target = PyDict_GetItem(options, device_name);
    PyObject *dtype = PyObject_GetAttr(source, dtype_name);
    if (!dtype) PyErr_Clear();
    for (Py_ssize_t position = 0; target && PyDict_Next(options, &position, &name, &value);)
        if (value != target && value != dtype && !is_neutral(value)) target = NULL;
    Py_XDECREF(dtype);
    return target;
}

static bool is_same(PyObject *a, PyObject *b) { return PyObject_RichCompareBool(a, b, Py_EQ) == 1; }

/* This and the next two give NULL without an exception for what they leave to the general kernel. */
static PyObject *upload(const wk_tensor *tensor, wk_window *window) {
    window->address = 0;
    wk_map map = wk_window_map(window);
    if (!wk_map_is_dense(&window->shape, &map)) return NULL;
    PyObject *result = wk_device_tensor_new(window, 0);
    wk_trace_error error;
    if (!result || wk_trace_fill(window, tensor->data, NULL, NULL, &error) == WK_OK) return result;
    Py_DECREF(result);
    return wk_device_raise(&error);
}

static void end_loan(void *loan) { wk_loan_end(loan); }

/* The result is a clone, as a storage from DLPack cannot be resized. */
static PyObject *download(wk_tensor *tensor, const wk_window *window) {
    wk_trace_error error;
    wk_loan *loan;
    wk_map layout, wanted = wk_window_map(window);
    if (wk_trace_peek(window, &loan, &tensor->data, &layout, &error) != WK_OK) return wk_device_raise(&error);
    wanted.offset = 0;
    if (!wk_map_equal(&window->shape, &layout, &wanted)) {
        wk_loan_end(loan);
        return NULL;
    }
    *tensor = (wk_tensor){tensor->data,        WK_DEVICE_CPU,  0, window->shape.rank, tensor->element,
                          window->shape.sizes, window->strides};
    PyObject *lent = wk_tensor_wrap(tensor, end_loan, loan);
    PyObject *result = lent ? PyObject_CallMethodObjArgs(lent, clone_name, NULL) : NULL;
    Py_XDECREF(lent);
    return result;
}

static PyObject *read_number(const wk_window *window) {
    if (window->dtype == WK_F16 || window->dtype == WK_BF16) return NULL;
    wk_trace_error error;
    wk_loan *loan;
    wk_map layout;
    void *data;
    if (wk_trace_peek(window, &loan, &data, &layout, &error) != WK_OK) return wk_device_raise(&error);
    union {
        uint8_t u8;
        int8_t i8;
        int16_t i16;
        int32_t i32;
        int64_t i64;
        float f32;
        double f64;
    } element = {0};
    memcpy(&element, data, (size_t)wk_dtype_size(window->dtype));
    wk_loan_end(loan);
    switch (window->dtype) {
    case WK_BOOL: return PyBool_FromLong(element.u8);
    case WK_U8: return PyLong_FromLong(element.u8);
    case WK_I8: return PyLong_FromLong(element.i8);
    case WK_I16: return PyLong_FromLong(element.i16);
    case WK_I32: return PyLong_FromLong(element.i32);
    case WK_I64: return PyLong_FromLongLong(element.i64);
    case WK_F32: return PyFloat_FromDouble(element.f32);
    default: return PyFloat_FromDouble(element.f64);
    }
}

static PyObject *to_copy(PyObject *Py_UNUSED(module), PyObject *args, PyObject *options) {
    PyObject *general, *source, *result = NULL;
    if (!PyArg_UnpackTuple(args, "device_to_copy", 2, 2, &general, &source)) return NULL;
    wk_tensor tensor;
    wk_window window;
    PyObject *target = options && read_plain(source, &tensor, &window) ? sole_target(source, options) : NULL;
    if (target && tensor.device_type == WK_DEVICE_EXTENSION && is_same(target, cpu))
        result = download(&tensor, &window);
    else if (target && tensor.device_type == WK_DEVICE_CPU &&
             (is_same(target, the_device) || is_same(target, unnumbered_device)))
        result = upload(&tensor, &window);
    if (result || PyErr_Occurred()) return result;
    PyObject *rest = PyTuple_Pack(1, source);
    result = rest ? PyObject_Call(general, rest, options) : NULL;
    Py_XDECREF(rest);
    return result;
}

static PyObject *item(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *general, *source, *result = NULL;
    if (!PyArg_UnpackTuple(args, "device_item", 2, 2, &general, &source)) return NULL;
    wk_tensor tensor;
    wk_window window;
    if (read_plain(source, &tensor, &window) && wk_shape_count(&window.shape) == 1)
        result = read_number(&window);
    return result || PyErr_Occurred() ? result : PyObject_CallFunctionObjArgs(general, source, NULL);
}

static PyObject *start_shortcuts(PyObject *Py_UNUSED(module), PyObject *args) {
    if (!PyArg_ParseTuple(args, "OOOO!", &the_device, &unnumbered_device, &cpu, &PyTuple_Type,
                          &neutral_options))
        return NULL;
    Py_INCREF(args); /* keeps them for good */
    device_name = PyUnicode_InternFromString("device");
    dtype_name = PyUnicode_InternFromString("dtype");
    is_neg_name = PyUnicode_InternFromString("is_neg");
    clone_name = PyUnicode_InternFromString("clone");
    return device_name && dtype_name && is_neg_name && clone_name ? Py_NewRef(Py_None) : NULL;
}

PyMethodDef wk_py_shortcut_functions[] = {
    {"device_start_shortcuts", start_shortcuts, METH_VARARGS, NULL},
    {"device_to_copy", (PyCFunction)(void (*)(void))to_copy, METH_VARARGS | METH_KEYWORDS, NULL},
    {"device_item", item, METH_VARARGS, NULL},
    {0},
};
