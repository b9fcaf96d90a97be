/* _native.CudaProgram: a graph that runs on PyTorch's CUDA tensors, in its memory and on its current stream.
 */
#include "../host.h"
#include "binding.h"
#include <string.h>

typedef struct {
    PyObject ob_base;
    PyObject *graph, *allocator;
    int device;
    wk_cuda_input *kinds; /* of the inputs, if all on the GPU are aligned; the first call tells them */
    wk_cuda_program *programs[2]; /* for those, and for inputs at any address */
} program_object;

/* The memory of one call. */
typedef struct {
    void **inputs, **outputs;
    wk_number *numbers;
    wk_cuda_input *kinds;
    bool has_unaligned;
} call_room;

static bool read_input(const program_object *self, PyObject *object, int i, call_room *room) {
    room->kinds[i] = WK_ON_HOST;
    if (!wk_is_tensor(object)) {
        wk_host_value value;
        if (!wk_py_host()->read((void **)&object, false, NULL, &value)) return false;
        room->numbers[i] = value.number;
        room->inputs[i] = &room->numbers[i];
        return true;
    }
    wk_tensor tensor;
    if (!wk_tensor_peek(object, &tensor)) return false;
    room->inputs[i] = tensor.data;
    if (tensor.device_type == WK_DEVICE_CPU && tensor.rank == 0) return true;
    room->kinds[i] = WK_ALIGNED_ON_GPU;
    room->has_unaligned |= (uintptr_t)tensor.data % WK_CUDA_ALIGNMENT != 0;
    return (tensor.device_type == WK_DEVICE_CUDA && tensor.device_index == self->device) ||
           PyErr_Format(PyExc_RuntimeError, "wick: a program for cuda:%d got a tensor on another device",
                        self->device);
}

static const wk_cuda_program *program_for(program_object *self, int count, call_room *room) {
    const size_t bytes = sizeof *room->kinds * (size_t)count;
    if (!self->kinds && (self->kinds = wk_alloc(bytes + 1))) memcpy(self->kinds, room->kinds, bytes);
    if (!self->kinds) return (void *)PyErr_NoMemory();
    if (memcmp(self->kinds, room->kinds, bytes) != 0)
        return (void *)PyErr_Format(PyExc_RuntimeError,
                                    "wick: a tensor has moved between the CPU and the GPU");
    wk_cuda_program **known = &self->programs[room->has_unaligned], *made;
    if (*known) return *known;
    for (int i = 0; room->has_unaligned && i < count; i++)
        if (room->kinds[i] == WK_ALIGNED_ON_GPU) room->kinds[i] = WK_ON_GPU;
    wk_error error;
    const wk_graph *graph = wk_py_graph(self->graph);
    PyThreadState *thread = PyEval_SaveThread();
    const wk_status status = wk_cuda_compile(graph, room->kinds, self->device, &made, &error);
    PyEval_RestoreThread(thread);
    if (status != WK_OK) return (void *)wk_py_raise(&error);
    if (*known) wk_cuda_free(made); /* Another thread was quicker. */
    return *known ? *known : (*known = made);
}

static PyObject *allocate(const program_object *self, const wk_port *port, void **data) {
    return wk_py_allocate(self->allocator, port, port->layout.strides, data);
}

static bool launch(const program_object *self, const wk_cuda_program *program, const call_room *room) {
    wk_cuda_call call = {.inputs = room->inputs, .outputs = room->outputs, .report = wk_py_watching_report};
    const size_t bytes = wk_cuda_temporary_bytes(program);
    const wk_port temporaries = {WK_U8, {1, {(int64_t)bytes}}, {0, {1}}, .bytes = bytes};
    /* The allocator hands this memory on only to later work on the same stream. */
    PyObject *arena = bytes ? allocate(self, &temporaries, &call.temporaries) : Py_NewRef(Py_None);
    bool succeeded = arena && wk_current_stream(self->device, &call.stream);
    if (succeeded) {
        wk_fault fault;
        wk_error error;
        PyThreadState *thread = PyEval_SaveThread();
        const wk_status status = wk_cuda_run(program, &call, &fault, &error);
        PyEval_RestoreThread(thread);
        succeeded = status == WK_OK || wk_py_raise_failure(status, &fault, &error);
    }
    Py_XDECREF(arena);
    return succeeded;
}

