/* How scans, order statistics, resampling, searches, bags and wide products become calls. */
#include "runtime/step.h"

static bool run_scan(const wk_step *step, const wk_call *call) {
    wk_scan(&step->along, (wk_scan_kind)(step->node.op - WK_OP_cumsum), call->addresses[0],
            call->addresses[1], &call->workspace);
    return true;
}

static bool run_order(const wk_step *step, const wk_call *call) {
    wk_find_order(&step->along, &step->order, call->addresses[0], call->addresses[1], &call->workspace);
    return true;
}

static bool run_search(const wk_step *step, const wk_call *call) {
    void *const *at = call->addresses;
    wk_search(&step->along, step->searches_right, at[0], at[1], at[2], &call->workspace);
    return true;
}

static bool run_resampling(const wk_step *step, const wk_call *call) {
    void *const *at = call->addresses;
    int count = step->node.operand_count;
    wk_resample_arrays arrays = {at[0], count == 3 ? at[2] : NULL, at[1], NULL, at[count]};
    wk_resample(&step->resampling, &arrays, &call->workspace);
    return true;
}

static bool run_bags(const wk_step *step, const wk_call *call) {
    void *const *at = call->addresses;
    wk_sum_bags(&step->resampling, &(wk_resample_arrays){at[0], at[3], at[1], at[2], at[4]},
                &call->workspace);
    return true;
}

static bool run_wide_gemm(const wk_step *step, const wk_call *call) {
    void *const *at = call->addresses;
    wk_wide_gemm_run(&step->wide_gemm, at[0], at[1], at[2], &call->workspace);
    return true;
}

/* The operand and the result are dense, with their dimensions in one order. */
static wk_along lines_of(const wk_node *node, const wk_node *operand, const wk_task *task) {
    int64_t axis = node->attributes[0];
    wk_along along = {operand->dtype, 1, operand->shape.sizes[axis], 1, node->shape.sizes[axis]};
    if (along.length > 1)
        along.inner = task->references[0].map.strides[axis];
    else if (along.result_length > 1)
        along.inner = task->references[node->operand_count].map.strides[axis];
    along.outer = wk_shape_count(&operand->shape) / (along.length * along.inner);
    return along;
}

static wk_order order_of(const wk_node *node) {
    wk_order order = {.kind = (wk_order_kind)(node->op - WK_OP_argsort)};
    const int64_t *options = node->attributes + 1;
    if (node->op == WK_OP_argsort) order.descends = options[0], order.is_stable = options[1];
    if (node->op == WK_OP_argtopk) order.descends = options[1], order.sorts = options[2];
    if (node->op == WK_OP_argkth) order.rank = options[0] - 1;
    if (node->op == WK_OP_argmedian) order.skips_nans = options[0];
    return order;
}

static void prepare_wide_gemm(wk_step *step, const wk_node *node, const wk_node *a, const wk_task *task) {
    const int64_t *sizes = node->shape.sizes;
    int rank = node->shape.rank;
    step->wide_gemm = (wk_wide_gemm){.dtype = node->dtype,
                                     .batch = rank == 3 ? sizes[0] : 1,
                                     .m = sizes[rank - 2],
                                     .n = sizes[rank - 1],
                                     .k = a->shape.sizes[rank - 1]};
    for (int d = 0; d < rank; d++) {
        step->wide_gemm.a_strides[3 - rank + d] = task->references[0].map.strides[d];
        step->wide_gemm.b_strides[3 - rank + d] = task->references[1].map.strides[d];
    }
    step->needs.scratch = wk_wide_gemm_scratch(&step->wide_gemm);
    step->run = run_wide_gemm;
}

void wk_prepare_plain_kernel(wk_step *step, const wk_graph *graph, const wk_task *task) {
    const wk_node *node = &graph->nodes[task->node], *first = &graph->nodes[node->operands[0]];
    const int64_t *sizes = first->shape.sizes;
    const int64_t *second = graph->nodes[node->operands[node->operand_count > 1]].shape.sizes;
    if (node->op == WK_OP_wide_matmul) {
        prepare_wide_gemm(step, node, first, task);
    } else if (node->op == WK_OP_search) {
        step->along = (wk_along){first->dtype, sizes[0], sizes[1], 1, second[1]};
        step->searches_right = node->attributes[0];
        step->run = run_search;
    } else if (node->op == WK_OP_bag_sum) {
        wk_along along = {node->dtype, 1, sizes[0], sizes[1], node->shape.sizes[0]};
        step->resampling = (wk_resampling){along, WK_RESAMPLE_SUM, 1, second[0]};
        step->run = run_bags;
    } else if (node->op >= WK_OP_resample) {
        wk_resample_kind kind = (wk_resample_kind)(node->op - WK_OP_resample);
        step->resampling = (wk_resampling){lines_of(node, first, task), kind, second[0], second[1]};
        step->run = run_resampling;
    } else if (node->op >= WK_OP_argsort) {
        step->along = lines_of(node, first, task);
        step->order = order_of(node);
        step->needs.scratch = wk_order_scratch(&step->along, &step->order);
        step->run = run_order;
    } else {
        step->along = lines_of(node, first, task);
        step->run = run_scan;
    }
}
