/* Finds the keys that each row sees, and masks its scores. Keys hidden at either end of a row, by a bool mask
 * or by an added one of -1000 or less without a bias, are not multiplied. They are still read once, to prove
 * that they are finite and that no score could outweigh the mask; otherwise they are multiplied after all. */
#include "kernels/attention/isa/attention_rows.h"
#include "kernels/math/vec_philox.h"
#include "kernels/vec/finish.h"

/* A mask may hide keys if it lowers their scores by this much. */
#define HIDING (-1000.0f)
/* Eager's fused kernel multiplies the keys that are in the future up to a multiple of this. */
enum { CAUSAL_REACH = 512 };

void wk_open_sheet(attention_sheet *sheet, int64_t number) {
    const wk_attention *problem = sheet->problem;
    sheet->batch = number / problem->key_heads;
    sheet->key_head = number % problem->key_heads;
    sheet->group = problem->heads / problem->key_heads;
    const float *scales = sheet->arrays->operands[WK_SCALE];
    const int64_t *steps = problem->strides[WK_SCALE];
    if (problem->mask >= WK_SHOWING_MASK)
        sheet->scale = scales[0], sheet->fill = scales[steps[0]];
    else
        sheet->scale = scales[sheet->batch * steps[0] + sheet->key_head * steps[1]];
    for (int operand = WK_KEY; operand <= WK_VALUE; operand++) {
        const int64_t *strides = problem->strides[operand];
        const void *first = element_at(problem->dtype, sheet->arrays->operands[operand],
                                       sheet->batch * strides[0] + sheet->key_head * strides[1]);
        *(operand == WK_KEY ? &sheet->keys : &sheet->values) =
            (typed_matrix){first,         problem->dtype,
                           problem->keys, operand == WK_KEY ? problem->depth : problem->value_depth,
                           strides[2],    strides[3]};
    }
}

typedef uint8_t bvec __attribute__((vector_size(LANES)));

typedef struct {
    const void *first;
    int64_t stride;
    wk_mask_kind kind;
    float fill;
} mask_row;

WK_INLINE mask_row mask_of(const attention_sheet *sheet, const attention_row *row) {
    const wk_attention *problem = sheet->problem;
    const int64_t *strides = problem->strides[WK_SCORE_MASK];
    int64_t offset = row->mask * (problem->mask == WK_ADDED_MASK ? 4 : 1);
    return (mask_row){(const char *)sheet->arrays->operands[WK_SCORE_MASK] + offset, strides[3],
                      problem->mask, sheet->fill};
}

/* A score, once it is masked. */
WK_INLINE float masked(mask_row mask, int64_t key, float score) {
    if (mask.kind == WK_ADDED_MASK) return score + ((const float *)mask.first)[key * mask.stride];
    bool is_true = ((const uint8_t *)mask.first)[key * mask.stride];
    return is_true == (mask.kind == WK_HIDING_MASK) ? mask.fill : score;
}

/* The same for a whole vector of keys in a dense row. */
WK_INLINE vec masked_vector(mask_row mask, int64_t key, vec scores) {
    if (mask.kind == WK_ADDED_MASK) return scores + vec_load((const float *)mask.first + key);
    bvec bytes;
    memcpy(&bytes, (const uint8_t *)mask.first + key, sizeof bytes);
    ivec is_false = __builtin_convertvector(bytes, ivec) == 0;
    return vec_select(mask.kind == WK_HIDING_MASK ? ~is_false : is_false, vec_splat(mask.fill), scores);
}

