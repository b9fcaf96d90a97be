/* Times GEMMs and convolutions, one layer at a time.
 *
 *     bench_products THREADS MODE LAYER... [MODE LAYER...]
 *
 * MODE is any of these letters, or "-": p packs the weight ahead; c keeps the weight out of the caches, as in
 * a large model; l lays a convolution's weight out channels last; g and w compute its input's and its
 * weight's gradient; a and b transpose a GEMM's operands, and f and h make them float16 and bfloat16; r
 * allows rounding to bfloat16. For a GEMM, a digit after a letter is the number of a weight's format, from
 * ir/formats.def, and x forbids the dot product of bytes. A LAYER is M,N,K or
 * BATCH,SIZE,INPUTS,OUTPUTS,KERNEL,STRIDE[,GROUPS]. Rates count the operations of the definition, so
 * Winograd's method can exceed the machine's peak. */
#include "base/os.h"
#include "check.h"
#include "kernels/conv/conv.h"
#include "kernels/gemm/gemm.h"
#include "kernels/weights/weights.h"

enum { COLD_FLOATS = 24 << 20, MOST_RUNS = 400, LAYER_NANOSECONDS = 40000000 };

typedef struct {
    const char *mode, *name;
    const wk_conv_kernel *kernel; /* NULL for a GEMM */
    wk_conv conv;
    wk_gemm gemm;
    wk_quantized_product quantized; /* if it has rows */
    wk_kernel_needs needs;
    int64_t source_count, weight_count, result_count, channels;
    double operations, median, best; /* seconds */
    float *weights;
} layer;

static bool has(const layer *at, char letter) { return strchr(at->mode, letter) != NULL; }

static wk_precision precision(const layer *at) { return has(at, 'r') ? WK_BF16_OPERANDS : WK_FULL_PRECISION; }

static void describe_gemm(layer *at, int64_t m, int64_t n, int64_t k, wk_target target) {
    at->gemm = (wk_gemm){1,
                         m,
                         n,
                         k,
                         {0, has(at, 'a') ? 1 : k, has(at, 'a') ? m : 1},
                         {0, has(at, 'b') ? 1 : n, has(at, 'b') ? k : 1},
                         has(at, 'f')   ? WK_F16
                         : has(at, 'h') ? WK_BF16
                                        : 0,
                         has(at, 'f') || has(at, 'h'),
                         .precision = precision(at)};
    at->needs = wk_gemm_needs(&at->gemm, target);
    at->source_count = m * k, at->weight_count = k * n, at->result_count = m * n, at->channels = n;
    at->operations = 2.0 * (double)(m * n * k);
}

static void describe_format(layer *at, const char *digit, wk_target target) {
    CHECK(*digit - '0' < WK_FORMAT_COUNT, "%c is no format", *digit);
    at->quantized = (wk_quantized_product){{(wk_format)(*digit - '0'), at->gemm.n, at->gemm.k},
                                           1,
                                           at->gemm.m,
                                           !has(at, 'x') && wk_best_byte_dot(target.isa)};
    at->needs = (wk_kernel_needs){.scratch = wk_weight_reader(target.isa)->scratch(&at->quantized)};
    at->weight_count = wk_weight_bytes(at->quantized.type) / 4;
}

static void describe_conv(layer *at, const int64_t *numbers, wk_target target) {
    int64_t batch = numbers[0], size = numbers[1], inputs = numbers[2], outputs = numbers[3],
            kernel = numbers[4];
    int64_t stride = numbers[5], groups = wk_max(1, numbers[6]), padding = kernel == stride ? 0 : kernel / 2;
    int64_t out = (size + 2 * padding - kernel) / stride + 1, taps = kernel * kernel, own = inputs / groups;
    at->conv = (wk_conv){batch,
                         groups,
                         inputs,
                         outputs,
                         {size, size},
                         {out, out},
                         {kernel, kernel},
                         {stride, stride},
                         {padding, padding},
                         {1, 1},
                         {own * taps, taps, kernel, 1},
                         .precision = precision(at)};
    if (has(at, 'l'))
        memcpy(at->conv.weight_strides + 1, (int64_t[]){1, kernel * own, own}, 3 * sizeof(int64_t));
    at->conv.planar_input = wk_conv_reads_planar(&at->conv);
    at->conv.computes = has(at, 'w')   ? WK_CONV_WEIGHT_GRAD
                        : has(at, 'g') ? WK_CONV_INPUT_GRAD
                                       : WK_CONV_OUTPUT;
    at->kernel = wk_conv_kernel_for(&at->conv);
    at->needs = at->kernel->needs(&at->conv, target);
    at->source_count = at->result_count = batch * wk_max(size * size * inputs, out * out * outputs);
    at->weight_count = outputs * own * taps, at->channels = wk_max(inputs, outputs);
    if (has(at, 'w')) at->result_count = at->weight_count;
    at->operations = 2.0 * (double)(batch * out * out * at->weight_count);
}

