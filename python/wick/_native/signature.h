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

/* How many arguments a _native.Signature describes; -1 with an exception for any other object. */
int wk_signature_count(PyObject *object);

/* Checks against a Signature the tuple `arguments`, which may stop short of its end, and `packs`, which is
 * None or a tuple with a PackCache or None for each argument. Returns 1 if they match, and then has filled
 * `inputs`, pointing into `numbers` where needed; 0 if they don't; -1 with an exception. */
int wk_signature_bind(PyObject *object, PyObject *arguments, PyObject *packs, wk_argument *inputs,
                      wk_number *numbers);

/* Returns 1 and the cache inside a _native.PackCache if `object`, whose memory is at `data`, is still the
 * tensor that it was made for; else 0, or -1 with an exception. */
int wk_pack_cache_for(PyObject *cache, PyObject *object, const void *data, wk_pack_cache **packs);

/* Fills `input` and returns true if `cache` is a PackCache that owns `object`, which then needs no reading.
 */
bool wk_pack_cache_owns(PyObject *cache, const PyObject *object, wk_argument *input);

#endif
