/* What the tests of a convolution's weight gradient share: its sums in double precision, and a call. */
#ifndef WK_TESTS_WEIGHT_GRAD_CHECK_H
#define WK_TESTS_WEIGHT_GRAD_CHECK_H

#include "conv_check.h"

typedef struct {
    wk_conv conv;
    int64_t sizes[4], count;
    const float *gradient, *input;
} gradient_problem;

static inline double *weight_reference(const gradient_problem *test) {
    const wk_conv *conv = &test->conv;
    const int64_t inputs = test->sizes[1], taps = test->sizes[2] * test->sizes[3];
    double *sums = calloc((size_t)test->count, sizeof(double));
    CHECK(sums, "out of memory");
    for (int64_t pixel = 0; pixel < output_count(conv) / conv->out_channels; pixel++) {
        for (int64_t tap = 0; tap < taps; tap++) {
            int64_t source = pixel_under_tap(conv, pixel, tap);
            for (int64_t o = 0; source >= 0 && o < conv->out_channels; o++) {
                double gradient = test->gradient[pixel * conv->out_channels + o];
                const float *input =
                    test->input + source * conv->in_channels + o * conv->groups / conv->out_channels * inputs;
                for (int64_t i = 0; i < inputs; i++)
                    sums[(o * inputs + i) * taps + tap] += gradient * input[i];
            }
        }
    }
    return sums;
}

typedef struct {
    wk_conv problem;
    wk_kernel_operands operands;
} gradient_call;

static inline void run_call(const wk_workspace *workspace, void *context) {
    const gradient_call *made = context;
    run(&made->problem, &made->operands, workspace);
}

/* Computes the gradient at the strides that `order` and `irregular` give, and returns it row-major. */
static inline float *compute_gradient(const gradient_problem *test, wk_target target, const int order[4],
                                      bool irregular) {
    float *result = random_floats(test->count);
    strided_array weight = lay_out(result, test->sizes, order, irregular);
    gradient_call made = {test->conv,
                          {.first = test->gradient, .second = test->input, .result = (float *)weight.first}};
    made.problem.computes = WK_CONV_WEIGHT_GRAD;
    memcpy(made.problem.weight_strides, weight.strides, sizeof weight.strides);
    with_workspace(target, needs(&made.problem, target).scratch, run_call, &made);
    for (int64_t i = 0; i < test->count; i++) {
        int64_t at = 0;
        for (int64_t axis = 3, rest = i; axis >= 0; rest /= test->sizes[axis--])
            at += rest % test->sizes[axis] * weight.strides[axis];
        result[i] = weight.first[at];
    }
    free(weight.memory);
    return result;
}

#endif
