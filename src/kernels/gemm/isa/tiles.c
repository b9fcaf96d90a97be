#include "kernels/gemm/isa/tiles.h"
#include "kernels/amx/isa/amx.h"
#include "kernels/math/vec_math.h"
#include "kernels/vec/finish.h"

WK_INLINE void deliver(const tile_job *job, vec *sums, sum_places at) {
    float *result = job->result;
    if (job->accumulates) add_elements(sums, result, at);
    if (job->epilogue) finish_sums(sums, job->epilogue, at);
    store_elements(sums, result, at);
}

__attribute__((noinline)) void wk_deliver_row(const tile_job *job, const float *sums, int64_t offset,
                                              int64_t column) {
    for (; column < job->columns; column += LANES, sums += LANES) {
        vec sum = vec_load(sums);
        int lanes = (int)wk_min(LANES, job->columns - column);
        deliver(job, &sum,
                (sum_places){1, 1, lanes, job->channel + column, job->first + column, .offsets = &offset});
    }
}

/* Asks for what deliver will touch in the next tile, `lead` elements on. */
WK_INLINE void start_tile(const tile_job *job, vec *sums, sum_places at, int64_t lead) {
    at.first += lead;
    prefetch_elements(job->result, at, true);
    if (job->epilogue && job->epilogue->residual) prefetch_elements(job->epilogue->residual, at, false);
    WK_UNROLL for (int i = 0; i < at.rows * at.vectors; i++) sums[i] = vec_zero();
}

WK_INLINE void end_tile(const tile_job *job, vec *sums, sum_places at, int64_t column) {
    int64_t width = (int64_t)at.vectors * LANES;
    if (__builtin_expect(column + width <= job->columns, 1)) {
        deliver(job, sums, at);
        return;
    }
    at.lanes = (int)(job->columns - column - width) + LANES;
    if (at.lanes >= LANES) __builtin_unreachable();
    deliver(job, sums, at);
}

/* The panels from `column` to `end`, each `vectors` wide. */
WK_INLINE void multiply_windows(bool pairs, int rows, int vectors, tile_job *job, const pixel_tile *tile,
                                int64_t column, int64_t end) {
    const int64_t width = (int64_t)vectors * LANES, depth = job->depth,
                  shift = job->source_offset + tile->shift;
    const tile_tap *last = tile->taps + tile->tap_count - (job->skips_idle_taps ? tile->idle_taps : 0);
    prefetcher ahead = job->ahead;
    for (; column < end; column += width) {
        const float *panel = job->panels + column * job->taps * job->tap_rows;
        sum_places at = {
            rows, vectors, LANES, job->channel + column, job->first + column, .offsets = tile->offsets};
        vec sums[TILE_ROWS * TILE_VECTORS];
        start_tile(job, sums, at, job->lead);
        for (const tile_tap *tap = tile->taps; tap < last; tap++) {
            const float *sources[TILE_ROWS];
            WK_UNROLL for (int r = 0; r < rows; r++) sources[r] = tap->rows[r] + shift;
            tile_accumulate(pairs, rows, vectors, sums, sources, panel + tap->tap * job->tap_rows * width,
                            depth, &ahead);
        }
        /* Left to itself, the compiler computes each address before the sums and keeps it on the stack. */
        __asm__("" : "+r"(at.first), "+r"(at.offsets));
        end_tile(job, sums, at, column);
    }
    job->ahead = ahead;
}

/* As multiply_windows, for rows `row` to `row_end`, a whole number of tiles. */
WK_INLINE void multiply_rows(bool pairs, int rows, int vectors, tile_job *job, const row_matrix *matrix,
                             int64_t row, int64_t row_end, int64_t first, int64_t end) {
    const int64_t width = (int64_t)vectors * LANES, depth = job->depth;
    for (; row < row_end; row += rows) {
        const float *sources[TILE_ROWS], *panel = job->panels + first * depth;
        WK_UNROLL for (int r = 0; r < rows; r++) sources[r] =
            matrix->source + (row + r) * matrix->source_stride;
        int64_t lead = row + rows < row_end ? rows * matrix->result_stride : job->lead;
        for (int64_t column = first; column < end; column += width, panel += width * depth) {
            sum_places at = {rows,
                             vectors,
                             LANES,
                             job->channel + column,
                             job->first + row * matrix->result_stride + column,
                             .is_spaced = true,
                             .pitch = matrix->result_stride};
            vec sums[TILE_ROWS * TILE_VECTORS];
            start_tile(job, sums, at, lead);
            tile_accumulate(pairs, rows, vectors, sums, sources, panel, depth, &job->ahead);
            __asm__("" : "+r"(at.first), "+r"(at.pitch));
            end_tile(job, sums, at, column);
        }
    }
}

