/* Quantizing a weight. A survey gives each channel a centre and a spread, and then each run of each column
 * gets the scale that rounds it best. A column that holds a NaN or an infinity becomes all NaN. */
#include "kernels/gemm/isa/blocks.h"
#include "kernels/weights/isa/strips.h"
#include <float.h>
#include <math.h>

enum { SURVEYED_COLUMNS = 64 };

typedef struct {
    const wk_quantizing *plan;
    const void *weight;
    const float *importance;
    char *result;
    const wk_workspace *workspace;
} quantizing;

/* As columns by channels. */
static typed_matrix matrix_of(const quantizing *job, int64_t item) {
    const wk_quantizing *plan = job->plan;
    return (typed_matrix){element_at(plan->dtype, job->weight, item * plan->strides[0]),
                          plan->dtype,
                          plan->type.columns,
                          plan->type.channels,
                          plan->strides[1],
                          plan->strides[2]};
}

static float bfloat16_at(const char *list, int64_t index) {
    return vec_gather_as(WK_BF16, list + 2 * index, 1, 1)[0];
}

/* Rounds towards zero, and gives what it has stored. */
static float store_bfloat16(char *list, int64_t index, float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    memcpy(list + 2 * index, &(uint16_t){(uint16_t)(bits >> 16)}, 2);
    return bfloat16_at(list, index);
}

/* The mean of each channel's weights and of their squares, less the centres. If `equalises`, each column
 * counts alike whatever its size, and those that are zero or not finite count as nothing. */
static void find_moments(typed_matrix run, const float *centres, bool equalises, double *means,
                         double *squares) {
    _Alignas(vec) float weights[SURVEYED_COLUMNS][WK_RUN] = {0};
    double sums[WK_RUN] = {0}, sums_of_squares[WK_RUN] = {0};
    for (int64_t first = 0; first < run.rows; first += SURVEYED_COLUMNS) {
        typed_matrix part = some_rows(run, first, wk_min(run.rows, first + SURVEYED_COLUMNS));
        wk_widen_matrix(weights[0], WK_RUN, &part);
        for (int64_t column = 0; column < part.rows; column++) {
            double values[WK_RUN], parts[8] = {0}, size = 0;
            for (int k = 0; k < WK_RUN; k++) values[k] = (double)weights[column][k] - centres[k];
            for (int k = 0; equalises && k < WK_RUN; k += 8)
                for (int i = 0; i < 8; i++) parts[i] += values[k + i] * values[k + i];
            for (int i = 0; equalises && i < 8; i++) size += parts[i];
            if (equalises && !(size > 0 && size <= DBL_MAX)) continue;
            double share = equalises ? (double)run.columns / size : 1;
            for (int k = 0; k < WK_RUN; k++)
                sums[k] += values[k], sums_of_squares[k] += values[k] * values[k] * share;
        }
    }
    for (int k = 0; k < WK_RUN; k++)
        means[k] = sums[k] / (double)run.rows, squares[k] = sums_of_squares[k] / (double)run.rows;
}

/* Relative to the largest of its run, and never so small that a channel which the samples missed is lost. */
static void find_importance(const quantizing *job, int64_t first, int64_t count, float *to) {
    float largest = FLT_MIN;
    for (int64_t k = 0; k < count; k++) largest = fmaxf(largest, fminf(job->importance[first + k], FLT_MAX));
    for (int64_t k = 0; k < count; k++) to[k] = fmaxf(fminf(job->importance[first + k] / largest, 1), 1e-6f);
}

/* A channel whose weights are small tends to meet large inputs, and one whose weights share a large mean too.
 * Moving the mean and the size over to the inputs keeps such a channel's digits. With samples, the spread
 * evens out the sizes of the weights and of the inputs. */
