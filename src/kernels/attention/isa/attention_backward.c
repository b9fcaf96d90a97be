/* The weights are computed again from each row's peak and total, for a block of rows by a span of keys at a
 * time. A span's key and value gradients gather in scratch while the blocks pass over it, and the query
 * gradient in its own memory.
 *
 * A task takes a sheet, in five products. With too few sheets for the threads, separate tasks make the
 * query's gradient and the other two, in seven products and with the same bits. */
#include "kernels/attention/isa/attention_rows.h"

/* Both decide the bits. */
enum { SPAN_KEYS = 128, BLOCK_ROWS = 12 * TILE_ROWS };
/* A block leaves out the keys that a strip of its rows does not see, and the rows that see none of a few
 * keys. */
enum { STRIP_ROWS = 4 * TILE_ROWS, STRIP_KEYS = 2 * TILE_ROWS };

typedef struct {
    const wk_attention *problem;
    const wk_attention_arrays *arrays;
    const wk_workspace *workspace;
    /* With too few sheets for the threads, this many tasks share a sheet's key and value gradients, and as
     * many its query gradient, although both kinds must then make the weights. Else 0. */
    int64_t parts;
} backward_call;

typedef struct {
    attention_sheet sheet;
    bool wants_queries, wants_keys, wants_values;
    int64_t query_stride, grad_stride, score_stride;
    attention_row *rows; /* all of the sheet's */
    bool *together;      /* by block */
    float *queries, *grads, *query_sums, *weights, *slopes;
    float *keys_across, *values_across, *keys, *key_sums, *value_sums;
} backward_task;

static backward_task lay_out(const wk_attention *problem, scratch_carver *carver) {
    int64_t rows = wk_min(BLOCK_ROWS, sheet_rows(problem)), span = wk_min(SPAN_KEYS, problem->keys);
    backward_task task = {.sheet = {.problem = problem},
                          .query_stride = wk_odd_lines(problem->depth),
                          .grad_stride = wk_odd_lines(problem->value_depth),
                          .score_stride = wk_odd_lines(span)};
    task.rows = carve(carver, sheet_rows(problem), sizeof(attention_row));
    task.together = carve(carver, wk_ceil_div(sheet_rows(problem), BLOCK_ROWS), sizeof(bool));
    task.queries = carve(carver, rows * task.query_stride, sizeof(float));
    task.grads = carve(carver, rows * task.grad_stride, sizeof(float));
    task.query_sums = carve(carver, wk_min(STRIP_ROWS, rows) * task.query_stride, sizeof(float));
    task.weights = carve(carver, rows * task.score_stride, sizeof(float));
    task.slopes = carve(carver, rows * task.score_stride, sizeof(float));
    task.keys_across = carve(carver, panel_floats(problem->depth, span), sizeof(float));
    task.values_across = carve(carver, panel_floats(problem->value_depth, span), sizeof(float));
    task.keys = carve(carver, panel_floats(span, problem->depth), sizeof(float));
    task.key_sums = carve(carver, span * task.query_stride, sizeof(float));
    task.value_sums = carve(carver, span * task.grad_stride, sizeof(float));
    task.sheet.words = carve(carver, task.score_stride, sizeof(uint32_t));
    return task;
}

static wk_scratch backward_scratch(const wk_attention *problem) {
    scratch_carver counter = {0};
    lay_out(problem, &counter);
    return (wk_scratch){0, counter.used};
}

/* Turns a row's scores into the weights that met the values, and the gradient of those into the scores'. */
static void differentiate(const backward_task *task, const attention_row *row, float *weights, float *slopes,
                          key_range keys) {
    const wk_attention *problem = task->sheet.problem;
    const int64_t *strides = problem->strides[WK_ROWS];
    const float *facts =
        (const float *)task->sheet.arrays->operands[WK_ROWS] + row_offset(&task->sheet, row, strides);
    const float peak = facts[0], share = 1 / facts[strides[3]], mean_slope = facts[2 * strides[3]];
    const int32_t kept = problem->kept;
    const uint32_t *words = task->sheet.words;
    const vec factor = vec_splat(dropout_factor(problem));
    if (kept != WK_KEEPS_ALL) wk_draw_words(&task->sheet, row, keys);
    for (int64_t i = 0; i < keys.end - keys.first; i += LANES) {
        vec weight = weight_of(vec_lesser(vec_splat(88), vec_load(weights + i) - peak)) * share;
        vec passed = kept == WK_KEEPS_ALL ? factor : vec_keep(survives(words + i, kept), factor);
        vec_store(slopes + i, weight * (vec_load(slopes + i) * passed - mean_slope));
        vec_store(weights + i, weight * passed);
    }
}

typedef struct {
    key_range range;
    right_factor keys_across, values_across, keys;
} packed_span;

static float *query_grad_row(const backward_task *task, const attention_row *row) {
    const wk_attention_result *result = &task->sheet.arrays->results[WK_QUERY_GRAD];
    return result->first + row_offset(&task->sheet, row, result->strides);
}

