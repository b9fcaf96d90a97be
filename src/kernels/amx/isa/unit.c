#include "kernels/amx/isa/unit.h"
#ifdef HAS_AMX

enum { SUM_STRIDE = sizeof(float) * AMX_PITCH, PREFETCHES_A_STEP = 4 };

void wk_amx_open(amx_unit *unit, bool of_bytes) {
    static const tile_configuration full_tiles = {.palette = 1,
                                                  .row_bytes = {64, 64, 64, 64, 64, 64, 64, 64},
                                                  .rows = {16, 16, 16, 16, 16, 16, 16, 16}};
    sttilecfg(&unit->found);
    ldtilecfg(&full_tiles);
    unit->of_bytes = of_bytes, unit->has_sums = false, unit->step_count = 0;
    unit->ahead = (prefetcher){0};
}

/* Other code on this thread, such as oneDNN, may count on its configuration between calls. The ABI lets none
 * count on the tiles' contents. Released tiles cost a switch of threads nothing. */
void wk_amx_close(const amx_unit *unit) {
    if (unit->found.palette)
        ldtilecfg(&unit->found);
    else
        tilerelease();
}

/* Zeros stand for all that the step does not have: even those of the left factor must not meet an infinity.
 */
static __attribute__((noinline)) void pad_right(char padded[AMX_STRIP][AMX_STEP_BYTES], const char *from,
                                                const amx_strip *strip, int64_t depth_bytes) {
    const int64_t whole = depth_bytes / 4;
    for (int64_t row = 0; row < AMX_STRIP; row++) {
        const uint32_t kept = row < whole ? ~0u : row == whole ? (1u << depth_bytes % 4 * 8) - 1 : 0;
        for (int64_t byte = 0; byte < AMX_STEP_BYTES; byte += sizeof(vec)) {
            uvec words = {0};
            if (kept && byte < strip->bytes) memcpy(&words, from + row * strip->pitch + byte, sizeof words);
            vec_store((float *)&padded[row][byte], (vec)(words & kept));
        }
    }
}

/* Where the step's tile of the strip can be loaded from. */
WK_INLINE amx_strip right_tile(const amx_unit *unit, const amx_strip *strip, int step,
                               char padded[AMX_STRIP][AMX_STEP_BYTES]) {
    const char *from = strip->first + unit->steps[step].row * strip->pitch;
    if (unit->steps[step].bytes == AMX_STEP_BYTES && strip->bytes >= AMX_STEP_BYTES)
        return (amx_strip){from, strip->pitch, AMX_STEP_BYTES};
    pad_right(padded, from, strip, unit->steps[step].bytes);
    return (amx_strip){padded[0], AMX_STEP_BYTES, AMX_STEP_BYTES};
}

#define MULTIPLY(sums, left, right)                                                                          \
    do {                                                                                                     \
        if (of_bytes)                                                                                        \
            tdpbusd(sums, left, right);                                                                      \
        else                                                                                                 \
            tdpbf16ps(sums, left, right);                                                                    \
    } while (0)

/* The held steps, for one strip or two. Tiles 0 and 1 are the upper sums and 2 and 3 the lower ones, 4 and 5
 * the left factor, and 6 and 7 the right one. */
static void multiply_strips(amx_unit *unit, int64_t first) {
    const bool of_bytes = unit->of_bytes, is_tall = unit->rows > AMX_STRIP,
               is_wide = first + 1 < unit->strip_count;
    _Alignas(AMX_STEP_BYTES) char padded[2][AMX_STRIP][AMX_STEP_BYTES];
    float *upper = &unit->sums[0][first * AMX_STRIP], *lower = &unit->sums[AMX_STRIP][first * AMX_STRIP];
    if (unit->has_sums) {
        tileloadd(0, upper, SUM_STRIDE);
        if (is_wide) tileloadd(1, upper + AMX_STRIP, SUM_STRIDE);
        if (is_tall) tileloadd(2, lower, SUM_STRIDE);
        if (is_tall && is_wide) tileloadd(3, lower + AMX_STRIP, SUM_STRIDE);
    } else {
        tilezero(0);
        tilezero(1);
        tilezero(2);
        tilezero(3);
    }
    prefetcher ahead = unit->ahead;
    for (int step = 0; step < unit->step_count; step++) {
        amx_strip right = right_tile(unit, &unit->strips[first], step, padded[0]);
        tileloadd(4, unit->left[step][0], AMX_STEP_BYTES);
        tileloadd(6, right.first, right.pitch);
        MULTIPLY(0, 4, 6);
        if (is_tall) {
            tileloadd(5, unit->left[step][AMX_STRIP], AMX_STEP_BYTES);
            MULTIPLY(2, 5, 6);
        }
        for (int i = 0; i < PREFETCHES_A_STEP; i++) prefetch_step(&ahead);
        if (!is_wide) continue;
        right = right_tile(unit, &unit->strips[first + 1], step, padded[1]);
        tileloadd(7, right.first, right.pitch);
        MULTIPLY(1, 4, 7);
        if (is_tall) MULTIPLY(3, 5, 7);
    }
    unit->ahead = ahead;
    tilestored(upper, SUM_STRIDE, 0);
    if (is_wide) tilestored(upper + AMX_STRIP, SUM_STRIDE, 1);
    if (is_tall) tilestored(lower, SUM_STRIDE, 2);
    if (is_tall && is_wide) tilestored(lower + AMX_STRIP, SUM_STRIDE, 3);
}

static void multiply_held_steps(amx_unit *unit) {
    for (int64_t strip = 0; strip < unit->strip_count; strip += 2) multiply_strips(unit, strip);
    unit->has_sums = true, unit->step_count = 0;
}

/* Reads no byte past `bytes`. */
WK_INLINE void copy_padded(char *to, const char *from, int64_t bytes) {
#if defined(__AVX512F__)
    _mm512_storeu_si512(to, _mm512_maskz_loadu_epi8(~0ull >> (AMX_STEP_BYTES - bytes), from));
#else
    memcpy(memset(to, 0, AMX_STEP_BYTES), from, (size_t)bytes);
#endif
}

/* The rows of a tile beyond `rows` hold anything, and so do their sums. */
void wk_amx_add_run(amx_unit *unit, const void *const *sources, int64_t offset, int64_t row, int64_t bytes) {
    const int64_t rows = unit->rows;
    for (int64_t done = 0; done < bytes; done += AMX_STEP_BYTES) {
        if (unit->step_count == AMX_HELD_STEPS) multiply_held_steps(unit);
        const int step = unit->step_count++;
        const int64_t own = wk_min(AMX_STEP_BYTES, bytes - done);
        unit->steps[step].row = row + done / 4, unit->steps[step].bytes = own;
        for (int64_t r = 0; r < rows; r++)
            copy_padded(unit->left[step][r], (const char *)sources[r] + (offset + done), own);
    }
}

void wk_amx_end_sums(amx_unit *unit) {
    multiply_held_steps(unit);
    unit->has_sums = false;
}

#endif
