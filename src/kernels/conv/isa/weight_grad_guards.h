/* The steps of a weight's gradient by Winograd's method that read a round's tiles as they lie. */
#ifndef WK_KERNELS_CONV_ISA_WEIGHT_GRAD_GUARDS_H
#define WK_KERNELS_CONV_ISA_WEIGHT_GRAD_GUARDS_H

#include "kernels/conv/isa/winograd_guards.h"
#include "kernels/conv/weight_grad.h"

#define wk_guard_round WK_PER_ISA(wk_guard_round)
#define wk_settle_taps WK_PER_ISA(wk_settle_taps)

/* `guard` of wk_weight_grad_transform_kernels. */
bool wk_guard_round(wk_round *round, int64_t channels);

/* The lanes that are not finite, or within 4 epsilons of their reach, which is how large they could be if
 * nothing cancelled. They may be mere rounding errors, in place of a zero or with the wrong sign. */
WK_INLINE ivec is_in_doubt(vec magnitude, vec reach) { return ~(magnitude - 0x1p-21f * reach >= 0); }

/* Corrects the marked taps and those in doubt, of the region's channel `input` and a vector of its channels
 * from `output` on. Returns how many it has summed again. */
int wk_settle_taps(const wk_round *round, int64_t input, int64_t output, vec reach, vec taps[9]);

#endif