/* Narrows the row's keys from both ends, past those that the mask hides. */
static void trim(attention_row *row, mask_row mask) {
    key_range seen = row->seen;
    if (masked(mask, 0, 0) > HIDING && masked(mask, seen.end - 1, 0) > HIDING) return;
    vec highest = vec_splat(-INFINITY);
    for (int from_end = 0; from_end < 2; from_end++) {
        int64_t *bound = from_end ? &seen.end : &seen.first, step = from_end ? -1 : 1;
        for (; mask.stride == 1 && seen.end - seen.first >= LANES; *bound += step * LANES) {
            vec part = masked_vector(mask, *bound - (int64_t)from_end * LANES, vec_zero());
            if (vec_any(~(part <= HIDING))) break;
            highest = vec_greater(part, highest);
        }
        for (; seen.first < seen.end && masked(mask, *bound - from_end, 0) <= HIDING; *bound += step)
            highest = vec_greater(vec_splat(masked(mask, *bound - from_end, 0)), highest);
    }
    if (seen.first == seen.end) return;
    row->seen = seen;
    row->gap = masked(mask, seen.first, 0) - greatest_lane(highest);
}

void wk_list_rows(const attention_sheet *sheet, attention_row *rows, int64_t first, int64_t count) {
    const wk_attention *problem = sheet->problem;
    const int64_t *mask_strides = problem->strides[WK_SCORE_MASK];
    int64_t query = first / sheet->group, member = first % sheet->group;
    for (attention_row *row = rows; row < rows + count; row++) {
        int64_t end = problem->causal ? wk_min(query + 1, problem->keys) : problem->keys;
        *row = (attention_row){sheet->key_head * sheet->group + member, query, 0, {0, end}, INFINITY};
        row->mask = row_offset(sheet, row, mask_strides);
        if (++member == sheet->group) member = 0, query++;
        if (problem->mask == WK_NO_MASK || problem->biased) continue; /* a bias could outweigh the mask */
        if (row > rows && row->mask == row[-1].mask && (!problem->causal || row->query == row[-1].query))
            row->seen = row[-1].seen, row->gap = row[-1].gap;
        else
            trim(row, mask_of(sheet, row));
    }
}

/* Of the query or the output's gradient; the sum over the heads keeps a NaN. */
static double largest_in_rows(const attention_sheet *sheet, int operand) {
    double largest = 0;
    for (int64_t member = 0; member < sheet->group; member++) {
        typed_matrix rows =
            operand_row(sheet, &(attention_row){.head = sheet->key_head * sheet->group + member}, operand);
        rows.rows = sheet->problem->queries;
        rows.row_stride = sheet->problem->strides[operand][2];
        largest += wk_largest_magnitude(rows);
    }
    return largest;
}

static sheet_bounds find_bounds(const attention_sheet *sheet, int64_t number) {
    const wk_attention *problem = sheet->problem;
    double scale = problem->divides ? 1 / fabs((double)sheet->scale) : fabs((double)sheet->scale);
    double query = largest_in_rows(sheet, WK_QUERY);
    double product = (double)problem->depth * query * wk_largest_magnitude(sheet->keys);
    double value = wk_largest_magnitude(sheet->values), largest = (query + product) * (scale + 1) + value;
    if (sheet->arrays->operands[WK_GRAD])
        largest += (double)problem->value_depth * largest_in_rows(sheet, WK_GRAD) * (value + 1) *
                   dropout_factor(problem);
    return (sheet_bounds){number + 1, largest, product * scale};
}

static bool is_tame(const attention_sheet *sheet, const attention_row *row, const sheet_bounds *bounds) {
    double largest = bounds->largest;
    if (sheet->arrays->operands[WK_GRAD]) {
        const int64_t *strides = sheet->problem->strides[WK_ROWS];
        const float *facts =
            (const float *)sheet->arrays->operands[WK_ROWS] + row_offset(sheet, row, strides);
        /* A peak that was not computed from these operands says nothing about the hidden keys. */
        if (!(facts[0] > HIDING / 2 || row->gap == INFINITY) || !isfinite(facts[0])) return false;
        largest += fabsf(facts[strides[3]]) + fabsf(facts[2 * strides[3]]);
    }
    return largest < 1e30 && 4 * bounds->score + 256 < row->gap;
}

