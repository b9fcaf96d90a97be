#include "kernels/gemm/wide_gemm.h"
#include "kernels/vec/vec_wide.h"

#define WRAPPING_FMA(a, b, c) ((a) * (b) + (c))

#define MULTIPLY(name, Element, Vector, fma)                                                                 \
    static void name(int64_t k, const void *a, const void *b, void *tile, int64_t pitch, bool adds) {        \
        typedef Element stored __attribute__((vector_size(4 * LANES), aligned(4), may_alias));               \
        const Element *column = a;                                                                           \
        const stored *row = b;                                                                               \
        Vector sums[WK_WIDE_TILE_ROWS][2];                                                                   \
        WK_UNROLL for (int i = 0; i < WK_WIDE_TILE_ROWS; i++) sums[i][0] = sums[i][1] = (Vector){0};         \
        _Pragma("GCC unroll 4") for (; k > 0; k--, column += WK_WIDE_TILE_ROWS, row += 2) {                  \
            Vector left = row[0], right = row[1];                                                            \
            WK_UNROLL for (int i = 0; i < WK_WIDE_TILE_ROWS; i++) {                                          \
                Vector factor = column[i] - (Vector){0};                                                     \
                sums[i][0] = fma(factor, left, sums[i][0]);                                                  \
                sums[i][1] = fma(factor, right, sums[i][1]);                                                 \
            }                                                                                                \
        }                                                                                                    \
        WK_UNROLL for (int i = 0; i < WK_WIDE_TILE_ROWS; i++) {                                              \
            stored *to = (stored *)((Element *)tile + i * pitch);                                            \
            if (adds) sums[i][0] += to[0], sums[i][1] += to[1];                                              \
            to[0] = sums[i][0], to[1] = sums[i][1];                                                          \
        }                                                                                                    \
    }

MULTIPLY(multiply_i32, uint32_t, uvec, WRAPPING_FMA)
MULTIPLY(multiply_i64, uint64_t, qvec, WRAPPING_FMA)
MULTIPLY(multiply_f64, double, dvec, dvec_fma)

const wk_wide_tile_table WK_PER_ISA(wk_wide_tiles) = {
    8 * LANES, {[WK_I32] = multiply_i32, [WK_I64] = multiply_i64, [WK_F64] = multiply_f64}};
