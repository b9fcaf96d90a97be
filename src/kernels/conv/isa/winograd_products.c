/* The steps of Winograd's method that touch the weights. */
#include "kernels/conv/isa/winograd_steps.h"
#include "kernels/conv/isa/winograd_transforms.h"
#include "kernels/gemm/isa/tiles.h"

WK_INLINE void transform_weight(int row, const float *taps, int64_t width, float *to) {
    vec halfway[3], in[3], out[6];
    WK_UNROLL for (int x = 0; x < 3; x++) {
        WK_UNROLL for (int y = 0; y < 3; y++) in[y] = vec_load(taps + (y * 3 + x) * width);
        winograd_weight(in, out);
        halfway[x] = out[row];
    }
    winograd_weight(halfway, out);
    WK_UNROLL for (int64_t x = 0; x < 6; x++) vec_store(to + x * WEIGHT_POSITION_FLOATS, out[x]);
}

WK_INLINE void transform_panel(int row, const float *panel, int64_t channels, int64_t width, float *to,
                               prefetcher *ahead) {
    for (int64_t channel = 0; channel < channels; channel++, panel += 9 * width, to += width) {
        prefetch_step(ahead);
        WK_UNROLL for (int64_t column = 0; column < TILE_COLUMNS; column += LANES) {
            if (column < width) transform_weight(row, panel + column, width, to + column);
        }
    }
}

void wk_transform_weights(const weight_block *block, const float *panel, int row, float *weights,
                          prefetcher *ahead) {
    int64_t width = wk_round_up(block->columns, LANES);
    prefetcher walk = *ahead;
    WK_UNROLL for (int constant = 0; constant < 6; constant++) {
        if (row != constant) continue;
        if (width == TILE_COLUMNS)
            transform_panel(constant, panel, block->channels, TILE_COLUMNS, weights, &walk);
        else
            transform_panel(constant, panel, block->channels, width, weights, &walk);
    }
    *ahead = walk;
}

void wk_multiply_positions(const winograd_problem *problem, const patch_batch *batch,
                           const weight_block *block, int row, const float *sources, const float *weights,
                           float *sums, prefetcher *ahead) {
    int64_t width = wk_round_up(block->columns, LANES), position = 6 * (int64_t)row;
    sources += (block->channel / problem->slice * POSITIONS + position) * problem->source_position_floats;
    row_matrix slots = {sources, problem->slot_floats, TILE_COLUMNS};
    tile_job job = {.panels = weights,
                    .columns = width,
                    .depth = block->channels,
                    .result = sums,
                    .accumulates = block->channel > 0,
                    .ahead = *ahead};
    for (int x = 0; x < 6; x++) {
        job.first = (position + x) * problem->sum_position_floats;
        wk_multiply_rows(&job, &slots, batch->rows[position_kind(row)][position_kind(x)]);
        slots.source += problem->source_position_floats;
        job.panels += WEIGHT_POSITION_FLOATS;
    }
    *ahead = job.ahead;
}