static float *filled(int64_t count) {
    float *values = wk_os_map(sizeof(float) * (size_t)count);
    CHECK(values, "out of memory");
    for (int64_t i = 0; i < count; i++) values[i] = (float)(i & 15) - 7.5f;
    return values;
}

static int by_value(const void *a, const void *b) {
    return (*(const int64_t *)a > *(const int64_t *)b) - (*(const int64_t *)a < *(const int64_t *)b);
}

/* Any finite values serve as a packed weight. */
static void time_layer(const wk_workspace *workspace, void *context) {
    static int64_t cold_offset;
    layer *at = context;
    float *source = filled(at->source_count), *scale = filled(at->channels);
    wk_kernel_operands operands = {source, .result = filled(at->result_count),
                                   .epilogue = {.scale = scale, .shift = scale, .clamps = true, .high = 6}};
    int64_t span = wk_round_up(wk_max(at->weight_count, (int64_t)at->needs.packed_bytes / 4), 16);
    if (has(at, 'w')) span = at->source_count, operands.epilogue = (wk_epilogue){0};
    CHECK(span <= COLD_FLOATS, "%s: the second operand is too large", at->name);
    int64_t times[MOST_RUNS], total = 0;
    int runs = 0;
    for (; runs < MOST_RUNS && (runs < 3 || total < LAYER_NANOSECONDS); total += times[runs++]) {
        cold_offset = has(at, 'c') && cold_offset + 2 * span <= COLD_FLOATS ? cold_offset + span : 0;
        operands.second = at->weights + cold_offset;
        operands.packed = has(at, 'p') && at->needs.packed_bytes ? operands.second : NULL;
        int64_t start = wk_os_nanoseconds();
        if (at->kernel)
            at->kernel->run(&at->conv, &operands, workspace);
        else if (at->quantized.rows)
            wk_weight_reader(workspace->target.isa)->multiply(1, &at->quantized, &operands, workspace);
        else
            wk_gemm_run(1, &at->gemm, &operands, workspace);
        times[runs] = wk_os_nanoseconds() - start;
    }
    qsort(times, (size_t)runs, sizeof times[0], by_value);
    int64_t median = times[(runs - 1) / 2];
    at->median = 1e-9 * (double)median;
    at->best = 1e-9 * (double)times[0];
    wk_os_unmap(source, sizeof(float) * (size_t)at->source_count);
    wk_os_unmap(scale, sizeof(float) * (size_t)at->channels);
    wk_os_unmap(operands.result, sizeof(float) * (size_t)at->result_count);
}

int main(int count, char **arguments) {
    CHECK(count > 3, "usage: bench_products THREADS MODE LAYER...");
    wk_target target = {.threads = (int)wk_max(1, wk_min(WK_MAX_THREADS, strtol(arguments[1], NULL, 10)))};
    wk_error error;
    CHECK(wk_isa_choose(NULL, &target.isa, &error) == WK_OK, "%s", error.message);
    float *weights = filled(COLD_FLOATS);
    const char *mode = arguments[2];
    for (int i = 3; i < count; i++) {
        layer at = {.mode = mode, .name = arguments[i], .weights = weights};
        int64_t numbers[7] = {0};
        int found = 0;
        for (char *text = arguments[i]; found < 7 && (numbers[found] = strtol(text, &text, 10)) > 0;
             text += *text == ',')
            found++;
        if (found == 0) {
            mode = arguments[i];
            continue;
        }
        CHECK(found == 3 || found >= 6, "%s is no layer", at.name);
        if (found == 3)
            describe_gemm(&at, numbers[0], numbers[1], numbers[2], target);
        else
            describe_conv(&at, numbers, target);
        if (found == 3 && strpbrk(mode, "0123456789"))
            describe_format(&at, strpbrk(mode, "0123456789"), target);
        with_workspace(target, at.needs.scratch, time_layer, &at);
        printf("%-3s %-20s %8.1f us %6.1f GFLOP/s (best %5.1f) %5.1f GB/s of weights\n", mode, at.name,
               at.median * 1e6, at.operations / at.median * 1e-9, at.operations / at.best * 1e-9,
               (at.gemm.half ? 2e-9 : 4e-9) * (double)at.weight_count / at.median);
    }
    return 0;
}
