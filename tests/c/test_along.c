/* Scans, order statistics, searches, resampling and wide products against plain references. Arrays are
 * exactly as large as they must be, for the sanitizers. Values are small integers, so every dtype is exact.
 */
#include "base/dtype.h"
#include "check.h"
#include "kernels/gemm/wide_gemm.h"
#include "kernels/index/along.h"
#include "kernels/index/resample.h"

static void *new_array(wk_dtype dtype, int64_t count, int64_t low, int64_t high) {
    void *array = malloc((size_t)(count * wk_dtype_size(dtype)));
    CHECK(array, "out of memory");
    for (int64_t i = 0; i < count; i++) {
        int64_t value = random_between(low, high);
        if (dtype == WK_I32) ((int32_t *)array)[i] = (int32_t)value;
        if (dtype == WK_I64) ((int64_t *)array)[i] = value;
        if (dtype == WK_F32) ((float *)array)[i] = (float)value;
        if (dtype == WK_F64) ((double *)array)[i] = (double)value;
    }
    return array;
}

static int64_t element(wk_dtype dtype, const void *array, int64_t i) {
    if (dtype == WK_F32) return (int64_t)((const float *)array)[i];
    if (dtype == WK_F64) return (int64_t)((const double *)array)[i];
    return dtype == WK_I32 ? ((const int32_t *)array)[i] : ((const int64_t *)array)[i];
}

static int64_t place(const wk_along *along, int64_t length, int64_t line, int64_t position) {
    return (line / along->inner * length + position) * along->inner + line % along->inner;
}

static void check_scans(const wk_workspace *workspace, void *context) {
    const wk_along *along = context;
    const wk_dtype dtype = along->dtype;
    const int64_t lines = along->outer * along->inner, count = lines * along->length;
    void *x = new_array(dtype, count, -9, 9), *sums = new_array(dtype, count, 0, 0);
    int64_t *peaks = new_array(WK_I64, count, 0, 0);
    wk_scan(along, WK_SCAN_SUM, x, sums, workspace);
    wk_scan(along, WK_SCAN_ARGMAX, x, peaks, workspace);
    for (int64_t line = 0; line < lines; line++) {
        for (int64_t i = 0, sum = 0, highest = -9, peak = 0; i < along->length; i++) {
            int64_t at = place(along, along->length, line, i), value = element(dtype, x, at);
            if (value >= highest) highest = value, peak = i;
            sum += value;
            CHECK(element(dtype, sums, at) == sum && peaks[at] == peak, "scan at %ld", (long)at);
        }
    }
    free(x), free(sums), free(peaks);
}

typedef struct {
    wk_along along;
    wk_order order;
} order_problem;

/* Each position holds an element of the right rank; for a stable sort and a median, exactly that element. */
static void check_order(const wk_workspace *workspace, void *context) {
    const wk_along *along = &((order_problem *)context)->along;
    const wk_order *order = &((order_problem *)context)->order;
    const int64_t lines = along->outer * along->inner, length = along->length, range = random_between(1, 900);
    void *x = new_array(along->dtype, lines * length, -range, range);
    int64_t *positions = new_array(WK_I64, lines * along->result_length, 0, 0);
    wk_find_order(along, order, x, positions, workspace);
    for (int64_t line = 0; line < lines; line++) {
        for (int64_t i = 0; i < along->result_length; i++) {
            int64_t chosen = positions[place(along, along->result_length, line, i)], ahead = 0, equal = 0,
                    earlier = 0;
            int64_t value = element(along->dtype, x, place(along, length, line, chosen));
            for (int64_t j = 0; j < length; j++) {
                int64_t other = element(along->dtype, x, place(along, length, line, j));
                ahead += order->descends ? other > value : other < value;
                equal += other == value;
                earlier += other == value && j < chosen;
            }
            int64_t rank = order->kind == WK_ORDER_MEDIAN ? (length - 1) / 2 : order->rank + i;
            bool is_exact = order->is_stable || order->kind == WK_ORDER_MEDIAN;
            CHECK(is_exact ? rank == ahead + earlier : ahead <= rank && rank < ahead + equal,
                  "order %d: rank %ld of %ld", order->kind, (long)rank, (long)length);
        }
    }
    free(x), free(positions);
}

