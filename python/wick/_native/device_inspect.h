/* Watching the device's programs, and capturing its pending work. */
#ifndef WK_NATIVE_DEVICE_INSPECT_H
#define WK_NATIVE_DEVICE_INSPECT_H

#include "native.h"

int wk_py_add_inspection(PyObject *module);

#endif
