/* Folds tiles into totals, in an order that depends on the tile's shape alone. */
#include "codegen/primitives.h"
#include "kernels/vec_math.h"

/* Independent vectors of totals, to hide the latency of adding to one. */
#define WAYS 8

/* A float32 sum, or with `second` a dot product. The product of two floats is exact in a double. */
WK_INLINE dvec add_term(dvec total, const float *first, const float *second, int64_t at, bool dot) {
    dvec term = dvec_load_floats(first + at);
    return dot ? dvec_fma(term, dvec_load_floats(second + at), total) : total + term;
}

WK_INLINE double scalar_term(const float *first, const float *second, int64_t at, bool dot) {
    return dot ? (double)first[at] * second[at] : first[at];
}

WK_INLINE double sum_run(const float *first, const float *second, int64_t start, int64_t end, bool dot) {
    dvec totals[WAYS];
    WK_UNROLL for (int i = 0; i < WAYS; i++) totals[i] = (dvec){0};
    for (; start + WAYS * WIDE_LANES <= end; start += WAYS * WIDE_LANES) {
        WK_UNROLL for (int i = 0; i < WAYS; i++) totals[i] =
            add_term(totals[i], first, second, start + i * WIDE_LANES, dot);
    }
    dvec lanes = (totals[0] + totals[1]) + (totals[2] + totals[3]) +
                 ((totals[4] + totals[5]) + (totals[6] + totals[7]));
    for (; start + WIDE_LANES <= end; start += WIDE_LANES) lanes = add_term(lanes, first, second, start, dot);
    double total = 0;
    for (; start < end; start++) total += scalar_term(first, second, start, dot);
    WK_UNROLL for (int i = 0; i < WIDE_LANES; i++) total += lanes[i];
    return total;
}

WK_INLINE void sum_each_row(double *totals, const float *first, const float *second, wk_extent extent,
                            bool dot) {
    for (int64_t row = 0; row < extent.rows; row++)
        totals[row] += sum_run(first, second, row * extent.columns, (row + 1) * extent.columns, dot);
}

/* As many strips of `width` vectors as fit from `column` on. Returns the column after them. */
WK_INLINE int64_t sum_strips(double *totals, const float *first, const float *second, wk_extent extent,
                             bool dot, int64_t column, int width) {
    int64_t end = extent.rows * extent.columns;
    for (; column + width * WIDE_LANES <= extent.columns; column += width * WIDE_LANES) {
        dvec strip[WAYS];
        WK_UNROLL for (int i = 0; i < width; i++) strip[i] = dvec_load(totals + column + i * WIDE_LANES);
        for (int64_t at = column; at < end; at += extent.columns) {
            WK_UNROLL for (int i = 0; i < width; i++) strip[i] =
                add_term(strip[i], first, second, at + i * WIDE_LANES, dot);
        }
        WK_UNROLL for (int i = 0; i < width; i++) dvec_store(totals + column + i * WIDE_LANES, strip[i]);
    }
    return column;
}

WK_INLINE void sum_each_column(double *totals, const float *first, const float *second, wk_extent extent,
                               bool dot) {
    int64_t column = sum_strips(totals, first, second, extent, dot, 0, WAYS);
    column = sum_strips(totals, first, second, extent, dot, column, 4);
    column = sum_strips(totals, first, second, extent, dot, column, 2);
    column = sum_strips(totals, first, second, extent, dot, column, 1);
    for (; column < extent.columns; column++) {
        double total = totals[column];
        for (int64_t row = 0; row < extent.rows; row++)
            total += scalar_term(first, second, row * extent.columns + column, dot);
        totals[column] = total;
    }
}

WK_INLINE vec extreme(vec total, vec value, bool highest) {
    return highest ? vec_maximum(value, total) : vec_minimum(value, total);
}
WK_INLINE float scalar_extreme(float total, float value, bool highest) {
    return (highest ? value > total : value < total) || isnan(value) ? value : total;
}

/* Seeing an element twice does no harm, so a run's last vector overlaps the one before. */
WK_INLINE void extreme_each_row(float *totals, const float *values, wk_extent extent, bool highest) {
    for (int64_t row = 0; row < extent.rows; row++, values += extent.columns) {
        const float *rest = values;
        int64_t count = extent.columns;
        float lanes[LANES];
        if (count >= LANES) {
            vec even = vec_load(values + count - LANES), odd = vec_load(values + (count / LANES - 1) * LANES);
            for (int64_t i = 0; i + 2 * LANES <= count; i += 2 * LANES) {
                even = extreme(even, vec_load(values + i), highest);
                odd = extreme(odd, vec_load(values + i + LANES), highest);
            }
            vec_store(lanes, extreme(even, odd, highest));
            rest = lanes;
            count = LANES;
        }
        float total = totals[row];
        for (int64_t i = 0; i < count; i++) total = scalar_extreme(total, rest[i], highest);
        totals[row] = total;
    }
}

