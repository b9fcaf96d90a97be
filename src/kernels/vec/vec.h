/* The vector type that files in isa/ folders are written over. `vec` holds LANES floats and `ivec` as many
 * 32-bit integers; both take C's operators, and a comparison gives an ivec of 0 and -1. Each instruction
 * set's header adds LANES, VEC_REGISTERS and the few operations that have no operator. */
#ifndef WK_KERNELS_VEC_H
#define WK_KERNELS_VEC_H

#include <stdint.h>
#include <string.h>

#ifdef WK_ROLLED /* Instrumenting or emulating a kernel with all its copies takes minutes. */
#define WK_INLINE static inline
#define WK_UNROLL
#else
#define WK_INLINE static inline __attribute__((always_inline))
#define WK_UNROLL _Pragma("GCC unroll 64")
#endif

#if defined(WK_BUILD_AVX512)
#include "kernels/vec/vec_avx512.h"
#elif defined(WK_BUILD_AVX2)
#include "kernels/vec/vec_avx2.h"
#elif defined(WK_BUILD_NEON)
#include "kernels/vec/vec_neon.h"
#else
#include "kernels/vec/vec_portable.h"
#endif

typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));
typedef float unaligned_vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

WK_INLINE vec vec_zero(void) { return (vec){0}; }
WK_INLINE vec vec_load(const float *from) { return *(const unaligned_vec *)from; }
WK_INLINE void vec_store(float *to, vec value) { *(unaligned_vec *)to = value; }
WK_INLINE vec vec_select(ivec mask, vec yes, vec no) {
    return (vec)((mask & (ivec)yes) | (~mask & (ivec)no));
}
WK_INLINE ivec vec_lane_numbers(void) {
    ivec numbers;
    WK_UNROLL for (int lane = 0; lane < LANES; lane++) numbers[lane] = lane;
    return numbers;
}
/* Lane i of the result is lane order[i]. */
WK_INLINE vec vec_shuffle(vec lanes, ivec order) {
#if defined(__clang__)
    vec result;
    for (int i = 0; i < LANES; i++) result[i] = lanes[order[i]];
    return result;
#else
    return __builtin_shuffle(lanes, order);
#endif
}
/* The IR's clamp: a NaN value stays, and a NaN bound is ignored. */
WK_INLINE vec vec_clamp(vec value, vec low, vec high) { return vec_lesser(high, vec_greater(low, value)); }

#endif
