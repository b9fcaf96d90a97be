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

bool wk_gradient_suits(const wk_round *round, int64_t channels) {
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