static void survey_task(void *context, int64_t index, int worker) {
    (void)worker;
    const quantizing *job = context;
    const wk_weight_type type = job->plan->type;
    const int64_t item = index / wk_run_count(type), first = index % wk_run_count(type) * WK_RUN;
    typed_matrix run = some_columns(matrix_of(job, item), first, wk_min(type.channels, first + WK_RUN));
    channel_run *to = (channel_run *)(job->result + item * wk_weight_bytes(type)) + first / WK_RUN;
    float centres[WK_RUN] = {0}, importance[WK_RUN];
    double means[WK_RUN], squares[WK_RUN];
    find_moments(run, centres, false, means, squares);
    /* A mean counts if it is no accident, and an eighth of the deviation at least. */
    const double least = fmax(25 / (double)type.columns, 1.0 / 64);
    for (int k = 0; k < WK_RUN; k++) {
        double square = means[k] * means[k];
        centres[k] =
            store_bfloat16(to->centres, k, square > least * (squares[k] - square) ? (float)means[k] : 0);
    }
    find_moments(run, centres, true, means, squares);
    if (job->importance) find_importance(job, first, run.columns, importance);
    for (int k = 0; k < WK_RUN; k++) {
        double spread = sqrt(squares[k]);
        if (job->importance && k < run.columns) spread = sqrt(spread / sqrt((double)importance[k]));
        store_bfloat16(to->spreads, k, (float)spread);
    }
}

/* `weights` has a row of WK_STRIP_COLUMNS for each channel, as below. Gives each column's integer scale. A
 * grid's negative side has one more step, so the sign puts the largest weight there. Scales around the one
 * that just reaches it are tried: a smaller one gives it up for the others' sake, and any may fit them by
 * luck. */
static vec best_scale(int bits, const float *weights, const float *importance) {
    const float steps = (float)(1 << (bits - 1));
    vec low = vec_zero(), high = low;
    for (int64_t k = 0; k < WK_RUN; k++) {
        vec weight = vec_load(weights + k * WK_STRIP_COLUMNS);
        low = vec_lesser(low, weight), high = vec_greater(high, weight);
    }
    const vec sign = vec_select(high > -low, vec_splat(-1), vec_splat(1)), largest = vec_greater(high, -low);
    vec best = sign * nearest_between(largest / (steps - 1) + 0.5f, 1, 127), least = vec_splat(FLT_MAX);
    const int trials = bits == 8 ? 0 : 12;
    for (int trial = 0; trial < trials; trial++) {
        const float reach = steps - 1.25f + 0.25f * (float)trial;
        vec scale = trial ? sign * nearest_between(largest / reach, 1, 127) : best;
        vec inverse = 1 / scale, errors[2] = {0};
        WK_UNROLL for (int64_t k = 0; k < WK_RUN; k++) {
            vec exact = vec_load(weights + k * WK_STRIP_COLUMNS) * inverse;
            vec miss = exact - nearest_between(exact, -steps, steps - 1);
            errors[k % 2] += miss * miss * importance[k];
        }
        vec error = (errors[0] + errors[1]) * scale * scale;
        best = vec_select(error < least, scale, best);
        least = vec_lesser(least, error);
    }
    return best;
}

static void write_run(wk_format format, char *run, int64_t v, const float *weights, vec scale) {
    const int bits = wk_formats[format].bits, zero = zero_of(format);
    const vec inverse = 1 / scale;
    uvec lines[QUADS] = {0};
    for (int quad = 0; quad < QUADS; quad++) {
        uvec bytes = {0};
        WK_UNROLL for (int i = 0; i < 4; i++, weights += WK_STRIP_COLUMNS) {
            vec integer = nearest_between(vec_load(weights) * inverse, (float)-zero, (float)(zero - 1));
            bytes |= (uvec)(__builtin_convertvector(integer, ivec) + zero) << 8 * i;
        }
        if (bits == 8) lines[quad] = bytes;
        if (bits < 8) lines[quad % 4] |= (bytes & 0x0f0f0f0f) << quad / 4 * 4;
        if (bits == 5 || bits == 6)
            lines[upper_line(bits, quad)] |= (bytes >> 4 & 0x03030303) << upper_shift(bits, quad);
    }
    store_bytes(run + v * LANES, __builtin_convertvector(scale, ivec));
    for (int64_t line = 0; line < bits; line++)
        memcpy(run + wk_run_header_bytes(format) + line * WK_FORMAT_LINE_BYTES + 4 * v * LANES, &lines[line],
               sizeof *lines);
}

