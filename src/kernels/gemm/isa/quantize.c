/* A run that holds a NaN or an infinity gets NaN for its scale, and so spoils all the results that use it. */
#include "kernels/gemm/isa/quantize.h"
#include "kernels/vec/vec_wide.h"
#include <float.h>
#include <math.h>

enum { RUN_VECTORS = RUN / LANES, FITS = 4, SURVEYED_COLUMNS = 64 };

/* What is not finite fails each comparison, and so leaves its run's channels as they are. */
void wk_survey_run(channel_run *to, const typed_matrix *from) {
    _Alignas(vec) float weights[SURVEYED_COLUMNS][RUN] = {0};
    double sums[RUN] = {0}, squares[RUN] = {0}, variances[RUN], usual = 0;
    for (int64_t first = 0; first < from->columns; first += SURVEYED_COLUMNS) {
        typed_matrix part =
            transposed(some_columns(*from, first, wk_min(from->columns, first + SURVEYED_COLUMNS)));
        wk_widen_matrix(weights[0], RUN, &part);
        for (int64_t column = 0; column < part.rows; column++) {
            for (int k = 0; k < RUN; k++) {
                double weight = weights[column][k];
                sums[k] += weight, squares[k] += weight * weight;
            }
        }
    }
    for (int64_t k = 0; k < from->rows; k++) {
        sums[k] /= (double)from->columns;
        variances[k] = fabs(squares[k] / (double)from->columns - sums[k] * sums[k]);
        usual += variances[k] / (double)from->rows;
    }
    for (int64_t k = 0; k < RUN; k++) {
        bool exists = k < from->rows;
        to->centres[k] = exists && sums[k] * sums[k] > variances[k] ? (float)sums[k] : 0;
        to->spreads[k] = exists && 16 * variances[k] < usual ? (float)sqrt(variances[k] / usual) : 1;
    }
}

/* The nearest integer from `low` to `high`, and `low` for NaN. */
WK_INLINE ivec nearest_between(vec value, float low, float high) {
    const vec shift = vec_splat(0x1.8p23f);
    value = vec_lesser(vec_select(value > low, value, vec_splat(low)), vec_splat(high));
    return (ivec)(value + shift) - (ivec)shift;
}

WK_INLINE void quantize_run(source_run *to, bool as_bytes, const float *from) {
    /* As integers, magnitudes keep their order, and NaNs lie above all of them. */
    int32_t bits[RUN], largest = 0, integers[RUN], total = 0;
    memcpy(bits, from, sizeof bits);
    for (int i = 0; i < RUN; i++) largest = (bits[i] & INT32_MAX) > largest ? bits[i] & INT32_MAX : largest;
    float magnitude;
    memcpy(&magnitude, &largest, sizeof magnitude);
    float scale = magnitude <= FLT_MAX ? magnitude / 127 + FLT_TRUE_MIN : __builtin_nanf("");
    WK_UNROLL for (int64_t v = 0; v < RUN_VECTORS; v++) {
        ivec nearest = nearest_between(vec_load(from + v * LANES) / scale, -127, 127);
        memcpy(integers + v * LANES, &nearest, sizeof nearest);
    }
    int8_t bytes[RUN];
    for (int i = 0; i < RUN; i++) total += integers[i], bytes[i] = (int8_t)integers[i];
    to->scale = scale, to->total = total, to->sum = scale * (float)total;
    if (as_bytes) {
        memcpy(to->words, bytes, sizeof bytes);
        return;
    }
    int16_t shorts[RUN];
    for (int i = 0; i < RUN; i += 4) {
        WK_UNROLL for (int j = 0; j < 4; j++) shorts[i + j] = (int16_t)integers[i + j / 2 + j % 2 * 2];
    }
    memcpy(to->words, shorts, sizeof shorts);
}

void wk_quantize_rows(char *to, bool as_bytes, const typed_matrix *from, const channel_run *channels) {
    bool is_plain = from->dtype == WK_F32 && from->column_stride == 1;
    for (int64_t row = 0; row < from->rows; row++) {
        typed_matrix line = some_rows(*from, row, row + 1);
        source_run *first = (source_run *)to;
        vec common = vec_zero();
        for (int64_t channel = 0; channel < from->columns; channel += RUN, to += source_run_bytes(as_bytes)) {
            typed_matrix run = some_columns(line, channel, wk_min(from->columns, channel + RUN));
            const channel_run *own = &channels[channel / RUN];
            float values[RUN];
            if (!is_plain || run.columns < RUN) {
                memset(values, 0, sizeof values);
                wk_widen_matrix(values, RUN, &run);
                run.first = values;
            }
            WK_UNROLL for (int k = 0; k < RUN; k += LANES) {
                vec value = vec_load((const float *)run.first + k);
                common = vec_fma(value, vec_load(own->centres + k), common);
                vec_store(values + k, value * vec_load(own->spreads + k));
            }
            quantize_run((source_run *)to, as_bytes, values);
        }
        first->common = (float)dvec_total(dvec_low(common) + dvec_high(common));
    }
}