static void check_search(const wk_workspace *workspace, void *context) {
    const wk_along *along = context;
    const int64_t count = along->outer * along->result_length, right = random_between(0, 1);
    int32_t *boundaries = new_array(WK_I32, along->outer * along->length, 0, 2);
    for (int64_t i = 1; i < along->outer * along->length; i++)
        boundaries[i] += i % along->length ? boundaries[i - 1] : 0;
    int32_t *values = new_array(WK_I32, count, -1, along->length + 2);
    int64_t *positions = new_array(WK_I64, count, 0, 0);
    wk_search(along, right, boundaries, values, positions, workspace);
    for (int64_t i = 0; i < count; i++) {
        int64_t below = 0;
        for (int64_t j = 0; j < along->length; j++)
            below += boundaries[i / along->result_length * along->length + j] < values[i] + right;
        CHECK(positions[i] == below, "search for value %ld", (long)i);
    }
    free(boundaries), free(values), free(positions);
}

/* What one result is, from every tap of its group. */
static int64_t resampled(const wk_resampling *test, const wk_resample_arrays *arrays, int64_t line,
                         int64_t to) {
    const wk_along *along = &test->along;
    const bool spreads = test->kind == WK_RESAMPLE_SPREAD;
    const int64_t windows = spreads ? along->length : along->result_length, size = test->tap_count * windows;
    int64_t sum = 0, highest = 0, peak = -1,
            first = line / along->inner / (along->outer / test->groups) * size;
    for (int64_t at = first + (spreads ? 0 : to); at < first + size; at += spreads ? 1 : windows) {
        int64_t tap = arrays->taps[at], from = spreads ? at % windows : tap;
        if (spreads ? tap != to : tap < 0 || tap >= along->length) continue;
        int64_t value = element(along->dtype, arrays->operand, place(along, along->length, line, from));
        sum += value * element(along->dtype, arrays->weights, at);
        if (peak < 0 || value > highest) highest = value, peak = tap;
    }
    return test->kind == WK_RESAMPLE_ARGMAX ? peak : sum;
}

static void check_resampling(const wk_workspace *workspace, void *context) {
    const wk_resampling *test = context;
    const wk_along *along = &test->along;
    const bool spreads = test->kind == WK_RESAMPLE_SPREAD;
    const int64_t lines = along->outer * along->inner;
    const int64_t taps = test->groups * test->tap_count * (spreads ? along->length : along->result_length);
    const wk_dtype result_dtype = test->kind == WK_RESAMPLE_ARGMAX ? WK_I32 : along->dtype;
    void *x = new_array(along->dtype, lines * along->length, -9, 9),
         *weights = new_array(along->dtype, taps, -3, 3);
    int32_t *positions = new_array(WK_I32, taps, -2, spreads ? along->result_length : along->length);
    wk_resample_arrays arrays = {x, weights, positions, NULL,
                                 new_array(result_dtype, lines * along->result_length, 7, 7)};
    wk_resample(test, &arrays, workspace);
    for (int64_t line = 0; line < lines; line++)
        for (int64_t i = 0; i < along->result_length; i++)
            CHECK(element(result_dtype, arrays.result, place(along, along->result_length, line, i)) ==
                      resampled(test, &arrays, line, i),
                  "resampling %d on %s", test->kind, wk_isa_name(workspace->target.isa));
    free(x), free(weights), free(positions), free(arrays.result);
}

