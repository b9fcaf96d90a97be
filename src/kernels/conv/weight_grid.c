#include "kernels/conv/weight_grid.h"

wk_weight_grid wk_new_weight_grid(const wk_conv *conv, wk_isa isa) {
    int64_t merged = wk_max(WK_LINE_FLOATS * conv->groups / wk_max(conv->in_channels, conv->out_channels), 1);
    while (conv->groups % merged != 0) merged--;
    const int64_t groups = conv->groups / merged;
    return (wk_weight_grid){
        .conv = conv,
        .kernels = wk_outer_product(isa),
        .merged = merged,
        .groups = groups,
        .taps = conv->kernel[0] * conv->kernel[1],
        .in_channels = conv->in_channels / groups,
        .out_channels = conv->out_channels / groups,
    };
}

wk_weight_block wk_block_at(const wk_weight_grid *grid, int64_t index) {
    const int64_t row = index / wk_in_blocks(grid), group = row / wk_out_blocks(grid);
    const int64_t in = index % wk_in_blocks(grid) * grid->in_count,
                  out = row % wk_out_blocks(grid) * grid->out_count;
    return (wk_weight_block){group * grid->out_channels + out,
                             wk_min(grid->out_count, grid->out_channels - out), in,
                             wk_min(grid->in_count, grid->in_channels - in)};
}

/* Whether threads that take equal tasks idle for a tenth of the time at most. */
static bool shares_evenly(int64_t tasks, int threads) {
    return wk_round_up(tasks, threads) * 10 <= tasks * 11;
}

void wk_narrow_blocks(wk_weight_grid *grid, int threads) {
    const int64_t width = grid->kernels->panel_width;
    while (grid->out_count > width && !shares_evenly(wk_blocks(grid) * grid->slices, threads))
        grid->out_count = wk_even_part(grid->out_channels, grid->out_count - width, width);
}

size_t wk_slices_bytes(const wk_weight_grid *grid) {
    return grid->slices == 1
               ? 0
               : sizeof(float) * (size_t)(grid->slices * wk_blocks(grid) * wk_block_floats(grid));
}

float *wk_slice_sums(const wk_weight_grid *grid, const wk_workspace *workspace, int64_t slice,
                     int64_t block) {
    return (float *)workspace->shared + (slice * wk_blocks(grid) + block) * wk_block_floats(grid);
}

/* Writes one output channel of merged groups, from the input channels of its own group. */
static void write_own_inputs(const wk_weight_grid *grid, const wk_weight_block *block, int64_t output,
                             const float *column, float *weight) {
    const int64_t *strides = grid->conv->weight_strides, kernel = grid->conv->kernel[1],
                  width = grid->kernels->panel_width;
    const int64_t inputs = grid->in_channels / grid->merged, outputs = grid->out_channels / grid->merged;
    const int64_t own = output % grid->out_channels / outputs * inputs;
    const int64_t end = wk_min(own + inputs, block->in_channel + block->in_count);
    for (int64_t input = wk_max(own, block->in_channel); input < end; input++) {
        float *to = weight + output * strides[0] + (input - own) * strides[1];
        for (int64_t tap = 0; tap < grid->taps; tap++)
            to[tap / kernel * strides[2] + tap % kernel * strides[3]] =
                column[(tap * block->in_count + input - block->in_channel) * width];
    }
}

void wk_write_block(const wk_weight_grid *grid, const wk_weight_block *block, const float *sums,
                    float *weight) {
    if (grid->merged == 1) {
        grid->kernels->write(grid->conv, block, sums, false, weight);
        return;
    }
    const int64_t width = grid->kernels->panel_width, rows = wk_padded_rows(block->in_count * grid->taps);
    for (int64_t column = 0; column < block->out_count; column++)
        write_own_inputs(grid, block, block->out_channel + column,
                         sums + column / width * rows * width + column % width, weight);
}

typedef struct {
    const wk_weight_grid *grid;
    const wk_workspace *workspace;
    float *weight;
} finishing;

/* Adds up the slices of one panel of one block. */
static void finish_panel(void *context, int64_t task, int worker) {
    (void)worker;
    const finishing *run = context;
    const wk_weight_grid *grid = run->grid;
    const int64_t width = grid->kernels->panel_width, panels = grid->out_count / width,
                  column = task % panels * width;
    wk_weight_block block = wk_block_at(grid, task / panels);
    if (column >= block.out_count) return;
    block.out_channel += column;
    block.out_count = wk_min(width, block.out_count - column);
    const int64_t rows = wk_padded_rows(block.in_count * grid->taps);
    float *sums = wk_slice_sums(grid, run->workspace, 0, task / panels) + column * rows;
    grid->kernels->add_up(sums, grid->slices, wk_blocks(grid) * wk_block_floats(grid), rows, block.out_count);
    wk_write_block(grid, &block, sums, run->weight);
}

void wk_write_slices(const wk_weight_grid *grid, const wk_workspace *workspace, float *weight) {
    if (grid->slices == 1) return;
    wk_parallel(workspace->team, wk_blocks(grid) * grid->out_count / grid->kernels->panel_width, finish_panel,
                &(finishing){grid, workspace, weight});
}

void wk_list_block_lines(const wk_weight_grid *grid, const wk_weight_block *block, const float *weight,
                         wk_line_list *lines) {
    if (grid->slices > 1 || grid->merged > 1 || block->out_count == 0) return;
    const int64_t *strides = grid->conv->weight_strides, *kernel = grid->conv->kernel;
    weight += block->out_channel * strides[0] + block->in_channel * strides[1];
    if (strides[1] == grid->taps) {
        wk_list_lines(lines, weight, block->out_count, block->in_count * grid->taps, strides[0]);
    } else if (strides[1] == 1) {
        for (int64_t y = 0; y < kernel[0]; y++)
            for (int64_t x = 0; x < kernel[1]; x++)
                wk_list_lines(lines, weight + y * strides[2] + x * strides[3], block->out_count,
                              block->in_count, strides[0]);
    }
}
