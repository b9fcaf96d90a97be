/* A task owns a block of a sheet's rows, and multiplies them by the pages as those lie. A sheet with few
 * rows, as in decoding, is also split over its keys; the parts' sums are then joined as a row's spans are. */
#include "kernels/attention/isa/attention_rows.h"
#include "kernels/attention/paged.h"
#include "kernels/vec/prefetch.h"

enum {
    SPAN_KEYS = 4 * WK_PAGE_KEYS, /* decides the bits */
    BLOCK_ROWS = 4 * TILE_ROWS,
    FEW_ROWS = 4, /* read a page as it lies */
    MOST_VECTORS = 4,
    SCORE_STRIDE = SPAN_KEYS + WK_LINE_FLOATS,
};

typedef struct {
    const wk_paged_attention *problem;
    const wk_workspace *workspace;
    int64_t group, rows, blocks; /* of a sheet */
    int64_t parts, part_keys, first_key;
    /* A row's state is its weighted values, and in its last two places its largest score and its weights'
     * total. */
    int64_t query_stride, state_stride;
} paged_call;

typedef struct {
    key_range seen;
    const void *mask; /* NULL if the row sees all of those keys as they are */
} paged_row;

typedef struct {
    const paged_call *call;
    int64_t batch, key_head, first_row, count;
    float *queries, *scores, *widened, *states;
    paged_row rows[BLOCK_ROWS];
} paged_task;

static paged_call plan(const wk_paged_attention *problem) {
    const int64_t *widths = problem->format->widths;
    paged_call call = {problem, .group = problem->heads / problem->format->heads};
    call.rows = call.group * problem->queries;
    call.blocks = wk_ceil_div(call.rows, BLOCK_ROWS);
    call.first_key = problem->first_key / SPAN_KEYS * SPAN_KEYS;
    call.part_keys = call.blocks == 1 ? SPAN_KEYS : problem->keys;
    call.parts = wk_ceil_div(problem->keys - call.first_key, call.part_keys);
    call.query_stride = wk_round_up(widths[WK_KEYS], WK_LINE_FLOATS);
    call.state_stride = wk_round_up(widths[WK_VALUES], WK_LINE_FLOATS) + WK_LINE_FLOATS;
    return call;
}

static void lay_out(paged_task *task, scratch_carver *carver) {
    const int64_t *widths = task->call->problem->format->widths;
    task->queries = carve(carver, BLOCK_ROWS * task->call->query_stride, sizeof(float));
    task->scores = carve(carver, (int64_t)BLOCK_ROWS * SCORE_STRIDE, sizeof(float));
    task->widened =
        carve(carver, WK_PAGE_KEYS * wk_max(widths[WK_KEYS], widths[WK_VALUES]) + LANES, sizeof(float));
    task->states = carve(carver, BLOCK_ROWS * task->call->state_stride, sizeof(float));
}

static int64_t sheets_of(const wk_paged_attention *problem) {
    return problem->batch * problem->format->heads;
}

static wk_scratch paged_scratch(const wk_paged_attention *problem) {
    paged_call call = plan(problem);
    scratch_carver counter = {0};
    lay_out(&(paged_task){.call = &call}, &counter);
    int64_t states = call.parts > 1 ? sheets_of(problem) * call.parts * call.rows : 0;
    return (wk_scratch){sizeof(float) * (size_t)(states * call.state_stride), counter.used};
}

/* The row's number among those of the query and of the output. */
static int64_t place_of(const paged_call *call, int64_t sheet, int64_t row) {
    const wk_paged_attention *problem = call->problem;
    int64_t batch = sheet / problem->format->heads, key_head = sheet % problem->format->heads;
    return (batch * problem->queries + row / call->group) * problem->heads + key_head * call->group +
           row % call->group;
}

static paged_row find_keys(const paged_task *task, int64_t row, key_range keys) {
    const wk_paged_attention *problem = task->call->problem;
    const int64_t *strides = problem->mask_strides, group = task->call->group;
    int64_t offset = task->batch * strides[0] + (task->key_head * group + row % group) * strides[1] +
                     row / group * strides[2];
    if (problem->mask_kind == WK_NO_MASK) return (paged_row){keys, NULL};
    if (problem->mask_kind == WK_ADDED_MASK) return (paged_row){keys, (const float *)problem->mask + offset};
    const uint8_t *mask = (const uint8_t *)problem->mask + offset;
    const uint8_t *first = memchr(mask + keys.first, true, (size_t)(keys.end - keys.first));
    if (!first) return (paged_row){{keys.end, keys.first}, NULL};
    const uint8_t *gap = memchr(first, false, (size_t)(mask + keys.end - first));
    bool has_holes = gap && memchr(gap, true, (size_t)(mask + keys.end - gap));
    return (paged_row){{first - mask, gap && !has_holes ? gap - mask : keys.end}, has_holes ? mask : NULL};
}

