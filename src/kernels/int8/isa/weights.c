/* Quantizes a weight into panels, and reads them back. A column that holds a NaN or an infinity gets NaN for
 * its scale. */
#include "kernels/int8/isa/operands.h"
#include <float.h>
#include <math.h>

/* Rounding moves an integer by less than 1, and so a sum of four by at most 3. */
enum { PIECE = 64, PANEL_VECTORS = PANEL_COLUMNS / LANES, LARGEST_SUM = 128 - 3 };

typedef struct {
    const wk_product *product;
    const void *weight;
    const channel_survey *survey;
    void *to;
    const float *importance; /* or NULL */
} weight_job;

static wk_dtype weight_dtype(const wk_product *product) { return product->half ? product->half : WK_F32; }

/* Leaves each channel's mean as its centre, and its variance as its spread. */
static void survey_task(void *context, int64_t index, int worker) {
    (void)worker;
    const weight_job *job = context;
    const wk_product *product = job->product;
    _Alignas(vec) float piece[PIECE][CHUNK] = {0};
    vec origins[CHUNK_VECTORS] = {0}, sums[CHUNK_VECTORS] = {0}, squares[CHUNK_VECTORS] = {0};
    for (int64_t first = 0; first < product->columns; first += PIECE) {
        weight_block block = {0, index * CHUNK, wk_min(CHUNK, product->channels - index * CHUNK), first,
                              wk_min(PIECE, product->columns - first)};
        typed_matrix from = transposed(block_matrix(product, job->weight, &block));
        wk_widen_matrix(piece[0], CHUNK, &from);
        if (first == 0) memcpy(origins, piece[0], sizeof origins);
        for (int64_t v = 0; v < CHUNK_VECTORS; v++) {
            for (int64_t column = 0; column < block.columns; column++) {
                vec difference = vec_load(&piece[column][v * LANES]) - origins[v];
                sums[v] += difference, squares[v] += difference * difference;
            }
        }
    }
    channel_chunk *to = &((channel_survey *)job->to)->chunks[index];
    for (int64_t v = 0; v < CHUNK_VECTORS; v++) {
        vec mean = sums[v] / (float)product->columns;
        vec_store(to->centres + v * LANES, origins[v] + mean);
        vec_store(to->spreads + v * LANES,
                  vec_greater(vec_zero(), squares[v] / (float)product->columns - mean * mean));
    }
}

/* With samples, a spread evens out the sizes of a channel's weights and of its inputs, which makes the errors
 * of both least. A channel that the samples missed still counts. What is not finite leaves all the channels
 * as they are. */
static void survey_channels(channel_survey *to, const wk_product *product, const void *weight,
                            const float *importance, wk_team *team) {
    const int64_t channels = product->channels;
    wk_parallel(team, wk_ceil_div(channels, CHUNK), survey_task, &(weight_job){product, weight, .to = to});
    float usual = 0, usual_input = 0;
    for (int64_t k = 0; k < channels; k++) {
        usual += to->chunks[k / CHUNK].spreads[k % CHUNK] / (float)channels;
        if (importance) usual_input += sqrtf(importance[k]) / (float)channels;
    }
    /* A variance that has underflowed says nothing. */
    const bool has_sizes = usual > 0x1p-80f,
               has_inputs = has_sizes && usual_input > 0 && usual_input <= FLT_MAX;
    for (int64_t k = 0; k < channels && usual <= FLT_MAX; k++) {
        float *centre = &to->chunks[k / CHUNK].centres[k % CHUNK],
              *spread = &to->chunks[k / CHUNK].spreads[k % CHUNK];
        const float variance = *spread;
        if (!(*centre * *centre > variance)) *centre = 0;
        if (has_inputs)
            *spread = sqrtf(sqrtf(variance / usual) / (sqrtf(importance[k]) / usual_input + 0.25f));
        else
            *spread = has_sizes && 16 * variance < usual ? sqrtf(variance / usual) : 1;
        to->is_used |= *centre != 0 || *spread != 1;
    }
    if (!to->is_used) memset(to, 0, (size_t)survey_bytes(product));
}

/* Some neighbouring channels of one tap. */
static void read_channels(float to[][PANEL_COLUMNS], const weight_job *job, int64_t tap, weight_block block) {
    const wk_product *product = job->product;
    int64_t offset = raw_offset(product, &block) + tap / product->x.taps * product->weight.y +
                     tap % product->x.taps * product->weight.x;
    typed_matrix from = block_matrix(product, job->weight, &block);
    from.first = element_at(weight_dtype(product), job->weight, offset);
    wk_widen_matrix(to[0], PANEL_COLUMNS, &from);
    for (int64_t k = 0; job->survey && k < block.channels; k++) {
        const int64_t channel = block.channel + k;
        const channel_chunk *chunk = &job->survey->chunks[channel / CHUNK];
        const float centre = chunk->centres[channel % CHUNK], spread = chunk->spreads[channel % CHUNK];
        for (int64_t column = 0; column < block.columns; column++)
            to[k][column] = spread ? (to[k][column] - centre) / spread : 0;
    }
}

