/* Folds tiles into totals, in an order that depends on the tile's shape alone.
 *
 * A row goes lane by lane through a few vectors of totals, and then the upper half of the lanes folds into
 * the lower until one is left. Down a column, terms are taken in order. The JIT keeps both orders in what it
 * folds.
 */
#include "base/numbers.h"
#include "kernels/math/vec_math.h"
#include "loops/primitives.h"

/* Vectors of totals, to hide the latency of adding to one: along a row, and in a strip of columns. */
#define CHAINS 8
#define WAYS 4
/* Floats in a cache line. */
#define LINE 16

/* The float32 sum of `first` into `sums`, and its dot with `second` into `dots`. If it `multiplies`, the sum
 * is a product. The flags are constants. */
typedef struct {
    double *sums, *dots;
    const float *first, *second;
    bool has_sum, has_dot, squares, multiplies;
} summation;

typedef struct {
    dvec sum, dot;
} lane_totals;

#define COMBINED(s, a, b) ((s).multiplies ? (a) * (b) : (a) + (b))

/* The product of two floats is exact in a double, so a fused multiply-add changes no bit. A sum is one too,
 * since some processors widen on the units that add. */
WK_INLINE lane_totals add_wide_terms(lane_totals totals, summation s, dvec first, dvec second) {
    if (s.has_sum)
        totals.sum = s.multiplies ? totals.sum * first : dvec_fma(first, (dvec){0} + 1, totals.sum);
    if (s.has_dot) totals.dot = dvec_fma(first, second, totals.dot);
    return totals;
}

/* Widening from memory takes half the work of widening a register. */
WK_INLINE lane_totals add_terms(lane_totals totals, summation s, int64_t at) {
    dvec first = dvec_load_floats(s.first + at);
    return add_wide_terms(totals, s, first,
                          s.has_dot && !s.squares ? dvec_load_floats(s.second + at) : first);
}

WK_INLINE lane_totals joined(lane_totals a, summation s, lane_totals b) {
    return (lane_totals){COMBINED(s, a.sum, b.sum), a.dot + b.dot};
}

/* The lane that this one folds into. */
WK_INLINE int partner_of(int lane) { return lane - (1 << (31 - __builtin_clz((unsigned)lane))); }

WK_INLINE double total_of(summation s, dvec lanes) {
    double parts[WIDE_LANES];
    memcpy(parts, &lanes, sizeof parts);
    WK_UNROLL for (int i = WIDE_LANES - 1; i > 0; i--) parts[partner_of(i)] =
        COMBINED(s, parts[partner_of(i)], parts[i]);
    return parts[0];
}

WK_INLINE lane_totals sum_run(summation s, int64_t at, int64_t end) {
    const int chains = s.has_sum && s.has_dot ? CHAINS / 2 : CHAINS;
    lane_totals totals[CHAINS];
    WK_UNROLL for (int i = 0; i < chains; i++) totals[i] =
        (lane_totals){(dvec){0} + (double)s.multiplies, {0}};
    if (at + chains * WIDE_LANES <= end) {
        for (; at + chains * WIDE_LANES <= end; at += chains * WIDE_LANES)
            WK_UNROLL for (int i = 0; i < chains; i++) totals[i] =
                add_terms(totals[i], s, at + i * WIDE_LANES);
        WK_UNROLL for (int i = chains - 1; i > 1; i--) totals[partner_of(i)] =
            joined(totals[partner_of(i)], s, totals[i]);
    }
    for (; at + LANES <= end; at += LANES)
        WK_UNROLL for (int i = 0; i < 2; i++) totals[i] = add_terms(totals[i], s, at + i * WIDE_LANES);
    if (at < end) {
        const int count = (int)(end - at);
        vec first = vec_load_first(s.first + at, count),
            second = s.has_dot && !s.squares ? vec_load_first(s.second + at, count) : first;
        if (s.multiplies) first = vec_select(vec_lane_numbers() < count, first, vec_splat(1));
        totals[0] = add_wide_terms(totals[0], s, dvec_low(first), dvec_low(second));
        totals[1] = add_wide_terms(totals[1], s, dvec_high(first), dvec_high(second));
    }
    return joined(totals[0], s, totals[1]);
}

WK_INLINE void sum_rows(summation s, wk_extent extent) {
    for (int64_t row = 0; row < extent.rows; row++) {
        lane_totals lanes = sum_run(s, row * extent.columns, (row + 1) * extent.columns);
        if (s.has_sum) s.sums[row] = COMBINED(s, s.sums[row], total_of(s, lanes.sum));
        if (s.has_dot) s.dots[row] += total_of(s, lanes.dot);
    }
}

