/* Each lane's sum of the products of four unsigned weights and a quad of sources, as sources.h has them. */
#ifndef WK_KERNELS_ISA_BYTE_PRODUCTS_H
#define WK_KERNELS_ISA_BYTE_PRODUCTS_H

#include "kernels/vec/vec.h"

#if defined(WK_BUILD_AVX512) || defined(WK_BUILD_AVX2)
#define MULTIPLIES_UNSIGNED 1
#else
#define MULTIPLIES_UNSIGNED 0
#endif

/* Whether 128 is taken from weights of that many bits before they are multiplied. */
WK_INLINE bool makes_signed(int bits) { return bits == 8 && !MULTIPLIES_UNSIGNED; }

/* How many quads' products x86 can add in 16 bits, where a pair of them is under 2^(bits + 7). */
WK_INLINE int quads_in_shorts(int bits) { return 256 >> (bits < 5 ? 5 : bits); }

typedef uint16_t svec __attribute__((vector_size(4 * LANES)));

/* The sum is the integers plus the pairs of shorts. */
typedef struct {
    ivec integers;
    svec shorts;
} byte_sum;

/* The build does not assume the dot product. Left free, GCC adds all products at the end, and they spill. */
WK_INLINE void add_byte_products(bool has_dot, int bits, byte_sum *sum, uvec weights, const int32_t *quad) {
    const ivec source = *quad + (ivec){0};
    if (makes_signed(bits)) weights ^= 0x80808080;
#if defined(__AVX512F__)
    if (has_dot) {
        __asm__ volatile("vpdpbusd %2%{1to16%}, %1, %0" : "+v"(sum->integers) : "v"(weights), "m"(*quad));
        return;
    }
    sum->shorts += (svec)_mm512_maddubs_epi16((__m512i)weights, (__m512i)source);
    __asm__ volatile("" : "+v"(sum->shorts));
#elif defined(WK_BUILD_AVX2)
    if (has_dot) {
        __asm__ volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum->integers) : "x"(weights), "x"(source));
        return;
    }
    sum->shorts += (svec)_mm256_maddubs_epi16((__m256i)weights, (__m256i)source);
    __asm__ volatile("" : "+x"(sum->shorts));
#elif defined(WK_BUILD_NEON)
    if (has_dot) {
        __asm__ volatile(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b"
                         : "+w"(sum->integers)
                         : "w"(weights), "w"(source));
        return;
    }
    int8x16_t a = (int8x16_t)weights, b = (int8x16_t)source;
    int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
    sum->integers = (ivec)vpadalq_s16((int32x4_t)sum->integers, pairs);
#elif defined(WK_BUILD_AVX512) /* emulated */
    (void)has_dot;
    for (int shift = 0; shift < 32; shift += 8)
        sum->integers += (ivec)(weights >> shift & 255) * ((ivec)((uvec)source << (24 - shift)) >> 24);
#else
    (void)has_dot;
    for (int shift = 0; shift < 32; shift += 8)
        sum->integers += ((ivec)(weights << shift) >> 24) * ((ivec)((uvec)source << shift) >> 24);
#endif
}

/* Moves the shorts into the integers. */
WK_INLINE void carry_shorts(bool has_dot, byte_sum *sum) {
    if (has_dot) return;
#if defined(__AVX512F__)
    sum->integers += (ivec)_mm512_madd_epi16((__m512i)sum->shorts, _mm512_set1_epi16(1));
    __asm__ volatile("" : "+v"(sum->integers));
#elif defined(WK_BUILD_AVX2)
    sum->integers += (ivec)_mm256_madd_epi16((__m256i)sum->shorts, _mm256_set1_epi16(1));
    __asm__ volatile("" : "+x"(sum->integers));
#endif
    sum->shorts = (svec){0};
}

#endif
