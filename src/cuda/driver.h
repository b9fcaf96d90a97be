/* The calls of NVIDIA's driver API that Wick makes. The library is loaded at the first use. */
#ifndef WK_CUDA_DRIVER_H
#define WK_CUDA_DRIVER_H

#include "wick.h"
#include <stdbool.h>
#include <stddef.h>

/* X(name, what follows it in the symbol, parameters). Handles are pointers, and enums are ints. */
#define WK_DRIVER_CALLS(X)                                                                                   \
    X(Init, "", unsigned flags)                                                                              \
    X(DriverGetVersion, "", int *version)                                                                    \
    X(GetErrorString, "", int result, const char **text)                                                     \
    X(DeviceGet, "", int *handle, int ordinal)                                                               \
    X(DeviceGetAttribute, "", int *value, int attribute, int handle)                                         \
    X(DevicePrimaryCtxRetain, "", void **context, int handle)                                                \
    X(CtxPushCurrent, "_v2", void *context)                                                                  \
    X(CtxPopCurrent, "_v2", void **context)                                                                  \
    X(ModuleLoadDataEx, "", void **module, const void *text, unsigned count, int *options, void **values)    \
    X(ModuleGetFunction, "", void **function, void *module, const char *name)                                \
    X(LaunchKernel, "", void *function, unsigned blocks_x, unsigned blocks_y, unsigned blocks_z,             \
      unsigned threads_x, unsigned threads_y, unsigned threads_z, unsigned shared_bytes, void *stream,       \
      void **parameters, void **extra)                                                                       \
    X(MemHostAlloc, "", void **memory, size_t bytes, unsigned flags)                                         \
    X(MemHostGetDevicePointer, "_v2", char **on_device, void *memory, unsigned flags)                        \
    X(StreamCreate, "", void **stream, unsigned flags)                                                       \
    X(StreamIsCapturing, "", void *stream, int *status)                                                      \
    X(StreamSynchronize, "", void *stream)

typedef struct {
#define WK_MEMBER(name, suffix, ...) int (*name)(__VA_ARGS__);
    WK_DRIVER_CALLS(WK_MEMBER)
#undef WK_MEMBER
} wk_driver;

/* Filled once wk_cuda_enter has succeeded. */
extern wk_driver wk_cu;

/* Makes the device's primary context, which is PyTorch's, current on this thread until wk_cuda_leave. */
wk_status wk_cuda_enter(int device, wk_error *error);
void wk_cuda_leave(void);

/* Turns a call's result into a status. */
wk_status wk_cuda_status(int result, const char *action, wk_error *error);

#endif
