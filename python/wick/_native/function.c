/* _native.Function, the texts of its errors, and its test for overlap. */
#include "host.h"

#include "function/faults.h"
#include "function/spans.h"

typedef struct {
    PyObject ob_base;
    wk_function *function;
} function_object;

PyObject *wk_py_raise_failure(wk_status status, const wk_fault *fault, wk_error *error) {
    if (status == WK_HOST_FAILED) return NULL;
    if (status != WK_BAD_VALUE || fault->tag < 0) return wk_py_raise(error);
    return wk_py_raise_fault(wk_fault_describe(wk_fault_text_of(fault->tag), fault->tag, fault->value, error),
                             error);
}

/* `inputs` is a tuple; or a list, which this empties so that each input can die after its last use. */
static PyObject *run(PyObject *self, PyObject *inputs, bool is_list) {
    wk_function *function = ((function_object *)self)->function;
    int count = wk_function_input_count(function), output_count = wk_function_output_count(function);
    if (Py_SIZE(inputs) != count)
        return PyErr_Format(PyExc_TypeError, "wick: the graph takes %d inputs, not %zd", count,
                            Py_SIZE(inputs));
    void *few[64],
        **objects = count + output_count <= 64
                        ? few
                        : (void **)wk_alloc_array((size_t)count + (size_t)output_count, sizeof *few);
    if (!objects) return PyErr_NoMemory();
    for (int i = 0; i < count; i++)
        objects[i] = Py_NewRef((is_list ? PyList_GetItem : PyTuple_GetItem)(inputs, i));
    if (is_list) (void)PyList_SetSlice(inputs, 0, count, NULL);
    wk_fault fault;
    wk_error error;
    wk_status status = wk_function_call(function, objects, objects + count, &fault, &error);
    PyObject *outputs = status == WK_OK ? wk_py_tuple(objects + count, output_count)
                                        : wk_py_raise_failure(status, &fault, &error);
    for (int i = 0; status == WK_OK && i < output_count; i++) Py_DECREF((PyObject *)objects[count + i]);
    if (objects != few) wk_free((void *)objects);
    return outputs;
}

static PyObject *function_call(PyObject *self, PyObject *inputs, PyObject *Py_UNUSED(keywords)) {
    return run(self, inputs, false);
}

static PyObject *function_consume(PyObject *self, PyObject *inputs) {
    if (!PyList_Check(inputs)) return PyErr_Format(PyExc_TypeError, "expected a list of inputs");
    PyObject *outputs = run(self, inputs, true), *list = outputs ? PySequence_List(outputs) : NULL;
    Py_XDECREF(outputs);
    return list;
}

static PyObject *function_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    const int64_t *words;
    Py_ssize_t bytes;
    PyObject *given;
    if (!PyArg_ParseTuple(args, "y#O!", &words, &bytes, &PyList_Type, &given)) return NULL;
    if (!wk_py_host()) return NULL;
    int count = (int)PyList_Size(given);
    void **objects = (void **)wk_alloc_array((size_t)count, sizeof *objects);
    for (int i = 0; objects && i < count; i++) objects[i] = PyList_GetItem(given, i);
    function_object *self = (function_object *)(objects ? PyType_GenericAlloc(type, 0) : PyErr_NoMemory());
    wk_description description = {words, (size_t)bytes / sizeof *words, objects, count, NULL, false};
    wk_error error;
    if (self && wk_function_new(wk_py_host(), &description, &self->function, &error) != WK_OK) {
        Py_CLEAR(self);
        wk_py_raise(&error);
    }
    wk_free((void *)objects);
    return (PyObject *)self;
}

static void function_dealloc(PyObject *self) {
    wk_function_free(((function_object *)self)->function);
    wk_py_free_instance(self);
}

/* Faults and overlap */

static PyObject *fault_tag(PyObject *Py_UNUSED(module), PyObject *args) {
    wk_fault_text text;
    int is_real;
    if (!PyArg_ParseTuple(args, "ssp", &text.kind, &text.message, &is_real)) return NULL;
    text.is_real = is_real;
    int64_t number = wk_fault_number(&text);
    return number < 0 ? PyErr_NoMemory() : PyLong_FromLongLong(number);
}

static PyObject *describe_fault(PyObject *Py_UNUSED(module), PyObject *args) {
    long long tag, word;
    wk_error error;
    if (!PyArg_ParseTuple(args, "LL", &tag, &word)) return NULL;
    const char *kind = wk_fault_describe(wk_fault_text_of(tag), tag, word, &error);
    return Py_BuildValue("ss", kind, error.message);
}

static PyObject *fault_text(PyObject *Py_UNUSED(module), PyObject *number) {
    const wk_fault_text *text = wk_fault_text_of(PyLong_AsLongLong(number));
    return PyErr_Occurred() ? NULL : Py_BuildValue("ssi", text->kind, text->message, text->is_real);
}

static bool read_spans(PyObject *arguments, PyObject *written, wk_span *spans) {
    for (Py_ssize_t i = 0; i < PyTuple_Size(arguments); i++) {
        PyObject *object = PyTuple_GetItem(arguments, i), *flag = PyTuple_GetItem(written, i);
        wk_tensor tensor;
        if (!flag) return false;
        if (!wk_is_tensor(object)) continue;
        if (!wk_tensor_peek(object, &tensor)) return false;
        spans[i] = (wk_span){(uintptr_t)tensor.data, (uintptr_t)tensor.data + wk_tensor_bytes(&tensor),
                             flag == Py_True};
    }
    return true;
}

static PyObject *overlap(PyObject *Py_UNUSED(module), PyObject *pair) {
    PyObject *arguments, *written;
    if (!PyArg_ParseTuple(pair, "O!O!", &PyTuple_Type, &arguments, &PyTuple_Type, &written) ||
        !wk_dlpack_load())
        return NULL;
    size_t count = (size_t)PyTuple_Size(arguments);
    wk_span *spans = wk_alloc_array(count, sizeof *spans);
    if (!spans) return PyErr_NoMemory();
    PyObject *result =
        read_spans(arguments, written, spans) ? PyBool_FromLong(wk_spans_conflict(spans, count)) : NULL;
    wk_free(spans);
    return result;
}

int wk_py_add_function(PyObject *module) {
    static PyMethodDef functions[] = {{"fault_tag", fault_tag, METH_VARARGS, NULL},
                                      {"fault_text", fault_text, METH_O, NULL},
                                      {"describe_fault", describe_fault, METH_VARARGS, NULL},
                                      {"overlap", overlap, METH_VARARGS, NULL},
                                      {0}};
    static PyMethodDef methods[] = {{"consume", function_consume, METH_O, NULL}, {0}};
    static PyType_Slot slots[] = {{Py_tp_new, function_new},
                                  {Py_tp_dealloc, function_dealloc},
                                  {Py_tp_call, function_call},
                                  {Py_tp_methods, methods},
                                  {0}};
    static PyType_Spec spec = {"wick._native.Function", sizeof(function_object), 0, Py_TPFLAGS_DEFAULT,
                               slots};
    if (wk_py_add_type(module, &spec) < 0 ||
        PyModule_AddIntConstant(module, "FAULT_TEXTS", WK_FAULT_TEXTS) < 0)
        return -1;
    return PyModule_AddFunctions(module, functions);
}
