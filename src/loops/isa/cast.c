/* Casts. Floats round to nearest even; integers wrap. */
#include "kernels/vec/vec.h"
#include "loops/isa/elementwise.h"
#include <math.h>
#include <string.h>

#define CAST(from, to, expression) WK_UNARY(from##_to_##to, to, from, expression)

typedef i32 mask;
typedef u8 byte;
typedef u16 f16;
typedef u16 bf16;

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

CAST(f16, f32, widen_f16(x))
CAST(f32, f16, round_to_f16(x))
#endif

CAST(byte, mask, -(x != 0))
CAST(mask, byte, x & 1)
CAST(u8, i32, x)
CAST(i8, i32, x) /* NOLINT(bugprone-signed-char-misuse) */
CAST(i16, i32, x)
CAST(i32, u8, x)
CAST(i32, i16, x)

CAST(bf16, f32, float_of((uint32_t)x << 16))

CAST(f32, bf16, round_to_bf16(x))

CAST(mask, i32, x & 1)
CAST(mask, i64, x & 1)
CAST(mask, f32, x & 1)
CAST(mask, f64, x & 1)
CAST(i32, mask, -(x != 0))
CAST(i32, i64, x)
CAST(i32, f32, x)
CAST(i32, f64, x)
CAST(i64, mask, -(x != 0))
CAST(i64, i32, x)
CAST(i64, f32, x)
CAST(i64, f64, x)
/* NaN and floats out of range give the lowest integer, as x86's instructions do. */
CAST(f32, mask, -(x != 0))
CAST(f32, i32, fabsf(x) < 0x1p31f ? x : -0x1p31f)
CAST(f32, i64, fabsf(x) < 0x1p63f ? x : -0x1p63f)
CAST(f32, f64, x)
CAST(f64, mask, -(x != 0))
CAST(f64, i32, fabs(x) < 0x1p31 ? x : -0x1p31)
CAST(f64, i64, fabs(x) < 0x1p63 ? x : -0x1p63)
CAST(f64, f32, x)

const wk_cast_table WK_PER_ISA(wk_casts) = {{
    [WK_BOOL] = {[WK_MASK] = byte_to_mask},
    [WK_U8] = {[WK_I32] = u8_to_i32},
    [WK_I8] = {[WK_I32] = i8_to_i32},
    [WK_I16] = {[WK_I32] = i16_to_i32},
    [WK_F16] = {[WK_F32] = f16_to_f32},
    [WK_BF16] = {[WK_F32] = bf16_to_f32},
    [WK_MASK] = {[WK_BOOL] = mask_to_byte,
                 [WK_I32] = mask_to_i32,
                 [WK_I64] = mask_to_i64,
                 [WK_F32] = mask_to_f32,
                 [WK_F64] = mask_to_f64},
    [WK_I32] = {[WK_U8] = i32_to_u8,
                [WK_I8] = i32_to_u8,
                [WK_I16] = i32_to_i16,
                [WK_MASK] = i32_to_mask,
                [WK_I64] = i32_to_i64,
                [WK_F32] = i32_to_f32,
                [WK_F64] = i32_to_f64},
    [WK_I64] = {[WK_MASK] = i64_to_mask, [WK_I32] = i64_to_i32, [WK_F32] = i64_to_f32, [WK_F64] = i64_to_f64},
    [WK_F32] = {[WK_F16] = f32_to_f16,
                [WK_BF16] = f32_to_bf16,
                [WK_MASK] = f32_to_mask,
                [WK_I32] = f32_to_i32,
                [WK_I64] = f32_to_i64,
                [WK_F64] = f32_to_f64},
    [WK_F64] = {[WK_MASK] = f64_to_mask, [WK_I32] = f64_to_i32, [WK_I64] = f64_to_i64, [WK_F32] = f64_to_f32},
}};
