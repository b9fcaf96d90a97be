/* A tile sums its whole depth in registers. It passes down all the rows with one block of columns, which so
 * stays cached, while the next block is prefetched. */
#include "kernels/int8/isa/byte_tiles.h"
#include "kernels/amx/isa/amx.h"
#include "kernels/int8/isa/dot_products.h"
#include "kernels/vec/finish.h"

enum { FEW_ROWS = 2, MOST_TILE_ROWS = 6, ACTIVATED_COLUMNS = 256 };

/* Up to MOST_VECTORS whole vectors of columns, or a part of one. */
typedef struct {
    const row_list *rows;
    int64_t channel, first; /* as sum_places has them */
    const char *panel;      /* as if the block started it */
    int64_t panel_bytes;
    /* The jumps lead from the end of a run to the next, within a window's row and at its end. */
    int64_t runs, runs_across, run_bytes, run_jump, line_jump;
    intptr_t ahead;
    int64_t ahead_step;
    bool gives_integers, has_centres;
    float *result;
    wk_epilogue epilogue;
} column_block;

WK_INLINE const char *vector_panel(const column_block *block, int64_t v) {
    return block->panel + v * LANES / PANEL_COLUMNS * block->panel_bytes + v * LANES % PANEL_COLUMNS * 4;
}

WK_INLINE void add_outliers(uvec *sums, int vectors, const column_block *block, const source_grid *grid) {
    for (int i = 0; i < grid->outlier_count; i++) {
        const uint32_t channel = (uint32_t)grid->outliers[i].channel,
                       excess = (uint32_t)grid->outliers[i].excess;
        const size_t words = offsetof(panel, integers) + (size_t)channel / 4 * WORD_ROW;
        const uvec shift = (24 - channel % 4 * 8) + (uvec){0};
        WK_UNROLL for (int v = 0; v < vectors; v++) sums[v] +=
            excess * signed_byte(load_words(vector_panel(block, v) + words) << shift, 3);
    }
}

/* What the bytes leave out. */
WK_INLINE void start_tile(uvec *sums, int rows, int vectors, const column_block *block, int64_t row) {
    const row_list *list = block->rows;
    WK_UNROLL for (int i = 0; i < rows * vectors; i++) sums[i] = (uvec){0};
    if (list->has_shifts) {
        WK_UNROLL for (int i = 0; i < rows * vectors; i++) sums[i] =
            list->shifts[row + i / vectors] *
            load_words(vector_panel(block, i % vectors) + offsetof(panel, totals));
    }
    if (list->has_outliers) {
        WK_UNROLL for (int64_t r = 0; r < rows; r++)
            add_outliers(sums + r * vectors, vectors, block, list->grids[row + r]);
    }
}

WK_INLINE void finish_tile(const uvec *sums, const column_block *block, int64_t row, sum_places at) {
    const row_list *list = block->rows;
    vec values[MOST_TILE_ROWS * MOST_VECTORS];
    if (block->gives_integers) {
        WK_UNROLL for (int i = 0; i < at.rows * at.vectors; i++) values[i] = (vec)sums[i];
    } else {
        WK_UNROLL for (int i = 0; i < at.rows * at.vectors; i++) values[i] =
            __builtin_convertvector((ivec)sums[i], vec) * list->scales[row + i / at.vectors] *
            vec_load((const float *)vector_panel(block, i % at.vectors));
        if (block->has_centres) {
            WK_UNROLL for (int i = 0; i < at.rows * at.vectors; i++) values[i] +=
                list->grids[row + i / at.vectors]->common;
        }
        finish_sums(values, &block->epilogue, at);
    }
    store_elements(values, block->result, at);
}

/* Hides a value's history, which the compiler would otherwise work out anew after each run. */
#define OPAQUE(value) __asm__("" : "+r"(value))

