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

/* Walks `runs` runs of memory a cache line at a time, so that the next operand arrives while this one is
 * multiplied. Its addresses need not be valid. All zero fetches nothing. */
typedef struct {
    uintptr_t next, end; /* in the current run */
    int64_t runs, run_bytes, stride_bytes;
} prefetcher;

WK_INLINE prefetcher prefetch_runs(const float *first, int64_t runs, int64_t length, int64_t stride) {
    int64_t skew = (int64_t)((uintptr_t)first % LINE_BYTES), bytes = length * 4 + skew;
    uintptr_t start = (uintptr_t)first - (uintptr_t)skew;
    return (prefetcher){start, start + (uintptr_t)bytes, runs, bytes, stride * 4};
}

WK_INLINE void prefetch_line(prefetcher *ahead) {
    if (ahead->next >= ahead->end) {
        if (ahead->runs <= 1) return;
        ahead->runs--;
        ahead->end += (uintptr_t)ahead->stride_bytes;
        ahead->next = ahead->end - (uintptr_t)ahead->run_bytes;
    }
    __builtin_prefetch((const void *)ahead->next, 0, 2); /* NOLINT(performance-no-int-to-ptr) */
    ahead->next += LINE_BYTES;
}

WK_INLINE void tile_step(int rows, int vectors, vec *sums, const float *const *a, int64_t k, const float *b) {
    vec weights[TILE_VECTORS];
    WK_UNROLL for (int v = 0; v < vectors; v++) weights[v] = vec_load(b + (int64_t)v * LANES);
    WK_UNROLL for (int r = 0; r < rows; r++) {
        vec value = vec_splat(a[r][k]);
        WK_UNROLL for (int v = 0; v < vectors; v++) sums[r * vectors + v] =
            vec_fma(value, weights[v], sums[r * vectors + v]);
    }
}

/* sums[row][vector] += a[row][k] * b[k][vector], for k from 0 to `depth` in that order. `b` is a panel of
 * exactly `vectors` vectors a row. `rows` and `vectors` must be constants. */
WK_INLINE void tile_accumulate(int rows, int vectors, vec *sums, const float *const *a, const float *b,
                               int64_t depth, prefetcher *ahead) {
    int64_t width = (int64_t)vectors * LANES, k = 0;
    for (; k + 4 <= depth; k += 4, b += 4 * width) {
        WK_UNROLL for (int64_t line = 0; line < TILE_COLUMNS; line += LINE_FLOATS) prefetch_line(ahead);
        WK_UNROLL for (int i = 0; i < 4; i++) tile_step(rows, vectors, sums, a, k + i, b + i * width);
    }
    for (; k < depth; k++, b += width) tile_step(rows, vectors, sums, a, k, b);
}

/* How many of `left` rows the next tile takes. The last tiles share their rows evenly, because one of under
 * four rows has too few sums to hide the latency of an FMA. */
WK_INLINE int next_tile_rows(int64_t left) {
    if (left <= TILE_ROWS) return (int)left;
    if (left <= 2 * (int64_t)TILE_ROWS) return (int)(left + 1) / 2;
    return left <= 3 * (int64_t)(TILE_ROWS - 1) ? TILE_ROWS - 1 : TILE_ROWS;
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
