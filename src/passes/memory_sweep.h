#ifndef WK_PASSES_PLAN_SWEEP_H
#define WK_PASSES_PLAN_SWEEP_H

#include "passes/schedule.h"

/* As wk_plan_memory, in time that is linear in the buffers and the tasks. */
size_t wk_plan_by_sweep(wk_buffer *const *buffers, int count, wk_arena *arena);

#endif
