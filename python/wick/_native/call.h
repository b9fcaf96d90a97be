/* The steady call of torch.compile. A plan runs steps, a segment's variants find the executable for its
 * arguments, and that runs a program. They hand each other arrays, so a call allocates only its results. */
#ifndef WK_NATIVE_CALL_H
#define WK_NATIVE_CALL_H

#include "native.h"

/* An object keeps the memory that its calls work in as `*spare`. A call that finds it taken, by another
 * thread or by a call further out, gets its own. NULL with an exception. */
static inline void *wk_room_take(void **spare, size_t bytes) {
    void *room = *spare ? *spare : wk_alloc(bytes);
    *spare = NULL;
    return room ? room : PyErr_NoMemory();
}

static inline void wk_room_give(void **spare, void *room) {
    wk_free(*spare);
    *spare = room;
}

/* A tuple of the objects; NULL with an exception. */
static inline PyObject *wk_py_tuple(PyObject *const *objects, int count) {
    PyObject *tuple = PyTuple_New(count);
    for (int i = 0; tuple && i < count; i++) PyTuple_SetItem(tuple, i, Py_NewRef(objects[i]));
    return tuple;
}

/* A tuple's items, borrowed, with `more` empty places behind them, for wk_free; NULL with an exception. */
static inline PyObject **wk_py_items(PyObject *tuple, int more) {
    Py_ssize_t count = PyTuple_Size(tuple);
    if (count < 0) return NULL;
    PyObject **items = (PyObject **)wk_alloc_array((size_t)(count + more), sizeof *items);
    if (!items) PyErr_NoMemory();
    for (Py_ssize_t i = 0; items && i < count; i++) items[i] = PyTuple_GetItem(tuple, i);
    return items;
}

/* How many results a _native.Executable gives; -1, without an exception, for any other object. */
int wk_executable_result_count(PyObject *object);
/* Returns 1 and fills `results`; 0, having done nothing, if an argument does not match; -1 with an
 * exception. `results` arrives holding NULLs, and keeps them unless the answer is 1. */
int wk_executable_run(PyObject *object, PyObject *const *arguments, int count, PyObject **results);

/* The same for a _native.Variants, which takes any arguments: false with an exception. */
int wk_variants_result_count(PyObject *object);
bool wk_variants_run(PyObject *object, PyObject *const *arguments, int count, PyObject **results);

#endif
