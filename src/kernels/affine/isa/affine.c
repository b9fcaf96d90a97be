/* A panel's bytes are transposed four channels at a time. A few rows multiply them in registers; for more, a
 * slice of the panel is written out as floats first. */
#include "kernels/affine/affine.h"
#include "kernels/gemm/isa/blocks.h"
#include "kernels/vec/transpose.h"

enum {
    FEW_ROWS = 3,
    TASK_ROWS = 16 * TILE_ROWS,
    TASK_COLUMNS = 128,
    CHUNK = 4 * ACROSS, /* channels that are transposed at once */
};

typedef struct {
    const wk_affine_product *product;
    const wk_affine_operands *operands;
    const wk_workspace *workspace;
    int64_t task_columns;
} affine_call;

/* One slice of one panel. */
typedef struct {
    const affine_call *call;
    const float *source; /* the first row */
    int64_t column, columns, start, end;
    float *to; /* the sums, [row][TASK_COLUMNS]; or without rows, the elements */
} panel_slice;

/* Out of line, so that the usual chunk keeps its registers. */
static __attribute__((noinline, cold)) void pad_chunk(float padded[TILE_COLUMNS][ACROSS], const int8_t *first,
                                                      int64_t pitch, int64_t columns, int64_t count) {
    memset(padded, 0, sizeof(float) * TILE_COLUMNS * ACROSS);
    for (int64_t i = 0; i < columns; i++) memcpy(padded[i], first + i * pitch, (size_t)count);
}

WK_INLINE void load_chunk(vec words[TILE_VECTORS][ACROSS], const panel_slice *at, int64_t channel) {
    const int64_t pitch = at->call->product->channels, count = wk_min(CHUNK, at->end - channel);
    const int8_t *first = at->call->operands->weight + at->column * pitch + channel;
    float padded[TILE_COLUMNS][ACROSS];
    const float *from = (const void *)first;
    int64_t stride = pitch / 4;
    if (count < CHUNK || at->columns < TILE_COLUMNS || (uintptr_t)first % 4) {
        pad_chunk(padded, first, pitch, at->columns, count);
        from = padded[0], stride = ACROSS;
    }
    /* The next panel is one range, which is fetched in its order. */
    WK_UNROLL for (int64_t byte = 0; byte < TILE_COLUMNS * CHUNK; byte += WK_LINE_BYTES)
        prefetch_address((intptr_t)first - channel + (pitch + channel) * TILE_COLUMNS + byte);
    WK_UNROLL for (int64_t v = 0; v < TILE_VECTORS; v++)
        load_across(words[v], from + v * LANES * stride, stride);
}

/* The scales or the zero points of a vector of columns. */
WK_INLINE vec load_grid(const panel_slice *at, int which, int64_t group, int64_t v) {
    const int64_t *strides = at->call->product->strides[which], count = at->columns - v * LANES;
    if (count <= 0) return vec_zero();
    const float *first =
        at->call->operands->grids[which] + (at->column + v * LANES) * strides[0] + group * strides[1];
    return count >= LANES ? load_strided(first, strides[0]) : vec_gather_as(WK_F32, first, strides[0], count);
}

WK_INLINE void read_slice(int rows, bool has_grid, const panel_slice *at) {
    const int64_t pitch = at->call->product->channels, size = at->call->product->group;
    vec sums[FEW_ROWS * TILE_VECTORS] = {0}, scales[TILE_VECTORS] = {0}, points[TILE_VECTORS] = {0};
    vec words[TILE_VECTORS][ACROSS];
    int64_t group = has_grid ? at->start / size : 0, group_end = at->start;
    for (int64_t channel = at->start, word = 0; channel < at->end; channel += 4, word = (word + 1) % ACROSS) {
        if (word == 0) load_chunk(words, at, channel);
        if (has_grid && channel == group_end) {
            WK_UNROLL for (int v = 0; v < TILE_VECTORS; v++) scales[v] = load_grid(at, 0, group, v),
                                                             points[v] = load_grid(at, 1, group, v);
            group_end = ++group * size;
        }
        WK_UNROLL for (int64_t i = 0; i < 4; i++) {
            WK_UNROLL for (int64_t v = 0; v < TILE_VECTORS; v++) {
                vec element =
                    __builtin_convertvector((ivec)((uvec)words[v][word] << (24 - 8 * i)) >> 24, vec);
                if (has_grid) element = (element - points[v]) * scales[v];
                if (!rows) vec_store(at->to + (channel - at->start + i) * TILE_COLUMNS + v * LANES, element);
                WK_UNROLL for (int64_t r = 0; r < rows; r++) accumulate(
                    &sums[r * TILE_VECTORS + v], vec_splat(at->source[r * pitch + channel + i]), element);
            }
        }
    }
    WK_UNROLL for (int64_t i = 0; i < (int64_t)rows * TILE_VECTORS; i++) {
        float *to = at->to + i / TILE_VECTORS * TASK_COLUMNS + i % TILE_VECTORS * LANES;
        vec_store(to, at->start ? sums[i] + vec_load(to) : sums[i]);
    }
}

