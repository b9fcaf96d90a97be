/* Reading a call's arguments into leaves and a signature, without running any Python code. */
#include "device_arguments.h"

#include "base/numbers.h"
#include <string.h>

/* The words that open each part of a signature. */
enum {
    SEQUENCE,
    KEYWORD,
    CONSTANT,
    GENERATOR,
    BOOLEAN,
    INTEGER,
    REAL,
    TENSOR,
    CPU_SCALAR,
    COMPLEX,
    COMPLEX_TENSOR
};

static bool is_sequence(PyObject *object) { return PyList_CheckExact(object) || PyTuple_CheckExact(object); }

static Py_ssize_t length_of(PyObject *sequence) { return Py_SIZE(sequence); }

static PyObject *item_of(PyObject *sequence, Py_ssize_t index) {
    return PyList_CheckExact(sequence) ? PyList_GetItem(sequence, index) : PyTuple_GetItem(sequence, index);
}

static Py_ssize_t count_leaves(PyObject *object) {
    if (!is_sequence(object)) return PyComplex_CheckExact(object) ? 2 : 1;
    Py_ssize_t count = 0;
    for (Py_ssize_t i = 0; i < length_of(object); i++) count += count_leaves(item_of(object, i));
    return count;
}

/* Equal constants are all named by the address of the first one seen, which is kept for good. */
static int add_constant(wk_key *signature, int64_t kind, PyObject *object) {
    static PyObject *constants;
    if (!constants) constants = PyDict_New();
    if (!constants) return -1;
    PyObject *first = PyDict_GetItemWithError(constants, object);
    if (!first && (PyErr_Occurred() || PyDict_SetItem(constants, object, object) < 0)) return -1;
    wk_key_add(signature, kind);
    wk_key_add(signature, (int64_t)(first ? first : object));
    return 1;
}

static bool is_constant(PyObject *object) {
    for (Py_ssize_t i = 0; i < length_of(wk_device.constant_types); i++)
        if ((PyObject *)Py_TYPE(object) == PyTuple_GetItem(wk_device.constant_types, i)) return true;
    return false;
}

static bool has_loose_stride(const wk_tensor *tensor) {
    if (tensor->rank == 0 || tensor->sizes[0] != 1 || tensor->strides[0] <= 1) return false;
    for (int d = 1; d < tensor->rank; d++)
        if (tensor->strides[0] <= tensor->strides[d] * wk_max(tensor->sizes[d], 1)) return false;
    return true;
}

/* DLPack does not show the conjugate bit. */
static int read_complex_tensor(wk_leaf *leaf, const wk_tensor *tensor, wk_key *signature) {
    if (tensor->device_type != WK_DEVICE_EXTENSION || !wk_parts_window(tensor, &leaf->window)) return 0;
    PyObject *is_conjugate = PyObject_CallMethod(leaf->object, "is_conj", NULL);
    int outcome = is_conjugate ? is_conjugate == Py_False : -1;
    Py_XDECREF(is_conjugate);
    leaf->kind = WK_LEAF_TENSOR;
    wk_key_append(signature,
                  (int64_t[]){COMPLEX_TENSOR, tensor->device_index, leaf->window.dtype, tensor->rank}, 4);
    wk_key_append(signature, tensor->sizes, tensor->rank);
    wk_key_append(signature, tensor->strides, tensor->rank);
    return outcome;
}

/* It is two leaves, one for each part. */
static int read_complex_number(wk_arguments *arguments, PyObject *object) {
    wk_leaf *parts = &arguments->leaves[arguments->count];
    parts[0] = parts[1] = (wk_leaf){.object = object, .kind = WK_LEAF_REAL};
    parts[0].real = PyComplex_RealAsDouble(object);
    parts[1].real = PyComplex_ImagAsDouble(object);
    arguments->count += 2;
    wk_key_add(&arguments->signature, COMPLEX);
    return 1;
}

