/* Products of bytes: that their sums are exact and the same by every instruction, and what quantizing floats
 * to them loses. */
#include "conv_check.h"
#include "gemm_check.h"
#include "kernels/int8/panels.h"

#define FOR_EACH_BYTE_DOT(isa, dot)                                                                          \
    FOR_EACH_ISA(isa)                                                                                        \
    for (wk_byte_dot dot = 0; wk_limit_byte_dot(dot), (dot) <= WK_BYTE_MATRIX; (dot)++)                      \
        if (wk_best_byte_dot(isa) == (dot))

/* Quantizes the weight first. */
static void run_quantized(void (*run_it)(const void *, const wk_kernel_operands *, const wk_workspace *),
                          const void *problem, wk_product weight, wk_kernel_operands operands,
                          const wk_workspace *workspace) {
    const int64_t sizes[] = {weight.columns, weight.channels, weight.y.taps, weight.x.taps};
    char *panels = malloc((size_t)wk_weight_bytes(wk_filter_type(sizes)));
    weight.groups = weight.y.dilation = weight.x.dilation = 1;
    wk_panels(workspace->target.isa)->quantize(&weight, operands.second, NULL, panels, workspace->team);
    operands.second = (const float *)panels;
    run_it(problem, &operands, workspace);
    free(panels);
}

static void quantized_conv(const void *problem, const wk_kernel_operands *operands,
                           const wk_workspace *workspace) {
    const wk_conv *conv = problem;
    const int64_t *strides = conv->weight_strides;
    run_quantized(run, conv,
                  (wk_product){.columns = conv->out_channels,
                               .channels = conv->in_channels / conv->groups,
                               .y.taps = conv->kernel[0],
                               .x.taps = conv->kernel[1],
                               .weight = {0, strides[0], strides[1], strides[2], strides[3]}},
                  *operands, workspace);
}

static void quantized_gemm(const void *problem, const wk_kernel_operands *operands,
                           const wk_workspace *workspace) {
    const wk_gemm *gemm = problem;
    run_quantized(gemm_run, gemm,
                  (wk_product){.columns = gemm->n,
                               .channels = gemm->k,
                               .y.taps = 1,
                               .x.taps = 1,
                               .weight = {0, gemm->b_strides[2], gemm->b_strides[1]}},
                  *operands, workspace);
}

static product_case conv_case(const wk_conv *conv, const void *source, const void *weight) {
    product_case test = {conv,
                         needs,
                         pack,
                         conv->bytes.source ? run : quantized_conv,
                         {.first = source, .second = weight},
                         output_count(conv),
                         conv->out_channels,
                         .name = ""};
    name_conv(&test, "bytes", conv);
    return test;
}

static product_case gemm_case(const wk_gemm *gemm, const void *a, const void *b) {
    product_case test = {gemm,
                         gemm_needs,
                         gemm_pack,
                         gemm->bytes.source ? gemm_run : quantized_gemm,
                         {.first = a, .second = b},
                         gemm->m * gemm->n,
                         gemm->n,
                         .name = ""};
    snprintf(test.name, sizeof test.name, "bytes (%ld, %ld, %ld)", (long)gemm->m, (long)gemm->n,
             (long)gemm->k);
    return test;
}

static wk_gemm linear(int64_t m, int64_t n, int64_t k) {
    return (wk_gemm){1, m, n, k, {0, k, 1}, {0, 1, k}, .precision = WK_INT8_OPERANDS};
}

static wk_conv with_weight(wk_conv conv) {
    int64_t taps = conv.kernel[0] * conv.kernel[1];
    memcpy(conv.weight_strides, (int64_t[]){conv.in_channels / conv.groups * taps, taps, conv.kernel[1], 1},
           sizeof conv.weight_strides);
    conv.precision = WK_INT8_OPERANDS;
    return with_output(conv);
}

