/* What docs/numerics.md promises for a convolution and both its gradients, on shapes that take Winograd's
 * method and on data that is hard for it. Given a number of passes, it runs that many and prints the worst
 * errors. */
#include "weight_grad_check.h"

/* In epsilons, times the norms of the window and the filter. */
enum { BOUND = 512 };

typedef enum { FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT } role;
static const char *const role_names[] = {"forward", "input gradient", "weight gradient"};

typedef enum {
    UNIFORM,
    RECTIFIED,
    SPARSE,
    INTEGERS,
    SIXTEENTHS,
    POSITIVE,
    NEGATIVE,
    MASKED,
    FADING,
    SPIKES,
    MILD_SPIKES,
    LOUD_BORDER,
    ONE_LOUD_CHANNEL,
    WIDE_PIXELS,
    WIDE_CHANNELS,
    WIDE_ELEMENTS,
    TINY,
    KIND_COUNT
} kind;

/* An image, or a weight with its output channels for a batch. */
typedef struct {
    int64_t batch, height, width, channels;
    bool is_planar;
} operand_shape;

static int64_t count_of(operand_shape shape) {
    return shape.batch * shape.height * shape.width * shape.channels;
}

/* Looks random, but is the same for the same `salt` and `key`. */
static int between(uint64_t salt, int64_t key, int low, int high) {
    return low + (int)(wk_hash(wk_hash(salt, (uint64_t)key), 1) % (uint64_t)(high - low + 1));
}

static float shaped(kind sort, float value, uint64_t salt, operand_shape shape, int64_t pixel,
                    int64_t channel) {
    const int64_t y = pixel / shape.width, x = pixel % shape.width;
    const bool is_rare = random_between(0, count_of(shape) / 4) == 0;
    switch (sort) {
    case RECTIFIED: return fmaxf(value, 0);
    case SPARSE: return random_between(0, 4 << between(salt, 0, 0, 7)) ? 0 : value;
    case INTEGERS: return copysignf(floorf(fabsf(value) * 9) + (float)between(salt, 0, 0, 1), value);
    case SIXTEENTHS: return copysignf(floorf(fabsf(value) * 16 + 1) / 16, value);
    case POSITIVE: return ldexpf(fabsf(value), (int)random_between(-30, 0));
    case NEGATIVE: return -powf(fabsf(value), 200) - 0x1p-40f;
    case MASKED: return 2 * y + x > shape.height ? 0 : value;
    case FADING: return ldexpf(value, -(int)(x + y) % 24 * between(salt, 0, 1, 2));
    case SPIKES: return is_rare ? ldexpf(value, (int)random_between(8, 55)) : value;
    case MILD_SPIKES: return is_rare ? value * 32 * sqrtf((float)shape.channels) : value;
    case LOUD_BORDER: return y == 0 && channel == 3 ? ldexpf(value, between(salt, 0, 3, 24)) : value;
    case ONE_LOUD_CHANNEL: return channel ? value / 4096 : ldexpf(value, between(salt, pixel, 0, 4));
    case WIDE_PIXELS: return ldexpf(value, between(salt, pixel, -20, 20));
    case WIDE_CHANNELS: return ldexpf(value, between(salt, channel, -20, 20));
    case WIDE_ELEMENTS: return ldexpf(value, (int)random_between(-20, 20));
    case TINY: return ldexpf(value, (is_rare ? 20 : 0) - 100);
    default: return value;
    }
}

static float *random_operand(kind sort, operand_shape shape) {
    const int64_t pixels = shape.height * shape.width;
    const uint64_t salt = random_word();
    float *values = random_floats(count_of(shape));
    for (int64_t i = 0; i < count_of(shape); i++)
        values[i] = shaped(sort, values[i], salt, shape, (shape.is_planar ? i : i / shape.channels) % pixels,
                           (shape.is_planar ? i / pixels : i) % shape.channels);
    return values;
}

/* The filter is the weight, or for the weight's gradient the output's. */
typedef struct {
    role role;
    wk_conv conv;
    operand_shape image_shape, filter_shape;
    float *image, *filter;
    product_case named;
} bound_case;