/* A bfloat16 that is no further from zero, or if `away` no nearer. */
WK_INLINE vec to_bfloat16(vec value, ivec away) {
    return (vec)(((uvec)value + ((uvec)away & 0xffff)) & 0xffff0000);
}

WK_INLINE vec nearest_bfloat16(vec value) { return (vec)(((uvec)value + 0x8000) & 0xffff0000); }

typedef struct {
    vec scale, offset;
} grid;

WK_INLINE ivec place_on(grid at, vec weight, float steps) {
    return nearest_between((weight - at.offset) / at.scale, 0, steps);
}

/* `weights` has a row of STRIP_COLUMNS for each of `count` channels, as below. */
static grid spanning_grid(const float *weights, int64_t count, float steps) {
    vec low = vec_load(weights), high = low, poison = vec_zero();
    for (int64_t k = 0; k < count; k++) {
        vec weight = vec_load(weights + k * STRIP_COLUMNS);
        low = vec_lesser(low, weight), high = vec_greater(high, weight), poison += weight * 0;
    }
    vec offset = to_bfloat16(low, low < 0), scale = to_bfloat16(high / steps - offset / steps, ~(ivec){0});
    ivec is_finite = poison == 0;
    return (grid){vec_select(is_finite, scale, vec_splat(__builtin_nanf(""))),
                  (vec)((ivec)offset & is_finite)};
}

/* With few steps it pays to give up the extremes: this fits the grid by least squares to the integers that
 * the last one gave, and keeps the best. */
static grid fitted_grid(grid best, const float *weights, int64_t count, float steps) {
    grid trial = best;
    vec least = vec_splat(FLT_MAX), n = vec_splat((float)count);
    for (int fit = 0; fit < FITS; fit++) {
        vec q = vec_zero(), qq = q, w = q, qw = q, error = q;
        for (int64_t k = 0; k < count; k++) {
            vec weight = vec_load(weights + k * STRIP_COLUMNS);
            vec integer = __builtin_convertvector(place_on(trial, weight, steps), vec);
            vec miss = trial.offset + trial.scale * integer - weight;
            q += integer, qq += integer * integer, w += weight, qw += integer * weight, error += miss * miss;
        }
        ivec is_better = error < least;
        least = vec_select(is_better, error, least);
        best = (grid){vec_select(is_better, trial.scale, best.scale),
                      vec_select(is_better, trial.offset, best.offset)};
        vec scale = nearest_bfloat16((n * qw - q * w) / (n * qq - q * q));
        trial = (grid){scale, nearest_bfloat16((w - scale * q) / n)};
    }
    return best;
}

static void quantize_columns(float *to, int bits, const float *weights, int64_t count) {
    const float steps = (float)((1 << bits) - 1);
    grid at = spanning_grid(weights, count, steps);
    if (bits == 4) at = fitted_grid(at, weights, count, steps);
    vec_store(to, (vec)((uvec)at.scale | (uvec)at.offset >> 16));
    for (int64_t word = 0, k = 0; word < bits; word++) {
        uvec packed = {0};
        for (int i = 0; i < RUN / bits && k < count; i++, k++)
            packed |= (uvec)place_on(at, vec_load(weights + k * STRIP_COLUMNS), steps)
                      << (i % 4 * 8 + i / 4 * 4);
        vec_store(to + (1 + word) * STRIP_COLUMNS, (vec)packed);
    }
}

void wk_quantize_strip(float *to, int bits, const typed_matrix *from, const channel_run *channels) {
    _Alignas(vec) float weights[RUN * STRIP_COLUMNS] = {0};
    for (int64_t channel = 0; channel < from->rows; channel += RUN, to += strip_run_words(bits)) {
        typed_matrix run = some_rows(*from, channel, wk_min(from->rows, channel + RUN));
        wk_widen_matrix(weights, STRIP_COLUMNS, &run);
        for (int64_t k = 0; k < run.rows; k++) {
            float centre = channels[channel / RUN].centres[k], spread = channels[channel / RUN].spreads[k];
            if (centre == 0 && spread == 1) continue;
            for (float *weight = weights + k * STRIP_COLUMNS;
                 weight < weights + k * STRIP_COLUMNS + run.columns; weight++)
                *weight = spread > 0 ? (*weight - centre) / spread : 0;
        }
        for (int64_t column = 0; column < STRIP_COLUMNS; column += LANES)
            quantize_columns(to + column, bits, weights + column, run.rows);
    }
}
