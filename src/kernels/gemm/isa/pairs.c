/* The bfloat16 dot products have bits of their own: they add two products in one step, take subnormal numbers
 * for zero, and on ARM round to odd. Float16 has no dot product that would be faster than FMAs. */
#include "kernels/gemm/isa/pairs.h"
#include "kernels/vec/finish.h"

/* The nearest bfloat16, in the upper half of each word. */
WK_INLINE uvec nearest_bfloat16(vec value) {
    uvec bits = (uvec)value, rounded = bits + 0x7fff + (bits >> 16 & 1);
    return (uvec)vec_select(value == value, (vec)rounded, (vec)(bits | 0x400000)) & 0xffff0000;
}

/* The elements of `first` and then those of `second`, as bfloat16. */
WK_INLINE vec narrow_in_order(vec first, vec second) {
    vec words;
#if defined(__AVX512F__)
    __asm__("vcvtne2ps2bf16 %1, %2, %0" : "=v"(words) : "v"(first), "v"(second));
#else
    const hvec halves[2] = {__builtin_convertvector(nearest_bfloat16(first) >> 16, hvec),
                            __builtin_convertvector(nearest_bfloat16(second) >> 16, hvec)};
    memcpy(&words, halves, sizeof words);
#endif
    return words;
}

/* Each word from the same lane of the two. */
WK_INLINE vec narrow_interleaved(vec first, vec second) {
#if defined(__AVX512F__)
    const ivec lane = vec_lane_numbers();
    return (vec)_mm512_permutexvar_epi16((__m512i)(lane | (lane + LANES) << 16),
                                         (__m512i)narrow_in_order(first, second));
#else
    return (vec)(nearest_bfloat16(first) >> 16 | nearest_bfloat16(second));
#endif
}

/* Stores up to `room` words. */
WK_INLINE void pair_floats(float *to, int64_t room, const float *from, int64_t count) {
    for (; count >= 2 * (int64_t)LANES; count -= 2 * (int64_t)LANES, room -= LANES) {
        vec_store(to, narrow_in_order(vec_load(from), vec_load(from + LANES)));
        to += LANES, from += 2 * (int64_t)LANES;
    }
    if (count == 0) return;
    vec second = count > LANES ? load_lanes(from + LANES, (int)count - LANES) : vec_zero();
    store_lanes(to, narrow_in_order(load_lanes(from, (int)wk_min(count, LANES)), second),
                (int)wk_min(room, LANES));
}

static void pair_through_floats(float *to, int64_t to_stride, typed_matrix from) {
    enum { WIDTH = 256 };
    _Alignas(vec) float floats[LANES * WIDTH];
    for (int64_t row = 0; row < from.rows; row += LANES) {
        for (int64_t column = 0; column < from.columns; column += WIDTH) {
            typed_matrix part = some_columns(some_rows(from, row, wk_min(from.rows, row + LANES)), column,
                                             wk_min(from.columns, column + WIDTH));
            wk_widen_matrix(floats, WIDTH, &part);
            for (int64_t r = 0; r < part.rows; r++)
                pair_floats(to + (row + r) * to_stride + column / 2, to_stride - column / 2,
                            floats + r * WIDTH, part.columns);
        }
    }
}

void wk_pair_columns(float *to, int64_t to_stride, const typed_matrix *from) {
    if (from->column_stride != 1 || from->dtype == WK_F16 || (from->dtype == WK_BF16 && from->columns % 2)) {
        pair_through_floats(to, to_stride, *from);
        return;
    }
    for (int64_t row = 0; row < from->rows; row++, to += to_stride) {
        const void *run = element_at(from->dtype, from->first, row * from->row_stride);
        if (from->dtype == WK_F32)
            pair_floats(to, to_stride, run, from->columns);
        else
            memcpy(to, run, 2 * (size_t)from->columns);
    }
}

void wk_pair_rows(float *to, const float *from, int64_t rows, int64_t width) {
    for (int64_t row = 0; row < rows; row += 2, to += width, from += 2 * width) {
        for (int64_t column = 0; column < width; column += LANES)
            vec_store(to + column,
                      narrow_interleaved(vec_load(from + column),
                                         row + 1 < rows ? vec_load(from + width + column) : vec_zero()));
    }
}
