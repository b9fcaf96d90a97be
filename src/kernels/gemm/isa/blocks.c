#include "kernels/gemm/isa/blocks.h"

/* LANES elements of a run from its i-th on, or those that are left. */
WK_INLINE vec load_run(wk_dtype dtype, const void *run, int64_t i, int64_t length, int64_t stride) {
    if (stride == 1 && i + LANES <= length) return vec_load_as(dtype, element_at(dtype, run, i));
    return vec_gather_as(dtype, element_at(dtype, run, i * stride), stride, wk_min(LANES, length - i));
}

WK_INLINE void widen_rows(wk_dtype dtype, float *to, int64_t to_stride, typed_matrix from) {
    for (int64_t row = 0; row < from.rows; row++, to += to_stride) {
        const void *run = element_at(dtype, from.first, row * from.row_stride);
        for (int64_t i = 0; i < from.columns; i += LANES)
            vec_store(to + i, load_run(dtype, run, i, from.columns, from.column_stride));
    }
}

/* For dense columns. Returns how many rows it has done. */
WK_INLINE int64_t widen_squares(wk_dtype dtype, float *to, int64_t to_stride, typed_matrix from) {
    int64_t rows = from.rows / LANES * LANES;
    for (int64_t column = 0; column < from.columns; column += LANES) {
        for (int64_t row = 0; row < rows; row += LANES) {
            const void *corner = element_at(dtype, from.first, column * from.column_stride + row);
            vec square[LANES];
            WK_UNROLL for (int i = 0; i < LANES; i++) square[i] =
                column + i < from.columns
                    ? vec_load_as(dtype, element_at(dtype, corner, i * from.column_stride))
                    : vec_zero();
            vec_transpose(square);
            WK_UNROLL for (int i = 0; i < LANES; i++)
                vec_store(to + (row + i) * to_stride + column, square[i]);
        }
    }
    return rows;
}

WK_INLINE void widen_halves(wk_dtype dtype, float *to, int64_t to_stride, typed_matrix from) {
    int64_t done =
        from.column_stride != 1 && from.row_stride == 1 ? widen_squares(dtype, to, to_stride, from) : 0;
    if (done < from.rows)
        widen_rows(dtype, to + done * to_stride, to_stride, some_rows(from, done, from.rows));
}

void wk_widen_matrix(float *to, int64_t to_stride, const typed_matrix *from) {
    if (from->dtype == WK_F32)
        wk_copy_matrix(to, to_stride, from->first, from->rows, from->columns, from->row_stride,
                       from->column_stride);
    else if (from->dtype == WK_F16)
        widen_halves(WK_F16, to, to_stride, *from);
    else
        widen_halves(WK_BF16, to, to_stride, *from);
}

right_factor wk_pack_panels(float *to, typed_matrix from) {
    right_factor packed = {to, from.rows * TILE_COLUMNS, TILE_COLUMNS};
    for (int64_t column = 0; column < from.columns; column += TILE_COLUMNS, to += packed.pitch) {
        typed_matrix panel = some_columns(from, column, wk_min(from.columns, column + TILE_COLUMNS));
        wk_widen_matrix(to, TILE_COLUMNS, &panel);
    }
    return packed;
}

/* One panel, for tiles of `rows` rows. */
WK_INLINE void multiply_panel(int rows, int vectors, const product_block *to, const left_factor *left,
                              const right_factor *right, int64_t depth) {
    const int64_t step = left->step, right_step = right->step;
    for (int64_t row = 0; row < to->rows; row += rows) {
        const float *sources[TILE_ROWS], *panel = right->first;
        vec sums[TILE_ROWS * TILE_VECTORS];
        WK_UNROLL for (int r = 0; r < rows; r++) sources[r] = left->first + (row + r) * left->row_stride;
        WK_UNROLL for (int i = 0; i < rows * vectors; i++) sums[i] = vec_zero();
        int64_t at = 0, remaining = depth;
        for (; remaining >= 4; remaining -= 4) {
            WK_UNROLL for (int i = 0; i < 4; i++, at += step, panel += right_step)
                tile_step(rows, vectors, sums, sources, at, panel);
        }
        for (; remaining > 0; remaining--, at += step, panel += right_step)
            tile_step(rows, vectors, sums, sources, at, panel);
        const int64_t stride = to->stride;
        float *first = to->first + row * stride;
        if (to->adds) {
            WK_UNROLL for (int64_t i = 0; i < (int64_t)rows * vectors; i++) sums[i] +=
                vec_load(first + i / vectors * stride + i % vectors * LANES);
        }
        WK_UNROLL for (int64_t i = 0; i < (int64_t)rows * vectors; i++)
            vec_store(first + i / vectors * stride + i % vectors * LANES, sums[i]);
    }
}

