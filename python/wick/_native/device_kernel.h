/* _native.Kernel: what PyTorch's dispatcher calls for one op. */
#ifndef WK_NATIVE_DEVICE_KERNEL_H
#define WK_NATIVE_DEVICE_KERNEL_H

#include "native.h"

int wk_py_add_kernel(PyObject *module);

#endif
