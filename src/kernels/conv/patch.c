#include "kernels/conv/patch.h"
#include <string.h>

/* A panel of the gradient and a tile's rows of the patch share a level-1 cache. Operands that are read in
 * place take more of it. */
enum { CHUNK_PIXELS = 128, IN_PLACE_CHUNK_PIXELS = 64, PATCH_FLOATS = 49152 };

static wk_patch_axis plan_axis(wk_axis axis, int64_t most_outputs) {
    int64_t outputs = wk_even_part(axis.out_size, wk_max(most_outputs, 1), 1);
    int64_t span = (outputs - 1) * axis.stride + (axis.kernel - 1) * axis.dilation + 1;
    if (span <= outputs * axis.kernel)
        return (wk_patch_axis){axis, outputs, 1, span, 1, axis.dilation, axis.stride};
    return (wk_patch_axis){axis, outputs, axis.kernel, outputs, axis.stride, outputs, 1};
}

static int64_t positions(const wk_patch_axis *axis) { return axis->segments * axis->segment_length; }
static int64_t parts(const wk_patch_axis *axis) { return wk_ceil_div(axis->axis.out_size, axis->outputs); }

static int64_t patch_pixel(const wk_patches *patches, int64_t image, int64_t row, int64_t column) {
    return (image * positions(&patches->vertical) + row) * positions(&patches->horizontal) + column;
}

static int64_t patch_offset(const wk_patches *patches, int64_t image, int64_t row, int64_t column) {
    return patch_pixel(patches, image, row, column) * patches->panel_width;
}

/* Where every window is one pixel of its own, the batch is as good as one long row. */
static bool is_pointwise(const wk_conv *conv) {
    for (int axis = 0; axis < 2; axis++)
        if (conv->kernel[axis] != 1 || conv->stride[axis] != 1 || conv->padding[axis] != 0 ||
            conv->in_size[axis] != conv->out_size[axis])
            return false;
    return !wk_conv_reads_planar(conv);
}

wk_patches wk_plan_patches(const wk_conv *conv, const wk_outer_product_kernels *kernels, int64_t channels) {
    wk_patches plan = {conv, kernels, .batch = conv->batch};
    wk_axis vertical = WK_AXIS_OF(conv, 0), horizontal = WK_AXIS_OF(conv, 1);
    if (is_pointwise(conv)) {
        horizontal.in_size = horizontal.out_size = plan.batch * vertical.out_size * horizontal.out_size;
        plan.batch = vertical.in_size = vertical.out_size = 1;
        plan.in_place = wk_caches_well(conv->in_channels);
    }
    int64_t most = plan.in_place && wk_caches_well(conv->out_channels) ? IN_PLACE_CHUNK_PIXELS : CHUNK_PIXELS,
            size;
    do {
        plan.horizontal = plan_axis(horizontal, most);
        plan.vertical = plan_axis(vertical, most / horizontal.out_size);
        plan.images = wk_even_part(plan.batch, wk_max(most / horizontal.out_size / vertical.out_size, 1), 1);
        plan.pixels = plan.images * plan.vertical.outputs * plan.horizontal.outputs;
        size = patch_pixel(&plan, plan.images, 0, 0);
        most = plan.pixels * 3 / 4;
    } while (most > 0 && size * wk_round_up(channels, kernels->lanes) > PATCH_FLOATS);

    plan.chunks = wk_ceil_div(plan.batch, plan.images) * parts(&plan.vertical) * parts(&plan.horizontal);
    plan.panel_width = plan.in_place ? conv->in_channels : conv->planar_input ? 1 : kernels->lanes;
    plan.panel_step = wk_odd_lines(size * plan.panel_width);
    plan.floats = plan.in_place ? 0 : wk_ceil_div(channels, plan.panel_width) * plan.panel_step;
    return plan;
}

wk_chunk wk_chunk_at(const wk_patches *patches, int64_t index) {
    const wk_patch_axis *vertical = &patches->vertical, *horizontal = &patches->horizontal;
    const int64_t band = index / parts(horizontal), height = vertical->axis.out_size,
                  width = horizontal->axis.out_size;
    wk_chunk chunk = {
        .image = band / parts(vertical) * patches->images,
        .row = band % parts(vertical) * vertical->outputs,
        .column = index % parts(horizontal) * horizontal->outputs,
    };
    chunk.images = wk_min(patches->images, patches->batch - chunk.image);
    chunk.rows = wk_min(vertical->outputs, height - chunk.row);
    chunk.columns = wk_min(horizontal->outputs, width - chunk.column);
    chunk.first_pixel = (chunk.image * height + chunk.row) * width + chunk.column;
    chunk.pixels = chunk.images * chunk.rows * chunk.columns;
    return chunk;
}

void wk_list_taps(const wk_patches *patches, int64_t channels, int32_t *offsets) {
    const int64_t width = patches->panel_width;
    int64_t count = 0;
    for (int64_t y = 0; y < patches->vertical.axis.kernel; y++) {
        for (int64_t x = 0; x < patches->horizontal.axis.kernel; x++) {
            int64_t panel =
                patch_offset(patches, 0, y * patches->vertical.tap_step, x * patches->horizontal.tap_step);
            for (int64_t left = channels; left > 0; left -= width, panel += patches->panel_step)
                for (int64_t lane = 0; lane < wk_min(width, left); lane++)
                    offsets[count++] = (int32_t)(panel + lane);
        }
    }
    for (int64_t end = wk_padded_rows(count); count < end; count++) offsets[count] = 0;
}

