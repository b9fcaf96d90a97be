/* The loops of a compiled function, whose bodies are functions too. */
#include "host.h"

#include "function/iteration.h"
#include <string.h>

static void release(void *object) { Py_XDECREF((PyObject *)object); }

static bool call(void *body, void *const *inputs, int count, void **outputs, int output_count) {
    return PyErr_CheckSignals() == 0 && wk_py_host()->call(body, inputs, count, outputs, output_count);
}

/* False for what only PyTorch can read. No tensor here has a negative or conjugate bit. */
static bool find_memory(PyObject *object, wk_tensor *tensor) {
    if (!wk_is_plain_tensor(object)) return false;
    if (wk_tensor_read(object, tensor)) return tensor->device_type == WK_DEVICE_CPU && tensor->data;
    PyErr_Clear();
    return false;
}

static bool is_true(void *object, bool *truth) {
    wk_tensor tensor;
    const bool is_byte = find_memory(object, &tensor) && wk_tensor_bytes(&tensor) == 1;
    const int answer = is_byte ? *(const char *)tensor.data != 0 : PyObject_IsTrue(object);
    *truth = answer > 0;
    return answer >= 0;
}

static void *row_of(void *array, int64_t row) {
    PyObject *index = PyLong_FromLongLong(row), *view = index ? PyObject_GetItem(array, index) : NULL;
    Py_XDECREF(index);
    return view;
}

static bool set_row(PyObject *array, int64_t row, PyObject *values) {
    PyObject *index = PyLong_FromLongLong(row);
    const bool is_set = index && PyObject_SetItem(array, index, values) == 0;
    Py_XDECREF(index);
    return is_set;
}

static bool lies_as_a_row(const wk_tensor *part, const wk_tensor *whole) {
    if (part->rank != whole->rank - 1 || memcmp(&part->element, &whole->element, sizeof part->element) != 0)
        return false;
    for (int d = 0; d < part->rank; d++)
        if (part->sizes[d] != whole->sizes[d + 1] ||
            (part->sizes[d] > 1 && part->strides[d] != whole->strides[d + 1]))
            return false;
    return true;
}

static PyObject *room_for_rows(PyObject *part, int64_t rows) {
    PyObject *first = Py_BuildValue("(L)", (long long)rows);
    PyObject *others = first ? PyObject_GetAttrString(part, "shape") : NULL;
    PyObject *shape = others ? PySequence_Concat(first, others) : NULL;
    Py_XDECREF(first);
    Py_XDECREF(others);
    return shape ? PyObject_CallMethod(part, "new_empty", "(N)", shape) : NULL;
}

/* Rows wait in a list while their number is not known. As in eager, only tensors are stacked. */
static bool stack(void **whole, int64_t rows, int64_t row, void *part) {
    if (!wk_is_tensor(part)) return true;
    if (!*whole && !(*whole = rows < 0 ? PyList_New(0) : room_for_rows(part, rows))) return false;
    if (rows < 0) return PyList_Append(*whole, part) == 0;
    wk_tensor from, to;
    if (!find_memory(part, &from) || !find_memory(*whole, &to) || !lies_as_a_row(&from, &to))
        return set_row(*whole, row, part);
    const size_t bytes = wk_tensor_bytes(&from);
    memcpy((char *)to.data + (size_t)row * bytes, from.data, bytes);
    return true;
}

static bool stack_list(void **result) {
    PyObject *list = *result;
    *result = NULL;
    bool has_stacked = true;
    for (Py_ssize_t row = 0; list && has_stacked && row < PyList_Size(list); row++)
        has_stacked = stack(result, PyList_Size(list), row, PyList_GetItem(list, row));
    Py_XDECREF(list);
    return has_stacked;
}

/* One block has the inputs, the results, the spare places, and then room for the arrays of a scan. */
static bool start(wk_iteration *self, PyObject *inputs) {
    static const wk_iteration_host host = {release, call, is_true, row_of, stack};
    const int count = self->input_count = (int)PyTuple_Size(inputs);
    if (self->carried < 0 || self->carried > count || self->carried > self->output_count)
        return PyErr_Format(PyExc_ValueError, "wick: a loop carries more than its body takes or gives");
    if (!wk_py_host()) return false;
    void **room = (void **)wk_alloc_array(2 * ((size_t)count + (size_t)self->output_count) + 1, sizeof *room);
    if (!room) return PyErr_NoMemory();
    self->host = &host;
    self->inputs = room;
    self->results = room + count;
    self->spare = self->results + self->output_count;
    for (int i = 0; i < count; i++) room[i] = Py_NewRef(PyTuple_GetItem(inputs, i));
    return true;
}

/* Gives the results, with None for those that were never made. */
static PyObject *finish(const wk_iteration *self, bool has_run) {
    for (int i = 0; i < self->output_count; i++)
        if (!self->results[i]) self->results[i] = Py_NewRef(Py_None);
    PyObject *results = has_run ? wk_py_tuple(self->results, self->output_count) : NULL;
    for (void **place = self->inputs; place <= self->spare + self->output_count; place++) release(*place);
    wk_free((void *)self->inputs);
    return results;
}

static PyObject *repeat(PyObject *Py_UNUSED(module), PyObject *args) {
    wk_iteration self = {0};
    PyObject *condition, *inputs;
    int stacks;
    if (!PyArg_ParseTuple(args, "OOO!ip", &condition, &self.body, &PyTuple_Type, &inputs, &self.carried,
                          &stacks))
        return NULL;
    self.output_count = self.carried;
    if (!start(&self, inputs)) return NULL;
    bool has_run = wk_repeat(&self, condition, stacks);
    for (int i = 0; has_run && stacks && i < self.output_count; i++) has_run = stack_list(&self.results[i]);
    return finish(&self, has_run);
}

static PyObject *scan(PyObject *Py_UNUSED(module), PyObject *args) {
    wk_iteration self = {0};
    PyObject *inputs;
    int scanned;
    long long rows;
    if (!PyArg_ParseTuple(args, "OO!iiiL", &self.body, &PyTuple_Type, &inputs, &self.carried, &scanned,
                          &self.output_count, &rows))
        return NULL;
    if (scanned < 0 || scanned > PyTuple_Size(inputs) - self.carried)
        return PyErr_Format(PyExc_ValueError, "wick: a scan has more arrays than its body takes");
    if (!start(&self, inputs)) return NULL;
    void **arrays = self.spare + self.output_count + 1;
    for (int i = 0; i < scanned; i++) arrays[i] = self.inputs[self.carried + i]; /* the tuple keeps them */
    return finish(&self, wk_scan_rows(&self, arrays, scanned, rows));
}

PyMethodDef wk_py_iteration_functions[] = {
    {"repeat", repeat, METH_VARARGS, NULL}, {"scan", scan, METH_VARARGS, NULL}, {0}};
