/* A convolution's weight gradient: the choice of method. */
#include "kernels/conv/weight_grad.h"

static wk_kernel_needs needs(const wk_conv *conv, wk_target target) {
    wk_scratch scratch = wk_direct_weight_grad_scratch(conv, target);
    if (wk_winograd_weight_grad_pays(conv, target.isa))
        scratch = wk_scratch_max(scratch, wk_winograd_weight_grad_scratch(conv, target));
    return (wk_kernel_needs){.scratch = scratch};
}

static void run(const wk_conv *conv, const wk_kernel_operands *operands, const wk_workspace *workspace) {
    if (wk_winograd_weight_grad_pays(conv, workspace->target.isa) &&
        wk_winograd_weight_grad(conv, operands, workspace))
        return;
    wk_direct_weight_grad(conv, operands, workspace);
}

const wk_conv_kernel wk_conv_weight_grad = {needs, NULL, run};
