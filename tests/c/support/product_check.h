/* What the tests of GEMM and convolution share: random epilogues, and the check of kernel.h's contract. */
#ifndef WK_TESTS_PRODUCT_CHECK_H
#define WK_TESTS_PRODUCT_CHECK_H

#include "check.h"
#include "kernels/kernel.h"
#include <float.h>
#include <math.h>

/* A kernel on one problem, with that problem's sums in double precision. */
typedef struct {
    const void *problem;
    wk_kernel_needs (*needs)(const void *problem, wk_target target);
    void (*pack)(const void *problem, const float *weight, float *packed, const wk_workspace *workspace);
    void (*run)(const void *problem, const wk_kernel_operands *operands, const wk_workspace *workspace);
    wk_kernel_operands operands;
    int64_t count, channels;
    double *sums;
    double tolerance;
    char name[200];
} product_case;

static inline void halve(const wk_activation *self, float *values, int64_t rows, int64_t columns,
                         int64_t pitch) {
    (void)self;
    for (int64_t i = 0; i < rows * columns; i++) values[i / columns * pitch + i % columns] *= 0.5f;
}

static inline wk_epilogue random_epilogue(int64_t count, int64_t channels) {
    static const wk_activation halving = {.apply = halve};
    wk_epilogue epilogue = {
        .clamps = random_between(0, 2) == 0, .low = -1, .high = random_between(0, 1) ? 2 : INFINITY};
    if (random_between(0, 1)) epilogue.bias = random_floats(channels);
    if (random_between(0, 1))
        epilogue.scale = random_floats(channels), epilogue.shift = random_floats(channels);
    if (random_between(0, 1)) epilogue.residual = random_floats(count);
    if (random_between(0, 2) == 0) epilogue.activation = &halving;
    return epilogue;
}

static inline void free_epilogue(const wk_epilogue *epilogue) {
    free((void *)epilogue->bias);
    free((void *)epilogue->scale);
    free((void *)epilogue->shift);
    free((void *)epilogue->residual);
}

static inline double expected_result(const product_case *test, int64_t element) {
    const wk_epilogue *epilogue = &test->operands.epilogue;
    int64_t channel = element % test->channels;
    double value = test->sums[element];
    if (epilogue->bias) value += epilogue->bias[channel];
    if (epilogue->scale) value = value * epilogue->scale[channel] + epilogue->shift[channel];
    if (epilogue->residual) value += epilogue->residual[element];
    if (epilogue->clamps)
        value = value < epilogue->low ? epilogue->low : value > epilogue->high ? epilogue->high : value;
    return epilogue->activation ? value / 2 : value;
}

static inline void run_in_workspace(const wk_workspace *workspace, void *context) {
    const product_case *test = context;
    wk_kernel_operands operands = test->operands;
    if (operands.packed) {
        test->pack(test->problem, operands.second, (float *)operands.packed, workspace);
        operands.second = NULL;
    }
    test->run(test->problem, &operands, workspace);
}

/* Release the result with free. */
static inline float *run_case(product_case test, wk_target target, bool packs) {
    wk_kernel_needs needs = test.needs(test.problem, target);
    test.operands.result = malloc(sizeof(float) * (size_t)test.count);
    test.operands.packed = packs && needs.packed_bytes ? malloc(needs.packed_bytes) : NULL;
    CHECK(test.operands.result, "out of memory");
    memset(test.operands.result, 0xff, sizeof(float) * (size_t)test.count);
    with_workspace(target, needs.scratch, run_in_workspace, &test);
    free((void *)test.operands.packed);
    return test.operands.result;
}

static inline void check_same_bits(const product_case *test, const float *expected, float *result,
                                   const char *variant) {
    for (int64_t i = 0; i < test->count; i++) {
        bool same = isnan(result[i]) ? isnan(expected[i])
                                     : result[i] == expected[i] && signbit(result[i]) == signbit(expected[i]);
        CHECK(same, "%s, %s: element %ld is %a, not %a", test->name, variant, (long)i, result[i],
              expected[i]);
    }
    free(result);
}

/* `relaid` is the same problem with its operands at other strides. */
static inline void check_case(const product_case *test, const product_case *relaid) {
    FOR_EACH_ISA(isa) {
        float *result = run_case(*test, (wk_target){isa, 1}, false);
        for (int64_t i = 0; i < test->count; i++) {
            double expected = expected_result(test, i);
            bool close = isnan(expected)
                             ? isnan(result[i])
                             : result[i] == expected || fabs(result[i] - expected) <= test->tolerance;
            CHECK(close, "%s, %s: element %ld is %.9g, not %.9g", test->name, wk_isa_name(isa), (long)i,
                  result[i], expected);
        }
        check_same_bits(test, result, run_case(*test, (wk_target){isa, 3}, true), "packed");
        check_same_bits(test, result, run_case(*relaid, (wk_target){isa, (int)random_between(2, 5)}, false),
                        "other strides");
        free(result);
    }
}

/* Leaves what both half types hold. */
static inline void round_to_halves(float *values, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        int exponent;
        float fraction = frexpf(values[i], &exponent);
        values[i] = exponent < -13 ? 0 : ldexpf(truncf(fraction * 256) / 256, exponent);
    }
}

/* For a sum of `terms` products of uniform values in [-1, 1), and an epilogue. */
static inline double sum_tolerance(int64_t terms) { return FLT_EPSILON * (4 + 12 * sqrt((double)terms)); }

/* A copy of a row-major array of four dimensions at other strides. */
typedef struct {
    float *memory;
    const float *first;
    int64_t strides[4];
} strided_array;

/* `order` lists the dimensions from the fastest to the slowest. An `irregular` array has gaps, and some
 * dimensions reversed. A dimension of size 1 gets stride 0, so that it broadcasts. */
static inline strided_array lay_out(const float *values, const int64_t sizes[4], const int order[4],
                                    bool irregular) {
    strided_array array;
    int64_t span = 1, origin = 0;
    for (int i = 0; i < 4; i++) {
        int64_t size = sizes[order[i]], stride = span + (irregular ? random_between(0, 1) : 0);
        bool reversed = irregular && random_between(0, 2) == 0;
        array.strides[order[i]] = size == 1 ? 0 : reversed ? -stride : stride;
        origin += reversed ? (size - 1) * stride : 0;
        span += (size - 1) * stride;
    }
    array.memory = random_floats(span);
    array.first = array.memory + origin;
    for (int64_t i = 0; i < sizes[0] * sizes[1] * sizes[2] * sizes[3]; i++) {
        int64_t at = origin;
        for (int64_t axis = 3, rest = i; axis >= 0; rest /= sizes[axis--])
            at += rest % sizes[axis] * array.strides[axis];
        array.memory[at] = values[i];
    }
    return array;
}

static const int row_major[4] = {3, 2, 1, 0};

#endif
