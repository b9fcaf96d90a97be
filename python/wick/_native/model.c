/* _native.Model, and what writing its file needs from C. Nothing here imports PyTorch. */
#include "model/model.h"
#include "base/quota.h"
#include "model/checksum.h"
#include "native.h"

typedef struct {
    PyObject ob_base;
    wk_model *model;
} model_object;

/* The memory of one result. */
typedef struct {
    PyObject ob_base;
    wk_array array;
} block_object;

static PyTypeObject *model_type, *block_type;
static const char state_name[] = "wick state";

static Py_ssize_t bytes_of(const wk_array *array) {
    Py_ssize_t bytes = wk_dtype_size(array->dtype);
    for (int axis = 0; axis < array->rank; axis++) bytes *= array->sizes[axis];
    return bytes;
}

static int block_buffer(PyObject *self, Py_buffer *view, int flags) {
    const wk_array *array = &((block_object *)self)->array;
    return PyBuffer_FillInfo(view, self, array->data, bytes_of(array), false, flags);
}

static void block_dealloc(PyObject *self) {
    wk_array_free(&((block_object *)self)->array);
    wk_py_free_instance(self);
}

/* array_type(shape, dtype, block); frees the array on failure. */
static PyObject *wrap(wk_array *array, PyObject *array_type, PyObject *dtype) {
    block_object *block = (block_object *)PyType_GenericAlloc(block_type, 0);
    if (block) block->array = *array;
    if (!block) wk_array_free(array);
    PyObject *shape = block && dtype ? wk_py_int_tuple(array->sizes, array->rank) : NULL;
    PyObject *result = shape ? PyObject_CallFunctionObjArgs(array_type, shape, dtype, block, NULL) : NULL;
    Py_XDECREF(shape);
    Py_XDECREF((PyObject *)block);
    return result;
}

static PyObject *model_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    const char *path;
    int threads;
    if (!PyArg_ParseTuple(args, "yi", &path, &threads)) return NULL;
    model_object *self = (model_object *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    wk_error error;
    PyThreadState *thread = PyEval_SaveThread();
    wk_status status = wk_model_open(path, threads, &self->model, &error);
    PyEval_RestoreThread(thread);
    if (status == WK_OK) return (PyObject *)self;
    Py_DECREF(self);
    return wk_py_raise(&error);
}

static void model_dealloc(PyObject *self) {
    wk_model_close(((model_object *)self)->model);
    wk_py_free_instance(self);
}

const wk_model *wk_py_model(PyObject *object) {
    if (Py_TYPE(object) == model_type) return ((model_object *)object)->model;
    return PyErr_SetString(PyExc_TypeError, "expected a Model"), NULL;
}

PyObject *wk_py_own_model(wk_model *model) {
    model_object *self = (model_object *)PyType_GenericAlloc(model_type, 0);
    if (self) self->model = model;
    if (!self) wk_model_close(model);
    return (PyObject *)self;
}

static void append(PyObject **list, PyObject *item) {
    if (*list && (!item || PyList_Append(*list, item) < 0)) Py_CLEAR(*list);
    Py_XDECREF(item);
}

static PyObject *describe_ports(const wk_array_info *ports, int count) {
    PyObject *list = PyList_New(0);
    for (const wk_array_info *port = ports; list && port < ports + count; port++) {
        PyObject *sizes = PyList_New(0);
        for (const wk_size_info *size = port->sizes; sizes && size < port->sizes + port->rank; size++)
            append(&sizes, Py_BuildValue("sLL", size->name, (long long)size->least, (long long)size->most));
        append(&list, Py_BuildValue("siN", port->name, port->dtype, sizes));
    }
    return list;
}

