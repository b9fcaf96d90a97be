#include "passes/passes.h"
#include "passes/rewrite.h"

static bool is_empty(const wk_graph *graph, wk_id id) { return wk_shape_count(&graph->nodes[id].shape) == 0; }

static wk_id rewrite_reduction(wk_rewrite *rewrite, wk_id id) {
    const wk_node *node = &rewrite->from->nodes[id];
    wk_shape space = wk_node_space(rewrite->from, node);
    if (wk_shape_count(&space) == 0)
        return wk_graph_add_constant(rewrite->to, node->dtype, &node->shape, node->op == WK_OP_prod);
    if (!wk_shape_equal(&space, &node->shape)) return wk_rewrite_keep(rewrite, id);

    wk_id operands[2] = {0};
    for (int i = 0; i < node->operand_count; i++)
        operands[i] = wk_add_cast(rewrite->to, rewrite->renamed[node->operands[i]], node->dtype);
    if (node->op == WK_OP_dot) operands[0] = wk_graph_add(rewrite->to, WK_OP_mul, 2, operands, 0, NULL);
    if (!wk_dtype_is_float(node->dtype) || (node->op != WK_OP_sum && node->op != WK_OP_dot))
        return operands[0];
    /* A sum starts from +0, so that of -0 alone is +0. */
    operands[1] = wk_graph_add_constant(rewrite->to, node->dtype, &(wk_shape){0}, 0);
    return wk_graph_add(rewrite->to, WK_OP_add, 2, operands, 0, NULL);
}

/* No loop can make an empty table, so the gather reads far outside one of a single element. */
static wk_id gather_nothing(wk_rewrite *rewrite, const wk_node *node) {
    int64_t attributes[WK_MAX_ATTRIBUTES] = {-((int64_t)1 << 48)};
    for (int d = 0; d < node->shape.rank; d++) attributes[1 + d] = node->shape.sizes[d];
    wk_id operands[] = {wk_graph_add_constant(rewrite->to, node->dtype, &(wk_shape){0}, 0),
                        rewrite->renamed[node->operands[1]]};
    wk_node gather = *node;
    gather.attributes = attributes;
    gather.operands[0] = 0;
    gather.operands[1] = 1;
    return wk_graph_import(rewrite->to, &gather, operands);
}

static wk_id rewrite_node(wk_rewrite *rewrite, wk_id id) {
    const wk_graph *graph = rewrite->from;
    const wk_node *node = &graph->nodes[id];
    if (node->op == WK_OP_input) return wk_rewrite_keep(rewrite, id);
    if (wk_has_base(node) && is_empty(graph, node->operands[1])) return rewrite->renamed[node->operands[0]];
    bool sums_nothing =
        wk_node_class(node) == WK_KERNEL && node->op != WK_OP_gather && node->op != WK_OP_scatter &&
        (is_empty(graph, node->operands[0]) || is_empty(graph, node->operands[node->operand_count - 1]));
    if (is_empty(graph, id) || sums_nothing)
        return wk_graph_add_constant(rewrite->to, node->dtype, &node->shape, 0);
    if (node->op == WK_OP_gather && is_empty(graph, node->operands[0])) return gather_nothing(rewrite, node);
    return wk_node_class(node) == WK_REDUCTION ? rewrite_reduction(rewrite, id)
                                               : wk_rewrite_keep(rewrite, id);
}

wk_graph *wk_remove_degenerate(const wk_graph *graph, wk_arena *arena) {
    wk_rewrite rewrite = wk_rewrite_start(graph, arena);
    for (wk_id id = 0; id < graph->node_count; id++) rewrite.renamed[id] = rewrite_node(&rewrite, id);
    return wk_rewrite_finish(&rewrite);
}
