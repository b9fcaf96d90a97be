/* The weight's gradient of every kind of convolution, against sums in double precision. */
#include "kernels/conv/weight_grad.h"
#include "weight_grad_check.h"

static void check_accuracy(const product_case *named, const float *result, const double *expected,
                           int64_t terms) {
    double error = 0, norm = 0;
    for (int64_t i = 0; i < named->count; i++) {
        bool close = isnan(expected[i]) ? isnan(result[i])
                                        : result[i] == expected[i] ||
                                              fabs(result[i] - expected[i]) <= 4 * sum_tolerance(terms);
        CHECK(close, "%s: element %ld is %.9g, not %.9g", named->name, (long)i, result[i], expected[i]);
        if (!isfinite(expected[i])) continue;
        error += (result[i] - expected[i]) * (result[i] - expected[i]);
        norm += expected[i] * expected[i];
    }
    /* A few sums may all cancel by chance. */
    CHECK(named->count < 64 || sqrt(error) <= 2e-6 * sqrt(norm), "%s: relative error %g", named->name,
          sqrt(error / norm));
}

static void check_weight_grad(wk_conv conv, bool non_finite) {
    static const int channels_last[4] = {1, 3, 2, 0}, planar[4] = {2, 1, 3, 0};
    conv = with_output(conv);
    float *gradient = random_floats(output_count(&conv)), *input = random_floats(input_count(&conv));
    for (int i = 0; non_finite && i < 3; i++)
        input[random_between(0, input_count(&conv) - 1)] = (float[]){NAN, INFINITY, -INFINITY}[i];
    gradient_problem test = {
        conv,
        {conv.out_channels, conv.in_channels / conv.groups, conv.kernel[0], conv.kernel[1]},
        1,
        gradient,
        input};
    for (int axis = 0; axis < 4; axis++) test.count *= test.sizes[axis];
    product_case named = {.count = test.count};
    name_conv(&named, "weight gradient", &conv);

    gradient_problem relaid = test;
    strided_array image = {0};
    if (wk_conv_reads_planar(&conv)) {
        image = lay_out(input, (int64_t[4]){conv.batch, conv.in_size[0], conv.in_size[1], conv.in_channels},
                        planar, false);
        relaid.conv.planar_input = true;
        relaid.input = image.first;
    }
    double *expected = weight_reference(&test);
    FOR_EACH_ISA(isa) {
        float *result = compute_gradient(&test, (wk_target){isa, 1}, row_major, false);
        check_accuracy(&named, result, expected, output_count(&conv) / conv.out_channels);
        float *other =
            compute_gradient(&relaid, (wk_target){isa, 3}, channels_last, random_between(0, 3) == 0);
        check_same_bits(&named, result, other, "other threads and strides");
        free(result);
    }
    free(expected);
    free(image.memory);
    free(gradient);
    free(input);
}

static void check_winograd(wk_conv conv, bool non_finite) {
    conv = with_output(conv);
    CHECK(wk_winograd_weight_grad_pays(&conv, WK_PORTABLE), "this test needs a larger convolution");
    check_weight_grad(conv, non_finite);
}

static wk_conv random_3x3(void) {
    wk_conv conv = square_conv(2, 0, random_between(33, 52), random_between(17, 36), 3, 1);
    for (int axis = 0; axis < 2; axis++) {
        conv.padding[axis] = random_between(0, 2);
        conv.in_size[axis] = random_between(10, 12) + 2 - 2 * conv.padding[axis];
    }
    return conv;
}

int main(void) {
    for (int i = 0; i < 150; i++)
        check_weight_grad(random_conv(i % 3 ? 1 : random_between(2, 4), i % 3 == 1 ? 4 : 20), i % 7 == 0);
    for (int i = 0; i < 150; i++) check_weight_grad(random_depthwise(i % 3), i % 7 == 0);
    for (int i = 0; i < 30; i++) check_weight_grad(random_conv(random_between(4, 12), 5), i % 7 == 0);
    for (int i = 0; i < 6; i++) check_winograd(random_3x3(), i % 3 == 0);
    /* Several rounds, slices, chunks in a row, and blocks. */
    check_winograd(square_conv(17, 16, 16, 16, 3, 1), true);
    check_winograd(square_conv(129, 16, 12, 12, 3, 1), false);
    check_winograd(square_conv(7, 16, 400, 8, 3, 1), false);
    check_winograd(square_conv(2, 8, 100, 70, 3, 1), false);
    check_weight_grad(square_depthwise(2, 40, 20, 3, 1), false);
    check_weight_grad(square_conv(2, 61, 3, 10, 7, 2), false);
    check_weight_grad(square_conv(3, 33, 10, 40, 1, 1), false);
    check_weight_grad((wk_conv){1, 2, 6, 4, .in_size = {2, 700}, .kernel = {2, 5}, .stride = {1, 1},
                                .padding = {0, 2}, .dilation = {1, 1}},
                      false);
    check_weight_grad(square_conv(2, 29, 24, 32, 1, 1), false);
    check_weight_grad((wk_conv){1, 6, 24, 12, .in_size = {9, 9}, .kernel = {7, 5}, .stride = {1, 1},
                                .padding = {3, 2}, .dilation = {1, 1}},
                      false);
    check_weight_grad(square_conv(3, 5, 210, 200, 1, 2), false);
    check_weight_grad(square_conv(1, 7, 70, 150, 3, 2), true);
    return 0;
}
