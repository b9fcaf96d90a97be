/* Depthwise convolution and its gradients: cutting images into tiles, and sharing those among threads. A
 * thread's share is a band of rows, most of which the same thread wrote in the layer before.
 *
 * Padding is skipped, not multiplied. Groups with one input and up to seven outputs are depthwise too, on
 * repeated channels. The weight's gradient is summed in up to 32 slices, which are then added in order. */
#include "base/team/shares.h"
#include "kernels/conv/depthwise_tiles.h"
#include "kernels/lines.h"
#include <string.h>

/* A stolen task works on another core's lines, so there are only enough tasks to even out the threads'
 * speeds. */
enum { TASK_MULTIPLIES = 1 << 18, MOST_TASKS_A_THREAD = 8 };

/* A padded copy must stay in the caches. */
enum { PADDED_FLOATS_A_THREAD = 1 << 16, MOST_PADDED_FLOATS = 1 << 21 };

/* The weight gradient is summed in slices of the tiles. Each slice costs a pass over the weights. */
enum { MOST_SLICES = 32, FEWEST_SLICE_TILES = 8, MOST_SLICE_BYTES = 2 << 20 };

typedef struct {
    const wk_conv *conv;
    const wk_kernel_operands *operands;
    const wk_workspace *workspace;
    const wk_depthwise_kernels *kernels;
    wk_depthwise plan;
    int64_t tasks, channel_parts;
    bool has_packed[WK_MAX_THREADS];
} job;

static wk_depthwise plan_tiles(const wk_conv *conv, wk_isa isa) {
    const bool transposed = conv->computes == WK_CONV_INPUT_GRAD;
    const int64_t *size = transposed ? conv->in_size : conv->out_size;
    wk_depthwise plan = {
        .vertical = WK_AXIS_OF(conv, 0),
        .horizontal = WK_AXIS_OF(conv, 1),
        .channels = conv->groups,
        .source_pixel = conv->groups,
        .blocks = wk_ceil_div(conv->groups, wk_depthwise_tiles(isa)->lanes),
        .taps = conv->kernel[0] * conv->kernel[1],
        .transposed = transposed,
        .height = size[0],
        .width = size[1],
        /* Every tile then starts where a window starts, and sees the same pattern of taps. */
        .lead = transposed && conv->stride[1] == 2 ? conv->padding[1] % 2 : 0,
    };
    const bool slides = conv->stride[1] == 1 && conv->groups >= wk_depthwise_tiles(isa)->lanes;
    plan.spacing = slides ? conv->dilation[1] : 1;
    plan.phases = wk_min(plan.spacing, plan.width);
    plan.row_tiles =
        plan.phases * wk_ceil_div(wk_ceil_div(plan.lead + plan.width, plan.spacing), WK_DEPTHWISE_TILE);
    plan.tiles = conv->batch * plan.height * plan.row_tiles;
    return plan;
}

static job new_job(const wk_conv *conv, const wk_kernel_operands *operands, const wk_workspace *workspace) {
    wk_isa isa = workspace->target.isa;
    return (job){conv, operands, workspace, wk_depthwise_tiles(isa), plan_tiles(conv, isa), 0, 1, {0}};
}

static int64_t packed_floats(const wk_conv *conv, wk_isa isa) {
    return wk_round_up(conv->groups, wk_depthwise_tiles(isa)->lanes) * conv->kernel[0] * conv->kernel[1];
}

/* Of one image. */
static int64_t source_pixels(const wk_conv *conv) {
    const int64_t *size = conv->computes == WK_CONV_INPUT_GRAD ? conv->out_size : conv->in_size;
    return size[0] * size[1];
}

/* The room for a copy of some source images with a line of padding after each pixel; 0 if none pays. A tile
 * reads a line from each pixel of its windows. With a round number of channels those lines crowd into a few
 * sets of L1, and are gone before the next block reads their other halves. */
