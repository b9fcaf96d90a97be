/* Stands in for <immintrin.h> under WICK_EMULATE_AVX512, so that a machine with AVX2 alone can test the
 * AVX-512 kernels. SIMDe supplies the intrinsics; those that its older releases lack follow here. */
#pragma GCC system_header
#include_next <immintrin.h>

#ifndef WK_TESTS_EMULATED_AVX512_H
#define WK_TESTS_EMULATED_AVX512_H

#define SIMDE_X86_AVX512F_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512/add.h>
#include <simde/x86/avx512/cast.h>
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/avx512/max.h>
#include <simde/x86/avx512/min.h>
#include <simde/x86/avx512/mul.h>
#include <simde/x86/avx512/permutex2var.h>
#include <simde/x86/avx512/set.h>
#include <simde/x86/avx512/set1.h>
#include <simde/x86/avx512/sqrt.h>

/* Not inlined, which keeps the build short. A sanitizer sees each lane that these two touch. */
static __attribute__((noinline, unused)) simde__m512 emulated_masked_load(unsigned mask, const float *from) {
    simde__m512 value = {0};
    for (int i = 0; i < 16; i++) value[i] = mask >> i & 1 ? from[i] : 0;
    return value;
}

static __attribute__((noinline, unused)) void emulated_masked_store(float *to, unsigned mask,
                                                                    simde__m512 value) {
    for (int i = 0; i < 16; i++) {
        if (mask >> i & 1) to[i] = value[i];
    }
}

static inline __m256 emulated_half(simde__m512 value, int half) {
    return simde__m512_to_private(value).m256[half];
}

static inline simde__m512 emulated_with_half(simde__m512 value, __m256 part, int half) {
    simde__m512_private parts = simde__m512_to_private(value);
    parts.m256[half] = part;
    return simde__m512_from_private(parts);
}

#undef _mm512_insertf32x8
#undef _mm512_maskz_loadu_ps
#undef _mm512_mask_storeu_ps
#undef _mm512_extractf32x8_ps
#undef _mm512_cvtps_pd
#undef _mm512_cvtpd_ps
#define _mm512_insertf32x8 emulated_with_half
#define _mm512_maskz_loadu_ps emulated_masked_load
#define _mm512_mask_storeu_ps emulated_masked_store
#define _mm512_extractf32x8_ps emulated_half
#define _mm512_cvtps_pd(value) __builtin_convertvector(value, simde__m512d)
#define _mm512_cvtpd_ps(value) __builtin_convertvector(value, __m256)

#endif
