/* What the tests of convolutions share: random geometries, and the check of the forward direction and the
 * input's gradient. */
#ifndef WK_TESTS_CONV_CHECK_H
#define WK_TESTS_CONV_CHECK_H

#include "kernels/conv/conv.h"
#include "product_check.h"

static inline wk_kernel_needs needs(const void *conv, wk_target target) {
    return wk_conv_kernel_for(conv)->needs(conv, target);
}

static inline void pack(const void *conv, const float *weight, float *packed, const wk_workspace *workspace) {
    wk_conv_kernel_for(conv)->pack(conv, weight, packed, workspace);
}

static inline void run(const void *conv, const wk_kernel_operands *operands, const wk_workspace *workspace) {
    wk_conv_kernel_for(conv)->run(conv, operands, workspace);
}

static inline int64_t input_count(const wk_conv *conv) {
    return conv->batch * conv->in_size[0] * conv->in_size[1] * conv->in_channels;
}
static inline int64_t output_count(const wk_conv *conv) {
    return conv->batch * conv->out_size[0] * conv->out_size[1] * conv->out_channels;
}

/* Adds what one tap carries between an input pixel and an output pixel. */
static inline void add_tap(const wk_conv *conv, bool forward, const float *source, const float *tap,
                           double *sums, int64_t in_pixel, int64_t out_pixel) {
    int64_t inputs = conv->in_channels / conv->groups, outputs = conv->out_channels / conv->groups;
    for (int64_t o = 0; o < conv->out_channels; o++) {
        int64_t in = in_pixel * conv->in_channels + o / outputs * inputs,
                out = out_pixel * conv->out_channels + o;
        for (int64_t i = 0; i < inputs; i++) {
            double weight = tap[o * conv->weight_strides[0] + i * conv->weight_strides[1]];
            sums[forward ? out : in + i] += weight * source[forward ? in + i : out];
        }
    }
}

/* The input pixel that an output pixel reads through a tap, or -1 for padding. */
static inline int64_t pixel_under_tap(const wk_conv *conv, int64_t pixel, int64_t tap) {
    int64_t line = pixel / conv->out_size[1], image = line / conv->out_size[0];
    int64_t y = line % conv->out_size[0] * conv->stride[0] - conv->padding[0] +
                tap / conv->kernel[1] * conv->dilation[0];
    int64_t x = pixel % conv->out_size[1] * conv->stride[1] - conv->padding[1] +
                tap % conv->kernel[1] * conv->dilation[1];
    if (y < 0 || y >= conv->in_size[0] || x < 0 || x >= conv->in_size[1]) return -1;
    return (image * conv->in_size[0] + y) * conv->in_size[1] + x;
}

static inline double *reference(const wk_conv *conv, bool forward, const float *source, const float *weight) {
    double *sums = calloc((size_t)(forward ? output_count(conv) : input_count(conv)), sizeof(double));
    CHECK(sums, "out of memory");
    for (int64_t pixel = 0; pixel < output_count(conv) / conv->out_channels; pixel++) {
        for (int64_t tap = 0; tap < conv->kernel[0] * conv->kernel[1]; tap++) {
            int64_t in_pixel = pixel_under_tap(conv, pixel, tap);
            if (in_pixel >= 0) add_tap(conv, forward, source, weight + tap, sums, in_pixel, pixel);
        }
    }
    return sums;
}

static inline void name_conv(product_case *test, const char *role, const wk_conv *conv) {
    snprintf(test->name, sizeof test->name,
             "%s of %ldx%ldx%ld, %ld to %ld channels in %ld groups, %ldx%ld taps", role, (long)conv->batch,
             (long)conv->in_size[0], (long)conv->in_size[1], (long)conv->in_channels,
             (long)conv->out_channels, (long)conv->groups, (long)conv->kernel[0], (long)conv->kernel[1]);
}

