#include "passes/passes.h"
#include "passes/rewrite.h"

wk_graph *wk_drop_dead(const wk_graph *graph, wk_arena *arena) {
    bool *live = WK_NEW(arena, bool, graph->node_count);
    for (int i = 0; i < graph->output_count; i++) live[graph->outputs[i].value] = true;
    wk_mark_ancestors(graph, live);
    wk_rewrite rewrite = wk_rewrite_start(graph, arena);
    for (wk_id id = 0; id < graph->node_count; id++)
        if (live[id] || graph->nodes[id].op == WK_OP_input) wk_rewrite_keep(&rewrite, id);
    return wk_rewrite_finish(&rewrite);
}
