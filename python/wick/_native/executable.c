/* _native.Executable: one program, called from CPU tensors to CPU tensors. */
#include "call.h"

#include "base/os.h"
#include "base/team.h"
#include "runtime/pool.h"
#include "signature.h"
#include "spmd/process.h"

/* About what the Python objects that allocate one output take. */
#define ALLOCATOR_BYTES 512

typedef struct {
    PyObject ob_base;
    PyObject *signature, *graph;
    PyObject *allocators;     /* for each of the first outputs: what makes its tensor, or None for the pool */
    PyObject *describe_fault; /* (tag, value) -> the exception */
    PyObject *numbers;        /* the results that follow the tensors */
    /* NULL, or a list: the tuple of every input's pack cache. Emptied, it matches no call. */
    PyObject *binding;
    int input_count, tensor_count;
    void *spare;         /* the signature's room, and the outputs' addresses */
    wk_program *program; /* compiled for the two below */
    int threads;
    unsigned epoch;
} executable;

static PyTypeObject *executable_type;
static PyObject *get_num_threads;

static int current_threads(void) {
    if (!get_num_threads) {
        PyObject *torch = PyImport_ImportModule("torch");
        get_num_threads = torch ? PyObject_GetAttrString(torch, "get_num_threads") : NULL;
        Py_XDECREF(torch);
    }
    PyObject *number = get_num_threads ? PyObject_CallNoArgs(get_num_threads) : NULL;
    if (!number) return -1;
    long threads = PyLong_AsLong(number);
    Py_DECREF(number);
    return threads < WK_MAX_THREADS ? (int)threads : WK_MAX_THREADS;
}

/* A new reference to the program for the current settings, or NULL with an exception. */
static wk_program *current_program(executable *self) {
    int threads = current_threads();
    if (threads < 0) return NULL;
    unsigned epoch = wk_settings_epoch();
    if (!self->program || self->threads != threads || self->epoch != epoch) {
        wk_settings settings;
        wk_program *program;
        wk_error error;
        if (wk_settings_current(threads, &settings, &error) != WK_OK ||
            wk_process_compile(wk_py_graph(self->graph), NULL, NULL, &settings, &program, &error) != WK_OK)
            return wk_py_raise(&error), NULL;
        if (self->program) wk_program_free(self->program);
        self->program = program;
        self->threads = threads;
        self->epoch = epoch;
    }
    wk_program_retain(self->program);
    return self->program;
}

/* Outputs */

typedef struct {
    void *data;
    size_t bytes;
} pool_block;

static void give_back(void *context) {
    pool_block *block = context;
    wk_pool_give(block->data, block->bytes);
    wk_free(block);
}

/* A tensor in the compiler's layout over memory from the pool, whose pages are already mapped. */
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

static PyObject *allocated_tensor(PyObject *allocator, const wk_port *port, void **data) {
    PyObject *object = PyObject_CallNoArgs(allocator);
    wk_tensor tensor;
    if (object && wk_tensor_read(object, &tensor)) {
        *data = tensor.data;
        if (tensor.data) wk_os_prefer_huge_pages(tensor.data, port->bytes);
        if (tensor.data || port->bytes == 0) return object;
        PyErr_SetString(PyExc_RuntimeError, "wick: cannot run under a mode whose tensors have no memory");
    }
    Py_XDECREF(object);
    return NULL;
}

static bool make_outputs(const executable *self, const wk_signature *ports, void **data, PyObject **results) {
    for (int i = 0; i < self->tensor_count; i++) {
        PyObject *allocator =
            i < PyTuple_Size(self->allocators) ? PyTuple_GetItem(self->allocators, i) : Py_None;
        results[i] = allocator == Py_None ? pooled_tensor(&ports->outputs[i], &data[i])
                                          : allocated_tensor(allocator, &ports->outputs[i], &data[i]);
        if (!results[i]) return false;
    }
    return true;
}

/* Running */