static bound_case new_case(role direction, wk_conv conv, kind image, kind filter) {
    const operand_shape input = {conv.batch, conv.in_size[0], conv.in_size[1], conv.in_channels, false},
                        output = {conv.batch, conv.out_size[0], conv.out_size[1], conv.out_channels, false},
                        weight = {conv.out_channels, 3, 3, conv.in_channels, true};
    memcpy(conv.weight_strides, (int64_t[4]){9 * conv.in_channels, 9, 3, 1}, sizeof conv.weight_strides);
    bound_case test = {direction, conv, direction == INPUT_GRADIENT ? output : input,
                       .filter_shape = direction == WEIGHT_GRADIENT ? output : weight};
    test.image = random_operand(image, test.image_shape);
    test.filter = random_operand(filter, test.filter_shape);
    test.named.count = count_of((operand_shape[]){output, input, weight}[direction]);
    char title[64];
    snprintf(title, sizeof title, "kinds %d and %d, %s", image, filter, role_names[direction]);
    name_conv(&test.named, title, &conv);
    return test;
}

static gradient_problem gradient_of(const bound_case *test, const float *image, const float *filter) {
    return (gradient_problem){test->conv,
                              {test->conv.out_channels, test->conv.in_channels, 3, 3},
                              test->named.count,
                              filter,
                              image};
}

static float *run_kernel(const bound_case *test, wk_target target, bool packs) {
    if (test->role == WEIGHT_GRADIENT) {
        gradient_problem problem = gradient_of(test, test->image, test->filter);
        return compute_gradient(&problem, target, row_major, false);
    }
    wk_conv problem = test->conv;
    problem.computes = test->role == FORWARD ? WK_CONV_OUTPUT : WK_CONV_INPUT_GRAD;
    return run_case((product_case){&problem,
                                   needs,
                                   pack,
                                   run,
                                   {.first = test->image, .second = test->filter},
                                   .count = test->named.count},
                    target, packs);
}

static double *exact_sums(const bound_case *test, const float *image, const float *filter) {
    if (test->role != WEIGHT_GRADIENT) return reference(&test->conv, test->role == FORWARD, image, filter);
    gradient_problem problem = gradient_of(test, image, filter);
    return weight_reference(&problem);
}

static double square(double value) { return value * value; }

/* Adds the squares that one tap pairs to the window that holds them. Windows are a result's pixel, or for the
 * weight's gradient an input channel and a tap. */
static void add_to_windows(const bound_case *test, int64_t pixel, int64_t tap, double *windows) {
    const int64_t under = pixel_under_tap(&test->conv, pixel, tap), channels = test->image_shape.channels;
    for (int64_t channel = 0; channel < channels && under >= 0; channel++) {
        const int64_t window = (int64_t[]){pixel, under, channel * 9 + tap}[test->role];
        windows[window] +=
            square(test->image[(test->role == INPUT_GRADIENT ? pixel : under) * channels + channel]);
    }
}

/* For each result, the norm of its window times that of its filter. */
static double *norm_products(const bound_case *test) {
    const wk_conv *conv = &test->conv;
    const int64_t filter_count = test->role == INPUT_GRADIENT ? conv->in_channels : conv->out_channels,
                  count = test->named.count, window_count = count / filter_count;
    double *windows = calloc((size_t)window_count, sizeof(double)),
           *filters = calloc((size_t)filter_count, sizeof(double)),
           *products = calloc((size_t)count, sizeof(double));
    CHECK(windows && filters && products, "out of memory");
    for (int64_t i = 0; i < output_count(conv) / conv->out_channels * 9; i++)
        add_to_windows(test, i / 9, i % 9, windows);
    for (int64_t i = 0; i < count_of(test->filter_shape); i++)
        filters[i / (int64_t[]){9 * conv->in_channels, 9, 1}[test->role] % filter_count] +=
            square(test->filter[i]);
    for (int64_t i = 0; i < count; i++)
        products[i] =
            sqrt(test->role == WEIGHT_GRADIENT ? windows[i % window_count] * filters[i / window_count]
                                               : windows[i / filter_count] * filters[i % filter_count]);
    free(windows);
    free(filters);
    return products;
}

