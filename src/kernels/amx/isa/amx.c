/* States each kind of product as runs for the unit, and finishes its sums with vector instructions. */
#include "kernels/amx/isa/unit.h"
#if defined(HAS_AMX)
#include "kernels/amx/verdict.h"
#include "kernels/gemm/isa/pairs.h"
#include "kernels/vec/finish.h"

/* Up to AMX_COLUMNS columns of the job's panels, from `first` on. */
static void list_panels(amx_unit *unit, const tile_job *job, int64_t first) {
    const int64_t padded = wk_round_up(job->columns, LANES);
    unit->strip_count = wk_ceil_div(wk_min(AMX_COLUMNS, job->columns - first), AMX_STRIP);
    for (int64_t s = 0, column = first; s < unit->strip_count; s++, column += AMX_STRIP) {
        const int64_t within = column % TILE_COLUMNS, panel = column - within,
                      width = wk_min(TILE_COLUMNS, padded - panel);
        unit->strips[s] =
            (amx_strip){(const char *)(job->panels + panel * job->taps * job->tap_rows + within), 4 * width,
                        4 * (width - within)};
    }
}

static void deliver_sums(const amx_unit *unit, const tile_job *job, const int64_t *offsets, int64_t first) {
    const int64_t end = wk_min(job->columns, first + AMX_COLUMNS);
    const wk_epilogue epilogue = job->epilogue ? *job->epilogue : (wk_epilogue){0};
    for (int64_t r = 0; r < unit->rows; r++) {
        const float *row = unit->sums[r];
        int64_t column = first;
        for (; column + TILE_COLUMNS <= end; column += TILE_COLUMNS, row += TILE_COLUMNS) {
            const sum_places at = {
                1, TILE_VECTORS, LANES, job->channel + column, job->first + column, .offsets = offsets + r};
            vec sums[TILE_VECTORS];
            WK_UNROLL for (int64_t v = 0; v < TILE_VECTORS; v++) sums[v] = vec_load(row + v * LANES);
            if (job->accumulates) add_elements(sums, job->result, at);
            finish_sums(sums, &epilogue, at);
            store_elements(sums, job->result, at);
        }
        if (column < end) wk_deliver_row(job, row, offsets[r], column);
    }
}

static void open_job(amx_unit *unit, const tile_job *job) {
    wk_amx_open(unit, false);
    /* It was paced for the vector kernel's far more steps. */
    unit->ahead = job->ahead;
    unit->ahead.step = 2 * WK_LINE_BYTES;
}

static void multiply_rows(tile_job *job, const row_matrix *matrix, int64_t count) {
    const int64_t pitch = matrix->result_stride;
    amx_unit unit;
    open_job(&unit, job);
    for (int64_t row = 0; row < count; row += AMX_ROWS) {
        const void *sources[AMX_ROWS];
        int64_t offsets[AMX_ROWS];
        unit.rows = wk_min(AMX_ROWS, count - row);
        for (int64_t r = 0; r < unit.rows; r++)
            sources[r] = matrix->source + (row + r) * matrix->source_stride, offsets[r] = (row + r) * pitch;
        for (int64_t column = 0; column < job->columns; column += AMX_COLUMNS) {
            list_panels(&unit, job, column);
            wk_amx_add_run(&unit, sources, 0, 0, 4 * job->depth);
            wk_amx_end_sums(&unit);
            deliver_sums(&unit, job, offsets, column);
        }
        if (job->epilogue)
            wk_activate(job->epilogue, job->result + job->first + row * pitch, unit.rows, job->columns,
                        pitch);
    }
    wk_amx_close(&unit);
}

/* Neighbouring tiles that have the same taps, though perhaps in another order. */
typedef struct {
    const pixel_tile *tiles;
    int64_t count, rows;
    uint8_t places[AMX_ROWS][MOST_PAIRED_TAPS]; /* by tile and tap: its place in the tile's list, plus one */
    int64_t offsets[AMX_ROWS];
} tile_group;

static bool joins(tile_group *group, const pixel_tile *tile) {
    if (group->rows + tile->rows > AMX_ROWS || tile->tap_count != group->tiles->tap_count) return false;
    uint8_t *places = memset(group->places[group->count], 0, MOST_PAIRED_TAPS);
    for (int64_t i = 0; i < tile->tap_count; i++) {
        places[tile->taps[i].tap] = (uint8_t)(i + 1);
        if (!group->places[0][tile->taps[i].tap]) return false;
    }
    for (int r = 0; r < tile->rows; r++) group->offsets[group->rows++] = tile->offsets[r];
    group->count++;
    return true;
}

/* Each tap is a run of its own, so one that only adds zeros changes no bit, whether it is listed or not. */
static void add_taps(amx_unit *unit, const tile_job *job, const tile_group *group) {
    for (int64_t tap = 0; tap < job->taps; tap++) {
        if (!group->places[0][tap]) continue;
        const void *sources[AMX_ROWS];
        for (int64_t t = 0, row = 0; t < group->count; t++) {
            const pixel_tile *tile = &group->tiles[t];
            for (int r = 0; r < tile->rows; r++)
                sources[row++] =
                    tile->taps[group->places[t][tap] - 1].rows[r] + (tile->shift + job->source_offset);
        }
        wk_amx_add_run(unit, sources, 0, tap * job->tap_rows, 4 * job->depth);
    }
}

