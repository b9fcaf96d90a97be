/* The functions through which Python watches the device's programs and captures its pending work. */
#include "device.h"
#include "trace/inspect.h"
#include <string.h>

static PyObject *listener;

static PyObject *change_of(const wk_change *change) {
    if (!change->has_run) Py_RETURN_NONE;
    if (change->input < 0) return PyTuple_New(0);
    const wk_input_type *old = &change->before, *new = &change->after;
    return Py_BuildValue("iiNiN", change->input, old->dtype,
                         wk_py_int_tuple(old->shape.sizes, old->shape.rank), new->dtype,
                         wk_py_int_tuple(new->shape.sizes, new->shape.rank));
}

/* A barrier that fails may already have set its exception. */
static void tell_listener(const wk_program_report *report) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyObject *result = PyObject_CallFunction(
        listener, "KiiiNNLLN", (unsigned long long)report->key, report->record_count, report->input_count,
        report->output_count, PyBool_FromLong(report->is_first), PyBool_FromLong(report->compiled),
        (long long)report->compile_ns, (long long)report->execute_ns, change_of(&report->change));
    /* A barrier cannot pass the listener's exception on, but a signal handler's wish to stop must not be
     * lost. */
    if (!result && !PyErr_ExceptionMatches(PyExc_Exception))
        wk_py_raise_later();
    else if (!result)
        PyErr_WriteUnraisable(listener);
    Py_XDECREF(result);
    PyErr_Restore(type, value, traceback);
}

static PyObject *watch(PyObject *Py_UNUSED(module), PyObject *function) {
    /* An earlier one may be running, or have a report on its way, so it is kept. */
    if (function != Py_None && function != listener) listener = Py_NewRef(function);
    wk_trace_watch(function == Py_None ? NULL : tell_listener);
    Py_RETURN_NONE;
}

static PyObject *set_source(PyObject *Py_UNUSED(module), PyObject *args) {
    int source;
    if (!PyArg_ParseTuple(args, "i", &source)) return NULL;
    wk_trace_set_source(source);
    Py_RETURN_NONE;
}

static PyObject *describe(PyObject *Py_UNUSED(module), PyObject *address) {
    wk_address start = PyLong_AsUnsignedLongLong(address);
    if (PyErr_Occurred()) return NULL;
    wk_trace_error error;
    wk_storage_facts facts;
    if (wk_trace_describe(start, &facts, &error) != WK_OK) return wk_device_raise(&error);
    return Py_BuildValue("LNN", (long long)facts.serial, PyBool_FromLong(facts.is_pending),
                         PyBool_FromLong(facts.is_orphan));
}

static PyObject *id_list(const wk_id *ids, int count) {
    PyObject *list = PyList_New(count);
    for (int i = 0; list && i < count; i++) wk_py_fill(&list, i, PyLong_FromLong(ids[i]));
    return list;
}

static PyObject *input_entry(const wk_capture *capture, const wk_graph *graph, int index) {
    const wk_node *node = &graph->nodes[graph->inputs[index]];
    wk_window window = {.dtype = node->dtype, .shape = node->shape};
    memcpy(window.strides, wk_map_row_major(&node->shape).strides, sizeof window.strides);
    PyObject *tensor = wk_device_tensor_new(&window, 0);
    wk_trace_error error;
    if (tensor && wk_capture_read(&capture->inputs[index], &window, &error) != WK_OK) {
        Py_DECREF(tensor);
        return wk_device_raise(&error);
    }
    return Py_BuildValue("iLN", graph->inputs[index], (long long)capture->inputs[index].holder, tensor);
}

static PyObject *record_entry(const wk_capture *capture, const wk_graph *Py_UNUSED(graph), int index) {
    const wk_captured_record *record = &capture->records[index];
    return Py_BuildValue("sNN", record->name, id_list(record->ids, record->operand_count),
                         id_list(record->ids + record->operand_count, record->output_count));
}

static PyObject *output_entry(const wk_capture *Py_UNUSED(capture), const wk_graph *graph, int index) {
    return PyLong_FromLong(graph->outputs[index].value);
}

static PyObject *list_entries(const wk_capture *capture, const wk_graph *graph, int count,
                              PyObject *(*entry)(const wk_capture *, const wk_graph *, int)) {
    PyObject *list = PyErr_Occurred() ? NULL : PyList_New(count);
    for (int i = 0; list && i < count; i++) wk_py_fill(&list, i, entry(capture, graph, i));
    return list;
}

static PyObject *capture_windows(wk_graph *graph, const wk_window *windows, int count) {
    wk_capture capture;
    wk_trace_error error;
    PyObject *result =
        wk_trace_capture(windows, count, graph, &capture, &error) != WK_OK
            ? wk_device_raise(&error)
            : Py_BuildValue("NNN", list_entries(&capture, graph, capture.input_count, input_entry),
                            list_entries(&capture, graph, capture.record_count, record_entry),
                            list_entries(&capture, graph, graph->output_count, output_entry));
    wk_capture_free(&capture);
    return result;
}

static bool read_window(PyObject *object, wk_window *window) {
    wk_tensor tensor;
    if (!wk_tensor_read(object, &tensor)) return false;
    if (tensor.device_type == WK_DEVICE_EXTENSION && wk_tensor_window(&tensor, window)) return true;
    PyErr_SetString(PyExc_TypeError,
                    "expected a tensor on the device, of a type and rank that Wick compiles");
    return false;
}

static PyObject *capture(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *target, *tensors = NULL;
    if (!PyArg_ParseTuple(args, "O|O!", &target, &PyTuple_Type, &tensors)) return NULL;
    wk_graph *graph = wk_py_graph(target);
    if (!graph) return NULL;
    if (graph->node_count > 0) return PyErr_Format(PyExc_ValueError, "expected an empty graph");
    if (!tensors) return capture_windows(graph, NULL, 0);

    int count = (int)PyTuple_Size(tensors), read = 0;
    wk_window *windows = wk_alloc_array((size_t)count, sizeof(wk_window));
    if (!windows) return PyErr_NoMemory();
    while (read < count && read_window(PyTuple_GetItem(tensors, read), &windows[read])) read++;
    PyObject *result = read == count ? capture_windows(graph, windows, count) : NULL;
    wk_free(windows);
    return result;
}

PyMethodDef wk_py_inspection_functions[] = {
    {"device_watch", watch, METH_O, NULL},
    {"device_set_source", set_source, METH_VARARGS, NULL},
    {"device_describe", describe, METH_O, NULL},
    {"device_capture", capture, METH_VARARGS, NULL},
    {0},
};