static int read_tensor(wk_leaf *leaf, wk_key *signature) {
    wk_tensor tensor;
    wk_window *window = &leaf->window;
    if (!wk_tensor_read(leaf->object, &tensor)) {
        PyErr_Clear(); /* a sparse or meta tensor */
        return 0;
    }
    if (!wk_tensor_window(&tensor, window)) return read_complex_tensor(leaf, &tensor, signature);
    if (tensor.device_type == WK_DEVICE_EXTENSION) {
        leaf->kind = WK_LEAF_TENSOR;
    } else if (tensor.device_type == WK_DEVICE_CPU && tensor.rank == 0 && tensor.data) {
        leaf->kind = WK_LEAF_CPU_SCALAR;
        memcpy(&leaf->integer, tensor.data, (size_t)wk_dtype_size(window->dtype));
    } else {
        return 0;
    }
    wk_key_add(signature, leaf->kind == WK_LEAF_TENSOR ? TENSOR : CPU_SCALAR);
    unsigned loose = leaf->has_loose_stride = has_loose_stride(&tensor);
    wk_key_add(signature,
               (int64_t)tensor.device_index << 17 | loose << 16 | window->dtype << 8 | (unsigned)tensor.rank);
    wk_key_append(signature, tensor.sizes, tensor.rank);
    wk_key_append(signature, tensor.strides + loose, tensor.rank - (int)loose);
    return 1;
}

static int read_leaf(wk_arguments *arguments, PyObject *object) {
    wk_key *signature = &arguments->signature;
    wk_leaf *leaf = &arguments->leaves[arguments->count++];
    leaf->object = object;
    leaf->kind = WK_LEAF_CONSTANT;
    leaf->integer = 0;
    leaf->has_loose_stride = false;
    if (wk_is_tensor(object)) return read_tensor(leaf, signature);
    if (PyLong_Check(object)) {
        int overflow;
        leaf->kind = WK_LEAF_INTEGER;
        leaf->integer = PyLong_AsLongLongAndOverflow(object, &overflow);
        wk_key_add(signature, PyBool_Check(object) ? BOOLEAN : INTEGER);
        return !overflow;
    }
    if (PyFloat_Check(object)) {
        leaf->kind = WK_LEAF_REAL;
        leaf->real = PyFloat_AsDouble(object);
        wk_key_add(signature, REAL);
        return 1;
    }
    if (is_constant(object)) return add_constant(signature, CONSTANT, object);
    if (!PyObject_TypeCheck(object, (PyTypeObject *)wk_device.generator_type)) return 0;
    arguments->generator = object;
    wk_key_add(signature, GENERATOR);
    return 1;
}

static int read_tree(wk_arguments *arguments, PyObject *object) {
    if (PyComplex_CheckExact(object)) return read_complex_number(arguments, object);
    if (!is_sequence(object)) return read_leaf(arguments, object);
    wk_key_add(&arguments->signature, SEQUENCE);
    wk_key_add(&arguments->signature, length_of(object));
    int outcome = 1;
    for (Py_ssize_t i = 0; outcome == 1 && i < length_of(object); i++)
        outcome = read_tree(arguments, item_of(object, i));
    return outcome;
}

int wk_arguments_read(wk_arguments *arguments, PyObject *args, PyObject *kwargs) {
    PyObject *name, *value;
    Py_ssize_t count = count_leaves(args), position = 0;
    while (kwargs && PyDict_Next(kwargs, &position, &name, &value)) count += count_leaves(value);

    wk_key_start(&arguments->signature);
    arguments->count = 0;
    arguments->generator = NULL;
    arguments->leaves = count <= WK_COUNT_OF(arguments->first_leaves)
                            ? arguments->first_leaves
                            : wk_alloc(sizeof(wk_leaf) * (size_t)count);
    if (!arguments->leaves) {
        PyErr_NoMemory();
        return -1;
    }
    int outcome = read_tree(arguments, args);
    position = 0;
    while (outcome == 1 && kwargs && PyDict_Next(kwargs, &position, &name, &value)) {
        outcome = add_constant(&arguments->signature, KEYWORD, name);
        if (outcome == 1) outcome = read_tree(arguments, value);
    }
    return outcome;
}

void wk_arguments_free(wk_arguments *arguments) {
    if (arguments->leaves != arguments->first_leaves) wk_free(arguments->leaves);
    wk_key_free(&arguments->signature);
}
