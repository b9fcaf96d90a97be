/* Products with quantized weights are exact on what their formats hold, with and without a dot product. */
#include "kernels/weights/weights.h"
#include "product_check.h"

static wk_kernel_needs needs(const void *product, wk_target target) {
    return (wk_kernel_needs){.scratch = wk_weight_reader(target.isa)->scratch(product)};
}

static void run(const void *given, const wk_kernel_operands *operands, const wk_workspace *workspace) {
    wk_quantized_product product = *(const wk_quantized_product *)given;
    product.has_byte_dot &= wk_best_byte_dot(workspace->target.isa) != WK_NO_BYTE_DOT;
    wk_weight_reader(workspace->target.isa)->multiply(1, &product, operands, workspace);
}

/* `count` 16-bit floats, whose upper byte is given. */
static void put_halves(char *to, int64_t count, int upper) {
    for (int64_t i = 0; i < count; i++) to[2 * i + 1] = (char)(upper | (int)random_between(0, 1) << 7);
}

/* Random bytes, or all of one `filling`, but for scales that keep the elements under 1 and spreads of 1. */
static void fill_weight(wk_weight_type type, char *bytes, int filling) {
    const wk_format format = type.format;
    const wk_scaling scaling = wk_formats[format].scaling;
    for (int64_t i = 0; i < wk_weight_bytes(type); i++)
        bytes[i] = (char)(filling < 0 ? (int)random_word() : filling);
    for (char *run = bytes; run < bytes + wk_strip_offset(type, 0); run += 4 * WK_RUN) {
        put_halves(run, WK_RUN, 0x3c);
        for (int64_t k = 0; k < WK_RUN; k++) memcpy(run + 2 * (WK_RUN + k), &(uint16_t){0x3f80}, 2);
    }
    char *at = bytes + wk_strip_offset(type, 0);
    for (int64_t i = 0; i < wk_strip_count(type) * wk_run_count(type);
         i++, at += wk_strip_run_bytes(format)) {
        int64_t run = i % wk_run_count(type);
        if (wk_has_short_blocks(format) ? run % WK_BLOCK_RUNS == 0 : run == 0) {
            put_halves(at, wk_block_header_bytes(format) / 2, scaling == WK_BY_COLUMN ? 0x37 : 0x08);
            at += wk_block_header_bytes(format);
        }
        if (scaling == WK_BY_RUN) put_halves(at, WK_STRIP_COLUMNS, 0x18);
    }
}

/* With a `filling`, the sources are at their ends too, which is where sums would saturate. */
static void check_product(wk_weight_type type, int64_t rows, int filling) {
    const int64_t batch = random_between(1, 2), n = type.columns, k = type.channels,
                  bytes = wk_weight_bytes(type);
    float *source = random_floats(batch * rows * k), *column = random_floats(k);
    for (int64_t i = 0; i < batch * rows * k; i++) {
        /* Each run has the scale 1 / 128, and no pair's sum goes beyond its largest element. */
        const int64_t sign = i / k % 2 ? 1 : -1, place = i % k % WK_RUN;
        const int64_t own = filling >= 0 ? sign * (63 + place % 2) : random_between(-63, 63);
        source[i] = (float)(place < 2 ? 127 * sign * (place == 0) : own) / 128;
    }
    if (random_between(0, 7) == 0) source[random_between(0, rows * k - 1)] = NAN;
    char *weight = malloc((size_t)(batch * bytes));
    double *sums = calloc((size_t)(batch * rows * n), sizeof(double));
    CHECK(weight && sums, "out of memory");
    for (int64_t item = 0; item < batch; item++) fill_weight(type, weight + item * bytes, filling);
    for (int64_t i = 0; i < batch * n; i++) {
        wk_weight_reader(WK_PORTABLE)->dequantize(type, weight + i / n * bytes, i % n, column);
        for (int64_t row = i / n * rows; row < (i / n + 1) * rows; row++)
            for (int64_t j = 0; j < k; j++) sums[row * n + i % n] += (double)source[row * k + j] * column[j];
    }
    wk_quantized_product with_dot = {type, batch, rows, true}, without = {type, batch, rows, false};
    product_case test = {&with_dot,
                         needs,
                         NULL,
                         run,
                         {.first = source, .second = (const float *)weight},
                         batch * rows * n,
                         n,
                         sums,
                         sum_tolerance(filling < 0 ? k : k * k),
                         ""};
    test.operands.epilogue = random_epilogue(test.count, n);
    snprintf(test.name, sizeof test.name, "%s, %ld x (%ld, %ld, %ld)", wk_formats[type.format].name,
             (long)batch, (long)rows, (long)n, (long)k);
    product_case other = test;
    other.problem = &without;
    check_case(&test, &other);
    free_epilogue(&test.operands.epilogue);
    free(source), free(column), free(weight), free(sums);
}

