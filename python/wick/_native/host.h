/* Python as the host of functions. Everything needs the GIL. */
#ifndef WK_NATIVE_HOST_H
#define WK_NATIVE_HOST_H

#include "dlpack.h"
#include "function/function.h"

/* NULL, with an exception, until _native.start_host has been called. */
const wk_function_host *wk_py_host(void);

/* iteration.c */
extern PyMethodDef wk_py_iteration_functions[];

/* A tensor from `allocator(shape, strides, dtype)`, and its memory; NULL with an exception. */
PyObject *wk_py_allocate(PyObject *allocator, const wk_port *port, const int64_t *strides, void **data);
/* function.c: raises the exception for a run that has failed, and returns NULL. */
PyObject *wk_py_raise_failure(wk_status status, const wk_fault *fault, wk_error *error);

/* A tuple of the objects; NULL with an exception. */
PyObject *wk_py_tuple(void *const *objects, int count);

/* Returns 1 and fills `argument` if `object`, which is `tensor`, is still what the _native.Weight was made
 * for; else 0, or -1 with an exception. */
int wk_py_weight_serves(PyObject *cache, PyObject *object, const wk_tensor *tensor, wk_argument *argument);

#endif
