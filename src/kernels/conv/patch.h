/* Cuts a convolution's output into chunks, and presents the part of the input that a chunk's windows cover
 * (its patch) as the left operand of weight_grad.h's outer products.
 *
 * A patch is [panel of channels][image][row][column][channel], and holds its padding as zeros. */
#ifndef WK_KERNELS_PATCH_H
#define WK_KERNELS_PATCH_H

#include "kernels/conv/weight_grad.h"
#include "kernels/window.h"

/* One axis of a patch. It is either one segment, a stretch of the input as it lies, or where strides or
 * dilation leave gaps in that, a segment for each tap with one position for each output. */
typedef struct {
    wk_axis axis;
    int64_t outputs; /* of a whole chunk */
    int64_t segments, segment_length;
    int64_t source_step;           /* in the input, between a segment's positions */
    int64_t tap_step, output_step; /* in the patch */
} wk_patch_axis;

typedef struct {
    const wk_conv *conv;
    const wk_outer_product_kernels *kernels;
    wk_patch_axis vertical, horizontal;
    int64_t batch, images, pixels; /* the last two of a whole chunk */
    int64_t chunks;
    bool in_place; /* the input serves as it lies */
    int64_t panel_width, panel_step;
    int64_t floats; /* that a copy takes */
} wk_patches;

/* A box of output pixels. They are consecutive in memory. */
typedef struct {
    int64_t image, row, column;
    int64_t images, rows, columns;
    int64_t first_pixel, pixels;
} wk_chunk;

/* For patches of up to `channels` channels. The chunks are the same for planar and channels-last inputs. */
wk_patches wk_plan_patches(const wk_conv *conv, const wk_outer_product_kernels *kernels, int64_t channels);
wk_chunk wk_chunk_at(const wk_patches *patches, int64_t index);

/* The offsets in a patch of each tap and channel, as padded rows, and of each pixel's window. */
void wk_list_taps(const wk_patches *patches, int64_t channels, int32_t *offsets);
void wk_list_pixels(const wk_patches *patches, const wk_chunk *chunk, int32_t *offsets);

/* Some of the channels of a chunk's patch. */
typedef struct {
    const float *input;
    wk_chunk chunk;
    int64_t channel, channels;
} wk_patch;

/* Returns where the patch lies: in the input, or else copied to `buffer`. */
const float *wk_fetch_patch(const wk_patches *patches, const wk_patch *patch, float *buffer);
/* Appends the lines of the input that the patch is made of. */
void wk_list_patch_lines(const wk_patches *patches, const wk_patch *patch, wk_line_list *lines);

#endif
