/* A task owns some rows of a sheet. It packs a span of keys and values at a time, and passes its rows over it
 * in blocks whose scores stay in L1. Each row keeps its largest score so far, and its sums relative to that
 * (Milakov and Gimelshein, 2018; Dao et al., 2022).
 *
 * A sheet is one key head of one batch element, with the queries of all heads that share it. The stepwise
 * form takes all keys at once, since it normalises before the second product. */
#include "kernels/amx/isa/amx.h"
#include "kernels/attention/isa/attention_rows.h"
#include "kernels/gemm/isa/pairs.h"

enum {
    SPAN_KEYS = 256, /* decides the bits */
    BLOCK_ROWS = 4 * TILE_ROWS,
    MOST_BLOCK_ROWS = BLOCK_ROWS + TILE_ROWS - 1, /* The last block takes what would not fill a tile. */
    SIDE_BY_SIDE = 3, /* rows, so that the steps of their exponentials do not wait for each other */
    SMALL_SHEET_KEYS = 128,
    TASK_ROWS = 12 * BLOCK_ROWS,
};

typedef struct {
    const wk_attention *problem;
    const wk_attention_arrays *arrays;
    const wk_workspace *workspace;
    int64_t parts, part_rows; /* of a sheet */
    sheet_bounds bounds[WK_MAX_THREADS];
} forward_call;

typedef struct {
    attention_sheet sheet;
    int64_t span, query_stride, score_stride, sum_stride;
    const amx_kernels *amx; /* or NULL; with it, keys and values are in pairs, and queries are not scaled */
    attention_row *rows;
    float *queries, *keys, *values, *scores;
    /* For each row: its weighted values, its largest score, and the weights' total, lane by lane. */
    float *sums, *peaks, *totals;
    intptr_t next_sheet[WK_VALUE + 1]; /* by operand: its first row; or 0, if nothing is fetched ahead */
} forward_task;

/* A stepwise softmax needs all of a row before its first weight. */
static int64_t span_keys(const wk_attention *problem) {
    return problem->stepwise ? problem->keys : wk_min(problem->keys, SPAN_KEYS);
}

static forward_task lay_out(const wk_attention *problem, scratch_carver *carver) {
    int64_t rows = wk_min(TASK_ROWS, sheet_rows(problem)), span = span_keys(problem);
    forward_task task = {.sheet = {.problem = problem},
                         .span = span,
                         .query_stride = wk_round_up(problem->depth, WK_LINE_FLOATS),
                         .score_stride = wk_odd_lines(span),
                         .sum_stride = wk_odd_lines(problem->value_depth)};
    task.rows = carve(carver, rows, sizeof(attention_row));
    task.queries = carve(carver, rows * task.query_stride, sizeof(float));
    task.keys = carve(carver, panel_floats(problem->depth, span), sizeof(float));
    task.values = carve(carver, panel_floats(span, problem->value_depth), sizeof(float));
    task.scores = carve(carver, wk_min(MOST_BLOCK_ROWS, rows) * task.score_stride, sizeof(float));
    task.sums = carve(carver, rows * task.sum_stride, sizeof(float));
    task.peaks = carve(carver, rows, sizeof(float));
    task.totals = carve(carver, rows * LANES, sizeof(float));
    task.sheet.words = carve(carver, task.score_stride, sizeof(uint32_t));
    return task;
}

static wk_scratch forward_scratch(const wk_attention *problem) {
    scratch_carver counter = {0};
    lay_out(problem, &counter);
    return (wk_scratch){0, counter.used};
}

/* What a row's scores are measured from. */
static float origin_of(const wk_attention *problem, float peak) {
    return peak == -INFINITY && !problem->empty_rows_are_nan ? 0 : peak;
}

/* Turns the scores of row `r` into weights, and moves its earlier sums to a new peak. */
static void weigh(const forward_task *task, int64_t r, float *scores, key_range keys, float peak) {
    const wk_attention *problem = task->sheet.problem;
    int64_t count = keys.end - keys.first;
    vec total = vec_load(task->totals + r * LANES);
    if (peak > task->peaks[r]) {
        if (task->peaks[r] > -INFINITY) {
            vec factor = weight_of(vec_splat(task->peaks[r] - peak));
            float *sums = task->sums + r * task->sum_stride;
            for (int64_t i = 0; i < problem->value_depth; i += LANES)
                vec_store(sums + i, vec_load(sums + i) * factor);
            total *= factor;
        }
        task->peaks[r] = peak;
    }
    vec origin = vec_splat(task->peaks[r] == -INFINITY ? 0 : task->peaks[r]), added = vec_zero();
    for (int64_t i = 0; i < count; i += LANES) {
        vec weight = weight_of(vec_load(scores + i) - origin);
        vec_store(scores + i, weight);
        added += weight;
    }
    vec_store(task->totals + r * LANES, total + added);
    if (problem->kept == WK_KEEPS_ALL) return;
    wk_draw_words(&task->sheet, &task->rows[r], keys);
    for (int64_t i = 0; i < count; i += LANES)
        vec_store(scores + i, vec_keep(survives(task->sheet.words + i, problem->kept), vec_load(scores + i)));
}

