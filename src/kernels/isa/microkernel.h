/* The register tile that all products are computed in. */
#ifndef WK_KERNELS_ISA_MICROKERNEL_H
#define WK_KERNELS_ISA_MICROKERNEL_H

#include "base/numbers.h"
#include "kernels/vec.h"

/* Three quarters of the registers hold sums. Six rows keep the row pointers in x86's general registers. */
#define TILE_ROWS 6
#define TILE_VECTORS (VEC_REGISTERS / 8)
#define TILE_COLUMNS ((int64_t)TILE_VECTORS * LANES)

#define LINE_BYTES 64

#define LINE_FLOATS 16

/* A stride of at least `floats` that spreads its rows over all sets of a cache. */
WK_INLINE int64_t odd_lines(int64_t floats) { return (wk_ceil_div(floats, LINE_FLOATS) | 1) * LINE_FLOATS; }

/* Brings a line, which need not exist, into L2. */
WK_INLINE void prefetch_address(intptr_t address) { __builtin_prefetch((const void *)address, 0, 2); }

/* The same into L1. */
WK_INLINE void prefetch_soon(intptr_t address) { __builtin_prefetch((const void *)address); }

/* Walks `runs` runs of bytes, so that the next operand arrives while this one is multiplied. All zero fetches
 * nothing. */
typedef struct {
    intptr_t next, end; /* in the current run */
    int64_t runs, length, stride;
    int64_t step; /* up to two lines */
} prefetcher;

WK_INLINE prefetcher prefetch_runs(intptr_t first, int64_t runs, int64_t floats, int64_t stride_floats) {
    intptr_t start = first & -LINE_BYTES, end = first + 4 * floats;
    return (prefetcher){start, end, runs, end - start, 4 * stride_floats, LINE_BYTES};
}

/* Spreads the walk over most of `steps` steps. A burst would hold all of L1's miss buffers, and stall the
 * loads that feed the FMAs. */
WK_INLINE void pace(prefetcher *ahead, int64_t steps) {
    ahead->step = wk_min(2 * (int64_t)LINE_BYTES, ahead->runs * ahead->length * 5 / (4 * steps + 1) + 1);
}

/* How many steps tile_accumulate takes while it multiplies `rows` rows by `floats` weights. */
WK_INLINE int64_t tile_steps(int64_t rows, int64_t floats) {
    return wk_ceil_div(rows, TILE_ROWS) * floats / LINE_FLOATS / 4;
}

WK_INLINE void prefetch_step(prefetcher *ahead) {
    if (ahead->next >= ahead->end) {
        if (ahead->runs <= 1) return;
        ahead->runs--;
        ahead->end += ahead->stride;
        ahead->next = ahead->end - ahead->length;
    }
    prefetch_address(ahead->next);
    ahead->next += ahead->step;
    prefetch_address(ahead->next - LINE_BYTES);
}

/* An FMA that stays in its place and in its register; left free, GCC reorders a tile's FMAs until they spill.
 */
WK_INLINE void accumulate(vec *sum, vec a, vec b) {
    vec value = *sum;
#if defined(WK_BUILD_AVX2) || defined(WK_BUILD_AVX512)
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(value) : "v"(a), "v"(b));
#else
    value = vec_fma(a, b, value);
#endif
    *sum = value;
}

WK_INLINE void tile_step(int rows, int vectors, vec *sums, const float *const *a, int64_t k, const float *b) {
    vec weights[TILE_VECTORS];
    WK_UNROLL for (int v = 0; v < vectors; v++) weights[v] = vec_load(b + (int64_t)v * LANES);
    WK_UNROLL for (int r = 0; r < rows; r++) {
        vec value = vec_splat(a[r][k]);
        WK_UNROLL for (int v = 0; v < vectors; v++) accumulate(&sums[r * vectors + v], value, weights[v]);
    }
}

/* sums[row][vector] += a[row][k] * b[k][vector], for k from 0 to `depth` in that order. `b` is a panel of
 * exactly `vectors` vectors a row. `rows` and `vectors` must be constants. */
WK_INLINE void tile_accumulate(int rows, int vectors, vec *sums, const float *const *a, const float *b,
                               int64_t depth, prefetcher *ahead) {
    int64_t width = (int64_t)vectors * LANES, k = 0;
    for (; k + 4 <= depth; k += 4, b += 4 * width) {
        WK_UNROLL for (int64_t line = 0; line < TILE_COLUMNS; line += LINE_FLOATS) prefetch_step(ahead);
        WK_UNROLL for (int i = 0; i < 4; i++) tile_step(rows, vectors, sums, a, k + i, b + i * width);
    }
    for (; k < depth; k++, b += width) tile_step(rows, vectors, sums, a, k, b);
}

/* How many of `left` rows the next tile takes. Tiles share the rows evenly, because a small one has too few
 * sums to hide the latency of an FMA. */
WK_INLINE int next_tile_rows(int64_t left) {
    if (left > (int64_t)(TILE_ROWS - 1) * (TILE_ROWS - 1)) return TILE_ROWS;
    uint8_t tiles = (uint8_t)wk_ceil_div(left, TILE_ROWS);
    return (uint8_t)(left + tiles - 1) / tiles;
}

/* X(rows, vectors) for each shape of tile. */
#define FOR_TILE_ROWS(X, vectors)                                                                            \
    X(1, vectors) X(2, vectors) X(3, vectors) X(4, vectors) X(5, vectors) X(6, vectors)
#if TILE_VECTORS == 2
#define FOR_TILE_SHAPES(X) FOR_TILE_ROWS(X, 1) FOR_TILE_ROWS(X, 2)
#else
#define FOR_TILE_SHAPES(X) FOR_TILE_ROWS(X, 1) FOR_TILE_ROWS(X, 2) FOR_TILE_ROWS(X, 3) FOR_TILE_ROWS(X, 4)
#endif

#endif
