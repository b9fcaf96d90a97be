#include "passes/passes.h"
#include "passes/rewrite.h"

const wk_graph *wk_hoist_checks(const wk_graph *graph, wk_arena *arena) {
    bool overwrites = false, *early = WK_NEW(arena, bool, graph->node_count);
    for (int i = 0; i < graph->output_count; i++) overwrites |= graph->outputs[i].placement == WK_INTO_INPUT;
    bool inputs_lead = graph->input_count == 0 || graph->inputs[graph->input_count - 1] < graph->input_count;
    if (!overwrites && inputs_lead) return graph;
    for (wk_id id = 0; id < graph->node_count; id++)
        early[id] =
            graph->nodes[id].op == WK_OP_input || (overwrites && graph->nodes[id].op == WK_OP_require);
    wk_mark_ancestors(graph, early);
    wk_rewrite rewrite = wk_rewrite_start(graph, arena);
    for (wk_id id = 0; id < graph->node_count; id++)
        if (early[id]) wk_rewrite_keep(&rewrite, id);
    for (wk_id id = 0; id < graph->node_count; id++)
        if (!early[id]) wk_rewrite_keep(&rewrite, id);
    return wk_rewrite_finish(&rewrite);
}
