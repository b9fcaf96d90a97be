#include "kernels/isa/tiles.h"
#include "kernels/isa/finish.h"

WK_INLINE void deliver(const tile_job *job, vec *sums, sum_places at) {
    if (job->accumulates) add_elements(sums, job->result, at);
    if (job->epilogue) finish_sums(sums, job->epilogue, at);
    store_elements(sums, job->result, at);
}

/* For a panel that ends within a vector. */
static __attribute__((noinline)) void deliver_ragged(const tile_job *job, const pixel_tile *tile,
                                                     const vec *sums, int64_t first_column) {
    for (int r = 0; r < tile->rows; r++) {
        for (int64_t column = first_column; column < job->columns; column += LANES) {
            vec sum = *sums++;
            int lanes = (int)wk_min(LANES, job->columns - column);
            deliver(job, &sum,
                    (sum_places){1, 1, lanes, job->channel + column, job->first + column, &tile->offsets[r]});
        }
    }
}

/* The panels from `column` to `end`, each `vectors` wide. */
WK_INLINE void multiply_panels(int rows, int vectors, tile_job *job, const pixel_tile *tile, int64_t column,
                               int64_t end) {
    const int64_t width = (int64_t)vectors * LANES, depth = job->depth;
    for (; column < end; column += width) {
        const float *panel = job->panels + column * job->taps * depth;
        WK_UNROLL for (int r = 0; r < rows; r++) {
            int64_t element = job->first + column + tile->offsets[r];
            WK_UNROLL for (int64_t line = 0; line < width; line += LINE_FLOATS) {
                __builtin_prefetch(job->result + element + line, 1);
                if (job->epilogue && job->epilogue->residual)
                    __builtin_prefetch(job->epilogue->residual + element + line);
            }
        }
        vec sums[TILE_ROWS * TILE_VECTORS];
        WK_UNROLL for (int i = 0; i < rows * vectors; i++) sums[i] = vec_zero();
        prefetcher ahead = job->ahead;
        for (const tile_tap *tap = tile->taps; tap < tile->taps + tile->tap_count; tap++) {
            const float *sources[TILE_ROWS];
            WK_UNROLL for (int r = 0; r < rows; r++) sources[r] = tap->rows[r] + job->source_offset;
            tile_accumulate(rows, vectors, sums, sources, panel + tap->tap * depth * width, depth, &ahead);
        }
        job->ahead = ahead;
        if (column + width <= job->columns) {
            deliver(job, sums,
                    (sum_places){rows, vectors, LANES, job->channel + column, job->first + column,
                                 tile->offsets});
        } else {
            vec spilled[TILE_ROWS * TILE_VECTORS];
            WK_UNROLL for (int i = 0; i < rows * vectors; i++) spilled[i] = sums[i];
            deliver_ragged(job, tile, spilled, column);
        }
    }
}

#define DEFINE(rows, vectors)                                                                                \
    static void multiply_##rows##x##vectors(tile_job *job, const pixel_tile *tile, int64_t column,           \
                                            int64_t end) {                                                   \
        multiply_panels(rows, vectors, job, tile, column, end);                                              \
    }
FOR_TILE_SHAPES(DEFINE)

#define ENTRY(rows, vectors) [(vectors) - 1][(rows) - 1] = multiply_##rows##x##vectors,
static void (*const multipliers[TILE_VECTORS][TILE_ROWS])(tile_job *, const pixel_tile *, int64_t,
                                                          int64_t) = {FOR_TILE_SHAPES(ENTRY)};

static void activate(const tile_job *job, const pixel_tile *tile) {
    float *result = job->result + job->first;
    if (tile->offsets[tile->rows - 1] - tile->offsets[0] == (tile->rows - 1) * job->columns) {
        job->epilogue->activation(result + tile->offsets[0], tile->rows * job->columns);
        return;
    }
    for (int r = 0; r < tile->rows; r++) job->epilogue->activation(result + tile->offsets[r], job->columns);
}

void wk_multiply_tiles(tile_job *job, const pixel_tile *tiles, int64_t count) {
    int64_t padded = wk_round_up(job->columns, LANES), whole = padded / TILE_COLUMNS * TILE_COLUMNS;
    for (const pixel_tile *tile = tiles; tile < tiles + count; tile++) {
        if (tile->tap_count == 0 && job->accumulates && !job->epilogue) continue;
        if (whole > 0) multipliers[TILE_VECTORS - 1][tile->rows - 1](job, tile, 0, whole);
        if (whole < padded)
            multipliers[(padded - whole) / LANES - 1][tile->rows - 1](job, tile, whole, padded);
        if (job->epilogue && job->epilogue->activation) activate(job, tile);
    }
}
