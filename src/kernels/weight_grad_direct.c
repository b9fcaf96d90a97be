/* The weight gradient of any convolution, as one outer product for each output pixel.
 *
 * A task sums one block of the weight over one slice of the pixels. It takes them a chunk at a time: it
 * packs the chunk's gradient, copies the patch of the input that the chunk's windows cover, padding and all,
 * and multiplies the two in the cache. Chunks and slices decide the rounding and come from the shapes alone;
 * blocks don't, and are cut to suit the threads. */
#include "kernels/weight_grad.h"
#include "kernels/window.h"
#include <string.h>

/* A chunk's gradient, its patch and a block's sums share a level-2 cache. */
#define CHUNK_PIXELS 256
#define PATCH_FLOATS 49152
#define BLOCK_COLUMNS 144
#define BLOCK_ROWS 288
#define BLOCK_CHANNELS 160

/* Slices give tasks where the weight is small. Each costs a copy of the weight, and a pass over it. */
#define ENOUGH_TASKS 16
#define FEWEST_SLICE_PIXELS 768
#define MOST_SLICE_FLOATS (1 << 20)

/* One axis of a patch. It is either one segment, a stretch of the input as it lies, or where strides or
 * dilation leave gaps in that, a segment for each tap with one position for each output. */
typedef struct {
    wk_axis axis;
    int64_t outputs; /* of a whole chunk */
    int64_t segments, segment_length;
    int64_t source_step;           /* in the input, between a segment's positions */
    int64_t tap_step, output_step; /* in the patch */
} patch_axis;

typedef struct {
    const wk_outer_product_kernels *kernels;
    int64_t batch, taps, in_channels, out_channels; /* channels of one group */
    patch_axis vertical, horizontal;
    int64_t images;           /* in a chunk */
    int64_t patch_width;      /* channels side by side in the patch */
    int64_t patch_panel_step; /* in floats, as are the next two */
    int64_t right_panel_step, sums_size;
    int64_t chunks, slices;
    int64_t in_count, out_count, blocks; /* of a whole block; blocks of all groups */
    wk_scratch scratch;
    size_t patch_at, right_at, row_offsets_at, depth_offsets_at, sums_at;
} plan;

typedef struct {
    plan plan;
    const wk_conv *conv;
    const wk_kernel_operands *operands;
    const wk_workspace *workspace;
} job;

/* A box of output pixels, which are consecutive in memory. */
typedef struct {
    int64_t image, row, column;
    int64_t images, rows, columns;
} chunk;

static patch_axis plan_axis(wk_axis axis, int64_t most_outputs) {
    int64_t outputs = wk_even_part(axis.out_size, wk_max(most_outputs, 1), 1);
    int64_t span = (outputs - 1) * axis.stride + (axis.kernel - 1) * axis.dilation + 1;
    if (span <= outputs * axis.kernel)
        return (patch_axis){axis, outputs, 1, span, 1, axis.dilation, axis.stride};
    return (patch_axis){axis, outputs, axis.kernel, outputs, axis.stride, outputs, 1};
}

static int64_t patch_size(const patch_axis *axis) { return axis->segments * axis->segment_length; }

static int64_t patch_pixels(const plan *self) {
    return self->images * patch_size(&self->vertical) * patch_size(&self->horizontal);
}

static int64_t chunk_pixels(const plan *self) {
    return self->images * self->vertical.outputs * self->horizontal.outputs;
}

static int64_t parts_of(const patch_axis *axis) { return wk_ceil_div(axis->axis.out_size, axis->outputs); }

/* Where every window is one pixel of its own, the batch is as good as one long row. */
static bool is_pointwise(const wk_conv *conv) {
    for (int axis = 0; axis < 2; axis++)
        if (conv->kernel[axis] != 1 || conv->stride[axis] != 1 || conv->padding[axis] != 0 ||
            conv->in_size[axis] != conv->out_size[axis])
            return false;
    return !wk_conv_reads_planar(conv);
}

static void plan_chunks(plan *self, const wk_conv *conv) {
    wk_axis vertical = WK_AXIS_OF(conv, 0), horizontal = WK_AXIS_OF(conv, 1);
    self->batch = conv->batch;
    if (is_pointwise(conv)) {
        horizontal.in_size = horizontal.out_size = self->batch * vertical.out_size * horizontal.out_size;
        self->batch = vertical.in_size = vertical.out_size = 1;
    }
    int64_t channels = wk_round_up(self->in_count, self->kernels->lanes);
    for (int64_t most = CHUNK_PIXELS;; most = chunk_pixels(self) * 3 / 4) {
        self->horizontal = plan_axis(horizontal, most);
        self->vertical = plan_axis(vertical, most / horizontal.out_size);
        self->images =
            wk_even_part(self->batch, wk_max(most / horizontal.out_size / vertical.out_size, 1), 1);
        if (chunk_pixels(self) == 1 || patch_pixels(self) * channels <= PATCH_FLOATS) break;
    }
    self->chunks =
        wk_ceil_div(self->batch, self->images) * parts_of(&self->vertical) * parts_of(&self->horizontal);
}