/* Returns the results, which must have the same bits on every instruction set. Release them with free. */
static float *run_everywhere(const product_case *test) {
    float *first = run_case(*test, (wk_target){WK_PORTABLE, 1}, false);
    FOR_EACH_BYTE_DOT(isa, dot) {
        float *result = run_case(*test, (wk_target){isa, (int)random_between(1, 4)}, random_between(0, 1));
        if (memcmp(first, result, sizeof(float) * (size_t)test->count) == 0)
            free(result);
        else
            check_same_bits(test, first, result, wk_isa_name(isa));
    }
    return first;
}

/* Also as floats, less the zero point. The `extreme` ones would saturate a sum of two products in 16 bits. */
static uint8_t *random_bytes(int64_t count, wk_bytes kind, bool extreme, float **values) {
    uint8_t *bytes = malloc((size_t)count);
    *values = random_floats(count);
    for (int64_t i = 0, least = kind.source == WK_I8 ? -128 : 0; i < count; i++) {
        int64_t value = least + (extreme ? 255 * random_between(0, 1) : random_between(0, 255));
        bytes[i] = (uint8_t)value, (*values)[i] = (float)(value - kind.zero_point);
    }
    return bytes;
}

static wk_bytes random_kind(void) {
    bool is_signed = random_between(0, 1);
    return (wk_bytes){is_signed ? WK_I8 : WK_U8, (int)random_between(0, 255) - 128 * is_signed, false};
}

static void check_given_gemm(wk_gemm gemm, bool extreme) {
    gemm.bytes = random_kind(), gemm.bytes.gives_integers = true;
    if (random_between(0, 1)) gemm.a_strides[1] = 1, gemm.a_strides[2] = gemm.m;
    float *left, *right;
    uint8_t *a = random_bytes(gemm.m * gemm.k, gemm.bytes, extreme, &left),
            *b = random_bytes(gemm.n * gemm.k, (wk_bytes){.source = WK_I8}, extreme, &right);
    product_case test = gemm_case(&gemm, a, b);
    int32_t *first = NULL;
    FOR_EACH_BYTE_DOT(isa, dot) {
        int32_t *sums = (int32_t *)run_case(test, (wk_target){isa, (int)random_between(1, 4)}, dot % 2);
        for (int64_t i = 0; i < test.count; i++) {
            double sum = first ? first[i] : 0;
            for (int64_t k = 0; !first && k < gemm.k; k++)
                sum += left[i / gemm.n * gemm.a_strides[1] + k * gemm.a_strides[2]] *
                       right[i % gemm.n * gemm.k + k];
            CHECK(sums[i] == sum, "%s, %s, level %d: sum %ld is %d, not %.0f", test.name, wk_isa_name(isa),
                  dot, (long)i, sums[i], sum);
        }
        free(first), first = sums;
    }
    free(first), free(a), free(b), free(left), free(right);
}

static void check_given_conv(wk_conv conv, bool extreme) {
    conv.bytes = random_kind();
    float *image, *filters;
    uint8_t *source = random_bytes(input_count(&conv), conv.bytes, extreme, &image),
            *weight = random_bytes(conv.out_channels * conv.weight_strides[0], (wk_bytes){.source = WK_I8},
                                   extreme, &filters);
    product_case test = conv_case(&conv, source, weight);
    double *sums = reference(&conv, true, image, filters);
    float *result = run_everywhere(&test);
    for (int64_t i = 0; i < test.count; i++)
        CHECK(result[i] == (float)sums[i], "%s: sum %ld is %.0f, not %.0f", test.name, (long)i, result[i],
              sums[i]);
    free(result), free(sums), free(source), free(weight), free(image), free(filters);
}

/* Six standard deviations of the sum of so many rounding errors, for values in [-1, 1). */
static double rounding_tolerance(int64_t terms) { return 0.04 * sqrt((double)terms); }

