/* _native.Session: the searches of src/generate, with Python as their hooks. Sequences come and go as bytes
 * of wk_token. */
#include "../host.h"

#include "base/numbers.h"
#include "generate/search.h"
#include "model/host.h"
#include <string.h>

typedef struct {
    PyObject ob_base;
    PyObject *model, *context; /* keep memory alive */
    wk_session *session;
} session_object;

static PyTypeObject *session_type;

static wk_session *session_of(PyObject *self) { return ((session_object *)self)->session; }

/* Of a dense tensor, which must outlast the array. */
static bool read_array(PyObject *tensor, wk_object *array) {
    wk_tensor read;
    wk_dtype dtype;
    if (!tensor || !wk_tensor_peek(tensor, &read)) return false;
    if (read.rank > WK_MAX_RANK || !wk_element_dtype(read.element, &dtype))
        return PyErr_Format(PyExc_ValueError, "wick: a tensor has a type or rank that no program can take");
    wk_shape shape = {.rank = read.rank};
    memcpy(shape.sizes, read.sizes, sizeof *shape.sizes * (size_t)read.rank);
    *array = wk_dense_array(dtype, &shape, read.data);
    return true;
}

static PyObject *session_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *given, *context = NULL;
    const wk_model *model;
    if (!PyArg_ParseTuple(args, "O|O!", &given, &PyTuple_Type, &context) || !(model = wk_py_model(given)))
        return NULL;
    session_object *self = (session_object *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->model = Py_NewRef(given);
    self->context = Py_XNewRef(context);
    wk_error error;
    bool is_made = wk_session_new(model, &self->session, &error) == WK_OK || wk_py_raise(&error);
    for (int i = 0; is_made && model->decoder.start && i < WK_CONTEXT_ARRAYS; i++)
        is_made = read_array(PyTuple_GetItem(context ? context : args, i), &self->session->context[i]);
    if (!is_made) Py_CLEAR(self);
    return (PyObject *)self;
}

static void session_dealloc(PyObject *object) {
    session_object *self = (session_object *)object;
    wk_session_free(self->session);
    Py_XDECREF(self->model);
    Py_XDECREF(self->context);
    wk_py_free_instance(object);
}

/* Sequences */

static PyObject *bytes_of(const wk_sequences *sequences) {
    return PyByteArray_FromStringAndSize((const char *)sequences->tokens,
                                         (Py_ssize_t)sizeof(wk_token) * sequences->rows * sequences->length);
}

static bool read_sequences(PyObject *bytes, int64_t rows, wk_sequences *sequences) {
    Py_ssize_t size = PyBytes_Size(bytes);
    int64_t length = rows > 0 ? size / (Py_ssize_t)sizeof(wk_token) / rows : 0;
    if (length < 1) return PyErr_Format(PyExc_ValueError, "expected tokens");
    *sequences = (wk_sequences){.rows = rows};
    if (wk_sequences_reserve(sequences, length, NULL) != WK_OK) return PyErr_NoMemory();
    sequences->length = length;
    return memcpy(sequences->tokens, PyBytes_AsString(bytes), sizeof(wk_token) * (size_t)(rows * length));
}

/* Searching */

typedef struct {
    PyObject *process, *check;
    PyThreadState *thread;
} hooks;

/* Calls hook(sequences, rows, a copy of the memory, number), and takes its changes to that copy. */
static bool call_hook(hooks *self, PyObject *hook, const wk_sequences *sequences, void *memory, size_t bytes,
                      int64_t number) {
    wk_py_resume(self->thread);
    PyObject *copy = PyByteArray_FromStringAndSize(memory, (Py_ssize_t)bytes);
    PyObject *answer = copy ? PyObject_CallFunction(hook, "NLOL", bytes_of(sequences),
                                                    (long long)sequences->rows, copy, (long long)number)
                            : NULL;
    if (answer && (size_t)PyByteArray_Size(copy) == bytes) memcpy(memory, PyByteArray_AsString(copy), bytes);
    Py_XDECREF(copy);
    Py_XDECREF(answer);
    self->thread = wk_py_pause();
    return answer != NULL;
}

static bool process(void *context, int64_t number, const wk_sequences *sequences, float *scores,
                    int64_t vocabulary) {
    return call_hook(context, ((hooks *)context)->process, sequences, scores,
                     sizeof *scores * (size_t)(sequences->rows * vocabulary), number);
}

static bool check(void *context, const wk_sequences *sequences, bool *has_stopped) {
    return call_hook(context, ((hooks *)context)->check, sequences, has_stopped, (size_t)sequences->rows, 0);
}

/* The result is for wk_free. */
static wk_processor *read_processors(PyObject *list) {
    wk_processor *processors = wk_alloc_array((size_t)PyList_Size(list) + 1, sizeof *processors);
    if (!processors) return PyErr_NoMemory(), NULL;
    for (Py_ssize_t i = 0; i < PyList_Size(list); i++) {
        wk_processor *each = &processors[i];
        Py_ssize_t bytes;
        if (!PyArg_ParseTuple(PyList_GetItem(list, i), "iLLLdy#", &each->kind, &each->first, &each->end,
                              &each->count, &each->value, &each->tokens, &bytes))
            return wk_free(processors), NULL;
        each->token_count = bytes / (Py_ssize_t)sizeof *each->tokens;
    }
    return processors;
}

