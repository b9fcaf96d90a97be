/* The weight gradient of a 3x3 convolution at stride 1 by Winograd's F(3x3, 4x4), with a quarter of the
 * multiplications.
 *
 * The output is cut into tiles of 4x4 pixels, which are taken in rounds to bound the scratch. In a round,
 * the threads first transform each tile's gradient and its 6x6 input to 36 points. Then each takes blocks of
 * the weight, sums outer products over the tiles for every point, transforms the sums back to nine taps and
 * adds those to the result. Rounds decide the rounding and come from the shapes alone; blocks don't. */
#include "kernels/weight_grad.h"
#include <stdatomic.h>

#define POINTS WK_WINOGRAD_POINTS
#define LINE 16 /* floats; also the width of the input's panels */

#define ROUND_FLOATS (1 << 20)
#define ROUND_TILES 256
#define FEWEST_ROUND_TILES 16

#define BLOCK_CHANNELS 48
#define BLOCK_COLUMNS 32

/* A task of the transforms covers this much of both images. */
#define TASK_TILES 8
#define TASK_CHANNELS 128

typedef struct {
    const wk_outer_product_kernels *kernels;
    int64_t tile_rows, tile_columns, tiles, round_tiles;
    wk_point_panels left, right;
    int64_t in_count, out_count, in_blocks, blocks;
    int64_t sums_point_step;
    wk_scratch scratch;
    size_t left_at, right_at, sums_at, taps_at;
} plan;

typedef struct {
    plan plan;
    const wk_conv *conv;
    const wk_kernel_operands *operands;
    const wk_workspace *workspace;
    int64_t first_tile, tile_count; /* of the round */
    int32_t depth_offsets[ROUND_TILES], row_offsets[BLOCK_CHANNELS];
    atomic_bool failed;
} job;

static int64_t count_tiles(const wk_conv *conv) {
    return conv->batch * wk_ceil_div(conv->out_size[0], 4) * wk_ceil_div(conv->out_size[1], 4);
}

static int64_t count_round_tiles(const wk_conv *conv) {
    int64_t fitting = ROUND_FLOATS / POINTS / (conv->in_channels + conv->out_channels);
    int64_t rounds = wk_max((count_tiles(conv) + fitting / 2) / wk_max(fitting, FEWEST_ROUND_TILES), 1);
    return wk_even_part(count_tiles(conv), wk_min(wk_ceil_div(count_tiles(conv), rounds), ROUND_TILES), 1);
}

bool wk_winograd_weight_grad_pays(const wk_conv *conv, wk_isa isa) {
    for (int axis = 0; axis < 2; axis++)
        if (conv->kernel[axis] != 3 || conv->stride[axis] != 1 || conv->dilation[axis] != 1) return false;
    if (conv->groups != 1 || wk_conv_reads_planar(conv)) return false;

    /* Costs in vector multiply-adds; the transforms' figures include their trips to memory. */
    const double input_cost = 400, gradient_cost = 250, taps_cost = 350, direct_write_cost = 90;
    int lanes = wk_outer_product(isa)->lanes;
    double in_vectors = (double)wk_ceil_div(conv->in_channels, lanes);
    double out_vectors = (double)wk_ceil_div(conv->out_channels, lanes);
    double tiles = (double)count_tiles(conv), rounds = tiles / (double)count_round_tiles(conv);
    double pixels = (double)(conv->batch * conv->out_size[0] * conv->out_size[1]);
    double weights = (double)conv->in_channels * out_vectors;
    return weights * (POINTS * tiles + taps_cost * rounds) +
               tiles * (in_vectors * input_cost + out_vectors * gradient_cost) <
           0.8 * weights * (9 * pixels + direct_write_cost);
}

/* An odd number of cache lines apart, the points don't compete for the same sets. */
static int64_t odd_lines(int64_t floats) { return (wk_ceil_div(floats, LINE) | 1) * LINE; }

static wk_point_panels plan_panels(int64_t width, int64_t tiles) {
    int64_t point_step = odd_lines(tiles * width);
    return (wk_point_panels){NULL, width, POINTS * point_step + LINE, point_step};
}

static void plan_blocks(plan *self, const wk_conv *conv, int threads) {
    const int64_t width = self->kernels->panel_width;
    self->in_count = wk_even_part(conv->in_channels, BLOCK_CHANNELS, LINE);
    self->out_count = wk_even_part(conv->out_channels, BLOCK_COLUMNS, width);
    for (;;) {
        self->in_blocks = wk_ceil_div(conv->in_channels, self->in_count);
        self->blocks = self->in_blocks * wk_ceil_div(conv->out_channels, self->out_count);
        if (wk_shares_evenly(self->blocks, threads)) return;
        if (self->out_count > width)
            self->out_count -= width;
        else if (self->in_count > LINE)
            self->in_count -= LINE;
        else
            return;
    }
}

static plan make_plan(const wk_conv *conv, wk_target target) {
    const int64_t word = sizeof(float);
    plan self = {
        .kernels = wk_outer_product(target.isa),
        .tile_rows = wk_ceil_div(conv->out_size[0], 4),
        .tile_columns = wk_ceil_div(conv->out_size[1], 4),
        .tiles = count_tiles(conv),
        .round_tiles = count_round_tiles(conv),
    };
    self.left = plan_panels(LINE, self.round_tiles);
    self.right = plan_panels(self.kernels->panel_width, self.round_tiles);
    plan_blocks(&self, conv, target.threads);
    self.sums_point_step = odd_lines(self.in_count * self.out_count);
    self.left_at =
        wk_reserve(&self.scratch.shared, word * wk_ceil_div(conv->in_channels, LINE) * self.left.panel_step);
    self.right_at =
        wk_reserve(&self.scratch.shared,
                   word * wk_ceil_div(conv->out_channels, self.right.width) * self.right.panel_step);
    self.sums_at = wk_reserve(&self.scratch.per_worker, word * POINTS * self.sums_point_step);
    self.taps_at = wk_reserve(&self.scratch.per_worker, word * 9 * self.in_count * self.out_count);
    return self;
}

