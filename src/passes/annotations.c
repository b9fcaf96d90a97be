#include "passes/passes.h"

wk_graph *wk_ignore_annotations(wk_graph *graph) {
    for (wk_node *node = graph->nodes; node < graph->nodes + graph->node_count; node++) {
        if (node->op != WK_OP_shard && node->op != WK_OP_pack) continue;
        node->op = WK_OP_copy;
        node->attribute_count = 0;
    }
    return graph;
}
