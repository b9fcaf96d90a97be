/* The forward convolution and its input gradient, as products. */
#include "kernels/conv/conv.h"
#include "kernels/gemm/product.h"

static wk_product_axis product_axis(const wk_conv *conv, int axis, bool forward) {
    return (wk_product_axis){
        .source_size = forward ? conv->in_size[axis] : conv->out_size[axis],
        .result_size = forward ? conv->out_size[axis] : conv->in_size[axis],
        .taps = conv->kernel[axis],
        .source_step = forward ? conv->stride[axis] : 1,
        .result_step = forward ? 1 : conv->stride[axis],
        .origin = forward ? -conv->padding[axis] : conv->padding[axis],
        .dilation = forward ? conv->dilation[axis] : -conv->dilation[axis],
    };
}

static wk_product conv_product(const wk_conv *conv) {
    const bool forward = conv->computes == WK_CONV_OUTPUT;
    const int64_t *strides = conv->weight_strides;
    int64_t read = forward ? conv->in_channels : conv->out_channels;
    int64_t written = forward ? conv->out_channels : conv->in_channels;
    return (wk_product){
        .groups = conv->groups,
        .channels = read / conv->groups,
        .columns = written / conv->groups,
        .images = conv->batch,
        .y = product_axis(conv, 0, forward),
        .x = product_axis(conv, 1, forward),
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
        .bytes = conv->bytes,
        .precision = conv->precision,
        .grid = conv->grid,
        .avoids_winograd = conv->avoids_winograd,
    };
}

static wk_kernel_needs needs(const wk_conv *conv, wk_target target) {
    wk_product product = conv_product(conv);
    return wk_products(target.isa)->needs(&product, target.threads);
}

static void pack(const wk_conv *conv, const float *weight, float *packed, const wk_workspace *workspace) {
    wk_product product = conv_product(conv);
    wk_products(workspace->target.isa)->pack(&product, weight, packed, workspace->team);
}

static void run(const wk_conv *conv, const wk_kernel_operands *operands, const wk_workspace *workspace) {
    wk_product product = conv_product(conv);
    wk_products(workspace->target.isa)->run(1, &product, operands, workspace);
}

static bool is_depthwise_in_float(const wk_conv *conv) {
    return wk_conv_is_depthwise(conv) && !conv->bytes.source && conv->precision != WK_INT8_OPERANDS;
}

wk_task_grid wk_conv_grid(const wk_conv *conv, wk_target target) {
    if (conv->computes == WK_CONV_WEIGHT_GRAD) return (wk_task_grid){0};
    if (is_depthwise_in_float(conv)) return wk_depthwise_grid(conv, target);
    wk_product product = conv_product(conv);
    product.grid.tasks = wk_products(target.isa)->plan(1, &product, target.threads);
    return product.grid;
}

bool wk_conv_can_be_cut(const wk_conv *conv, wk_isa isa) {
    wk_product product = conv_product(conv);
    return !conv->bytes.source && (is_depthwise_in_float(conv) || wk_products(isa)->can_be_cut(&product));
}

const wk_conv_kernel *wk_conv_kernel_for(const wk_conv *conv) {
    static const wk_conv_kernel as_product = {needs, pack, run};
    if (conv->computes == WK_CONV_WEIGHT_GRAD)
        return wk_conv_is_depthwise(conv) ? &wk_depthwise_weight_grad : &wk_conv_weight_grad;
    return is_depthwise_in_float(conv) ? &wk_depthwise_conv : &as_product;
}
