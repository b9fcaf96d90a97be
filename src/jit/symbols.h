#ifndef WK_JIT_SYMBOLS_H
#define WK_JIT_SYMBOLS_H

#include "loops/routine.h"

/* Under WICK_DEBUG=perf, names the code by its ops in the file that Linux's perf reads. */
void wk_name_code(const void *code, size_t bytes, const wk_routine_source *source);

#endif