static const char *plane_of(const paged_task *task, int64_t key, int plane) {
    const wk_paged_attention *problem = task->call->problem;
    return problem->pages[key / WK_PAGE_KEYS * problem->batch + task->batch] +
           (size_t)task->key_head * problem->format->head_bytes + problem->format->offsets[plane];
}

typedef int8_t byte_vec __attribute__((vector_size(LANES)));

WK_INLINE vec widen_bytes(const char *from) {
    byte_vec bytes;
    memcpy(&bytes, from, sizeof bytes);
#if defined(WK_BUILD_AVX2)
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128((int64_t)bytes)));
#elif defined(__AVX512F__)
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32((__m128i)bytes));
#else
    return __builtin_convertvector(bytes, vec);
#endif
}

WK_INLINE int64_t size_of(wk_dtype dtype) { return dtype == WK_F32 ? 4 : dtype == WK_I8 ? 1 : 2; }

WK_INLINE vec load_elements(wk_dtype dtype, const char *from) {
    return dtype == WK_I8 ? widen_bytes(from) : vec_load_as(dtype, from);
}

/* The keys or the values of one page, as a product's right factor. The processor's own prefetching starts
 * anew on each page, so the plane that is read next is asked for meanwhile. */
typedef struct {
    const char *first, *next;
    int64_t depth, step; /* its rows, and their elements */
} plane_factor;

WK_INLINE void widen_as(wk_dtype dtype, float *to, plane_factor from) {
    const int64_t size = size_of(dtype);
    for (int64_t line = 0; line < from.depth * from.step * size; line += WK_LINE_BYTES) {
        prefetch_address((intptr_t)from.next + line);
        WK_UNROLL for (int64_t at = 0; at < WK_LINE_BYTES; at += LANES * size, to += LANES)
            vec_store(to, load_elements(dtype, from.first + line + at));
    }
}

/* The sums of wk_multiply_block, with the elements widened in registers. */
WK_INLINE void multiply_columns(wk_dtype dtype, int rows, int vectors, const product_block *to,
                                const left_factor *left, const plane_factor *right, int64_t column) {
    const int64_t size = size_of(dtype), bytes = size * vectors * LANES, step = size * right->step;
    const char *from = right->first + size * column;
    intptr_t ahead = (intptr_t)right->next + size * column * right->depth;
    vec sums[FEW_ROWS * MOST_VECTORS], factors[FEW_ROWS];
    WK_UNROLL for (int i = 0; i < rows * vectors; i++) sums[i] = vec_zero();
    for (int64_t k = 0; k < right->depth; k++, from += step, ahead += bytes) {
        WK_UNROLL for (int64_t line = 0; line < bytes; line += WK_LINE_BYTES) prefetch_address(ahead + line);
        WK_UNROLL for (int r = 0; r < rows; r++) factors[r] =
            vec_splat(left->first[r * left->row_stride + k]);
        WK_UNROLL for (int v = 0; v < vectors; v++) {
            vec elements = load_elements(dtype, from + size * v * LANES);
            WK_UNROLL for (int r = 0; r < rows; r++) accumulate(&sums[r * vectors + v], factors[r], elements);
        }
    }
    WK_UNROLL for (int64_t i = 0; i < (int64_t)rows * vectors; i++) {
        float *at = to->first + i / vectors * to->stride + column + i % vectors * LANES;
        vec_store(at, to->adds ? sums[i] + vec_load(at) : sums[i]);
    }
}

WK_INLINE void multiply_few(wk_dtype dtype, const product_block *to, const left_factor *left,
                            const plane_factor *right) {
    WK_UNROLL for (int rows = 1; rows <= FEW_ROWS; rows++) {
        if (to->rows != rows) continue;
        const int vectors = rows * (MOST_VECTORS + 1) < VEC_REGISTERS ? MOST_VECTORS : MOST_VECTORS / 2;
        int64_t column = 0;
        for (; column + (int64_t)vectors * LANES <= to->columns; column += (int64_t)vectors * LANES)
            multiply_columns(dtype, rows, vectors, to, left, right, column);
        for (; column < to->columns; column += LANES)
            multiply_columns(dtype, rows, 1, to, left, right, column);
    }
}

WK_INLINE void multiply_as(wk_dtype dtype, product_block to, left_factor left, plane_factor right,
                           float *widened) {
    if (to.rows <= FEW_ROWS) {
        multiply_few(dtype, &to, &left, &right);
        return;
    }
    if (dtype != WK_F32) widen_as(dtype, widened, right);
    const float *floats = dtype == WK_F32 ? (const float *)right.first : widened;
    wk_multiply_block(to, left, (right_factor){floats, TILE_COLUMNS, right.step}, right.depth);
}