/* One vector of columns. */
typedef struct {
    const uint8_t *bytes;
    int64_t pitch;
    bool is_high; /* in a split block */
} nibble_cursor;

/* Less 8. Each goes into the fraction of a float, at the place whose value is 1. */
WK_INLINE vec next_nibbles(nibble_cursor *at, bool is_split) {
    uvec words = {0};
    if (is_split) {
#if defined(__AVX512F__)
        words = (uvec)_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i *)at->bytes));
#elif defined(WK_BUILD_AVX2)
        words = (uvec)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)at->bytes));
#else
        WK_UNROLL for (int i = 0; i < LANES; i++) words[i] = at->bytes[i];
#endif
    } else {
        uint32_t halves[2] = {0};
        memcpy(halves, at->bytes, LANES / 2);
        words = (uvec)vec_select(vec_lane_numbers() < 8, (vec)(halves[0] + (uvec){0}),
                                 (vec)(halves[1] + (uvec){0})) >>
                4 * (uvec)(vec_lane_numbers() % 8);
    }
    at->bytes += at->pitch;
    const vec base = vec_splat(at->is_high ? 0x1p19f : 0x1p23f);
    return (vec)((words & (at->is_high ? 0xf0 : 0x0f)) | (uvec)base) - (base + 8);
}

/* Out of line, as every form of the loop below would have a copy. */
static __attribute__((noinline)) void load_grids(vec to[2], const panel_slice *at, int64_t group, int64_t v) {
    for (int which = 0; which < 2; which++) to[which] = load_grid(at, which, group, v);
}

/* As read_slice does. Even and odd channels have sums of their own, which would else wait for each other. */
WK_INLINE void read_nibbles(int rows, bool is_split, const panel_slice *at, int64_t v, nibble_cursor cursor) {
    const int64_t size = at->call->product->group, pitch = at->call->product->channels;
    const int64_t next_block = cursor.pitch * pitch;
    const float *source = at->source + at->start;
    float *to = at->to + v * LANES;
    vec sums[FEW_ROWS][2] = {0};
    for (int64_t channel = at->start, group = channel / size; channel < at->end; group++) {
        vec grids[2];
        load_grids(grids, at, group, v);
        const vec scale = grids[0], offset = grids[1];
        for (const int64_t end = wk_min(at->end, (group + 1) * size); channel < end;
             channel += 2, source += 2) {
            prefetch_address((intptr_t)cursor.bytes + next_block);
            WK_UNROLL for (int64_t i = 0; i < 2; i++) {
                const vec element = vec_fma(next_nibbles(&cursor, is_split), scale, offset);
                if (!rows) vec_store(to, element), to += TILE_COLUMNS;
                WK_UNROLL for (int64_t r = 0; r < rows; r++)
                    accumulate(&sums[r][i], vec_splat(source[r * pitch + i]), element);
            }
        }
    }
    WK_UNROLL for (int r = 0; r < rows; r++, to += TASK_COLUMNS) {
        const vec sum = sums[r][0] + sums[r][1];
        vec_store(to, at->start ? sum + vec_load(to) : sum);
    }
}

