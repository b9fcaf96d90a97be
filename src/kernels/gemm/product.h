/* The one problem that GEMM, convolution and its input gradient are all stated as. For each group:
 *
 *     result[pixel][column] = sum over taps and channels of
 *                             source[the pixel's tap][channel] * weight[tap][channel][column]
 *
 * A GEMM has one tap, its rows for pixels and its batch for groups. */
#ifndef WK_KERNELS_PRODUCT_H
#define WK_KERNELS_PRODUCT_H

#include "kernels/kernel.h"

/* Along one axis, tap t of result position r reads source position
 * (r * source_step + origin + t * dilation) / result_step, if that is a whole number; outside the source it
 * reads zero. One of the two steps is 1. An input gradient has a negative dilation. */
typedef struct {
    int64_t source_size, result_size, taps;
    int64_t source_step, result_step, origin, dilation;
} wk_product_axis;

typedef struct {
    int64_t groups, channels, columns; /* channels and columns of one group */
    int64_t images;
    wk_product_axis y, x;
    /* Strides, in elements. */
    struct {
        int64_t group, pixel, channel;
    } source;
    struct {
        int64_t group, column, channel, y, x;
    } weight;
    struct {
        int64_t group, pixel;
    } result;
    int64_t epilogue_group; /* how far the epilogue's channel moves from one group to the next */
    bool few_channels;      /* windows are read from a padded copy, in which their rows are single runs */
    bool planar;            /* with few channels: the source is [image][channel][y][x] */
    wk_dtype half;          /* only for a GEMM, as wk_gemm has them */
    bool half_source;
    wk_bytes bytes;
    wk_precision precision; /* what is allowed */
    wk_task_grid grid;
    bool is_gemm, avoids_winograd;
    bool pairs; /* set with the method: operands are multiplied as pairs of bfloat16 */
} wk_product;

typedef struct {
    wk_kernel_needs (*needs)(const wk_product *product, int threads);
    void (*pack)(const wk_product *product, const float *weight, float *packed, wk_team *team);
    /* Sets the grids of products that run together. Returns their tasks if a run is one job; else 0. */
    int64_t (*plan)(int count, wk_product *products, int threads);
    /* More than one only if they are GEMMs. */
    void (*run)(int count, const wk_product *products, const wk_kernel_operands *operands,
                const wk_workspace *workspace);
    /* Whether any range of an image's rows gets the bits that it has in the whole. */
    bool (*can_be_cut)(const wk_product *product);
} wk_product_kernel;

WK_DECLARE_PER_ISA(wk_product_kernel, wk_products)

static inline int64_t wk_product_taps(const wk_product *product) { return product->y.taps * product->x.taps; }

static inline int64_t wk_product_rows(const wk_product *product) {
    return product->images * product->y.result_size * product->x.result_size;
}

/* An axis along which each result reads the source at its own position. */
static inline wk_product_axis wk_pointwise_axis(int64_t size) {
    return (wk_product_axis){size, size, .taps = 1, .source_step = 1, .result_step = 1, .dilation = 1};
}

static inline bool wk_axis_is_pointwise(const wk_product_axis *axis) {
    return axis->taps == 1 && axis->source_step == 1 && axis->result_step == 1 && axis->origin == 0 &&
           axis->source_size == axis->result_size;
}

static inline bool wk_product_is_pointwise(const wk_product *product) {
    return !product->few_channels && wk_axis_is_pointwise(&product->y) && wk_axis_is_pointwise(&product->x);
}

#endif
