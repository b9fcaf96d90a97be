/* A weight's gradient is judged in rounds of up to 128 tiles. A tap of an input channel is computed directly
 * if the channel's tiles have over 16 times the norm of its window. So is a sum that is not finite, or within
 * 4 epsilon of the terms that it is transformed from; in a sparse gradient, bit masks first find the sums
 * whose terms are all zero. The whole gradient is direct if that is more than one sum in 16, or if the
 * output's gradient has a pixel of zeros or a channel of only multiples of 1/256. */
#include "kernels/conv/isa/weight_grad_guards.h"
#include "kernels/vec/finish.h"

/* The pixel must be present. */
WK_INLINE const float *pixel_at(const wk_image_tile *tile, int y, int x) {
    return tile->image + (tile->corner + y * tile->row_step + x * tile->pixel_step);
}

WK_INLINE bool is_present(const wk_image_tile *tile, int y, int x) {
    return tile->present >> (6 * y + x) & 1;
}

static bool is_zero(const float *pixel, int64_t channels) {
    for (int64_t channel = 0; channel < channels; channel += LANES)
        if (vec_any(load_lanes(pixel + channel, (int)wk_min(LANES, channels - channel)) != 0)) return false;
    return true;
}

/* A loss that masks some pixels leaves their gradients zero, and nothing may leak from the input there. */
static bool has_masked_pixel(const wk_round *round, int64_t channels) {
    for (int64_t slot = 0; slot < round->count; slot++) {
        const wk_image_tile *tile = &round->tiles[slot].gradient;
        WK_UNROLL for (int i = 0; i < 16; i++) {
            if (!is_present(tile, i / 4, i % 4)) continue;
            const float *pixel = pixel_at(tile, i / 4, i % 4);
            if (*pixel == 0 && is_zero(pixel - round->region.out_channel, channels)) return true;
        }
    }
    return false;
}

static int output_lanes(const wk_round *round, int64_t output) {
    return (int)wk_min(LANES, round->region.out_count - output);
}

/* Whether one of a vector of channels has no fractions, and not just zeros. The first tile mostly tells. */
static bool has_exact_channel(const wk_round *round, int64_t output) {
    const int lanes = output_lanes(round, output);
    ivec exact = vec_lane_numbers() < lanes, nonzero = {0};
    for (int64_t slot = 0; slot < round->count && vec_any(exact); slot++) {
        const wk_image_tile *tile = &round->tiles[slot].gradient;
        WK_UNROLL for (int i = 0; i < 16; i++) {
            if (!is_present(tile, i / 4, i % 4)) continue;
            vec values = load_lanes(pixel_at(tile, i / 4, i % 4) + output, lanes);
            exact &= ~has_fraction(values), nonzero |= values != 0;
        }
    }
    return vec_any(exact & nonzero);
}

/* Measures the windows of up to WIDE_LANES channels. No square of a float overflows or underflows a double.
 */
static void mark_taps(const wk_round *round, int64_t input, int lanes) {
    dvec windows[9] = {0}, all = {0};
    for (const wk_tile_pair *tile = round->tiles; tile < round->tiles + round->count; tile++) {
        dvec squares[6][6], total = {0};
        WK_UNROLL for (int i = 0; i < 36; i++) {
            const int y = i / 6, x = i % 6;
            dvec values = dvec_low(is_present(&tile->input, y, x)
                                       ? vec_load_first(pixel_at(&tile->input, y, x) + input, lanes)
                                       : vec_zero());
            total += squares[y][x] = values * values;
        }
        all += total;
        WK_UNROLL for (int i = 0; i < 16; i++) {
            if (!is_present(&tile->gradient, i / 4, i % 4)) continue;
            WK_UNROLL for (int tap = 0; tap < 9; tap++) windows[tap] +=
                squares[i / 4 + tap / 3][i % 4 + tap % 3];
        }
    }
    for (int lane = 0; lane < lanes; lane++) {
        wk_tap_marks *marks = &round->marks[input + lane];
        for (int tap = 0; tap < 9; tap++) {
            if (windows[tap][lane] == 0)
                marks->empty |= 1 << tap;
            else if (!window_covers(windows[tap][lane], all[lane]))
                marks->uncovered |= 1 << tap;
        }
    }
}

/* Only channels that are tiny, or that live on the image's border, need a look at each window. */
static void mark_channels(const wk_round *round) {
    const int64_t count = round->region.in_count;
    memset(round->marks, 0, sizeof *round->marks * (size_t)count);
    for (int64_t first = 0; first < count; first += WIDE_LANES) {
        const int lanes = (int)wk_min(WIDE_LANES, count - first);
        bool covers = true;
        for (int64_t input = first; input < first + lanes; input++)
            covers &= window_covers(round->squares.interior[input], round->squares.all[input]);
        if (!covers) mark_taps(round, first, lanes);
    }
}

/* Whether the gradient has many zeros, as after a ReLU. The sample is the same for every region. */
static bool is_sparse(const wk_round *round, int64_t channels) {
    const int lanes = (int)wk_min(LANES, channels);
    vec nonzeros = vec_zero();
    for (const wk_tile_pair *tile = round->tiles; tile < round->tiles + round->count; tile++)
        nonzeros +=
            vec_keep(load_lanes(pixel_at(&tile->gradient, 0, 0) - round->region.out_channel, lanes) != 0,
                     vec_splat(1));
    return 4 * lane_total(nonzeros) < (float)(3 * round->count * lanes);
}

