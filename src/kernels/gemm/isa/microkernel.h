/* The register tile that all products are computed in. */
#ifndef WK_KERNELS_ISA_MICROKERNEL_H
#define WK_KERNELS_ISA_MICROKERNEL_H

#include "kernels/vec/prefetch.h"
#include "kernels/vec/vec_half.h"

/* Three quarters of the registers hold sums. Six rows keep the row pointers in x86's general registers. */
#define TILE_ROWS 6
#define TILE_VECTORS (VEC_REGISTERS / 8)
#define TILE_COLUMNS ((int64_t)TILE_VECTORS * LANES)

/* How many steps tile_accumulate takes while it multiplies `rows` rows by `floats` weights. */
WK_INLINE int64_t tile_steps(int64_t rows, int64_t floats) {
    return wk_ceil_div(rows, TILE_ROWS) * floats / WK_LINE_FLOATS / 4;
}

/* An FMA that stays in its place and in its register; left free, GCC reorders a tile's FMAs until they spill.
 */
WK_INLINE void accumulate(vec *sum, vec a, vec b) {
    vec value = *sum;
#if defined(WK_BUILD_AVX2) || defined(__AVX512F__)
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(value) : "v"(a), "v"(b));
#else
    value = vec_fma(a, b, value);
#endif
    *sum = value;
}

/* The same with a factor that takes no register. */
WK_INLINE void accumulate_from(vec *sum, vec a, const float *b) {
    vec value = *sum;
#if defined(WK_BUILD_AVX2)
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(value) : "v"(a), "m"(*(const unaligned_vec *)b));
#else
    value = vec_fma(a, vec_load(b), value);
#endif
    *sum = value;
}

#if defined(WK_BUILD_AVX512) || defined(WK_BUILD_NEON)
#define HAS_PAIR_PRODUCTS /* if wk_has_bfloat16_dot */
#endif

/* Adds the dot product of the two bfloat16s in each lane. The build does not assume the instruction. */
WK_INLINE void accumulate_pairs(vec *sum, vec a, vec b) {
    vec value = *sum;
#if defined(__AVX512F__)
    __asm__ volatile("vdpbf16ps %2, %1, %0" : "+v"(value) : "v"(a), "v"(b));
#elif defined(WK_BUILD_NEON)
    __asm__ volatile(".arch armv8.2-a+bf16\n\tbfdot %0.4s, %1.8h, %2.8h" : "+w"(value) : "w"(a), "w"(b));
#else
    vec first[2], second[2];
    widen_pairs(WK_BF16, a, first);
    widen_pairs(WK_BF16, b, second);
    value = vec_fma(first[0], second[0], vec_fma(first[1], second[1], value));
#endif
    *sum = value;
}

WK_INLINE void typed_step(bool pairs, int rows, int vectors, vec *sums, const float *const *a, int64_t k,
                          const float *b) {
    vec weights[TILE_VECTORS];
    WK_UNROLL for (int v = 0; v < vectors; v++) weights[v] = vec_load(b + (int64_t)v * LANES);
    WK_UNROLL for (int r = 0; r < rows; r++) {
        vec value = vec_splat(a[r][k]);
        WK_UNROLL for (int v = 0; v < vectors; v++) {
            if (pairs)
                accumulate_pairs(&sums[r * vectors + v], value, weights[v]);
            else
                accumulate(&sums[r * vectors + v], value, weights[v]);
        }
    }
}

WK_INLINE void tile_step(int rows, int vectors, vec *sums, const float *const *a, int64_t k, const float *b) {
    typed_step(false, rows, vectors, sums, a, k, b);
}

/* sums[row][vector] += a[row][k] * b[k][vector], for k from 0 to `depth` in that order. `b` is a panel of
 * exactly `vectors` vectors a row. `pairs`, `rows` and `vectors` must be constants. */
WK_INLINE void tile_accumulate(bool pairs, int rows, int vectors, vec *sums, const float *const *a,
                               const float *b, int64_t depth, prefetcher *ahead) {
    int64_t width = (int64_t)vectors * LANES, k = 0;
    for (; k + 4 <= depth; k += 4, b += 4 * width) {
        WK_UNROLL for (int64_t line = 0; line < width; line += WK_LINE_FLOATS) prefetch_step(ahead);
        WK_UNROLL for (int i = 0; i < 4; i++) typed_step(pairs, rows, vectors, sums, a, k + i, b + i * width);
    }
    for (; k < depth; k++, b += width) typed_step(pairs, rows, vectors, sums, a, k, b);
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