#define FOR_SIDES(count) WK_UNROLL for (int side = 0; side < (count); side++)

/* vec_exp's bits, in place and side by side, for arguments that are not positive. Those need no second power
 * of two to reach infinity, and a fixed one to reach the subnormal numbers. */
WK_INLINE void to_powers(vec *x, int count) {
    enum { BIAS = 65 }; /* odd, so that the rounder is even, as vec_exp's is */
    const vec rounder = vec_splat(BIASED_ROUNDER + BIAS);
    vec shifted[SIDE_BY_SIDE], rest[SIDE_BY_SIDE], sums[SIDE_BY_SIDE];
    FOR_SIDES(count) x[side] = vec_greater(vec_splat(-104), x[side]);
    FOR_SIDES(count) shifted[side] = vec_fma(x[side], vec_splat(LOG2_E), rounder);
    FOR_SIDES(count) sums[side] = shifted[side] - rounder;
    FOR_SIDES(count) rest[side] = vec_fma(sums[side], vec_splat(-LN2_HIGH), x[side]);
    FOR_SIDES(count) rest[side] = vec_fma(sums[side], vec_splat(-LN2_LOW), rest[side]);
    FOR_SIDES(count) shifted[side] = vec_keep(x[side] > -104, vec_shift_left(shifted[side], 23));
    FOR_SIDES(count) sums[side] = vec_splat(expm1_terms[WK_COUNT_OF(expm1_terms) - 1]);
    WK_UNROLL for (int term = WK_COUNT_OF(expm1_terms) - 2; term >= 0; term--) {
        FOR_SIDES(count) sums[side] = vec_fma(sums[side], rest[side], vec_splat(expm1_terms[term]));
    }
    FOR_SIDES(count) sums[side] = vec_fma(sums[side], rest[side] * rest[side], rest[side]);
    FOR_SIDES(count) x[side] = vec_fma(sums[side], shifted[side], shifted[side]) * ldexpf(1, -BIAS);
}

/* As weigh, op by op as the IR spells a softmax, for a constant number of whole rows. */
WK_INLINE void weigh_stepwise(const forward_task *task, int64_t first, int rows, float *scores,
                              int64_t count) {
    const int64_t stride = task->score_stride;
    float origins[SIDE_BY_SIDE];
    vec weights[SIDE_BY_SIDE];
    dvec low[SIDE_BY_SIDE], high[SIDE_BY_SIDE];
    FOR_SIDES(rows) origins[side] = origin_of(task->sheet.problem, task->peaks[first + side]);
    FOR_SIDES(rows) low[side] = high[side] = (dvec){0};
    for (int64_t i = 0; i < count; i += LANES) {
        FOR_SIDES(rows) weights[side] = vec_load(scores + side * stride + i) - origins[side];
        to_powers(weights, rows);
        FOR_SIDES(rows) vec_store(scores + side * stride + i, weights[side]);
    }
    for (int64_t i = 0; i < count; i += LANES) {
        FOR_SIDES(rows) {
            low[side] += dvec_load_floats(scores + side * stride + i);
            high[side] += dvec_load_floats(scores + side * stride + i + WIDE_LANES);
        }
    }
    FOR_SIDES(rows) task->totals[(first + side) * LANES] = (float)dvec_total(low[side] + high[side]);
}

/* The rows of a small sheet lie too far apart, and are too soon done with, for the hardware to fetch them
 * ahead. So each row asks for its place in the output, and for its like in the next sheet. */
WK_INLINE void fetch_ahead(const forward_task *task, const attention_row *row) {
    const wk_attention *problem = task->sheet.problem;
    const wk_attention_result *output = &task->sheet.arrays->results[WK_OUTPUT];
    for (int64_t i = 0; i < 4 * problem->value_depth; i += WK_LINE_BYTES) {
        prefetch_address((intptr_t)output->first + 4 * row_offset(&task->sheet, row, output->strides) + i);
        for (int operand = WK_QUERY; operand <= WK_VALUE; operand++)
            prefetch_address(task->next_sheet[operand] + 4 * row->query * problem->strides[operand][2] + i);
    }
}

