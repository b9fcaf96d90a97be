/* _native.Graph: the graph builder, for the lowering and the front ends. */
#include "base/memory.h"
#include "ir/print.h"
#include "native.h"

typedef struct {
    PyObject base;
    wk_graph *graph;
} graph_object;

static PyTypeObject *graph_type;

static wk_graph *graph_of(PyObject *self) { return ((graph_object *)self)->graph; }

wk_graph *wk_py_graph(PyObject *object) {
    if (Py_TYPE(object) == graph_type) return graph_of(object);
    PyErr_SetString(PyExc_TypeError, "expected a Graph");
    return NULL;
}

PyObject *wk_py_own_graph(wk_graph *graph) {
    PyObject *self = graph ? PyType_GenericAlloc(graph_type, 0) : PyErr_NoMemory();
    if (self)
        ((graph_object *)self)->graph = graph;
    else
        wk_graph_free(graph);
    return self;
}

static PyObject *new_graph(PyTypeObject *Py_UNUSED(type), PyObject *Py_UNUSED(args),
                           PyObject *Py_UNUSED(keywords)) {
    return wk_py_own_graph(wk_graph_new());
}

static void free_graph(PyObject *self) {
    wk_graph_free(graph_of(self));
    wk_py_free_instance(self);
}

static wk_id to_id(int64_t number) { return number < 0 || number > INT32_MAX ? WK_NO_VALUE : (wk_id)number; }

static PyObject *add(PyObject *self, PyObject *args) {
    int op;
    PyObject *operand_list, *attribute_list;
    if (!PyArg_ParseTuple(args, "iOO", &op, &operand_list, &attribute_list)) return NULL;
    int64_t numbers[WK_MAX_OPERANDS], attributes[WK_MAX_ATTRIBUTES];
    int operand_count = wk_py_read_ints(operand_list, numbers, WK_MAX_OPERANDS);
    int attribute_count =
        operand_count < 0 ? -1 : wk_py_read_ints(attribute_list, attributes, WK_MAX_ATTRIBUTES);
    if (attribute_count < 0) return NULL;
    wk_id operands[WK_MAX_OPERANDS];
    for (int i = 0; i < operand_count; i++) operands[i] = to_id(numbers[i]);
    wk_id id = wk_graph_add(graph_of(self), (wk_op)op, operand_count, operands, attribute_count, attributes);
    return id == WK_NO_VALUE ? wk_py_raise(&graph_of(self)->error) : PyLong_FromLong(id);
}

static const wk_node *node_of(PyObject *self, PyObject *value) {
    long id = PyLong_AsLong(value);
    if (id >= 0 && id < graph_of(self)->node_count) return &graph_of(self)->nodes[id];
    if (!PyErr_Occurred()) PyErr_Format(PyExc_ValueError, "%ld is no value of this graph", id);
    return NULL;
}

static PyObject *dtype(PyObject *self, PyObject *value) {
    const wk_node *node = node_of(self, value);
    return node ? PyLong_FromLong(node->dtype) : NULL;
}

static PyObject *shape(PyObject *self, PyObject *value) {
    const wk_node *node = node_of(self, value);
    return node ? wk_py_int_tuple(node->shape.sizes, node->shape.rank) : NULL;
}

/* A graph is kept in a cache once it has its outputs. */
static void free_outgrown_arrays(const wk_graph *graph) {
    wk_arena_free_large(graph->arena, NULL, (const void *[]){graph->nodes, graph->inputs}, 2);
}

static PyObject *output(PyObject *self, PyObject *args) {
    wk_graph_output added = {.input = -1};
    if (!PyArg_ParseTuple(args, "i", &added.value)) return NULL;
    if (graph_of(self)->output_count == 0) free_outgrown_arrays(graph_of(self));
    if (wk_graph_add_output(graph_of(self), &added) != WK_OK) return wk_py_raise(&graph_of(self)->error);
    Py_RETURN_NONE;
}

