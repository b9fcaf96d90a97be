/* A GEMM of some rows with a Linear's weight that is not packed ahead. The direct method would spend much of
 * its time on transposing the weight. Here the operands swap roles: the source becomes the panels, the tiles
 * read the weight's rows where they lie, and the sums are transposed. The bits are the direct method's. */
#include "kernels/gemm/isa/blocks.h"
#include "kernels/gemm/isa/methods.h"
#include "kernels/gemm/isa/tiles.h"

enum { FEWEST_CHANNELS = 256, FEWEST_FLOATS = 256 << 10, TASK_COLUMNS = 8 * TILE_ROWS };
/* Beyond one band of rows, the last must be nearly full. */
enum { BAND_ROWS = 16, MOST_ROWS = 4 * BAND_ROWS, MOST_IDLE_ROWS = 3 };

static int64_t padded_rows(const wk_product *product) { return wk_round_up(wk_product_rows(product), LANES); }

static bool swapped_suits(const wk_product *product) {
    const int64_t rows = wk_product_rows(product), idle = wk_round_up(rows, BAND_ROWS) - rows;
    return product->is_gemm && product->groups == 1 && !product->half && product->weight.channel == 1 &&
           (rows <= BAND_ROWS || (rows <= MOST_ROWS && idle <= MOST_IDLE_ROWS)) &&
           product->channels >= FEWEST_CHANNELS && product->channels * product->columns >= FEWEST_FLOATS;
}

static wk_scratch swapped_scratch(const wk_product *product, int threads) {
    (void)threads;
    const size_t row_bytes = sizeof(float) * (size_t)padded_rows(product);
    return (wk_scratch){row_bytes * (size_t)product->channels, row_bytes * 2 * TASK_COLUMNS};
}

/* Products of one source, which the shared scratch holds as [slice][panel]. */
typedef struct {
    const wk_product *products;
    const wk_kernel_operands *operands;
    const wk_workspace *workspace;
    int64_t slice, width, ends[WK_MOST_PRODUCTS];
} swapped_call;

static void pack_task(void *context, int64_t index, int worker) {
    (void)worker;
    const swapped_call *call = context;
    const wk_product *product = call->products;
    const int64_t slices = wk_ceil_div(product->channels, call->slice),
                  channel = index % slices * call->slice;
    const int64_t row = index / slices * TILE_COLUMNS,
                  rows = wk_min(TILE_COLUMNS, wk_product_rows(product) - row);
    const int64_t depth = wk_min(call->slice, product->channels - channel);
    wk_copy_matrix((float *)call->workspace->shared + channel * padded_rows(product) + row * depth,
                   wk_round_up(rows, LANES),
                   call->operands->first + row * product->source.pixel + channel * product->source.channel,
                   depth, rows, product->source.channel, product->source.pixel);
}

/* Sums are [column][row]. A tile passes along as many slices as stay cached, so that it reads long runs of
 * the weight, and asks for those of the next tile. */
static void sum_block(float *sums, const swapped_call *call, typed_matrix weight) {
    const int64_t pitch = padded_rows(call->products), stride = weight.column_stride;
    const int64_t span = wk_max(1, L2_FLOATS / 2 / (pitch * call->slice)) * call->slice;
    tile_job job = {.columns = pitch};
    for (int64_t first = 0; first < weight.rows; first += span) {
        const float *weights = (const float *)weight.first + first;
        const int64_t depth = wk_min(span, weight.rows - first);
        job.ahead = prefetch_runs((intptr_t)weights + 4 * stride * TILE_ROWS, weight.columns, depth, stride);
        pace(&job.ahead, tile_steps(weight.columns, depth * wk_round_up(pitch, WK_LINE_FLOATS)) * 6 / 5);
        for (int64_t column = 0; column < weight.columns; column += TILE_ROWS) {
            job.result = sums + column * pitch;
            for (int64_t k = 0; k < depth; k += call->slice) {
                job.panels = (const float *)call->workspace->shared + (first + k) * pitch;
                job.depth = wk_min(call->slice, depth - k);
                job.accumulates = first + k > 0;
                wk_multiply_rows(&job, &(row_matrix){weights + column * stride + k, stride, pitch},
                                 wk_min(TILE_ROWS, weight.columns - column));
            }
        }
    }
}

static void multiply_task(void *context, int64_t index, int worker) {
    const swapped_call *call = context;
    const int which = find_product(call->ends, &index);
    const wk_product *product = &call->products[which];
    const wk_kernel_operands *operands = &call->operands[which];
    const int64_t rows = wk_product_rows(product), pitch = padded_rows(product), column = index * call->width;
    const weight_block block = {0, 0, product->channels, column,
                                wk_min(call->width, product->columns - column)};
    float *sums = wk_worker_scratch(call->workspace, worker), *by_row = sums + TASK_COLUMNS * pitch;
    sum_block(sums, call, block_matrix(product, operands->second, &block));
    wk_copy_matrix(by_row, TASK_COLUMNS, sums, rows, block.columns, 1, pitch);
    const tile_job job = block_job(product, &block, (block_panels){0}, operands->result, &operands->epilogue);
    for (int64_t row = 0; row < rows; row++)
        wk_deliver_row(&job, by_row + row * TASK_COLUMNS, row * product->result.pixel, 0);
    wk_activate(job.epilogue, job.result + job.first, rows, block.columns, product->result.pixel);
}

static bool has_source_of(const swapped_call *call, int which) {
    const wk_product *first = call->products, *other = first + which;
    return call->operands[which].first == call->operands->first && other->channels == first->channels &&
           wk_product_rows(other) == wk_product_rows(first) &&
           !memcmp(&other->source, &first->source, sizeof first->source);
}

static void run_swapped(int count, const wk_product *products, const wk_kernel_operands *operands,
                        const wk_workspace *workspace) {
    for (int first = 0, taken; first < count; first += taken) {
        const wk_product *product = products + first;
        const bool is_narrow = product->columns < 4 * TASK_COLUMNS * (int64_t)workspace->target.threads;
        swapped_call call = {product, operands + first, workspace, slice_channels(product),
                             .width = TASK_COLUMNS >> is_narrow};
        int64_t tasks = 0;
        for (taken = 0; first + taken < count && has_source_of(&call, taken); taken++)
            call.ends[taken] = tasks += wk_ceil_div(product[taken].columns, call.width);
        wk_parallel(workspace->team,
                    wk_ceil_div(wk_product_rows(product), TILE_COLUMNS) *
                        wk_ceil_div(product->channels, call.slice),
                    pack_task, &call);
        wk_parallel(workspace->team, tasks, multiply_task, &call);
    }
}

const product_method wk_swapped_method = {swapped_suits, NULL, NULL, swapped_scratch, run_swapped};