static PyObject *model_describe(PyObject *self, PyObject *Py_UNUSED(args)) {
    const wk_model *model = ((model_object *)self)->model;
    PyObject *functions = PyList_New(0);
    for (const wk_entry *entry = model->entries; functions && entry < model->entries + model->entry_count;
         entry++)
        append(&functions, Py_BuildValue("ssNN", entry->info.name, entry->structure,
                                         describe_ports(entry->info.inputs, entry->info.input_count),
                                         describe_ports(entry->info.outputs, entry->info.output_count)));
    return Py_BuildValue("iinN", model->version, model->threads, (Py_ssize_t)model->weight_bytes, functions);
}

static void free_state(PyObject *capsule) { wk_state_free(PyCapsule_GetPointer(capsule, state_name)); }

static PyObject *model_new_state(PyObject *self, PyObject *Py_UNUSED(args)) {
    wk_state *state;
    wk_error error;
    if (wk_state_new(((model_object *)self)->model, &state, &error) != WK_OK) return wk_py_raise(&error);
    PyObject *capsule = PyCapsule_New(state, state_name, free_state);
    if (!capsule) wk_state_free(state);
    return capsule;
}

static PyObject *model_read_state(PyObject *Py_UNUSED(self), PyObject *capsule) {
    wk_state *state = PyCapsule_GetPointer(capsule, state_name);
    PyObject *list = state ? PyList_New(0) : NULL;
    wk_array array;
    const char *name;
    for (int i = 0; list && (name = wk_state_array(state, i, &array)); i++)
        append(&list, Py_BuildValue("siNN", name, array.dtype, wk_py_int_tuple(array.sizes, array.rank),
                                    PyMemoryView_FromMemory(array.data, bytes_of(&array), PyBUF_WRITE)));
    return list;
}

/* The arguments of `run`. */
enum { NUMBER, STATE, ARRAY_TYPE, OUTPUT_DTYPES, INPUT_DTYPES, INPUTS, RUN_ARGUMENTS };

static bool has_dtype(PyObject *array, PyObject *dtype) {
    static PyObject *name;
    if (!name) name = PyUnicode_InternFromString("dtype");
    PyObject *own = name ? PyObject_GetAttr(array, name) : NULL;
    Py_XDECREF(own);
    return own && own == dtype;
}

/* False, perhaps with an error, if one cannot be read as it lies. `count` says how many views are held.
 * Without INPUT_DTYPES, the caller has checked the types. */
static bool read_inputs(const wk_function_info *info, PyObject *const *args, Py_buffer *views,
                        wk_array *inputs, int *count) {
    while (*count < info->input_count) {
        Py_buffer *view = &views[*count];
        wk_array *input = &inputs[*count];
        PyObject *array = PyTuple_GetItem(args[INPUTS], *count);
        if (args[INPUT_DTYPES] != Py_None && ((PyObject *)Py_TYPE(array) != args[ARRAY_TYPE] ||
                                              !has_dtype(array, PyTuple_GetItem(args[INPUT_DTYPES], *count))))
            return false;
        if (PyObject_GetBuffer(array, view, PyBUF_ND) < 0) return false;
        *input = (wk_array){info->inputs[(*count)++].dtype, view->ndim, {0}, view->buf};
        for (int axis = 0; axis < view->ndim && axis < WK_MAX_RANK; axis++)
            input->sizes[axis] = view->shape[axis];
        if (view->itemsize != wk_dtype_size(input->dtype) ||
            (view->len && (intptr_t)view->buf % view->itemsize))
            return PyErr_Format(PyExc_TypeError, "an array has another type, or is misaligned");
    }
    return true;
}

static PyObject *run_and_wrap(const wk_model *model, wk_state *state, int function, wk_array *arrays,
                              PyObject *const *args) {
    const wk_function_info *info = wk_model_function(model, function);
    wk_array *outputs = arrays + info->input_count;
    const char *kind = NULL;
    wk_error error;
    PyThreadState *thread = wk_py_pause();
    wk_status status = wk_model_call(model, state, function, arrays, outputs, &kind, &error);
    wk_py_resume(thread);
    if (status != WK_OK) return kind ? wk_py_raise_fault(kind, &error) : wk_py_raise(&error);
    PyObject *results = PyList_New(0);
    for (int i = 0; i < info->output_count; i++)
        append(&results,
               wrap(&outputs[i], args[ARRAY_TYPE], results ? PyTuple_GetItem(args[OUTPUT_DTYPES], i) : NULL));
    return results;
}

