/* Applies an epilogue to sums that are in registers. */
#ifndef WK_KERNELS_ISA_FINISH_H
#define WK_KERNELS_ISA_FINISH_H

#include "kernels/epilogue.h"
#include "kernels/vec/prefetch.h"
#include <math.h>

WK_INLINE vec load_lanes(const float *from, int lanes) {
    return lanes == LANES ? vec_load(from) : vec_load_first(from, lanes);
}

WK_INLINE void store_lanes(float *to, vec value, int lanes) {
    if (lanes == LANES)
        vec_store(to, value);
    else if (lanes == LANES / 2)
        memcpy(to, &value, sizeof value / 2); /* a masked store is slow on AMD's cores */
    else
        vec_store_first(to, value, lanes);
}

/* Where sums[row][vector] belong: row r starts at element `first + offsets[r]` of the result, in channel
 * `channel`. `rows` and `vectors` must be constants. A row's last vector has only `lanes` lanes. */
typedef struct {
    int rows, vectors, lanes;
    int64_t channel, first;
    const int64_t *offsets;
    bool is_spaced; /* a constant: there are no offsets, and the rows lie `pitch` apart */
    int64_t pitch;
} sum_places;

/* The address of row `r`, given that of the row before it. The compiler must not see the steps: it would keep
 * every multiple of the pitch, more than there are registers for. */
WK_INLINE intptr_t next_row(intptr_t before, const float *array, sum_places at, int r) {
    if (!at.is_spaced) return (intptr_t)array + 4 * at.first + 4 * at.offsets[r];
    if (r == 0) return (intptr_t)array + 4 * at.first;
    before += 4 * at.pitch;
    __asm__("" : "+r"(before));
    return before;
}

WK_INLINE int lanes_of(sum_places at, int64_t vector) { return vector == at.vectors - 1 ? at.lanes : LANES; }

WK_INLINE void add_elements(vec *sums, const float *array, sum_places at) {
    const float *row = NULL;
    WK_UNROLL for (int r = 0; r < at.rows; r++) {
        row = (const float *)next_row((intptr_t)row, array, at, r);
        WK_UNROLL for (int64_t v = 0; v < at.vectors; v++) sums[(int64_t)r * at.vectors + v] +=
            load_lanes(row + v * LANES, lanes_of(at, v));
    }
}

WK_INLINE void store_elements(const vec *sums, float *array, sum_places at) {
    float *row = NULL;
    WK_UNROLL for (int r = 0; r < at.rows; r++) {
        row = (float *)next_row((intptr_t)row, array, at, r);
        WK_UNROLL for (int64_t v = 0; v < at.vectors; v++)
            store_lanes(row + v * LANES, sums[(int64_t)r * at.vectors + v], lanes_of(at, v));
    }
}

/* The elements need not exist. */
WK_INLINE void prefetch_elements(const float *array, sum_places at, bool writes) {
    intptr_t row = 0;
    WK_UNROLL for (int r = 0; r < at.rows; r++) {
        row = next_row(row, array, at, r);
        WK_UNROLL for (int line = 0; line < at.vectors * LANES; line += WK_LINE_FLOATS) {
            intptr_t address = row + 4 * line;
            if (writes)
                prefetch_to_write(address);
            else
                prefetch_soon(address);
        }
    }
}

/* All of the epilogue but its activation, which works on stored results. */
WK_INLINE void finish_sums(vec *sums, const wk_epilogue *epilogue, sum_places at) {
    int count = at.rows * at.vectors;
    if (epilogue->bias) {
        WK_UNROLL for (int64_t v = 0; v < at.vectors; v++) {
            vec bias = load_lanes(epilogue->bias + at.channel + v * LANES, lanes_of(at, v));
            WK_UNROLL for (int64_t i = v; i < count; i += at.vectors) sums[i] += bias;
        }
    }
    if (epilogue->scale) {
        WK_UNROLL for (int64_t v = 0; v < at.vectors; v++) {
            vec scale = load_lanes(epilogue->scale + at.channel + v * LANES, lanes_of(at, v));
            vec shift = load_lanes(epilogue->shift + at.channel + v * LANES, lanes_of(at, v));
            WK_UNROLL for (int64_t i = v; i < count; i += at.vectors) sums[i] =
                vec_fma(sums[i], scale, shift);
        }
    }
    if (epilogue->residual) add_elements(sums, epilogue->residual, at);
    if (epilogue->clamps) {
        /* vec_clamp in two halves, since a ReLU needs only one. */
        vec low = vec_splat(epilogue->low), high = vec_splat(epilogue->high);
        WK_UNROLL for (int i = 0; i < count; i++) sums[i] = vec_greater(low, sums[i]);
        if (epilogue->high < INFINITY) {
            WK_UNROLL for (int i = 0; i < count; i++) sums[i] = vec_lesser(high, sums[i]);
        }
    }
}

#endif