/* A piece of the depth from `first` on, with zeros for all padding. Returns its length. */
static int64_t read_piece(float to[PIECE][PANEL_COLUMNS], const weight_job *job, int64_t column,
                          int64_t first) {
    const wk_product *product = job->product;
    const int64_t bytes = run_bytes(product), taps = run_taps(product), channels = product->channels;
    const int64_t start = first % bytes, length = wk_min(PIECE, bytes - start);
    memset(to, 0, sizeof(float[PIECE][PANEL_COLUMNS]));
    for (int64_t at = start, end = wk_min(start + length, taps * channels), count; at < end; at += count) {
        count = wk_min(end - at, channels - at % channels);
        read_channels(to + at - start, job, first / bytes * taps + at / channels,
                      (weight_block){0, at % channels, count, column,
                                     wk_min(PANEL_COLUMNS, job->product->columns - column)});
    }
    return length;
}

static void choose_scales(panel *to, const weight_job *job, int64_t column) {
    _Alignas(vec) float piece[PIECE][PANEL_COLUMNS];
    vec largest[PANEL_VECTORS] = {0}, spoilt[PANEL_VECTORS] = {0};
    for (int64_t first = 0, depth = depth_of(job->product), length; first < depth; first += length) {
        length = read_piece(piece, job, column, first);
        for (int64_t k = 0; k < length; k += k % 4 ? 6 : 2) {
            for (int64_t v = 0; v < PANEL_VECTORS; v++) {
                vec above = vec_zero(), below = vec_zero();
                WK_UNROLL for (int i = 0; i < 4; i++) {
                    vec share = vec_load(&piece[k + i % 2 + i / 2 * 4][v * LANES]) * (1.0f / LARGEST_SUM);
                    above += vec_greater(share, vec_zero()), below -= vec_lesser(share, vec_zero());
                    spoilt[v] += share * 0;
                }
                largest[v] = vec_greater(largest[v], vec_greater(above, below));
            }
        }
    }
    for (int64_t v = 0; v < PANEL_VECTORS; v++)
        vec_store(to->scales + v * LANES, vec_greater(largest[v], vec_splat(FLT_MIN)) + spoilt[v]);
}

/* A layer's inputs have large means, and neighbouring pixels are alike. So errors that add up to nothing do
 * least harm. In a window, each is passed on to the channel's next tap. Without one, a few values that lie
 * near the middle of two integers are rounded the other way, until the errors cancel. Neither moves a zero.
 */
typedef struct {
    vec passed[PIECE][PANEL_VECTORS];
    vec errors[PANEL_VECTORS]; /* each times its input's size */
    uvec totals[PANEL_VECTORS];
} rounding;

WK_INLINE vec nearest(vec value) { return value + ROUNDER - ROUNDER; }
WK_INLINE vec magnitude(vec value) { return (vec)((uvec)value & INT32_MAX); }

static float input_size(const weight_job *job, int64_t channel) {
    if (!job->importance) return 1;
    return sqrtf(job->importance[channel]) *
           (job->survey ? job->survey->chunks[channel / CHUNK].spreads[channel % CHUNK] : 1);
}

static weight_block piece_at(const weight_job *job, int64_t column, int64_t channel) {
    return (weight_block){0, channel, wk_min(PIECE, job->product->channels - channel), column,
                          wk_min(PANEL_COLUMNS, job->product->columns - column)};
}

static void sum_errors(const panel *to, rounding *state, const weight_job *job, int64_t column) {
    _Alignas(vec) float piece[PIECE][PANEL_COLUMNS] = {0};
    for (int64_t channel = 0; channel < job->product->channels; channel += PIECE) {
        const weight_block block = piece_at(job, column, channel);
        read_channels(piece, job, 0, block);
        for (int64_t v = 0; v < PANEL_VECTORS; v++) {
            const vec inverse = 1 / vec_load(to->scales + v * LANES);
            for (int64_t k = 0; k < block.channels; k++) {
                const vec value = vec_load(&piece[k][v * LANES]) * inverse;
                state->errors[v] += (value - nearest(value)) * input_size(job, channel + k);
            }
        }
    }
}

