/* Folds tiles into totals, in an order that depends on the tile's shape alone. The JIT keeps the same order
 * for float32: a row goes lane by lane, and then the upper half of the lanes folds into the lower until one
 * is left.
 *
 * Along a row, float32 term i goes to lane i mod the vector's width, and the upper half of the lanes is then
 * added to the lower until one is left. Down a column, terms are added in order. */
#include "kernels/math/vec_math.h"
#include "loops/primitives.h"

/* Vectors of column totals in a strip, to hide the latency of adding to one. */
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

/* The lane that this one folds into. */
WK_INLINE int partner_of(int lane) { return lane - (1 << (31 - __builtin_clz((unsigned)lane))); }

WK_INLINE double total_of(dvec lanes) {
    double parts[WIDE_LANES];
    memcpy(parts, &lanes, sizeof parts);
    WK_UNROLL for (int i = WIDE_LANES - 1; i > 0; i--) parts[partner_of(i)] += parts[i];
    return parts[0];
}

/* Two rows at a time where there is one total, as its additions would otherwise wait for each other. */
WK_INLINE void sum_rows(summation s, wk_extent extent) {
    const int64_t whole = extent.columns / LANES * LANES;
    lane_totals next_low = {{0}, {0}}, next_high = next_low;
    bool has_next = false;
    for (int64_t row = 0; row < extent.rows; row++) {
        int64_t at = row * extent.columns, end = at + extent.columns;
        lane_totals low = {{0}, {0}}, high = low;
        if (has_next) low = next_low, high = next_high, at += whole;
        has_next = !has_next && s.has_sum != s.has_dot && row + 1 < extent.rows;
        next_low = next_high = (lane_totals){{0}, {0}};
        for (; has_next && at + LANES <= end; at += LANES) {
            low = add_terms(low, s, at);
            high = add_terms(high, s, at + WIDE_LANES);
            next_low = add_terms(next_low, s, at + extent.columns);
            next_high = add_terms(next_high, s, at + extent.columns + WIDE_LANES);
        }
        for (; at + LANES <= end; at += LANES) {
            low = add_terms(low, s, at);
            high = add_terms(high, s, at + WIDE_LANES);
        }
        if (at < end) {
            vec first = vec_load_first(s.first + at, (int)(end - at)),
                second = s.has_dot && !s.squares ? vec_load_first(s.second + at, (int)(end - at)) : first;
            low = (lane_totals){low.sum + dvec_low(first),
                                dvec_fma(dvec_low(first), dvec_low(second), low.dot)};
            high = (lane_totals){high.sum + dvec_high(first),
                                 dvec_fma(dvec_high(first), dvec_high(second), high.dot)};
        }
        if (s.has_sum) s.sums[row] += total_of(low.sum + high.sum);
        if (s.has_dot) s.dots[row] += total_of(low.dot + high.dot);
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
    for (column = sum_strips(s, extent, column, 1); column < extent.columns; column++) {
        double sum = s.has_sum ? s.sums[column] : 0, dot = s.has_dot ? s.dots[column] : 0;
        for (int64_t at = column; at < extent.rows * extent.columns; at += extent.columns) {
            sum += s.first[at];
            if (s.has_dot) dot += (double)s.first[at] * s.second[at];
        }
        if (s.has_sum) s.sums[column] = sum;
        if (s.has_dot) s.dots[column] = dot;
    }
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

/* NaNs are tracked apart, which keeps the comparisons free of branches. */
WK_INLINE float extreme_of_run(const float *values, int64_t count, bool highest) {
    const vec identity = vec_splat(highest ? -INFINITY : INFINITY);
    vec lanes = identity, numbers;
    WK_UNROLL for (int i = 0; i < LANES; i++) numbers[i] = (float)i;
    ivec nans = {0};
    for (; count > 0; count -= LANES, values += LANES) {
        vec next = count >= LANES
                       ? vec_load(values)
                       : vec_select(numbers < (float)count, vec_load_first(values, (int)count), identity);
        nans |= vec_is_nan(next);
        lanes = highest ? vec_greater(next, lanes) : vec_lesser(next, lanes);
    }
    float parts[LANES];
    memcpy(parts, &lanes, sizeof parts);
    WK_UNROLL for (int i = LANES - 1; i > 0; i--) {
        float *kept = &parts[partner_of(i)];
        *kept = (highest ? parts[i] > *kept : parts[i] < *kept) ? parts[i] : *kept;
    }
    return vec_any(nans) ? NAN : parts[0];
}

WK_INLINE void extreme_rows(float *totals, const float *values, wk_extent extent, bool highest) {
    for (int64_t row = 0; row < extent.rows; row++, values += extent.columns)
        totals[row] = scalar_extreme(totals[row], extreme_of_run(values, extent.columns, highest), highest);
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
#define PARTS 16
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
                    _Pragma("GCC unroll 4") for (int i = 0; i < PARTS; i++) parts[i] =                       \
                        name##_join(parts[i], name##_term(x, y, at + i));                                    \
                for (int i = 0; i < PARTS; i++) total = name##_join(total, parts[i]);                        \
            }                                                                                                \
            for (; at < end; at++) total = name##_join(total, name##_term(x, y, at));                        \
            ((Total *)totals)[row] = total;                                                                  \
        }                                                                                                    \
    }                                                                                                        \
    static void name##_columns(void *restrict totals, const void *x, const void *y, wk_extent extent) {      \
        typedef Total total_type;                                                                            \
        total_type *restrict own = totals;                                                                   \
        for (int64_t row = 0, at = 0; row < extent.rows; row++, at += extent.columns) {                      \
            int64_t i = 0;                                                                                   \
            for (; i + PARTS <= extent.columns; i += PARTS)                                                  \
                for (int j = 0; j < PARTS; j++)                                                              \
                    own[i + j] = name##_join(own[i + j], name##_term(x, y, at + i + j));                     \
            for (; i < extent.columns; i++) own[i] = name##_join(own[i], name##_term(x, y, at + i));         \
        }                                                                                                    \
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
