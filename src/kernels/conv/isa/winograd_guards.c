/* Which weights and patches Winograd's method must leave to the direct one, going forward or to the input's
 * gradient.
 *
 * A panel of filters is left if, in a slice of up to 64 channels, a filter has a zero, one sign, only
 * multiples of 1/256, or taps whose sums of magnitudes differ more than 32 times. A patch is left if it has
 * over 16 times the norm of one of its windows, or its squares overflow or underflow; patches of zeros pass.
 * A patch is left in one panel if a result is not finite, or most filters have a result below 2^-12 of their
 * sum of magnitudes in the patch. */
#include "kernels/conv/isa/winograd_guards.h"
#include "kernels/conv/isa/winograd_steps.h"
#include "kernels/vec/finish.h"

/* How far the taps of a filter may differ, in their sums of magnitudes over the channels. Those of trained
 * ResNets differ by up to 10. */
enum { TAP_RANGE = 32 };

/* Of the `filters` among the lanes, those whose values have one sign or no fraction. The first channel or two
 * mostly tell. */
static ivec exact_filters(const float *taps, int64_t channels, int64_t width, ivec filters) {
    ivec positive = {0}, negative = {0}, fractional = {0};
    for (int64_t channel = 0; channel < channels && vec_any(filters); channel++) {
        WK_UNROLL for (int tap = 0; tap < 9; tap++, taps += width) {
            vec values = vec_load(taps);
            positive |= values > 0, negative |= values < 0, fractional |= has_fraction(values);
        }
        filters &= ~(positive & negative & fractional);
    }
    return filters;
}

static bool filters_suit(const float *taps, int64_t channels, int64_t width, ivec filters) {
    vec sums[9] = {0}, least[3] = {vec_splat(1), vec_splat(1), vec_splat(1)};
    for (const float *at = taps; at < taps + 9 * channels * width; at += 9 * width) {
        WK_UNROLL for (int tap = 0; tap < 9; tap++) {
            vec magnitude = vec_abs(vec_load(at + tap * width));
            sums[tap] += magnitude;
            least[tap % 3] = vec_lesser(magnitude, least[tap % 3]);
        }
    }
    vec heaviest = sums[0], lightest = sums[0];
    WK_UNROLL for (int tap = 1; tap < 9; tap++) {
        heaviest = vec_greater(sums[tap], heaviest);
        lightest = vec_lesser(sums[tap], lightest);
    }
    ivec masked = (least[0] == 0) | (least[1] == 0) | (least[2] == 0);
    return !vec_any(filters & (masked | (heaviest > TAP_RANGE * lightest))) &&
           !vec_any(exact_filters(taps, channels, width, filters));
}

bool wk_weights_suit(const weight_block *block, const float *panel) {
    int64_t width = wk_round_up(block->columns, LANES);
    for (int64_t column = 0; column < width; column += LANES) {
        ivec filters = vec_lane_numbers() < (int32_t)(block->columns - column);
        if (!filters_suit(panel + column, block->channels, width, filters)) return false;
    }
    return true;
}

bool wk_patch_suits(const float *const pixels[POSITIONS], int64_t channels, const int64_t results[16]) {
    float squares[POSITIONS], total = PATCH_FLOOR * LANES;
    ivec nonzero = {0};
    for (int i = 0; i < POSITIONS; i++) {
        vec sum = vec_splat(WINDOW_FLOOR);
        for (int64_t channel = 0; channel < channels; channel += LANES) {
            vec values = load_lanes(pixels[i] + channel, (int)wk_min(LANES, channels - channel));
            sum = vec_fma(values, values, sum);
            nonzero |= values != 0;
        }
        total += squares[i] = lane_total(sum);
    }
    if (!vec_any(nonzero)) return true;
    for (int i = 0; i < 16; i++) {
        float window = 0;
        for (int tap = 0; tap < 9; tap++) window += squares[pixel_under_tap(i, tap)];
        if (results[i] >= 0 && !window_covers(window, total)) return false;
    }
    return true;
}
