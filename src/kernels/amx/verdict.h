/* Whether this process uses AMX. That is decided once, when a kernel first could. */
#ifndef WK_KERNELS_AMX_VERDICT_H
#define WK_KERNELS_AMX_VERDICT_H

#include <stdbool.h>

/* `passes_check` tries the instructions, and is called only where they are permitted. */
bool wk_uses_amx(bool (*passes_check)(void));
/* For tests: the next call decides again. */
void wk_forget_amx_verdict(void);

#endif
