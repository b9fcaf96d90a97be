/* Batches of matrices so small that planning and packing each would cost more than its arithmetic. The sums
 * are those of the direct method. */
#include "kernels/gemm/isa/methods.h"
#include "kernels/vec/finish.h"

enum {
    LARGEST = 16,         /* of rows, columns and channels */
    STAGED_FLOATS = 4096, /* of a task's results */
    SHARED_FLOATS = 4 * STAGED_FLOATS,
};

static bool tiny_suits(const wk_product *product) {
    return product->is_gemm && product->groups > 1 && !product->half && !product->half_source &&
           product->x.result_size <= LARGEST && product->columns <= LARGEST && product->channels <= LARGEST;
}

typedef struct {
    const wk_product *product;
    const wk_kernel_operands *operands;
    int64_t task_groups;
} tiny_call;

/* One vector of columns for each channel. */
WK_INLINE void load_weights(const wk_product *product, const float *weight, int lanes, vec *weights) {
    for (int64_t k = 0; k < product->channels; k++, weight += product->weight.channel) {
        if (product->weight.column == 1 || lanes == 1) {
            weights[k] = load_lanes(weight, lanes);
            continue;
        }
        weights[k] = vec_zero();
        for (int lane = 0; lane < lanes; lane++) weights[k][lane] = weight[lane * product->weight.column];
    }
}

WK_INLINE void multiply_rows(int rows, const wk_product *product, const float *source, const vec *weights,
                             vec *sums) {
    vec totals[3];
    WK_UNROLL for (int r = 0; r < rows; r++) totals[r] = vec_zero();
    for (int64_t k = 0; k < product->channels; k++, source += product->source.channel) {
        WK_UNROLL for (int r = 0; r < rows; r++)
            accumulate(&totals[r], vec_splat(source[r * product->source.pixel]), weights[k]);
    }
    WK_UNROLL for (int r = 0; r < rows; r++) sums[r] = totals[r];
}

/* Results are staged by whole vectors, each of which overwrites the spare lanes of the one before. */
static void run_task(void *context, int64_t index, int worker) {
    (void)worker;
    const tiny_call *call = context;
    const wk_product product = *call->product;
    const wk_epilogue epilogue = call->operands->epilogue;
    const int64_t rows = product.x.result_size, columns = product.columns,
                  strips = wk_ceil_div(columns, LANES);
    const int64_t first = index * call->task_groups, end = wk_min(first + call->task_groups, product.groups);
    vec weights[LARGEST / LANES][LARGEST], sums[LARGEST / LANES][LARGEST];
    float staged[STAGED_FLOATS + LANES], *next = staged;
    for (int64_t group = first; group < end; group++) {
        const float *source = call->operands->first + group * product.source.group;
        const float *weight = call->operands->second + group * product.weight.group;
        for (int64_t s = 0; s < strips; s++) {
            if (group == first || product.weight.group)
                load_weights(&product, weight + s * LANES * product.weight.column,
                             (int)wk_min(LANES, columns - s * LANES), weights[s]);
            int64_t row = 0;
            for (; row + 3 <= rows; row += 3)
                multiply_rows(3, &product, source + row * product.source.pixel, weights[s], sums[s] + row);
            for (; row < rows; row++)
                multiply_rows(1, &product, source + row * product.source.pixel, weights[s], sums[s] + row);
        }
        for (int64_t row = 0; row < rows; row++, next += columns) {
            const int64_t offset = (group * rows + row) * columns;
            for (int64_t s = 0, column = 0; s < strips; s++, column += LANES) {
                vec sum = sums[s][row];
                finish_sums(&sum, &epilogue,
                            (sum_places){1, 1, (int)wk_min(LANES, columns - column), column, column,
                                         .offsets = &offset});
                vec_store(next + column, sum);
            }
        }
    }
    float *result = call->operands->result + first * rows * columns;
    memcpy(result, staged, sizeof(float) * (size_t)(next - staged));
    wk_activate(&epilogue, result, (end - first) * rows, columns, columns);
}

static wk_scratch tiny_scratch(const wk_product *product, int threads) {
    (void)product, (void)threads;
    return (wk_scratch){0};
}

static void run_tiny(int count, const wk_product *products, const wk_kernel_operands *operands,
                     const wk_workspace *workspace) {
    for (int i = 0; i < count; i++) {
        const int64_t groups = products[i].groups, floats = products[i].result.group;
        tiny_call call = {&products[i], &operands[i], STAGED_FLOATS / floats};
        wk_parallel(groups * floats < SHARED_FLOATS ? NULL : workspace->team,
                    wk_ceil_div(groups, call.task_groups), run_task, &call);
    }
}

const product_method wk_tiny_method = {tiny_suits, NULL, NULL, tiny_scratch, run_tiny};
