/* The loops that find the machine's limits, for one instruction set. */
#ifndef WK_KERNELS_PEAK_H
#define WK_KERNELS_PEAK_H

#include "base/cpu.h"

/* Both loops return a value that depends on all their work, so that none of it can be dropped. */
typedef struct {
    int flops_per_round;
    float (*multiply_add)(int64_t rounds, float factor);
    /* `count` is a multiple of 1024. */
    float (*sum)(const float *values, int64_t count);
} wk_peak_loops;

WK_DECLARE_PER_ISA(wk_peak_loops, wk_peak_loops_for)

#endif
