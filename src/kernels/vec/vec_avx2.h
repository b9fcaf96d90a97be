/* vec.h for AVX2 with FMA; vec_portable.h says what each operation means. */
#include <immintrin.h>

#define LANES 8
#define VEC_REGISTERS 16
typedef float vec __attribute__((vector_size(32)));

WK_INLINE vec vec_splat(float value) { return _mm256_set1_ps(value); }
WK_INLINE vec vec_fma(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
WK_INLINE vec vec_greater(vec a, vec b) { return _mm256_max_ps(a, b); }
WK_INLINE vec vec_lesser(vec a, vec b) { return _mm256_min_ps(a, b); }
WK_INLINE vec vec_sqrt(vec value) { return _mm256_sqrt_ps(value); }

/* The lanes' numbers stay in memory. GCC would hold them in a register through a whole kernel, and spill one
 * of its sums instead. */
WK_INLINE __m256i first_lanes(int count) {
    static const __v8si numbers = {0, 1, 2, 3, 4, 5, 6, 7};
    __m256i mask;
    __asm__("vpcmpgtd %2, %1, %0" : "=x"(mask) : "x"(_mm256_set1_epi32(count)), "m"(numbers));
    return mask;
}

WK_INLINE vec vec_load_first(const float *from, int count) {
    return _mm256_maskload_ps(from, first_lanes(count));
}

WK_INLINE void vec_store_first(float *to, vec value, int count) {
    _mm256_maskstore_ps(to, first_lanes(count), value);
}

WK_INLINE void vec_transpose(vec rows[LANES]) {
    vec pairs[LANES], quads[LANES];
    WK_UNROLL for (int i = 0; i < LANES; i += 2) {
        pairs[i] = _mm256_unpacklo_ps(rows[i], rows[i + 1]);
        pairs[i + 1] = _mm256_unpackhi_ps(rows[i], rows[i + 1]);
    }
    WK_UNROLL for (int i = 0; i < LANES; i += 4) {
        WK_UNROLL for (int j = 0; j < 2; j++) {
            quads[i + 2 * j] = _mm256_shuffle_ps(pairs[i + j], pairs[i + j + 2], 0x44);
            quads[i + 2 * j + 1] = _mm256_shuffle_ps(pairs[i + j], pairs[i + j + 2], 0xee);
        }
    }
    WK_UNROLL for (int i = 0; i < 4; i++) {
        rows[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
        rows[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
    }
}
