/* The extension module: its tables, its process-wide switches, and the helpers of native.h. */
#include "base/counters.h"
#include "base/error.h"
#include "base/memory.h"
#include "compiler/cache.h"
#include "function/symbolic.h"
#include "ir/formats.h"
#include "ir/slices.h"
#include "native.h"
#include "passes/passes.h"
#include "runtime/pool.h"
#include "trace/window.h"
#include <string.h>

PyObject *wk_py_raise(const wk_error *error) {
    if (error->status == WK_INTERRUPTED) {
        if (Py_MakePendingCalls() == 0) PyErr_SetNone(PyExc_KeyboardInterrupt);
        return NULL;
    }
    bool is_ours = error->status == WK_INTERNAL || error->status == WK_BAD_VALUE;
    PyObject *type = error->status == WK_NO_MEMORY ? PyExc_MemoryError
                     : is_ours                     ? PyExc_RuntimeError
                                                   : PyExc_ValueError;
    return PyErr_Format(type, "wick: %s", error->message);
}

PyObject *wk_py_raise_fault(const char *kind, const wk_error *error) {
    PyObject *type = strcmp(kind, "IndexError") == 0   ? PyExc_IndexError
                     : strcmp(kind, "ValueError") == 0 ? PyExc_ValueError
                                                       : PyExc_RuntimeError;
    /* This one is PyTorch's, which a saved model runs without. */
    PyObject *linalg = strcmp(kind, "_LinAlgError") == 0
                           ? PyDict_GetItemString(PyImport_GetModuleDict(), "torch.linalg")
                           : NULL;
    type = linalg ? PyObject_GetAttrString(linalg, "LinAlgError") : Py_NewRef(type);
    if (type) PyErr_Format(type, "%s", error->message);
    Py_XDECREF(type);
    return NULL;
}

int wk_py_read_ints(PyObject *sequence, int64_t *values, int capacity) {
    Py_ssize_t count = PySequence_Size(sequence);
    if (count > capacity) {
        PyErr_Format(PyExc_ValueError, "wick: expected at most %d numbers, got %zd", capacity, count);
        return -1;
    }
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *item = PySequence_GetItem(sequence, i);
        values[i] = item ? PyLong_AsLongLong(item) : -1;
        Py_XDECREF(item);
        if (values[i] == -1 && PyErr_Occurred()) return -1;
    }
    return (int)count;
}

void wk_py_fill(PyObject **sequence, int index, PyObject *item) {
    if (!item || (PyList_Check(*sequence) ? PyList_SetItem : PyTuple_SetItem)(*sequence, index, item) < 0)
        Py_CLEAR(*sequence);
}

PyObject *wk_py_int_tuple(const int64_t *values, int count) {
    PyObject *tuple = PyTuple_New(count);
    for (int i = 0; tuple && i < count; i++) wk_py_fill(&tuple, i, PyLong_FromLongLong(values[i]));
    return tuple;
}

static PyObject *string_tuple(const char *const *strings, int count) {
    PyObject *tuple = PyTuple_New(count);
    for (int i = 0; tuple && i < count; i++) wk_py_fill(&tuple, i, PyUnicode_FromString(strings[i]));
    return tuple;
}

static PyObject *counters(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    PyObject *values = PyDict_New();
    for (wk_counter counter = 0; values && counter < WK_COUNTER_COUNT; counter++) {
        PyObject *value = PyLong_FromLongLong(wk_counter_value(counter));
        if (!value || PyDict_SetItemString(values, wk_counter_name(counter), value) < 0) Py_CLEAR(values);
        Py_XDECREF(value);
    }
    return values;
}

static PyObject *reset_counters(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    wk_counters_reset();
    Py_RETURN_NONE;
}

static PyObject *supported_isas(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    const char *names[WK_ISA_COUNT];
    int count = 0;
    for (wk_isa isa = 0; isa < WK_ISA_COUNT; isa++)
        if (wk_isa_supported(isa)) names[count++] = wk_isa_name(isa);
    return string_tuple(names, count);
}

static PyObject *override_settings(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *isa, *disabled_passes;
    if (!PyArg_ParseTuple(args, "zz", &isa, &disabled_passes)) return NULL;
    wk_error error;
    if (wk_settings_override(isa, disabled_passes, &error) != WK_OK) return wk_py_raise(&error);
    Py_RETURN_NONE;
}

static PyObject *clear_program_cache(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_ssize_t limit = 0;
    if (!PyArg_ParseTuple(args, "|n", &limit)) return NULL;
    return PyLong_FromSize_t(wk_cache_reset((size_t)limit));
}

static PyObject *fail_allocation_after(PyObject *Py_UNUSED(module), PyObject *args) {
    long long count;
    return PyArg_ParseTuple(args, "L", &count) ? PyBool_FromLong(wk_fail_allocation_after(count)) : NULL;
}

