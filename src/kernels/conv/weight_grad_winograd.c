/* The weight gradient of a 3x3 convolution at stride 1 by Winograd's F(3x3, 4x4), with a quarter of the
 * multiplications.
 *
 * The output is cut into tiles of 4x4 pixels. A task owns a slice of the tiles and a region of the weight's
 * blocks, and takes its tiles in rounds that bound its scratch. In a round it transforms each tile's gradient
 * and 6x6 input to 36 points. Then, block by block, it sums outer products over the tiles for every point and
 * transforms the sums back to nine taps. Tasks share no transformed tiles: making them twice is cheaper than
 * fetching them from another core.
 *
 * The guards judge each round, and rounds come from the shapes alone, so no verdict depends on the threads.
 *
 * Scratch is up to 7 MB a thread, and more beyond 1,800 input and output channels together. Dilated and
 * grouped convolutions are not served. */
#include "kernels/conv/weight_grid.h"
#include <stdatomic.h>
#include <string.h>

enum { POINTS = WK_WINOGRAD_POINTS, LEFT_WIDTH = WK_LINE_FLOATS };

enum { ROUND_FLOATS = 1 << 20, MOST_ROUND_TILES = 128, FEWEST_ROUND_TILES = 16, FEWEST_SLICE_TILES = 64 };
enum { BLOCK_CHANNELS = 48, BLOCK_COLUMNS = 64, LINES_AHEAD = 2048 };

/* Costs in vector multiply-adds, trips to memory included: of transforming a vector of a tile's input and of
 * its gradient, and of finishing a vector of 3x3 weights by either method. */
enum { INPUT_COST = 400, GRADIENT_COST = 250, TAPS_COST = 350, DIRECT_WRITE_COST = 90 };

/* Summing one result again costs several times its share of the direct method, so if the guards doubt more
 * than one in so many, that method takes over. */
enum { RESULTS_PER_DOUBT = 16 };

/* In blocks. */
typedef struct {
    int64_t in, out;
} extent;

typedef struct {
    wk_weight_grid grid;
    int64_t tiles, rounds, round_tiles; /* rounds of one slice; tiles of the longest round */
    extent region, regions;
    wk_point_panels left, right;
    int64_t right_start, sums_point_step;
    wk_scratch scratch;
    size_t points_at, sums_at, taps_at, lines_at, squares_at, marks_at, input_bits_at, gradient_bits_at;
    int64_t square_floats;
} plan;

typedef struct {
    plan plan;
    const wk_kernel_operands *operands;
    const wk_workspace *workspace;
    const wk_weight_grad_transform_kernels *transforms;
    int32_t depth_offsets[MOST_ROUND_TILES], row_offsets[BLOCK_CHANNELS];
    atomic_llong spare_doubts; /* in vectors; negative once the method has failed */
} job;

/* One task in one round. */
typedef struct {
    char *scratch;
    int64_t slice, first_tile;
    bool is_first;
    wk_round round;
    wk_point_panels left, right;
} round_state;

/* All that decides the rounding. */
static plan plan_rounds(const wk_conv *conv, wk_isa isa) {
    plan self = {.grid = wk_new_weight_grid(conv, isa)};
    self.tiles = conv->batch * wk_ceil_div(conv->out_size[0], 4) * wk_ceil_div(conv->out_size[1], 4);
    int64_t most = wk_min(self.tiles / FEWEST_SLICE_TILES,
                          WK_MOST_SLICE_FLOATS / (9 * conv->in_channels * conv->out_channels));
    for (self.grid.slices = WK_MOST_SLICES; self.grid.slices > wk_max(most, 1);) self.grid.slices /= 2;

    /* A round may be half as large again if that saves one. */
    int64_t slice_tiles = wk_ceil_div(self.tiles, self.grid.slices);
    int64_t fitting =
        wk_max(ROUND_FLOATS / POINTS / (conv->in_channels + conv->out_channels), FEWEST_ROUND_TILES);
    self.rounds = wk_max((slice_tiles + fitting / 2) / fitting, wk_ceil_div(slice_tiles, MOST_ROUND_TILES));
    self.round_tiles = wk_ceil_div(slice_tiles, self.rounds);
    return self;
}

/* Of a tile, for a part of the weight. */
static double tile_cost(int64_t inputs, int64_t outputs, int lanes) {
    double in_vectors = (double)wk_ceil_div(inputs, lanes), out_vectors = (double)wk_ceil_div(outputs, lanes);
    return in_vectors * INPUT_COST + out_vectors * (GRADIENT_COST + POINTS * (double)inputs);
}