WK_INLINE void extreme_each_column(float *totals, const float *values, wk_extent extent, bool highest) {
    for (int64_t row = 0; row < extent.rows; row++, values += extent.columns) {
        int64_t i = 0;
        for (; i + LANES <= extent.columns; i += LANES)
            vec_store(totals + i, extreme(vec_load(totals + i), vec_load(values + i), highest));
        for (; i < extent.columns; i++) totals[i] = scalar_extreme(totals[i], values[i], highest);
    }
}

#define FOLD(name, call)                                                                                     \
    static void name(void *totals, const void *first, const void *second, wk_extent extent) {                \
        (void)second;                                                                                        \
        call;                                                                                                \
    }

FOLD(sum_f32_rows, sum_each_row(totals, first, second, extent, false))
FOLD(dot_f32_rows, sum_each_row(totals, first, second, extent, true))
FOLD(sum_f32_columns, sum_each_column(totals, first, second, extent, false))
FOLD(dot_f32_columns, sum_each_column(totals, first, second, extent, true))
FOLD(amax_f32_rows, extreme_each_row(totals, first, extent, true))
FOLD(amin_f32_rows, extreme_each_row(totals, first, extent, false))
FOLD(amax_f32_columns, extreme_each_column(totals, first, extent, true))
FOLD(amin_f32_columns, extreme_each_column(totals, first, extent, false))

/* The other folds are plain loops. `combine` joins the totals a and b; `term` is element i of x and y. A row
 * keeps PARTS totals, which is faster and also rounds less than one would. */
#define PARTS 8
#define PLAIN_FOLDS(name, Total, Operand, combine, term)                                                     \
    static inline Total name##_join(Total a, Total b) { return combine; }                                    \
    static inline Total name##_term(const Operand *x, const Operand *y, int64_t i) {                         \
        return (void)y, (Total)(term);                                                                       \
    }                                                                                                        \
    static void name##_rows(void *totals, const void *x, const void *y, wk_extent extent) {                  \
        for (int64_t row = 0, at = 0; row < extent.rows; row++) {                                            \
            Total total = ((Total *)totals)[row], parts[PARTS];                                              \
            int64_t end = at + extent.columns;                                                               \
            if (at + PARTS <= end) {                                                                         \
                for (int i = 0; i < PARTS; i++) parts[i] = name##_term(x, y, at + i);                        \
                for (at += PARTS; at + PARTS <= end; at += PARTS)                                            \
                    for (int i = 0; i < PARTS; i++)                                                          \
                        parts[i] = name##_join(parts[i], name##_term(x, y, at + i));                         \
                for (int i = 0; i < PARTS; i++) total = name##_join(total, parts[i]);                        \
            }                                                                                                \
            for (; at < end; at++) total = name##_join(total, name##_term(x, y, at));                        \
            ((Total *)totals)[row] = total;                                                                  \
        }                                                                                                    \
    }                                                                                                        \
    static void name##_columns(void *restrict totals, const void *x, const void *y, wk_extent extent) {      \
        for (int64_t row = 0, at = 0; row < extent.rows; row++, at += extent.columns)                        \
            for (int64_t i = 0; i < extent.columns; i++)                                                     \
                ((Total *)totals)[i] = name##_join(((Total *)totals)[i], name##_term(x, y, at + i));         \
    }

PLAIN_FOLDS(sum_i32, uint64_t, int32_t, a + b, x[i])
PLAIN_FOLDS(sum_i64, uint64_t, int64_t, a + b, x[i])
PLAIN_FOLDS(sum_f64, double, double, a + b, x[i])
PLAIN_FOLDS(dot_f64, double, double, a + b, x[i] * y[i])
PLAIN_FOLDS(prod_i32, uint64_t, int32_t, (a * b), x[i])
PLAIN_FOLDS(prod_i64, uint64_t, int64_t, (a * b), x[i])
PLAIN_FOLDS(prod_f32, double, float, (a * b), x[i])
PLAIN_FOLDS(prod_f64, double, double, (a * b), x[i])
PLAIN_FOLDS(amax_i32, int32_t, int32_t, b > a ? b : a, x[i])
PLAIN_FOLDS(amax_i64, int64_t, int64_t, b > a ? b : a, x[i])
PLAIN_FOLDS(amax_f64, double, double, b > a || isnan(b) ? b : a, x[i])
PLAIN_FOLDS(amin_i32, int32_t, int32_t, b < a ? b : a, x[i])
PLAIN_FOLDS(amin_i64, int64_t, int64_t, b < a ? b : a, x[i])
PLAIN_FOLDS(amin_f64, double, double, b < a || isnan(b) ? b : a, x[i])

#define FOLDS(name) {name##_rows, name##_columns}
#define NUMBERS(op)                                                                                          \
    [WK_OP_##op] = {[WK_I32] = FOLDS(op##_i32),                                                              \
                    [WK_I64] = FOLDS(op##_i64),                                                              \
                    [WK_F32] = FOLDS(op##_f32),                                                              \
                    [WK_F64] = FOLDS(op##_f64)}

const wk_fold_table WK_PER_ISA(wk_reductions) = {{
    NUMBERS(sum),
    NUMBERS(prod),
    NUMBERS(amax),
    NUMBERS(amin),
    [WK_OP_dot] = {[WK_F32] = FOLDS(dot_f32), [WK_F64] = FOLDS(dot_f64)},
}};