static void check_product(const wk_workspace *workspace, void *context) {
    const wk_gemm *gemm = context;
    const wk_dtype dtype = gemm->dtype;
    const int64_t count = gemm->batch * gemm->m * gemm->n, *as = gemm->a_strides, *bs = gemm->b_strides;
    void *a = new_array(dtype, gemm->batch * as[0], -9, 9), *b = new_array(dtype, gemm->batch * bs[0], -9, 9);
    void *result = new_array(dtype, count, 7, 7);
    wk_wide_gemm_run(gemm, a, b, result, workspace);
    for (int64_t at = 0; at < count; at++) {
        int64_t item = at / (gemm->m * gemm->n), i = at / gemm->n % gemm->m, j = at % gemm->n, sum = 0;
        for (int64_t k = 0; k < gemm->k; k++)
            sum += element(dtype, a, item * as[0] + i * as[1] + k * as[2]) *
                   element(dtype, b, item * bs[0] + k * bs[1] + j * bs[2]);
        CHECK(element(dtype, result, at) == sum, "product on %s", wk_isa_name(workspace->target.isa));
    }
    free(a), free(b), free(result);
}

static const wk_dtype dtypes[] = {WK_F32, WK_I64, WK_F64, WK_I32};

static void check_lines(int round, wk_target target) {
    int64_t length = random_between(1, round % 3 ? 20 : 300), inner = round % 2     ? 1
                                                                      : length > 20 ? 2
                                                                                    : random_between(2, 290);
    wk_along along = {dtypes[random_between(0, 3)], random_between(1, inner > 2 ? 2 : 6), length, inner,
                      length};
    with_workspace(target, (wk_scratch){0}, check_scans, &along);
    order_problem test = {along, {.kind = (wk_order_kind)random_between(0, WK_ORDER_MEDIAN), .sorts = true}};
    if (test.order.kind == WK_ORDER_SORT) test.order.is_stable = random_between(0, 1);
    if (test.order.kind == WK_ORDER_KTH) test.order.rank = random_between(0, length - 1);
    if (test.order.kind == WK_ORDER_TOP)
        test.along.result_length = random_between(1, round % 4 ? length : length / 64 + 1);
    if (test.order.kind <= WK_ORDER_TOP)
        test.order.descends = random_between(0, 1);
    else
        test.along.result_length = 1;
    with_workspace(target, wk_order_scratch(&test.along, &test.order), check_order, &test);
    along = (wk_along){WK_I32, along.outer, length, 1, random_between(1, 30)};
    with_workspace(target, (wk_scratch){0}, check_search, &along);
}

static void check_vector_kernels(int round, wk_target target) {
    static const wk_resample_kind kinds[] = {WK_RESAMPLE_SUM, WK_RESAMPLE_SPREAD, WK_RESAMPLE_ARGMAX};
    int64_t inner = round % 2 ? 1 : random_between(2, round % 10 ? 150 : 600), groups = random_between(1, 2);
    int64_t length = random_between(1, inner > 1 ? 4 : 40),
            result_length = random_between(1, inner > 1   ? 4
                                              : round % 7 ? 40
                                                          : 1100);
    wk_resampling test = {
        {dtypes[random_between(0, 2)], groups * random_between(1, 2), length, inner, result_length},
        kinds[round % 3],
        groups,
        random_between(1, 4)};
    with_workspace(target, (wk_scratch){0}, check_resampling, &test);
    int64_t m = random_between(1, 14), n = random_between(1, round % 8 ? 35 : 140),
            k = random_between(1, round % 9 ? 9 : 270);
    wk_gemm gemm = {groups, m, n, k, {m * k, k, 1}, {k * n, n, 1}, .dtype = dtypes[random_between(1, 3)]};
    if (round & 1) gemm.a_strides[1] = 1, gemm.a_strides[2] = m;
    if (round & 2) gemm.b_strides[1] = 1, gemm.b_strides[2] = k;
    with_workspace(target, wk_wide_gemm_scratch(&gemm), check_product, &gemm);
}

int main(void) {
    for (int round = 0; round < 150; round++) {
        int threads = round % 5 ? 1 : 3;
        check_lines(round, (wk_target){WK_PORTABLE, threads});
        FOR_EACH_ISA(isa) check_vector_kernels(round, (wk_target){isa, threads});
    }
    return 0;
}
