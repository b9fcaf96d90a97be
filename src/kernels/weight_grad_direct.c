/* The weight gradient of any convolution, as one outer product for each output pixel.
 *
 * A task sums one block of the weight over one slice of the pixels. It takes them a chunk at a time, and
 * while it multiplies one chunk's gradient and patch, the next one's are on their way from memory. Chunks and
 * slices decide the rounding and come from the shapes alone; blocks don't, and are cut to suit the threads.
 */
#include "kernels/patch.h"

/* A chunk's gradient, its patch and a block's sums share a level-2 cache with the lines fetched ahead. */
enum { BLOCK_COLUMNS = 256, BLOCK_ROWS = 288, BLOCK_CHANNELS = 160, LINES_AHEAD = 3072 };

/* Slices give tasks where the weight is small. Each costs a copy of the weight, and a pass over it. */
enum { ENOUGH_TASKS = 16, FEWEST_SLICE_PIXELS = 768, MOST_SLICE_FLOATS = 1 << 20 };

typedef struct {
    const wk_outer_product_kernels *kernels;
    int64_t taps, in_channels, out_channels; /* channels of one group */
    int64_t in_count, out_count;             /* of a whole block */
    int64_t blocks, slices;
    wk_patches patches;
    int64_t right_panel_step; /* of the packed gradient; 0 if it is read in place */
    wk_scratch scratch;
    size_t patch_at, right_at, row_offsets_at, depth_offsets_at, lines_at, sums_at;
} plan;

typedef struct {
    plan plan;
    const wk_conv *conv; /* as merge_groups gives it */
    int64_t merged;      /* true groups in each of its groups */
    const wk_kernel_operands *operands;
    const wk_workspace *workspace;
} job;

/* Groups of a few channels would leave most of each vector and cache line unused. So neighbours are taken as
 * one group, and the products between different ones are thrown away. */
static wk_conv merge_groups(wk_conv conv) {
    int64_t merged = wk_max(WK_LINE_FLOATS * conv.groups / wk_max(conv.in_channels, conv.out_channels), 1);
    while (conv.groups % merged != 0) merged--;
    conv.groups /= merged;
    return conv;
}

static int64_t count_blocks(const plan *self, int64_t groups) {
    return groups * wk_ceil_div(self->in_channels, self->in_count) *
           wk_ceil_div(self->out_channels, self->out_count);
}

static int64_t block_floats(const plan *self) {
    return wk_padded_rows(self->in_count * self->taps) * self->out_count;
}

static int64_t count_slices(const plan *self, const wk_conv *conv) {
    int64_t blocks = count_blocks(self, conv->groups), slices = 1;
    int64_t pixels = conv->batch * conv->out_size[0] * conv->out_size[1];
    int64_t most = wk_min(wk_min(self->patches.chunks, pixels / FEWEST_SLICE_PIXELS),
                          MOST_SLICE_FLOATS / (blocks * block_floats(self)));
    while (2 * slices <= most && blocks * slices < ENOUGH_TASKS) slices *= 2;
    return slices;
}

/* Narrows the blocks until the threads have about equal shares. */
static void plan_blocks(plan *self, int64_t groups, int threads) {
    const int64_t width = self->kernels->panel_width;
    for (;;) {
        self->blocks = count_blocks(self, groups);
        if (wk_shares_evenly(self->blocks * self->slices, threads) || self->out_count == width) return;
        self->out_count = wk_even_part(self->out_channels, self->out_count - width, width);
    }
}

static void plan_scratch(plan *self) {
    const int64_t word = sizeof(float);
    size_t *used = &self->scratch.per_worker;
    self->patch_at = wk_reserve(used, word * self->patches.floats);
    self->right_at =
        wk_reserve(used, word * self->out_count / self->kernels->panel_width * self->right_panel_step);
    self->row_offsets_at = wk_reserve(used, word * wk_padded_rows(self->in_count * self->taps));
    self->depth_offsets_at = wk_reserve(used, word * self->patches.pixels);
    self->lines_at = wk_reserve(used, LINES_AHEAD * sizeof(uintptr_t));
    if (self->slices == 1)
        self->sums_at = wk_reserve(used, word * block_floats(self));
    else
        wk_reserve(&self->scratch.shared, word * self->blocks * self->slices * block_floats(self));
}

