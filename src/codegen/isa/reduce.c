/* Folds tiles into totals, in an order that depends on the tile's shape alone. */
#include "codegen/primitives.h"
#include "kernels/vec_math.h"

/* Independent vectors of totals, to hide the latency of adding to one. */
#define WAYS 4
/* Floats in a cache line. */
#define LINE 16

/* The float32 sum of `first` into `sums`, and its dot with `second` into `dots`. The flags are constants. */
typedef struct {
    double *sums, *dots;
    const float *first, *second;
    bool has_sum, has_dot, squares;
} summation;

typedef struct {
    dvec sum, dot;
} lane_totals;

/* The product of two floats is exact in a double, so a fused multiply-add changes no bit. */
WK_INLINE lane_totals add_terms(lane_totals totals, summation s, int64_t at) {
    dvec term = dvec_load_floats(s.first + at);
    if (s.has_sum) totals.sum += term;
    if (s.has_dot)
        totals.dot = dvec_fma(term, s.squares ? term : dvec_load_floats(s.second + at), totals.dot);
    return totals;
}

/* Adds elements start, start + step, ... below `end` to the totals at `index`. */
WK_INLINE void add_scalars(summation s, int64_t index, lane_totals lanes, int64_t start, int64_t end,
                           int64_t step) {
    double sum = dvec_total(lanes.sum), dot = dvec_total(lanes.dot);
    for (int64_t at = start; at < end; at += step) {
        sum += s.first[at];
        if (s.has_dot) dot += (double)s.first[at] * s.second[at];
    }
    if (s.has_sum) s.sums[index] += sum;
    if (s.has_dot) s.dots[index] += dot;
}

WK_INLINE void sum_rows(summation s, wk_extent extent) {
    for (int64_t row = 0; row < extent.rows; row++) {
        int64_t at = row * extent.columns, end = at + extent.columns;
        lane_totals ways[WAYS];
        WK_UNROLL for (int i = 0; i < WAYS; i++) ways[i] = (lane_totals){{0}, {0}};
        for (; at + WAYS * WIDE_LANES <= end; at += WAYS * WIDE_LANES) {
            WK_UNROLL for (int i = 0; i < WAYS; i++) ways[i] = add_terms(ways[i], s, at + i * WIDE_LANES);
        }
        lane_totals lanes = {(ways[0].sum + ways[1].sum) + (ways[2].sum + ways[3].sum),
                             (ways[0].dot + ways[1].dot) + (ways[2].dot + ways[3].dot)};
        for (; at + WIDE_LANES <= end; at += WIDE_LANES) lanes = add_terms(lanes, s, at);
        add_scalars(s, row, lanes, at, end, 1);
    }
}

/* Strips cross a tile in an order that the processor's prefetcher cannot follow, so they fetch the next tile
 * of a dense array themselves, in order. Past an array or a slot this fetches in vain, and harms nothing. */
WK_INLINE void prefetch(const float *tile, int64_t index) {
    __builtin_prefetch((const void *)((uintptr_t)tile + sizeof *tile * (size_t)index));
}

/* As many strips of `width` vectors as fit from `column` on. Returns the column after them. */
WK_INLINE int64_t sum_strips(summation s, wk_extent extent, int64_t column, int width) {
    int64_t end = extent.rows * extent.columns, ahead = end + column * extent.rows;
    for (; column + width * WIDE_LANES <= extent.columns; column += width * WIDE_LANES) {
        lane_totals strip[WAYS];
        WK_UNROLL for (int i = 0; i < width; i++) {
            strip[i].sum = s.has_sum ? dvec_load(s.sums + column + i * WIDE_LANES) : (dvec){0};
            strip[i].dot = s.has_dot ? dvec_load(s.dots + column + i * WIDE_LANES) : (dvec){0};
        }
        for (int64_t at = column; at < end; at += extent.columns, ahead += width * WIDE_LANES) {
            WK_UNROLL for (int i = 0; i < width * WIDE_LANES; i += LINE) {
                prefetch(s.first, ahead + i);
                if (s.has_dot && !s.squares) prefetch(s.second, ahead + i);
            }
            WK_UNROLL for (int i = 0; i < width; i++) strip[i] = add_terms(strip[i], s, at + i * WIDE_LANES);
        }
        WK_UNROLL for (int i = 0; i < width; i++) {
            if (s.has_sum) dvec_store(s.sums + column + i * WIDE_LANES, strip[i].sum);
            if (s.has_dot) dvec_store(s.dots + column + i * WIDE_LANES, strip[i].dot);
        }
    }
    return column;
}

