/* What the extension's files for sharding share. Every function needs the GIL. */
#ifndef WK_NATIVE_SPMD_H
#define WK_NATIVE_SPMD_H

#include "native.h"
#include "spmd/process.h"

PyObject *wk_py_device_tuple(const int *devices, int count);

/* Callbacks that call the object's methods, and keep it for good; NULL with an exception. */
const wk_peers *wk_py_peers(PyObject *object);

#endif