static void read_nibble_slice(int64_t rows, const panel_slice *at) {
    const wk_affine_product *product = at->call->product;
    for (int64_t v = 0; v * LANES < at->columns; v++) {
        const int64_t column = at->column + v * LANES, own = column % product->block, first = column - own;
        const int64_t pitch = wk_min(product->block, product->columns - first) / 2;
        const bool is_split = product->is_split && 2 * pitch == product->block;
        const uint8_t *line =
            (const uint8_t *)at->call->operands->weight + first / 2 * product->channels + at->start * pitch;
        const nibble_cursor cursor = {line + (is_split ? own % pitch : own / 2), pitch,
                                      is_split && own >= pitch};
        WK_UNROLL for (int constant = 0; constant <= FEW_ROWS; constant++) {
            if (rows == constant && is_split) read_nibbles(constant, true, at, v, cursor);
        }
        if (is_split) continue;
        if (!rows) read_nibbles(0, false, at, v, cursor);
        /* A row at a time, which keeps the code small. */
        panel_slice row = *at;
        for (int64_t r = 0; r < rows; r++, row.source += product->channels, row.to += TASK_COLUMNS)
            read_nibbles(1, false, &row, v, cursor);
    }
}

static void read_any_slice(int64_t rows, const panel_slice *at) {
    if (at->call->product->block) {
        read_nibble_slice(rows, at);
        return;
    }
    WK_UNROLL for (int constant = 0; constant <= FEW_ROWS; constant++) {
        if (rows == constant && at->call->product->group) read_slice(constant, true, at);
        if (rows == constant && !at->call->product->group) read_slice(constant, false, at);
    }
}

static int64_t task_rows(const wk_affine_product *product) { return wk_min(product->rows, TASK_ROWS); }

static wk_scratch affine_scratch(const wk_affine_product *product) {
    const int64_t floats = task_rows(product) * TASK_COLUMNS + matrix_slice(product->channels) * TILE_COLUMNS;
    return (wk_scratch){0, sizeof(float) * (size_t)floats};
}

static void run_task(void *context, int64_t index, int worker) {
    const affine_call *call = context;
    const wk_affine_product *product = call->product;
    const int64_t across = wk_ceil_div(product->columns, call->task_columns),
                  slice = matrix_slice(product->channels);
    const int64_t top = index / across * TASK_ROWS, rows = wk_min(TASK_ROWS, product->rows - top);
    const int64_t left = index % across * call->task_columns,
                  columns = wk_min(call->task_columns, product->columns - left);
    const int64_t panels = wk_ceil_div(columns, TILE_COLUMNS), slices = wk_ceil_div(product->channels, slice);
    float *sums = wk_worker_scratch(call->workspace, worker),
          *elements = sums + task_rows(product) * TASK_COLUMNS;
    const float *source = call->operands->source + top * product->channels;
    const bool is_few = rows <= FEW_ROWS;
    for (int64_t i = 0; i < panels * slices; i++) {
        /* Few rows read the weight in its order, and many keep a slice of the source in the cache. */
        const int64_t column = (is_few ? i / slices : i % panels) * TILE_COLUMNS;
        const int64_t start = (is_few ? i % slices : i / panels) * slice;
        const panel_slice at = {call,
                                source,
                                left + column,
                                wk_min(TILE_COLUMNS, columns - column),
                                start,
                                wk_min(product->channels, start + slice),
                                is_few ? sums + column : elements};
        read_any_slice(is_few ? rows : 0, &at);
        if (is_few) continue;
        wk_multiply_block((product_block){sums + column, rows, at.columns, TASK_COLUMNS, start > 0},
                          (left_factor){source + start, product->channels, 1},
                          (right_factor){elements, 0, TILE_COLUMNS}, at.end - start);
    }
    for (int64_t row = 0; row < rows; row++)
        memcpy(call->operands->result + (top + row) * product->columns + left, sums + row * TASK_COLUMNS,
               sizeof(float) * (size_t)columns);
}

static void multiply(const wk_affine_product *product, const wk_affine_operands *operands,
                     const wk_workspace *workspace) {
    const int64_t down = wk_ceil_div(product->rows, TASK_ROWS),
                  wanted = wk_ceil_div(8 * (int64_t)workspace->target.threads, down);
    affine_call call = {
        product, operands, workspace,
        wk_min(TASK_COLUMNS, wk_round_up(wk_ceil_div(product->columns, wanted), TILE_COLUMNS))};
    wk_parallel(workspace->team, down * wk_ceil_div(product->columns, call.task_columns), run_task, &call);
}

const wk_affine_kernel WK_PER_ISA(wk_affine) = {affine_scratch, multiply};