WK_INLINE void multiply_tile(multiplier how, int rows, int vectors, int lanes, column_block *block,
                             int64_t row) {
    const sum_places at = {rows,           vectors,      lanes,
                           block->channel, block->first, .offsets = block->rows->offsets + row};
    prefetch_elements(block->result, at, true);
    if (block->epilogue.residual) prefetch_elements(block->epilogue.residual, at, false);
    uvec sums[MOST_TILE_ROWS * MOST_VECTORS];
    start_tile(sums, rows, vectors, block, row);
    exchange_squares(how, rows, vectors, sums);

    const uint8_t *sources[MOST_TILE_ROWS];
    const char *panels[MOST_VECTORS];
    const int panel_count = (vectors * LANES + PANEL_COLUMNS - 1) / PANEL_COLUMNS;
    WK_UNROLL for (int r = 0; r < rows; r++) sources[r] = block->rows->sources[row + r];
    WK_UNROLL for (int p = 0; p < panel_count; p++) panels[p] =
        block->panel + p * block->panel_bytes + offsetof(panel, integers);
    intptr_t ahead = block->ahead;
    for (int64_t k = 0, runs = block->runs, across = block->runs_across;;) {
        const int64_t end = k + block->run_bytes;
        do {
            add_step(how, (byte_step){rows, vectors, sums, sources, k, panels});
            WK_UNROLL for (int p = 0; p < panel_count; p++) {
                panels[p] += (int64_t)STEP * PANEL_COLUMNS;
                OPAQUE(panels[p]);
            }
            prefetch_address(ahead += block->ahead_step);
            k += STEP;
            OPAQUE(ahead);
            OPAQUE(k);
        } while (k < end);
        if (!--runs) break;
        if (--across)
            k += block->run_jump;
        else
            k += block->line_jump, across = block->runs_across;
    }
    block->ahead = ahead;
    exchange_squares(how, rows, vectors, sums);
    finish_tile(sums, block, row, at);
}

/* The other ways need more registers beside the sums. */
WK_INLINE int tile_rows(multiplier how) { return how >= BY_DOT ? MOST_TILE_ROWS : 4; }

WK_INLINE void multiply_rows(multiplier how, int vectors, int lanes, column_block *block) {
    const int rows = tile_rows(how);
    const int64_t count = block->rows->count;
    int64_t row = 0;
    for (; row + rows <= count + 1; row += rows) multiply_tile(how, rows, vectors, lanes, block, row);
    for (; row < count; row += FEW_ROWS) multiply_tile(how, FEW_ROWS, vectors, lanes, block, row);
}

/* Takes as many of the columns that are left as a tile holds, and returns their number. */
WK_INLINE int multiply_columns(multiplier how, int64_t left, column_block *block) {
#define WITH_VECTORS(count)                                                                                  \
    if (left >= (int64_t)(count) * LANES) return multiply_rows(how, (count), LANES, block), (count) * LANES
    WITH_VECTORS(MOST_VECTORS);
#if VEC_REGISTERS == 32
    if (how == BY_DOT && LANES == PANEL_COLUMNS) WITH_VECTORS(3);
    WITH_VECTORS(2);
#endif
#undef WITH_VECTORS
    const int lanes = (int)wk_min(left, LANES);
    multiply_rows(how, 1, lanes, block);
    return lanes;
}

static int by_shorts(int64_t left, column_block *block) { return multiply_columns(BY_SHORTS, left, block); }
#if !defined(WK_BUILD_PORTABLE)
static int by_dot(int64_t left, column_block *block) { return multiply_columns(BY_DOT, left, block); }
#endif
#if defined(X86_VECTOR)
static int by_quads(int64_t left, column_block *block) { return multiply_columns(BY_QUADS, left, block); }
#elif defined(WK_BUILD_NEON)
static int by_matrix(int64_t left, column_block *block) { return multiply_columns(BY_MATRIX, left, block); }
#endif

typedef int block_multiplier(int64_t left, column_block *block);

static block_multiplier *const multipliers[] = {
    [BY_SHORTS] = by_shorts,
#if defined(X86_VECTOR)
    [BY_QUADS] = by_quads,
    [BY_DOT] = by_dot,
#elif defined(WK_BUILD_NEON)
    [BY_DOT] = by_dot,
    [BY_MATRIX] = by_matrix,
#elif defined(WK_BUILD_AVX512) /* emulated */
    [BY_DOT] = by_dot,
#endif
};

static multiplier choose_multiplier(const wk_product *product, wk_byte_dot dot) {
#if defined(X86_VECTOR)
    if (dot || !product->bytes.source) return dot ? BY_DOT : BY_QUADS;
#elif defined(WK_BUILD_NEON)
    if (dot) return dot == WK_BYTE_MATRIX ? BY_MATRIX : BY_DOT;
#elif defined(WK_BUILD_AVX512)
    if (dot) return BY_DOT;
#endif
    (void)product, (void)dot;
    return BY_SHORTS;
}