/* Makes the weights and slopes of the block's rows from `first` on, for the block's `keys`, and adds to those
 * rows' query gradient. */
static void add_strip(const backward_task *task, const packed_span *span, const attention_row *rows,
                      int64_t first, int64_t count, key_range keys) {
    const attention_sheet *sheet = &task->sheet;
    const wk_attention *problem = sheet->problem;
    key_range seen = keys_seen(rows += first, count, keys);
    if (seen.first >= seen.end) seen = (key_range){keys.first, keys.first};
    const int64_t skipped = seen.first - span->range.first, width = seen.end - seen.first,
                  stride = task->score_stride, before = seen.first - keys.first;
    float *weights = task->weights + first * stride + before,
          *slopes = task->slopes + first * stride + before;
    for (int64_t r = 0; r < count; r++) {
        for (int64_t i = -before; i < keys.end - seen.first; i += LANES) {
            if (i == 0 && (i = wk_round_up(width, LANES)) >= keys.end - seen.first) break;
            vec_store(weights + r * stride + i, vec_zero());
            vec_store(slopes + r * stride + i, vec_zero());
        }
    }
    if (width == 0) return;
    const product_block scores = {weights, count, width, stride, false};
    wk_multiply_block(scores,
                      (left_factor){task->queries + first * task->query_stride, task->query_stride, 1},
                      right_part(span->keys_across, 0, skipped), problem->depth);
    wk_multiply_block((product_block){slopes, count, width, stride, false},
                      (left_factor){task->grads + first * task->grad_stride, task->grad_stride, 1},
                      right_part(span->values_across, 0, skipped), problem->value_depth);
    float peaks[STRIP_ROWS];
    wk_finish_scores(sheet, rows, scores, seen.first, peaks);
    for (int64_t r = 0; r < count; r++)
        differentiate(task, &rows[r], weights + r * stride, slopes + r * stride, seen);
    if (!task->wants_queries) return;
    wk_multiply_block((product_block){task->query_sums, count, problem->depth, task->query_stride, false},
                      (left_factor){slopes, stride, 1}, right_part(span->keys, skipped, 0), width);
    for (int64_t r = 0; r < count; r++)
        wk_store_row(query_grad_row(task, &rows[r]), task->query_sums + r * task->query_stride,
                     problem->depth, sheet->scale, true);
}

typedef struct {
    int64_t first, end;
} row_range;

/* From the first to the last row that sees any of STRIP_KEYS keys. */
static row_range rows_seeing(const attention_row *rows, int64_t count, int64_t key) {
    row_range found = {0, count};
    while (found.first < found.end && rows[found.first].seen.end <= key) found.first++;
    while (found.first < found.end && rows[found.end - 1].seen.first >= key + STRIP_KEYS) found.end--;
    return found;
}

/* Adds the rows' part to the gradients of `count` keys and values: from `column` on in the block's weights,
 * and from `key` on in the span. */
static void add_to_keys(const backward_task *task, row_range rows, int64_t column, int64_t key,
                        int64_t count) {
    const wk_attention *problem = task->sheet.problem;
    const int64_t corner = rows.first * task->score_stride + column;
    for (int of_keys = 0; of_keys < 2; of_keys++) {
        if (!(of_keys ? task->wants_keys : task->wants_values)) continue;
        const int64_t stride = of_keys ? task->query_stride : task->grad_stride;
        float *sums = (of_keys ? task->key_sums : task->value_sums) + key * stride;
        const float *right = (of_keys ? task->queries : task->grads) + rows.first * stride;
        wk_multiply_block(
            (product_block){sums, count, of_keys ? problem->depth : problem->value_depth, stride, true},
            (left_factor){(of_keys ? task->slopes : task->weights) + corner, 1, task->score_stride},
            (right_factor){right, TILE_COLUMNS, stride}, rows.end - rows.first);
    }
}

static void add_block(const backward_task *task, const packed_span *span, const attention_row *rows,
                      int64_t count) {
    const key_range keys = keys_seen(rows, count, span->range);
    if (keys.first >= keys.end) return;
    wk_copy_rows(task->queries, task->query_stride, &task->sheet, rows, count, WK_QUERY, task->sheet.scale);
    wk_copy_rows(task->grads, task->grad_stride, &task->sheet, rows, count, WK_GRAD, 1);
    for (int64_t r = 0; r < count; r += STRIP_ROWS)
        add_strip(task, span, rows, r, wk_min(STRIP_ROWS, count - r), keys);
    for (int64_t key = keys.first, end; key < keys.end; key = end) {
        const row_range seeing = rows_seeing(rows, count, key);
        for (end = key + STRIP_KEYS; end < keys.end; end += STRIP_KEYS) {
            const row_range next = rows_seeing(rows, count, end);
            if (next.first != seeing.first || next.end != seeing.end) break;
        }
        end = wk_min(end, keys.end);
        add_to_keys(task, seeing, key - keys.first, key - span->range.first, end - key);
    }
}

