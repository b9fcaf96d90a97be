/* What the guards of Winograd's method share.
 *
 * The transforms mix all the pixels of a patch and all the taps of a filter, so a result takes rounding
 * errors from values that its definition never meets. The guards find the results for which that could
 * matter, and these are computed directly. docs/numerics.md states the bound that this holds. */
#ifndef WK_KERNELS_CONV_ISA_WINOGRAD_GUARDS_H
#define WK_KERNELS_CONV_ISA_WINOGRAD_GUARDS_H

#include "kernels/math/vec_math.h"

/* Sums of squares start from these, so that none is ever subnormal, which is slow. That of the patches starts
 * higher, so that a window whose squares underflow never covers it. */
#define WINDOW_FLOOR 0x1p-124f
#define PATCH_FLOOR 0x1p-104f

/* Whether a patch has at most 16 times the norm of a window, given their sums of squares. False if the
 * patch's is not finite. */
WK_INLINE bool window_covers(double window, double patch) { return patch / (16 * 16) < window; }

/* The lanes that are no multiples of 1/256. Sums of the others' products are often exact. */
WK_INLINE ivec has_fraction(vec values) { return values + 0x1.8p15f - 0x1.8p15f != values; }

WK_INLINE float lane_total(vec lanes) {
    WK_UNROLL for (int step = LANES / 2; step > 0; step /= 2) lanes +=
        vec_shuffle(lanes, vec_lane_numbers() ^ step);
    return lanes[0];
}

#endif