static wk_kernel_needs gradient_needs(const void *product, wk_target target) {
    return (wk_kernel_needs){.scratch = wk_quantized_input_grad(target.isa)->scratch(product)};
}

static void run_gradient(const void *product, const wk_kernel_operands *operands,
                         const wk_workspace *workspace) {
    wk_quantized_input_grad(workspace->target.isa)->multiply(product, operands, workspace);
}

static void check_input_grad(wk_weight_type type, int64_t rows) {
    const int64_t batch = random_between(1, 2), n = type.columns, k = type.channels,
                  bytes = wk_weight_bytes(type);
    float *gradient = random_floats(batch * rows * n), *column = random_floats(k);
    char *weight = malloc((size_t)(batch * bytes));
    double *sums = calloc((size_t)(batch * rows * k), sizeof(double));
    CHECK(weight && sums, "out of memory");
    for (char *own = weight; own < weight + batch * bytes; own += bytes) {
        fill_weight(type, own, -1);
        if (wk_formats[type.format].scaling != WK_BY_COLUMN) continue;
        put_halves(own + 2 * (int64_t)WK_RUN, WK_RUN, 0x3e); /* other spreads than 1 */
        memset(own + wk_strip_offset(type, 0), 0, 2);        /* a column without centres */
    }
    for (int64_t i = 0; i < batch * n; i++) {
        wk_weight_reader(WK_PORTABLE)->dequantize(type, weight + i / n * bytes, i % n, column);
        for (int64_t row = i / n * rows; row < (i / n + 1) * rows; row++)
            for (int64_t j = 0; j < k; j++)
                sums[row * k + j] += (double)gradient[row * n + i % n] * column[j];
    }
    const wk_quantized_product product = {type, batch, rows, false};
    product_case test = {&product,
                         gradient_needs,
                         NULL,
                         run_gradient,
                         {.first = gradient, .second = (const float *)weight},
                         batch * rows * k,
                         k,
                         sums,
                         sum_tolerance(n),
                         ""};
    snprintf(test.name, sizeof test.name, "the gradient through %s, %ld x (%ld, %ld, %ld)",
             wk_formats[type.format].name, (long)batch, (long)rows, (long)n, (long)k);
    check_case(&test, &test);
    free(gradient), free(column), free(weight), free(sums);
}

/* Equal sources leave no room in a pair, and the largest weights none in its 16 bits. */
static void check_saturation(wk_format format, float value) {
    const wk_quantized_product product = {{format, 16, 256}, 1, 1, false};
    char *weight = malloc((size_t)wk_weight_bytes(product.type));
    float *source = random_floats(256), *column = random_floats(256), *result = random_floats(16);
    CHECK(weight, "out of memory");
    fill_weight(product.type, weight, 255);
    wk_weight_reader(WK_PORTABLE)->dequantize(product.type, weight, 0, column);
    double expected = 0, size = 0;
    for (int k = 0; k < 256; k++)
        source[k] = value, expected += (double)value * column[k], size += fabs((double)value * column[k]);
    FOR_EACH_ISA(isa) {
        _Alignas(WK_ALIGNMENT) char scratch[1024];
        const wk_workspace workspace = {{isa, 1}, .workers = scratch};
        run(&product, &(wk_kernel_operands){source, (const float *)weight, .result = result}, &workspace);
        CHECK(fabs(*result - expected) < 0.01 * size, "%s: %g, not %g", wk_formats[format].name, *result,
              expected);
    }
    free(weight), free(source), free(column), free(result);
}

