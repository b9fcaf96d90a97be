/* The weight gradient of a 3x3 convolution at stride 1 by Winograd's F(3x3, 4x4), with a quarter of the
 * multiplications.
 *
 * The output is cut into tiles of 4x4 pixels, which are taken in rounds to bound the scratch. In a round,
 * the threads first transform each tile's gradient and its 6x6 input to 36 points. Then each takes blocks of
 * the weight, sums outer products over the tiles for every point, transforms the sums back to nine taps and
 * adds those to the result. Rounds decide the rounding and come from the shapes alone; blocks don't. */
#include "kernels/weight_grad.h"
#include <stdatomic.h>

enum { POINTS = WK_WINOGRAD_POINTS, LEFT_WIDTH = WK_LINE_FLOATS };

enum { ROUND_FLOATS = 1 << 20, MOST_ROUND_TILES = 256, FEWEST_ROUND_TILES = 16 };
enum { BLOCK_CHANNELS = 48, BLOCK_COLUMNS = 64, LINES_AHEAD = 2048 };

/* A task of the transforms covers this much of both images. */
enum { TASK_TILES = 8, TASK_CHANNELS = 128 };

typedef struct {
    const wk_outer_product_kernels *kernels;
    int64_t tile_rows, tile_columns, tiles, round_tiles;
    wk_point_panels left, right;
    int64_t in_count, out_count, in_blocks, blocks;
    int64_t right_start, sums_point_step;
    wk_scratch scratch;
    size_t sums_at, taps_at, lines_at;
} plan;

typedef struct {
    plan plan;
    const wk_conv *conv;
    const wk_kernel_operands *operands;
    const wk_workspace *workspace;
    int64_t first_tile, tile_count; /* of the round */
    int32_t depth_offsets[MOST_ROUND_TILES], row_offsets[BLOCK_CHANNELS];
    atomic_bool failed;
} job;

static int64_t count_tiles(const wk_conv *conv) {
    return conv->batch * wk_ceil_div(conv->out_size[0], 4) * wk_ceil_div(conv->out_size[1], 4);
}

static int64_t count_round_tiles(const wk_conv *conv) {
    int64_t fitting = ROUND_FLOATS / POINTS / (conv->in_channels + conv->out_channels);
    int64_t rounds = wk_max((count_tiles(conv) + fitting / 2) / wk_max(fitting, FEWEST_ROUND_TILES), 1);
    return wk_even_part(count_tiles(conv), wk_min(wk_ceil_div(count_tiles(conv), rounds), MOST_ROUND_TILES),
                        1);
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

/* The shared scratch is [point][the input's panels, then the gradient's][tile][channel]. */
static void plan_panels(plan *self, const wk_conv *conv) {
    const int64_t width = self->kernels->panel_width;
    self->left =
        (wk_point_panels){.width = LEFT_WIDTH, .panel_step = wk_odd_lines(self->round_tiles * LEFT_WIDTH)};
    self->right = (wk_point_panels){.width = width, .panel_step = wk_odd_lines(self->round_tiles * width)};
    self->right_start = wk_ceil_div(conv->in_channels, LEFT_WIDTH) * self->left.panel_step;
    self->left.point_step = self->right.point_step =
        wk_odd_lines(self->right_start + wk_ceil_div(conv->out_channels, width) * self->right.panel_step);
}

static void plan_blocks(plan *self, const wk_conv *conv, int threads) {
    const int64_t width = self->kernels->panel_width;
    self->in_count = wk_even_part(conv->in_channels, BLOCK_CHANNELS, LEFT_WIDTH);
    self->out_count = wk_even_part(conv->out_channels, BLOCK_COLUMNS, width);
    for (;;) {
        self->in_blocks = wk_ceil_div(conv->in_channels, self->in_count);
        self->blocks = self->in_blocks * wk_ceil_div(conv->out_channels, self->out_count);
        if (wk_shares_evenly(self->blocks, threads)) return;
        if (self->out_count > width)
            self->out_count -= width;
        else if (self->in_count > LEFT_WIDTH)
            self->in_count -= LEFT_WIDTH;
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
    plan_panels(&self, conv);
    plan_blocks(&self, conv, target.threads);
    self.sums_point_step = wk_odd_lines(self.in_count * self.out_count);
    wk_reserve(&self.scratch.shared, word * POINTS * self.left.point_step);
    self.lines_at = wk_reserve(&self.scratch.per_worker, LINES_AHEAD * sizeof(uintptr_t));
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

static void sum_points(const job *run, const wk_weight_block *block, char *scratch) {
    const plan *self = &run->plan;
    const wk_point_panels *left = &self->left, *right = &self->right;
    /* Padded rows read lanes that the transform has filled with zeros. */
    wk_outer_products products = {
        .rows = wk_padded_rows(block->in_count),
        .columns = block->out_count,
        .depth = run->tile_count,
        .left = left->first + block->in_channel / left->width * left->panel_step,
        .row_offsets = run->row_offsets,
        .depth_offsets = run->depth_offsets,
        .right = {right->first + block->out_channel / right->width * right->panel_step, right->width,
                  right->panel_step},
        .sums = (float *)(scratch + self->sums_at),
        .ahead = {(uintptr_t *)(scratch + self->lines_at), .capacity = LINES_AHEAD},
    };
    /* Each point prefetches the next one's operands, and a share of the weights that the block will write. */
    wk_line_list *ahead = &products.ahead;
    wk_list_lines(ahead, products.left, wk_ceil_div(block->in_count, left->width),
                  run->tile_count * left->width, left->panel_step);
    wk_list_lines(ahead, products.right.first, wk_ceil_div(block->out_count, right->width),
                  run->tile_count * right->width, right->panel_step);
    const int64_t operand_lines = ahead->count;
    wk_weight_block share = {block->out_channel, 0, block->in_channel, block->in_count};
    for (int point = 1; point <= POINTS; point++) {
        ahead->count = point < POINTS ? operand_lines : 0;
        ahead->shift += sizeof(float) * (size_t)left->point_step;
        share.out_channel += share.out_count;
        share.out_count = block->out_channel + block->out_count * point / POINTS - share.out_channel;
        if (share.out_count > 0) wk_list_weight_lines(ahead, run->conv, &share, run->operands->result);
        self->kernels->multiply(&products);
        if (point == POINTS) break;
        products.left += left->point_step;
        products.right.first += right->point_step;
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
    sum_points(run, &block, scratch);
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
    self->left.first = (float *)workspace->shared;
    self->right.first = self->left.first + self->right_start;
    for (int tile = 0; tile < self->round_tiles; tile++) run.depth_offsets[tile] = tile * LEFT_WIDTH;
    for (int row = 0; row < self->in_count; row++)
        run.row_offsets[row] = (int32_t)(row / LEFT_WIDTH * self->left.panel_step + row % LEFT_WIDTH);

    for (; run.first_tile < self->tiles && !run.failed; run.first_tile += run.tile_count) {
        run.tile_count = wk_min(self->round_tiles, self->tiles - run.first_tile);
        wk_parallel(workspace->team, wk_ceil_div(run.tile_count, TASK_TILES) * channel_parts(conv),
                    transform_tiles, &run);
        wk_parallel(workspace->team, self->blocks, sum_block, &run);
    }
    return !run.failed;
}