static void raise_failure(const executable *self, const wk_error *error, const wk_fault *fault) {
    if (error->status != WK_BAD_VALUE || fault->tag < 0) {
        wk_py_raise(error);
        return;
    }
    wk_number value = {.integer = fault->value};
    PyObject *exception =
        wk_dtype_is_float(wk_py_graph(self->graph)->nodes[fault->node].dtype)
            ? PyObject_CallFunction(self->describe_fault, "Ld", (long long)fault->tag, value.real)
            : PyObject_CallFunction(self->describe_fault, "LL", (long long)fault->tag,
                                    (long long)value.integer);
    if (exception) PyErr_SetObject((PyObject *)Py_TYPE(exception), exception);
    Py_XDECREF(exception);
}

static bool run(executable *self, const wk_argument *inputs, void **outputs, PyObject **results) {
    if (wk_py_graph(self->graph)->output_count == 0) return true;
    wk_program *program = current_program(self);
    if (!program) return false;
    bool has_run = make_outputs(self, wk_program_signature(program), outputs, results);
    if (has_run) {
        wk_fault fault;
        wk_error error;
        PyThreadState *thread = wk_py_pause();
        has_run = wk_process_execute(program, 0, inputs, outputs, &fault, &error) == WK_OK;
        wk_py_resume(thread);
        if (!has_run) raise_failure(self, &error, &fault);
    }
    for (int i = 0; !has_run && i < self->tensor_count; i++) Py_CLEAR(results[i]);
    wk_program_free(program);
    return has_run;
}

static size_t room_bytes(const executable *self) {
    size_t pointers = (size_t)wk_py_graph(self->graph)->output_count;
    return wk_signature_room(self->signature) + pointers * sizeof(void *);
}

static int bind_and_run(executable *self, PyObject *const *given, int count, PyObject *packs,
                        PyObject **results) {
    if (count != self->input_count)
        return PyErr_Format(PyExc_TypeError, "expected %d arguments", self->input_count), -1;
    wk_argument *room = wk_room_take(&self->spare, room_bytes(self));
    if (!room) return -1;
    void **outputs = (void **)((char *)room + wk_signature_room(self->signature));
    int outcome = wk_signature_bind(self->signature, given, count, packs, room);
    if (outcome == 1 && !run(self, room, outputs, results)) outcome = -1;
    wk_room_give(&self->spare, room);
    return outcome;
}

int wk_executable_run(PyObject *object, PyObject *const *arguments, int count, PyObject **results) {
    executable *self = (executable *)object;
    if (self->binding && PyList_Size(self->binding) != 1) return 0;
    /* Another thread may empty the binding while the program runs. */
    PyObject *packs = self->binding ? Py_NewRef(PyList_GetItem(self->binding, 0)) : NULL;
    int outcome = bind_and_run(self, arguments, count, packs, results);
    Py_XDECREF(packs);
    for (Py_ssize_t i = 0; outcome == 1 && i < PyTuple_Size(self->numbers); i++)
        results[self->tensor_count + i] = Py_NewRef(PyTuple_GetItem(self->numbers, i));
    return outcome;
}

int wk_executable_result_count(PyObject *object) {
    const executable *self = (const executable *)object;
    return Py_TYPE(object) == executable_type ? self->tensor_count + (int)PyTuple_Size(self->numbers) : -1;
}

static PyObject *executable_call(PyObject *self, PyObject *call, PyObject *Py_UNUSED(keywords)) {
    PyObject *arguments;
    if (!PyArg_ParseTuple(call, "O!", &PyTuple_Type, &arguments)) return NULL;
    int count = (int)PyTuple_Size(arguments), result_count = wk_executable_result_count(self);
    PyObject **items = wk_py_items(arguments, result_count);
    int outcome = items ? wk_executable_run(self, items, count, items + count) : -1;
    PyObject *results = outcome == 0 ? Py_NewRef(Py_None) : NULL;
    if (outcome == 1) results = wk_py_tuple(items + count, result_count);
    for (int i = 0; outcome == 1 && i < result_count; i++) Py_DECREF(items[count + i]);
    wk_free((void *)items);
    return results;
}

