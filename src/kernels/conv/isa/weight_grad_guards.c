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

bool wk_guard_round(const wk_round *round, int64_t channels) {
    mark_channels(round);
    for (int64_t output = 0; output < round->region.out_count; output += LANES)
        if (has_exact_channel(round, output)) return false;
    return !has_masked_pixel(round, channels);
}

vec wk_sum_tap(const wk_round *round, int64_t input, int64_t output, int tap) {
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