bool wk_winograd_weight_grad_pays(const wk_conv *conv, wk_isa isa) {
    for (int axis = 0; axis < 2; axis++)
        if (conv->kernel[axis] != 3 || conv->stride[axis] != 1 || conv->dilation[axis] != 1) return false;
    if (conv->avoids_winograd || conv->groups != 1 || wk_conv_reads_planar(conv)) return false;

    const plan self = plan_rounds(conv, isa);
    const int lanes = self.grid.kernels->lanes;
    double weights = (double)(conv->in_channels * wk_ceil_div(conv->out_channels, lanes));
    double pixels = (double)(conv->batch * conv->out_size[0] * conv->out_size[1]);
    double cost = (double)self.tiles * tile_cost(conv->in_channels, conv->out_channels, lanes) +
                  (double)(self.grid.slices * self.rounds) * weights * TAPS_COST;
    return cost < 0.8 * weights * (9 * pixels + DIRECT_WRITE_COST);
}

/* Chooses the regions with which the slowest thread finishes first. */
static void plan_regions(plan *self, int threads) {
    const wk_weight_grid *grid = &self->grid;
    const extent blocks = {wk_in_blocks(grid), wk_out_blocks(grid)};
    double least = 0;
    for (int64_t across = 1; across <= wk_min(blocks.in, threads); across++) {
        for (int64_t down = 1; down <= wk_min(blocks.out, threads / across); down++) {
            extent region = {wk_ceil_div(blocks.in, across), wk_ceil_div(blocks.out, down)};
            extent regions = {wk_ceil_div(blocks.in, region.in), wk_ceil_div(blocks.out, region.out)};
            double cost =
                (double)wk_ceil_div(grid->slices * regions.in * regions.out, threads) *
                tile_cost(wk_min(region.in * grid->in_count, grid->in_channels),
                          wk_min(region.out * grid->out_count, grid->out_channels), grid->kernels->lanes);
            if (least != 0 && cost >= least) continue;
            least = cost;
            self->region = region;
            self->regions = regions;
        }
    }
}

/* Transformed tiles are [point][the input's panels, then the gradient's][tile][channel]. */
static void plan_scratch(plan *self) {
    const wk_weight_grid *grid = &self->grid;
    const int64_t word = sizeof(float), width = grid->kernels->panel_width;
    const int64_t inputs = wk_min(self->region.in * grid->in_count, grid->in_channels);
    const int64_t outputs = wk_min(self->region.out * grid->out_count, grid->out_channels);
    self->left =
        (wk_point_panels){.width = LEFT_WIDTH, .panel_step = wk_odd_lines(self->round_tiles * LEFT_WIDTH)};
    self->right = (wk_point_panels){.width = width, .panel_step = wk_odd_lines(self->round_tiles * width)};
    self->right_start = wk_ceil_div(inputs, LEFT_WIDTH) * self->left.panel_step;
    self->left.point_step = self->right.point_step =
        wk_odd_lines(self->right_start + wk_ceil_div(outputs, width) * self->right.panel_step);
    self->sums_point_step = wk_odd_lines(grid->in_count * grid->out_count);

    size_t *used = &self->scratch.per_worker;
    self->points_at = wk_reserve(used, word * POINTS * self->left.point_step);
    self->sums_at = wk_reserve(used, word * POINTS * self->sums_point_step);
    self->taps_at = wk_reserve(used, grid->slices == 1 ? word * wk_block_floats(grid) : 0);
    self->lines_at = wk_reserve(used, LINES_AHEAD * sizeof(uintptr_t));
    self->square_floats = wk_round_up(inputs, WK_LINE_FLOATS);
    self->squares_at = wk_reserve(used, word * 2 * self->square_floats);
    self->marks_at = wk_reserve(used, inputs * (int64_t)sizeof(wk_tap_marks));
    const int64_t pairs = wk_ceil_div(self->round_tiles, 2);
    self->input_bits_at = wk_reserve(used, word * 9 * pairs * self->square_floats);
    self->gradient_bits_at = wk_reserve(used, word * pairs * wk_round_up(outputs, WK_LINE_FLOATS));
    self->scratch.shared = wk_slices_bytes(grid);
}

static plan make_plan(const wk_conv *conv, wk_target target) {
    plan self = plan_rounds(conv, target.isa);
    self.grid.in_count = wk_even_part(conv->in_channels, BLOCK_CHANNELS, LEFT_WIDTH);
    self.grid.out_count = wk_even_part(conv->out_channels, BLOCK_COLUMNS, self.grid.kernels->panel_width);
    wk_narrow_blocks(&self.grid, target.threads);
    plan_regions(&self, target.threads);
    plan_scratch(&self);
    return self;
}

