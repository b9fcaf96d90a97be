/* The steps of Winograd's method that touch the weights. */
#include "kernels/isa/tiles.h"
#include "kernels/isa/winograd_steps.h"
#include "kernels/isa/winograd_transforms.h"

WK_INLINE void transform_weight_row(int row, const float *first_tap, int64_t tap_stride, int64_t channels,
                                    int64_t width, float *to, int64_t position_floats) {
    for (int64_t channel = 0; channel < channels; channel++, first_tap += 9 * width, to += width) {
        WK_UNROLL for (int64_t column = 0; column < TILE_COLUMNS; column += LANES) {
            if (column == width) break;
            vec halfway[3], in[3], out[6];
            WK_UNROLL for (int x = 0; x < 3; x++) {
                WK_UNROLL for (int y = 0; y < 3; y++) in[y] =
                    vec_load(first_tap + (y * 3 + x) * tap_stride + column);
                winograd_weight(in, out);
                halfway[x] = out[row];
            }
            winograd_weight(halfway, out);
            WK_UNROLL for (int x = 0; x < 6; x++) vec_store(to + x * position_floats + column, out[x]);
        }
    }
}

void wk_transform_weights(const winograd_problem *problem, const weight_block *block, const float *panel,
                          int row, float *weights) {
    int64_t width = wk_round_up(block->columns, LANES);
    int64_t first = weight_tap(problem->product, 0) * width,
            stride = weight_tap(problem->product, 1) * width - first;
    WK_UNROLL for (int constant = 0; constant < 6; constant++) {
        if (row == constant)
            transform_weight_row(constant, panel + first, stride, block->channels, width, weights,
                                 problem->weight_position_floats);
    }
}

void wk_multiply_positions(const winograd_problem *problem, const patch_batch *batch,
                           const weight_block *block, int row, const float *sources, const float *weights,
                           float *sums, prefetcher *ahead) {
    int64_t width = wk_round_up(block->columns, LANES), position = 6 * (int64_t)row;
    sources += (block->channel / problem->slice * POSITIONS + position) * problem->source_position_floats;
    row_matrix slots = spaced_rows(sources, problem->slot_floats, TILE_COLUMNS);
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
        job.panels += problem->weight_position_floats;
    }
    *ahead = job.ahead;
}
