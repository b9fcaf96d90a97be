#include "passes/passes.h"
#include "passes/rewrite.h"

/* What a value depends on; a node takes the greatest of its operands'. */
typedef enum { NOTHING, FROZEN_INPUTS, OTHER_INPUTS } dependence;

/* Finds the computed values that need only frozen inputs and that the rest of the graph uses. Views stay in
 * the rest, where they cost nothing, and so do the shardings that it is to heed. */
static bool *find_folded(const wk_graph *graph, wk_arena *arena) {
    dependence *needs = WK_NEW(arena, dependence, graph->node_count);
    bool *folded = WK_NEW(arena, bool, graph->node_count), folds = false;
    for (wk_id id = 0; id < graph->node_count; id++) {
        const wk_node *node = &graph->nodes[id];
        if (node->op == WK_OP_input || node->op == WK_OP_shard)
            needs[id] = node->promise == WK_FROZEN ? FROZEN_INPUTS : OTHER_INPUTS;
        for (int i = 0; i < node->operand_count; i++)
            if (needs[node->operands[i]] > needs[id]) needs[id] = needs[node->operands[i]];
        for (int i = 0; needs[id] == OTHER_INPUTS && i < node->operand_count; i++)
            folded[wk_root(graph, node->operands[i])] = true;
    }
    for (int i = 0; i < graph->output_count; i++) folded[wk_root(graph, graph->outputs[i].value)] = true;
    for (wk_id id = 0; id < graph->node_count; id++) {
        folded[id] = folded[id] && needs[id] == FROZEN_INPUTS && graph->nodes[id].op != WK_OP_input;
        folds |= folded[id];
    }
    return folds ? folded : NULL;
}

const wk_graph *wk_fold_frozen(const wk_graph *graph, const wk_graph **prelude, wk_arena *arena) {
    const bool *folded = find_folded(graph, arena);
    if (!folded) return graph;
    wk_rewrite first = wk_rewrite_start(graph, arena), rest = wk_rewrite_start(graph, arena);
    for (int i = 0; i < graph->input_count; i++) wk_rewrite_keep(&rest, graph->inputs[i]);
    for (wk_id id = 0; id < graph->node_count; id++) {
        const wk_node *node = &graph->nodes[id];
        wk_rewrite_keep(&first, id);
        if (folded[id]) {
            wk_graph_output output = {id, WK_GIVEN_LAYOUT, .layout = wk_map_row_major(&node->shape)};
            wk_graph_add_output(first.to, &output);
            rest.renamed[id] = wk_graph_add_input(rest.to, node->dtype, &node->shape, output.layout.strides);
            rest.to->nodes[rest.renamed[id]].promise = WK_FROZEN;
        } else if (node->op != WK_OP_input) {
            wk_rewrite_keep(&rest, id);
        }
    }
    *prelude = wk_drop_dead(first.to, arena);
    return wk_drop_dead(wk_rewrite_finish(&rest), arena);
}
