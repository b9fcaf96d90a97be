/* What the two ways of computing a convolution's weight gradient share.
 *
 * Both are sums of outer products, one for each pixel or Winograd tile. Rows stand for input channels and
 * taps, and are broadcast; columns stand for output channels, and lie along vectors. Arrays with columns
 * are cut into panels, each `panel_width` columns wide and stored on its own. */
#ifndef WK_KERNELS_WEIGHT_GRAD_H
#define WK_KERNELS_WEIGHT_GRAD_H

#include "kernels/conv/conv.h"
#include "kernels/lines.h"

/* Column c of step k lies at first[k * step + c / panel_width * panel_step + c % panel_width]. */
typedef struct {
    const float *first;
    int64_t step, panel_step;
} wk_panels;

/* sums[row][column] = the sum over k of left[row_offsets[row] + depth_offsets[k]] * right[k][column].
 * With two tables, the left operand can be all the windows of an image without being copied for each. */
typedef struct {
    int64_t rows; /* as wk_padded_rows gives them */
    int64_t columns, depth;
    const float *left;
    const int32_t *row_offsets, *depth_offsets;
    wk_panels right; /* readable to the end of its last vector */
    float *sums;     /* [panel][rows][panel_width] */
    bool accumulates;
    wk_line_list ahead; /* what to bring into the cache meanwhile */
} wk_outer_products;

/* A part of the weight. Its sums have a row for each tap and input channel, in that order. */
typedef struct {
    int64_t out_channel, out_count;
    int64_t in_channel, in_count; /* within the group */
} wk_weight_block;

/* Pixels with their channels side by side. */
typedef struct {
    const float *first; /* NULL for zeros */
    int64_t count, step, channels;
} wk_pixels;

typedef struct {
    int lanes, panel_width;
    /* Copy to [panel][pixel][width], where the width is `lanes` for the one and `panel_width` for the other.
     * The last vector is filled up with zeros. */
    void (*pack_left)(wk_pixels pixels, float *panels, int64_t panel_step);
    void (*pack_right)(wk_pixels pixels, float *panels, int64_t panel_step);
    void (*multiply)(const wk_outer_products *products);
    /* Adds to the first of `count` panels of sums the others, which follow it `step` apart. */
    void (*add_up)(float *panels, int64_t count, int64_t step, int64_t rows, int64_t columns);
    /* Writes a block's sums to the weight, or adds them to it. */
    void (*write)(const wk_conv *conv, const wk_weight_block *block, const float *sums, bool accumulates,
                  float *weight);
} wk_outer_product_kernels;

WK_DECLARE_PER_ISA(wk_outer_product_kernels, wk_outer_product)

enum { WK_WINOGRAD_POINTS = 36 };

/* Up to 6x6 pixels of an image, cut off by its edges. */
typedef struct {
    const float *image;
    int64_t row_step, pixel_step;
    int64_t corner;   /* the element of `image` where the tile starts, which may lie in the padding */
    uint64_t present; /* bit 6 * y + x for each pixel in the image */
} wk_image_tile;

/* The images start at a region's first channels. */
typedef struct {
    wk_image_tile input, gradient;
    uint64_t interior; /* the input's pixels that all nine taps read, in this tile or its neighbours */
} wk_tile_pair;

/* For each input channel of a region, sums of squares: of all tiles, and of the interior pixels among the
 * central 4x4 of each. Each tap's window holds the latter. */
typedef struct {
    float *all, *interior;
} wk_channel_squares;

/* An input channel's taps, a bit each: those whose windows in a round hold only zeros, and those whose
 * windows are too small beside the tiles. */
typedef struct {
    uint16_t empty, uncovered;
} wk_tap_marks;

/* The tiles whose sums are transformed back together, for one region of the weight. */
typedef struct {
    wk_weight_block region;
    int64_t count;
    const wk_tile_pair *tiles;
    wk_channel_squares squares;
    wk_tap_marks *marks; /* for each of the region's input channels */
    /* If the gradient is sparse: a bit for each pixel that is not zero, in words that hold 4x4 pixels of two
     * tiles. The input's are [vector of channels][pair of tiles][tap][lane], and the gradient's have one tap.
     */
    bool is_sparse;
    uint32_t *input_bits, *gradient_bits;
} wk_round;

/* Transformed tiles: [point][panel][slot][width], with gaps. */
typedef struct {
    float *first;
    int64_t width, panel_step, point_step;
} wk_point_panels;

typedef struct {
    /* Transforms a tile into its slot, and adds to the round's squares. */
    void (*tile)(const wk_round *round, int64_t slot, const wk_point_panels *left,
                 const wk_point_panels *right);
    /* Sets the round's marks and bits. Returns false if the gradient has a pixel of zeros in all its
     * `channels`, or no fractions in one of the region's. */
    bool (*guard)(wk_round *round, int64_t channels);
    /* Turns a block's sums for all points into sums for the nine taps, which it stores or adds. Those in
     * doubt are summed again directly; returns how many vectors that were. */
    int64_t (*taps)(const wk_round *round, const wk_weight_block *block, const float *points,
                    int64_t point_step, bool accumulates, float *taps);
} wk_weight_grad_transform_kernels;

WK_DECLARE_PER_ISA(wk_weight_grad_transform_kernels, wk_weight_grad_transforms)

/* Register tiles have four or six rows. */
static inline int64_t wk_padded_rows(int64_t rows) { return wk_max(wk_round_up(rows, 2), 4); }

/* The size of the fewest equal parts, none above `most`, that cover `total`; a multiple of `unit`. */
static inline int64_t wk_even_part(int64_t total, int64_t most, int64_t unit) {
    return wk_round_up(wk_ceil_div(total, wk_ceil_div(total, most)), unit);
}

wk_scratch wk_direct_weight_grad_scratch(const wk_conv *conv, wk_target target);
void wk_direct_weight_grad(const wk_conv *conv, const wk_kernel_operands *operands,
                           const wk_workspace *workspace);

bool wk_winograd_weight_grad_pays(const wk_conv *conv, wk_isa isa);
wk_scratch wk_winograd_weight_grad_scratch(const wk_conv *conv, wk_target target);
/* Returns false, and leaves garbage, if the guards leave the whole gradient to the direct method. */
bool wk_winograd_weight_grad(const wk_conv *conv, const wk_kernel_operands *operands,
                             const wk_workspace *workspace);

#endif
