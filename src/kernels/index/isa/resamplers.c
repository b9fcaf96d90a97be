/* Vectors run along the columns; or, where the axis is innermost, across neighbouring windows. */
#include "kernels/index/resample.h"
#include "kernels/vec/vec.h"
#include <math.h>

enum { MOST_VECTORS = 8 };

WK_INLINE vec gather_floats(const float *from, ivec positions) {
#if defined(WK_BUILD_AVX2)
    return _mm256_i32gather_ps(from, (__m256i)positions, sizeof(float));
#else
    vec gathered;
    WK_UNROLL for (int i = 0; i < LANES; i++) gathered[i] = from[positions[i]];
    return gathered;
#endif
}

#define READERS(name, kind)                                                                                  \
    static void NAMED(name##_columns)(const wk_windows *window, const void *from, void *to,                  \
                                      wk_columns columns) {                                                  \
        NAMED(read_columns)(kind, *window, from, to, columns);                                               \
    }                                                                                                        \
    static void NAMED(name##_line)(const wk_windows *windows, const void *from, void *to, int64_t count) {   \
        const wk_windows own = *windows;                                                                     \
        NAMED(read_line)(kind, &own, from, to, count);                                                       \
    }

#define ELEMENT float
#define ARITHMETIC float
#define LANE_INTEGER int32_t
#define LOWEST (-INFINITY)
#define NAMED(name) name##_f32
#include "kernels/index/isa/resample_routines.h"

#define ELEMENT double
#define ARITHMETIC double
#define LANE_INTEGER int64_t
#define LOWEST (-(double)INFINITY)
#define NAMED(name) name##_f64
#include "kernels/index/isa/resample_routines.h" /* NOLINT(readability-duplicate-include) */

#define ELEMENT int64_t
#define ARITHMETIC uint64_t
#define LANE_INTEGER int64_t
#define LOWEST INT64_MIN
#define NAMED(name) name##_i64
#include "kernels/index/isa/resample_routines.h" /* NOLINT(readability-duplicate-include) */

#define PAIR(name, type) {name##_columns_##type, name##_line_##type}
#define KINDS(type) {PAIR(sum, type), PAIR(spread, type), PAIR(max, type), PAIR(argmax, type)}

const wk_resample_table WK_PER_ISA(wk_resamplers) = {
    {[WK_I64] = KINDS(i64), [WK_F32] = KINDS(f32), [WK_F64] = KINDS(f64)}};