static int64_t count_blocks(const plan *self, int64_t groups) {
    return groups * wk_ceil_div(self->in_channels, self->in_count) *
           wk_ceil_div(self->out_channels, self->out_count);
}

static int64_t sums_size(const plan *self) {
    return wk_padded_rows(self->in_count * self->taps) * self->out_count;
}

static void plan_slices(plan *self, const wk_conv *conv) {
    int64_t blocks = count_blocks(self, conv->groups);
    int64_t pixels = conv->batch * conv->out_size[0] * conv->out_size[1];
    int64_t most = wk_min(wk_min(self->chunks, pixels / FEWEST_SLICE_PIXELS),
                          MOST_SLICE_FLOATS / (blocks * sums_size(self)));
    self->slices = 1;
    while (2 * self->slices <= most && blocks * self->slices < ENOUGH_TASKS) self->slices *= 2;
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
    /* One cache line between panels keeps them from competing for the same sets. */
    const int64_t line = 16, word = sizeof(float);
    self->patch_panel_step = patch_pixels(self) * self->patch_width + line;
    self->right_panel_step = chunk_pixels(self) * self->kernels->panel_width + line;
    self->sums_size = sums_size(self);
    size_t *used = &self->scratch.per_worker;
    self->patch_at =
        wk_reserve(used, word * wk_ceil_div(self->in_count, self->patch_width) * self->patch_panel_step);
    self->right_at =
        wk_reserve(used, word * self->out_count / self->kernels->panel_width * self->right_panel_step);
    self->row_offsets_at = wk_reserve(used, word * wk_padded_rows(self->in_count * self->taps));
    self->depth_offsets_at = wk_reserve(used, word * chunk_pixels(self));
    if (self->slices == 1)
        self->sums_at = wk_reserve(used, word * self->sums_size);
    else
        wk_reserve(&self->scratch.shared, word * self->blocks * self->slices * self->sums_size);
}

static plan make_plan(const wk_conv *conv, wk_target target) {
    const wk_outer_product_kernels *kernels = wk_outer_product(target.isa);
    plan self = {
        .kernels = kernels,
        .taps = conv->kernel[0] * conv->kernel[1],
        .in_channels = conv->in_channels / conv->groups,
        .out_channels = conv->out_channels / conv->groups,
        .patch_width = conv->planar_input ? 1 : kernels->lanes,
    };
    int64_t most_channels = wk_max(wk_min(BLOCK_ROWS / self.taps, BLOCK_CHANNELS), kernels->lanes);
    self.in_count = wk_min(wk_even_part(self.in_channels, most_channels, kernels->lanes), self.in_channels);
    int64_t most_columns =
        wk_min(BLOCK_COLUMNS, 2 * BLOCK_COLUMNS * BLOCK_ROWS / (self.in_count * self.taps));
    self.out_count = wk_even_part(self.out_channels, wk_max(most_columns, 1), kernels->panel_width);
    plan_chunks(&self, conv);
    plan_slices(&self, conv);
    plan_blocks(&self, conv->groups, target.threads);
    plan_scratch(&self);
    return self;
}

static wk_weight_block block_at(const plan *self, int64_t index) {
    int64_t in_blocks = wk_ceil_div(self->in_channels, self->in_count);
    int64_t out_blocks = wk_ceil_div(self->out_channels, self->out_count);
    int64_t in = index % in_blocks * self->in_count, out = index / in_blocks % out_blocks * self->out_count;
    int64_t group = index / in_blocks / out_blocks;
    return (wk_weight_block){group * self->out_channels + out,
                             wk_min(self->out_count, self->out_channels - out), in,
                             wk_min(self->in_count, self->in_channels - in)};
}