static column_block start_block(const row_list *rows, const column_range *range) {
    const wk_product *product = range->product;
    const int64_t across = product->x.taps / run_taps(product), bytes = run_bytes(product),
                  step = product->x.dilation * product->channels;
    return (column_block){rows,
                          .panel_bytes = panel_bytes(product),
                          .runs = product->y.taps * across,
                          .runs_across = across,
                          .run_bytes = bytes,
                          .run_jump = step - bytes,
                          .line_jump =
                              product->y.dilation * line_pitch(product) - (across - 1) * step - bytes,
                          .gives_integers = product->bytes.gives_integers,
                          .has_centres = range->survey != NULL,
                          .result = range->operands->result,
                          .epilogue = range->operands->epilogue};
}

/* Up to AMX_COLUMNS columns. */
typedef struct {
    column_block start;
    int64_t columns;
} amx_block;

WK_INLINE void finish_stored(int vectors, int lanes, const column_block *block, int64_t first, int64_t count,
                             const float *stored) {
    for (int64_t row = first; row < first + count; row += FEW_ROWS, stored += (int64_t)FEW_ROWS * AMX_PITCH) {
        uvec sums[FEW_ROWS * MOST_VECTORS];
        start_tile(sums, FEW_ROWS, vectors, block, row);
        WK_UNROLL for (int64_t i = 0; i < (int64_t)FEW_ROWS * vectors; i++) sums[i] +=
            load_words(stored + i / vectors * AMX_PITCH + i % vectors * LANES);
        finish_tile(sums, block, row,
                    (sum_places){FEW_ROWS, vectors, lanes, block->channel, block->first,
                                 .offsets = block->rows->offsets + row});
    }
}

static void finish_amx_sums(void *context, int64_t row, int64_t count, const float *sums) {
    const amx_block *whole = context;
    column_block block = whole->start;
    for (int64_t column = 0, width; column < whole->columns; column += width) {
        const int64_t left = whole->columns - column;
        block.panel = vector_panel(&whole->start, column / LANES);
        if (left >= (width = (int64_t)MOST_VECTORS * LANES))
            finish_stored(MOST_VECTORS, LANES, &block, row, count, sums + column);
        else
            finish_stored(1, (int)(width = wk_min(left, LANES)), &block, row, count, sums + column);
        block.channel += width, block.first += width;
    }
}

/* As a block_multiplier, or 0 without AMX and for rows or runs that would leave its tiles half empty. */
static int by_amx(int64_t left, const column_block *block) {
    if (block->rows->count <= AMX_STRIP / 2 || block->run_bytes < 2 * (int64_t)AMX_STRIP || !wk_amx())
        return 0;
    amx_block whole = {*block, wk_min(left, AMX_COLUMNS)};
    wk_amx()->multiply_bytes(&(amx_byte_product){
        block->rows->sources, block->panel + offsetof(panel, integers),
        wk_round_up(block->rows->count, FEW_ROWS), whole.columns, block->panel_bytes, block->runs,
        block->runs_across, block->run_bytes, block->run_jump, block->line_jump, finish_amx_sums, &whole});
    return (int)whole.columns;
}

void wk_multiply_bytes(const row_list *rows, const column_range *range, wk_isa isa) {
    const wk_product *product = range->product;
    const multiplier how = choose_multiplier(product, wk_best_byte_dot(isa));
    column_block block = start_block(rows, range);
    const int64_t depth = block.runs * block.run_bytes;
    const int64_t block_bytes = wk_ceil_div((int64_t)MOST_VECTORS * LANES, PANEL_COLUMNS) * block.panel_bytes;
    const int64_t steps = wk_ceil_div(rows->count, tile_rows(how)) * (depth / STEP);
    block.ahead_step = wk_min(WK_LINE_BYTES, wk_ceil_div(5 * block_bytes, 4 * steps));
    const int64_t start = range->group * product->result.group;
    for (int64_t first = range->first, end; first < range->end; first = end) {
        end = wk_min(range->end, first + ACTIVATED_COLUMNS);
        for (int64_t column = first; column < end;) {
            const uint64_t own = (uint64_t)(column - range->first);
            block.panel =
                range->panels + own / PANEL_COLUMNS * (uint64_t)block.panel_bytes + own % PANEL_COLUMNS * 4;
            block.ahead = (intptr_t)block.panel + block_bytes;
            block.channel = range->group * product->epilogue_group + column, block.first = start + column;
            const int taken = by_amx(end - column, &block);
            column += taken ? taken : multipliers[how](end - column, &block);
        }
        wk_activate(&block.epilogue, block.result + start + rows->offsets[0] + first, rows->count,
                    end - first, product->result.pixel);
    }
}
