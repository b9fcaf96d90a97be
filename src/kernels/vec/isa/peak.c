#include "kernels/vec/peak.h"
#include "kernels/lines.h"
#include "kernels/vec/vec.h"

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

/* Each chain reads a part of its own: several streams keep more lines on their way than one. */
static float sum(const float *values, int64_t count) {
    vec sums[READ_CHAINS] = {0};
    const int64_t part = count / READ_CHAINS;
    for (const float *end = values + part; values < end; values += WK_LINE_FLOATS) {
        WK_UNROLL for (int64_t i = 0; i < READ_CHAINS; i++) {
            WK_UNROLL for (int lane = 0; lane < WK_LINE_FLOATS; lane += LANES) sums[i] +=
                vec_load(values + i * part + lane);
        }
    }
    return total(sums, READ_CHAINS);
}

const wk_peak_loops WK_PER_ISA(wk_peak_loops_for) = {2 * LANES * CHAINS, multiply_add, sum};