/* For each 4x4 window of a size x size tile, 16 bits that tell its nonzero pixels. */
WK_INLINE void find_nonzeros(int size, const wk_image_tile *tile, int64_t channel, int lanes, uvec *windows) {
    const int taps = size - 3;
    uvec columns[3] = {0};
    WK_UNROLL for (int y = 0; y < size; y++) {
        uvec row = {0};
        WK_UNROLL for (int x = 0; x < size; x++) {
            if (is_present(tile, y, x))
                row |= (uvec)(load_lanes(pixel_at(tile, y, x) + channel, lanes) != 0) & 1u << x;
        }
        WK_UNROLL for (int x = 0; x < taps; x++) columns[x] |= (row >> x & 15) << 4 * y;
    }
    WK_UNROLL for (int tap = 0; tap < taps * taps; tap++) windows[tap] =
        columns[tap % taps] >> 4 * (tap / taps) & 0xffff;
}

static int64_t pair_count(const wk_round *round) { return wk_ceil_div(round->count, 2); }

WK_INLINE void set_bits(int size, const wk_round *round, int64_t channels, uvec *bits) {
    const int64_t taps = size == 6 ? 9 : 1;
    for (int64_t slot = 0; slot < round->count; slot++) {
        const wk_image_tile *tile = size == 6 ? &round->tiles[slot].input : &round->tiles[slot].gradient;
        for (int64_t channel = 0; channel < channels; channel += LANES) {
            uvec windows[9], *to = bits + (channel / LANES * pair_count(round) + slot / 2) * taps;
            find_nonzeros(size, tile, channel, (int)wk_min(LANES, channels - channel), windows);
            WK_UNROLL for (int tap = 0; tap < taps; tap++) to[tap] =
                slot % 2 ? to[tap] | windows[tap] << 16 : windows[tap];
        }
    }
}

bool wk_guard_round(wk_round *round, int64_t channels) {
    round->is_sparse = is_sparse(round, channels);
    if (round->is_sparse) {
        set_bits(6, round, round->region.in_count, (uvec *)round->input_bits);
        set_bits(4, round, round->region.out_count, (uvec *)round->gradient_bits);
    }
    mark_channels(round);
    for (int64_t output = 0; output < round->region.out_count; output += LANES)
        if (has_exact_channel(round, output)) return false;
    return !has_masked_pixel(round, channels);
}

/* A round's sum for one tap, as it is defined. */
static vec sum_tap(const wk_round *round, int64_t input, int64_t output, int tap) {
    const int lanes = output_lanes(round, output), down = tap / 3, across = tap % 3;
    vec sums[4] = {0};
    for (const wk_tile_pair *tile = round->tiles; tile < round->tiles + round->count; tile++) {
        const uint64_t both = tile->gradient.present & tile->input.present >> (6 * down + across);
        WK_UNROLL for (int i = 0; i < 16; i++) {
            const int y = i / 4, x = i % 4;
            if (both >> (6 * y + x) & 1)
                sums[x] = vec_fma(vec_splat(pixel_at(&tile->input, y + down, x + across)[input]),
                                  load_lanes(pixel_at(&tile->gradient, y, x) + output, lanes), sums[x]);
        }
    }
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

/* For each tap, the lanes that are known to have a zero factor in every term. */
WK_INLINE void find_zero_sums(const wk_round *round, int64_t input, int64_t output, ivec zeros[9]) {
    const int64_t pairs = pair_count(round);
    const uint32_t *windows = round->input_bits + input / LANES * pairs * 9 * LANES + input % LANES;
    const uvec *gradient = (const uvec *)round->gradient_bits + output / LANES * pairs;
    uvec terms[9] = {0};
    for (int64_t pair = 0; pair < pairs && round->is_sparse; pair++) {
        WK_UNROLL for (int tap = 0; tap < 9; tap++) terms[tap] |=
            gradient[pair] & windows[(pair * 9 + tap) * LANES];
    }
    WK_UNROLL for (int tap = 0; tap < 9; tap++) zeros[tap] =
        round->is_sparse ? terms[tap] == 0 : (ivec){0} - (round->marks[input].empty >> tap & 1);
}

int wk_settle_taps(const wk_round *round, int64_t input, int64_t output, vec reach, vec taps[9]) {
    const int uncovered = round->marks[input].uncovered;
    ivec zeros[9], doubtful[9], any = {0};
    find_zero_sums(round, input, output, zeros);
    WK_UNROLL for (int tap = 0; tap < 9; tap++) {
        const ivec stays = ~(zeros[tap] & (reach < INFINITY));
        any |= doubtful[tap] = stays & (is_in_doubt(vec_abs(taps[tap]), reach) | -(uncovered >> tap & 1));
        taps[tap] = vec_keep(stays, taps[tap]);
    }
    if (!vec_any(any)) return 0;
    int doubts = 0;
    for (int tap = 0; tap < 9; tap++) {
        if (!vec_any(doubtful[tap])) continue;
        taps[tap] = sum_tap(round, input, output, tap);
        doubts++;
    }
    return doubts;
}