static PyObject *run(program_object *self, PyObject *inputs, call_room *room) {
    const int count = (int)PyTuple_Size(inputs);
    for (int i = 0; i < count; i++)
        if (!read_input(self, PyTuple_GetItem(inputs, i), i, room)) return NULL;
    const wk_cuda_program *program = program_for(self, count, room);
    if (!program) return NULL;
    const wk_signature *ports = wk_cuda_signature(program);
    int result_count = 0;
    while (result_count < ports->output_count && ports->outputs[result_count].input < 0) result_count++;
    PyObject *results = PyTuple_New(result_count);
    for (int i = 0; results && i < result_count; i++)
        wk_py_fill(&results, i, allocate(self, &ports->outputs[i], &room->outputs[i]));
    if (results && !launch(self, program, room)) Py_CLEAR(results);
    return results;
}

static PyObject *program_call(PyObject *object, PyObject *inputs, PyObject *Py_UNUSED(keywords)) {
    program_object *self = (program_object *)object;
    const wk_graph *graph = wk_py_graph(self->graph);
    const size_t count = (size_t)graph->input_count, pointers = count + (size_t)graph->output_count;
    if (PyTuple_Size(inputs) != graph->input_count)
        return PyErr_Format(PyExc_TypeError, "wick: the program takes %zu inputs, not %zd", count,
                            PyTuple_Size(inputs));
    void **memory = (void **)wk_alloc(sizeof *memory * (pointers + 1) +
                                      (sizeof(wk_number) + sizeof(wk_cuda_input)) * count);
    if (!memory) return PyErr_NoMemory();
    call_room room = {memory, memory + count, .numbers = (wk_number *)(memory + pointers)};
    room.kinds = (wk_cuda_input *)(room.numbers + count);
    PyObject *results = run(self, inputs, &room);
    wk_free((void *)memory);
    return results;
}

static PyObject *program_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *graph, *allocator;
    int device;
    if (!PyArg_ParseTuple(args, "OiO", &graph, &device, &allocator) || !wk_py_graph(graph) || !wk_py_host())
        return NULL;
    program_object *self = (program_object *)PyType_GenericAlloc(type, 0);
    if (self) self->graph = Py_NewRef(graph), self->allocator = Py_NewRef(allocator), self->device = device;
    return (PyObject *)self;
}

static void program_dealloc(PyObject *object) {
    program_object *self = (program_object *)object;
    wk_cuda_free(self->programs[0]);
    wk_cuda_free(self->programs[1]);
    wk_free(self->kinds);
    Py_DECREF(self->graph);
    Py_DECREF(self->allocator);
    wk_py_free_instance(object);
}

static PyObject *check_device(PyObject *Py_UNUSED(module), PyObject *args) {
    int device;
    wk_error error;
    if (!PyArg_ParseTuple(args, "i", &device)) return NULL;
    return wk_cuda_check_device(device, &error) == WK_OK ? Py_NewRef(Py_None)
                                                         : PyUnicode_FromString(error.message);
}

static PyObject *lacked_op(PyObject *Py_UNUSED(module), PyObject *object) {
    const wk_graph *graph = wk_py_graph(object);
    if (!graph) return NULL;
    for (const wk_node *node = graph->nodes; node < graph->nodes + graph->node_count; node++)
        if (!wk_cuda_has_op(node->op)) return PyUnicode_FromString(wk_ops[node->op].name);
    Py_RETURN_NONE;
}

int wk_py_add_cuda_program(PyObject *module) {
    static PyMethodDef functions[] = {{"cuda_obstacle", check_device, METH_VARARGS, NULL},
                                      {"cuda_lacked_op", lacked_op, METH_O, NULL},
                                      {0}};
    static PyType_Slot slots[] = {
        {Py_tp_new, program_new}, {Py_tp_dealloc, program_dealloc}, {Py_tp_call, program_call}, {0}};
    static PyType_Spec spec = {"wick._native.CudaProgram", sizeof(program_object), 0, Py_TPFLAGS_DEFAULT,
                               slots};
    return wk_py_add_type(module, &spec) < 0 ? -1 : PyModule_AddFunctions(module, functions);
}
