/* A convolution's weight gradient: the choice of method. */
#include "kernels/weight_grad.h"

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