/* Takes out the centres and the spreads, stores the columns' factors, and divides by those. */
static void normalise(wk_weight_type type, const channel_run *channels, float *weights, char *factors) {
    vec largest[STRIP_VECTORS] = {0}, poison[STRIP_VECTORS] = {0};
    ivec is_used[STRIP_VECTORS] = {0};
    const int64_t vectors = wk_run_count(type) * WK_RUN * STRIP_VECTORS;
    for (int64_t i = 0; i < vectors; i += (int64_t)WK_RUN * STRIP_VECTORS, channels++) {
        _Alignas(vec) float centres[WK_RUN], inverses[WK_RUN];
        for (int64_t v = 0; v < RUN_VECTORS; v++) {
            vec spread = load_halves(WK_BF16, channels->spreads, v);
            vec_store(centres + v * LANES, load_halves(WK_BF16, channels->centres, v));
            vec_store(inverses + v * LANES, vec_select(spread >= FLT_MIN, 1 / spread, vec_zero()));
        }
        for (int64_t k = 0; k < WK_RUN; k++) {
            WK_UNROLL for (int64_t v = 0; v < STRIP_VECTORS; v++) {
                float *at = weights + (i + k * STRIP_VECTORS + v) * LANES;
                vec weight = vec_load(at), rest = (weight - centres[k]) * inverses[k];
                vec_store(at, rest);
                is_used[v] |= weight != 0;
                largest[v] = vec_greater(largest[v], magnitude_of(rest)), poison[v] += rest * 0;
            }
        }
    }
    /* The margin is for rounding towards zero. */
    const float range = 126.0f * (float)(zero_of(type.format) - 1);
    vec inverses[STRIP_VECTORS];
    for (int column = 0; column < WK_STRIP_COLUMNS; column++) {
        const int v = column / LANES, lane = column % LANES;
        float factor = is_used[v][lane] ? fmaxf(largest[v][lane] / range, FLT_MIN) : 0;
        factor = store_bfloat16(factors, column, poison[v][lane] == 0 ? factor : NAN);
        inverses[v][lane] = factor > 0 ? 1 / factor : 0;
    }
    for (int64_t i = 0; i < vectors; i++) {
        vec inverse = inverses[i % STRIP_VECTORS];
        vec_store(weights + i * LANES,
                  vec_select(inverse > 0, vec_load(weights + i * LANES) * inverse, vec_zero()));
    }
}

static void strip_task(void *context, int64_t index, int worker) {
    const quantizing *job = context;
    const wk_weight_type type = job->plan->type;
    const int64_t item = index / wk_strip_count(type), strip = index % wk_strip_count(type);
    const int64_t first = strip * WK_STRIP_COLUMNS;
    char *whole = job->result + item * wk_weight_bytes(type), *to = whole + wk_strip_offset(type, strip);
    const channel_run *channels = (const channel_run *)whole;
    float *weights = wk_worker_scratch(job->workspace, worker);
    memset(weights, 0, wk_quantizing_scratch(type).per_worker);
    typed_matrix from =
        transposed(some_rows(matrix_of(job, item), first, wk_min(type.columns, first + WK_STRIP_COLUMNS)));
    wk_widen_matrix(weights, WK_STRIP_COLUMNS, &from);
    normalise(type, channels, weights, to);
    to += wk_block_header_bytes(type.format);
    for (int64_t run = 0; run < wk_run_count(type); run++, to += wk_strip_run_bytes(type.format)) {
        float importance[WK_RUN];
        for (int k = 0; k < WK_RUN; k++) importance[k] = 1;
        if (job->importance) {
            find_importance(job, run * WK_RUN, wk_min(WK_RUN, type.channels - run * WK_RUN), importance);
            for (int64_t v = 0; v < RUN_VECTORS; v++) {
                vec spread = load_halves(WK_BF16, channels[run].spreads, v);
                vec_store(importance + v * LANES, vec_load(importance + v * LANES) * spread * spread);
            }
        }
        for (int64_t v = 0; v < STRIP_VECTORS; v++) {
            const float *own = weights + run * WK_RUN * WK_STRIP_COLUMNS + v * LANES;
            write_run(type.format, to, v, own, best_scale(wk_formats[type.format].bits, own, importance));
        }
    }
}

static void quantize(const wk_quantizing *plan, const void *weight, const float *importance, char *result,
                     const wk_workspace *workspace) {
    quantizing job = {plan, weight, importance, result, workspace};
    wk_parallel(workspace->team, plan->batch * wk_run_count(plan->type), survey_task, &job);
    wk_parallel(workspace->team, plan->batch * wk_strip_count(plan->type), strip_task, &job);
}

const wk_quantizer_kernel WK_PER_ISA(wk_quantizer) = {quantize};