void wk_list_pixels(const wk_patches *patches, const wk_chunk *chunk, int32_t *offsets) {
    const int64_t step = patches->horizontal.output_step * patches->panel_width;
    for (int64_t image = 0; image < chunk->images; image++) {
        for (int64_t row = 0; row < chunk->rows; row++) {
            int64_t start = patch_offset(patches, image, row * patches->vertical.output_step, 0);
            for (int64_t column = 0; column < chunk->columns; column++)
                *offsets++ = (int32_t)(start + column * step);
        }
    }
}

/* A pass over a patch's pixels that either copies them to `buffer` or lists their `lines`. */
typedef struct {
    const wk_patches *patches;
    const wk_patch *patch;
    float *buffer;
    wk_line_list *lines;
} pass;

static void copy_plane(float *to, const float *from, int64_t count, int64_t step) {
    if (!from)
        memset(to, 0, sizeof(float) * (size_t)count);
    else if (step == 1)
        memcpy(to, from, sizeof(float) * (size_t)count);
    else
        for (int64_t i = 0; i < count; i++) to[i] = from[i * step];
}

static void copy_pixels(const pass *self, wk_pixels pixels, int64_t offset) {
    const wk_conv *conv = self->patches->conv;
    const int64_t plane = conv->in_size[0] * conv->in_size[1], panel_step = self->patches->panel_step;
    if (!conv->planar_input) {
        self->patches->kernels->pack_left(pixels, self->buffer + offset, panel_step);
        return;
    }
    for (int64_t channel = 0; channel < pixels.channels; channel++)
        copy_plane(self->buffer + offset + channel * panel_step,
                   pixels.first ? pixels.first + channel * plane : NULL, pixels.count, pixels.step);
}

static void visit_pixels(const pass *self, wk_pixels pixels, int64_t offset) {
    const wk_conv *conv = self->patches->conv;
    if (pixels.count == 0) return;
    if (self->buffer) copy_pixels(self, pixels, offset);
    if (!self->lines || !pixels.first) return;
    if (conv->planar_input)
        wk_list_lines(self->lines, pixels.first, pixels.channels, (pixels.count - 1) * pixels.step + 1,
                      conv->in_size[0] * conv->in_size[1]);
    else
        wk_list_lines(self->lines, pixels.first, pixels.count, pixels.channels, pixels.step);
}

/* How much of each segment a chunk with `outputs` outputs needs. */
static int64_t used_length(const wk_patch_axis *axis, int64_t outputs) {
    return axis->segment_length - (axis->outputs - outputs) * axis->output_step;
}

static int64_t segment_origin(const wk_patch_axis *axis, int64_t first_output, int64_t segment) {
    return first_output * axis->axis.stride - axis->axis.padding + segment * axis->axis.dilation;
}

/* `row` is a row of the input, or NULL for one of padding. */
static void visit_row(const pass *self, const float *row, int64_t pixel_step, int64_t offset) {
    const wk_patch_axis *axis = &self->patches->horizontal;
    const int64_t length = used_length(axis, self->patch->chunk.columns), width = self->patches->panel_width;
    const int64_t channels = self->patch->channels, step = axis->source_step;
    for (int64_t segment = 0; segment < axis->segments; segment++, offset += axis->segment_length * width) {
        int64_t origin = segment_origin(axis, self->patch->chunk.column, segment);
        int64_t end = row ? wk_min(wk_steps_below(axis->axis.in_size - origin, step), length) : 0;
        int64_t first = wk_min(wk_steps_below(-origin, step), end);
        const float *inside = row && first < end ? row + (origin + first * step) * pixel_step : NULL;
        visit_pixels(self, (wk_pixels){NULL, first, 0, channels}, offset);
        visit_pixels(self, (wk_pixels){inside, end - first, step * pixel_step, channels},
                     offset + first * width);
        visit_pixels(self, (wk_pixels){NULL, length - end, 0, channels}, offset + end * width);
    }
}

static void visit_patch(const pass *self) {
    const wk_conv *conv = self->patches->conv;
    const wk_chunk *chunk = &self->patch->chunk;
    const wk_patch_axis *axis = &self->patches->vertical;
    const int64_t height = axis->axis.in_size, width = self->patches->horizontal.axis.in_size;
    const int64_t pixel_step = conv->planar_input ? 1 : conv->in_channels;
    const float *first =
        self->patch->input + self->patch->channel * (conv->planar_input ? height * width : 1);
    for (int64_t image = 0; image < chunk->images; image++) {
        const float *source = first + (chunk->image + image) * height * width * conv->in_channels;
        for (int64_t segment = 0; segment < axis->segments; segment++) {
            int64_t y = segment_origin(axis, chunk->row, segment);
            for (int64_t i = 0; i < used_length(axis, chunk->rows); i++, y += axis->source_step)
                visit_row(self, y >= 0 && y < height ? source + y * width * pixel_step : NULL, pixel_step,
                          patch_offset(self->patches, image, segment * axis->segment_length + i, 0));
        }
    }
}

const float *wk_fetch_patch(const wk_patches *patches, const wk_patch *patch, float *buffer) {
    if (patches->in_place)
        return patch->input + patch->chunk.first_pixel * patches->panel_width + patch->channel;
    visit_patch(&(pass){patches, patch, buffer, NULL});
    return buffer;
}

void wk_list_patch_lines(const wk_patches *patches, const wk_patch *patch, wk_line_list *lines) {
    visit_patch(&(pass){patches, patch, NULL, lines});
}