static PyObject *executable_matches(PyObject *object, PyObject *arguments) {
    const executable *self = (const executable *)object;
    if (self->binding && PyList_Size(self->binding) != 1) Py_RETURN_FALSE;
    PyObject *packs = self->binding ? Py_NewRef(PyList_GetItem(self->binding, 0)) : NULL;
    PyObject *answer = wk_signature_matches(self->signature, arguments, packs);
    Py_XDECREF(packs);
    return answer;
}

static PyObject *executable_compile(PyObject *object, PyObject *Py_UNUSED(args)) {
    executable *self = (executable *)object;
    const wk_graph *graph = wk_py_graph(self->graph);
    size_t bytes = wk_arena_bytes(graph->arena) + wk_signature_bytes(self->signature) + room_bytes(self) +
                   ALLOCATOR_BYTES * (size_t)(1 + self->tensor_count);
    if (graph->output_count) {
        wk_program *program = current_program(self);
        if (!program) return NULL;
        bytes += wk_program_bytes(program);
        wk_program_free(program);
    }
    return PyLong_FromSize_t(bytes);
}

/* How many outputs are returned, or -1 with an exception. They come first, and the rest go into inputs. */
static int count_results(const wk_graph *graph, int input_count) {
    int count = 0;
    bool fits = graph->input_count == input_count;
    for (int i = 0; fits && i < graph->output_count; i++)
        if (graph->outputs[i].placement != WK_INTO_INPUT) fits = count++ == i;
    if (fits) return count;
    PyErr_SetString(PyExc_ValueError, "the graph's inputs or outputs do not fit the call");
    return -1;
}

static PyObject *executable_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    PyObject *signature, *graph, *allocators, *describe_fault, *numbers = NULL, *binding = Py_None;
    if (!PyArg_ParseTuple(arguments, "OOO!O|O!O", &signature, &graph, &PyTuple_Type, &allocators,
                          &describe_fault, &PyTuple_Type, &numbers, &binding))
        return NULL;
    if (binding != Py_None && !PyList_Check(binding))
        return PyErr_Format(PyExc_TypeError, "a binding is a list");
    int input_count = wk_signature_count(signature);
    int result_count =
        input_count >= 0 && wk_py_graph(graph) ? count_results(wk_py_graph(graph), input_count) : -1;
    if (result_count < 0) return NULL;
    executable *self = (executable *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->signature = Py_NewRef(signature);
    self->graph = Py_NewRef(graph);
    self->allocators = Py_NewRef(allocators);
    self->describe_fault = Py_NewRef(describe_fault);
    self->input_count = input_count;
    self->tensor_count = result_count;
    self->binding = binding == Py_None ? NULL : Py_NewRef(binding);
    self->numbers = numbers ? Py_NewRef(numbers) : PyTuple_New(0);
    if (!self->numbers) Py_CLEAR(self);
    return (PyObject *)self;
}

static void executable_dealloc(PyObject *object) {
    executable *self = (executable *)object;
    if (self->program) wk_program_free(self->program);
    Py_DECREF(self->signature);
    Py_DECREF(self->graph);
    Py_DECREF(self->allocators);
    Py_DECREF(self->describe_fault);
    Py_XDECREF(self->numbers);
    Py_XDECREF(self->binding);
    wk_free(self->spare);
    wk_py_free_instance(object);
}

int wk_py_add_executable(PyObject *module) {
    static PyMethodDef methods[] = {{"compile", executable_compile, METH_NOARGS, NULL},
                                    {"matches", executable_matches, METH_O, NULL},
                                    {0}};
    static PyType_Slot slots[] = {{Py_tp_new, executable_new},
                                  {Py_tp_dealloc, executable_dealloc},
                                  {Py_tp_call, executable_call},
                                  {Py_tp_methods, methods},
                                  {0, NULL}};
    static PyType_Spec spec = {"wick._native.Executable", sizeof(executable), 0, Py_TPFLAGS_DEFAULT, slots};
    executable_type = (PyTypeObject *)PyType_FromSpec(&spec);
    return executable_type ? PyModule_AddType(module, executable_type) : -1;
}
