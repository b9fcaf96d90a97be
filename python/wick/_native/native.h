/* What the files of the CPython extension share. It uses only the stable ABI of Python 3.11. */
#ifndef WK_NATIVE_H
#define WK_NATIVE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "base/memo.h"
#include "base/memory.h"
#include "runtime/program.h"

/* Raises the exception that suits the error, and returns NULL. */
PyObject *wk_py_raise(const wk_error *error);
/* The same for a check that failed, with the kind of its text. */
PyObject *wk_py_raise_fault(const char *kind, const wk_error *error);

/* Let go of the GIL to run programs, which Ctrl-C may then stop; and take it back. */
PyThreadState *wk_py_pause(void);
void wk_py_resume(PyThreadState *thread);
/* Takes the current exception, which the main thread raises when it next runs Python code. */
void wk_py_raise_later(void);

/* The graph inside a _native.Graph, which owns it; NULL with an exception for any other object. */
wk_graph *wk_py_graph(PyObject *object);
/* A _native.Graph that takes over the graph, also on failure. NULL stands for a lack of memory. */
PyObject *wk_py_own_graph(wk_graph *graph);

/* The same two for a _native.Model, which is not NULL. */
const wk_model *wk_py_model(PyObject *object);
PyObject *wk_py_own_model(wk_model *model);

/* Reads a sequence of at most `capacity` ints. Returns their count, or -1 with an exception. */
int wk_py_read_ints(PyObject *sequence, int64_t *values, int capacity);
PyObject *wk_py_int_tuple(const int64_t *values, int count);
/* Gives `item` to a new tuple or list; if there is none, drops that. */
void wk_py_fill(PyObject **sequence, int index, PyObject *item);

/* The end of a destructor: frees an instance of one of the module's types. */
static inline void wk_py_free_instance(PyObject *self) {
    PyObject *type = (PyObject *)Py_TYPE(self);
    PyObject_Free(self);
    Py_DECREF(type);
}

/* For a type that C has no need to name; -1 with an exception. */
static inline int wk_py_add_type(PyObject *module, PyType_Spec *spec) {
    PyObject *type = PyType_FromSpec(spec);
    int outcome = type ? PyModule_AddType(module, (PyTypeObject *)type) : -1;
    Py_XDECREF(type);
    return outcome;
}

/* Its items are references to objects. */
extern wk_memo wk_py_lowered_calls;

/* Of the files that have only functions to add to the module. */
extern PyMethodDef wk_py_guard_functions[], wk_py_interrupts_functions[], wk_py_profile_functions[],
    wk_py_spmd_functions[], wk_py_memo_functions[], wk_py_inspection_functions[], wk_py_device_functions[],
    wk_py_barrier_functions[], wk_py_shortcut_functions[];

/* Each adds one file's types and functions to the module; -1 with an exception on failure. */
int wk_py_add_kernel(PyObject *module);
int wk_py_add_lowered_call(PyObject *module);
int wk_py_add_replay(PyObject *module);
int wk_py_add_graph(PyObject *module);
int wk_py_add_weight(PyObject *module);
int wk_py_add_host(PyObject *module);
int wk_py_add_model(PyObject *module);
int wk_py_add_function(PyObject *module);
int wk_py_add_decoder(PyObject *module);
int wk_py_add_session(PyObject *module);
int wk_py_add_cuda_program(PyObject *module);
int wk_py_add_cuda_capture(PyObject *module);

#endif