/* With INPUT_DTYPES, it gives None for inputs that the caller has to convert first. */
static PyObject *model_run(PyObject *self, PyObject *const *args, Py_ssize_t given) {
    const wk_model *model = ((model_object *)self)->model;
    int function = given == RUN_ARGUMENTS ? (int)PyLong_AsLong(args[NUMBER]) : -1, count = 0;
    const wk_function_info *info = wk_model_function(model, function);
    wk_state *state = info ? PyCapsule_GetPointer(args[STATE], state_name) : NULL;
    if (!state || PyTuple_Size(args[INPUTS]) != info->input_count)
        return PyErr_Format(PyExc_ValueError, "expected a function's number, a state and its arrays");
    size_t inputs = (size_t)info->input_count;
    Py_buffer *views =
        wk_alloc(sizeof *views * inputs + sizeof(wk_array) * (inputs + (size_t)info->output_count));
    if (!views) return PyErr_NoMemory();
    wk_array *arrays = (wk_array *)(views + inputs);
    PyObject *results = NULL;
    if (read_inputs(info, args, views, arrays, &count)) {
        results = run_and_wrap(model, state, function, arrays, args);
    } else if (args[INPUT_DTYPES] != Py_None) {
        PyErr_Clear();
        results = Py_NewRef(Py_None);
    }
    while (count > 0) PyBuffer_Release(&views[--count]);
    wk_free(views);
    return results;
}

static PyObject *checksum(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer file;
    Py_ssize_t place;
    if (!PyArg_ParseTuple(args, "y*n", &file, &place)) return NULL;
    PyObject *result = place < 0 || place > file.len - 8
                           ? PyErr_Format(PyExc_ValueError, "the checksum lies outside the file")
                           : PyLong_FromUnsignedLongLong(wk_checksum(
                                 file.buf, (size_t)file.len, (size_t)place, wk_default_thread_count()));
    PyBuffer_Release(&file);
    return result;
}

int wk_py_add_model(PyObject *module) {
    static PyMethodDef functions[] = {{"checksum", checksum, METH_VARARGS, NULL}, {0}};
    static PyMethodDef methods[] = {{"describe", model_describe, METH_NOARGS, NULL},
                                    {"new_state", model_new_state, METH_NOARGS, NULL},
                                    {"read_state", model_read_state, METH_O, NULL},
                                    {"run", (PyCFunction)(void (*)(void))model_run, METH_FASTCALL, NULL},
                                    {0}};
    static PyType_Slot slots[] = {
        {Py_tp_new, model_new}, {Py_tp_dealloc, model_dealloc}, {Py_tp_methods, methods}, {0}};
    static PyType_Slot block_slots[] = {{Py_bf_getbuffer, block_buffer}, {Py_tp_dealloc, block_dealloc}, {0}};
    static PyType_Spec spec = {"wick._native.Model", sizeof(model_object), 0, Py_TPFLAGS_DEFAULT, slots};
    static PyType_Spec block_spec = {"wick._native.Block", sizeof(block_object), 0,
                                     Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, block_slots};
    block_type = (PyTypeObject *)PyType_FromSpec(&block_spec);
    model_type = block_type ? (PyTypeObject *)PyType_FromSpec(&spec) : NULL;
    int status = model_type ? PyModule_AddType(module, model_type) : -1;
    if (status < 0 || PyModule_AddIntConstant(module, "FORMAT_VERSION", WK_FORMAT_VERSION) < 0) return -1;
    return PyModule_AddFunctions(module, functions);
}