/* A bit for each of the first `size` positions from `start` that lie from `low` to below `high`, `step` bits
 * apart. The product of a tile's rows and its columns has a bit for each pixel. */
static uint64_t positions_within(int64_t start, int size, int64_t low, int64_t high, int step) {
    uint64_t bits = 0;
    for (int i = 0; i < size; i++) bits |= (uint64_t)(start + i >= low && start + i < high) << i * step;
    return bits;
}

static wk_image_tile image_tile(const float *images, int64_t image, const int64_t extents[2],
                                int64_t channels, int64_t row, int64_t column, int size) {
    return (wk_image_tile){images + image * extents[0] * extents[1] * channels, extents[1] * channels,
                           channels, (row * extents[1] + column) * channels,
                           positions_within(row, size, 0, extents[0], 6) *
                               positions_within(column, size, 0, extents[1], 1)};
}

static wk_tile_pair tile_at(const job *run, const wk_weight_block *region, int64_t tile) {
    const wk_conv *conv = run->plan.grid.conv;
    const int64_t *out = conv->out_size, tile_rows = wk_ceil_div(out[0], 4),
                  tile_columns = wk_ceil_div(out[1], 4);
    const int64_t band = tile / tile_columns, image = band / tile_rows;
    const int64_t row = band % tile_rows * 4, column = tile % tile_columns * 4;
    return (wk_tile_pair){
        image_tile(run->operands->second + region->in_channel, image, conv->in_size, conv->in_channels,
                   row - conv->padding[0], column - conv->padding[1], 6),
        image_tile(run->operands->first + region->out_channel, image, out, conv->out_channels, row, column,
                   4),
        positions_within(row, 6, 2, out[0], 6) * positions_within(column, 6, 2, out[1], 1),
    };
}

static void transform_round(job *run, round_state *now, wk_tile_pair *tiles) {
    memset(now->round.squares.all, 0, sizeof(float) * 2 * (size_t)run->plan.square_floats);
    for (int64_t slot = 0; slot < now->round.count; slot++) {
        tiles[slot] = tile_at(run, &now->round.region, now->first_tile + slot);
        run->transforms->tile(&now->round, slot, &now->left, &now->right);
    }
    if (!run->transforms->guard(&now->round, run->plan.grid.out_channels)) run->spare_doubts = -1;
}

/* The products for a block's first point. Padded rows read lanes that the transform has filled with zeros. */
static wk_outer_products first_products(const job *run, const round_state *now,
                                        const wk_weight_block *block) {
    const wk_point_panels *left = &now->left, *right = &now->right;
    const int64_t left_panel = (block->in_channel - now->round.region.in_channel) / left->width;
    const int64_t right_panel = (block->out_channel - now->round.region.out_channel) / right->width;
    wk_outer_products products = {
        .rows = wk_padded_rows(block->in_count),
        .columns = block->out_count,
        .depth = now->round.count,
        .left = left->first + left_panel * left->panel_step,
        .row_offsets = run->row_offsets,
        .depth_offsets = run->depth_offsets,
        .right = {right->first + right_panel * right->panel_step, right->width, right->panel_step},
        .sums = (float *)(now->scratch + run->plan.sums_at),
        .ahead = {(uintptr_t *)(now->scratch + run->plan.lines_at), .capacity = LINES_AHEAD},
    };
    wk_list_lines(&products.ahead, products.left, wk_ceil_div(block->in_count, left->width),
                  now->round.count * left->width, left->panel_step);
    wk_list_lines(&products.ahead, products.right.first, wk_ceil_div(block->out_count, right->width),
                  now->round.count * right->width, right->panel_step);
    return products;
}

/* Each point prefetches the next one's operands, and a share of the weights that the block will write. */
static void sum_points(const job *run, const round_state *now, const wk_weight_block *block) {
    const wk_weight_grid *grid = &run->plan.grid;
    wk_outer_products products = first_products(run, now, block);
    const int64_t operand_lines = products.ahead.count, point_step = now->left.point_step;
    wk_weight_block share = {block->out_channel, 0, block->in_channel, block->in_count};
    for (int next = 1;; next++) {
        products.ahead.count = next < POINTS ? operand_lines : 0;
        products.ahead.shift += sizeof(float) * (size_t)point_step;
        share.out_channel += share.out_count;
        share.out_count = block->out_channel + block->out_count * next / POINTS - share.out_channel;
        wk_list_block_lines(grid, &share, run->operands->result, &products.ahead);
        grid->kernels->multiply(&products);
        if (next == POINTS) return;
        products.left += point_step;
        products.right.first += point_step;
        products.sums += run->plan.sums_point_step;
    }
}

