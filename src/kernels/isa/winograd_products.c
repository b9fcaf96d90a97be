/* The steps of Winograd's method that touch the weights. */
#include "kernels/isa/finish.h"
#include "kernels/isa/winograd_steps.h"
#include "kernels/isa/winograd_transforms.h"

WK_INLINE void transform_weight_row(int row, const float *first_tap, int64_t tap_stride, int64_t count,
                                    float *to) {
    for (int64_t i = 0; i < count; i += LANES) {
        vec halfway[3], in[3], out[6];
        WK_UNROLL for (int x = 0; x < 3; x++) {
            WK_UNROLL for (int y = 0; y < 3; y++) in[y] = vec_load(first_tap + (y * 3 + x) * tap_stride + i);
            winograd_weight(in, out);
            halfway[x] = out[row];
        }
        winograd_weight(halfway, out);
        WK_UNROLL for (int x = 0; x < 6; x++) vec_store(to + x * count + i, out[x]);
    }
}

void wk_transform_weights(const wk_product *product, const weight_block *block, const float *panel, int row,
                          float *weights) {
    int64_t count = block->channels * wk_round_up(block->columns, LANES);
    int64_t first = weight_tap(product, 0) * count, stride = weight_tap(product, 1) * count - first;
    WK_UNROLL for (int constant = 0; constant < 6; constant++) {
        if (row == constant) transform_weight_row(constant, panel + first, stride, count, weights);
    }
}

typedef struct {
    int64_t depth, slot_floats;
    bool accumulates;
    prefetcher ahead;
} position_job;

/* `tiles` tiles, one under another. */
WK_INLINE void multiply_slots(int rows, int vectors, position_job *job, const float *sources,
                              const float *weights, float *to, int64_t tiles) {
    const int64_t slot_offsets[TILE_ROWS] = {
        0, TILE_COLUMNS, 2 * TILE_COLUMNS, 3 * TILE_COLUMNS, 4 * TILE_COLUMNS, 5 * TILE_COLUMNS};
    prefetcher ahead = job->ahead;
    for (; tiles > 0; tiles--, sources += rows * job->slot_floats, to += rows * TILE_COLUMNS) {
        const float *slots[TILE_ROWS];
        vec sums[TILE_ROWS * TILE_VECTORS];
        WK_UNROLL for (int r = 0; r < rows; r++) slots[r] = sources + r * job->slot_floats;
        WK_UNROLL for (int i = 0; i < rows * vectors; i++) sums[i] = vec_zero();
        tile_accumulate(rows, vectors, sums, slots, weights, job->depth, &ahead);
        sum_places at = {rows, vectors, LANES, .offsets = slot_offsets};
        if (job->accumulates) add_elements(sums, to, at);
        store_elements(sums, to, at);
    }
    job->ahead = ahead;
}

#define DEFINE(rows, vectors)                                                                                \
    static void multiply_##rows##x##vectors(position_job *job, const float *sources, const float *weights,   \
                                            float *to, int64_t tiles) {                                      \
        multiply_slots(rows, vectors, job, sources, weights, to, tiles);                                     \
    }
FOR_TILE_SHAPES(DEFINE)

#define ENTRY(rows, vectors) [(vectors) - 1][(rows) - 1] = multiply_##rows##x##vectors,
static void (*const multipliers[TILE_VECTORS][TILE_ROWS])(position_job *, const float *, const float *,
                                                          float *, int64_t) = {FOR_TILE_SHAPES(ENTRY)};

void wk_multiply_positions(const winograd_problem *problem, const patch_batch *batch,
                           const weight_block *block, int row, const float *sources, const float *weights,
                           float *sums, prefetcher *ahead) {
    int64_t vectors = wk_ceil_div(block->columns, LANES);
    position_job job = {block->channels, problem->slot_floats, block->channel > 0, *ahead};
    sources +=
        (block->channel / problem->slice * POSITIONS + 6 * (int64_t)row) * problem->source_position_floats;
    sums += 6 * problem->sum_position_floats * row;
    for (int x = 0; x < 6; x++) {
        int64_t count = batch->rows[position_kind(row)][position_kind(x)];
        for (int64_t slot = 0; slot < count;) {
            int rows = next_tile_rows(count - slot);
            int64_t tiles = 1;
            while (slot + tiles * rows < count && next_tile_rows(count - slot - tiles * rows) == rows)
                tiles++;
            multipliers[vectors - 1][rows - 1](&job, sources + slot * job.slot_floats, weights,
                                               sums + slot * TILE_COLUMNS, tiles);
            slot += tiles * rows;
        }
        sources += problem->source_position_floats;
        weights += block->channels * vectors * LANES;
        sums += problem->sum_position_floats;
    }
    *ahead = job.ahead;
}