static void store_span(const backward_task *task, int which, const float *sums, int64_t stride,
                       key_range keys) {
    const attention_sheet *sheet = &task->sheet;
    const wk_attention_result *result = &sheet->arrays->results[which];
    float *first = result->first + sheet->batch * result->strides[0] + sheet->key_head * result->strides[1];
    int64_t depth = which == WK_KEY_GRAD ? sheet->problem->depth : sheet->problem->value_depth;
    for (int64_t key = keys.first; key < keys.end; key++, sums += stride)
        wk_store_row(first + key * result->strides[2], sums, depth, 1, false);
}

/* Passes every `step`-th block from number `first` on over the span. */
static void pass_over(const backward_task *task, key_range range, int64_t first, int64_t step) {
    int64_t rows = sheet_rows(task->sheet.problem), width = range.end - range.first;
    typed_matrix keys = some_rows(task->sheet.keys, range.first, range.end);
    packed_span span = {.range = range,
                        wk_pack_panels(task->keys_across, transposed(keys)),
                        wk_pack_panels(task->values_across,
                                       transposed(some_rows(task->sheet.values, range.first, range.end)))};
    if (task->wants_queries) span.keys = wk_pack_panels(task->keys, keys);
    memset(task->key_sums, 0, sizeof(float) * (size_t)(width * task->query_stride));
    memset(task->value_sums, 0, sizeof(float) * (size_t)(width * task->grad_stride));
    for (int64_t block = first; block * BLOCK_ROWS < rows; block += step) {
        int64_t end = wk_min(rows, (block + 1) * BLOCK_ROWS), most = task->together[block] ? BLOCK_ROWS : 1;
        for (int64_t r = block * BLOCK_ROWS; r < end; r += most)
            add_block(task, &span, task->rows + r, wk_min(most, end - r));
    }
    if (task->wants_keys) store_span(task, WK_KEY_GRAD, task->key_sums, task->query_stride, range);
    if (task->wants_values) store_span(task, WK_VALUE_GRAD, task->value_sums, task->grad_stride, range);
}

static void run_task(void *context, int64_t index, int worker) {
    const backward_call *call = context;
    const wk_attention *problem = call->problem;
    const wk_attention_result *results = call->arrays->results;
    backward_task task = lay_out(problem, &(scratch_carver){wk_worker_scratch(call->workspace, worker), 0});
    int64_t tasks = wk_max(1, 2 * call->parts), part = index % tasks / 2;
    bool shares_rows = call->parts && index % 2, shares_keys = call->parts && !shares_rows;
    task.wants_queries = results[WK_QUERY_GRAD].first && !shares_keys;
    task.wants_keys = results[WK_KEY_GRAD].first && !shares_rows;
    task.wants_values = results[WK_VALUE_GRAD].first && !shares_rows;
    if (!task.wants_queries && !task.wants_keys && !task.wants_values) return;
    task.sheet.arrays = call->arrays;
    wk_open_sheet(&task.sheet, index / tasks);

    /* Parts take blocks or spans in turn, which evens out a causal sheet. */
    int64_t first_block = shares_rows ? part : 0, block_step = shares_rows ? call->parts : 1;
    sheet_bounds bounds = {0};
    for (int64_t block = first_block; block * BLOCK_ROWS < sheet_rows(problem); block += block_step) {
        attention_row *rows = task.rows + block * BLOCK_ROWS;
        int64_t count = wk_min(BLOCK_ROWS, sheet_rows(problem) - block * BLOCK_ROWS);
        wk_list_rows(&task.sheet, rows, block * BLOCK_ROWS, count);
        task.together[block] = wk_may_skip(&task.sheet, rows, count, &bounds);
        for (int64_t r = 0; r < count && task.wants_queries; r++)
            memset(query_grad_row(&task, &rows[r]), 0, sizeof(float) * (size_t)problem->depth);
    }
    int64_t key_step = (shares_keys ? call->parts : 1) * SPAN_KEYS;
    for (int64_t key = shares_keys ? part * SPAN_KEYS : 0; key < problem->keys; key += key_step)
        pass_over(&task, (key_range){key, wk_min(problem->keys, key + SPAN_KEYS)}, first_block, block_step);
}

static void run_backward(const wk_attention *problem, const wk_attention_arrays *arrays,
                         const wk_workspace *workspace) {
    backward_call call = {problem, arrays, workspace, 0};
    wk_team *team = attention_team(problem, workspace);
    int64_t sheets = sheet_count(problem), threads = team ? workspace->target.threads : 1;
    /* Shared sheets take seven products for five. */
    if (5 * wk_round_up(sheets, threads) > 7 * sheets)
        call.parts = wk_min(wk_ceil_div(2 * threads, sheets),
                            wk_ceil_div(wk_max(problem->keys, sheet_rows(problem)), SPAN_KEYS));
    wk_parallel(team, sheets * wk_max(1, 2 * call.parts), run_task, &call);
}

const wk_attention_kernel WK_PER_ISA(wk_attention_backward) = {backward_scratch, run_backward};
