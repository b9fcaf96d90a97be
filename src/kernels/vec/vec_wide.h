/* Vectors of 64-bit elements in one register, so half as many as `vec` holds. */
#ifndef WK_KERNELS_VEC_WIDE_H
#define WK_KERNELS_VEC_WIDE_H

#include "kernels/vec/vec.h"

#define WIDE_LANES (LANES / 2)
typedef double dvec __attribute__((vector_size(4 * LANES)));
typedef uint64_t qvec __attribute__((vector_size(4 * LANES)));
typedef double unaligned_dvec __attribute__((vector_size(4 * LANES), aligned(8), may_alias));

WK_INLINE dvec dvec_load(const double *from) { return *(const unaligned_dvec *)from; }
WK_INLINE void dvec_store(double *to, dvec value) { *(unaligned_dvec *)to = value; }

/* The sum of the lanes, as a tree. */
WK_INLINE double dvec_total(dvec lanes) {
    double parts[WIDE_LANES];
    WK_UNROLL for (int i = 0; i < WIDE_LANES; i++) parts[i] = lanes[i];
    WK_UNROLL for (int i = WIDE_LANES - 1; i > 0; i--) parts[i / 2] += parts[i];
    return parts[0];
}

/* dvec_load_floats widens WIDE_LANES floats from memory; dvec_low and dvec_high widen the halves of a vec,
 * and vec_narrow joins them again. dvec_fma rounds as vec_fma does. qvec_multiply gives the whole products
 * of the lanes' low 32 bits. */
#if defined(WK_BUILD_AVX512)
WK_INLINE dvec dvec_load_floats(const float *from) { return _mm512_cvtps_pd(_mm256_loadu_ps(from)); }
WK_INLINE dvec dvec_low(vec value) { return _mm512_cvtps_pd(_mm512_castps512_ps256(value)); }
WK_INLINE dvec dvec_high(vec value) { return _mm512_cvtps_pd(_mm512_extractf32x8_ps(value, 1)); }
WK_INLINE dvec dvec_fma(dvec a, dvec b, dvec c) { return _mm512_fmadd_pd(a, b, c); }
WK_INLINE qvec qvec_multiply(qvec a, qvec b) { return (qvec)_mm512_mul_epu32((__m512i)a, (__m512i)b); }

WK_INLINE vec vec_narrow(dvec low, dvec high) {
    return _mm512_insertf32x8(_mm512_castps256_ps512(_mm512_cvtpd_ps(low)), _mm512_cvtpd_ps(high), 1);
}
#elif defined(WK_BUILD_AVX2)
WK_INLINE dvec dvec_load_floats(const float *from) { return _mm256_cvtps_pd(_mm_loadu_ps(from)); }
WK_INLINE dvec dvec_low(vec value) { return _mm256_cvtps_pd(_mm256_castps256_ps128(value)); }
WK_INLINE dvec dvec_high(vec value) { return _mm256_cvtps_pd(_mm256_extractf128_ps(value, 1)); }
WK_INLINE dvec dvec_fma(dvec a, dvec b, dvec c) { return _mm256_fmadd_pd(a, b, c); }
WK_INLINE qvec qvec_multiply(qvec a, qvec b) { return (qvec)_mm256_mul_epu32((__m256i)a, (__m256i)b); }
WK_INLINE vec vec_narrow(dvec low, dvec high) {
    return _mm256_set_m128(_mm256_cvtpd_ps(high), _mm256_cvtpd_ps(low));
}
#elif defined(WK_BUILD_NEON)
WK_INLINE dvec dvec_load_floats(const float *from) { return vcvt_f64_f32(vld1_f32(from)); }
WK_INLINE dvec dvec_low(vec value) { return vcvt_f64_f32(vget_low_f32(value)); }
WK_INLINE dvec dvec_high(vec value) { return vcvt_high_f64_f32(value); }
WK_INLINE dvec dvec_fma(dvec a, dvec b, dvec c) { return vfmaq_f64(c, a, b); }
WK_INLINE qvec qvec_multiply(qvec a, qvec b) { return vmull_u32(vmovn_u64(a), vmovn_u64(b)); }
WK_INLINE vec vec_narrow(dvec low, dvec high) { return vcvt_high_f32_f64(vcvt_f32_f64(low), high); }
#else
WK_INLINE dvec dvec_load_floats(const float *from) { return (dvec){from[0], from[1]}; }
WK_INLINE dvec dvec_low(vec value) { return (dvec){value[0], value[1]}; }
WK_INLINE dvec dvec_high(vec value) { return (dvec){value[2], value[3]}; }
WK_INLINE dvec dvec_fma(dvec a, dvec b, dvec c) { return a * b + c; }
WK_INLINE qvec qvec_multiply(qvec a, qvec b) { return (a & UINT32_MAX) * (b & UINT32_MAX); }
WK_INLINE vec vec_narrow(dvec low, dvec high) {
    return (vec){(float)low[0], (float)low[1], (float)high[0], (float)high[1]};
}
#endif

#endif
