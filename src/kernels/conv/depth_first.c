/* A task is one tile of the last result. A worker that goes on to the next tile keeps the rows that the two
 * share, so only a stolen task computes some twice.
 *
 * A chain has up to four convolutions. One is left out if a tile of it would take other arithmetic than the
 * whole, or if it takes Winograd's method, whose patches depend on where a tile starts. */
#include "kernels/conv/depth_first.h"
#include "base/numbers.h"
#include "kernels/lines.h"
#include <string.h>

/* Of a tile. Fewer pixels do not repay the start of a kernel. */
enum { FEWEST_PIXELS = 48 };

typedef struct {
    int64_t first, end;
} row_range;

static int64_t window_rows(const wk_conv *conv) { return (conv->kernel[0] - 1) * conv->dilation[0] + 1; }
static int64_t result_row_floats(const wk_conv *conv) { return conv->out_size[1] * conv->out_channels; }

static int64_t source_row_count(const wk_conv *conv, int64_t result_rows) {
    return wk_min(conv->in_size[0], (result_rows - 1) * conv->stride[0] + window_rows(conv));
}

static row_range source_rows(const wk_conv *conv, row_range result) {
    int64_t top = result.first * conv->stride[0] - conv->padding[0];
    return (row_range){wk_max(top, 0),
                       wk_min(conv->in_size[0],
                              top + (result.end - result.first - 1) * conv->stride[0] + window_rows(conv))};
}

/* How many rows each stage holds or makes for a tile; returns the bytes of those between the stages. */
static int64_t count_rows(const wk_conv_chain *chain, int64_t tile, int64_t rows[WK_LONGEST_CHAIN]) {
    int64_t bytes = 0;
    rows[chain->count - 1] = tile;
    for (int i = chain->count - 1; i-- > 0;) {
        rows[i] = source_row_count(&chain->stages[i + 1], rows[i + 1]);
        bytes += 4 * rows[i] * result_row_floats(&chain->stages[i]);
    }
    return bytes;
}

static int64_t weight_bytes(const wk_conv *conv) {
    return 4 * conv->out_channels * (conv->in_channels / conv->groups) * conv->kernel[0] * conv->kernel[1];
}

/* The rows of a tile, or 0 if no number is good. */
static int64_t choose_tile_rows(const wk_conv_chain *chain, int threads) {
    const wk_conv *last = &chain->stages[chain->count - 1];
    int64_t room = wk_level2_bytes() / 2, height = last->out_size[0], rows[WK_LONGEST_CHAIN];
    for (int i = 0; i < chain->count; i++) room -= weight_bytes(&chain->stages[i]);
    int64_t fewest = wk_ceil_div(FEWEST_PIXELS, last->out_size[1]);
    for (int64_t tiles = wk_ceil_div(2 * (int64_t)threads, last->batch); tiles * fewest <= height; tiles++) {
        int64_t tile = wk_ceil_div(height, tiles);
        if (count_rows(chain, tile, rows) <= room) return tile;
    }
    return 0;
}

/* Each window must also touch the image. */
static bool can_be_cut(const wk_conv *conv, wk_isa isa) {
    return conv->padding[0] < window_rows(conv) && wk_conv_can_be_cut(conv, isa);
}

bool wk_chain_gains(const wk_conv_chain *chain, wk_target target) {
    const wk_conv *last = &chain->stages[chain->count - 1], *before = last - 1;
    int64_t between = before->out_size[0] * result_row_floats(before);
    /* A narrow image is the best place to begin anew. */
    bool is_waist =
        before->out_channels < before->in_channels && between < last->out_size[0] * result_row_floats(last);
    bool spills = 4 * last->batch * between > target.threads * wk_level2_bytes() / 4;
    return spills && !is_waist && choose_tile_rows(chain, target.threads) > 0 &&
           can_be_cut(before, target.isa) && can_be_cut(last, target.isa);
}

/* The convolution that makes those rows of one image, from its source's rows. A planar source stays whole. */
static wk_conv tile_of(wk_conv conv, row_range result) {
    row_range source = conv.planar_input ? (row_range){0, conv.in_size[0]} : source_rows(&conv, result);
    conv.batch = 1;
    conv.padding[0] += source.first - result.first * conv.stride[0];
    conv.in_size[0] = source.end - source.first;
    conv.out_size[0] = result.end - result.first;
    return conv;
}

/* The most that the kernel needs for up to that many rows. */
static void provide_for(wk_scratch *most, const wk_conv *conv, int64_t rows, wk_target alone) {
    for (int64_t count = 1; count <= rows; count++) {
        wk_conv tile = tile_of(*conv, (row_range){0, count});
        if (!tile.planar_input) tile.in_size[0] = source_row_count(conv, count);
        *most = wk_scratch_max(*most, wk_conv_kernel_for(conv)->needs(&tile, alone).scratch);
    }
}

