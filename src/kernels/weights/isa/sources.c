#include "kernels/weights/isa/sources.h"
#include <float.h>

/* Added to a small float, it leaves the nearest integer in the low bits. */
#define ROUNDER 0x1.8p23f

WK_INLINE vec other_lanes(vec lanes, int distance) {
    return vec_shuffle(lanes, vec_lane_numbers() ^ distance);
}

WK_INLINE float total_of(vec lanes) {
    WK_UNROLL for (int distance = LANES / 2; distance; distance /= 2) lanes += other_lanes(lanes, distance);
    return lanes[0];
}

/* It has 12 significant bits, so that its product with a run's total is exact. */
WK_INLINE vec scale_of(const vec *values) {
    vec largest = vec_splat(127 * FLT_MIN);
    WK_UNROLL for (int v = 0; v < RUN_VECTORS; v++) {
        vec pairs = values[v] + other_lanes(values[v], 1);
        largest = vec_greater(vec_greater(magnitude_of(values[v]), magnitude_of(pairs)), largest);
    }
    WK_UNROLL for (int distance = LANES / 2; distance; distance /= 2) largest =
        vec_greater(largest, other_lanes(largest, distance));
    return (vec)(((uvec)(largest * (1.0f / 127)) + 0xfff) & ~0xfffu);
}

/* The lowest byte of each lane. */
WK_INLINE void store_run(int32_t *to, const vec *lanes) {
#if defined(WK_BUILD_AVX2)
    __m256i bytes[RUN_VECTORS];
    WK_UNROLL for (int v = 0; v < RUN_VECTORS; v++) bytes[v] = (__m256i)((uvec)lanes[v] & 255);
    __m256i quads =
        _mm256_packus_epi16(_mm256_packus_epi32(bytes[0], bytes[1]), _mm256_packus_epi32(bytes[2], bytes[3]));
    vec_store((float *)to, vec_shuffle((vec)quads, (ivec){0, 4, 1, 5, 2, 6, 3, 7}));
#else
    WK_UNROLL for (int64_t v = 0; v < RUN_VECTORS; v++) store_bytes((char *)to + v * LANES, (ivec)lanes[v]);
#endif
}

WK_INLINE void round_run(source_run *to, wk_scaling scaling, int zero, vec *values) {
    const vec scale = scale_of(values), inverse = 1 / scale;
    vec totals[2] = {0};
    WK_UNROLL for (int64_t v = 0; v < RUN_VECTORS; v++) {
        values[v] = vec_fma(values[v], inverse, vec_splat(ROUNDER));
        totals[scaling == WK_BY_HALF_RUN ? 2 * v / RUN_VECTORS : 0] += values[v] - ROUNDER;
    }
    store_run(to->quads, values);
    to->scale = scale[0];
    to->sum = scale[0] * total_of(totals[0]);
    to->offsets[0] = (float)-zero * to->sum;
    if (scaling == WK_BY_HALF_RUN) to->offsets[1] = (float)-zero * scale[0] * total_of(totals[1]);
}

WK_INLINE void round_row(source_run *to, int64_t pitch, wk_scaling scaling, int zero, const float *from,
                         int64_t count, const channel_run *channels) {
    /* Times centres of zero, the row gives NaN unless it is finite. */
    vec common[RUN_VECTORS] = {0};
    float padded[WK_RUN];
    for (int64_t run = 0; run * WK_RUN < count; run++, from += WK_RUN) {
        if (count - run * WK_RUN < WK_RUN)
            from = memcpy(memset(padded, 0, sizeof padded), from,
                          sizeof(float) * (size_t)(count - run * WK_RUN));
        vec values[RUN_VECTORS];
        WK_UNROLL for (int64_t v = 0; v < RUN_VECTORS; v++) {
            values[v] = vec_load(from + v * LANES);
            vec centres =
                scaling == WK_BY_COLUMN ? load_halves(WK_BF16, channels[run].centres, v) : vec_zero();
            common[v] = vec_fma(values[v], centres, common[v]);
            if (scaling == WK_BY_COLUMN) values[v] *= load_halves(WK_BF16, channels[run].spreads, v);
        }
        round_run(to + run * pitch, scaling, zero, values);
    }
    WK_UNROLL for (int v = 1; v < RUN_VECTORS; v++) common[0] += common[v];
    const float total = total_of(common[0]);
    to->scale += 0 * total;
    if (scaling == WK_BY_COLUMN) to->sum = total;
}

void wk_round_source(source_run *to, int64_t pitch, const float *row, wk_weight_type type, int zero,
                     const char *weight) {
    const wk_scaling scaling = wk_formats[type.format].scaling;
    if (scaling == WK_BY_COLUMN)
        round_row(to, pitch, WK_BY_COLUMN, zero, row, type.channels, (const channel_run *)weight);
    else
        round_row(to, pitch, scaling, zero, row, type.channels, NULL);
}
