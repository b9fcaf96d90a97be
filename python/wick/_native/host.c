#include "host.h"

#include "base/os.h"
#include "base/team.h"
#include "runtime/pool.h"

static void retain(void *object) { Py_INCREF((PyObject *)object); }
static void release(void *object) { Py_DECREF((PyObject *)object); }

/* Symbolic graphs */

static const char symbolic_name[] = "wick symbolic graph";

static void free_symbolic(PyObject *capsule) {
    wk_symbolic_release(PyCapsule_GetPointer(capsule, symbolic_name));
}

static PyObject *symbolic_graph(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *graph, *objects[WK_MAX_EXTRAS] = {0};
    const wk_tape_instruction *tape;
    Py_ssize_t bytes;
    if (!PyArg_ParseTuple(args, "Oy#|OOO", &graph, &tape, &bytes, objects, objects + 1, objects + 2) ||
        !wk_py_graph(graph))
        return NULL;
    wk_extras extras = {{objects[0], objects[1], objects[2]}, (int)PyTuple_Size(args) - 2, retain, release};
    wk_symbolic_graph *symbolic;
    wk_error error;
    if (wk_symbolic_new(wk_py_graph(graph), tape, (int)((size_t)bytes / sizeof *tape), &extras, &symbolic,
                        &error) != WK_OK)
        return wk_py_raise(&error);
    PyObject *capsule = PyCapsule_New(symbolic, symbolic_name, free_symbolic);
    if (!capsule) wk_symbolic_release(symbolic);
    return capsule;
}

/* The host */

/* What host_start was given. */
static PyObject *get_num_threads, *allocate, *dtypes, *with_memory;

static bool read_number(PyObject *object, wk_host_value *value) {
    *value = (wk_host_value){true,
                             PyBool_Check(object)   ? WK_BOOL
                             : PyLong_Check(object) ? WK_I64
                                                    : WK_F64,
                             .rank = 0};
    int overflow = !PyLong_Check(object) && !PyFloat_Check(object);
    if (PyLong_Check(object)) value->number.integer = PyLong_AsLongLongAndOverflow(object, &overflow);
    if (PyFloat_Check(object)) value->number.real = PyFloat_AsDouble(object);
    return !overflow ||
           PyErr_Format(PyExc_TypeError, "wick: expected a tensor or a number of 64 bits, not %R", object);
}

/* The Weight that serves the tensor as it is now; NULL with an exception. */
static PyObject *find_weight(PyObject *weights, PyObject *object, const wk_tensor *tensor,
                             wk_argument *argument) {
    PyObject *key = PyLong_FromVoidPtr(object),
             *cache = key ? Py_XNewRef(PyDict_GetItem(weights, key)) : NULL;
    int serves = cache ? wk_py_weight_serves(cache, object, tensor, argument) : key ? 0 : -1;
    Py_XDECREF(key);
    if (serves == 1) return cache;
    Py_XDECREF(cache);
    cache = serves == 0 ? PyObject_CallMethod(weights, "renew", "(O)", object) : NULL;
    if (cache && wk_py_weight_serves(cache, object, tensor, argument) < 0) Py_CLEAR(cache);
    return cache;
}

static bool read_object(void **object, bool is_written, void *weights, wk_host_value *value) {
    if (!wk_is_tensor(*object)) return read_number(*object, value);
    wk_tensor tensor;
    if (!(is_written ? wk_tensor_read : wk_tensor_peek)(*object, &tensor)) return false;
    if (!tensor.data && wk_tensor_bytes(&tensor)) {
        PyObject *stand_in = PyObject_CallFunctionObjArgs(with_memory, *object, NULL);
        if (!stand_in) return false;
        release(*object);
        if (!wk_tensor_read(*object = stand_in, &tensor)) return false;
    }
    *value = (wk_host_value){
        .rank = tensor.rank, .sizes = tensor.sizes, .strides = tensor.strides, .argument.data = tensor.data};
    if (tensor.rank > WK_MAX_RANK || !wk_element_dtype(tensor.element, &value->dtype))
        return PyErr_Format(PyExc_ValueError, "wick: a tensor has a type or rank that no program can take");
    if (weights) value->keeper = find_weight(weights, *object, &tensor, &value->argument);
    return value->keeper || !weights;
}

static void *new_number(wk_dtype dtype, wk_number number) {
    if (dtype == WK_F64) return PyFloat_FromDouble(number.real);
    return dtype == WK_BOOL ? PyBool_FromLong(number.integer != 0) : PyLong_FromLongLong(number.integer);
}

typedef struct {
    void *data;
    size_t bytes;
} pool_block;

static void give_back(void *context) {
    pool_block *block = context;
    wk_pool_give(block->data, block->bytes);
    wk_free(block);
}