static void multiply_tiles(tile_job *job, const pixel_tile *tiles, int64_t count) {
    amx_unit unit;
    tile_group group;
    open_job(&unit, job);
    for (const pixel_tile *next = tiles; next < tiles + count;) {
        group.tiles = next, group.count = group.rows = 0;
        while (next < tiles + count && joins(&group, next)) next++;
        unit.rows = group.rows;
        for (int64_t column = 0; column < job->columns; column += AMX_COLUMNS) {
            list_panels(&unit, job, column);
            add_taps(&unit, job, &group);
            wk_amx_end_sums(&unit);
            deliver_sums(&unit, job, group.offsets, column);
        }
        for (const pixel_tile *tile = group.tiles; tile < next; tile++) wk_activate_tile(job, tile);
    }
    wk_amx_close(&unit);
}

static void add_floats(amx_unit *unit, typed_matrix left) {
    enum { WORDS = 4 * AMX_STRIP };
    _Alignas(vec) float paired[AMX_ROWS][WORDS];
    const void *sources[AMX_ROWS];
    for (int r = 0; r < AMX_ROWS; r++) sources[r] = paired[r];
    for (int64_t k = 0; k < left.columns; k += 2 * (int64_t)WORDS) {
        const typed_matrix part = some_columns(left, k, wk_min(left.columns, k + 2 * (int64_t)WORDS));
        wk_pair_columns((float *)paired, WORDS, &part);
        wk_amx_add_run(unit, sources, 0, k / 2, 2 * part.columns);
    }
}

static void store_block(const amx_unit *unit, float *to, int64_t stride, int64_t columns, float factor,
                        bool adds) {
    for (int64_t r = 0; r < unit->rows; r++, to += stride) {
        for (int64_t i = 0; i < columns; i += LANES) {
            const vec sum = vec_load(&unit->sums[r][i]) * factor;
            vec_store(to + i, adds ? sum + vec_load(to + i) : sum);
        }
    }
}

static void multiply_block(product_block to, left_factor left, right_factor right, int64_t depth,
                           float factor) {
    amx_unit unit;
    wk_amx_open(&unit, false);
    for (int64_t first = 0; first < to.columns; first += AMX_COLUMNS) {
        const int64_t columns = wk_min(AMX_COLUMNS, to.columns - first);
        unit.strip_count = wk_ceil_div(columns, AMX_STRIP);
        for (int64_t s = 0, column = first; s < unit.strip_count; s++, column += AMX_STRIP)
            unit.strips[s] =
                (amx_strip){(const char *)(right_part(right, 0, column).first + column % TILE_COLUMNS),
                            4 * right.step, AMX_STEP_BYTES};
        for (int64_t row = 0; row < to.rows; row += AMX_ROWS) {
            unit.rows = wk_min(AMX_ROWS, to.rows - row);
            add_floats(&unit, (typed_matrix){left.first + row * left.row_stride, WK_F32, unit.rows, depth,
                                             left.row_stride, 1});
            wk_amx_end_sums(&unit);
            store_block(&unit, to.first + row * to.stride + first, to.stride, columns, factor, to.adds);
        }
    }
    wk_amx_close(&unit);
}

static void multiply_bytes(const amx_byte_product *product) {
    amx_unit unit;
    wk_amx_open(&unit, true);
    unit.strip_count = wk_ceil_div(product->columns, AMX_STRIP);
    for (int64_t s = 0; s < unit.strip_count; s++)
        unit.strips[s] =
            (amx_strip){product->weights + s * product->strip_bytes, AMX_STEP_BYTES, AMX_STEP_BYTES};
    /* The columns that follow arrive meanwhile. */
    const int64_t bytes = unit.strip_count * product->strip_bytes;
    unit.ahead = prefetch_runs((intptr_t)product->weights + bytes, 1, bytes / 4, 0);
    unit.ahead.step = 2 * WK_LINE_BYTES;
    for (int64_t row = 0; row < product->rows; row += AMX_ROWS) {
        const void *sources[AMX_ROWS];
        unit.rows = wk_min(AMX_ROWS, product->rows - row);
        for (int64_t r = 0; r < unit.rows; r++) sources[r] = product->sources[row + r];
        for (int64_t run = 0, offset = 0; run < product->runs; run++) {
            wk_amx_add_run(&unit, sources, offset, run * product->run_bytes / 4, product->run_bytes);
            offset += product->run_bytes +
                      ((run + 1) % product->runs_across ? product->run_jump : product->line_jump);
        }
        wk_amx_end_sums(&unit);
        product->finish(product->context, row, unit.rows, (const float *)unit.sums);
    }
    wk_amx_close(&unit);
}

const amx_kernels *wk_amx(void) {
    static const amx_kernels kernels = {multiply_tiles, multiply_rows, multiply_block, multiply_bytes};
    return wk_uses_amx(wk_amx_passes_check) ? &kernels : NULL;
}

#elif !defined(WK_BUILD_PORTABLE)
const amx_kernels *wk_amx(void) { return NULL; }
#endif
