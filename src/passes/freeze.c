#include "passes/passes.h"
#include "passes/rewrite.h"

/* What a value depends on; a node takes the greatest of its operands'. */
typedef enum { NOTHING, FROZEN_INPUTS, OTHER_INPUTS } dependence;

/* Finds the computed values that need only frozen inputs and that the rest of the graph uses. Views stay in
 * the rest, where they cost nothing. */
static const bool *find_folded(const wk_graph *graph, const bool *frozen, wk_arena *arena) {
    dependence *needs = WK_NEW(arena, dependence, graph->node_count);
    bool *folded = WK_NEW(arena, bool, graph->node_count);
    for (int i = 0; i < graph->input_count; i++)
        needs[graph->inputs[i]] = frozen[i] ? FROZEN_INPUTS : OTHER_INPUTS;
    for (wk_id id = 0; id < graph->node_count; id++) {
        const wk_node *node = &graph->nodes[id];
        for (int i = 0; i < node->operand_count; i++)
            if (needs[node->operands[i]] > needs[id]) needs[id] = needs[node->operands[i]];
        for (int i = 0; needs[id] == OTHER_INPUTS && i < node->operand_count; i++)
            folded[wk_root(graph, node->operands[i])] = true;
    }
    for (int i = 0; i < graph->output_count; i++) folded[wk_root(graph, graph->outputs[i].value)] = true;
    for (wk_id id = 0; id < graph->node_count; id++)
        folded[id] = folded[id] && needs[id] == FROZEN_INPUTS && graph->nodes[id].op != WK_OP_input;
    return folded;
}

static void split(const wk_graph *graph, const bool *folded, wk_rewrite *prelude, wk_rewrite *rest) {
    for (int i = 0; i < graph->input_count; i++) wk_rewrite_keep(rest, graph->inputs[i]);
    for (wk_id id = 0; id < graph->node_count; id++) {
        const wk_node *node = &graph->nodes[id];
        wk_graph_output output = {.value = wk_rewrite_keep(prelude, id),
                                  .placement = WK_GIVEN_LAYOUT,
                                  .layout = wk_map_row_major(&node->shape)};
        if (folded[id]) {
            wk_graph_add_output(prelude->to, &output);
            rest->renamed[id] =
                wk_graph_add_input(rest->to, node->dtype, &node->shape, output.layout.strides);
        } else if (node->op != WK_OP_input) {
            wk_rewrite_keep(rest, id);
        }
    }
    wk_rewrite_finish(rest);
}

/* Copies a part out of the pass's arena, into the caller's graph. */
static void deliver(const wk_graph *part, wk_graph *into, wk_arena *arena) {
    wk_rewrite rewrite = {part, into, WK_NEW(arena, wk_id, part->node_count)};
    for (wk_id id = 0; id < part->node_count; id++) {
        if (wk_rewrite_keep(&rewrite, id) == WK_NO_VALUE) wk_arena_escape(arena, &into->error);
        into->nodes[id].origin = id;
    }
    if (wk_rewrite_finish(&rewrite)->output_count < part->output_count) wk_arena_escape(arena, &into->error);
}

typedef struct {
    const wk_graph *graph;
    const bool *frozen;
    wk_graph *prelude, *rest;
} request;

static void split_frozen(wk_arena *arena, void *context) {
    const request *self = context;
    const wk_graph *graph = wk_simplify(wk_remove_degenerate(self->graph, arena), arena);
    wk_rewrite prelude = wk_rewrite_start(graph, arena), rest = wk_rewrite_start(graph, arena);
    split(graph, find_folded(graph, self->frozen, arena), &prelude, &rest);
    deliver(wk_drop_dead(prelude.to, arena), self->prelude, arena);
    deliver(wk_drop_dead(rest.to, arena), self->rest, arena);
}

wk_status wk_split_frozen(const wk_graph *graph, const bool *frozen, wk_graph *prelude, wk_graph *rest,
                          wk_error *error) {
    wk_arena arena = {0};
    wk_status status = wk_arena_try(&arena, split_frozen, &(request){graph, frozen, prelude, rest}, error);
    wk_arena_free(&arena);
    return status;
}
