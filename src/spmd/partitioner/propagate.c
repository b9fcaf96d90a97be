/* Forwards, a node keeps what it can of its operands' splits. Backwards, it asks its operands for the splits
 * that it needs, and a value whose users all ask for the same cut is wished to have it. Nothing here counts
 * bytes; the wishes only tell the partitioner what each choice will cost later. */
#include "spmd/partitioner/passes.h"
#include "spmd/partitioner/rules.h"

typedef struct {
    wk_split split;
    unsigned asked, disputed; /* masks of axes */
} demand;

typedef struct {
    const wk_problem *problem;
    wk_split *carried; /* by node, from the forward sweep */
    demand *demands;
} propagation;

static wk_split split_of(const wk_problem *problem, wk_sharding sharding, wk_id id) {
    wk_split split;
    wk_split_of_sharding(&problem->grid, sharding, &problem->graph->nodes[id].shape, &split);
    return split;
}

static void follow_operands(const propagation *self, const wk_node *node, wk_choice *choice) {
    const wk_grid *grid = &self->problem->grid;
    const wk_graph *graph = self->problem->graph;
    int order[WK_MAX_OPERANDS];
    wk_operands_by_precedence(graph, node, order);
    for (int i = 0; i < node->operand_count; i++)
        wk_choice_follow(grid, graph, node, choice, order[i], &self->carried[node->operands[order[i]]]);
    for (int axis = 0; node->operand_count && axis < grid->axis_count; axis++) {
        wk_way way;
        if (!(choice->divided >> axis & 1) && self->carried[node->operands[order[0]]].cuts[axis].block &&
            wk_way_elsewhere(grid, graph, node, choice, order[0], axis, &way))
            wk_choice_add(choice, axis, &way);
    }
}

static void carry_forwards(const propagation *self) {
    const wk_graph *graph = self->problem->graph;
    for (int i = 0; i < graph->input_count; i++)
        self->carried[graph->inputs[i]] = split_of(self->problem, self->problem->inputs[i], graph->inputs[i]);
    for (wk_id id = 0; id < graph->node_count; id++) {
        const wk_node *node = &graph->nodes[id];
        if (node->op == WK_OP_shard) {
            self->carried[id] = split_of(self->problem, (wk_sharding)node->attributes[0], id);
        } else if (node->operand_count) {
            wk_choice choice = {0};
            follow_operands(self, node, &choice);
            self->carried[id] = choice.splits[WK_RESULT];
        }
    }
}

static void ask(const propagation *self, wk_id id, const wk_split *split, unsigned axes) {
    demand *made = &self->demands[id];
    for (int axis = 0; axis < self->problem->grid.axis_count; axis++) {
        if (!(axes >> axis & 1)) continue;
        if (made->asked >> axis & 1 && !wk_cut_equal(made->split.cuts[axis], split->cuts[axis]))
            made->disputed |= 1u << axis;
        made->split.cuts[axis] = split->cuts[axis];
    }
    made->asked |= axes;
}

static wk_wish wish_for(const propagation *self, wk_id id) {
    const wk_grid *grid = &self->problem->grid;
    const demand *made = &self->demands[id];
    unsigned agreed = made->asked & ~made->disputed;
    wk_wish wish = {.indifferent = ~made->asked};
    for (int axis = 0; axis < grid->axis_count; axis++)
        if (agreed >> axis & 1 && wk_split_admits(grid, &wish.split, axis, made->split.cuts[axis]))
            wish.split.cuts[axis] = made->split.cuts[axis];
    for (int axis = 0; axis < grid->axis_count; axis++)
        if (!(agreed >> axis & 1) && wk_split_admits(grid, &wish.split, axis, self->carried[id].cuts[axis]))
            wish.split.cuts[axis] = self->carried[id].cuts[axis];
    return wish;
}

static void ask_operands(const propagation *self, wk_id id, const wk_wish *wish) {
    const wk_node *node = &self->problem->graph->nodes[id];
    if (node->op == WK_OP_shard) {
        ask(self, node->operands[0], &self->carried[id], ~0u);
        return;
    }
    wk_choice choice = {0};
    follow_operands(self, node, &choice);
    wk_choice_follow(&self->problem->grid, self->problem->graph, node, &choice, WK_RESULT, &wish->split);
    /* A reduction is as happy with any cut, and so is a cheap op whose own users are. */
    unsigned open = wk_node_class(node) == WK_REDUCTION ? ~0u
                    : wk_node_class(node) == WK_KERNEL  ? 0
                                                        : wish->indifferent;
    for (int i = 0; i < node->operand_count; i++)
        ask(self, node->operands[i], &choice.splits[i], choice.divided | ~open);
}

const wk_wish *wk_propagate(const wk_problem *problem, wk_arena *arena) {
    const wk_graph *graph = problem->graph;
    propagation self = {problem, WK_NEW(arena, wk_split, graph->node_count),
                        WK_NEW(arena, demand, graph->node_count)};
    carry_forwards(&self);
    for (int i = 0; i < graph->output_count; i++) {
        if (problem->outputs[i] == WK_ANY_SHARDING) continue;
        wk_split split = split_of(problem, problem->outputs[i], graph->outputs[i].value);
        ask(&self, graph->outputs[i].value, &split, ~0u);
    }
    wk_wish *wishes = WK_NEW(arena, wk_wish, graph->node_count);
    for (wk_id id = graph->node_count; id-- > 0;) {
        wishes[id] = wish_for(&self, id);
        if (graph->nodes[id].operand_count) ask_operands(&self, id, &wishes[id]);
    }
    return wishes;
}
