#include "kernels/int8/panels.h"

static bool run_quantize(const void *plan, wk_step_call *call) {
    void *const *at = call->addresses;
    const float *importance = at[0];
    wk_panels(call->workspace.target.isa)
        ->quantize(plan, at[1], *importance < 0 ? NULL : importance, at[2], call->workspace.team);
    return true;
}

static bool run_pack(const void *plan, wk_step_call *call) {
    void *const *at = call->addresses;
    wk_panels(call->workspace.target.isa)->quantize(plan, at[0], at[2], at[1], call->workspace.team);
    return true;
}

wk_work wk_prepare_panels(const wk_kernel *kernel, wk_arena *arena) {
    const wk_node *weight = kernel->arrays[1];
    const int64_t *sizes = weight->shape.sizes, *strides = kernel->layouts[1].strides;
    const int first = weight->shape.rank == 3; /* the axis of the columns */
    wk_product product = {.groups = first ? sizes[0] : 1,
                          .columns = sizes[first],
                          .channels = sizes[first + 1],
                          .y = {.taps = first ? 1 : sizes[2], .dilation = 1},
                          .x = {.taps = first ? 1 : sizes[3], .dilation = 1},
                          .weight = {strides[0], strides[first], strides[first + 1], strides[2], strides[3]},
                          .half = weight->dtype == WK_F32 ? 0 : weight->dtype};
    return (wk_work){kernel->node->op == WK_OP_quantize ? run_quantize : run_pack,
                     WK_KEEP(arena, wk_product, product),
                     {0}};
}
