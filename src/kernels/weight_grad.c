/* A convolution's weight gradient: the choice of method. */
#include "kernels/weight_grad.h"

void wk_list_weight_lines(wk_line_list *lines, const wk_conv *conv, const wk_weight_block *block,
                          const float *weight) {
    const int64_t *strides = conv->weight_strides, taps = conv->kernel[0] * conv->kernel[1];
    weight += block->out_channel * strides[0] + block->in_channel * strides[1];
    if (strides[1] == taps) {
        wk_list_lines(lines, weight, block->out_count, block->in_count * taps, strides[0]);
    } else if (strides[1] == 1) {
        for (int64_t y = 0; y < conv->kernel[0]; y++)
            for (int64_t x = 0; x < conv->kernel[1]; x++)
                wk_list_lines(lines, weight + y * strides[2] + x * strides[3], block->out_count,
                              block->in_count, strides[0]);
    }
}

static wk_kernel_needs needs(const wk_conv *conv, wk_target target) {
    wk_scratch scratch = wk_direct_weight_grad_scratch(conv, target);
    if (wk_winograd_weight_grad_pays(conv, target.isa)) {
        wk_scratch other = wk_winograd_weight_grad_scratch(conv, target);
        if (other.shared > scratch.shared) scratch.shared = other.shared;
        if (other.per_worker > scratch.per_worker) scratch.per_worker = other.per_worker;
    }
    return (wk_kernel_needs){.scratch = scratch};
}

static void run(const wk_conv *conv, const wk_kernel_operands *operands, const wk_workspace *workspace) {
    if (wk_winograd_weight_grad_pays(conv, workspace->target.isa) &&
        wk_winograd_weight_grad(conv, operands, workspace))
        return;
    wk_direct_weight_grad(conv, operands, workspace);
}

const wk_conv_kernel wk_conv_weight_grad = {needs, NULL, run};