#define DEFINE(name, pairs, rows, vectors)                                                                   \
    static void name##_windows_##rows##x##vectors(tile_job *job, const pixel_tile *tile, int64_t column,     \
                                                  int64_t end) {                                             \
        multiply_windows(pairs, rows, vectors, job, tile, column, end);                                      \
    }                                                                                                        \
    static void name##_rows_##rows##x##vectors(tile_job *job, const row_matrix *matrix, int64_t row,         \
                                               int64_t row_end, int64_t column, int64_t end) {               \
        multiply_rows(pairs, rows, vectors, job, matrix, row, row_end, column, end);                         \
    }
#define ENTRY(name, rows, vectors)                                                                           \
    [(vectors) - 1][(rows) - 1] = {name##_windows_##rows##x##vectors, name##_rows_##rows##x##vectors},

typedef struct {
    void (*windows)(tile_job *, const pixel_tile *, int64_t, int64_t);
    void (*rows)(tile_job *, const row_matrix *, int64_t, int64_t, int64_t, int64_t);
} tile_shape;

#define DEFINE_FLOATS(rows, vectors) DEFINE(float, false, rows, vectors)
#define FLOATS_ENTRY(rows, vectors) ENTRY(float, rows, vectors)
FOR_TILE_SHAPES(DEFINE_FLOATS)
static const tile_shape float_shapes[TILE_VECTORS][TILE_ROWS] = {FOR_TILE_SHAPES(FLOATS_ENTRY)};

#ifdef HAS_PAIR_PRODUCTS
#define DEFINE_PAIRS(rows, vectors) DEFINE(pair, true, rows, vectors)
#define PAIRS_ENTRY(rows, vectors) ENTRY(pair, rows, vectors)
FOR_TILE_SHAPES(DEFINE_PAIRS)
static const tile_shape pair_shapes[TILE_VECTORS][TILE_ROWS] = {FOR_TILE_SHAPES(PAIRS_ENTRY)};
#endif

static const tile_shape *shape_of(const tile_job *job, int rows, int64_t columns) {
#ifdef HAS_PAIR_PRODUCTS
    if (job->pairs) return &pair_shapes[columns / LANES - 1][rows - 1];
#endif
    (void)job;
    return &float_shapes[columns / LANES - 1][rows - 1];
}

static bool activates(const tile_job *job) { return job->epilogue && job->epilogue->activation; }

void wk_activate_tile(const tile_job *job, const pixel_tile *tile) {
    const int64_t *offsets = tile->offsets;
    for (int row = 0, run; activates(job) && row < tile->rows; row += run) {
        int64_t pitch = row + 1 < tile->rows ? offsets[row + 1] - offsets[row] : 0;
        for (run = 1; row + run < tile->rows && offsets[row + run] == offsets[row] + run * pitch;) run++;
        wk_activate(job->epilogue, job->result + job->first + offsets[row], run, job->columns, pitch);
    }
}

/* Narrow tiles wait for their activation until this many results repay its start. */
enum { ACTIVATED_FLOATS = 1536 };

/* Evenly spaced pixels of the result. */
typedef struct {
    int64_t first, pitch, rows;
} pixel_run;

/* Whether the tile's pixels follow those of `run` at the same pitch. If so they join it. */
static bool continues(pixel_run *run, const pixel_tile *tile) {
    if (run->rows == 0)
        *run = (pixel_run){tile->offsets[0], tile->rows > 1 ? tile->offsets[1] - tile->offsets[0] : 0, 0};
    for (int row = 0; row < tile->rows; row++)
        if (tile->offsets[row] != run->first + (run->rows + row) * run->pitch) return false;
    run->rows += tile->rows;
    return true;
}

static void activate_run(const tile_job *job, pixel_run *run) {
    if (run->rows)
        wk_activate(job->epilogue, job->result + job->first + run->first, run->rows, job->columns,
                    run->pitch);
    run->rows = 0;
}

void wk_multiply_tiles(tile_job *job, const pixel_tile *tiles, int64_t count) {
    if (job->pairs && wk_amx()) {
        wk_amx()->multiply_tiles(job, tiles, count);
        return;
    }
    int64_t padded = wk_round_up(job->columns, LANES), whole = padded / TILE_COLUMNS * TILE_COLUMNS;
    pixel_run waiting = {0};
    for (const pixel_tile *tile = tiles; tile < tiles + count; tile++) {
        if (tile->tap_count == 0 && job->accumulates && !job->epilogue) continue;
        job->lead = tile + 1 < tiles + count ? tile[1].offsets[0] - tile->offsets[0] : 0;
        if (whole > 0) shape_of(job, tile->rows, TILE_COLUMNS)->windows(job, tile, 0, whole);
        if (whole < padded) shape_of(job, tile->rows, padded - whole)->windows(job, tile, whole, padded);
        if (!activates(job)) continue;
        if (!continues(&waiting, tile)) wk_activate_tile(job, tile), activate_run(job, &waiting);
        if (waiting.rows * job->columns >= ACTIVATED_FLOATS) activate_run(job, &waiting);
    }
    activate_run(job, &waiting);
}

void wk_multiply_unpadded(tile_job *job, const pixel_tile *tiles, int64_t count, const float *zeros,
                          tile_tap *spare) {
    for (const pixel_tile *tile = tiles; tile < tiles + count; tile++) {
        for (int row = 0; row < tile->rows; row++) {
            pixel_tile alone = unpadded_row(tile, row, zeros, spare);
            wk_multiply_tiles(job, &alone, 1);
        }
    }
}

bool wk_weights_are_finite(const tile_job *job) {
    /* Only an exponent of all ones carries into the sign. */
    const uint32_t exponents = job->pairs ? 0x7f807f80 : 0x7f800000, ones = exponents & ~(exponents << 1);
    uvec carries = {0};
    for (int64_t column = 0; column < job->columns; column += TILE_COLUMNS) {
        const int64_t width = wk_min(TILE_COLUMNS, wk_round_up(job->columns - column, LANES));
        for (int64_t tap = 0; tap < job->taps; tap++) {
            const float *rows = job->panels + (column * job->taps + tap * width) * job->tap_rows;
            for (int64_t i = 0; i < job->depth * width; i += LANES)
                carries |= ((uvec)vec_load(rows + i) & exponents) + ones;
        }
    }
    return !vec_any((ivec)(carries & 0x80008000));
}

void wk_multiply_rows(tile_job *job, const row_matrix *matrix, int64_t count) {
    if (job->pairs && wk_amx()) {
        wk_amx()->multiply_rows(job, matrix, count);
        return;
    }
    int64_t padded = wk_round_up(job->columns, LANES), whole = padded / TILE_COLUMNS * TILE_COLUMNS;
    int64_t tiles = wk_ceil_div(count, TILE_ROWS);
    /* Few tiles at a time where a second pass needs their results or their sources in L1. */
    int64_t most = activates(job) ? wk_ceil_div(ACTIVATED_FLOATS, TILE_ROWS * padded) : tiles;
    if (whole > 0 && whole < padded)
        most = wk_min(most, wk_ceil_div(ACTIVATED_FLOATS, TILE_ROWS * job->depth));
    for (int64_t row = 0; row < count;) {
        int rows = next_tile_rows(count - row);
        int64_t run = wk_min(most, count - row - tiles * (rows - 1)), end = row + run * rows;
        job->lead = end < count ? rows * matrix->result_stride : 0;
        if (whole > 0) shape_of(job, rows, TILE_COLUMNS)->rows(job, matrix, row, end, 0, whole);
        if (whole < padded) shape_of(job, rows, padded - whole)->rows(job, matrix, row, end, whole, padded);
        if (activates(job))
            activate_run(job, &(pixel_run){row * matrix->result_stride, matrix->result_stride, end - row});
        row = end;
        tiles -= run;
    }
}