#define DEFINE(rows, vectors)                                                                                \
    static void panel_##rows##x##vectors(const product_block *to, const left_factor *left,                   \
                                         const right_factor *right, int64_t depth) {                         \
        multiply_panel(rows, vectors, to, left, right, depth);                                               \
    }
FOR_TILE_SHAPES(DEFINE)

#define ENTRY(rows, vectors) [(vectors) - 1][(rows) - 1] = panel_##rows##x##vectors,
static void (*const shapes[TILE_VECTORS][TILE_ROWS])(const product_block *, const left_factor *,
                                                     const right_factor *,
                                                     int64_t) = {FOR_TILE_SHAPES(ENTRY)};

void wk_multiply_block(product_block to, left_factor left, right_factor right, int64_t depth) {
    /* Tiles share the rows evenly: some have `rows`, and the others one less. */
    int64_t tiles = wk_ceil_div(to.rows, TILE_ROWS), rows = next_tile_rows(to.rows);
    product_block upper = to, lower = to;
    upper.rows = (to.rows - tiles * (rows - 1)) * rows;
    lower.rows = to.rows - upper.rows;
    left_factor lower_left = left;
    if (lower.rows) lower_left.first += upper.rows * left.row_stride;
    for (int64_t column = 0; column < to.columns; column += TILE_COLUMNS) {
        int64_t vectors = wk_min(TILE_VECTORS, wk_ceil_div(to.columns - column, LANES));
        right_factor panel = right_part(right, 0, column);
        upper.first = to.first + column;
        shapes[vectors - 1][rows - 1](&upper, &left, &panel, depth);
        if (!lower.rows) continue;
        lower.first = upper.first + upper.rows * to.stride;
        shapes[vectors - 1][rows - 2](&lower, &lower_left, &panel, depth);
    }
}

WK_INLINE ivec greater_integers(ivec a, ivec b) {
#if defined(WK_BUILD_AVX2)
    return (ivec)_mm256_max_epi32((__m256i)a, (__m256i)b);
#else
    return (ivec)vec_select(a > b, (vec)a, (vec)b);
#endif
}

/* As integers, magnitudes keep their order, and NaNs lie above all of them. The quarters of the rows are read
 * side by side, since memory delivers more to several streams; they may overlap. */
WK_INLINE float largest_magnitude(wk_dtype dtype, typed_matrix matrix) {
    const int64_t quarter = wk_ceil_div(matrix.rows, 4);
    ivec largest = {0};
    for (int64_t row = 0; row < quarter; row++) {
        const void *runs[4];
        WK_UNROLL for (int64_t r = 0; r < 4; r++) runs[r] =
            element_at(dtype, matrix.first, wk_min(row + r * quarter, matrix.rows - 1) * matrix.row_stride);
        int64_t i = 0;
        for (; matrix.column_stride == 1 && i + LANES <= matrix.columns; i += LANES) {
            WK_UNROLL for (int r = 0; r < 4; r++) largest = greater_integers(
                (ivec)vec_load_as(dtype, element_at(dtype, runs[r], i)) & INT32_MAX, largest);
        }
        for (; i < matrix.columns; i += LANES) {
            for (int r = 0; r < 4; r++)
                largest = greater_integers(
                    (ivec)load_run(dtype, runs[r], i, matrix.columns, matrix.column_stride) & INT32_MAX,
                    largest);
        }
    }
    for (int lane = 1; lane < LANES; lane++)
        largest[0] = largest[lane] > largest[0] ? largest[lane] : largest[0];
    return ((vec)largest)[0];
}

float wk_largest_magnitude(typed_matrix matrix) {
    if (matrix.row_stride == 1 && matrix.column_stride != 1) matrix = transposed(matrix);
    WITH_CONSTANT_DTYPE(matrix.dtype, dtype, return largest_magnitude(dtype, matrix));
}
