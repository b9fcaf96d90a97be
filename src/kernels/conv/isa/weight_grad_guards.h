/* The steps of a weight's gradient by Winograd's method that read a round's tiles as they lie. */
#ifndef WK_KERNELS_CONV_ISA_WEIGHT_GRAD_GUARDS_H
#define WK_KERNELS_CONV_ISA_WEIGHT_GRAD_GUARDS_H

#include "kernels/conv/isa/winograd_guards.h"
#include "kernels/conv/weight_grad.h"

#define wk_guard_round WK_PER_ISA(wk_guard_round)
#define wk_sum_tap WK_PER_ISA(wk_sum_tap)

/* `guard` of wk_weight_grad_transform_kernels. */
bool wk_guard_round(const wk_round *round, int64_t channels);

/* A round's sum for one tap, as it is defined: for the region's channel `input`, and a vector of its channels
 * from `output` on. */
vec wk_sum_tap(const wk_round *round, int64_t input, int64_t output, int tap);

#endif