/* Over memory from the pool, whose pages are already mapped. */
static PyObject *pooled_tensor(const wk_port *port, void **data) {
    pool_block *block = wk_alloc(sizeof *block);
    *data = block ? wk_pool_take(port->bytes) : NULL;
    if (!*data) {
        wk_free(block);
        return PyErr_Format(PyExc_MemoryError, "wick: no memory for a tensor of %zu bytes", port->bytes);
    }
    *block = (pool_block){*data, port->bytes};
    wk_tensor tensor = {.data = *data,
                        .device_type = WK_DEVICE_CPU,
                        .rank = port->shape.rank,
                        .element = wk_dtype_element(port->dtype),
                        .sizes = port->shape.sizes,
                        .strides = port->layout.strides};
    return wk_tensor_wrap(&tensor, give_back, block);
}

PyObject *wk_py_allocate(PyObject *allocator, const wk_port *port, const int64_t *strides, void **data) {
    PyObject *object = PyObject_CallFunction(
        allocator, "NNO", wk_py_int_tuple(port->shape.sizes, port->shape.rank),
        wk_py_int_tuple(strides, port->shape.rank), PyTuple_GetItem(dtypes, port->dtype));
    wk_tensor tensor;
    if (object && wk_tensor_read(object, &tensor)) {
        *data = tensor.data;
        if (tensor.data || port->bytes == 0) return object;
        PyErr_SetString(PyExc_RuntimeError, "wick: cannot run under a mode whose tensors have no memory");
    }
    Py_XDECREF(object);
    return NULL;
}

/* PyTorch allocates what the user may see, and so resize. */
static void *new_tensor(const wk_port *port, const int64_t *strides, void **data) {
    if (!strides) return pooled_tensor(port, data);
    PyObject *object = wk_py_allocate(allocate, port, strides, data);
    if (object && *data) wk_os_prefer_huge_pages(*data, port->bytes);
    return object;
}

PyObject *wk_py_tuple(void *const *objects, int count) {
    PyObject *tuple = PyTuple_New(count);
    for (int i = 0; tuple && i < count; i++) PyTuple_SetItem(tuple, i, Py_NewRef((PyObject *)objects[i]));
    return tuple;
}

static bool call(void *callee, void *const *arguments, int count, void **results, int result_count) {
    PyObject *tuple = wk_py_tuple(arguments, count),
             *answer = tuple ? PyObject_CallObject(callee, tuple) : NULL;
    Py_XDECREF(tuple);
    if (result_count < 0) return (*results = answer) != NULL;
    bool has_results = answer != NULL;
    for (int i = 0; has_results && i < result_count; i++)
        has_results = (results[i] = PySequence_GetItem(answer, i)) != NULL;
    Py_XDECREF(answer);
    return has_results;
}

/* (value, whether it is an input) for a number, and (dtype, shape, strides) for a tensor. */
static PyObject *describe(const wk_graph *graph, const wk_segment_term *term) {
    if (term->is_number)
        return Py_BuildValue("NN", new_number(term->dtype, term->number),
                             PyBool_FromLong(term->id != WK_NO_VALUE));
    if (term->id == WK_NO_VALUE)
        return PyErr_Format(PyExc_ValueError, "wick: a call reads a result that none makes");
    const wk_node *node = &graph->nodes[term->id];
    return Py_BuildValue("iNN", node->dtype, wk_py_int_tuple(node->shape.sizes, node->shape.rank),
                         wk_py_int_tuple(term->strides, node->shape.rank));
}

static bool lower(void *lowerer, int index, int attempt, const wk_graph *graph, const wk_terms *terms,
                  wk_symbolic_graph **symbolic, void **callee) {
    if (attempt)
        return PyErr_Format(PyExc_RuntimeError, "wick: call %d was lowered for other operands than its own",
                            index);
    PyObject *operands = PyTuple_New(terms->operand_count);
    for (int i = 0; operands && i < terms->operand_count; i++) {
        PyObject *operand = describe(graph, terms->operands[i]);
        if (!operand || PyTuple_SetItem(operands, i, operand) < 0) Py_CLEAR(operands);
    }
    PyObject *answer = PyObject_CallMethod(lowerer, "lower", "iN", index, operands);
    if (!PyCapsule_IsValid(answer, symbolic_name)) return (*callee = answer) != NULL;
    wk_symbolic_retain(*symbolic = PyCapsule_GetPointer(answer, symbolic_name));
    Py_DECREF(answer);
    return true;
}

/* The reverse of `describe`. */
static bool declare(wk_graph *graph, PyObject *operand, wk_segment_term *term) {
    PyObject *first, *second, *strides = NULL;
    wk_host_value value = {0};
    wk_shape shape = {0};
    if (!PyArg_ParseTuple(operand, "OO|O", &first, &second, &strides)) return false;
    if (strides) value.dtype = (wk_dtype)PyLong_AsLong(first);
    if (strides ? (shape.rank = wk_py_read_ints(second, shape.sizes, WK_MAX_RANK)) < 0 ||
                      wk_py_read_ints(strides, term->strides, WK_MAX_RANK) < 0
                : !read_number(first, &value))
        return false;
    term->id = wk_graph_add_input(graph, value.dtype, &shape, term->strides);
    if (term->id == WK_NO_VALUE) return wk_py_raise(&graph->error);
    if (!strides)
        *term = (wk_segment_term){second == Py_True ? term->id : WK_NO_VALUE, true, .dtype = value.dtype,
                                  .number = value.number};
    return true;
}