/* `numbers` and `ids` have room for the fragment's inputs and outputs together. */
static PyObject *inline_with(wk_graph *graph, const wk_graph *fragment, PyObject *inputs, int64_t *numbers,
                             wk_id *ids) {
    int count = wk_py_read_ints(inputs, numbers, fragment->input_count);
    if (count < 0) return NULL;
    if (count < fragment->input_count)
        return PyErr_Format(PyExc_ValueError, "inline: takes %d inputs, not %d", fragment->input_count,
                            count);
    for (int i = 0; i < count; i++) ids[i] = to_id(numbers[i]);
    if (wk_graph_inline(graph, fragment, ids, ids + count) != WK_OK) return wk_py_raise(&graph->error);
    for (int i = 0; i < fragment->output_count; i++) numbers[i] = ids[count + i];
    return wk_py_int_tuple(numbers, fragment->output_count);
}

static PyObject *inline_fragment(PyObject *self, PyObject *args) {
    PyObject *other, *inputs;
    if (!PyArg_ParseTuple(args, "O!O", graph_type, &other, &inputs)) return NULL;
    const wk_graph *fragment = graph_of(other);
    size_t count = (size_t)fragment->input_count + (size_t)fragment->output_count;
    int64_t *numbers = wk_alloc(count * sizeof *numbers);
    wk_id *ids = wk_alloc(count * sizeof *ids);
    PyObject *outputs =
        numbers && ids ? inline_with(graph_of(self), fragment, inputs, numbers, ids) : PyErr_NoMemory();
    wk_free(numbers);
    wk_free(ids);
    return outputs;
}

static PyObject *bytes(PyObject *self, PyObject *Py_UNUSED(args)) {
    return PyLong_FromSize_t(wk_arena_bytes(graph_of(self)->arena));
}

static PyObject *nodes(PyObject *self, PyObject *Py_UNUSED(args)) {
    const wk_graph *graph = graph_of(self);
    PyObject *list = PyList_New(graph->node_count);
    for (wk_id id = 0; list && id < graph->node_count; id++) {
        const wk_node *node = &graph->nodes[id];
        int64_t operands[WK_MAX_OPERANDS];
        for (int i = 0; i < node->operand_count; i++) operands[i] = node->operands[i];
        wk_py_fill(&list, id,
                   Py_BuildValue("sNN", wk_ops[node->op].name, wk_py_int_tuple(operands, node->operand_count),
                                 wk_py_int_tuple(node->attributes, node->attribute_count)));
    }
    return list;
}

static PyObject *text(PyObject *self, PyObject *Py_UNUSED(args)) {
    wk_text printed = {0};
    wk_print_graph(&printed, graph_of(self));
    PyObject *string =
        printed.truncated ? PyErr_NoMemory() : PyUnicode_FromString(printed.data ? printed.data : "");
    wk_free(printed.data);
    return string;
}

int wk_py_add_graph(PyObject *module) {
    static PyMethodDef methods[] = {
        {"add", add, METH_VARARGS, NULL},
        {"dtype", dtype, METH_O, NULL},
        {"shape", shape, METH_O, NULL},
        {"output", output, METH_VARARGS, NULL},
        {"inline", inline_fragment, METH_VARARGS, NULL},
        {"bytes", bytes, METH_NOARGS, NULL},
        {"nodes", nodes, METH_NOARGS, NULL},
        {"text", text, METH_NOARGS, NULL},
        {0},
    };
    static PyType_Slot slots[] = {
        {Py_tp_new, new_graph}, {Py_tp_dealloc, free_graph}, {Py_tp_methods, methods}, {0}};
    static PyType_Spec spec = {"wick._native.Graph", sizeof(graph_object), 0, Py_TPFLAGS_DEFAULT, slots};
    graph_type = (PyTypeObject *)PyType_FromSpec(&spec);
    return graph_type ? PyModule_AddType(module, graph_type) : -1;
}