static PyObject *raise_failure(const wk_session *session, wk_status status, const wk_error *error) {
    if (status == WK_HOST_FAILED) return NULL;
    return session->fault_kind ? wk_py_raise_fault(session->fault_kind, error) : wk_py_raise(error);
}

static PyObject *run_beams(wk_session *session, const wk_search *search, PyObject *given,
                           wk_sequences *sequences) {
    wk_beam_settings settings;
    if (!PyArg_ParseTuple(given, "diL", &settings.length_penalty, &settings.early_stopping,
                          &settings.candidates))
        return NULL;
    wk_hypothesis *best = wk_alloc_array((size_t)sequences->rows, sizeof *best);
    if (!best) return PyErr_NoMemory();
    hooks *python = search->context;
    wk_error error;
    python->thread = wk_py_pause();
    wk_status status = wk_search_beams(session, search, &settings, sequences, best, &error);
    wk_py_resume(python->thread);
    PyObject *list = status == WK_OK ? PyList_New(sequences->rows) : raise_failure(session, status, &error);
    for (int row = 0; row < sequences->rows; row++) {
        if (list)
            wk_py_fill(&list, row,
                       Py_BuildValue("fN", best[row].score,
                                     wk_py_int_tuple(best[row].steps, 2 * (int)best[row].length)));
        wk_free(best[row].steps);
    }
    wk_free(best);
    return Py_BuildValue("NL", list, (long long)sequences->length);
}

static PyObject *run_extension(wk_session *session, const wk_search *search, wk_sequences *sequences) {
    hooks *python = search->context;
    wk_error error;
    python->thread = wk_py_pause();
    wk_status status = wk_extend(session, search, sequences, &error);
    wk_py_resume(python->thread);
    if (status == WK_OK) return bytes_of(sequences);
    return raise_failure(search->assistant && search->assistant->fault_kind ? search->assistant : session,
                         status, &error);
}

/* _generate/searches.py names the arguments. Gives the sequences; or with beams, each hypothesis as its score
 * and its steps, and the length that the beams have reached. */
static PyObject *session_search(PyObject *self, PyObject *args) {
    wk_session *session = session_of(self);
    hooks python;
    wk_search search = {.process = process, .context = &python};
    PyObject *tokens, *processors, *assistant, *beams;
    Py_ssize_t stop_bytes;
    int64_t rows;
    int pads, samples, threads;
    if (!PyArg_ParseTuple(args, "SLiO!y#LLpLpKLLOdOOO", &tokens, &rows, &threads, &PyList_Type, &processors,
                          &search.stop_tokens, &stop_bytes, &search.most_length, &search.copies, &pads,
                          &search.padding, &samples, &search.seed, &search.proposals, &search.match_length,
                          &assistant, &search.confidence, &python.process, &python.check, &beams))
        return NULL;
    search.pads = pads, search.samples = samples;
    search.stop_count = stop_bytes / (Py_ssize_t)sizeof *search.stop_tokens;
    search.processor_count = PyList_Size(processors);
    search.check = python.check == Py_None ? NULL : check;
    session->threads = (int)wk_min(threads, WK_MAX_THREADS);
    if (Py_TYPE(assistant) == session_type) {
        search.assistant = session_of(assistant);
        search.assistant->threads = session->threads;
    }
    wk_sequences sequences = {0};
    PyObject *result = NULL;
    if ((search.processors = read_processors(processors)) && read_sequences(tokens, rows, &sequences))
        result = beams == Py_None ? run_extension(session, &search, &sequences)
                                  : run_beams(session, &search, beams, &sequences);
    wk_free((void *)search.processors);
    wk_sequences_free(&sequences);
    return result;
}

/* Saved models */

static int receive(void *context, int64_t token) {
    hooks *self = context;
    wk_py_resume(self->thread);
    PyObject *answer = PyObject_CallFunction(self->check, "L", (long long)token);
    Py_XDECREF(answer);
    self->thread = wk_py_pause();
    return !answer;
}