static int64_t padded_floats(const wk_conv *conv, wk_target target) {
    enum { WAYS = 8, WAY_FLOATS = 1024 };
    const int64_t sets =
        WAY_FLOATS / wk_max(WK_LINE_FLOATS, wk_min(conv->groups & -conv->groups, WAY_FLOATS));
    const int64_t lines = conv->kernel[0] * (WK_DEPTHWISE_TILE + conv->kernel[1] - 1);
    const bool is_crowded = sets <= 8 && lines > WAYS * sets;
    /* Each copied float must meet many taps. */
    const bool repays = conv->kernel[0] * conv->kernel[1] >= 25 && conv->out_size[0] > conv->kernel[0];
    if (!is_crowded || !repays || wk_depthwise_tiles(target.isa)->lanes >= WK_LINE_FLOATS) return 0;
    const int64_t image = source_pixels(conv) * (conv->groups + WK_LINE_FLOATS);
    return wk_min(conv->batch * image, wk_max(wk_min(image, MOST_PADDED_FLOATS),
                                              target.threads * (int64_t)PADDED_FLOATS_A_THREAD));
}

static wk_kernel_needs convolution_needs(const wk_conv *conv, wk_target target) {
    size_t bytes = sizeof(float) * (size_t)packed_floats(conv, target.isa);
    uint64_t format = wk_hash(0xde97415e, (uint64_t)wk_depthwise_tiles(target.isa)->lanes);
    return (wk_kernel_needs){{sizeof(float) * (size_t)padded_floats(conv, target), bytes}, bytes, format};
}

static void pack(const wk_conv *conv, const float *weight, float *packed, const wk_workspace *workspace) {
    wk_depthwise_tiles(workspace->target.isa)->pack(conv, weight, packed);
}

static void pad_share(void *context, int64_t task, int worker) {
    (void)worker;
    const job *run = context;
    const int64_t pixels = run->conv->batch * source_pixels(run->conv), channels = run->plan.channels;
    for (int64_t pixel = pixels * task / run->tasks; pixel < pixels * (task + 1) / run->tasks; pixel++)
        memcpy((float *)run->workspace->shared + pixel * run->plan.source_pixel,
               run->operands->first + pixel * channels, sizeof(float) * (size_t)channels);
}

static void convolve_share(void *context, int64_t task, int worker) {
    job *run = context;
    wk_kernel_operands operands = *run->operands;
    if (!operands.packed) {
        /* The weights are few: packing one's own is quicker than waiting for them and fetching them from
         * another core's cache. */
        float *packed = wk_worker_scratch(run->workspace, worker);
        if (!run->has_packed[worker]) {
            run->kernels->pack(run->conv, operands.second, packed);
            run->has_packed[worker] = true;
        }
        operands.packed = packed;
    }
    if (run->plan.source_pixel != run->plan.channels) operands.first = (const float *)run->workspace->shared;
    wk_depthwise part = run->plan;
    if (run->channel_parts > 1) {
        const int64_t lines = part.channels / WK_LINE_FLOATS, line_blocks = part.blocks / lines;
        part.first_block = lines * (task % run->channel_parts) / run->channel_parts * line_blocks;
        part.blocks = lines * (task % run->channel_parts + 1) / run->channel_parts * line_blocks;
        task /= run->channel_parts;
    }
    run->kernels->convolve(&part, &operands, part.tiles * task / run->tasks,
                           part.tiles * (task + 1) / run->tasks);
}

static void cut_job(job *run, int64_t threads) {
    const int64_t multiplies = run->plan.tiles * WK_DEPTHWISE_TILE * run->plan.channels * run->plan.taps;
    int64_t tasks = wk_ceil_div(multiplies, TASK_MULTIPLIES);
    if (tasks > threads)
        tasks = wk_min(tasks / threads, MOST_TASKS_A_THREAD) * threads;
    else /* a smaller task is still better than an idle thread */
        tasks = wk_max(tasks, wk_min(threads, wk_tasks_worth(multiplies, TASK_MULTIPLIES / 4, threads)));
    run->tasks = wk_min(run->plan.tiles, tasks);
    /* An image with few tiles is cut by whole cache lines of channels too. */
    if (run->plan.channels % WK_LINE_FLOATS == 0)
        run->channel_parts = wk_min(tasks / run->tasks, run->plan.channels / WK_LINE_FLOATS);
}

