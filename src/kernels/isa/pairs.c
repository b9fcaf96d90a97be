/* Bfloat16 GEMMs on processors with a dot product for them, which takes two neighbouring channels in each
 * lane. A pair travels as one 32-bit word, so the blocks are those of a float32 product of half the depth. */
#include "kernels/isa/blocks.h"
#include "kernels/isa/methods.h"
#include "kernels/isa/tiles.h"

#ifdef HAS_PAIR_PRODUCTS
enum {
    SLICE_PAIRS = 256, /* decides the bits */
    TASK_ROWS = 24 * TILE_ROWS,
    TASK_COLUMNS = 128,
    ROW_WORDS = SLICE_PAIRS + WK_LINE_FLOATS,
    ROW_SUMS = TASK_COLUMNS + WK_LINE_FLOATS,
};

/* With fewer rows, memory sets the pace. All groups count, since strides decide whether they are stacked. */
static bool pairs_suit(const wk_product *product) {
    return product->half == WK_BF16 && product->half_source &&
           product->groups * product->x.result_size > 2 * TILE_ROWS && wk_has_bfloat16_dot();
}

typedef struct {
    float source[TASK_ROWS * ROW_WORDS], panels[SLICE_PAIRS * TASK_COLUMNS], sums[TASK_ROWS * ROW_SUMS];
} pair_scratch;

static wk_scratch pairs_scratch(const wk_product *product, int threads) {
    (void)product, (void)threads;
    return (wk_scratch){0, sizeof(pair_scratch)};
}

/* The word for two rows of one column; a row past the end is zero. */
static uint32_t pair_at(const typed_matrix *from, int64_t row, int64_t column) {
    const uint16_t *first =
        (const uint16_t *)from->first + row * from->row_stride + column * from->column_stride;
    return *first | (row + 1 < from->rows ? (uint32_t)first[from->row_stride] << 16 : 0);
}

/* to[pair * strides[0] + column * strides[1]], for each pair of rows. One of the strides is 1, and runs are
 * padded to whole vectors. */
static void pack_pairs(float *to, const int64_t strides[2], typed_matrix from) {
    int64_t pair = 0, whole = from.rows / 2;
    if (from.row_stride == 1 && holds_words(from.first, from.column_stride)) {
        if (strides[1] == 1)
            wk_copy_matrix(to, strides[0], from.first, whole, from.columns, 1, from.column_stride / 2);
        else
            wk_copy_matrix(to, strides[1], from.first, from.columns, whole, from.column_stride / 2, 1);
        pair = whole;
    }
    for (; 2 * pair < from.rows; pair++) {
        const uint16_t *even = (const uint16_t *)from.first + 2 * pair * from.row_stride;
        int64_t column = 0, padded = strides[1] == 1 ? wk_round_up(from.columns, LANES) : from.columns;
        for (; strides[1] == 1 && from.column_stride == 1 && pair < whole && column + LANES <= from.columns;
             column += LANES)
            vec_store(to + pair * strides[0] + column,
                      (vec)((uvec)vec_load_as(WK_BF16, even + column) >> 16 |
                            (uvec)vec_load_as(WK_BF16, even + from.row_stride + column)));
        for (; column < padded; column++) {
            uint32_t word = column < from.columns ? pair_at(&from, 2 * pair, column) : 0;
            memcpy(to + pair * strides[0] + column * strides[1], &word, sizeof word);
        }
    }
}

typedef struct {
    const wk_product *products;
    const wk_kernel_operands *operands;
    const wk_workspace *workspace;
    int64_t ends[WK_MOST_PRODUCTS];
} pair_calls;

static int64_t row_parts(const wk_product *product) { return wk_ceil_div(product->x.result_size, TASK_ROWS); }
static int64_t column_parts(const wk_product *product) { return wk_ceil_div(product->columns, TASK_COLUMNS); }

static void run_task(void *context, int64_t index, int worker) {
    const pair_calls *all = context;
    int which = find_product(all->ends, &index);
    const wk_product *product = &all->products[which];
    const wk_kernel_operands *operands = &all->operands[which];
    pair_scratch *scratch = wk_worker_scratch(all->workspace, worker);
    int64_t parts = row_parts(product), part = index % parts, rest = index / parts;
    int64_t first = product->x.result_size * part / parts,
            rows = product->x.result_size * (part + 1) / parts - first;
    weight_block block = {rest / column_parts(product), 0, product->channels,
                          rest % column_parts(product) * TASK_COLUMNS, 0};
    block.columns = wk_min(TASK_COLUMNS, product->columns - block.column);
    typed_matrix source = transposed(source_rows(product, operands, block.group, first, rows));
    typed_matrix weight = block_matrix(product, operands->second, &block);
    for (int64_t channel = 0; channel < product->channels; channel += 2 * (int64_t)SLICE_PAIRS) {
        int64_t end = wk_min(product->channels, channel + 2 * (int64_t)SLICE_PAIRS),
                depth = wk_ceil_div(end - channel, 2);
        pack_pairs(scratch->source, (const int64_t[]){1, ROW_WORDS}, some_rows(source, channel, end));
        for (int64_t column = 0; column < block.columns; column += TILE_COLUMNS)
            pack_pairs(scratch->panels + column * depth, (const int64_t[]){TILE_COLUMNS, 1},
                       some_columns(some_rows(weight, channel, end), column,
                                    wk_min(block.columns, column + TILE_COLUMNS)));
        wk_multiply_pairs((product_block){scratch->sums, rows, block.columns, ROW_SUMS, channel > 0},
                          (left_factor){scratch->source, ROW_WORDS, 1},
                          (right_factor){scratch->panels, depth * TILE_COLUMNS, TILE_COLUMNS}, depth);
    }
    tile_job job = block_job(product, &block, (block_panels){0}, operands->result, &operands->epilogue);
    for (int64_t row = 0; row < rows; row++)
        wk_deliver_row(&job, scratch->sums + row * ROW_SUMS, (first + row) * product->result.pixel, 0);
    wk_activate(&operands->epilogue, operands->result + job.first + first * product->result.pixel, rows,
                block.columns, product->result.pixel);
}

static void run_pairs(int count, const wk_product *products, const wk_kernel_operands *operands,
                      const wk_workspace *workspace) {
    pair_calls all = {products, operands, workspace, {0}};
    int64_t tasks = 0;
    for (int i = 0; i < count; i++)
        all.ends[i] = tasks += products[i].groups * row_parts(&products[i]) * column_parts(&products[i]);
    wk_parallel(workspace->team, tasks, run_task, &all);
}

const product_method wk_pair_method = {pairs_suit, BY_TAP, pairs_scratch, run_pairs};
#endif