/* The plane that follows this one: the span's keys come first, then its values, then the next span's keys. */
static const char *plane_after(const paged_task *task, key_range span, int64_t key, int plane) {
    key += WK_PAGE_KEYS;
    if (key < span.end) return plane_of(task, key, plane);
    if (plane == WK_KEYS) return plane_of(task, span.first, WK_VALUES);
    return plane_of(task, key < task->call->problem->keys ? key : span.first, WK_KEYS);
}

/* By the keys or the values of the page that starts at `key`. */
static void multiply_plane(const paged_task *task, product_block to, left_factor left, key_range span,
                           int64_t key, int plane) {
    const wk_page_format *format = task->call->problem->format;
    const plane_factor right = {
        plane_of(task, key, plane), plane_after(task, span, key, plane),
        plane == WK_KEYS ? format->widths[plane] : wk_min(WK_PAGE_KEYS, span.end - key), to.columns};
    if (format->dtype == WK_I8)
        multiply_as(WK_I8, to, left, right, task->widened);
    else
        WITH_CONSTANT_DTYPE(format->dtype, dtype, multiply_as(dtype, to, left, right, task->widened));
}

static void apply_scales(const paged_task *task, float *scores, int64_t key, int plane) {
    if (task->call->problem->format->dtype != WK_I8) return;
    const float *scales = (const float *)plane_of(task, key, plane);
    for (int64_t r = 0; r < task->count; r++, scores += SCORE_STRIDE)
        for (int64_t i = 0; i < WK_PAGE_KEYS; i += LANES)
            vec_store(scores + i, vec_load(scores + i) * vec_load(scales + i));
}

/* `scores` starts at the span's first key, and has `count` of them. */
static void mask_scores(const paged_task *task, const paged_row *row, float *scores, int64_t start,
                        int64_t count) {
    int64_t first = wk_min(count, wk_max(0, row->seen.first - start)),
            end = wk_max(first, wk_min(count, row->seen.end - start));
    if (row->mask && task->call->problem->mask_kind == WK_ADDED_MASK)
        for (int64_t i = first; i < end; i++) scores[i] += ((const float *)row->mask)[start + i];
    else if (row->mask)
        for (int64_t i = first; i < end; i++)
            scores[i] = ((const uint8_t *)row->mask)[start + i] ? scores[i] : -INFINITY;
    for (int64_t i = 0; i < first; i++) scores[i] = -INFINITY;
    for (int64_t i = end; i < count; i++) scores[i] = -INFINITY;
}

/* Moves a state to a new peak, if that is higher. */
static void raise_peak(float *state, int64_t stride, float peak) {
    float old = state[stride - 2];
    if (!(peak > old)) return;
    vec factor = weight_of(vec_splat(old - peak));
    for (int64_t i = 0; old > -INFINITY && i < stride; i += LANES)
        vec_store(state + i, vec_load(state + i) * factor);
    state[stride - 2] = peak;
}

/* Turns scores into weights. */
static void weigh(float *scores, int64_t count, float *state, int64_t stride) {
    vec peaks = vec_splat(-INFINITY), total = vec_zero();
    for (int64_t i = 0; i < count; i += LANES) peaks = vec_greater(vec_load(scores + i), peaks);
    raise_peak(state, stride, greatest_lane(peaks));
    vec origin = vec_splat(state[stride - 2] == -INFINITY ? 0 : state[stride - 2]);
    for (int64_t i = 0; i < count; i += LANES) {
        vec weight = weight_of(vec_load(scores + i) - origin);
        vec_store(scores + i, weight);
        total += weight;
    }
    state[stride - 1] += (float)dvec_total(dvec_low(total) + dvec_high(total));
}

/* The span starts on a page. */
static void attend(const paged_task *task, key_range span) {
    const paged_call *call = task->call;
    const int64_t *widths = call->problem->format->widths;
    for (int64_t key = span.first; key < span.end; key += WK_PAGE_KEYS) {
        float *scores = task->scores + key - span.first;
        multiply_plane(task, (product_block){scores, task->count, WK_PAGE_KEYS, SCORE_STRIDE, false},
                       (left_factor){task->queries, call->query_stride, 1}, span, key, WK_KEYS);
        apply_scales(task, scores, key, WK_KEY_SCALES);
    }
    int64_t count = wk_round_up(span.end - span.first, WK_PAGE_KEYS);
    for (int64_t r = 0; r < task->count; r++) {
        float *scores = task->scores + r * SCORE_STRIDE;
        mask_scores(task, &task->rows[r], scores, span.first, count);
        weigh(scores, count, task->states + r * call->state_stride, call->state_stride);
    }
    for (int64_t key = span.first; key < span.end; key += WK_PAGE_KEYS) {
        float *weights = task->scores + key - span.first;
        apply_scales(task, weights, key, WK_VALUE_SCALES);
        multiply_plane(
            task, (product_block){task->states, task->count, widths[WK_VALUES], call->state_stride, true},
            (left_factor){weights, SCORE_STRIDE, 1}, span, key, WK_VALUES);
    }
}