/* With a geometry that a quantized weight can have. */
static wk_conv random_quantized_conv(int64_t groups, int64_t most_channels) {
    for (;;) {
        wk_conv conv = random_conv(groups, most_channels);
        if (groups > 1) conv.out_channels = groups * WK_STRIP_COLUMNS * random_between(1, 2);
        const int64_t sizes[] = {conv.out_channels, conv.in_channels / groups, conv.kernel[0],
                                 conv.kernel[1]},
                      geometry[] = {conv.stride[0],   conv.stride[1],   conv.padding[0], conv.padding[1],
                                    conv.dilation[0], conv.dilation[1], groups};
        if (wk_filter_has_type(sizes, geometry) && (sizes[2] * sizes[3] > 1 || conv.in_channels > 4))
            return with_weight(conv);
    }
}

static void check_quantized_conv(wk_conv conv) {
    static const int channels_last[4] = {1, 3, 2, 0}, planar[4] = {2, 1, 3, 0};
    const int64_t sizes[4] = {conv.out_channels, conv.in_channels / conv.groups, conv.kernel[0],
                              conv.kernel[1]};
    float *source = random_floats(input_count(&conv)),
          *weight = random_floats(sizes[0] * conv.weight_strides[0]);
    product_case test = conv_case(&conv, source, weight);
    float *together = run_everywhere(&test);

    wk_conv other = conv;
    other.batch = 1;
    product_case alone = conv_case(&other, source + input_count(&conv) - input_count(&other), weight);
    check_same_bits(&alone, together + test.count - alone.count, run_everywhere(&alone),
                    "without its neighbour");

    test.sums = reference(&conv, true, source, weight),
    test.tolerance = rounding_tolerance(conv.weight_strides[0]);
    test.operands.epilogue = random_epilogue(test.count, test.channels);
    other = conv, other.planar_input = wk_conv_reads_planar(&conv);
    strided_array filters = lay_out(weight, sizes, channels_last, random_between(0, 3) == 0),
                  image = lay_out(source,
                                  (int64_t[]){conv.batch, conv.in_size[0], conv.in_size[1], conv.in_channels},
                                  other.planar_input ? planar : row_major, false);
    memcpy(other.weight_strides, filters.strides, sizeof filters.strides);
    product_case relaid = test;
    relaid.problem = &other, relaid.operands.first = image.first, relaid.operands.second = filters.first;
    check_case(&test, &relaid);
    free_epilogue(&test.operands.epilogue);
    free(test.sums), free(filters.memory), free(image.memory), free(together), free(source), free(weight);
}

static wk_conv random_quantized_depthwise(void) {
    const int64_t channels = WK_STRIP_COLUMNS * random_between(1, 3);
    wk_conv conv = {random_between(1, 2), channels, channels, channels, .stride = {1, 1}, .dilation = {1, 1}};
    for (int axis = 0; axis < 2; axis++) {
        conv.kernel[axis] = axis ? random_between(2, 18) : random_between(1, 5);
        conv.padding[axis] = random_between(0, conv.kernel[axis] + 1);
        conv.in_size[axis] = wk_max(conv.kernel[axis] - 2 * conv.padding[axis], 1) + random_between(0, 16);
    }
    return with_weight(conv);
}

/* Every byte is the largest, and every weight as large as its channel allows. Channels differ in size. */
static void check_depthwise_extremes(void) {
    wk_conv conv = with_weight(square_depthwise(1, 32, 16, 15, 1));
    float *source = random_floats(input_count(&conv)), *weight = random_floats(32 * conv.weight_strides[0]);
    for (int64_t i = 0; i < input_count(&conv); i++) source[i] = ldexpf(1, (int)(i % 32));
    for (int64_t i = 0; i < 32 * conv.weight_strides[0]; i++)
        weight[i] = i / conv.weight_strides[0] % 2 ? 1 : -1;
    product_case test = conv_case(&conv, source, weight);
    double *sums = reference(&conv, true, source, weight);
    float *result = run_everywhere(&test);
    for (int64_t i = 0; i < test.count; i++)
        CHECK(fabs(result[i] / sums[i] - 1) < 0.02, "%s: element %ld is %g, not %g", test.name, (long)i,
              result[i], sums[i]);
    free(result), free(sums), free(source), free(weight);
}

