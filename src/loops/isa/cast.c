/* Casts. Floats round to nearest even; integers wrap. */
#include "kernels/vec/vec.h"
#include "loops/isa/elementwise.h"
#include <math.h>
#include <string.h>

typedef I32 MASK;
typedef U8 BOOL;
typedef U16 BF16;

static inline uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* Without a branch, so that the loop around it is vectorised. */
static inline uint32_t choose(bool condition, uint32_t yes, uint32_t no) {
    return no ^ (-(uint32_t)condition & (yes ^ no));
}

static inline uint32_t round_to_bf16(float value) {
    uint32_t bits = bits_of(value);
    return choose(isnan(value), 0x7fc0, (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

#if defined(__F16C__)
#define HALVES 8

static void f16_to_f32(void *result, const void *const operands[3], unsigned scalars, int64_t count) {
    (void)scalars;
    const __m128i *from = operands[0];
    for (int64_t i = 0; i < count; i += HALVES)
        _mm256_storeu_ps((float *)result + i, _mm256_cvtph_ps(_mm_loadu_si128(from++)));
}

static void f32_to_f16(void *result, const void *const operands[3], unsigned scalars, int64_t count) {
    (void)scalars;
    const float *from = operands[0];
    __m128i *to = result;
    for (int64_t i = 0; i < count; i += HALVES)
        _mm_storeu_si128(to++, _mm256_cvtps_ph(_mm256_loadu_ps(from + i), _MM_FROUND_TO_NEAREST_INT));
}
#else
/* A subnormal half is a multiple of 2^-24, as the floats from 0.5 to 1 are: adding 0.5 rounds to one. */
static inline uint32_t round_to_f16(float value) {
    uint32_t magnitude = bits_of(value) & 0x7fffffff;
    uint32_t subnormal = bits_of(float_of(magnitude) + 0.5f) - bits_of(0.5f);
    uint32_t normal = (magnitude - ((127 - 15) << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    uint32_t finite = choose(magnitude < bits_of(0x1p-14f), subnormal, normal);
    uint32_t special = choose(magnitude > bits_of(INFINITY), 0x7e00, 0x7c00);
    return choose(magnitude < bits_of(0x1p16f), finite, special) | (bits_of(value) >> 16 & 0x8000);
}

static inline float widen_f16(uint32_t half) {
    uint32_t magnitude = half & 0x7fff, subnormal = bits_of((float)(int32_t)magnitude * 0x1p-24f);
    uint32_t normal = (magnitude << 13) + choose(magnitude < 0x7c00, (127 - 15) << 23, (255 - 31) << 23);
    return float_of(choose(magnitude < 0x400, subnormal, normal) | (half & 0x8000) << 16);
}

WK_UNARY(f16_to_f32, F32, U16, widen_f16(x))
WK_UNARY(f32_to_f16, U16, F32, round_to_f16(x))
#endif

/* X(from, to, expression). NaN and floats out of range give the lowest integer, as x86's instructions do. */
#define CASTS(X)                                                                                             \
    X(BOOL, MASK, -(x != 0))                                                                                 \
    X(MASK, BOOL, x & 1)                                                                                     \
    X(U8, I32, x)                                                                                            \
    X(I8, I32, x)                                                                                            \
    X(I16, I32, x)                                                                                           \
    X(I32, U8, x)                                                                                            \
    X(I32, I16, x)                                                                                           \
    X(BF16, F32, float_of((uint32_t)x << 16))                                                                \
    X(F32, BF16, round_to_bf16(x))                                                                           \
    X(MASK, I32, x & 1)                                                                                      \
    X(MASK, I64, x & 1)                                                                                      \
    X(MASK, F32, x & 1)                                                                                      \
    X(MASK, F64, x & 1)                                                                                      \
    X(I32, MASK, -(x != 0))                                                                                  \
    X(I32, I64, x)                                                                                           \
    X(I32, F32, x)                                                                                           \
    X(I32, F64, x)                                                                                           \
    X(I64, MASK, -(x != 0))                                                                                  \
    X(I64, I32, x)                                                                                           \
    X(I64, F32, x)                                                                                           \
    X(I64, F64, x)                                                                                           \
    X(F32, MASK, -(x != 0))                                                                                  \
    X(F32, I32, fabsf(x) < 0x1p31f ? x : -0x1p31f)                                                           \
    X(F32, I64, fabsf(x) < 0x1p63f ? x : -0x1p63f)                                                           \
    X(F32, F64, x)                                                                                           \
    X(F64, MASK, -(x != 0))                                                                                  \
    X(F64, I32, fabs(x) < 0x1p31 ? x : -0x1p31)                                                              \
    X(F64, I64, fabs(x) < 0x1p63 ? x : -0x1p63)                                                              \
    X(F64, F32, x)

#define DEFINE(from, to, expression) WK_UNARY(from##_to_##to, to, from, expression)
CASTS(DEFINE) /* NOLINT(bugprone-signed-char-misuse) */

#if defined(WK_BUILD_AVX2)
/* Vectors convert only to 32 bits, which hold most values. */
static void truncate_to_i64(void *result, const void *const operands[3], unsigned scalars, int64_t count) {
    for (int64_t start = 0; start < count; start += WK_GRANULE) {
        const float *from = (const float *)operands[0] + start;
        __m256i *to = (__m256i *)((int64_t *)result + start), lowest = _mm256_set1_epi32(INT32_MAX);
        WK_UNROLL for (int i = 0; i < WK_GRANULE / LANES; i++) {
            const __m256i narrow = _mm256_cvttps_epi32(vec_load(from + i * LANES));
            lowest = _mm256_min_epi32(lowest, narrow);
            _mm256_storeu_si256(to + 2 * i, _mm256_cvtepi32_epi64(_mm256_castsi256_si128(narrow)));
            _mm256_storeu_si256(to + 2 * i + 1, _mm256_cvtepi32_epi64(_mm256_extracti128_si256(narrow, 1)));
        }
        if (_mm256_movemask_ps((vec)((ivec)lowest == INT32_MIN)))
            F32_to_I64(to, (const void *[3]){from}, scalars, WK_GRANULE);
    }
}
#define F32_to_I64 truncate_to_i64 /* in the table */
#endif

#define ENTRY(from, to, expression) [WK_##from][WK_##to] = from##_to_##to,
const wk_cast_table WK_PER_ISA(wk_casts) = {{[WK_F16][WK_F32] = f16_to_f32,
                                             [WK_F32][WK_F16] = f32_to_f16,
                                             [WK_I32][WK_I8] = I32_to_U8,
                                             CASTS(ENTRY)}};