/* Apart from that, so that no row waits for its own total. */
static void normalise(float *weights, int64_t count, float total) {
    const float factor = total == 0 ? 1 : 1 / total;
    for (int64_t i = 0; i < count; i += LANES) vec_store(weights + i, vec_load(weights + i) * factor);
}

/* The span's keys, transposed, and its values. */
typedef struct {
    key_range range;
    right_factor keys, values;
} packed_span;

/* In place. */
static void pair_panels(float *panels, int64_t rows, int64_t columns) {
    for (int64_t column = 0; column < columns; column += TILE_COLUMNS)
        wk_pair_rows(panels + column * rows, panels + column * rows, rows, TILE_COLUMNS);
}

static packed_span pack_span(const forward_task *task, key_range range, int64_t rows) {
    packed_span span = {.range = range};
    span.keys = wk_pack_panels(task->keys, transposed(some_rows(task->sheet.keys, range.first, range.end)));
    typed_matrix values = some_rows(task->sheet.values, range.first, range.end);
    if (!task->amx && rows <= TILE_ROWS && values.dtype == WK_F32 && values.column_stride == 1 &&
        values.columns % LANES == 0)
        span.values = (right_factor){values.first, TILE_COLUMNS, values.row_stride};
    else
        span.values = wk_pack_panels(task->values, values);
    if (!task->amx) return span;
    pair_panels(task->keys, task->sheet.problem->depth, values.rows);
    pair_panels(task->values, values.rows, values.columns);
    return span;
}

/* Only AMX needs `scale`. The right factor starts at its row `k`. */
static void multiply(const forward_task *task, product_block to, left_factor left, right_factor right,
                     int64_t k, int64_t depth, float scale) {
    if (task->amx)
        task->amx->multiply_block(to, left, right_part(right, k / 2, 0), depth, scale);
    else
        wk_multiply_block(to, left, right_part(right, k, 0), depth);
}

/* Adds the span's part to the sums of `count` rows from `first` on. */
static void attend(const forward_task *task, const packed_span *span, int64_t first, int64_t count) {
    const wk_attention *problem = task->sheet.problem;
    key_range keys = keys_seen(task->rows + first, count, span->range);
    if (keys.first >= keys.end) return;
    const product_block block = {task->scores, count, keys.end - keys.first, task->score_stride, false};
    multiply(task, block, (left_factor){task->queries + first * task->query_stride, task->query_stride, 1},
             right_part(span->keys, 0, keys.first - span->range.first), 0, problem->depth, task->sheet.scale);
    float peaks[MOST_BLOCK_ROWS];
    wk_finish_scores(&task->sheet, task->rows + first, block, keys.first, peaks);
    if (problem->stepwise) memcpy(task->peaks + first, peaks, sizeof(float) * (size_t)count);
    for (int64_t r = 0, rows; r < count; r += rows) {
        float *scores = task->scores + r * task->score_stride;
        rows = problem->stepwise && count - r >= SIDE_BY_SIDE ? SIDE_BY_SIDE : 1;
        for (int64_t i = 0; task->next_sheet[0] && i < rows; i++)
            fetch_ahead(task, &task->rows[first + r + i]);
        if (!problem->stepwise)
            weigh(task, first + r, scores, keys, peaks[r]);
        else if (rows > 1)
            weigh_stepwise(task, first + r, SIDE_BY_SIDE, scores, block.columns);
        else
            weigh_stepwise(task, first + r, 1, scores, block.columns);
    }
    for (int64_t r = 0; problem->stepwise && r < count; r++)
        normalise(task->scores + r * task->score_stride, block.columns, task->totals[(first + r) * LANES]);
    int64_t slice = problem->stepwise ? matrix_slice(problem->keys) : SPAN_KEYS;
    product_block sums = {task->sums + first * task->sum_stride, count, problem->value_depth,
                          task->sum_stride, true};
    for (int64_t key = keys.first, end; key < keys.end; key = end) {
        end = wk_min(keys.end, (key / slice + 1) * slice);
        multiply(task, sums, (left_factor){task->scores + key - keys.first, task->score_stride, 1},
                 span->values, key - span->range.first, end - key, 1);
    }
}