/* Some channels of the source are huge. They meet zeros in the even columns. */
static void check_quantized_gemm(wk_gemm gemm, float size, int64_t outliers, int64_t spacing) {
    float *a = random_floats(gemm.m * gemm.k), *b = random_floats(gemm.n * gemm.k);
    for (int64_t i = 0; i < outliers; i++) {
        for (int64_t row = 0; row < gemm.m; row++)
            a[row * gemm.k + gemm.k - 1 - i * spacing] = row % 2 ? size : -size;
        for (int64_t column = 0; column < gemm.n; column += 2)
            b[column * gemm.k + gemm.k - 1 - i * spacing] = 0;
    }
    product_case test = gemm_case(&gemm, a, b);
    float *result = run_everywhere(&test);
    for (int64_t i = 0; i < test.count; i++) {
        double sum = 0, tolerance = rounding_tolerance(gemm.k);
        for (int64_t k = 0; k < gemm.k; k++)
            sum += (double)a[i / gemm.n * gemm.k + k] * b[i % gemm.n * gemm.k + k];
        /* An outlier magnifies its own weight's error. Too many for the list coarsen the whole row. */
        tolerance += outliers > 8 ? tolerance * size : i % gemm.n % 2 ? 0.025 * size * (double)outliers : 0;
        CHECK(fabs(result[i] - sum) <= tolerance, "%s with %ld outliers: element %ld is %g, not %g",
              test.name, (long)outliers, (long)i, result[i], sum);
    }
    wk_gemm last = gemm;
    last.m = 1;
    product_case alone = gemm_case(&last, a + (gemm.m - 1) * gemm.k, b);
    check_same_bits(&alone, result + test.count - gemm.n, run_everywhere(&alone), "without its neighbours");
    free(result), free(a), free(b);
}

/* Every byte is the largest, and every weight as large as its column allows. */
static void check_no_saturation(int64_t k) {
    wk_gemm gemm = linear(7, 34, k);
    float *a = random_floats(gemm.m * k), *b = random_floats(gemm.n * k);
    for (int64_t i = 0; i < gemm.m * k; i++) a[i] = 3;
    for (int64_t i = 0; i < gemm.n * k; i++) b[i] = i / k % 2 ? 1 : -1;
    product_case test = gemm_case(&gemm, a, b);
    float *result = run_everywhere(&test);
    for (int64_t i = 0; i < test.count; i++)
        CHECK(fabs(result[i] / (3.0 * (double)k) - (i % 2 ? 1 : -1)) < 0.02, "%s: element %ld is %g",
              test.name, (long)i, result[i]);
    free(result), free(a), free(b);
}

int main(void) {
    for (int i = 0; i < 40; i++) {
        check_given_gemm(linear(random_between(1, 30), random_between(1, 130), random_between(1, 150)),
                         i % 2);
        check_given_conv(with_weight(random_conv(1 + i % 3, i % 4 ? 20 : 3)), i % 2);
        check_quantized_conv(random_quantized_conv(1 + i % 2, i % 4 ? 20 : 4));
        check_quantized_gemm(linear(random_between(1, 40), random_between(32, 130), random_between(64, 150)),
                             300, i % 5, 3);
    }
    for (int i = 0; i < 20; i++) check_quantized_conv(random_quantized_depthwise());
    check_depthwise_extremes();
    check_given_gemm(linear(300, 70, 40), true);
    check_given_gemm(linear(45, 290, 900), true);
    check_given_gemm(linear(3, 200, 9000), true); /* in several slabs */
    check_given_conv(with_weight(square_depthwise(2, 6, 5, 3, 1)), true);
    for (int64_t stride = 1; stride <= 2; stride++)
        check_quantized_conv(with_weight(square_conv(2, 13, 40, 20, 1, stride)));
    check_quantized_gemm(linear(5, 32, 200), 300, 8, 16);
    check_quantized_gemm(linear(5, 32, 200), 300, 11, 16);
    check_quantized_gemm(linear(130, 300, 500), 300, 1, 1);
    check_no_saturation(64);
    check_no_saturation(65536);
    return 0;
}
