/* The weight gradient of any convolution, as one outer product for each output pixel.
 *
 * A task sums one block of the weight over one slice of the pixels. It takes them a chunk at a time, and
 * while it multiplies one chunk's gradient and patch, the next one's are on their way from memory.
 *
 * Narrow 1x1 layers are read in place, and groups of up to 8 channels are merged to fill a vector. */
#include "kernels/conv/patch.h"
#include "kernels/conv/weight_grid.h"

/* A chunk's gradient, its patch and a block's sums share a level-2 cache with the lines fetched ahead. */
enum { BLOCK_COLUMNS = 256, BLOCK_ROWS = 288, BLOCK_CHANNELS = 160, LINES_AHEAD = 3072 };
enum { FEWEST_SLICE_PIXELS = 768 };

typedef struct {
    wk_weight_grid grid;
    wk_patches patches;
    int64_t blocks;
    int64_t right_panel_step; /* of the packed gradient; 0 if it is read in place */
    wk_scratch scratch;
    size_t patch_at, right_at, row_offsets_at, depth_offsets_at, lines_at, sums_at;
} plan;

typedef struct {
    plan plan;
    const wk_kernel_operands *operands;
    const wk_workspace *workspace;
} job;

static void size_blocks(wk_weight_grid *grid) {
    const int lanes = grid->kernels->lanes;
    int64_t most_channels = wk_max(wk_min(BLOCK_ROWS / grid->taps, BLOCK_CHANNELS), lanes);
    grid->in_count = wk_min(wk_even_part(grid->in_channels, most_channels, lanes), grid->in_channels);
    int64_t most_columns =
        (int64_t)BLOCK_COLUMNS * BLOCK_ROWS / wk_max(grid->in_count * grid->taps, BLOCK_ROWS);
    grid->out_count = wk_even_part(grid->out_channels, wk_max(most_columns, 1), grid->kernels->panel_width);
}

static int64_t count_slices(const wk_weight_grid *grid, int64_t chunks) {
    int64_t pixels = grid->conv->batch * grid->conv->out_size[0] * grid->conv->out_size[1], slices = 1;
    int64_t most = wk_min(wk_min(chunks, pixels / FEWEST_SLICE_PIXELS),
                          WK_MOST_SLICE_FLOATS / (wk_blocks(grid) * wk_block_floats(grid)));
    while (2 * slices <= most && wk_blocks(grid) * slices < WK_MOST_SLICES) slices *= 2;
    return slices;
}

/* Packing pays where many rows share it, where the cache needs it, or to fill up the last vector. */
static bool packs_gradient(const wk_weight_grid *grid) {
    return grid->in_count * grid->taps >= BLOCK_ROWS / 2 || !wk_caches_well(grid->conv->out_channels) ||
           grid->out_channels % grid->kernels->lanes != 0;
}

static void plan_scratch(plan *self) {
    const wk_weight_grid *grid = &self->grid;
    const int64_t word = sizeof(float), panels = grid->out_count / grid->kernels->panel_width;
    size_t *used = &self->scratch.per_worker;
    self->patch_at = wk_reserve(used, word * self->patches.floats);
    self->right_at = wk_reserve(used, word * panels * self->right_panel_step);
    self->row_offsets_at = wk_reserve(used, word * wk_padded_rows(grid->in_count * grid->taps));
    self->depth_offsets_at = wk_reserve(used, word * self->patches.pixels);
    self->lines_at = wk_reserve(used, LINES_AHEAD * sizeof(uintptr_t));
    self->sums_at = wk_reserve(used, grid->slices == 1 ? word * wk_block_floats(grid) : 0);
    self->scratch.shared = wk_slices_bytes(grid);
}

static plan make_plan(const wk_conv *conv, wk_target target) {
    plan self = {.grid = wk_new_weight_grid(conv, target.isa)};
    wk_weight_grid *grid = &self.grid;
    size_blocks(grid);
    self.patches = wk_plan_patches(conv, grid->kernels, grid->in_count);
    grid->slices = count_slices(grid, self.patches.chunks);
    wk_narrow_blocks(grid, target.threads);
    self.blocks = wk_blocks(grid);
    if (packs_gradient(grid))
        self.right_panel_step = wk_odd_lines(self.patches.pixels * grid->kernels->panel_width);
    plan_scratch(&self);
    return self;
}

static int64_t first_chunk_of(const plan *self, int64_t task) {
    return self->patches.chunks * (task / self->blocks) / self->grid.slices;
}

/* What one multiplication reads. */
typedef struct {
    wk_patch patch;
    wk_pixels gradient;
} step;

