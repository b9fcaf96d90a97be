/* Several searches advance together and without branches, so that their loads overlap. The halving is
 * PyTorch's, which shows where the boundaries hold NaNs or are not sorted. */
#include "base/numbers.h"
#include "kernels/index/along.h"

enum { TOGETHER = 8 };

typedef struct {
    const wk_along *along;
    bool right;
    const void *boundaries, *values;
    int64_t *positions;
} searching;

#define SEARCH(name, Type, stays_left)                                                                       \
    static void name(const searching *job, int64_t row, int64_t first, int64_t count) {                      \
        const int64_t length = job->along->length;                                                           \
        const Type *boundaries = (const Type *)job->boundaries + row * length;                               \
        Type values[TOGETHER];                                                                               \
        int64_t starts[TOGETHER] = {0}, spans[TOGETHER];                                                     \
        for (int i = 0; i < TOGETHER; i++)                                                                   \
            values[i] = ((const Type *)job->values)[first + wk_min(i, count - 1)], spans[i] = length;        \
        for (int64_t most = length; most > 0; most /= 2) {                                                   \
            _Pragma("GCC unroll 8") for (int i = 0; i < TOGETHER; i++) {                                     \
                int64_t half = spans[i] >> 1;                                                                \
                Type boundary = boundaries[wk_min(starts[i] + half, length - 1)], value = values[i];         \
                int64_t moves = -(int64_t)(!(stays_left) & (spans[i] > 0));                                  \
                starts[i] += (half + 1) & moves;                                                             \
                spans[i] = (spans[i] + moves) >> 1;                                                          \
            }                                                                                                \
        }                                                                                                    \
        for (int64_t i = 0; i < count; i++) job->positions[first + i] = starts[i];                           \
    }

#define SEARCHES(type, Type)                                                                                 \
    SEARCH(left_##type, Type, boundary >= value) SEARCH(right_##type, Type, boundary > value)

SEARCHES(i32, int32_t)
SEARCHES(i64, int64_t)
SEARCHES(f32, float)
SEARCHES(f64, double)

static void search_values(const void *context, int64_t first, int64_t end, int worker) {
    (void)worker;
    static void (*const searches[][2])(const searching *, int64_t, int64_t,
                                       int64_t) = {[WK_I32] = {left_i32, right_i32},
                                                   [WK_I64] = {left_i64, right_i64},
                                                   [WK_F32] = {left_f32, right_f32},
                                                   [WK_F64] = {left_f64, right_f64}};
    const searching *job = context;
    const int64_t width = job->along->result_length;
    for (int64_t row = first / width; first < end; row++) {
        int64_t row_end = wk_min(end, (row + 1) * width);
        for (; first < row_end; first += TOGETHER)
            searches[job->along->dtype][job->right](job, row, first, wk_min(TOGETHER, row_end - first));
        first = row_end;
    }
}

void wk_search(const wk_along *along, bool right, const void *boundaries, const void *values,
               int64_t *positions, const wk_workspace *workspace) {
    searching job = {along, right, boundaries, values, positions};
    wk_share_units(workspace, along->outer * along->result_length, 4, search_values, &job);
}