static chunk chunk_at(const plan *self, int64_t index) {
    const patch_axis *vertical = &self->vertical, *horizontal = &self->horizontal;
    int64_t band = index / parts_of(horizontal);
    int64_t image = band / parts_of(vertical) * self->images,
            row = band % parts_of(vertical) * vertical->outputs;
    int64_t column = index % parts_of(horizontal) * horizontal->outputs;
    return (chunk){image,
                   row,
                   column,
                   wk_min(self->images, self->batch - image),
                   wk_min(vertical->outputs, vertical->axis.out_size - row),
                   wk_min(horizontal->outputs, horizontal->axis.out_size - column)};
}

/* In floats from the patch's start. */
static int64_t patch_offset(const plan *self, int64_t image, int64_t row, int64_t column) {
    return ((image * patch_size(&self->vertical) + row) * patch_size(&self->horizontal) + column) *
           self->patch_width;
}

static void list_rows(const plan *self, int64_t channels, int32_t *offsets) {
    int64_t count = 0;
    for (int64_t y = 0; y < self->vertical.axis.kernel; y++) {
        for (int64_t x = 0; x < self->horizontal.axis.kernel; x++) {
            int64_t panel = patch_offset(self, 0, y * self->vertical.tap_step, x * self->horizontal.tap_step);
            for (int64_t first = 0; first < channels;
                 first += self->patch_width, panel += self->patch_panel_step)
                for (int64_t lane = 0; lane < wk_min(self->patch_width, channels - first); lane++)
                    offsets[count++] = (int32_t)(panel + lane);
        }
    }
    for (int64_t end = wk_padded_rows(count); count < end; count++) offsets[count] = 0;
}

static void list_pixels(const plan *self, const chunk *box, int32_t *offsets) {
    int64_t step = self->horizontal.output_step * self->patch_width;
    for (int64_t image = 0; image < box->images; image++) {
        for (int64_t row = 0; row < box->rows; row++) {
            int64_t start = patch_offset(self, image, row * self->vertical.output_step, 0);
            for (int64_t column = 0; column < box->columns; column++)
                *offsets++ = (int32_t)(start + column * step);
        }
    }
}

/* How much of each segment a chunk with fewer outputs than a whole one needs. */
static int64_t used_length(const patch_axis *axis, int64_t outputs) {
    return axis->segment_length - (axis->outputs - outputs) * axis->output_step;
}

static int64_t segment_origin(const patch_axis *axis, int64_t first_output, int64_t segment) {
    return first_output * axis->axis.stride - axis->axis.padding + segment * axis->axis.dilation;
}

static void copy_pixels(const job *run, wk_pixels pixels, float *to) {
    const plan *self = &run->plan;
    if (pixels.count == 0) return;
    if (!run->conv->planar_input) {
        self->kernels->pack_left(pixels, to, self->patch_panel_step);
        return;
    }
    int64_t plane = run->conv->in_size[0] * run->conv->in_size[1];
    for (int64_t channel = 0; channel < pixels.channels; channel++, to += self->patch_panel_step) {
        if (!pixels.first)
            memset(to, 0, sizeof(float) * (size_t)pixels.count);
        else if (pixels.step == 1)
            memcpy(to, pixels.first + channel * plane, sizeof(float) * (size_t)pixels.count);
        else
            for (int64_t i = 0; i < pixels.count; i++)
                to[i] = pixels.first[channel * plane + i * pixels.step];
    }
}

/* `row` is the input's row, or has no pixels where it is padding. */
static void copy_patch_row(const job *run, const chunk *box, wk_pixels row, float *to) {
    const patch_axis *axis = &run->plan.horizontal;
    const int64_t length = used_length(axis, box->columns), width = run->plan.patch_width;
    for (int64_t segment = 0; segment < axis->segments; segment++, to += axis->segment_length * width) {
        int64_t origin = segment_origin(axis, box->column, segment), step = axis->source_step;
        int64_t end = wk_min(wk_steps_below(row.count - origin, step), length);
        int64_t first = wk_min(wk_steps_below(-origin, step), end);
        copy_pixels(run, (wk_pixels){NULL, first, 0, row.channels}, to);
        if (first < end)
            copy_pixels(run,
                        (wk_pixels){row.first + (origin + first * step) * row.step, end - first,
                                    step * row.step, row.channels},
                        to + first * width);
        copy_pixels(run, (wk_pixels){NULL, length - end, 0, row.channels}, to + end * width);
    }
}

