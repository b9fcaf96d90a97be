#include "passes/passes.h"
#include "passes/rewrite.h"

wk_graph *wk_drop_dead(wk_graph *graph, wk_arena *arena) {
    bool *live = WK_NEW(arena, bool, graph->node_count);
    for (int i = 0; i < graph->input_count; i++) live[graph->inputs[i]] = true;
    for (int i = 0; i < graph->output_count; i++) live[graph->outputs[i].value] = true;
    wk_mark_ancestors(graph, live);

    wk_id kept = 0, *renamed = WK_NEW(arena, wk_id, graph->node_count);
    for (wk_id id = 0; id < graph->node_count; id++) {
        if (!live[id]) continue;
        wk_node *node = &graph->nodes[kept];
        if (kept < id) *node = graph->nodes[id];
        for (int i = 0; i < node->operand_count; i++) node->operands[i] = renamed[node->operands[i]];
        renamed[id] = kept++;
    }
    graph->node_count = kept;
    for (int i = 0; i < graph->input_count; i++) graph->inputs[i] = renamed[graph->inputs[i]];
    for (int i = 0; i < graph->output_count; i++) graph->outputs[i].value = renamed[graph->outputs[i].value];
    return graph;
}
