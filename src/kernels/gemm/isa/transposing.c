/* A GEMM whose first operand is transposed, as that of a weight's gradient is. The direct method has each
 * task transpose its own rows, which limits their number and repeats the work for each range of columns. Here
 * the threads transpose all rows once, and the direct method then reads them in place. */
#include "kernels/gemm/isa/methods.h"

enum {
    FEWEST_COLUMNS = 128,
    FEWEST_FLOATS = 16 << 10,
    MOST_FLOATS = 2 << 20,
    TASK_ROWS = 128,
    TASK_CHANNELS = 64
};

static bool transposing_suits(const wk_product *product) {
    const int64_t floats = wk_product_rows(product) * product->channels;
    return product->is_gemm && product->groups == 1 && product->source.pixel == 1 &&
           product->source.channel != 1 && !product->half_source && !product->pairs &&
           product->columns >= FEWEST_COLUMNS && floats >= FEWEST_FLOATS && floats <= MOST_FLOATS;
}

static wk_product on_copy(const wk_product *product) {
    wk_product plain = *product;
    plain.source.pixel = wk_odd_lines(product->channels);
    plain.source.channel = 1;
    return plain;
}

/* The direct method has no shared scratch of its own for such a product. */
static wk_scratch transposing_scratch(const wk_product *product, int threads) {
    const wk_product plain = on_copy(product);
    return (wk_scratch){sizeof(float) * (size_t)(wk_product_rows(product) * plain.source.pixel),
                        wk_direct_method.scratch(&plain, threads).per_worker};
}

typedef struct {
    const wk_product *product;
    const float *from;
    float *to;
    int64_t pitch, parts; /* of a row */
} transposition;

static void transpose_task(void *context, int64_t index, int worker) {
    (void)worker;
    const transposition *job = context;
    const int64_t row = index / job->parts * TASK_ROWS, channel = index % job->parts * TASK_CHANNELS,
                  stride = job->product->source.channel;
    wk_copy_matrix(job->to + row * job->pitch + channel, job->pitch, job->from + channel * stride + row,
                   wk_min(TASK_ROWS, wk_product_rows(job->product) - row),
                   wk_min(TASK_CHANNELS, job->product->channels - channel), 1, stride);
}

static void run_transposing(int count, const wk_product *products, const wk_kernel_operands *operands,
                            const wk_workspace *workspace) {
    for (int i = 0; i < count; i++) {
        const wk_product plain = on_copy(&products[i]);
        transposition job = {&products[i], operands[i].first, (float *)workspace->shared, plain.source.pixel,
                             wk_ceil_div(plain.channels, TASK_CHANNELS)};
        wk_parallel(workspace->team, wk_ceil_div(wk_product_rows(&plain), TASK_ROWS) * job.parts,
                    transpose_task, &job);
        wk_kernel_operands copied = operands[i];
        copied.first = job.to;
        wk_direct_method.run(1, &plain, &copied, workspace);
    }
}

static int64_t transposing_packed_floats(const wk_product *product) {
    return wk_direct_method.packed_floats(product);
}

static void pack_as_direct(const wk_product *product, const float *weight, float *packed, wk_team *team) {
    wk_direct_method.pack(product, weight, packed, team);
}

const product_method wk_transposing_method = {transposing_suits, transposing_packed_floats, pack_as_direct,
                                              transposing_scratch, run_transposing};
