/* vec.h in plain C. This file also states what each operation means. */
#include <math.h>

#define LANES 4
#define VEC_REGISTERS 16
typedef float vec __attribute__((vector_size(16)));
typedef int32_t lane_mask __attribute__((vector_size(16)));

WK_INLINE vec vec_splat(float value) { return (vec){value, value, value, value}; }
/* a * b + c: rounded twice here, once elsewhere. */
WK_INLINE vec vec_fma(vec a, vec b, vec c) { return a * b + c; }

/* a > b ? a : b, so b if either is NaN. */
WK_INLINE vec vec_greater(vec a, vec b) {
    lane_mask chosen = a > b;
    return (vec)((chosen & (lane_mask)a) | (~chosen & (lane_mask)b));
}

/* a < b ? a : b, so b if either is NaN. */
WK_INLINE vec vec_lesser(vec a, vec b) {
    lane_mask chosen = a < b;
    return (vec)((chosen & (lane_mask)a) | (~chosen & (lane_mask)b));
}

WK_INLINE vec vec_sqrt(vec value) {
    for (int i = 0; i < LANES; i++) value[i] = sqrtf(value[i]);
    return value;
}

/* Unrolled tiles would hold hundreds of copies of these loops. */
#define SHARED_LOOP static __attribute__((noinline, unused))

/* The first `count` lanes, 0 to LANES; the others are zero and their memory is not touched. */
SHARED_LOOP vec vec_load_first(const float *from, int count) {
    vec value = {0};
    for (int i = 0; i < count; i++) value[i] = from[i];
    return value;
}

SHARED_LOOP void vec_store_first(float *to, vec value, int count) {
    for (int i = 0; i < count; i++) to[i] = value[i];
}

WK_INLINE void vec_transpose(vec rows[LANES]) {
    vec old[LANES] = {rows[0], rows[1], rows[2], rows[3]};
    for (int i = 0; i < LANES; i++) rows[i] = (vec){old[0][i], old[1][i], old[2][i], old[3][i]};
}