wk_scratch wk_chain_plan(wk_conv_chain *chain, wk_target target) {
    const wk_target alone = {target.isa, 1};
    int64_t rows[WK_LONGEST_CHAIN];
    wk_scratch kernels = {0};
    size_t used = 0;
    chain->tile_rows = choose_tile_rows(chain, target.threads);
    count_rows(chain, chain->tile_rows, rows);
    for (int i = 0; i < chain->count; i++) {
        const wk_conv *conv = &chain->stages[i];
        chain->packed[i] =
            wk_reserve(&used, (int64_t)wk_conv_kernel_for(conv)->needs(conv, alone).packed_bytes);
        chain->held[i] = wk_reserve(&used, i + 1 < chain->count ? 4 * rows[i] * result_row_floats(conv) : 0);
        provide_for(&kernels, conv, rows[i], alone);
    }
    chain->shared = wk_reserve(&used, (int64_t)kernels.shared);
    chain->own = wk_reserve(&used, (int64_t)kernels.per_worker);
    return (wk_scratch){0, used};
}

typedef struct {
    const wk_conv_chain *chain;
    const wk_kernel_operands *operands;
    const wk_workspace *workspace;
    int64_t tiles; /* of an image */
    struct {
        _Alignas(WK_LINE_BYTES) int64_t task; /* its latest, or -1 */
    } workers[WK_MAX_THREADS];
} chain_call;

static void list_rows(const chain_call *call, int64_t tile, row_range rows[WK_LONGEST_CHAIN]) {
    const wk_conv *stages = call->chain->stages;
    int last = call->chain->count - 1;
    rows[last] = (row_range){stages[last].out_size[0] * tile / call->tiles,
                             stages[last].out_size[0] * (tile + 1) / call->tiles};
    for (int i = last; i > 0; i--) rows[i - 1] = source_rows(&stages[i], rows[i]);
}

static void run_task(void *context, int64_t task, int worker) {
    chain_call *call = context;
    const wk_conv_chain *chain = call->chain;
    char *scratch = wk_worker_scratch(call->workspace, worker);
    const wk_workspace alone = {
        {call->workspace->target.isa, 1}, .shared = scratch + chain->shared, .workers = scratch + chain->own};
    const int64_t image = task / call->tiles, tile = task % call->tiles, latest = call->workers[worker].task;
    row_range rows[WK_LONGEST_CHAIN], kept[WK_LONGEST_CHAIN] = {0};
    list_rows(call, tile, rows);
    if (tile > 0 && latest == task - 1) list_rows(call, tile - 1, kept);
    call->workers[worker].task = task;

    const wk_conv *conv = chain->stages;
    const float *source =
        call->operands[0].first + image * conv->in_size[0] * conv->in_size[1] * conv->in_channels;
    for (int i = 0; i < chain->count; i++, conv++) {
        const int64_t floats = result_row_floats(conv);
        const row_range fresh = {wk_max(rows[i].first, kept[i].end), rows[i].end};
        wk_kernel_operands operands = call->operands[i];
        if (!operands.packed && chain->held[i] > chain->packed[i]) {
            float *packed = (float *)(scratch + chain->packed[i]);
            if (latest < 0) wk_conv_kernel_for(conv)->pack(conv, operands.second, packed, &alone);
            operands.packed = packed;
        }
        float *held = (float *)(scratch + chain->held[i]);
        if (i + 1 < chain->count) {
            if (fresh.first > rows[i].first)
                memmove(held, held + (rows[i].first - kept[i].first) * floats,
                        4 * (size_t)((fresh.first - rows[i].first) * floats));
            operands.result = held + (fresh.first - rows[i].first) * floats;
        } else {
            int64_t offset = (image * conv->out_size[0] + fresh.first) * floats;
            operands.result += offset;
            if (operands.epilogue.residual) operands.epilogue.residual += offset;
        }
        if (fresh.first < fresh.end) {
            int64_t skipped =
                conv->planar_input ? 0 : source_rows(conv, fresh).first - (i ? rows[i - 1].first : 0);
            wk_conv part = tile_of(*conv, fresh);
            operands.first = source + skipped * conv->in_size[1] * conv->in_channels;
            wk_conv_kernel_for(conv)->run(&part, &operands, &alone);
        }
        source = held;
    }
}

void wk_chain_run(const wk_conv_chain *chain, const wk_kernel_operands *operands,
                  const wk_workspace *workspace) {
    const wk_conv *last = &chain->stages[chain->count - 1];
    chain_call call;
    call.chain = chain, call.operands = operands, call.workspace = workspace;
    call.tiles = wk_ceil_div(last->out_size[0], chain->tile_rows);
    for (int worker = 0; worker < workspace->target.threads; worker++) call.workers[worker].task = -1;
    wk_parallel(workspace->team, last->batch * call.tiles, run_task, &call);
}
