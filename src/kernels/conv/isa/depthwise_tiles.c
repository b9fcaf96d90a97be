/* Walks the tiles of a depthwise convolution, and packs its weights. */
#include "kernels/conv/isa/depthwise_sliding.h"

/* Batches with more floats than this are taken to lie beyond this core's caches. */
enum { CACHED_FLOATS = 1 << 17 };

/* An index into the tables of tile functions. */
static int geometry_of(const wk_depthwise *plan) {
#define GEOMETRY(width, stride) {width, stride},
    static const int64_t sliding[][2] = {SLIDING_GEOMETRIES(GEOMETRY)};
    const wk_axis *axis = &plan->horizontal;
    const int count = WK_COUNT_OF(sliding);
    if (plan->channels < LANES || axis->dilation != plan->spacing || axis->stride > 2) return count + 2;
    for (int i = 0; i < count && axis->padding <= (axis->kernel - 1) * axis->dilation; i++)
        if (sliding[i][0] == axis->kernel && sliding[i][1] == axis->stride) return i;
    return count + (int)axis->stride - 1;
}

static int64_t source_lines(const wk_depthwise *plan) {
    int64_t strides = wk_min(plan->vertical.stride, 2) * plan->horizontal.stride;
    int64_t floats = plan->tiles * TILE * plan->channels;
    if (plan->transposed) return floats + floats / strides > CACHED_FLOATS ? BLOCK_LINES : 0;
    return floats + floats * strides > CACHED_FLOATS ? BLOCK_LINES * strides : 0;
}

/* Aims at the next tile, and at this tile's share of the source rows that the next row of tiles adds. The
 * share starts at column `start`, which is the tile's own unless its pixels lie apart. */
static void aim_ahead(tile *at, int64_t start) {
    const wk_depthwise *plan = at->plan;
    const int64_t row = at->rows.position + (at->rows.count - 1) * at->rows.step + 1;
    const int64_t column = plan->transposed ? wk_quick_div(wk_max(start, 0), plan->horizontal.stride)
                                            : start * at->source_lines / BLOCK_LINES;
    const float *own = at->sums ? at->operands->first : at->operands->result;
    at->own_ahead =
        (uintptr_t)own + sizeof(float) * (size_t)(at->element + (start - at->column + TILE) * plan->channels);
    at->source_ahead = (uintptr_t)at->source +
                       sizeof(float) * (size_t)((row * at->source_width + column) * plan->source_pixel);
}

/* Calls `visit` for tiles `first` to `end`, sliding over the batch `images`. */
static void visit_tiles(tile at, const float *images, int64_t first, int64_t end, tile_function *visit) {
    const wk_depthwise *plan = at.plan;
    const wk_axis *vertical = &plan->vertical;
    const int64_t source_height = plan->transposed ? vertical->out_size : vertical->in_size;
    const bool activates = !at.sums && at.operands->epilogue.activation;
    const int64_t channel = plan->first_block * LANES,
                  channels = wk_min(plan->blocks * LANES, plan->channels) - channel;
    at.source_width = plan->transposed ? plan->horizontal.out_size : plan->horizontal.in_size;
    at.pitch = plan->spacing * plan->channels;
    at.source_pitch = plan->spacing * plan->source_pixel;
    at.source_lines = source_lines(plan);
    for (int64_t batch_row = first / plan->row_tiles; first < end; batch_row++) {
        int64_t row = batch_row % plan->height, row_start = batch_row * plan->row_tiles;
        at.source = images + batch_row / plan->height * source_height * at.source_width * plan->source_pixel;
        at.rows = plan->transposed ? wk_walk_outputs(vertical, row) : wk_walk_inputs(vertical, row);
        for (; first < wk_min(end, row_start + plan->row_tiles); first++) {
            const int64_t index = first - row_start, turn = wk_quick_div(index, plan->phases);
            at.column = index - turn * plan->phases + turn * TILE * plan->spacing - plan->lead;
            at.element = (batch_row * plan->width + at.column) * plan->channels;
            at.first = at.column < 0;
            at.end = (int)wk_min(TILE, wk_steps_below(plan->width - at.column, plan->spacing));
            if (at.end == 0) continue;
            if (at.source_lines) aim_ahead(&at, index * TILE - plan->lead);
            visit(&at);
            if (activates)
                wk_activate(&at.operands->epilogue,
                            at.operands->result + (at.element + at.first * at.pitch + channel),
                            at.end - at.first, channels, at.pitch);
        }
    }
}

