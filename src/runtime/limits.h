/* What the machine can do, for the benchmark and for profiles. */
#ifndef WK_RUNTIME_LIMITS_H
#define WK_RUNTIME_LIMITS_H

#include "base/cpu.h"

typedef struct {
    double flops_per_second; /* of float32 multiply-adds */
    double bytes_per_second; /* read from memory */
} wk_limits;

/* Each figure is the best of several attempts. False if there is no memory to read. */
bool wk_measure_limits(wk_target target, wk_limits *limits);

#endif
