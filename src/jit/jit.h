/* The JIT: the loops' code generator for AVX2, AVX-512 and NEON. */
#ifndef WK_JIT_JIT_H
#define WK_JIT_JIT_H

#include "loops/routine.h"

/* NULL if the instruction set has no encoder. It gives no code under WICK_JIT=0, for a routine that is too
 * large for a frame, or without executable memory. */
const wk_code_generator *wk_jit(wk_isa isa);

/* The memory of all routines. The store forgets the oldest ones beyond a quarter of the limit; those that an
 * arena owns stay, and at the limit no more are made. */
#define WK_CODE_LIMIT ((size_t)64 << 20)
size_t wk_code_bytes(void);
void wk_code_store_clear(void);

#endif
