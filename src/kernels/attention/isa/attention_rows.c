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
    sheet->scale = *(const float *)sheet->arrays->operands[WK_SCALE];
    if (problem->mask >= WK_SHOWING_MASK)
        sheet->fill = ((const float *)sheet->arrays->operands[WK_SCALE])[problem->strides[WK_SCALE][0]];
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

static mask_row mask_of(const attention_sheet *sheet, const attention_row *row) {
    const wk_attention *problem = sheet->problem;
    const int64_t *strides = problem->strides[WK_SCORE_MASK];
    int64_t offset = row_offset(sheet, row, strides) * (problem->mask == WK_ADDED_MASK ? 4 : 1);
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
        *row = (attention_row){sheet->key_head * sheet->group + member, query, {0, end}, INFINITY};
        if (++member == sheet->group) member = 0, query++;
        if (problem->mask == WK_NO_MASK) continue;
        if (row > rows && row_offset(sheet, row, mask_strides) == row_offset(sheet, row - 1, mask_strides) &&
            (!problem->causal || row->query == row[-1].query))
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
    for (int64_t r = 0; r < count; r++, to += stride) {
        typed_matrix row = operand_row(sheet, &rows[r], operand);
        wk_widen_matrix(to, stride, &row);
        for (int64_t i = 0; i < row.columns && factor != 1; i += LANES)
            vec_store(to + i, vec_load(to + i) * factor);
    }
}

static void apply_mask(mask_row mask, float *scores, key_range keys) {
    int64_t key = keys.first;
    for (; mask.stride == 1 && key + LANES <= keys.end; key += LANES, scores += LANES)
        vec_store(scores, masked_vector(mask, key, vec_load(scores)));
    for (; key < keys.end; key++, scores++) *scores = masked(mask, key, *scores);
}

/* Sets the scores from `first` up to `padded`, which is a whole number of vectors, to -inf. */
static void blank_from(float *scores, int64_t first, int64_t padded) {
    const ivec positions = vec_lane_numbers();
    int32_t kept = (int32_t)(first % LANES);
    for (int64_t i = first - kept; i < padded; i += LANES, kept = 0)
        vec_store(scores + i, vec_select(positions < kept, vec_load(scores + i), vec_splat(-INFINITY)));
}

float wk_finish_scores(const attention_sheet *sheet, const attention_row *row, float *scores,
                       key_range keys) {
    const wk_attention *problem = sheet->problem;
    int64_t count = keys.end - keys.first, padded = wk_round_up(count, LANES), i = 0;
    for (int64_t at = 0; problem->stepwise && at < padded; at += LANES) {
        vec score = vec_load(scores + at);
        vec_store(scores + at, problem->divides ? score / sheet->scale : score * sheet->scale);
    }
    if (problem->mask != WK_NO_MASK) apply_mask(mask_of(sheet, row), scores, keys);
    blank_from(scores, problem->causal ? wk_max(0, wk_min(count, row->query + 1 - keys.first)) : count,
               padded);
    vec peaks[4] = {vec_splat(-INFINITY), vec_splat(-INFINITY), vec_splat(-INFINITY), vec_splat(-INFINITY)};
    for (; i + 4 * (int64_t)LANES <= padded; i += 4 * (int64_t)LANES) {
        WK_UNROLL for (int64_t v = 0; v < 4; v++) peaks[v] =
            vec_greater(vec_load(scores + i + v * LANES), peaks[v]);
    }
    for (; i < padded; i += LANES) peaks[0] = vec_greater(vec_load(scores + i), peaks[0]);
    return greatest_lane(vec_greater(vec_greater(peaks[0], peaks[1]), vec_greater(peaks[2], peaks[3])));
}

void wk_draw_words(const attention_sheet *sheet, const attention_row *row, key_range keys) {
    const int64_t *strides = sheet->problem->strides[WK_SEEDS];
    const int64_t *seeds = sheet->arrays->operands[WK_SEEDS];
    philox_run(sheet->words, (uint64_t)seeds[sheet->batch * strides[0] + row->head * strides[1]],
               (uint64_t)(row->query * sheet->problem->keys + keys.first),
               wk_round_up(keys.end - keys.first, LANES));
}

void wk_store_row(float *to, const float *from, int64_t count, float factor, bool adds) {
    for (int64_t i = 0; i < count; i += LANES) {
        int lanes = (int)wk_min(LANES, count - i);
        vec value = vec_load(from + i) * factor;
        store_lanes(to + i, adds ? value + load_lanes(to + i, lanes) : value, lanes);
    }
}
