/* A task is one band of the last result. A worker that goes on to the next band keeps the rows that the two
 * share, so only a stolen task computes some twice. */
#include "kernels/conv/cascade.h"
#include "base/numbers.h"
#include "kernels/lines.h"
#include <string.h>

/* Of a band. Fewer pixels do not repay the start of a kernel. */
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

/* How many rows each stage holds or makes for a band; returns the bytes of those between the stages. */
static int64_t count_rows(const wk_cascade *cascade, int64_t band, int64_t rows[WK_LONGEST_CASCADE]) {
    int64_t bytes = 0;
    rows[cascade->count - 1] = band;
    for (int i = cascade->count - 1; i-- > 0;) {
        rows[i] = source_row_count(&cascade->stages[i + 1], rows[i + 1]);
        bytes += 4 * rows[i] * result_row_floats(&cascade->stages[i]);
    }
    return bytes;
}

static int64_t weight_bytes(const wk_conv *conv) {
    return 4 * conv->out_channels * (conv->in_channels / conv->groups) * conv->kernel[0] * conv->kernel[1];
}

/* The rows of a band, or 0 if no number is good. */
static int64_t choose_band(const wk_cascade *cascade, int threads) {
    const wk_conv *last = &cascade->stages[cascade->count - 1];
    int64_t room = wk_level2_bytes() / 2, height = last->out_size[0], rows[WK_LONGEST_CASCADE];
    for (int i = 0; i < cascade->count; i++) room -= weight_bytes(&cascade->stages[i]);
    int64_t fewest = wk_ceil_div(FEWEST_PIXELS, last->out_size[1]);
    for (int64_t bands = wk_ceil_div(2 * (int64_t)threads, last->batch); bands * fewest <= height; bands++) {
        int64_t band = wk_ceil_div(height, bands);
        if (count_rows(cascade, band, rows) <= room) return band;
    }
    return 0;
}

/* Whether a band of it takes the same method as the whole: Winograd's patches depend on where they start, and
 * a few pixels are not rounded. Each window must also touch the image. */
static bool can_be_cut(const wk_conv *conv) {
    bool may_be_winograd = conv->groups == 1 && conv->in_channels >= 16 && conv->kernel[0] == 3 &&
                           conv->kernel[1] == 3 && conv->stride[0] == 1 && conv->stride[1] == 1;
    return !may_be_winograd && (!conv->precision || conv->out_size[1] > 12) &&
           conv->padding[0] < window_rows(conv);
}

bool wk_cascade_gains(const wk_cascade *cascade, int threads) {
    const wk_conv *last = &cascade->stages[cascade->count - 1], *before = last - 1;
    int64_t between = before->out_size[0] * result_row_floats(before);
    /* A narrow image is the best place to begin anew. */
    bool is_waist =
        before->out_channels < before->in_channels && between < last->out_size[0] * result_row_floats(last);
    bool spills = 4 * last->batch * between > threads * wk_level2_bytes() / 4;
    return spills && !is_waist && can_be_cut(before) && can_be_cut(last) && choose_band(cascade, threads) > 0;
}

static const wk_conv_kernel *kernel_of(const wk_conv *conv) {
    return wk_conv_is_depthwise(conv) ? &wk_depthwise_forward : &wk_conv_forward;
}

/* The convolution that makes those rows of one image, from its source's rows. A planar source stays whole. */
static wk_conv band_of(wk_conv conv, row_range result) {
    row_range source = conv.planar_input ? (row_range){0, conv.in_size[0]} : source_rows(&conv, result);
    conv.batch = 1;
    conv.padding[0] += source.first - result.first * conv.stride[0];
    conv.in_size[0] = source.end - source.first;
    conv.out_size[0] = result.end - result.first;
    return conv;
}

static size_t take(size_t *used, size_t bytes) {
    size_t start = *used;
    *used += (size_t)wk_round_up((int64_t)bytes, WK_LINE_BYTES);
    return start;
}

/* The most that the kernel needs for up to that many rows. */
static void provide_for(wk_scratch *most, const wk_conv *conv, int64_t rows, wk_target alone) {
    for (int64_t count = 1; count <= rows; count++) {
        wk_conv band = band_of(*conv, (row_range){0, count});
        if (!band.planar_input) band.in_size[0] = source_row_count(conv, count);
        *most = wk_scratch_max(*most, kernel_of(conv)->needs(&band, alone).scratch);
    }
}

