/* Products with the transpose of a quantized weight. Its scales then change along the sums, so they are no
 * integer sums: a task widens a few runs of a few strips at a time, to the floats that `dequantize` gives. */
#include "kernels/gemm/isa/blocks.h"
#include "kernels/weights/isa/strips.h"

enum {
    SLICE = 16 * WK_STRIP_COLUMNS, /* of the weight's columns; it decides the bits */
    TASK_ROWS = 44 * TILE_ROWS,
    TASK_CHANNELS = 4 * WK_RUN,
    SLICE_PITCH = SLICE + WK_LINE_FLOATS,
};

typedef struct {
    const wk_quantized_product *product;
    const wk_kernel_operands *operands;
    const wk_workspace *workspace;
    int64_t row_parts, channel_parts;
} gradient_call;

static strip_cursor run_at(wk_format format, const char *strip, int64_t index) {
    const int64_t blocks = wk_has_short_blocks(format) ? index / WK_BLOCK_RUNS : 0,
                  header = wk_block_header_bytes(format), run = wk_strip_run_bytes(format);
    return (strip_cursor){strip + blocks * (header + WK_BLOCK_RUNS * run),
                          strip + (blocks + 1) * header + index * run, index};
}

/* Writes vector `v` of the run's columns as rows of panels, from the panels' channel `channel` on. */
static void widen_run(float *to, int64_t channel, wk_format format, const char *weight, strip_cursor at,
                      int64_t v) {
    const wk_scaling scaling = wk_formats[format].scaling;
    const vec factor = scaling == WK_BY_COLUMN ? load_halves(WK_BF16, at.block, v) : vec_splat(1);
    const vec minimum = scaling == WK_WITH_MINIMUM ? load_minimum(at.block, at.run, v) : vec_zero();
    for (int64_t i = 0; i < RUN_VECTORS; i++, channel += LANES) {
        const vec scale = load_scale(format, at.block, at.run, 2 * i / RUN_VECTORS, v) * factor;
        vec square[LANES];
        WK_UNROLL for (int quad = 0; quad < LANES / 4; quad++) {
            const uvec bytes = load_quad(format, at.run, (int)i * LANES / 4 + quad, v);
            WK_UNROLL for (int k = 0; k < 4; k++) square[4 * quad + k] =
                __builtin_convertvector((ivec)(bytes >> 8 * k & 255) - zero_of(format), vec) * scale -
                minimum;
        }
        vec_transpose(square);
        float *rows = to + channel / TILE_COLUMNS * SLICE * TILE_COLUMNS + channel % TILE_COLUMNS;
        WK_UNROLL for (int64_t lane = 0; lane < LANES; lane++)
            vec_store(rows + lane * TILE_COLUMNS, square[lane]);
        if (scaling != WK_BY_COLUMN) continue;
        const channel_run *channels = (const channel_run *)weight + at.index;
        const vec spreads = load_halves(WK_BF16, channels->spreads, i),
                  centres = load_halves(WK_BF16, channels->centres, i);
        for (int lane = 0; lane < LANES; lane++, rows += TILE_COLUMNS)
            if (factor[lane] != 0) vec_store(rows, vec_load(rows) * spreads + centres);
    }
}

/* Of the columns from `first` to `end`. */
static void widen_slice(float *to, wk_weight_type type, const char *weight, int64_t first, int64_t end,
                        int64_t first_run, int64_t runs) {
    for (int64_t column = first; column < end; column += WK_STRIP_COLUMNS) {
        strip_cursor at =
            run_at(type.format, weight + wk_strip_offset(type, column / WK_STRIP_COLUMNS), first_run);
        for (int64_t run = 0; run < runs; run++, next_run(type.format, &at))
            for (int64_t v = 0; v < STRIP_VECTORS; v++)
                widen_run(to + (column - first + v * LANES) * TILE_COLUMNS, run * WK_RUN, type.format, weight,
                          at, v);
    }
}

/* The panels, the sums, and a slice of the gradient, whose own rows may compete for a few sets of the cache.
 */
static wk_scratch gradient_scratch(const wk_quantized_product *product) {
    const int64_t floats =
        (int64_t)SLICE * TASK_CHANNELS + wk_min(product->rows, TASK_ROWS) * (TASK_CHANNELS + SLICE_PITCH);
    return (wk_scratch){0, sizeof(float) * (size_t)floats};
}

static void run_task(void *context, int64_t index, int worker) {
    const gradient_call *call = context;
    const wk_weight_type type = call->product->type;
    const int64_t down = call->row_parts, across = call->channel_parts, all_rows = call->product->rows;
    const int64_t item = index / across / down, band = index / across % down, part = index % across;
    const int64_t top = all_rows * band / down, rows = all_rows * (band + 1) / down - top;
    const int64_t first_run = wk_run_count(type) * part / across,
                  runs = wk_run_count(type) * (part + 1) / across - first_run;
    const int64_t channels = wk_min(runs * WK_RUN, type.channels - first_run * WK_RUN);
    const char *weight = (const char *)call->operands->second + item * wk_weight_bytes(type);
    const float *gradient = call->operands->first + (item * all_rows + top) * type.columns;
    float *panels = wk_worker_scratch(call->workspace, worker),
          *sums = panels + (int64_t)SLICE * TASK_CHANNELS, *slice = sums + rows * TASK_CHANNELS;
    for (int64_t first = 0; first < type.columns; first += SLICE) {
        const int64_t depth = wk_min(SLICE, type.columns - first);
        widen_slice(panels, type, weight, first, first + depth, first_run, runs);
        wk_copy_matrix(slice, SLICE_PITCH, gradient + first, rows, depth, type.columns, 1);
        wk_multiply_block((product_block){sums, rows, channels, TASK_CHANNELS, first > 0},
                          (left_factor){slice, SLICE_PITCH, 1},
                          (right_factor){panels, SLICE * TILE_COLUMNS, TILE_COLUMNS}, depth);
    }
    float *result = call->operands->result + (item * all_rows + top) * type.channels + first_run * WK_RUN;
    for (int64_t row = 0; row < rows; row++)
        memcpy(result + row * type.channels, sums + row * TASK_CHANNELS, sizeof(float) * (size_t)channels);
}

/* Narrow tasks cost less than short ones, which each widen the same weights. */
static void multiply(const wk_quantized_product *product, const wk_kernel_operands *operands,
                     const wk_workspace *workspace) {
    const int64_t threads = workspace->target.threads, runs = wk_run_count(product->type);
    gradient_call call = {product, operands, workspace, wk_ceil_div(product->rows, TASK_ROWS), 0};
    const int64_t wanted = wk_ceil_div(threads, product->batch * call.row_parts);
    call.channel_parts = wk_min(runs, wk_round_up(wk_ceil_div(runs, TASK_CHANNELS / WK_RUN), wanted));
    call.row_parts = wk_max(call.row_parts, wk_min(threads / (product->batch * call.channel_parts),
                                                   product->rows / (4 * (int64_t)TILE_ROWS)));
    wk_parallel(workspace->team, product->batch * call.row_parts * call.channel_parts, run_task, &call);
}

const wk_input_grad_kernel WK_PER_ISA(wk_quantized_input_grad) = {gradient_scratch, multiply};