typedef struct {
    wk_quantizing plan;
    const float *weight, *importance;
    char *result;
} quantizing;

static void quantize(const wk_workspace *workspace, void *context) {
    const quantizing *job = context;
    wk_quantizer(workspace->target.isa)
        ->quantize(&job->plan, job->weight, job->importance, job->result, workspace);
}

/* The bytes depend on nothing but the values, and hold them to within rounding. */
static void check_quantizing(wk_weight_type type, bool has_importance) {
    const int64_t n = type.columns, k = type.channels;
    const size_t bytes = (size_t)wk_weight_bytes(type);
    float *weight = random_floats(n * k), *importance = random_floats(k), *column = random_floats(k);
    for (int64_t i = 0; i < k; i++) importance[i] += 2;
    char *first = NULL;
    FOR_EACH_ISA(isa) {
        static const int transposed[4] = {2, 3, 1, 0};
        strided_array laid =
            lay_out(weight, (int64_t[]){1, 1, n, k}, random_between(0, 1) ? transposed : row_major,
                    random_between(0, 3) == 0);
        quantizing job = {{type, WK_F32, 1, {0, laid.strides[2], laid.strides[3]}},
                          laid.first,
                          has_importance ? importance : NULL,
                          malloc(bytes)};
        CHECK(job.result, "out of memory");
        with_workspace((wk_target){isa, (int)random_between(1, 3)}, wk_quantizing_scratch(type), quantize,
                       &job);
        CHECK(!first || !memcmp(first, job.result, bytes), "%s gives other bytes", wk_isa_name(isa));
        free(first), free(laid.memory);
        first = job.result;
    }
    double squares = 0;
    for (int64_t i = 0; i < n; i++) {
        wk_weight_reader(WK_PORTABLE)->dequantize(type, first, i, column);
        for (int64_t j = 0; j < k; j++) squares += pow(column[j] - weight[i * k + j], 2);
    }
    /* In steps of a grid from -1 to 1, whose rounding errors have a deviation of 0.29. */
    double error = ldexp(sqrt(squares / (double)(n * k)), wk_formats[type.format].bits - 1);
    CHECK(error < 0.36, "%s: the error is %g steps", wk_formats[type.format].name, error);
    free(first), free(weight), free(importance), free(column);
}

int main(void) {
    for (wk_format format = 0; format < WK_FORMAT_COUNT; format++) {
        if (wk_has_panels(format)) continue; /* test_bytes.c has those. */
        for (int i = 0; i < 10; i++) {
            wk_weight_type type = {format, random_between(1, 70), random_between(1, 330)};
            check_product(type, random_between(1, 20), i < 8 ? -1 : i == 8 ? 0 : 255);
            if (i % 2) check_input_grad(type, random_between(1, 20));
            type.columns += 32, type.channels += 32;
            if (wk_formats[format].scaling == WK_BY_COLUMN) check_quantizing(type, i % 2);
        }
        check_saturation(format, 1), check_saturation(format, -0.7f);
        check_product((wk_weight_type){format, 50, 300}, random_between(24, 40), -1);
        check_input_grad((wk_weight_type){format, 530, 290}, 7);
        check_input_grad((wk_weight_type){format, 20, 40}, 300);
        check_product((wk_weight_type){format, 600, 520}, 1, -1);
        check_product((wk_weight_type){format, 17, 2500}, 80, -1);
    }
    return 0;
}
