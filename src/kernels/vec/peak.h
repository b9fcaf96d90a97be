/* What the machine can do, for the benchmark and for profiles. */
#ifndef WK_KERNELS_PEAK_H
#define WK_KERNELS_PEAK_H

#include "base/cpu.h"

typedef struct {
    double flops_per_second; /* of float32 multiply-adds */
    double bytes_per_second; /* read from memory */
} wk_limits;

/* Each figure is the best of several attempts. False if there is no memory to read. */
bool wk_measure_limits(wk_target target, wk_limits *limits);

/* Both loops return a value that depends on all their work, so that none of it can be dropped. */
typedef struct {
    int flops_per_round;
    float (*multiply_add)(int64_t rounds, float factor);
    /* `count` is a multiple of 1024. */
    float (*sum)(const float *values, int64_t count);
} wk_peak_loops;

WK_DECLARE_PER_ISA(wk_peak_loops, wk_peak_loops_for)

#endif
