/* A decoder for a model in PyTorch's memory. It runs as a saved one does, without the GIL, but its weights
 * are the tensors themselves, and Python lowers its calls as they are met. */
#include "../host.h"

#include "base/numbers.h"
#include "model/host.h"

static wk_function_host live_host;

/* The object's `context` is Python's lowerer. */
static bool lower(void *object, int call, int attempt, const wk_graph *graph, const wk_terms *terms,
                  wk_symbolic_graph **symbolic, void **callee) {
    PyGILState_STATE state = PyGILState_Ensure();
    wk_py_host()->lower(((wk_object *)object)->context, call, attempt, graph, terms, symbolic, callee);
    Py_XDECREF((PyObject *)*callee);
    *callee = NULL;
    PyGILState_Release(state);
    return *symbolic || wk_host_fail(WK_HOST_FAILED, "");
}

typedef struct {
    wk_model *model;
    PyObject *functions, *weights;
    wk_object *made; /* by function */
    int weight_count;
} builder;

/* Packing all weights as pairs of bfloat16 takes as long as about this many runs lose without packs. So the
 * first run packs none, and each of so many later ones its share. */
enum { PACKING_RUNS = 32 };

static void release_object(void *object) { Py_DECREF((PyObject *)object); }
static void free_function(void *function) { wk_function_free(function); }

static void require(wk_arena *arena, bool holds) {
    if (!holds) wk_arena_escape(arena, &(wk_error){WK_BAD_ARGUMENT, "a decoder's description is invalid"});
}

static wk_object read_value(builder *self, PyObject *given, bool is_array) {
    wk_arena *arena = &self->model->arena;
    void **tensor = wk_arena_own(arena, release_object), **keeper = wk_arena_own(arena, release_object);
    *tensor = Py_NewRef(given);
    wk_host_value value;
    require(arena, wk_py_host()->read(tensor, false, is_array ? self->weights : NULL, &value));
    *keeper = value.keeper;
    if (is_array && value.argument.handle) {
        value.argument.handle->stays_in_memory = true;
        value.argument.handle->deferred_runs = 1 + self->weight_count++ % PACKING_RUNS;
    }
    wk_object object = {value.is_number ? WK_A_NUMBER : WK_AN_ARRAY,
                        .dtype = value.dtype,
                        .number = value.number,
                        .shape.rank = value.rank,
                        .data = value.argument.data,
                        .handle = value.argument.handle};
    for (int axis = 0; axis < value.rank; axis++) {
        object.shape.sizes[axis] = value.sizes[axis];
        object.layout.strides[axis] = value.strides[axis];
    }
    return object;
}

/* (kind, a tensor, a number, a builtin's number, an earlier function's, or a lowerer) */
static wk_object *read_object(builder *self, PyObject *pair, Py_ssize_t function) {
    wk_arena *arena = &self->model->arena;
    int kind;
    PyObject *given;
    require(arena, PyArg_ParseTuple(pair, "iO", &kind, &given));
    if (kind == WK_A_BUILTIN || kind == WK_A_FUNCTION) {
        Py_ssize_t index = PyLong_AsSsize_t(given);
        require(arena, index >= 0 && index < (kind == WK_A_BUILTIN ? WK_BUILTIN_COUNT : function));
        return &(kind == WK_A_BUILTIN ? wk_builtins : self->made)[index];
    }
    if (kind != WK_A_LOWERER) return WK_KEEP(arena, wk_object, read_value(self, given, kind == WK_AN_ARRAY));
    void **owned = wk_arena_own(arena, release_object);
    *owned = Py_NewRef(given);
    return WK_KEEP(arena, wk_object, {WK_A_LOWERER, .context = given});
}

static void read_functions(wk_arena *arena, void *context) {
    builder *self = context;
    self->made = WK_NEW(arena, wk_object, PyList_Size(self->functions));
    for (Py_ssize_t i = 0; i < PyList_Size(self->functions); i++) {
        const int64_t *words;
        Py_ssize_t bytes;
        PyObject *given;
        require(arena, PyArg_ParseTuple(PyList_GetItem(self->functions, i), "y#O!", &words, &bytes,
                                        &PyList_Type, &given));
        int count = (int)PyList_Size(given);
        void **objects = WK_NEW(arena, void *, count);
        for (int k = 0; k < count; k++) objects[k] = read_object(self, PyList_GetItem(given, k), i);
        void **owned = wk_arena_own(arena, free_function);
        wk_error error;
        self->made[i].kind = WK_A_FUNCTION;
        if (wk_function_new(
                &live_host,
                &(wk_description){words, (size_t)bytes / sizeof *words, objects, count, NULL, false},
                &self->made[i].function, &error) != WK_OK)
            wk_arena_escape(arena, &error);
        *owned = self->made[i].function;
    }
}

/* The step is the last function, and the start, if there is one, has the given number. */
static PyObject *live_decoder(PyObject *Py_UNUSED(module), PyObject *args) {
    builder self = {0};
    wk_decoder decoder = {0};
    Py_ssize_t start;
    if (!PyArg_ParseTuple(args, "O!O!niLL", &PyList_Type, &self.functions, &PyDict_Type, &self.weights,
                          &start, &decoder.layer_count, &decoder.key_multiple, &decoder.most_keys) ||
        !wk_py_host())
        return NULL;
    Py_ssize_t step = PyList_Size(self.functions) - 1;
    if (step < 0 || start > step || decoder.layer_count < 0 || decoder.key_multiple < 1)
        return PyErr_Format(PyExc_ValueError, "a decoder's description is invalid");
    self.model = wk_alloc(sizeof *self.model);
    if (!self.model) return PyErr_NoMemory();
    wk_error error;
    if (wk_arena_try(&self.model->arena, read_functions, &self, &error) != WK_OK) {
        wk_model_close(self.model);
        return PyErr_Occurred() ? NULL : wk_py_raise(&error);
    }
    decoder.step = self.made[step].function;
    decoder.start = start < 0 ? NULL : self.made[start].function;
    self.model->decoder = decoder;
    self.model->is_live = true;
    return wk_py_own_model(self.model);
}

int wk_py_add_decoder(PyObject *module) {
    static PyMethodDef functions[] = {{"live_decoder", live_decoder, METH_VARARGS, NULL}, {0}};
    live_host = wk_model_host;
    live_host.lower = lower;
    return PyModule_AddFunctions(module, functions);
}
