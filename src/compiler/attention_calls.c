/* How an attention task, or a bundle of them, becomes a call. */
#include "ir/attention.h"
#include "runtime/step.h"
#include <string.h>

static const wk_attention_kernel *kernel_for(wk_op op, wk_isa isa) {
    return op < WK_OP_attention_query_grad ? wk_attention_forward(isa) : wk_attention_backward(isa);
}

static bool run_attention(const wk_step *step, const wk_call *call) {
    wk_attention_arrays arrays = {0};
    int count = step->node.operand_count;
    for (int i = 0; i < count; i++) arrays.operands[i] = call->addresses[i];
    for (int i = 0; i <= step->companions; i++) {
        wk_attention_result *result = &arrays.results[step[i].node.op - WK_OP_attention];
        result->first = call[i].addresses[count];
        memcpy(result->strides, step[i].attention_strides, sizeof result->strides);
    }
    kernel_for(step->node.op, call->workspace.target.isa)->run(&step->attention, &arrays, &call->workspace);
    return true;
}

void wk_prepare_attention(wk_step *step, const wk_graph *graph, const wk_task *task, wk_target target) {
    const wk_node *node = &graph->nodes[task->node], *query = &graph->nodes[node->operands[WK_QUERY]];
    const int64_t *values = graph->nodes[node->operands[WK_VALUE]].shape.sizes;
    int64_t flags = node->attributes[WK_ATTENTION_FLAGS];
    wk_attention *problem = &step->attention;
    *problem = (wk_attention){.batch = values[0],
                              .heads = query->shape.sizes[1],
                              .key_heads = values[1],
                              .queries = query->shape.sizes[2],
                              .keys = values[2],
                              .depth = query->shape.sizes[3],
                              .value_depth = values[3],
                              .dtype = query->dtype,
                              .kept = (int32_t)node->attributes[WK_ATTENTION_KEPT],
                              .causal = flags & WK_CAUSAL,
                              .divides = flags & WK_DIVIDES,
                              .stepwise = flags & WK_STEPWISE,
                              .empty_rows_are_nan = flags & WK_NAN_IF_EMPTY};
    if (flags & WK_MASKED)
        problem->mask = graph->nodes[node->operands[WK_SCORE_MASK]].dtype != WK_BOOL ? WK_ADDED_MASK
                        : flags & WK_MASK_HIDES                                      ? WK_HIDING_MASK
                                                                                     : WK_SHOWING_MASK;
    for (int i = 0; i < node->operand_count; i++) {
        const wk_shape *shape = &graph->nodes[node->operands[i]].shape;
        for (int d = 0; d < shape->rank; d++)
            problem->strides[i][d] = shape->sizes[d] == 1 ? 0 : task->references[i].map.strides[d];
    }
    memcpy(step->attention_strides, task->references[node->operand_count].map.strides,
           sizeof step->attention_strides);
    step->needs.scratch = kernel_for(node->op, target.isa)->scratch(problem);
    step->run = run_attention;
}
