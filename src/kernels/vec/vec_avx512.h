/* vec.h for AVX-512 (F, VL, BW, DQ); vec_portable.h says what each operation means. */
#include <immintrin.h>

#define LANES 16
#define VEC_REGISTERS 32
typedef float vec __attribute__((vector_size(64)));

WK_INLINE vec vec_splat(float value) { return _mm512_set1_ps(value); }
WK_INLINE vec vec_fma(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
WK_INLINE vec vec_greater(vec a, vec b) { return _mm512_max_ps(a, b); }
WK_INLINE vec vec_lesser(vec a, vec b) { return _mm512_min_ps(a, b); }
WK_INLINE vec vec_sqrt(vec value) { return _mm512_sqrt_ps(value); }

WK_INLINE __mmask16 first_lanes(int count) { return (__mmask16)((1u << count) - 1); }

WK_INLINE vec vec_load_first(const float *from, int count) {
    return _mm512_maskz_loadu_ps(first_lanes(count), from);
}

WK_INLINE void vec_store_first(float *to, vec value, int count) {
    _mm512_mask_storeu_ps(to, first_lanes(count), value);
}

/* Interleaving row i with row i + 8 rotates the bits of (row, lane) by one; four rounds swap the two. */
WK_INLINE void vec_transpose(vec rows[LANES]) {
    const __m512i low = _mm512_set_epi32(23, 7, 22, 6, 21, 5, 20, 4, 19, 3, 18, 2, 17, 1, 16, 0);
    const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
    WK_UNROLL for (int round = 0; round < 4; round++) {
        vec mixed[LANES];
        WK_UNROLL for (int i = 0; i < 8; i++) {
            mixed[2 * i] = _mm512_permutex2var_ps(rows[i], low, rows[i + 8]);
            mixed[2 * i + 1] = _mm512_permutex2var_ps(rows[i], high, rows[i + 8]);
        }
        WK_UNROLL for (int i = 0; i < LANES; i++) rows[i] = mixed[i];
    }
}