static step step_at(const job *run, const wk_weight_block *block, int64_t index) {
    const wk_weight_grid *grid = &run->plan.grid;
    const wk_chunk chunk = wk_chunk_at(&run->plan.patches, index);
    const int64_t group = block->out_channel / grid->out_channels, channels = grid->conv->out_channels;
    const float *gradient = run->operands->first + chunk.first_pixel * channels + block->out_channel;
    return (step){
        {run->operands->second, chunk, group * grid->in_channels + block->in_channel, block->in_count},
        {gradient, chunk.pixels, channels, block->out_count},
    };
}

static void list_step_lines(const job *run, const step *next, wk_line_list *lines) {
    const wk_pixels *gradient = &next->gradient;
    wk_list_lines(lines, gradient->first, gradient->count, gradient->channels, gradient->step);
    wk_list_patch_lines(&run->plan.patches, &next->patch, lines);
}

/* What follows a task's last chunk: writing its block and then, most likely, the next task. */
static void list_final_lines(const job *run, int64_t task, const wk_weight_block *block,
                             wk_line_list *lines) {
    const plan *self = &run->plan;
    wk_list_block_lines(&self->grid, block, run->operands->result, lines);
    if (task + 1 == self->blocks * self->grid.slices) return;
    const wk_weight_block next_block = wk_block_at(&self->grid, (task + 1) % self->blocks);
    const step next = step_at(run, &next_block, first_chunk_of(self, task + 1));
    list_step_lines(run, &next, lines);
}

static void fetch_operands(const plan *self, const step *now, char *scratch, wk_outer_products *products) {
    const wk_outer_product_kernels *kernels = self->grid.kernels;
    /* Chunks of equal size have equal shapes: only one of their dimensions is ever cut short. */
    if (now->gradient.count != products->depth)
        wk_list_pixels(&self->patches, &now->patch.chunk, (int32_t *)(scratch + self->depth_offsets_at));
    products->depth = now->gradient.count;
    products->left = wk_fetch_patch(&self->patches, &now->patch, (float *)(scratch + self->patch_at));
    if (self->right_panel_step) {
        float *packed = (float *)(scratch + self->right_at);
        kernels->pack_right(now->gradient, packed, self->right_panel_step);
        products->right = (wk_panels){packed, kernels->panel_width, self->right_panel_step};
    } else {
        products->right = (wk_panels){now->gradient.first, now->gradient.step, kernels->panel_width};
    }
}

static void sum_block(void *context, int64_t task, int worker) {
    const job *run = context;
    const plan *self = &run->plan;
    const wk_weight_grid *grid = &self->grid;
    const wk_weight_block block = wk_block_at(grid, task % self->blocks);
    const int64_t first = first_chunk_of(self, task), end = first_chunk_of(self, task + self->blocks);
    char *scratch = wk_worker_scratch(run->workspace, worker);
    wk_list_taps(&self->patches, block.in_count, (int32_t *)(scratch + self->row_offsets_at));
    wk_outer_products products = {
        .rows = wk_padded_rows(block.in_count * grid->taps),
        .columns = block.out_count,
        .row_offsets = (int32_t *)(scratch + self->row_offsets_at),
        .depth_offsets = (int32_t *)(scratch + self->depth_offsets_at),
        .sums = grid->slices == 1
                    ? (float *)(scratch + self->sums_at)
                    : wk_slice_sums(grid, run->workspace, task / self->blocks, task % self->blocks),
        .ahead = {(uintptr_t *)(scratch + self->lines_at), .capacity = LINES_AHEAD},
    };
    step next = step_at(run, &block, first);
    for (int64_t index = first; index < end; index++) {
        fetch_operands(self, &next, scratch, &products);
        products.accumulates = index > first;
        products.ahead.count = 0;
        if (index + 1 < end) {
            next = step_at(run, &block, index + 1);
            list_step_lines(run, &next, &products.ahead);
        } else {
            list_final_lines(run, task, &block, &products.ahead);
        }
        grid->kernels->multiply(&products);
    }
    if (grid->slices == 1) wk_write_block(grid, &block, products.sums, run->operands->result);
}

wk_scratch wk_direct_weight_grad_scratch(const wk_conv *conv, wk_target target) {
    return make_plan(conv, target).scratch;
}

void wk_direct_weight_grad(const wk_conv *conv, const wk_kernel_operands *operands,
                           const wk_workspace *workspace) {
    job run = {make_plan(conv, workspace->target), operands, workspace};
    wk_parallel(workspace->team, run.plan.blocks * run.plan.grid.slices, sum_block, &run);
    wk_write_slices(&run.plan.grid, workspace, operands->result);
}
