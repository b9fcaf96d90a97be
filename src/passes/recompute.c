/* In a training step, a batch norm's result is used by its activation and again, much later, by that
 * activation's gradient. Its one large operand is still alive then, so computing it a second time, inside
 * the gradient's loop, saves writing it, keeping it and reading it. */
#include "passes/passes.h"
#include "passes/rewrite.h"

enum { SMALLEST_WORTHWHILE = 4096 };

/* The operand that is as large as the result, if the node is cheap and has exactly one. */
static wk_id only_large_operand(const wk_graph *graph, const wk_node *node) {
    int64_t count = wk_shape_count(&node->shape);
    /* A gate's SiLU is dear, but no more so than the memory for its result. */
    const bool is_dear = wk_ops[node->op].flags & (WK_COSTLY | WK_CHECKS) && node->op != WK_OP_silu;
    if (wk_node_class(node) != WK_POINTWISE || is_dear || count < SMALLEST_WORTHWHILE) return WK_NO_VALUE;
    wk_id large = WK_NO_VALUE;
    for (int i = 0; i < node->operand_count; i++) {
        const wk_node *operand = &graph->nodes[node->operands[i]];
        if (operand->op == WK_OP_constant || wk_shape_count(&operand->shape) < count) continue;
        if (large != WK_NO_VALUE) return WK_NO_VALUE;
        large = node->operands[i];
    }
    return large;
}

/* Small integers are widened for arithmetic. Kept across a reduction, as for an argmax, the wide copy would
 * take several times the memory of the input. */
static bool widens_an_integer_input(const wk_graph *graph, const wk_node *node) {
    if (node->op != WK_OP_cast || wk_shape_count(&node->shape) < SMALLEST_WORTHWHILE) return false;
    const wk_node *source = &graph->nodes[node->operands[0]];
    return source->op == WK_OP_input && !wk_dtype_is_float(source->dtype) &&
           wk_dtype_size(source->dtype) < wk_dtype_size(node->dtype);
}

wk_graph *wk_recompute(const wk_graph *graph, wk_arena *arena) {
    wk_id *last_user = WK_NEW(arena, wk_id, graph->node_count);
    /* Kept in memory anyway: kernels and outputs need it there. */
    bool *pinned = WK_NEW(arena, bool, graph->node_count);
    for (wk_id id = 0; id < graph->node_count; id++) {
        const wk_node *node = &graph->nodes[id];
        for (int i = 0; i < node->operand_count; i++) {
            last_user[node->operands[i]] = id;
            pinned[node->operands[i]] |=
                wk_node_class(node) != WK_POINTWISE && wk_node_class(node) != WK_REDUCTION;
        }
    }
    for (int i = 0; i < graph->output_count; i++) pinned[graph->outputs[i].value] = true;

    /* Distance is counted in kernels, since no loop spans one. */
    int kernels = 0, *computed_at = WK_NEW(arena, int, graph->node_count);
    wk_rewrite rewrite = wk_rewrite_start(graph, arena);
    for (wk_id id = 0; id < graph->node_count; id++) {
        const wk_node *node = &graph->nodes[id];
        for (int i = 0; i < node->operand_count; i++) {
            wk_id value = node->operands[i];
            if (!pinned[value] && widens_an_integer_input(graph, &graph->nodes[value])) {
                wk_rewrite_keep(&rewrite, value);
                continue;
            }
            if (pinned[value] || computed_at[value] == kernels) continue;
            wk_id large = only_large_operand(graph, &graph->nodes[value]);
            if (large == WK_NO_VALUE || last_user[large] < id) continue;
            wk_rewrite_keep(&rewrite, value);
            computed_at[value] = kernels;
        }
        wk_rewrite_keep(&rewrite, id);
        kernels += wk_node_class(node) == WK_KERNEL;
        computed_at[id] = kernels;
    }
    return wk_drop_dead(wk_rewrite_finish(&rewrite), arena);
}