wk_task_grid wk_depthwise_grid(const wk_conv *conv, wk_target target) {
    if (padded_floats(conv, target)) return (wk_task_grid){0};
    job run = new_job(conv, NULL, &(wk_workspace){.target = target});
    cut_job(&run, target.threads);
    return (wk_task_grid){run.tasks * run.channel_parts,
                          run.plan.tiles,
                          1,
                          run.tasks,
                          1,
                          run.channel_parts,
                          run.plan.row_tiles,
                          false};
}

static void convolve_images(const wk_conv *conv, const wk_kernel_operands *operands,
                            const wk_workspace *workspace, bool pads) {
    job run = new_job(conv, operands, workspace);
    cut_job(&run, workspace->target.threads);
    if (pads) {
        run.plan.source_pixel += WK_LINE_FLOATS;
        wk_parallel(run.workspace->team, run.tasks, pad_share, &run);
    }
    wk_parallel(run.workspace->team, run.tasks * run.channel_parts, convolve_share, &run);
}

static void convolve(const wk_conv *conv, const wk_kernel_operands *given, const wk_workspace *workspace) {
    const int64_t padded =
        padded_floats(conv, workspace->target) / (source_pixels(conv) * (conv->groups + WK_LINE_FLOATS));
    const int64_t *size = conv->computes == WK_CONV_INPUT_GRAD ? conv->in_size : conv->out_size;
    wk_conv part = *conv;
    for (int64_t image = 0; image < conv->batch; image += part.batch) {
        const int64_t done = image * size[0] * size[1] * conv->groups;
        wk_kernel_operands operands = *given;
        operands.first += image * source_pixels(conv) * conv->groups;
        operands.result += done;
        if (operands.epilogue.residual) operands.epilogue.residual += done;
        if (padded) part.batch = wk_min(padded, conv->batch - image);
        convolve_images(&part, &operands, workspace, padded);
    }
}

/* From the shapes alone, as the slices decide the rounding. A power of two suits most thread counts. */
static int64_t count_slices(const wk_conv *conv, wk_isa isa) {
    int64_t most = wk_min(plan_tiles(conv, isa).tiles / FEWEST_SLICE_TILES,
                          MOST_SLICE_BYTES / (int64_t)sizeof(float) / packed_floats(conv, isa));
    int64_t slices = MOST_SLICES;
    while (slices > wk_max(most, 1)) slices /= 2;
    return slices;
}

static wk_kernel_needs weight_grad_needs(const wk_conv *conv, wk_target target) {
    int64_t floats = count_slices(conv, target.isa) * packed_floats(conv, target.isa);
    return (wk_kernel_needs){.scratch.shared = sizeof(float) * (size_t)floats};
}

static void sum_slice(void *context, int64_t slice, int worker) {
    (void)worker;
    const job *run = context;
    int64_t floats = packed_floats(run->conv, run->workspace->target.isa), tiles = run->plan.tiles;
    float *sums = (float *)run->workspace->shared + slice * floats;
    memset(sums, 0, sizeof(float) * (size_t)floats);
    run->kernels->correlate(&run->plan, run->operands, tiles * slice / run->tasks,
                            tiles * (slice + 1) / run->tasks, sums);
}

static void run_weight_grad(const wk_conv *conv, const wk_kernel_operands *operands,
                            const wk_workspace *workspace) {
    job run = new_job(conv, operands, workspace);
    run.tasks = count_slices(conv, workspace->target.isa);
    wk_parallel(workspace->team, run.tasks, sum_slice, &run);
    run.kernels->unpack(conv, (float *)workspace->shared, run.tasks, operands->result);
}

const wk_conv_kernel wk_depthwise_conv = {convolution_needs, pack, convolve};
const wk_conv_kernel wk_depthwise_weight_grad = {weight_grad_needs, NULL, run_weight_grad};
