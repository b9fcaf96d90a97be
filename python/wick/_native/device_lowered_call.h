/* _native.LoweredCall: a lowered call, in the form that recording replays. */
#ifndef WK_NATIVE_DEVICE_LOWERED_CALL_H
#define WK_NATIVE_DEVICE_LOWERED_CALL_H

#include "device_arguments.h"

typedef struct wk_lowered_call wk_lowered_call;

/* NULL with an exception for any other object. */
const wk_lowered_call *wk_py_lowered_call(PyObject *object);
size_t wk_lowered_call_bytes(const wk_lowered_call *lowered);
/* Whether the numbers are within the lowered call's limits. */
bool wk_lowered_call_serves(const wk_lowered_call *lowered, const wk_arguments *arguments);
/* Whether a written tensor overlaps itself or another argument, so that the order of writes would matter. */
bool wk_lowered_call_overlaps(const wk_lowered_call *lowered, const wk_arguments *arguments);
/* Records the call and returns its result. */
PyObject *wk_lowered_call_record(const wk_lowered_call *lowered, const wk_arguments *arguments);

/* The bytes of a number as one element of bool, i64, f32 or f64. */
int64_t wk_leaf_element(const wk_leaf *leaf, wk_dtype dtype);

#endif