static void store_output(const paged_call *call, int64_t sheet, int64_t row, const float *state) {
    int64_t width = call->problem->format->widths[WK_VALUES];
    float total = state[call->state_stride - 1];
    wk_store_row(call->problem->output + place_of(call, sheet, row) * width, state, width,
                 total == 0 ? 0 : 1 / total, false);
}

static float *states_of(const paged_call *call, int64_t sheet, int64_t part) {
    return (float *)call->workspace->shared + (sheet * call->parts + part) * call->rows * call->state_stride;
}

/* Gives the keys that any of the rows sees. */
static key_range start_rows(paged_task *task, int64_t sheet, key_range keys) {
    const paged_call *call = task->call;
    const wk_paged_attention *problem = call->problem;
    int64_t depth = problem->format->widths[WK_KEYS];
    key_range seen = {keys.end, keys.first};
    memset(task->states, 0, sizeof(float) * (size_t)(task->count * call->state_stride));
    for (int64_t r = 0, row = task->first_row; r < task->count; r++, row++) {
        bool is_like_last = r && row % call->group && !problem->mask_strides[1];
        task->rows[r] = is_like_last ? task->rows[r - 1] : find_keys(task, row, keys);
        seen = (key_range){wk_min(seen.first, task->rows[r].seen.first),
                           wk_max(seen.end, task->rows[r].seen.end)};
        const float *query = problem->query + place_of(call, sheet, row) * depth;
        for (int64_t i = 0; i < depth; i += LANES)
            vec_store(task->queries + r * call->query_stride + i,
                      vec_load_first(query + i, (int)wk_min(LANES, depth - i)) * problem->scale);
        task->states[(r + 1) * call->state_stride - 2] = -INFINITY;
    }
    return seen;
}

static void run_task(void *context, int64_t index, int worker) {
    const paged_call *call = context;
    const wk_paged_attention *problem = call->problem;
    int64_t sheet = index / (call->blocks * call->parts), part = index % call->parts;
    /* The last rows see the most keys, and so go first. */
    int64_t first_row = (call->blocks - 1 - index / call->parts % call->blocks) * BLOCK_ROWS;
    paged_task task = {call, sheet / problem->format->heads, sheet % problem->format->heads, first_row,
                       .count = wk_min(BLOCK_ROWS, call->rows - first_row)};
    lay_out(&task, &(scratch_carver){wk_worker_scratch(call->workspace, worker), 0});
    if (call->parts > 1) task.states = states_of(call, sheet, part);
    int64_t start = call->first_key + part * call->part_keys;
    key_range seen = start_rows(&task, sheet,
                                common_keys((key_range){problem->first_key, problem->keys},
                                            (key_range){start, start + call->part_keys}));
    for (int64_t key = seen.first / WK_PAGE_KEYS * WK_PAGE_KEYS, end; key < seen.end; key = end) {
        end = wk_min(seen.end, (key / SPAN_KEYS + 1) * SPAN_KEYS);
        attend(&task, (key_range){key, end});
    }
    for (int64_t r = 0; call->parts == 1 && r < task.count; r++)
        store_output(call, sheet, first_row + r, task.states + r * call->state_stride);
}

static void join_parts(void *context, int64_t sheet, int worker) {
    (void)worker;
    const paged_call *call = context;
    int64_t stride = call->state_stride;
    for (int64_t row = 0; row < call->rows; row++) {
        float *whole = states_of(call, sheet, 0) + row * stride;
        for (int64_t part = 1; part < call->parts; part++) {
            float *state = states_of(call, sheet, part) + row * stride;
            raise_peak(whole, stride, state[stride - 2]);
            raise_peak(state, stride, whole[stride - 2]);
            state[stride - 2] = 0;
            for (int64_t i = 0; i < stride; i += LANES)
                vec_store(whole + i, vec_load(whole + i) + vec_load(state + i));
        }
        store_output(call, sheet, row, whole);
    }
}

static void run_paged(const wk_paged_attention *problem, const wk_workspace *workspace) {
    paged_call call = plan(problem);
    call.workspace = workspace;
    wk_parallel(workspace->team, sheets_of(problem) * call.blocks * call.parts, run_task, &call);
    if (call.parts > 1) wk_parallel(workspace->team, sheets_of(problem), join_parts, &call);
}

const wk_paged_attention_kernel WK_PER_ISA(wk_attention_paged) = {paged_scratch, run_paged};