wk_scratch wk_cascade_plan(wk_cascade *cascade, wk_target target) {
    const wk_target alone = {target.isa, 1};
    int64_t rows[WK_LONGEST_CASCADE];
    wk_scratch kernels = {0};
    size_t used = 0;
    cascade->band = choose_band(cascade, target.threads);
    count_rows(cascade, cascade->band, rows);
    for (int i = 0; i < cascade->count; i++) {
        const wk_conv *conv = &cascade->stages[i];
        cascade->packed[i] = take(&used, kernel_of(conv)->needs(conv, alone).packed_bytes);
        cascade->held[i] =
            take(&used, i + 1 < cascade->count ? 4 * (size_t)(rows[i] * result_row_floats(conv)) : 0);
        provide_for(&kernels, conv, rows[i], alone);
    }
    cascade->shared = take(&used, kernels.shared);
    cascade->own = take(&used, kernels.per_worker);
    return (wk_scratch){0, used};
}

typedef struct {
    const wk_cascade *cascade;
    const wk_kernel_operands *operands;
    const wk_workspace *workspace;
    int64_t bands; /* of an image */
    struct {
        _Alignas(WK_LINE_BYTES) int64_t task; /* its latest, or -1 */
    } workers[WK_MAX_THREADS];
} cascade_call;

static void list_rows(const cascade_call *call, int64_t band, row_range rows[WK_LONGEST_CASCADE]) {
    const wk_conv *stages = call->cascade->stages;
    int last = call->cascade->count - 1;
    rows[last] = (row_range){stages[last].out_size[0] * band / call->bands,
                             stages[last].out_size[0] * (band + 1) / call->bands};
    for (int i = last; i > 0; i--) rows[i - 1] = source_rows(&stages[i], rows[i]);
}

static void run_task(void *context, int64_t task, int worker) {
    cascade_call *call = context;
    const wk_cascade *cascade = call->cascade;
    char *scratch = wk_worker_scratch(call->workspace, worker);
    const wk_workspace alone = {{call->workspace->target.isa, 1},
                                .shared = scratch + cascade->shared,
                                .workers = scratch + cascade->own};
    const int64_t image = task / call->bands, band = task % call->bands, latest = call->workers[worker].task;
    row_range rows[WK_LONGEST_CASCADE], kept[WK_LONGEST_CASCADE] = {0};
    list_rows(call, band, rows);
    if (band > 0 && latest == task - 1) list_rows(call, band - 1, kept);
    call->workers[worker].task = task;

    const wk_conv *conv = cascade->stages;
    const float *source =
        call->operands[0].first + image * conv->in_size[0] * conv->in_size[1] * conv->in_channels;
    for (int i = 0; i < cascade->count; i++, conv++) {
        const int64_t floats = result_row_floats(conv);
        const row_range fresh = {wk_max(rows[i].first, kept[i].end), rows[i].end};
        wk_kernel_operands operands = call->operands[i];
        if (!operands.packed && cascade->held[i] > cascade->packed[i]) {
            float *packed = (float *)(scratch + cascade->packed[i]);
            if (latest < 0) kernel_of(conv)->pack(conv, operands.second, packed, &alone);
            operands.packed = packed;
        }
        float *held = (float *)(scratch + cascade->held[i]);
        if (i + 1 < cascade->count) {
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
            wk_conv part = band_of(*conv, fresh);
            operands.first = source + skipped * conv->in_size[1] * conv->in_channels;
            kernel_of(conv)->run(&part, &operands, &alone);
        }
        source = held;
    }
}

void wk_cascade_run(const wk_cascade *cascade, const wk_kernel_operands *operands,
                    const wk_workspace *workspace) {
    const wk_conv *last = &cascade->stages[cascade->count - 1];
    cascade_call call;
    call.cascade = cascade, call.operands = operands, call.workspace = workspace;
    call.bands = wk_ceil_div(last->out_size[0], cascade->band);
    for (int worker = 0; worker < workspace->target.threads; worker++) call.workers[worker].task = -1;
    wk_parallel(workspace->team, last->batch * call.bands, run_task, &call);
}
