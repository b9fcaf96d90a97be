/* What a compiled call expects of its arguments, and reading them for a run. */
#ifndef WK_NATIVE_SIGNATURE_H
#define WK_NATIVE_SIGNATURE_H

#include "dlpack.h"

/* Where a run finds an argument that is a Python number. */
typedef union {
    bool flag;
    int64_t integer;
    double real;
} wk_number;

/* False for an object that is no bool, int or float, or for an int that needs more than 64 bits. */
bool wk_number_read(PyObject *object, wk_number *number);

/* How many arguments a _native.Signature describes; -1 with an exception for any other object. */
int wk_signature_count(PyObject *object);

/* The memory that a Signature holds, and the memory that binding to it needs. */
size_t wk_signature_bytes(PyObject *object);
size_t wk_signature_room(PyObject *object);

/* Checks against a Signature the arguments, which may stop short of its end, and `packs`, which is NULL or a
 * tuple with a PackCache or None for each argument. Returns 1 if they match, and then `room` starts with
 * their inputs; 0 if they don't; -1 with an exception. */
int wk_signature_bind(PyObject *object, PyObject *const *arguments, int count, PyObject *packs,
                      wk_argument *room);

/* The same check for a tuple of arguments, as a bool; NULL with an exception. */
PyObject *wk_signature_matches(PyObject *self, PyObject *arguments, PyObject *packs);

/* Returns 1, and fills `input`, if `object` is the tensor that a _native.PackCache was made for, with the
 * same memory, layout and contents; else 0, or -1 with an exception. */
int wk_pack_cache_for(PyObject *cache, PyObject *object, wk_argument *input);

#endif
