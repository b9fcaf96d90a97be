/* Finds the grid that some values are rounded to. It has 254 steps from the least value to the greatest, and
 * holds zero exactly. With a NaN or an infinity among the values, its scale is NaN. */
#ifndef WK_KERNELS_INT8_GRIDS_H
#define WK_KERNELS_INT8_GRIDS_H

#include "kernels/int8/isa/lanes.h"
#include <float.h>

/* Of each of a chunk's places. As signed integers, floats are largest if positive, and as unsigned ones if
 * negative. */
typedef struct {
    ivec high[CHUNK_VECTORS];
    uvec low[CHUNK_VECTORS];
} extremes;

WK_INLINE extremes no_extremes(void) {
    extremes found;
    WK_UNROLL for (int v = 0; v < CHUNK_VECTORS; v++) found.high[v] = (ivec){0},
                                                      found.low[v] = (uvec){0} + (1u << 31);
    return found;
}

WK_INLINE vec load_some(const float *from, int64_t first, int64_t count) {
    return vec_load_first(from + wk_min(first, count), (int)wk_min(wk_max(count - first, 0), LANES));
}

WK_INLINE void include(extremes *found, int64_t v, vec values) {
    found->high[v] = greater_signed(found->high[v], (ivec)values);
    found->low[v] = greater_unsigned(found->low[v], (uvec)values);
}

/* A grid in each lane. The low bits of value * inverse + shift are the value's integer. */
typedef struct {
    vec scale, inverse, shift;
} grid_lanes;

WK_INLINE grid_lanes fit_grids(vec high, vec low) {
    ivec is_finite = (high <= FLT_MAX) & (low <= FLT_MAX);
    vec scale = vec_greater(high / 254 + low / 254, vec_splat(FLT_MIN)), inverse = 1 / scale;
    return (grid_lanes){vec_select(is_finite, scale, vec_splat(__builtin_nanf(""))), inverse,
                        vec_select(is_finite, low * inverse, vec_zero()) + ROUNDER};
}

#endif
