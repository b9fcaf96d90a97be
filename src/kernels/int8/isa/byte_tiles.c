/* A tile sums its whole depth in registers. It passes down all the rows with one block of columns, which so
 * stays cached, while the next block is prefetched. */
#include "kernels/int8/isa/byte_tiles.h"
#include "kernels/int8/isa/dot_products.h"
#include "kernels/vec/finish.h"

enum { FEW_ROWS = 2, ACTIVATED_COLUMNS = 256 };

/* Up to MOST_VECTORS whole vectors of columns, or a part of one. */
typedef struct {
    const row_list *rows;
    const column_range *range;
    int64_t column;
    const char *panel; /* as if the block started it */
    int64_t panel_bytes;
    int64_t run_bytes, runs_across, runs_down, run_step, line_step;
    intptr_t ahead;
    int64_t ahead_step;
} column_block;

WK_INLINE const char *vector_panel(const column_block *block, int64_t v) {
    return block->panel + (LANES == PANEL_COLUMNS ? v * block->panel_bytes : 4 * v * LANES);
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

WK_INLINE void finish_tile(const uvec *sums, const column_block *block, const source_grid *const *grids,
                           sum_places at) {
    const column_range *range = block->range;
    vec values[ROW_MULTIPLE * MOST_VECTORS];
    if (range->product->bytes.gives_integers) {
        WK_UNROLL for (int i = 0; i < at.rows * at.vectors; i++) values[i] = (vec)sums[i];
    } else {
        WK_UNROLL for (int i = 0; i < at.rows * at.vectors; i++) values[i] =
            __builtin_convertvector((ivec)sums[i], vec) * grids[i / at.vectors]->scale *
            vec_load((const float *)vector_panel(block, i % at.vectors));
        if (range->has_centres) {
            WK_UNROLL for (int i = 0; i < at.rows * at.vectors; i++) values[i] +=
                grids[i / at.vectors]->common;
        }
        finish_sums(values, &range->operands->epilogue, at);
    }
    store_elements(values, range->operands->result, at);
}

WK_INLINE void multiply_tile(multiplier how, int rows, int vectors, int lanes, column_block *block,
                             int64_t row) {
    const column_range *range = block->range;
    const wk_product *product = range->product;
    const source_grid *const *grids = block->rows->grids + row;
    const sum_places at = {rows,
                           vectors,
                           lanes,
                           range->group * product->epilogue_group + block->column,
                           range->group * product->result.group + block->column,
                           block->rows->offsets + row};
    prefetch_elements(range->operands->result, at, true);
    if (range->operands->epilogue.residual) prefetch_elements(range->operands->epilogue.residual, at, false);

    uvec sums[ROW_MULTIPLE * MOST_VECTORS];
    WK_UNROLL for (int i = 0; i < rows * vectors; i++) sums[i] =
        -(uint32_t)grids[i / vectors]->zero_point *
        load_words(vector_panel(block, i % vectors) + offsetof(panel, totals));
    if (block->rows->has_outliers) {
        WK_UNROLL for (int64_t r = 0; r < rows; r++)
            add_outliers(sums + r * vectors, vectors, block, grids[r]);
    }
    exchange_squares(how, rows, vectors, sums);

    const uint8_t *sources[ROW_MULTIPLE];
    const char *weights[MOST_VECTORS];
    WK_UNROLL for (int r = 0; r < rows; r++) sources[r] = block->rows->sources[row + r];
    WK_UNROLL for (int v = 0; v < vectors; v++) weights[v] =
        vector_panel(block, v) + offsetof(panel, integers);
    intptr_t ahead = block->ahead;
    for (int64_t y = 0; y < block->runs_down; y++) {
        for (int64_t x = 0; x < block->runs_across; x++) {
            int64_t k = y * block->line_step + x * block->run_step;
            const int64_t end = k + block->run_bytes;
            do {
                add_step(how, (byte_step){rows, vectors, sums, sources, k, weights});
                WK_UNROLL for (int v = 0; v < vectors; v++) weights[v] += STEP * PANEL_COLUMNS;
                prefetch_address(ahead += block->ahead_step);
            } while ((k += STEP) < end);
        }
    }
    block->ahead = ahead;
    exchange_squares(how, rows, vectors, sums);
    finish_tile(sums, block, grids, at);
}

/* The other ways need more registers beside the sums. */
WK_INLINE int tile_rows(multiplier how) { return how >= BY_DOT ? 6 : 4; }

WK_INLINE void multiply_rows(multiplier how, int vectors, int lanes, column_block *block) {
    const int64_t count = block->rows->count;
    int64_t row = 0;
    for (; row + tile_rows(how) <= count + 1; row += tile_rows(how))
        multiply_tile(how, tile_rows(how), vectors, lanes, block, row);
    for (; row < count; row += FEW_ROWS) multiply_tile(how, FEW_ROWS, vectors, lanes, block, row);
}

/* Takes as many of the columns that are left as a tile holds, and returns their number. */
WK_INLINE int multiply_columns(multiplier how, int64_t left, column_block *block) {
#define WITH_VECTORS(count)                                                                                  \
    if ((count) <= MOST_VECTORS && left >= (int64_t)(count) * LANES)                                         \
    return multiply_rows(how, (count), LANES, block), (count) * LANES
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
#if defined(X86_VECTOR) || defined(WK_BUILD_NEON)
static int by_dot(int64_t left, column_block *block) { return multiply_columns(BY_DOT, left, block); }
#endif
#if defined(X86_VECTOR)
static int by_quads(int64_t left, column_block *block) { return multiply_columns(BY_QUADS, left, block); }
#elif defined(WK_BUILD_NEON)
static int by_matrix(int64_t left, column_block *block) { return multiply_columns(BY_MATRIX, left, block); }
#endif

typedef int block_multiplier(int64_t left, column_block *block);

static block_multiplier *choose_multiplier(const wk_product *product, wk_byte_dot dot) {
#if defined(X86_VECTOR)
    if (dot || !product->bytes.source) return dot ? by_dot : by_quads;
#elif defined(WK_BUILD_NEON)
    if (dot) return dot == WK_BYTE_MATRIX ? by_matrix : by_dot;
#endif
    (void)product, (void)dot;
    return by_shorts;
}

void wk_multiply_bytes(const row_list *rows, const column_range *range, wk_isa isa) {
    const wk_product *product = range->product;
    block_multiplier *multiply = choose_multiplier(product, wk_best_byte_dot(isa));
    column_block block = {rows,
                          range,
                          .panel_bytes = panel_bytes(product),
                          .run_bytes = run_bytes(product),
                          .runs_across = product->x.taps / run_taps(product),
                          .runs_down = product->y.taps,
                          .run_step = product->x.dilation * product->channels,
                          .line_step = product->y.dilation * line_pitch(product)};
    const int64_t block_bytes = wk_ceil_div((int64_t)MOST_VECTORS * LANES, PANEL_COLUMNS) * block.panel_bytes;
    const int64_t steps = wk_ceil_div(rows->count, 6) * (depth_of(product) / STEP);
    block.ahead_step = wk_min(WK_LINE_BYTES, wk_ceil_div(block_bytes, steps));
    float *results = range->operands->result + range->group * product->result.group + rows->offsets[0];
    for (int64_t first = range->first, end; first < range->end; first = end) {
        end = wk_min(range->end, first + ACTIVATED_COLUMNS);
        for (block.column = first; block.column < end;) {
            const int64_t own = block.column - range->first;
            block.panel = range->panels + own / PANEL_COLUMNS * block.panel_bytes + own % PANEL_COLUMNS * 4;
            block.ahead = (intptr_t)block.panel + block_bytes;
            block.column += multiply(end - block.column, &block);
        }
        wk_activate(&range->operands->epilogue, results + first, rows->count, end - first,
                    product->result.pixel);
    }
}