static PyObject *try_symbolic(wk_graph *graph, PyObject *capsules, PyObject *operands, int result_count) {
    int count = (int)PyTuple_Size(operands);
    wk_segment_term *terms = WK_NEW(graph->arena, wk_segment_term, count + result_count),
                    **pointers = WK_NEW(graph->arena, wk_segment_term *, count);
    if (!terms || !pointers) return PyErr_NoMemory();
    for (int i = 0; i < count; i++)
        if (!declare(graph, PyTuple_GetItem(operands, i), pointers[i] = &terms[i])) return NULL;
    void *extras[WK_MAX_EXTRAS];
    wk_assembly assembly = {graph, 0, extras, 0, WK_MAX_EXTRAS, {WK_NO_VALUE, WK_NO_VALUE}};
    wk_status status = WK_BAD_SHAPE;
    for (Py_ssize_t i = 0; status == WK_BAD_SHAPE && i < PyList_Size(capsules); i++) {
        const wk_symbolic_graph *symbolic = PyCapsule_GetPointer(PyList_GetItem(capsules, i), symbolic_name);
        if (!symbolic) return NULL;
        status =
            wk_symbolic_apply(symbolic, &assembly, &(wk_terms){pointers, terms + count, count, result_count});
    }
    while (assembly.extra_count > 0) release(extras[--assembly.extra_count]);
    return status == WK_NO_MEMORY ? PyErr_NoMemory() : PyBool_FromLong(status == WK_OK);
}

static PyObject *any_serves(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *capsules, *operands;
    int result_count;
    if (!PyArg_ParseTuple(args, "O!O!i", &PyList_Type, &capsules, &PyTuple_Type, &operands, &result_count))
        return NULL;
    wk_graph *graph = wk_graph_new();
    PyObject *answer = graph ? try_symbolic(graph, capsules, operands, result_count) : PyErr_NoMemory();
    wk_graph_free(graph);
    return answer;
}

static void *delegate(void *callee, wk_assembly *assembly) {
    wk_graph *graph = assembly->graph;
    assembly->graph = NULL;
    PyObject *outputs = PyTuple_New(graph->output_count);
    for (int i = 0; outputs && i < graph->output_count; i++) {
        const wk_graph_output *output = &graph->outputs[i];
        PyObject *item = Py_BuildValue(
            "iNi", output->value,
            wk_py_int_tuple(output->layout.strides, graph->nodes[output->value].shape.rank), output->input);
        if (!item || PyTuple_SetItem(outputs, i, item) < 0) Py_CLEAR(outputs);
    }
    return PyObject_CallFunction(callee, "NNNL", wk_py_own_graph(graph), outputs,
                                 wk_py_tuple(assembly->extras, assembly->extra_count),
                                 (long long)assembly->random_count);
}

static int threads(void) {
    PyObject *number = PyObject_CallNoArgs(get_num_threads);
    long count = number ? PyLong_AsLong(number) : -1;
    Py_XDECREF(number);
    return count < WK_MAX_THREADS ? (int)count : WK_MAX_THREADS;
}

static void *pause_python(void) { return wk_py_pause(); }
static void resume_python(void *paused) { wk_py_resume(paused); }

static const wk_function_host python = {retain, release,  read_object, new_number,   new_tensor,   call,
                                        lower,  delegate, threads,     pause_python, resume_python};

static PyObject *start_host(PyObject *Py_UNUSED(module), PyObject *args) {
    if (!PyArg_ParseTuple(args, "OOO!O", &get_num_threads, &allocate, &PyTuple_Type, &dtypes, &with_memory) ||
        !wk_dlpack_load())
        return NULL;
    Py_INCREF(args);
    Py_RETURN_NONE;
}

const wk_function_host *wk_py_host(void) {
    if (!allocate) PyErr_SetString(PyExc_RuntimeError, "start_host has not been called");
    return allocate ? &python : NULL;
}

int wk_py_add_host(PyObject *module) {
    static PyMethodDef functions[] = {{"start_host", start_host, METH_VARARGS, NULL},
                                      {"symbolic_graph", symbolic_graph, METH_VARARGS, NULL},
                                      {"any_serves", any_serves, METH_VARARGS, NULL},
                                      {0}};
    if (PyModule_AddFunctions(module, wk_py_iteration_functions) < 0) return -1;
    return PyModule_AddFunctions(module, functions);
}
