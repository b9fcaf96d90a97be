/* The forward convolution and its input gradient, as products. */
#include "kernels/conv/conv.h"
#include "kernels/gemm/product.h"

static wk_product_axis forward_axis(const wk_conv *conv, int axis) {
    return (wk_product_axis){
        .source_size = conv->in_size[axis],
        .result_size = conv->out_size[axis],
        .taps = conv->kernel[axis],
        .source_step = conv->stride[axis],
        .result_step = 1,
        .origin = -conv->padding[axis],
        .dilation = conv->dilation[axis],
    };
}

static wk_product_axis backward_axis(const wk_conv *conv, int axis) {
    return (wk_product_axis){
        .source_size = conv->out_size[axis],
        .result_size = conv->in_size[axis],
        .taps = conv->kernel[axis],
        .source_step = 1,
        .result_step = conv->stride[axis],
        .origin = conv->padding[axis],
        .dilation = -conv->dilation[axis],
    };
}

static wk_product conv_product(const wk_conv *conv, bool forward) {
    const int64_t *strides = conv->weight_strides;
    int64_t read = forward ? conv->in_channels : conv->out_channels;
    int64_t written = forward ? conv->out_channels : conv->in_channels;
    return (wk_product){
        .groups = conv->groups,
        .channels = read / conv->groups,
        .columns = written / conv->groups,
        .images = conv->batch,
        .y = forward ? forward_axis(conv, 0) : backward_axis(conv, 0),
        .x = forward ? forward_axis(conv, 1) : backward_axis(conv, 1),
        .source = {.group = read / conv->groups, .pixel = read, .channel = 1},
        .weight = {.group = conv->out_channels / conv->groups * strides[0],
                   .column = strides[forward ? 0 : 1],
                   .channel = strides[forward ? 1 : 0],
                   .y = strides[2],
                   .x = strides[3]},
        .result = {.group = written / conv->groups, .pixel = written},
        .epilogue_group = written / conv->groups,
        .few_channels = forward && wk_conv_reads_planar(conv),
        .planar = forward && conv->planar_input,
        .precision = conv->precision,
        .avoids_winograd = conv->avoids_winograd,
    };
}

static wk_kernel_needs forward_needs(const wk_conv *conv, wk_target target) {
    wk_product product = conv_product(conv, true);
    return wk_products(target.isa)->needs(&product, target.threads);
}

static void forward_pack(const wk_conv *conv, const float *weight, float *packed,
                         const wk_workspace *workspace) {
    wk_product product = conv_product(conv, true);
    wk_products(workspace->target.isa)->pack(&product, weight, packed, workspace->team);
}

static void forward_run(const wk_conv *conv, const wk_kernel_operands *operands,
                        const wk_workspace *workspace) {
    wk_product product = conv_product(conv, true);
    wk_products(workspace->target.isa)->run(1, &product, operands, workspace);
}

bool wk_conv_can_be_cut(const wk_conv *conv, wk_isa isa) {
    wk_product product = conv_product(conv, true);
    return wk_products(isa)->can_be_cut(&product);
}

static wk_kernel_needs backward_needs(const wk_conv *conv, wk_target target) {
    wk_product product = conv_product(conv, false);
    return wk_products(target.isa)->needs(&product, target.threads);
}

static void backward_pack(const wk_conv *conv, const float *weight, float *packed,
                          const wk_workspace *workspace) {
    wk_product product = conv_product(conv, false);
    wk_products(workspace->target.isa)->pack(&product, weight, packed, workspace->team);
}

static void backward_run(const wk_conv *conv, const wk_kernel_operands *operands,
                         const wk_workspace *workspace) {
    wk_product product = conv_product(conv, false);
    wk_products(workspace->target.isa)->run(1, &product, operands, workspace);
}

const wk_conv_kernel wk_conv_forward = {forward_needs, forward_pack, forward_run};
const wk_conv_kernel wk_conv_input_grad = {backward_needs, backward_pack, backward_run};