static int64_t channel_parts(const wk_conv *conv) {
    return wk_ceil_div(wk_max(conv->in_channels, conv->out_channels), TASK_CHANNELS);
}

static void transform_tile(const job *run, int64_t slot, int64_t channel) {
    const plan *self = &run->plan;
    const wk_conv *conv = run->conv;
    const wk_weight_grad_transform_kernels *transforms =
        wk_weight_grad_transforms(run->workspace->target.isa);
    const int64_t tile = run->first_tile + slot, band = tile / self->tile_columns,
                  image = band / self->tile_rows;
    const int64_t row = band % self->tile_rows * 4, column = tile % self->tile_columns * 4;

    wk_image_tile input = {run->operands->second, conv->in_size[0],       conv->in_size[1],
                           conv->in_channels,     row - conv->padding[0], column - conv->padding[1]};
    wk_image_tile gradient = {
        run->operands->first, conv->out_size[0], conv->out_size[1], conv->out_channels, row, column};
    input.image += image * input.height * input.width * input.channels;
    gradient.image += image * gradient.height * gradient.width * gradient.channels;
    wk_point_panels left = self->left, right = self->right;
    left.first += slot * left.width;
    right.first += slot * right.width;
    if (channel < input.channels)
        transforms->input(&input, channel, wk_min(TASK_CHANNELS, input.channels - channel), &left);
    if (channel < gradient.channels)
        transforms->gradient(&gradient, channel, wk_min(TASK_CHANNELS, gradient.channels - channel), &right);
}

static void transform_tiles(void *context, int64_t task, int worker) {
    (void)worker;
    const job *run = context;
    int64_t parts = channel_parts(run->conv), first = task / parts * TASK_TILES;
    for (int64_t slot = first; slot < wk_min(first + TASK_TILES, run->tile_count); slot++)
        transform_tile(run, slot, task % parts * TASK_CHANNELS);
}

static void sum_points(const job *run, const wk_weight_block *block, float *sums) {
    const plan *self = &run->plan;
    /* Padded rows read lanes that the transform has filled with zeros. */
    wk_outer_products products = {
        .rows = wk_padded_rows(block->in_count),
        .columns = block->out_count,
        .depth = run->tile_count,
        .left = self->left.first + block->in_channel / LINE * self->left.panel_step,
        .row_offsets = run->row_offsets,
        .depth_offsets = run->depth_offsets,
        .right = self->right.first + block->out_channel / self->right.width * self->right.panel_step,
        .right_step = self->right.width,
        .right_panel_step = self->right.panel_step,
        .sums = sums,
    };
    for (int point = 0; point < POINTS; point++) {
        self->kernels->multiply(&products);
        products.left += self->left.point_step;
        products.right += self->right.point_step;
        products.sums += self->sums_point_step;
    }
}

static void sum_block(void *context, int64_t task, int worker) {
    job *run = context;
    const plan *self = &run->plan;
    const wk_conv *conv = run->conv;
    const int64_t in = task % self->in_blocks * self->in_count,
                  out = task / self->in_blocks * self->out_count;
    const wk_weight_block block = {out, wk_min(self->out_count, conv->out_channels - out), in,
                                   wk_min(self->in_count, conv->in_channels - in)};
    char *scratch = wk_worker_scratch(run->workspace, worker);
    float *sums = (float *)(scratch + self->sums_at), *taps = (float *)(scratch + self->taps_at);
    sum_points(run, &block, sums);
    for (int64_t column = 0; column < block.out_count; column += self->right.width)
        if (!wk_weight_grad_transforms(run->workspace->target.isa)
                 ->taps(sums + column * wk_padded_rows(block.in_count), self->sums_point_step, block.in_count,
                        wk_min(self->right.width, block.out_count - column),
                        taps + column * wk_padded_rows(9 * block.in_count)))
            run->failed = true;
    self->kernels->write(conv, &block, taps, run->first_tile > 0, run->operands->result);
}

wk_scratch wk_winograd_weight_grad_scratch(const wk_conv *conv, wk_target target) {
    return make_plan(conv, target).scratch;
}

bool wk_winograd_weight_grad(const wk_conv *conv, const wk_kernel_operands *operands,
                             const wk_workspace *workspace) {
    job run = {.plan = make_plan(conv, workspace->target),
               .conv = conv,
               .operands = operands,
               .workspace = workspace};
    plan *self = &run.plan;
    self->left.first = (float *)(workspace->shared + self->left_at);
    self->right.first = (float *)(workspace->shared + self->right_at);
    for (int tile = 0; tile < self->round_tiles; tile++) run.depth_offsets[tile] = tile * LINE;
    for (int row = 0; row < self->in_count; row++)
        run.row_offsets[row] = (int32_t)(row / LINE * self->left.panel_step + row % LINE);

    for (; run.first_tile < self->tiles && !run.failed; run.first_tile += run.tile_count) {
        run.tile_count = wk_min(self->round_tiles, self->tiles - run.first_tile);
        wk_parallel(workspace->team, wk_ceil_div(run.tile_count, TASK_TILES) * channel_parts(conv),
                    transform_tiles, &run);
        wk_parallel(workspace->team, self->blocks, sum_block, &run);
    }
    return !run.failed;
}