static float *nonzeros(const float *values, int64_t count) {
    float *marks = random_floats(count);
    for (int64_t i = 0; i < count; i++) marks[i] = values[i] != 0;
    return marks;
}

/* For each result, how many of its terms are not zero, if the image were `image`. */
static double *term_counts(const bound_case *test, const float *image) {
    float *in_image = nonzeros(image, count_of(test->image_shape)),
          *in_filter = nonzeros(test->filter, count_of(test->filter_shape));
    double *counts = exact_sums(test, in_image, in_filter);
    free(in_image);
    free(in_filter);
    return counts;
}

static bool is_exact(kind sort) { return sort == INTEGERS || sort == SIXTEENTHS; }
static int sign_of(kind sort) { return sort == NEGATIVE ? -1 : sort == POSITIVE || sort == RECTIFIED; }

static double worst_errors[3];

static void check_bound(role direction, wk_conv conv, kind image, kind filter) {
    bound_case test = new_case(direction, conv, image, filter);
    double *expected = exact_sums(&test, test.image, test.filter), *norms = norm_products(&test),
           *terms = term_counts(&test, test.image);
    FOR_EACH_ISA(isa) {
        float *result = run_kernel(&test, (wk_target){isa, 1}, false);
        for (int64_t i = 0; i < test.named.count; i++) {
            /* Products that underflow have an absolute error. */
            double error = fabs(result[i] - expected[i]), unit = FLT_EPSILON * (norms[i] + FLT_MIN * 1024);
            bool must_be_exact = terms[i] == 0 || (is_exact(image) && is_exact(filter));
            CHECK(error <= (must_be_exact ? 0 : BOUND * unit) &&
                      sign_of(image) * sign_of(filter) * (double)result[i] >= 0,
                  "%s, %s: element %ld is %.9g, not %.9g, with norms of %g", test.named.name,
                  wk_isa_name(isa), (long)i, result[i], expected[i], norms[i]);
            worst_errors[direction] = fmax(worst_errors[direction], error / unit);
        }
        check_same_bits(&test.named, result,
                        run_kernel(&test, (wk_target){isa, (int)random_between(2, 5)}, random_between(0, 1)),
                        "other threads");
        free(result);
    }
    free(expected), free(norms), free(terms), free(test.image), free(test.filter);
}

/* Changing the image changes no bit of a result that meets the change only through zeros of the filter. */
static void check_masks(role direction, wk_conv conv) {
    bound_case test = new_case(direction, conv, UNIFORM, MASKED), changed = test;
    const int64_t count = count_of(test.image_shape);
    float *change = random_operand(SPARSE, test.image_shape);
    memset(change, 0, sizeof(float) * (size_t)(count / 2));
    changed.image = random_floats(count);
    for (int64_t i = 0; i < count; i++) {
        if (i / test.image_shape.channels % 7) change[i] = 0;
        changed.image[i] = test.image[i] + change[i];
    }
    double *terms = term_counts(&test, change);
    FOR_EACH_ISA(isa) {
        float *before = run_kernel(&test, (wk_target){isa, 1}, false),
              *after = run_kernel(&changed, (wk_target){isa, 1}, false);
        for (int64_t i = 0; i < test.named.count; i++)
            if (terms[i] > 0) after[i] = before[i];
        check_same_bits(&test.named, before, after, "other masked values");
        free(before);
    }
    free(terms), free(change), free(changed.image), free(test.image), free(test.filter);
}

/* The guards leave ordinary data to Winograd's method, which rounds in its own way, and the switch does not.
 */
static void check_method(role direction, wk_conv conv) {
    bound_case test = new_case(direction, conv, RECTIFIED, UNIFORM), direct = test;
    direct.conv.avoids_winograd = true;
    double *expected = exact_sums(&test, test.image, test.filter);
    FOR_EACH_ISA(isa) {
        float *results[] = {run_kernel(&test, (wk_target){isa, 1}, false),
                            run_kernel(&direct, (wk_target){isa, 1}, false)};
        double errors[2] = {0};
        for (int64_t i = 0; i < 2 * test.named.count; i++)
            errors[i % 2] += square(results[i % 2][i / 2] - expected[i / 2]);
        CHECK(errors[0] > 1.5 * errors[1], "%s, %s: squared errors of %g, and %g with the switch",
              test.named.name, wk_isa_name(isa), errors[0], errors[1]);
        free(results[0]), free(results[1]);
    }
    free(expected), free(test.image), free(test.filter);
}