static void sum_block(job *run, const round_state *now, int64_t index) {
    const plan *self = &run->plan;
    const wk_weight_grid *grid = &self->grid;
    const wk_weight_block block = wk_block_at(grid, index);
    const bool is_sliced = grid->slices > 1;
    const float *sums = (float *)(now->scratch + self->sums_at);
    float *taps = is_sliced ? wk_slice_sums(grid, run->workspace, now->slice, index)
                            : (float *)(now->scratch + self->taps_at);
    sum_points(run, now, &block);
    int64_t doubts = run->transforms->taps(&now->round, &block, sums, self->sums_point_step,
                                           is_sliced && !now->is_first, taps);
    if (doubts) run->spare_doubts -= doubts;
    if (!is_sliced) grid->kernels->write(grid->conv, &block, taps, !now->is_first, run->operands->result);
}

static wk_round new_round(const plan *self, char *scratch, const wk_tile_pair *tiles) {
    float *squares = (float *)(scratch + self->squares_at);
    return (wk_round){.tiles = tiles,
                      .squares = {squares, squares + self->square_floats},
                      .marks = (wk_tap_marks *)(scratch + self->marks_at),
                      .input_bits = (uint32_t *)(scratch + self->input_bits_at),
                      .gradient_bits = (uint32_t *)(scratch + self->gradient_bits_at)};
}

static void sum_region(void *context, int64_t task, int worker) {
    job *run = context;
    const plan *self = &run->plan;
    const wk_weight_grid *grid = &self->grid;
    const int64_t row = task / self->regions.in, all_rounds = grid->slices * self->rounds;
    const extent first = {task % self->regions.in * self->region.in,
                          row % self->regions.out * self->region.out};
    const extent end = {wk_min(first.in + self->region.in, wk_in_blocks(grid)),
                        wk_min(first.out + self->region.out, wk_out_blocks(grid))};
    round_state now = {wk_worker_scratch(run->workspace, worker), row / self->regions.out, .left = self->left,
                       .right = self->right};
    wk_tile_pair tiles[MOST_ROUND_TILES];
    now.round = new_round(self, now.scratch, tiles);
    now.left.first = (float *)(now.scratch + self->points_at);
    now.right.first = now.left.first + self->right_start;
    now.round.region = wk_block_at(grid, first.out * wk_in_blocks(grid) + first.in);
    now.round.region.in_count =
        wk_min(end.in * grid->in_count, grid->in_channels) - now.round.region.in_channel;
    now.round.region.out_count =
        wk_min(end.out * grid->out_count, grid->out_channels) - now.round.region.out_channel;

    for (int64_t round = now.slice * self->rounds;
         round < (now.slice + 1) * self->rounds && run->spare_doubts >= 0; round++) {
        now.is_first = round % self->rounds == 0;
        now.first_tile = self->tiles * round / all_rounds;
        now.round.count = self->tiles * (round + 1) / all_rounds - now.first_tile;
        transform_round(run, &now, tiles);
        for (int64_t out = first.out; out < end.out; out++)
            for (int64_t in = first.in; in < end.in && run->spare_doubts >= 0; in++)
                sum_block(run, &now, out * wk_in_blocks(grid) + in);
    }
}

wk_scratch wk_winograd_weight_grad_scratch(const wk_conv *conv, wk_target target) {
    return make_plan(conv, target).scratch;
}

bool wk_winograd_weight_grad(const wk_conv *conv, const wk_kernel_operands *operands,
                             const wk_workspace *workspace) {
    job run = {make_plan(conv, workspace->target), operands, workspace,
               .transforms = wk_weight_grad_transforms(workspace->target.isa)};
    const plan *self = &run.plan;
    run.spare_doubts = self->grid.slices * self->rounds * 9 * conv->in_channels *
                       wk_ceil_div(conv->out_channels, self->grid.kernels->lanes) / RESULTS_PER_DOUBT;
    for (int tile = 0; tile < self->round_tiles; tile++) run.depth_offsets[tile] = tile * LEFT_WIDTH;
    for (int row = 0; row < self->grid.in_count; row++)
        run.row_offsets[row] = (int32_t)(row / LEFT_WIDTH * self->left.panel_step + row % LEFT_WIDTH);
    wk_parallel(workspace->team, self->grid.slices * self->regions.in * self->regions.out, sum_region, &run);
    if (run.spare_doubts < 0) return false;
    wk_write_slices(&self->grid, workspace, operands->result);
    return true;
}
