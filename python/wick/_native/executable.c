/* _native.Executable: the steady call of torch.compile, from CPU tensors to CPU tensors. */
#include "signature.h"

#include "base/memory.h"
#include "base/os.h"
#include "base/team.h"
#include "runtime/pool.h"

typedef struct {
    PyObject ob_base;
    PyObject *signature, *graph;
    PyObject *allocators;     /* for each of the first outputs: what makes its tensor, or None for the pool */
    PyObject *describe_fault; /* (tag, value) -> the exception */
    int input_count, result_count;
    wk_program *program; /* compiled for the two below */
    int threads;
    unsigned epoch;
} executable;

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
            wk_program_get(wk_py_graph(self->graph), &settings, &program, &error) != WK_OK)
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

static PyObject *make_outputs(const executable *self, const wk_signature *ports, void **data) {
    PyObject *results = PyTuple_New(self->result_count);
    for (int i = 0; results && i < self->result_count; i++) {
        PyObject *allocator =
            i < PyTuple_Size(self->allocators) ? PyTuple_GetItem(self->allocators, i) : Py_None;
        PyObject *tensor = allocator == Py_None ? pooled_tensor(&ports->outputs[i], &data[i])
                                                : allocated_tensor(allocator, &ports->outputs[i], &data[i]);
        if (!tensor || PyTuple_SetItem(results, i, tensor) < 0) Py_CLEAR(results);
    }
    return results;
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

static PyObject *run(executable *self, const wk_argument *inputs, void **outputs) {
    if (wk_py_graph(self->graph)->output_count == 0) return PyTuple_New(0);
    wk_program *program = current_program(self);
    if (!program) return NULL;
    PyObject *results = make_outputs(self, wk_program_signature(program), outputs);
    if (results) {
        wk_fault fault;
        wk_error error;
        PyThreadState *thread = PyEval_SaveThread();
        wk_status status = wk_program_execute(program, inputs, outputs, &fault, &error);
        PyEval_RestoreThread(thread);
        if (status != WK_OK) {
            Py_CLEAR(results);
            raise_failure(self, &error, &fault);
        }
    }
    wk_program_free(program);
    return results;
}

static PyObject *executable_call(PyObject *object, PyObject *call, PyObject *Py_UNUSED(keywords)) {
    executable *self = (executable *)object;
    PyObject *arguments, *packs = Py_None;
    if (!PyArg_UnpackTuple(call, "Executable", 1, 2, &arguments, &packs)) return NULL;
    if (!PyTuple_Check(arguments) || PyTuple_Size(arguments) != self->input_count)
        return PyErr_Format(PyExc_TypeError, "expected a tuple of %d arguments", self->input_count);
    size_t input_count = (size_t)self->input_count,
           output_count = (size_t)wk_py_graph(self->graph)->output_count;
    wk_argument *inputs = PyMem_Calloc(1, input_count * (sizeof(wk_argument) + sizeof(wk_number)) +
                                              output_count * sizeof(void *));
    if (!inputs) return PyErr_NoMemory();
    wk_number *numbers = (wk_number *)(inputs + input_count);
    int bound = wk_signature_bind(self->signature, arguments, packs, inputs, numbers);
    PyObject *results = NULL;
    if (bound == 1)
        results = run(self, inputs, (void **)(numbers + input_count));
    else if (bound == 0)
        results = Py_NewRef(Py_None);
    PyMem_Free(inputs);
    return results;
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
    PyObject *signature, *graph, *allocators, *describe_fault;
    if (!PyArg_ParseTuple(arguments, "OOO!O", &signature, &graph, &PyTuple_Type, &allocators,
                          &describe_fault))
        return NULL;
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
    self->result_count = result_count;
    return (PyObject *)self;
}

static void executable_dealloc(PyObject *object) {
    executable *self = (executable *)object;
    if (self->program) wk_program_free(self->program);
    Py_DECREF(self->signature);
    Py_DECREF(self->graph);
    Py_DECREF(self->allocators);
    Py_DECREF(self->describe_fault);
    wk_py_free_instance(object);
}

int wk_py_add_executable(PyObject *module) {
    static PyType_Slot slots[] = {{Py_tp_new, executable_new},
                                  {Py_tp_dealloc, executable_dealloc},
                                  {Py_tp_call, executable_call},
                                  {0, NULL}};
    static PyType_Spec spec = {"wick._native.Executable", sizeof(executable), 0, Py_TPFLAGS_DEFAULT, slots};
    PyObject *type = PyType_FromSpec(&spec);
    int status = type ? PyModule_AddType(module, (PyTypeObject *)type) : -1;
    Py_XDECREF(type);
    return status;
}
