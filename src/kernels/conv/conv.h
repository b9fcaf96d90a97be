/* Float32 convolution in two dimensions, and its gradients; kernel.h has the contract. */
#ifndef WK_KERNELS_CONV_H
#define WK_KERNELS_CONV_H

#include "kernels/kernel.h"

/* In the order of their ops. The operands are (input, weight), (output gradient, weight) and (output
 * gradient, input). A weight gradient has no epilogue and packs nothing. */
typedef enum { WK_CONV_OUTPUT, WK_CONV_INPUT_GRAD, WK_CONV_WEIGHT_GRAD } wk_conv_result;

/* The forward convolution, also where a gradient is computed. Images are dense [N][H][W][C]; pairs are
 * {height, width}. The input may be larger than the windows reach. */
typedef struct {
    int64_t batch, groups, in_channels, out_channels; /* channels of all groups together */
    int64_t in_size[2], out_size[2], kernel[2], stride[2], padding[2], dilation[2];
    /* Of the weight, or of its gradient, as [out_channels][in_channels / groups][height][width]. Any
     * strides work; row-major and channels-last ones are fast. */
    int64_t weight_strides[4];
    bool planar_input; /* the input is [N][C][H][W]; only where wk_conv_reads_planar allows it */
    wk_bytes bytes;    /* only going forward */
    wk_precision precision;
    bool avoids_winograd;
    wk_conv_result computes;
    wk_task_grid grid;
} wk_conv;

typedef struct {
    wk_kernel_needs (*needs)(const wk_conv *conv, wk_target target);
    void (*pack)(const wk_conv *conv, const float *weight, float *packed, const wk_workspace *workspace);
    void (*run)(const wk_conv *conv, const wk_kernel_operands *operands, const wk_workspace *workspace);
} wk_conv_kernel;

const wk_conv_kernel *wk_conv_kernel_for(const wk_conv *conv);
/* What that chooses among, beside products. */
extern const wk_conv_kernel wk_conv_weight_grad, wk_depthwise_conv, wk_depthwise_weight_grad;

wk_task_grid wk_conv_grid(const wk_conv *conv, wk_target target);
wk_task_grid wk_depthwise_grid(const wk_conv *conv, wk_target target);

/* Whether any range of an image's rows gets the bits that it has in the whole. */
bool wk_conv_can_be_cut(const wk_conv *conv, wk_isa isa);

static inline bool wk_conv_is_depthwise(const wk_conv *conv) {
    return conv->groups > 1 && conv->groups == conv->in_channels && conv->groups == conv->out_channels;
}

/* A network's first layer takes the image as PyTorch holds it, with the same bits as from channels-last. */
static inline bool wk_conv_reads_planar(const wk_conv *conv) {
    return conv->groups == 1 && conv->in_channels <= 4;
}

#endif
