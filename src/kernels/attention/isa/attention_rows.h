/* What attention's two directions share: finding a row's operands and its keys, and making its scores.
 *
 * A sheet is one key head of one batch element. Its rows are the queries of all the heads that share that
 * key head, query by query, so that neighbouring rows see nearly the same keys. */
#ifndef WK_KERNELS_ISA_ATTENTION_ROWS_H
#define WK_KERNELS_ISA_ATTENTION_ROWS_H

#include "kernels/attention/attention.h"
#include "kernels/gemm/isa/blocks.h"
#include "kernels/math/vec_math.h"

typedef struct {
    const wk_attention *problem;
    const wk_attention_arrays *arrays;
    int64_t batch, key_head, group; /* `group` heads share the key head */
    float scale, fill;
    typed_matrix keys, values;
    uint32_t *words; /* random, with room for a span of keys */
} attention_sheet;

typedef struct {
    int64_t first, end;
} key_range;

typedef struct {
    int64_t head, query;
    int64_t mask;   /* the offset of its row in that operand */
    key_range seen; /* the keys outside get no weight, provided that the operands are tame */
    float gap;      /* by how much the mask lowers those that it alone puts outside */
} attention_row;

static inline int64_t sheet_count(const wk_attention *problem) { return problem->batch * problem->key_heads; }

static inline int64_t sheet_rows(const wk_attention *problem) {
    return problem->heads / problem->key_heads * problem->queries;
}

/* Waking another thread costs more than this much work takes. */
static inline wk_team *attention_team(const wk_attention *problem, const wk_workspace *workspace) {
    double products = (double)(sheet_count(problem) * (sheet_rows(problem) + 2)) *
                      (double)(problem->keys * (problem->depth + problem->value_depth));
    return products < 1e5 ? NULL : workspace->team;
}

/* The offset of a row in an operand or a result that has one for each query. */
static inline int64_t row_offset(const attention_sheet *sheet, const attention_row *row,
                                 const int64_t *strides) {
    return sheet->batch * strides[0] + row->head * strides[1] + row->query * strides[2];
}

/* The row of the query, or of the output's gradient. */
static inline typed_matrix operand_row(const attention_sheet *sheet, const attention_row *row, int operand) {
    const wk_attention *problem = sheet->problem;
    wk_dtype dtype = operand == WK_QUERY ? problem->dtype : WK_F32;
    const int64_t *strides = problem->strides[operand];
    return (typed_matrix){
        element_at(dtype, sheet->arrays->operands[operand], row_offset(sheet, row, strides)),
        dtype,
        1,
        operand == WK_QUERY ? problem->depth : problem->value_depth,
        0,
        strides[3]};
}

static inline key_range common_keys(key_range a, key_range b) {
    return (key_range){wk_max(a.first, b.first), wk_min(a.end, b.end)};
}

/* The keys of `span` that any of the rows sees, from the start of a panel. */
static inline key_range keys_seen(const attention_row *rows, int64_t count, key_range span) {
    key_range seen = rows[0].seen;
    for (int64_t r = 1; r < count; r++)
        seen = (key_range){wk_min(seen.first, rows[r].seen.first), wk_max(seen.end, rows[r].seen.end)};
    seen.first = seen.first / TILE_COLUMNS * TILE_COLUMNS;
    return common_keys(seen, span);
}

/* What survives dropout is scaled up by this. */
static inline float dropout_factor(const wk_attention *problem) {
    return problem->kept ? (float)WK_KEEPS_ALL / (float)problem->kept : 0;
}

WK_INLINE ivec survives(const uint32_t *words, int32_t kept) {
    return ((ivec)vec_load((const float *)words) & (WK_KEEPS_ALL - 1)) < kept;
}

WK_INLINE float greatest_lane(vec lanes) {
    WK_UNROLL for (int distance = LANES / 2; distance > 0; distance /= 2) lanes =
        vec_greater(vec_shuffle(lanes, vec_lane_numbers() ^ distance), lanes);
    return lanes[0];
}

/* exp(x) for x up to 88, which is 0 from -88 down. The relative error is below 3e-7 + 2e-8 |x|. */
WK_INLINE vec weight_of(vec x) {
    static const float terms[] = {
        1, 0.693147004f, 0.240222469f, 0.0555071123f, 0.00967129413f, 0.0013269406f};
    x = vec_greater(vec_splat(-88), x);
    vec shifted = vec_fma(x, vec_splat(LOG2_E), vec_splat(BIASED_ROUNDER));
    vec fraction = vec_fma(x, vec_splat(LOG2_E), BIASED_ROUNDER - shifted);
    return polynomial(fraction, terms, WK_COUNT_OF(terms)) * (vec)((uvec)shifted << 23);
}

/* Hands out a worker's scratch, by whole lines. Without memory it only counts. */
typedef struct {
    char *memory;
    size_t used;
} scratch_carver;

static inline void *carve(scratch_carver *carver, int64_t count, size_t size) {
    size_t start = carver->used;
    carver->used += (size_t)wk_round_up(count * (int64_t)size, WK_LINE_BYTES);
    return carver->memory ? carver->memory + start : NULL;
}

/* Bounds on a sheet's magnitudes, which a worker keeps from task to task. */
typedef struct {
    int64_t sheet;  /* its number plus one, or 0 */
    double largest; /* no less than any value, product or sum of them; NaN or infinite if one is */
    double score;   /* no less than any score */
} sheet_bounds;

#define wk_open_sheet WK_PER_ISA(wk_open_sheet)
#define wk_list_rows WK_PER_ISA(wk_list_rows)
#define wk_may_skip WK_PER_ISA(wk_may_skip)
#define wk_copy_rows WK_PER_ISA(wk_copy_rows)
#define wk_finish_scores WK_PER_ISA(wk_finish_scores)
#define wk_draw_words WK_PER_ISA(wk_draw_words)
#define wk_store_row WK_PER_ISA(wk_store_row)

/* Fills in what depends on the sheet's number. */
void wk_open_sheet(attention_sheet *sheet, int64_t number);
void wk_list_rows(const attention_sheet *sheet, attention_row *rows, int64_t first, int64_t count);
/* Whether the keys that the rows do not see can be left out: a NaN or an infinity would show through a weight
 * of zero, and a huge score through a finite mask. If not, the rows get the keys that eager would multiply,
 * and each must be computed alone. */
bool wk_may_skip(const attention_sheet *sheet, attention_row *rows, int64_t count, sheet_bounds *bounds);
/* Copies the rows of the query or of the output's gradient, times `factor`. */
void wk_copy_rows(float *to, int64_t stride, const attention_sheet *sheet, const attention_row *rows,
                  int64_t count, int operand, float factor);
/* Masks the rows' scores, which start at `key`, and pads them to a whole vector with -inf. `peaks` gets each
 * row's largest but NaN. */
void wk_finish_scores(const attention_sheet *sheet, const attention_row *rows, product_block scores,
                      int64_t key, float *peaks);
/* Fills the sheet's `words` for those keys of the row. */
void wk_draw_words(const attention_sheet *sheet, const attention_row *row, key_range keys);
/* to[i] = from[i] * factor, added to what is there if `adds`. `from` ends on a whole vector. */
void wk_store_row(float *to, const float *from, int64_t count, float factor, bool adds);

#endif