static inline void check_direction(wk_conv conv, bool forward, bool non_finite) {
    static const int channels_last[4] = {1, 3, 2, 0}, planar[4] = {2, 1, 3, 0};
    int64_t sizes[4] = {conv.out_channels, conv.in_channels / conv.groups, conv.kernel[0], conv.kernel[1]};
    int64_t taps = sizes[2] * sizes[3], source_count = forward ? input_count(&conv) : output_count(&conv);
    memcpy(conv.weight_strides, (int64_t[4]){sizes[1] * taps, taps, sizes[3], 1}, sizeof conv.weight_strides);
    float *source = random_floats(source_count), *weight = random_floats(sizes[0] * sizes[1] * taps);
    if (conv.precision)
        round_to_halves(source, source_count), round_to_halves(weight, sizes[0] * sizes[1] * taps);
    for (int i = 0; non_finite && i < 3; i++)
        source[random_between(0, source_count - 1)] = (float[]){NAN, INFINITY, -INFINITY}[i];
    /* Going forward, the padding's zeros are multiplied. */
    for (int i = 0; non_finite && !forward && i < 2; i++)
        weight[random_between(0, sizes[0] * sizes[1] * taps - 1)] = i ? NAN : -INFINITY;

    wk_conv problem = conv;
    problem.computes = forward ? WK_CONV_OUTPUT : WK_CONV_INPUT_GRAD;
    wk_conv other = problem;
    product_case test = {&problem,
                         needs,
                         pack,
                         run,
                         {.first = source, .second = weight},
                         .count = forward ? output_count(&conv) : input_count(&conv),
                         .channels = forward ? conv.out_channels : conv.in_channels,
                         .sums = reference(&conv, forward, source, weight),
                         .tolerance = sum_tolerance(taps * (forward ? sizes[1] : sizes[0] / conv.groups))};
    /* The bound that docs/numerics.md gives for Winograd's method. */
    if (sizes[2] == 3 && sizes[3] == 3 && conv.stride[0] * conv.stride[1] == 1) test.tolerance *= 4;
    test.operands.epilogue = random_epilogue(test.count, test.channels);
    name_conv(&test, forward ? "forward" : "gradient", &conv);

    product_case relaid = test;
    strided_array other_weight = lay_out(weight, sizes, channels_last, random_between(0, 3) == 0),
                  image = {0};
    memcpy(other.weight_strides, other_weight.strides, sizeof conv.weight_strides);
    relaid.problem = &other;
    relaid.operands.second = other_weight.first;
    if (forward && wk_conv_reads_planar(&conv)) {
        image = lay_out(source, (int64_t[4]){conv.batch, conv.in_size[0], conv.in_size[1], conv.in_channels},
                        planar, false);
        other.planar_input = true;
        relaid.operands.first = image.first;
    }
    check_case(&test, &relaid);

    free_epilogue(&test.operands.epilogue);
    free(test.sums);
    free(image.memory);
    free(other_weight.memory);
    free(source);
    free(weight);
}

/* Fills in the output's size, and grows an input that is smaller than a window. */
static inline wk_conv with_output(wk_conv conv) {
    for (int axis = 0; axis < 2; axis++) {
        int64_t window = (conv.kernel[axis] - 1) * conv.dilation[axis] + 1 - 2 * conv.padding[axis];
        conv.in_size[axis] = wk_max(conv.in_size[axis], window);
        conv.out_size[axis] = (conv.in_size[axis] - window) / conv.stride[axis] + 1;
    }
    return conv;
}

static inline void check_conv(wk_conv conv, bool non_finite) {
    conv = with_output(conv);
    check_direction(conv, true, non_finite);
    check_direction(conv, false, non_finite);
}

static inline wk_conv random_conv(int64_t groups, int64_t most_inputs) {
    wk_conv conv = {.batch = random_between(1, 2),
                    .groups = groups,
                    .in_channels = groups * random_between(1, most_inputs),
                    .out_channels = groups * random_between(1, 36 / groups)};
    for (int axis = 0; axis < 2; axis++) {
        conv.in_size[axis] = random_between(1, 9 + 11 * axis);
        conv.kernel[axis] = random_between(1, 4);
        conv.stride[axis] = random_between(1, 3);
        conv.padding[axis] = random_between(0, 3);
        conv.dilation[axis] = random_between(0, 2) ? 1 : random_between(2, 3);
    }
    return conv;
}

static inline wk_conv square_conv(int64_t batch, int64_t size, int64_t inputs, int64_t outputs,
                                  int64_t kernel, int64_t stride) {
    return (wk_conv){batch,
                     1,
                     inputs,
                     outputs,
                     .in_size = {size, size},
                     .kernel = {kernel, kernel},
                     .stride = {stride, stride},
                     .padding = {kernel / 2, kernel / 2},
                     .dilation = {1, 1}};
}

/* With `sliding`, a geometry that has a kernel of its own. */
static inline wk_conv random_depthwise(bool sliding) {
    wk_conv conv = random_conv(1, 1);
    conv.groups = conv.in_channels = conv.out_channels = random_between(2, 40);
    if (sliding) {
        conv.kernel[1] = random_between(0, 2) ? 2 * random_between(1, 4) + 1 : random_between(1, 15);
        conv.stride[1] = random_between(1, 2);
        conv.dilation[1] = conv.stride[1] == 1 && random_between(0, 1) ? random_between(2, 5) : 1;
        conv.padding[1] = random_between(0, (conv.kernel[1] - 1) * conv.dilation[1] + 1);
        conv.in_size[1] += random_between(0, 1) * random_between(0, 12) * conv.dilation[1];
    }
    return conv;
}

static inline wk_conv square_depthwise(int64_t batch, int64_t size, int64_t channels, int64_t kernel,
                                       int64_t stride) {
    wk_conv conv = square_conv(batch, size, channels, channels, kernel, stride);
    conv.groups = channels;
    return conv;
}

#endif
