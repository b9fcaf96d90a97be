/* The lowest of the device's files: its hooks, errors and tensors. Every function here and above needs the
 * GIL.
 *
 * Each file uses only those before it: device, device_arguments, device_lowered_call, device_kernel,
 * device_inspect, device_barriers, device_shortcuts. */
#ifndef WK_NATIVE_DEVICE_H
#define WK_NATIVE_DEVICE_H

#include "dlpack.h"
#include "trace/trace.h"

/* What device_start was given. */
typedef struct {
    PyObject *get_num_threads, *get_default_dtype, *describe_failure, *recover, *draw_seed;
    PyObject *generator_type, *constant_types;
} wk_device_hooks;

extern wk_device_hooks wk_device;

/* Raises the error's exception, and returns NULL. */
PyObject *wk_device_raise(const wk_trace_error *error);
PyObject *wk_device_none_or_raise(wk_status status, const wk_trace_error *error);
/* Lets Python undo its part of a failed step, and leaves the exception as it is. */
void wk_device_recover(void);
/* False for a dtype or rank that the IR lacks. */
bool wk_tensor_window(const wk_tensor *tensor, wk_window *window);
/* For a complex tensor: the window on its real and imaginary parts, which lie along one more first dimension.
 */
bool wk_parts_window(const wk_tensor *tensor, wk_window *window);
/* A tensor on a new storage, laid out as `window`, whose address this sets. */
PyObject *wk_device_tensor_new(wk_window *window, int device_index);
/* The complex one whose parts are laid out so. */
PyObject *wk_device_complex_new(wk_window *parts, int device_index);

#endif