/* Takes the prompt, the settings as `generation_of` gives them, and a function for each token. */
static PyObject *session_generate(PyObject *self, PyObject *args) {
    wk_generation settings;
    hooks python;
    const int64_t *prompt;
    Py_ssize_t bytes, stop_bytes, suppressed_bytes, size = sizeof *prompt;
    if (!PyArg_ParseTuple(args, "y#(LLdKLdddLLy#y#)O", &prompt, &bytes, &settings.most_new_tokens,
                          &settings.least_new_tokens, &settings.temperature, &settings.seed, &settings.top_k,
                          &settings.top_p, &settings.min_p, &settings.repetition_penalty,
                          &settings.no_repeat_length, &settings.lookup_tokens, &settings.stop_tokens,
                          &stop_bytes, &settings.suppressed_tokens, &suppressed_bytes, &python.check))
        return NULL;
    settings.stop_count = (int)(stop_bytes / size);
    settings.suppressed_count = (int)(suppressed_bytes / size);
    wk_error error;
    python.thread = wk_py_pause();
    wk_status status =
        wk_session_generate(session_of(self), &settings, prompt, bytes / size, receive, &python, &error);
    wk_py_resume(python.thread);
    if (status != WK_OK) return raise_failure(session_of(self), status, &error);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

/* A model's settings, as wk_generation has them, and its texts; or None. */
static PyObject *generation_of(PyObject *Py_UNUSED(module), PyObject *given) {
    const wk_model *model = wk_py_model(given);
    const wk_generation *settings = wk_model_generation(model);
    if (!settings) return model ? Py_NewRef(Py_None) : NULL;
    Py_ssize_t size = sizeof *settings->stop_tokens;
    return Py_BuildValue("(LLdKLdddLLy#y#)(zzz)", settings->most_new_tokens, settings->least_new_tokens,
                         settings->temperature, settings->seed, settings->top_k, settings->top_p,
                         settings->min_p, settings->repetition_penalty, settings->no_repeat_length,
                         settings->lookup_tokens, settings->stop_tokens, size * settings->stop_count,
                         settings->suppressed_tokens, size * settings->suppressed_count,
                         wk_model_text(model, "tokenizer"), wk_model_text(model, "chat_template"),
                         wk_model_text(model, "special_tokens"));
}

/* The cache's contents */

static bool load_layer(wk_layer *layer, PyObject *given) {
    int64_t window;
    PyObject *tensors;
    if (!PyArg_ParseTuple(given, "LO!", &window, &PyList_Type, &tensors)) return false;
    wk_object arrays[WK_PLANES], *planes[WK_PLANES];
    int count = (int)wk_min(PyList_Size(tensors), WK_PLANES);
    for (int i = 0; i < count; i++)
        if (!read_array(PyList_GetItem(tensors, i), planes[i] = &arrays[i])) return false;
    return wk_layer_append(layer, window, planes, count) || PyErr_NoMemory();
}

/* Takes some sequences, and for each layer its window and its planes for those tokens. */
static PyObject *session_load(PyObject *self, PyObject *args) {
    wk_session *session = session_of(self);
    PyObject *tokens, *layers;
    int64_t rows;
    if (!PyArg_ParseTuple(args, "SLO!", &tokens, &rows, &PyList_Type, &layers)) return NULL;
    wk_session_clear(session);
    for (Py_ssize_t i = 0; i < wk_min(PyList_Size(layers), session->layer_count); i++)
        if (!load_layer(&session->layers[i], PyList_GetItem(layers, i))) return NULL;
    session->has_started = read_sequences(tokens, rows, &session->held);
    return session->has_started ? Py_NewRef(Py_None) : NULL;
}

/* Gives (dtype, shape, bytes) of a layer's plane for that many tokens, or None if it has no such plane. */
static PyObject *session_read(PyObject *self, PyObject *args) {
    const wk_session *session = session_of(self);
    unsigned layer, plane;
    int64_t length;
    if (!PyArg_ParseTuple(args, "IIL", &layer, &plane, &length)) return NULL;
    if (layer >= (unsigned)session->layer_count || plane >= WK_PLANES ||
        !session->layers[layer].format.widths[plane])
        Py_RETURN_NONE;
    wk_object *array = wk_layer_read(&session->layers[layer], plane, length);
    if (!array) return PyErr_NoMemory();
    PyObject *result =
        Py_BuildValue("iNN", array->dtype, wk_py_int_tuple(array->shape.sizes, array->shape.rank),
                      PyByteArray_FromStringAndSize(array->data, (Py_ssize_t)array->pool_bytes));
    wk_object_release(array);
    return result;
}

int wk_py_add_session(PyObject *module) {
    static PyMethodDef functions[] = {{"generation_of", generation_of, METH_O, NULL}, {0}};
    static PyMethodDef methods[] = {{"generate", session_generate, METH_VARARGS, NULL},
                                    {"search", session_search, METH_VARARGS, NULL},
                                    {"load", session_load, METH_VARARGS, NULL},
                                    {"read", session_read, METH_VARARGS, NULL},
                                    {0}};
    static PyType_Slot slots[] = {
        {Py_tp_new, session_new}, {Py_tp_dealloc, session_dealloc}, {Py_tp_methods, methods}, {0}};
    static PyType_Spec spec = {"wick._native.Session", sizeof(session_object), 0, Py_TPFLAGS_DEFAULT, slots};
    session_type = (PyTypeObject *)PyType_FromSpec(&spec);
    if (!session_type || PyModule_AddType(module, session_type) < 0) return -1;
    return PyModule_AddFunctions(module, functions);
}
