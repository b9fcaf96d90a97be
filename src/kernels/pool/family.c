/* Pooling in two dimensions, and its gradients. */
#include "kernels/family.h"
#include "kernels/pool/pool.h"

static bool accepts(wk_op op) { return op >= WK_OP_max_pool && op <= WK_OP_avg_pool_grad; }

static bool is_gradient(const wk_node *node) {
    return node->op == WK_OP_max_pool_grad || node->op == WK_OP_avg_pool_grad;
}

static wk_status infer(const wk_typing *typing) {
    wk_node *node = typing->node;
    bool averages = node->op == WK_OP_avg_pool || node->op == WK_OP_avg_pool_grad;
    WK_TRY(wk_unify_dtypes(typing, 1u << 1, WK_I32));
    WK_TRY(wk_expect_attributes(typing, averages ? WK_POOL_DIVISOR + 1 : WK_POOL_SIZE + 2));
    WK_TRY(wk_expect_images(typing));
    WK_TRY(wk_expect_at_least(typing, "kernel size", WK_POOL_KERNEL, 2, 1));
    WK_TRY(wk_expect_at_least(typing, "stride", WK_POOL_STRIDE, 2, 1));
    WK_TRY(wk_expect_at_least(typing, "padding", WK_POOL_PADDING, 2, 0));
    WK_TRY(wk_expect_at_least(typing, "dilation", WK_POOL_DILATION, 2, 1));
    WK_TRY(wk_expect_at_least(typing, "size", WK_POOL_SIZE, 2, 1));
    const wk_shape *operand = &typing->operands[0]->shape;
    if (node->op == WK_OP_max_pool_grad && !wk_shape_equal(operand, &typing->operands[1]->shape))
        return wk_mismatch(typing, operand, &typing->operands[1]->shape, "differ");
    if (node->op == WK_OP_max_pool_index) node->dtype = WK_I32;

    const int64_t *window = node->attributes;
    node->shape =
        (wk_shape){4, {operand->sizes[0], operand->sizes[1], window[WK_POOL_SIZE], window[WK_POOL_SIZE + 1]}};
    const wk_shape *input = is_gradient(node) ? &node->shape : operand,
                   *output = is_gradient(node) ? operand : &node->shape;
    for (int axis = 0; axis < 2; axis++) {
        int64_t last_start = (output->sizes[2 + axis] - 1) * window[WK_POOL_STRIDE + axis];
        if (input->sizes[2 + axis] < 1 ||
            last_start - window[WK_POOL_PADDING + axis] >= input->sizes[2 + axis])
            return wk_mismatch(typing, input, output, "put a window outside the input");
    }
    if (input->sizes[2] * input->sizes[3] > WK_MAX_EXTENT)
        return wk_mismatch(typing, input, output, "have more pixels than an index can name");
    return WK_OK;
}

static void choose_layouts(wk_kernel *kernel, wk_layout_choice *choice) {
    for (int i = 0; i <= kernel->node->operand_count; i++) wk_prefer_channels_last(kernel, choice, i);
}

static wk_cost cost(const wk_kernel *kernel) { return wk_cost_of(kernel, 0); }

typedef struct {
    wk_pool_kind kind;
    wk_pool pool;
} pool_plan;

static bool run(const void *plan, wk_step_call *call) {
    const pool_plan *self = plan;
    void *const *at = call->addresses;
    bool has_index = self->kind == WK_POOL_MAX_GRAD;
    wk_pool_run((wk_pool_job){&self->pool, self->kind, at[0], has_index ? at[1] : NULL, at[1 + has_index]},
                &call->workspace);
    return true;
}

static wk_work prepare(const wk_kernel *kernel, int count, wk_target target, wk_arena *arena) {
    (void)count, (void)target;
    const wk_node *node = kernel->node;
    const wk_shape *input = is_gradient(node) ? &node->shape : &kernel->arrays[0]->shape,
                   *output = is_gradient(node) ? &kernel->arrays[0]->shape : &node->shape;
    pool_plan *plan = WK_KEEP(
        arena, pool_plan,
        {(wk_pool_kind)(node->op - WK_OP_max_pool), {.batch = input->sizes[0], .channels = input->sizes[1]}});
    wk_pool *pool = &plan->pool;
    for (int axis = 0; axis < 2; axis++) {
        pool->in_size[axis] = input->sizes[2 + axis];
        pool->out_size[axis] = output->sizes[2 + axis];
        pool->kernel[axis] = node->attributes[WK_POOL_KERNEL + axis];
        pool->stride[axis] = node->attributes[WK_POOL_STRIDE + axis];
        pool->padding[axis] = node->attributes[WK_POOL_PADDING + axis];
        pool->dilation[axis] = node->attributes[WK_POOL_DILATION + axis];
    }
    if (node->attribute_count > WK_POOL_DIVISOR) {
        pool->counts_padding = node->attributes[WK_POOL_COUNTS_PADDING];
        pool->divisor = node->attributes[WK_POOL_DIVISOR];
    }
    return (wk_work){run, plan, {0}};
}

static int64_t stage_tasks(const wk_work *work) {
    const pool_plan *self = work->plan;
    return wk_pool_tasks(&self->pool, self->kind);
}

const wk_family wk_pool_family = {.accepts = accepts,
                                  .infer = infer,
                                  .choose_layouts = choose_layouts,
                                  .cost = cost,
                                  .prepare = prepare,
                                  .stage_tasks = stage_tasks};
