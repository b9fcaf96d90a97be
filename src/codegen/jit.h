/* Machine code for a chain, which saves the interpreter's branches between its links. The interpreter defines
 * what the code does, and runs whatever has none. */
#ifndef WK_CODEGEN_JIT_H
#define WK_CODEGEN_JIT_H

#include "codegen/primitives.h"

/* Elements that the code takes through the chain at a time. */
#define WK_JIT_BLOCK 96

/* Runs the chain on the first `count` elements, a positive multiple of WK_JIT_BLOCK. */
typedef void wk_native_chain(char *const *places, int64_t count);

/* NULL if a link has no encoding or there is no memory for the code. */
wk_native_chain *wk_jit_avx2(const wk_link *links);

/* An executable copy of the bytes that lasts as long as the process, shared with any equal one; or NULL. */
void *wk_intern_code(const uint8_t *bytes, size_t count);

#endif