/* Through a short array of floats, in any order: a word holds two bfloat16, and each widens in one step. */
static void sum_bf16_rows(void *sums, const void *first, const void *second, wk_extent extent) {
    enum { RUN = 256, BLOCK = CHAINS * WIDE_LANES };
    _Alignas(vec) float widened[RUN];
    const summation s = {.first = widened, .has_sum = true};
    const uint16_t *halves = first;
    (void)second;
    for (int64_t row = 0; row < extent.rows; row++, halves += extent.columns) {
        lane_totals totals[CHAINS] = {0};
        int64_t at = 0;
        for (int64_t run; (run = wk_min(RUN, (extent.columns - at) / BLOCK * BLOCK)) > 0; at += run) {
            _Pragma("GCC unroll 2") for (int i = 0; i < run; i += 2 * LANES) {
                uvec words;
                memcpy(&words, halves + at + i, sizeof words);
                vec_store(widened + i, (vec)(words << 16));
                vec_store(widened + i + LANES, (vec)(words & 0xffff0000));
            }
            for (int i = 0; i < run; i += BLOCK)
                WK_UNROLL for (int j = 0; j < CHAINS; j++) totals[j] =
                    add_terms(totals[j], s, i + j * WIDE_LANES);
        }
        WK_UNROLL for (int i = CHAINS - 1; i > 0; i--) totals[partner_of(i)].sum += totals[i].sum;
        double total = total_of(s, totals[0].sum);
        for (; at < extent.columns; at++) total += ((vec)((uvec){halves[at]} << 16))[0];
        ((double *)sums)[row] += total;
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
            sum = COMBINED(s, sum, s.first[at]);
            if (s.has_dot) dot += (double)s.first[at] * s.second[at];
        }
        if (s.has_sum) s.sums[column] = sum;
        if (s.has_dot) s.dots[column] = dot;
    }
}

/* A square widens each element once. */
#define SUMMATIONS(direction)                                                                                \
    static void sum_f32_##direction(void *sums, const void *first, const void *second, wk_extent extent) {   \
        sum_##direction((summation){sums, NULL, first, second, .has_sum = true}, extent);                    \
    }                                                                                                        \
    static void prod_f32_##direction(void *products, const void *first, const void *second,                  \
                                     wk_extent extent) {                                                     \
        sum_##direction((summation){products, NULL, first, second, .has_sum = true, .multiplies = true},     \
                        extent);                                                                             \
    }                                                                                                        \
    static void dot_f32_##direction(void *dots, const void *first, const void *second, wk_extent extent) {   \
        if (first == second)                                                                                 \
            sum_##direction((summation){NULL, dots, first, first, .has_dot = true, .squares = true},         \
                            extent);                                                                         \
        else                                                                                                 \
            sum_##direction((summation){NULL, dots, first, second, .has_dot = true}, extent);                \
    }                                                                                                        \
    static void pair_##direction(double *sums, double *dots, const float *first, const float *second,        \
                                 wk_extent extent) {                                                         \
        if (first == second)                                                                                 \
            sum_##direction((summation){sums, dots, first, first, true, true, .squares = true}, extent);     \
        else                                                                                                 \
            sum_##direction((summation){sums, dots, first, second, true, .has_dot = true}, extent);          \
    }

SUMMATIONS(rows)
SUMMATIONS(columns)

WK_INLINE float scalar_extreme(float total, float value, bool highest) {
    return (highest ? value > total : value < total) || isnan(value) ? value : total;
}

/* Of equals, the earlier. */
WK_INLINE vec extreme_of(vec earlier, vec later, bool highest) {
    return highest ? vec_greater(later, earlier) : vec_lesser(later, earlier);
}

/* NaNs are tracked apart, which keeps the comparisons free of branches. */
WK_INLINE float extreme_of_run(const float *values, int64_t count, bool highest) {
    const vec identity = vec_splat(highest ? -INFINITY : INFINITY);
    vec lanes = identity;
    ivec nans = {0};
    for (; count >= 4 * LANES; count -= 4 * LANES, values += 4 * LANES) {
        vec a = vec_load(values), b = vec_load(values + LANES), c = vec_load(values + 2 * LANES),
            d = vec_load(values + 3 * LANES);
        nans |= (vec_is_nan(a) | vec_is_nan(b)) | (vec_is_nan(c) | vec_is_nan(d));
        lanes = extreme_of(lanes, extreme_of(extreme_of(a, b, highest), extreme_of(c, d, highest), highest),
                           highest);
    }
    for (; count > 0; count -= LANES, values += LANES) {
        vec next = count >= LANES ? vec_load(values)
                                  : vec_select(vec_lane_numbers() < (int)count,
                                               vec_load_first(values, (int)count), identity);
        nans |= vec_is_nan(next);
        lanes = extreme_of(lanes, next, highest);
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
PLAIN_FOLDS(prod_f64, double, double, (a * b), x[i])
PLAIN_FOLDS(amax_i32, int32_t, int32_t, b > a ? b : a, x[i])
PLAIN_FOLDS(amax_i64, int64_t, int64_t, b > a ? b : a, x[i])
PLAIN_FOLDS(amax_f64, double, double, (b > a) | (isnan(b) != 0) ? b : a, x[i])
PLAIN_FOLDS(amin_i32, int32_t, int32_t, b < a ? b : a, x[i])
PLAIN_FOLDS(amin_i64, int64_t, int64_t, b < a ? b : a, x[i])
PLAIN_FOLDS(amin_f64, double, double, (b < a) | (isnan(b) != 0) ? b : a, x[i])

#define FOLDS(name) {name##_rows, name##_columns}
#define NUMBERS(op)                                                                                          \
    [WK_FOLD_OF(WK_OP_##op)] = {[WK_I32] = FOLDS(op##_i32),                                                  \
                                [WK_I64] = FOLDS(op##_i64),                                                  \
                                [WK_F32] = FOLDS(op##_f32),                                                  \
                                [WK_F64] = FOLDS(op##_f64)}

const wk_fold_table WK_PER_ISA(wk_reductions) = {
    {
        NUMBERS(sum),
        NUMBERS(prod),
        NUMBERS(amax),
        NUMBERS(amin),
        [WK_FOLD_OF(WK_OP_dot)] = {[WK_F32] = FOLDS(dot_f32), [WK_F64] = FOLDS(dot_f64)},
    },
    pair_rows,
    pair_columns,
    sum_bf16_rows,
};