static plan make_plan(const wk_conv *conv, wk_target target) {
    const wk_outer_product_kernels *kernels = wk_outer_product(target.isa);
    plan self = {
        .kernels = kernels,
        .taps = conv->kernel[0] * conv->kernel[1],
        .in_channels = conv->in_channels / conv->groups,
        .out_channels = conv->out_channels / conv->groups,
    };
    int64_t most_channels = wk_max(wk_min(BLOCK_ROWS / self.taps, BLOCK_CHANNELS), kernels->lanes);
    self.in_count = wk_min(wk_even_part(self.in_channels, most_channels, kernels->lanes), self.in_channels);
    int64_t most_columns =
        (int64_t)BLOCK_COLUMNS * BLOCK_ROWS / wk_max(self.in_count * self.taps, BLOCK_ROWS);
    self.out_count = wk_even_part(self.out_channels, wk_max(most_columns, 1), kernels->panel_width);
    self.patches = wk_plan_patches(conv, kernels, self.in_count);
    self.slices = count_slices(&self, conv);
    plan_blocks(&self, conv->groups, target.threads);
    /* Packing pays where many rows share it, where the cache needs it, or to fill up the last vector. */
    if (self.in_count * self.taps >= BLOCK_ROWS / 2 || !wk_caches_well(conv->out_channels) ||
        self.out_channels % kernels->lanes != 0)
        self.right_panel_step = wk_odd_lines(self.patches.pixels * kernels->panel_width);
    plan_scratch(&self);
    return self;
}

static wk_weight_block block_of(const plan *self, int64_t task) {
    int64_t in_blocks = wk_ceil_div(self->in_channels, self->in_count);
    int64_t out_blocks = wk_ceil_div(self->out_channels, self->out_count), index = task % self->blocks;
    int64_t in = index % in_blocks * self->in_count, out = index / in_blocks % out_blocks * self->out_count;
    int64_t group = index / in_blocks / out_blocks;
    return (wk_weight_block){group * self->out_channels + out,
                             wk_min(self->out_count, self->out_channels - out), in,
                             wk_min(self->in_count, self->in_channels - in)};
}

static int64_t first_chunk_of(const plan *self, int64_t task) {
    return self->patches.chunks * (task / self->blocks) / self->slices;
}

/* What one multiplication reads. */
typedef struct {
    wk_patch patch;
    wk_pixels gradient;
} step;

static step step_at(const job *run, const wk_weight_block *block, int64_t index) {
    const plan *self = &run->plan;
    const wk_chunk chunk = wk_chunk_at(&self->patches, index);
    const int64_t group = block->out_channel / self->out_channels, channels = run->conv->out_channels;
    return (step){
        {run->operands->second, chunk, group * self->in_channels + block->in_channel, block->in_count},
        {run->operands->first + chunk.first_pixel * channels + block->out_channel, chunk.pixels, channels,
         block->out_count},
    };
}

static void list_step_lines(const job *run, const step *next, wk_line_list *lines) {
    wk_list_lines(lines, next->gradient.first, next->gradient.count, next->gradient.channels,
                  next->gradient.step);
    wk_list_patch_lines(&run->plan.patches, &next->patch, lines);
}

/* What follows a task's last chunk: writing its block and then, most likely, the next task. */
static void list_final_lines(const job *run, int64_t task, const wk_weight_block *block,
                             wk_line_list *lines) {
    const plan *self = &run->plan;
    if (self->slices == 1 && run->merged == 1)
        wk_list_weight_lines(lines, run->conv, block, run->operands->result);
    if (task + 1 == self->blocks * self->slices) return;
    const wk_weight_block next_block = block_of(self, task + 1);
    const step next = step_at(run, &next_block, first_chunk_of(self, task + 1));
    list_step_lines(run, &next, lines);
}

static void fetch_operands(const plan *self, const step *now, char *scratch, wk_outer_products *products) {
    /* Boxes of equal size have equal shapes: only one of their dimensions is ever cut short. */
    if (now->gradient.count != products->depth)
        wk_list_pixels(&self->patches, &now->patch.chunk, (int32_t *)(scratch + self->depth_offsets_at));
    products->depth = now->gradient.count;
    products->left = wk_fetch_patch(&self->patches, &now->patch, (float *)(scratch + self->patch_at));
    if (self->right_panel_step) {
        float *packed = (float *)(scratch + self->right_at);
        self->kernels->pack_right(now->gradient, packed, self->right_panel_step);
        products->right = (wk_panels){packed, self->kernels->panel_width, self->right_panel_step};
    } else {
        products->right = (wk_panels){now->gradient.first, now->gradient.step, self->kernels->panel_width};
    }
}