/* A spike in a channel of small values and large weights does not show in the norms of the windows. */
static void check_hidden_spike(wk_conv conv) {
    bound_case test = new_case(FORWARD, conv, UNIFORM, UNIFORM);
    for (int64_t i = 0; i < input_count(&conv); i += conv.in_channels) test.image[i] *= 0x1p-30f;
    for (int64_t i = 0; i < count_of(test.filter_shape); i++)
        if (i / 9 % conv.in_channels == 0) test.filter[i] *= 0x1p30f;
    test.image[(5 * conv.in_size[1] + 6) * conv.in_channels] = 1;
    double *expected = exact_sums(&test, test.image, test.filter);
    FOR_EACH_ISA(isa) {
        float *result = run_kernel(&test, (wk_target){isa, 1}, false);
        for (int64_t i = 0; i < test.named.count; i++)
            CHECK(fabs(result[i] - expected[i]) <= 1e-4 + 1e-5 * fabs(expected[i]),
                  "%s, %s: element %ld is %.9g, not %.9g", test.named.name, wk_isa_name(isa), (long)i,
                  result[i], expected[i]);
        free(result);
    }
    free(expected), free(test.image), free(test.filter);
}

static wk_conv random_3x3(role direction) {
    wk_conv conv = square_conv(2, 0, random_between(33, 36), random_between(30, 33), 3, 1);
    for (int axis = 0; axis < 2; axis++) {
        conv.padding[axis] = random_between(0, 2);
        conv.dilation[axis] = direction == WEIGHT_GRADIENT || random_between(0, 5) ? 1 : 2;
        conv.in_size[axis] = random_between(10, 12) + 2 * (conv.dilation[axis] - conv.padding[axis]);
    }
    return with_output(conv);
}

static void check_role(role direction) {
    static const kind pairs[][2] = {
        {INTEGERS, INTEGERS}, {INTEGERS, SIXTEENTHS}, {POSITIVE, POSITIVE},
        {POSITIVE, NEGATIVE}, {RECTIFIED, POSITIVE},  {SPARSE, SPARSE},
        {SPARSE, RECTIFIED},  {SPIKES, MASKED},       {ONE_LOUD_CHANNEL, ONE_LOUD_CHANNEL}};
    for (kind sort = 0; sort < KIND_COUNT; sort++) {
        check_bound(direction, random_3x3(direction), sort, UNIFORM);
        check_bound(direction, random_3x3(direction), (kind)random_between(0, KIND_COUNT - 1), sort);
    }
    for (int i = 0; i < WK_COUNT_OF(pairs); i++)
        check_bound(direction, random_3x3(direction), pairs[i][0], pairs[i][1]);
    /* A weight that is transformed ahead, and several rounds; then several slices and panels. */
    const wk_conv large[] = {with_output(square_conv(1, 50, 32, 32, 3, 1)),
                             with_output(square_conv(2, 11, 80, 72, 3, 1))};
    for (int i = 0; i < WK_COUNT_OF(large); i++) {
        check_method(direction, large[i]);
        check_masks(direction, large[i]);
        check_bound(direction, large[i], SPIKES, UNIFORM);
        check_bound(direction, large[i], SPARSE, RECTIFIED);
        check_bound(direction, large[i], LOUD_BORDER, MILD_SPIKES);
        if (direction == FORWARD) check_hidden_spike(large[i]);
    }
}

int main(int count, char **arguments) {
    for (long pass = count > 1 ? strtol(arguments[1], NULL, 10) : 1; pass > 0; pass--)
        for (role direction = FORWARD; direction <= WEIGHT_GRADIENT; direction++) check_role(direction);
    for (int i = 0; i < 3 && count > 1; i++) printf("%s: %.1f\n", role_names[i], worst_errors[i]);
    return 0;
}
