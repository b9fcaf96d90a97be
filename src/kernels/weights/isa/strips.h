/* The parts of a strip, as vectors with a lane for each column. `format` should be a constant. */
#ifndef WK_KERNELS_ISA_STRIPS_H
#define WK_KERNELS_ISA_STRIPS_H

#include "kernels/weights/weights.h"

#include "kernels/vec/vec_half.h"

enum { STRIP_VECTORS = WK_STRIP_COLUMNS / LANES, RUN_VECTORS = WK_RUN / LANES, QUADS = WK_RUN / 4 };

typedef int8_t bvec __attribute__((vector_size(LANES)));

/* What a weight that is scaled by column has for each run, as bfloat16. */
typedef struct {
    char centres[2 * WK_RUN], spreads[2 * WK_RUN];
} channel_run;

/* Vector `v` of a list of 16-bit floats, or of bytes. */
WK_INLINE vec load_halves(wk_dtype dtype, const char *list, int64_t v) {
    return vec_load_as(dtype, list + 2 * v * LANES);
}

WK_INLINE vec load_bytes(const char *list, int64_t v) {
    const char *from = list + v * LANES;
#if defined(__AVX512F__)
    ivec integers = (ivec)_mm512_cvtepi8_epi32(_mm_loadu_si128((const void *)from));
#elif defined(WK_BUILD_AVX2)
    ivec integers = (ivec)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const void *)from));
#else
    bvec bytes;
    memcpy(&bytes, from, sizeof bytes);
    ivec integers = __builtin_convertvector(bytes, ivec);
#endif
    return __builtin_convertvector(integers, vec);
}

WK_INLINE void store_bytes(char *to, ivec integers) {
    bvec bytes = __builtin_convertvector(integers, bvec);
    memcpy(to, &bytes, sizeof bytes);
}

WK_INLINE vec magnitude_of(vec value) { return (vec)((uvec)value & INT32_MAX); }

/* The nearest integer from `low` to `high`, and `low` for NaN. */
WK_INLINE vec nearest_between(vec value, float low, float high) {
    const vec shift = vec_splat(0x1.8p23f);
    return vec_lesser(vec_greater(value, vec_splat(low)), vec_splat(high)) + shift - shift;
}

/* The integer that stands for 0. */
WK_INLINE int zero_of(wk_format format) {
    return wk_formats[format].scaling == WK_WITH_MINIMUM ? 0 : 1 << (wk_formats[format].bits - 1);
}

/* Where the upper bits of a quad lie, with 5 or 6 in all. */
WK_INLINE int upper_line(int bits, int quad) { return bits == 5 ? 4 : 4 + quad / 4; }
WK_INLINE int upper_shift(int bits, int quad) { return bits == 5 ? quad : quad % 4 * 2; }

WK_INLINE uvec load_line(wk_format format, const char *run, int64_t line, int64_t v) {
    uvec words;
    memcpy(&words, run + wk_run_header_bytes(format) + line * WK_FORMAT_LINE_BYTES + 4 * v * LANES,
           sizeof words);
    return words;
}

/* A byte for each of the quad's channels. */
WK_INLINE uvec load_quad(wk_format format, const char *run, int quad, int64_t v) {
    const int bits = wk_formats[format].bits, shift = upper_shift(bits, quad);
    if (bits == 8) return load_line(format, run, quad, v);
    uvec low = load_line(format, run, quad % 4, v) >> quad / 4 * 4 & 0x0f0f0f0f;
    if (bits == 4) return low;
    uvec upper = load_line(format, run, upper_line(bits, quad), v);
    return low | ((shift > 4 ? upper >> (shift - 4) : upper << (4 - shift)) &
                  (bits == 5 ? 0x10101010 : 0x30303030));
}

/* The scale of one half of a run, less the factor of a format that is scaled by column. */
WK_INLINE vec load_scale(wk_format format, const char *block, const char *run, int64_t half, int64_t v) {
    if (wk_formats[format].scaling == WK_BY_COLUMN) return load_bytes(run, v);
    if (wk_formats[format].scaling == WK_BY_RUN) return load_halves(WK_F16, run, v);
    if (wk_formats[format].scaling == WK_BY_HALF_RUN) run += half * WK_STRIP_COLUMNS;
    return load_halves(WK_F16, block, v) * load_bytes(run, v);
}

WK_INLINE vec load_minimum(const char *block, const char *run, int64_t v) {
    return load_halves(WK_F16, block, STRIP_VECTORS + v) * load_bytes(run, STRIP_VECTORS + v);
}

/* Walks a strip. */
typedef struct {
    const char *block, *run;
    int64_t index;
} strip_cursor;

WK_INLINE strip_cursor first_run(wk_format format, const char *strip) {
    return (strip_cursor){strip, strip + wk_block_header_bytes(format), 0};
}

WK_INLINE void next_run(wk_format format, strip_cursor *at) {
    at->run += wk_strip_run_bytes(format);
    at->index++;
    if (!wk_has_short_blocks(format) || at->index % WK_BLOCK_RUNS) return;
    at->block = at->run;
    at->run += wk_block_header_bytes(format);
}

#endif
