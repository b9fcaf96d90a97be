/* vec.h for AArch64; vec_portable.h says what each operation means. */
#include <arm_neon.h>

#define LANES 4
#define VEC_REGISTERS 32
typedef float vec __attribute__((vector_size(16)));

WK_INLINE vec vec_splat(float value) { return vdupq_n_f32(value); }
WK_INLINE vec vec_fma(vec a, vec b, vec c) { return vfmaq_f32(c, a, b); }
WK_INLINE vec vec_greater(vec a, vec b) { return vbslq_f32(vcgtq_f32(a, b), a, b); }
WK_INLINE vec vec_lesser(vec a, vec b) { return vbslq_f32(vcltq_f32(a, b), a, b); }
WK_INLINE vec vec_sqrt(vec value) { return vsqrtq_f32(value); }

WK_INLINE vec vec_load_first(const float *from, int count) {
    if (count == LANES) return vld1q_f32(from);
    return (vec){count > 0 ? from[0] : 0, count > 1 ? from[1] : 0, count > 2 ? from[2] : 0, 0};
}

WK_INLINE void vec_store_first(float *to, vec value, int count) {
    WK_UNROLL for (int i = 0; i < LANES; i++) {
        if (i < count) to[i] = value[i];
    }
}

WK_INLINE void vec_transpose(vec rows[LANES]) {
    WK_UNROLL for (int round = 0; round < 2; round++) {
        vec first = rows[0], second = rows[1], third = rows[2], fourth = rows[3];
        rows[0] = vzip1q_f32(first, third);
        rows[1] = vzip2q_f32(first, third);
        rows[2] = vzip1q_f32(second, fourth);
        rows[3] = vzip2q_f32(second, fourth);
    }
}
