#include "kernels/peak.h"
#include "kernels/vec.h"

/* Independent sums, enough to hide the latency of every FMA unit, and few enough to stay in registers. */
#define CHAINS (VEC_REGISTERS * 3 / 4)
#define READ_CHAINS 8

WK_INLINE float total(const vec *sums, int count) {
    vec all = vec_zero();
    WK_UNROLL for (int i = 0; i < count; i++) all += sums[i];
    float result = 0;
    for (int lane = 0; lane < LANES; lane++) result += all[lane];
    return result;
}

static float multiply_add(int64_t rounds, float factor) {
    vec sums[CHAINS], scale = vec_splat(factor);
    WK_UNROLL for (int i = 0; i < CHAINS; i++) sums[i] = vec_splat((float)i);
    for (int64_t round = 0; round < rounds; round++) {
        WK_UNROLL for (int i = 0; i < CHAINS; i++) sums[i] = vec_fma(sums[i], scale, sums[i]);
    }
    return total(sums, CHAINS);
}

static float sum(const float *values, int64_t count) {
    vec sums[READ_CHAINS] = {0};
    for (const float *end = values + count; values < end;) {
        WK_UNROLL for (int i = 0; i < READ_CHAINS; i++, values += LANES) sums[i] += vec_load(values);
    }
    return total(sums, READ_CHAINS);
}

const wk_peak_loops WK_PER_ISA(wk_peak_loops_for) = {2 * LANES * CHAINS, multiply_add, sum};