bool wk_may_skip(const attention_sheet *sheet, attention_row *rows, int64_t count, sheet_bounds *bounds) {
    const wk_attention *problem = sheet->problem;
    bool hides = false, tame = true;
    for (int64_t r = 0; r < count; r++) hides |= rows[r].seen.end - rows[r].seen.first < problem->keys;
    if (!hides) return true;
    int64_t number = sheet->batch * problem->key_heads + sheet->key_head;
    if (bounds->sheet != number + 1) *bounds = find_bounds(sheet, number);
    for (int64_t r = 0; r < count && tame; r++) tame = is_tame(sheet, &rows[r], bounds);
    if (tame) return true;
    for (int64_t r = 0; r < count; r++) {
        int64_t reach = problem->causal ? wk_round_up(rows[r].query + 1, CAUSAL_REACH) : problem->keys;
        rows[r].seen = (key_range){0, wk_min(reach, problem->keys)};
    }
    /* Rows that all have the same keys can go together again. */
    return rows[0].seen.end == rows[count - 1].seen.end;
}

void wk_copy_rows(float *to, int64_t stride, const attention_sheet *sheet, const attention_row *rows,
                  int64_t count, int operand, float factor) {
    const int64_t *strides = sheet->problem->strides[operand];
    const typed_matrix like = operand_row(sheet, rows, operand);
    const int64_t start = row_offset(sheet, rows, strides), whole = like.columns / LANES * LANES;
    for (int64_t r = 0; r < count; r++, to += stride) {
        if (like.dtype == WK_F32 && like.column_stride == 1) {
            const float *from = (const float *)like.first + (row_offset(sheet, &rows[r], strides) - start);
            for (int64_t i = 0; i < whole; i += LANES) vec_store(to + i, vec_load(from + i) * factor);
            if (whole < like.columns)
                vec_store(to + whole, vec_load_first(from + whole, (int)(like.columns - whole)) * factor);
            continue;
        }
        typed_matrix row = operand_row(sheet, &rows[r], operand);
        wk_widen_matrix(to, stride, &row);
        for (int64_t i = 0; i < row.columns && factor != 1; i += LANES)
            vec_store(to + i, vec_load(to + i) * factor);
    }
}

/* The first `lanes` of a vector of scores, once they are masked. */
WK_INLINE vec masked_lanes(mask_row mask, int64_t key, vec scores, int lanes) {
    if (mask.stride == 1 && lanes == LANES) return masked_vector(mask, key, scores);
    if (mask.stride == 1 && mask.kind == WK_ADDED_MASK)
        return scores + vec_load_first((const float *)mask.first + key, lanes);
    float each[LANES];
    vec_store(each, scores);
    for (int lane = 0; lane < lanes; lane++) each[lane] = masked(mask, key + lane, each[lane]);
    return vec_load(each);
}

/* What a row's products go through to become its scores. */
typedef struct {
    bool scales, divides;
    float scale;
    mask_row bias, mask;
} score_steps;

WK_INLINE vec score_of(const score_steps *steps, int64_t key, vec product, int lanes) {
    if (steps->scales) product = steps->divides ? product / steps->scale : product * steps->scale;
    if (steps->bias.kind != WK_NO_MASK) product = masked_lanes(steps->bias, key, product, lanes);
    return steps->mask.kind == WK_NO_MASK ? product : masked_lanes(steps->mask, key, product, lanes);
}

/* Those from `seen` up to `count` are in the future. */
WK_INLINE float finish_row(const score_steps *steps, float *scores, int64_t key, int64_t seen,
                           int64_t count) {
    const bool changes = steps->scales || steps->mask.kind != WK_NO_MASK;
    vec peak = vec_splat(-INFINITY), other = peak;
    int64_t i = 0;
    for (; i + LANES <= seen; i += LANES) {
        vec score = score_of(steps, key + i, vec_load(scores + i), LANES), greater = vec_greater(score, peak);
        if (changes) vec_store(scores + i, score);
        peak = other, other = greater; /* two chains, for the latency */
    }
    if (i < seen) {
        const int lanes = (int)(seen - i);
        vec score = vec_select(vec_lane_numbers() < lanes,
                               score_of(steps, key + i, vec_load(scores + i), lanes), vec_splat(-INFINITY));
        vec_store(scores + i, score);
        peak = vec_greater(score, peak);
        i += LANES;
    }
    for (; i < count; i += LANES) vec_store(scores + i, vec_splat(-INFINITY));
    return greatest_lane(vec_greater(peak, other));
}