static void convolve(const wk_depthwise *plan, const wk_kernel_operands *operands, int64_t first,
                     int64_t end) {
    tile_function *const *functions =
        plan->transposed ? wk_depthwise_input_grad_tiles : wk_depthwise_forward_tiles;
    visit_tiles((tile){.plan = plan, .operands = operands}, operands->first, first, end,
                functions[geometry_of(plan)]);
}

static void correlate(const wk_depthwise *plan, const wk_kernel_operands *operands, int64_t first,
                      int64_t end, float *sums) {
    visit_tiles((tile){.plan = plan, .operands = operands, .sums = sums}, operands->second, first, end,
                wk_depthwise_weight_grad_tiles[geometry_of(plan)]);
}

/* Copies a square of floats with rows and columns exchanged. */
WK_INLINE void copy_transposed(float *to, int64_t to_stride, const float *from, int64_t from_stride) {
    vec rows[LANES];
    WK_UNROLL for (int i = 0; i < LANES; i++) rows[i] = vec_load(from + i * from_stride);
    vec_transpose(rows);
    WK_UNROLL for (int i = 0; i < LANES; i++) vec_store(to + i * to_stride, rows[i]);
}

/* Moves weights to their packed places, or back. */
WK_INLINE void rearrange(const wk_conv *conv, float *weight, float *packed, bool packs) {
    const int64_t *strides = conv->weight_strides, width = conv->kernel[1], taps = conv->kernel[0] * width;
    const int lanes = (int)wk_min(conv->groups, LANES);
    const bool is_dense = (width == 1 || strides[3] == 1) && (taps == width || strides[2] == width);
    const int64_t squares_end = is_dense && lanes == LANES ? taps / LANES * LANES : 0;
    for (int64_t block = 0; block * LANES < conv->groups; block++, packed += taps * LANES) {
        float *rows = weight + block_start(block, conv->groups) * strides[0];
        for (int64_t tap = 0; tap < squares_end; tap += LANES) {
            if (packs)
                copy_transposed(packed + tap * LANES, LANES, rows + tap, strides[0]);
            else
                copy_transposed(rows + tap, strides[0], packed + tap * LANES, LANES);
        }
        for (int64_t tap = squares_end; tap < taps; tap++) {
            float *column = rows + (is_dense ? tap : tap / width * strides[2] + tap % width * strides[3]);
            WK_UNROLL for (int lane = 0; lane < LANES; lane++) {
                if (packs)
                    packed[tap * LANES + lane] = lane < lanes ? column[lane * strides[0]] : 0;
                else if (lane < lanes)
                    column[lane * strides[0]] = packed[tap * LANES + lane];
            }
        }
    }
}

static void pack(const wk_conv *conv, const float *weight, float *packed) {
    rearrange(conv, (float *)weight, packed, true);
}

static void unpack(const wk_conv *conv, float *packed, int64_t count, float *weight) {
    int64_t floats = wk_round_up(conv->groups, LANES) * conv->kernel[0] * conv->kernel[1];
    for (int64_t part = 1; part < count; part++)
        for (int64_t i = 0; i < floats; i += LANES)
            vec_store(packed + i, vec_load(packed + i) + vec_load(packed + part * floats + i));
    rearrange(conv, weight, packed, false);
}

const wk_depthwise_kernels WK_PER_ISA(wk_depthwise_tiles) = {LANES, pack, unpack, convolve, correlate};