/* Rounds a piece of one tap, whose place in the depth is `first`. */
static void round_piece(panel *to, rounding *state, const weight_job *job, float piece[][PANEL_COLUMNS],
                        int64_t first, int64_t count) {
    const bool has_taps = wk_product_taps(job->product) > 1;
    /* This leaves about three times as many values as the errors usually need. */
    const float near_middle = fmaxf(0.3f, 0.5f - 1.2f / sqrtf((float)job->product->channels));
    for (int64_t v = 0; v < PANEL_VECTORS; v++) {
        const vec inverse = 1 / vec_load(to->scales + v * LANES);
        vec errors = state->errors[v];
        for (int64_t k = 0, at = first; k < count; k++, at++) {
            const vec value = vec_load(&piece[k][v * LANES]) * inverse + state->passed[k][v];
            vec rounded = nearest(value);
            const vec error = value - rounded;
            if (has_taps) {
                state->passed[k][v] = error * 0.875f;
            } else {
                const float size = input_size(job, at);
                const vec way = vec_select(error > 0, vec_splat(1), vec_splat(-1));
                const vec step =
                    vec_select((magnitude(error) > near_middle) & (errors * way > size / 2), way, vec_zero());
                rounded += step, errors -= step * size;
            }
            const uvec integer =
                ((uvec)(rounded + ROUNDER) - (uvec)vec_splat(ROUNDER)) & (uvec)(value == value);
            float *words = (float *)to->integers[at / 4][v * LANES];
            vec_store(words, (vec)((uvec)vec_load(words) | (integer & 255) << at % 4 * 8));
            state->totals[v] += integer;
        }
        state->errors[v] = errors;
    }
}

static void panel_task(void *context, int64_t index, int worker) {
    (void)worker;
    const weight_job *job = context;
    const wk_product *product = job->product;
    const int64_t column = index * PANEL_COLUMNS, taps = wk_product_taps(product);
    panel *to = memset((char *)job->to + index * panel_bytes(product), 0, (size_t)panel_bytes(product));
    choose_scales(to, job, column);

    _Alignas(vec) float piece[PIECE][PANEL_COLUMNS] = {0};
    rounding state = {0};
    if (taps == 1) sum_errors(to, &state, job, column);
    for (int64_t channel = 0; channel < product->channels; channel += PIECE) {
        const weight_block block = piece_at(job, column, channel);
        if (taps > 1) memset(state.passed, 0, sizeof state.passed);
        for (int64_t tap = 0; tap < taps; tap++) {
            read_channels(piece, job, tap, block);
            round_piece(to, &state, job, piece, tap_start(product, tap) + channel, block.channels);
        }
    }
    memcpy(to->totals, state.totals, sizeof state.totals);
}

static void quantize(const wk_product *product, const void *weight, const float *importance, char *result,
                     wk_team *team) {
    const int64_t bytes =
        wk_weight_bytes((wk_weight_type){WK_FORMAT_w8a8, product->columns, depth_of(product)});
    for (int64_t group = 0; group < product->groups; group++, result += bytes) {
        const void *own = element_at(weight_dtype(product), weight, group * product->weight.group);
        channel_survey *survey = memset(result, 0, (size_t)survey_bytes(product));
        if (wk_product_taps(product) == 1) survey_channels(survey, product, own, importance, team);
        wk_parallel(team, wk_ceil_div(product->columns, PANEL_COLUMNS), panel_task,
                    &(weight_job){product, own, survey->is_used ? survey : NULL,
                                  result + survey_bytes(product), importance});
    }
}

static void dequantize(wk_weight_type type, const char *weight, int64_t column, float *result) {
    const channel_survey *survey = (const channel_survey *)weight;
    const panel *from = (const panel *)(weight + wk_strip_offset(type, column / PANEL_COLUMNS));
    const float scale = from->scales[column % PANEL_COLUMNS];
    for (int64_t first = 0; first < type.channels; first += CHUNK) {
        const int64_t count = wk_min(CHUNK, type.channels - first);
        int8_t integers[CHUNK] = {0};
        float values[CHUNK];
        for (int64_t k = 0; k < count; k += 4)
            memcpy(integers + k, from->integers[(first + k) / 4][column % PANEL_COLUMNS], 4);
        for (int k = 0; k < CHUNK; k++) values[k] = (float)integers[k] * scale;
        const channel_chunk *chunk = &survey->chunks[first / CHUNK];
        if (survey->is_used)
            for (int k = 0; k < CHUNK; k++) values[k] = values[k] * chunk->spreads[k] + chunk->centres[k];
        if (count == CHUNK)
            memcpy(result + first, values, sizeof values);
        else
            memcpy(result + first, values, sizeof(float) * (size_t)count);
    }
}

const wk_panel_kernel WK_PER_ISA(wk_panels) = {quantize, dequantize};