/* The kinds and strides in `steps` may be constants. */
WK_INLINE void finish_rows(const attention_sheet *sheet, const attention_row *rows, product_block scores,
                           int64_t key, float *peaks, score_steps steps) {
    const int64_t count = scores.columns, *bias_strides = sheet->problem->strides[WK_SCORE_BIAS];
    const float *biases = sheet->arrays->operands[WK_SCORE_BIAS];
    const char *masks = sheet->arrays->operands[WK_SCORE_MASK];
    const bool causal = sheet->problem->causal;
    for (int64_t r = 0; r < scores.rows; r++, scores.first += scores.stride) {
        const int64_t seen = causal ? wk_max(0, wk_min(count, rows[r].query + 1 - key)) : count;
        if (steps.mask.kind != WK_NO_MASK)
            steps.mask.first = masks + rows[r].mask * (steps.mask.kind == WK_ADDED_MASK ? 4 : 1);
        if (steps.bias.kind != WK_NO_MASK)
            steps.bias.first = biases + row_offset(sheet, &rows[r], bias_strides);
        peaks[r] = finish_row(&steps, scores.first, key, seen, count);
    }
}

void wk_finish_scores(const attention_sheet *sheet, const attention_row *rows, product_block scores,
                      int64_t key, float *peaks) {
    const wk_attention *problem = sheet->problem;
    const mask_row dense = {NULL, 1, WK_ADDED_MASK, 0},
                   mask = {NULL, problem->strides[WK_SCORE_MASK][3], problem->mask, sheet->fill},
                   bias = {NULL, problem->strides[WK_SCORE_BIAS][3],
                           problem->biased ? WK_ADDED_MASK : WK_NO_MASK, 0};
    const bool adds_densely = mask.kind == WK_ADDED_MASK && mask.stride == 1 && !problem->divides;
    const float scale = problem->stepwise ? sheet->scale : 1;
    if (!problem->stepwise && mask.kind == WK_NO_MASK)
        finish_rows(sheet, rows, scores, key, peaks, (score_steps){0});
    else if (adds_densely && !problem->biased)
        finish_rows(sheet, rows, scores, key, peaks, (score_steps){true, false, scale, .mask = dense});
    else if (adds_densely && bias.stride == 1)
        finish_rows(sheet, rows, scores, key, peaks, (score_steps){true, false, scale, dense, dense});
    else
        finish_rows(sheet, rows, scores, key, peaks,
                    (score_steps){problem->stepwise, problem->divides, scale, bias, mask});
}

void wk_draw_words(const attention_sheet *sheet, const attention_row *row, key_range keys) {
    const int64_t *strides = sheet->problem->strides[WK_SEEDS];
    const int64_t *seeds = sheet->arrays->operands[WK_SEEDS];
    philox_run(sheet->words, (uint64_t)seeds[sheet->batch * strides[0] + row->head * strides[1]],
               (uint64_t)(row->query * sheet->problem->keys + keys.first),
               wk_round_up(keys.end - keys.first, LANES));
}

void wk_store_row(float *to, const float *from, int64_t count, float factor, bool adds) {
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES) {
        vec value = vec_load(from + i) * factor;
        vec_store(to + i, adds ? value + vec_load(to + i) : value);
    }
    if (i < count) {
        int lanes = (int)(count - i);
        vec value = vec_load(from + i) * factor;
        store_lanes(to + i, adds ? value + load_lanes(to + i, lanes) : value, lanes);
    }
}