WK_INLINE void sum_columns(summation s, wk_extent extent) {
    int64_t column = sum_strips(s, extent, 0, WAYS);
    column = sum_strips(s, extent, column, 2);
    for (column = sum_strips(s, extent, column, 1); column < extent.columns; column++)
        add_scalars(s, column, (lane_totals){{0}, {0}}, column, extent.rows * extent.columns, extent.columns);
}

/* A square widens each element once. */
#define SUMMATIONS(direction)                                                                                \
    static void sum_f32_##direction(void *sums, const void *first, const void *second, wk_extent extent) {   \
        sum_##direction((summation){sums, NULL, first, second, true, false, false}, extent);                 \
    }                                                                                                        \
    static void dot_f32_##direction(void *dots, const void *first, const void *second, wk_extent extent) {   \
        if (first == second)                                                                                 \
            sum_##direction((summation){NULL, dots, first, first, false, true, true}, extent);               \
        else                                                                                                 \
            sum_##direction((summation){NULL, dots, first, second, false, true, false}, extent);             \
    }                                                                                                        \
    static void pair_##direction(double *sums, double *dots, const float *first, const float *second,        \
                                 wk_extent extent) {                                                         \
        if (first == second)                                                                                 \
            sum_##direction((summation){sums, dots, first, first, true, true, true}, extent);                \
        else                                                                                                 \
            sum_##direction((summation){sums, dots, first, second, true, true, false}, extent);              \
    }

SUMMATIONS(rows)
SUMMATIONS(columns)

WK_INLINE float scalar_extreme(float total, float value, bool highest) {
    return (highest ? value > total : value < total) || isnan(value) ? value : total;
}

/* The extreme of at least LANES values. Seeing one twice does no harm, so the last vectors overlap. NaNs are
 * tracked apart, which keeps the comparisons free of branches and of one another. */
WK_INLINE float extreme_of_run(const float *values, int64_t count, bool highest) {
    vec ways[WAYS];
    ivec nans = {0};
    WK_UNROLL for (int i = 0; i < WAYS; i++) ways[i] = vec_load(values);
    for (int64_t start = 0; start < count; start += WAYS * LANES) {
        WK_UNROLL for (int i = 0; i < WAYS; i++) {
            vec next = vec_load(values + wk_min(start + i * LANES, count - LANES));
            nans |= vec_is_nan(next);
            ways[i] = highest ? vec_greater(next, ways[i]) : vec_lesser(next, ways[i]);
        }
    }
    WK_UNROLL for (int i = 1; i < WAYS; i++) ways[0] =
        highest ? vec_greater(ways[i], ways[0]) : vec_lesser(ways[i], ways[0]);
    float result = ways[0][0];
    WK_UNROLL for (int i = 1; i < LANES; i++) result =
        (highest ? ways[0][i] > result : ways[0][i] < result) ? ways[0][i] : result;
    return vec_any(nans) ? NAN : result;
}

WK_INLINE void extreme_rows(float *totals, const float *values, wk_extent extent, bool highest) {
    for (int64_t row = 0; row < extent.rows; row++, values += extent.columns) {
        if (extent.columns >= LANES) {
            totals[row] =
                scalar_extreme(totals[row], extreme_of_run(values, extent.columns, highest), highest);
            continue;
        }
        for (int64_t i = 0; i < extent.columns; i++)
            totals[row] = scalar_extreme(totals[row], values[i], highest);
    }
}

WK_INLINE void extreme_columns(float *totals, const float *values, wk_extent extent, bool highest) {
    for (int64_t row = 0; row < extent.rows; row++, values += extent.columns) {
        int64_t i = 0;
        for (; i + LANES <= extent.columns; i += LANES) {
            vec value = vec_load(values + i), total = vec_load(totals + i);
            vec_store(totals + i, highest ? vec_maximum(value, total) : vec_minimum(value, total));
        }
        for (; i < extent.columns; i++) totals[i] = scalar_extreme(totals[i], values[i], highest);
    }
}

#define EXTREME(op, direction, highest)                                                                      \
    static void op##_f32_##direction(void *totals, const void *first, const void *second,                    \
                                     wk_extent extent) {                                                     \
        (void)second;                                                                                        \
        extreme_##direction(totals, first, extent, highest);                                                 \
    }

EXTREME(amax, rows, true)
EXTREME(amin, rows, false)
EXTREME(amax, columns, true)
EXTREME(amin, columns, false)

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

const wk_fold_table WK_PER_ISA(wk_reductions) = {
    {
        NUMBERS(sum),
        NUMBERS(prod),
        NUMBERS(amax),
        NUMBERS(amin),
        [WK_OP_dot] = {[WK_F32] = FOLDS(dot_f32), [WK_F64] = FOLDS(dot_f64)},
    },
    pair_rows,
    pair_columns,
};