static void store_results(const forward_task *task, int64_t r) {
    const wk_attention *problem = task->sheet.problem;
    const wk_attention_result *results = task->sheet.arrays->results;
    vec lanes = vec_load(task->totals + r * LANES);
    float total = problem->stepwise ? lanes[0] : (float)dvec_total(dvec_low(lanes) + dvec_high(lanes));
    if (total == 0) total = problem->empty_rows_are_nan ? NAN : 1;
    if (results[WK_OUTPUT].first)
        wk_store_row(results[WK_OUTPUT].first +
                         row_offset(&task->sheet, &task->rows[r], results[WK_OUTPUT].strides),
                     task->sums + r * task->sum_stride, problem->value_depth,
                     problem->stepwise ? 1 : dropout_factor(problem) / total, false);
    if (!results[WK_TOTALS].first) return;
    float *pair =
        results[WK_TOTALS].first + row_offset(&task->sheet, &task->rows[r], results[WK_TOTALS].strides);
    pair[0] = origin_of(problem, task->peaks[r]);
    pair[1] = total;
}

static void aim_ahead(forward_task *task) {
    const wk_attention *problem = task->sheet.problem;
    const bool is_last_head = task->sheet.key_head + 1 == problem->heads;
    for (int operand = WK_QUERY; operand <= WK_VALUE; operand++) {
        const int64_t *strides = problem->strides[operand];
        task->next_sheet[operand] = (intptr_t)task->sheet.arrays->operands[operand] +
                                    4 * (task->sheet.batch + is_last_head) * strides[0] +
                                    4 * (is_last_head ? 0 : task->sheet.key_head + 1) * strides[1];
    }
}

static void run_task(void *context, int64_t index, int worker) {
    forward_call *call = context;
    const wk_attention *problem = call->problem;
    forward_task task = lay_out(problem, &(scratch_carver){wk_worker_scratch(call->workspace, worker), 0});
    task.sheet.arrays = call->arrays;
    if (problem->may_round && sheet_rows(problem) >= AMX_STRIP && problem->depth >= AMX_STRIP)
        task.amx = wk_amx();
    wk_open_sheet(&task.sheet, index / call->parts);
    /* A causal sheet's last rows are the most work, and so go first. */
    int64_t first = (call->parts - 1 - index % call->parts) * call->part_rows;
    int64_t count = wk_min(call->part_rows, sheet_rows(problem) - first);
    wk_list_rows(&task.sheet, task.rows, first, count);
    const bool is_tame = wk_may_skip(&task.sheet, task.rows, count, &call->bounds[worker]);
    if (problem->keys <= SMALL_SHEET_KEYS && problem->dtype == WK_F32 && task.sheet.group == 1)
        aim_ahead(&task);
    wk_copy_rows(task.queries, task.query_stride, &task.sheet, task.rows, count, WK_QUERY,
                 problem->stepwise || task.amx ? 1 : task.sheet.scale);
    memset(task.sums, 0, sizeof(float) * (size_t)(count * task.sum_stride));
    memset(task.totals, 0, sizeof(float) * (size_t)(count * LANES));
    for (int64_t r = 0; r < count; r++) task.peaks[r] = -INFINITY;

    key_range seen = keys_seen(task.rows, count, (key_range){0, problem->keys});
    for (int64_t key = seen.first / task.span * task.span; key < seen.end; key += task.span) {
        packed_span span = pack_span(&task, common_keys(seen, (key_range){key, key + task.span}), count);
        for (int64_t r = 0, rows; r < count; r += rows) {
            rows = !is_tame ? 1 : count - r > MOST_BLOCK_ROWS ? BLOCK_ROWS : count - r;
            attend(&task, &span, r, rows);
        }
    }
    for (int64_t r = 0; r < count; r++) store_results(&task, r);
}

static void run_forward(const wk_attention *problem, const wk_attention_arrays *arrays,
                        const wk_workspace *workspace) {
    forward_call call;
    call.problem = problem, call.arrays = arrays, call.workspace = workspace;
    wk_team *team = attention_team(problem, workspace);
    int64_t threads = team ? workspace->target.threads : 1, rows = sheet_rows(problem),
            sheets = sheet_count(problem);
    for (int64_t worker = 0; worker < threads; worker++) call.bounds[worker].sheet = 0;
    int64_t wanted = sheets % threads ? wk_ceil_div(4 * threads, sheets) : 1;
    call.part_rows = wk_round_up(wk_ceil_div(rows, wk_max(wanted, wk_ceil_div(rows, TASK_ROWS))), BLOCK_ROWS);
    call.parts = wk_ceil_div(rows, call.part_rows);
    wk_parallel(team, sheets * call.parts, run_task, &call);
}

const wk_attention_kernel WK_PER_ISA(wk_attention_forward) = {forward_scratch, run_forward};