static void copy_patch(const job *run, const wk_weight_block *block, const chunk *box, float *patch) {
    const plan *self = &run->plan;
    const patch_axis *axis = &self->vertical;
    const int64_t height = axis->axis.in_size, width = self->horizontal.axis.in_size;
    const int64_t step = run->conv->planar_input ? 1 : run->conv->in_channels;
    const int64_t channel = block->out_channel / self->out_channels * self->in_channels + block->in_channel;
    for (int64_t image = 0; image < box->images; image++) {
        const float *source = run->operands->second +
                              (box->image + image) * height * width * run->conv->in_channels +
                              channel * (run->conv->planar_input ? height * width : 1);
        for (int64_t segment = 0; segment < axis->segments; segment++) {
            for (int64_t i = 0; i < used_length(axis, box->rows); i++) {
                int64_t y = segment_origin(axis, box->row, segment) + i * axis->source_step;
                wk_pixels row = {NULL, 0, step, block->in_count};
                if (y >= 0 && y < height)
                    row = (wk_pixels){source + y * width * step, width, step, block->in_count};
                copy_patch_row(run, box, row,
                               patch + patch_offset(self, image, segment * axis->segment_length + i, 0));
            }
        }
    }
}

static wk_pixels gradient_of(const job *run, const wk_weight_block *block, const chunk *box) {
    const plan *self = &run->plan;
    int64_t step = run->conv->out_channels;
    int64_t pixel =
        (box->image * self->vertical.axis.out_size + box->row) * self->horizontal.axis.out_size + box->column;
    return (wk_pixels){run->operands->first + pixel * step + block->out_channel,
                       box->images * box->rows * box->columns, step, block->out_count};
}

static void sum_block(void *context, int64_t task, int worker) {
    const job *run = context;
    const plan *self = &run->plan;
    const wk_weight_block block = block_at(self, task % self->blocks);
    const int64_t slice = task / self->blocks, first = self->chunks * slice / self->slices;
    char *scratch = wk_worker_scratch(run->workspace, worker);
    float *patch = (float *)(scratch + self->patch_at), *right = (float *)(scratch + self->right_at);
    int32_t *row_offsets = (int32_t *)(scratch + self->row_offsets_at);
    int32_t *depth_offsets = (int32_t *)(scratch + self->depth_offsets_at);
    wk_outer_products products = {
        .rows = wk_padded_rows(block.in_count * self->taps),
        .columns = block.out_count,
        .left = patch,
        .row_offsets = row_offsets,
        .depth_offsets = depth_offsets,
        .right = right,
        .right_step = self->kernels->panel_width,
        .right_panel_step = self->right_panel_step,
        .sums = self->slices == 1 ? (float *)(scratch + self->sums_at)
                                  : (float *)run->workspace->shared + task * self->sums_size,
    };
    list_rows(self, block.in_count, row_offsets);
    for (int64_t index = first; index < self->chunks * (slice + 1) / self->slices; index++) {
        chunk box = chunk_at(self, index);
        wk_pixels gradient = gradient_of(run, &block, &box);
        self->kernels->pack_right(gradient, right, self->right_panel_step);
        copy_patch(run, &block, &box, patch);
        list_pixels(self, &box, depth_offsets);
        products.depth = gradient.count;
        products.accumulates = index > first;
        self->kernels->multiply(&products);
    }
    if (self->slices == 1)
        self->kernels->write(run->conv, &block, products.sums, false, run->operands->result);
}

/* Adds up the slices of one panel of one block. */
static void finish_panel(void *context, int64_t task, int worker) {
    (void)worker;
    const job *run = context;
    const plan *self = &run->plan;
    const int64_t width = self->kernels->panel_width, panels = self->out_count / width;
    const int64_t column = task % panels * width;
    wk_weight_block block = block_at(self, task / panels);
    if (column >= block.out_count) return;
    block.out_channel += column;
    block.out_count = wk_min(width, block.out_count - column);
    int64_t rows = wk_padded_rows(block.in_count * self->taps);
    float *sums = (float *)run->workspace->shared + task / panels * self->sums_size + column * rows;
    self->kernels->add_up(sums, self->slices, self->blocks * self->sums_size, rows * width);
    self->kernels->write(run->conv, &block, sums, false, run->operands->result);
}

wk_scratch wk_direct_weight_grad_scratch(const wk_conv *conv, wk_target target) {
    return make_plan(conv, target).scratch;
}

void wk_direct_weight_grad(const wk_conv *conv, const wk_kernel_operands *operands,
                           const wk_workspace *workspace) {
    job run = {make_plan(conv, workspace->target), conv, operands, workspace};
    const plan *self = &run.plan;
    wk_parallel(workspace->team, self->blocks * self->slices, sum_block, &run);
    if (self->slices > 1)
        wk_parallel(workspace->team, self->blocks * self->out_count / self->kernels->panel_width,
                    finish_panel, &run);
}