static void write_block(const job *run, const wk_weight_block *block, const float *sums) {
    const plan *self = &run->plan;
    if (run->merged == 1) {
        self->kernels->write(run->conv, block, sums, false, run->operands->result);
        return;
    }
    const int64_t *strides = run->conv->weight_strides, width = self->kernels->panel_width,
                  kernel = run->conv->kernel[1];
    const int64_t inputs = self->in_channels / run->merged, outputs = self->out_channels / run->merged;
    const int64_t panel_floats = wk_padded_rows(block->in_count * self->taps) * width;
    for (int64_t column = 0; column < block->out_count; column++) {
        const int64_t output = block->out_channel + column,
                      own = output % self->out_channels / outputs * inputs;
        const int64_t end = wk_min(own + inputs, block->in_channel + block->in_count);
        for (int64_t input = wk_max(own, block->in_channel); input < end; input++) {
            const float *from =
                sums + column / width * panel_floats + (input - block->in_channel) * width + column % width;
            float *to = run->operands->result + output * strides[0] + (input - own) * strides[1];
            for (int64_t tap = 0; tap < self->taps; tap++)
                to[tap / kernel * strides[2] + tap % kernel * strides[3]] =
                    from[tap * block->in_count * width];
        }
    }
}

static void sum_block(void *context, int64_t task, int worker) {
    const job *run = context;
    const plan *self = &run->plan;
    const wk_weight_block block = block_of(self, task);
    const int64_t first = first_chunk_of(self, task), end = first_chunk_of(self, task + self->blocks);
    char *scratch = wk_worker_scratch(run->workspace, worker);
    wk_list_taps(&self->patches, block.in_count, (int32_t *)(scratch + self->row_offsets_at));
    wk_outer_products products = {
        .rows = wk_padded_rows(block.in_count * self->taps),
        .columns = block.out_count,
        .row_offsets = (int32_t *)(scratch + self->row_offsets_at),
        .depth_offsets = (int32_t *)(scratch + self->depth_offsets_at),
        .sums = self->slices == 1 ? (float *)(scratch + self->sums_at)
                                  : (float *)run->workspace->shared + task * block_floats(self),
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
        self->kernels->multiply(&products);
    }
    if (self->slices == 1) write_block(run, &block, products.sums);
}

/* Adds up the slices of one panel of one block. */
static void finish_panel(void *context, int64_t task, int worker) {
    (void)worker;
    const job *run = context;
    const plan *self = &run->plan;
    const int64_t width = self->kernels->panel_width, panels = self->out_count / width;
    const int64_t column = task % panels * width;
    wk_weight_block block = block_of(self, task / panels);
    if (column >= block.out_count) return;
    block.out_channel += column;
    block.out_count = wk_min(width, block.out_count - column);
    int64_t rows = wk_padded_rows(block.in_count * self->taps);
    float *sums = (float *)run->workspace->shared + task / panels * block_floats(self) + column * rows;
    self->kernels->add_up(sums, self->slices, self->blocks * block_floats(self), rows, block.out_count);
    write_block(run, &block, sums);
}

wk_scratch wk_direct_weight_grad_scratch(const wk_conv *conv, wk_target target) {
    const wk_conv merged = merge_groups(*conv);
    return make_plan(&merged, target).scratch;
}

void wk_direct_weight_grad(const wk_conv *conv, const wk_kernel_operands *operands,
                           const wk_workspace *workspace) {
    const wk_conv merged = merge_groups(*conv);
    job run = {make_plan(&merged, workspace->target), &merged, conv->groups / merged.groups, operands,
               workspace};
    const plan *self = &run.plan;
    wk_parallel(workspace->team, self->blocks * self->slices, sum_block, &run);
    if (self->slices > 1)
        wk_parallel(workspace->team, self->blocks * self->out_count / self->kernels->panel_width,
                    finish_panel, &run);
}