static PyObject *fail_new_allocations(PyObject *Py_UNUSED(module), PyObject *armed) {
    return PyLong_FromLong(wk_fail_new_allocations(armed == Py_True));
}

static PyObject *pool_trim(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    wk_pool_trim();
    Py_RETURN_NONE;
}

static PyObject *pool_bytes_in_use(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    return PyLong_FromSize_t(wk_pool_bytes_in_use());
}

static PyObject *pool_most_bytes_in_use(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    return PyLong_FromSize_t(wk_pool_most_bytes_in_use());
}

static int add_names(PyObject *module, const char *name, const char *const *names, int count) {
    PyObject *tuple = string_tuple(names, count);
    int status = PyModule_AddObjectRef(module, name, tuple);
    Py_XDECREF(tuple);
    return status;
}

static int add_tables(PyObject *module) {
    const char *ops[WK_OP_COUNT], *dtypes[WK_DTYPE_COUNT], *formats[WK_FORMAT_COUNT];
    for (int i = 0; i < WK_FORMAT_COUNT; i++) formats[i] = wk_formats[i].name;
    for (int i = 0; i < WK_OP_COUNT; i++) ops[i] = wk_ops[i].name;
    for (int i = 0; i < WK_DTYPE_COUNT; i++) dtypes[i] = wk_dtype_name((wk_dtype)i);
    if (add_names(module, "OPS", ops, WK_OP_COUNT) < 0 ||
        PyModule_AddIntConstant(module, "LOSS_TILE_ROWS", WK_LONGEST_SLICE) < 0 ||
        PyModule_AddIntConstant(module, "FEWEST_TILED_CLASSES", WK_FEWEST_TILED_CLASSES) < 0 ||
        add_names(module, "DTYPES", dtypes, WK_DTYPE_COUNT) < 0 ||
        add_names(module, "FORMATS", formats, WK_FORMAT_COUNT) < 0 ||
        add_names(module, "INSTRUCTIONS", wk_tape_names, WK_TAPE_COUNT) < 0 ||
        add_names(module, "PASSES", wk_pass_names, WK_PASS_COUNT) < 0 ||
        PyModule_AddIntConstant(module, "DEVICE_OFFSET_BITS", WK_OFFSET_BITS) < 0)
        return -1;
    return PyModule_AddIntConstant(module, "MAX_RANK", WK_MAX_RANK);
}

PyMODINIT_FUNC PyInit__native(void) {
    static PyMethodDef functions[] = {
        {"counters", counters, METH_NOARGS, NULL},
        {"reset_counters", reset_counters, METH_NOARGS, NULL},
        {"supported_isas", supported_isas, METH_NOARGS, NULL},
        {"override_settings", override_settings, METH_VARARGS, NULL},
        {"clear_program_cache", clear_program_cache, METH_VARARGS, NULL},
        {"fail_allocation_after", fail_allocation_after, METH_VARARGS, NULL},
        {"fail_new_allocations", fail_new_allocations, METH_O, NULL},
        {"pool_trim", pool_trim, METH_NOARGS, NULL},
        {"pool_bytes_in_use", pool_bytes_in_use, METH_NOARGS, NULL},
        {"pool_most_bytes_in_use", pool_most_bytes_in_use, METH_NOARGS, NULL},
        {0},
    };
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "wick._native", .m_size = -1,
                                     .m_methods = functions};
    static PyMethodDef *const more_functions[] = {
        wk_py_guard_functions,  wk_py_interrupts_functions, wk_py_profile_functions,
        wk_py_spmd_functions,   wk_py_memo_functions,       wk_py_inspection_functions,
        wk_py_device_functions, wk_py_barrier_functions,    wk_py_shortcut_functions};
    static int (*const parts[])(PyObject *) = {add_tables,
                                               wk_py_add_kernel,
                                               wk_py_add_replay,
                                               wk_py_add_lowered_call,
                                               wk_py_add_graph,
                                               wk_py_add_weight,
                                               wk_py_add_host,
                                               wk_py_add_function,
                                               wk_py_add_model,
                                               wk_py_add_decoder,
                                               wk_py_add_session,
                                               wk_py_add_cuda_program,
                                               wk_py_add_cuda_capture};
    PyObject *module = PyModule_Create(&definition);
    for (size_t i = 0; module && i < sizeof more_functions / sizeof *more_functions; i++)
        if (PyModule_AddFunctions(module, more_functions[i]) < 0) Py_CLEAR(module);
    for (size_t i = 0; module && i < sizeof parts / sizeof *parts; i++)
        if (parts[i](module) < 0) Py_CLEAR(module);
    return module;
}
