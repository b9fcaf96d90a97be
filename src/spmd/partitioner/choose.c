/* An axis has few ways worth a look: those that keep the cut of an operand, the one that gives the result the
 * cut that its users wish for, and doing all the work on every device.
 *
 * The one that moves the fewest bytes wins, but a kernel is always divided if it can be. */
#include "spmd/partitioner/passes.h"
#include <math.h>

typedef struct {
    const wk_grid *grid;
    const wk_graph *graph;
    const wk_node *node;
    const wk_offer *offers;
    const wk_wish *wish;
    int order[WK_MAX_OPERANDS];
} question;

typedef struct {
    wk_way way;
    double bytes; /* infinite while there is none */
} answer;

/* What a device sends to change one axis of a value, as a share of the bytes that the axis sees. */
static double share_moved(wk_cut from, bool is_partial, wk_cut to, int parts) {
    double others = (parts - 1.0) / parts;
    if (is_partial) return to.block ? others : 2 * others;
    if (!from.block || wk_cut_equal(from, to)) return 0;
    return to.block && to.dimension != from.dimension ? others / parts : others;
}

static double bytes_seen(const wk_grid *grid, int64_t bytes, const wk_split *split, int axis) {
    return (double)bytes / wk_grid_parts(grid, wk_split_axes(grid, split) & ~(1u << axis));
}

static double bytes_moved(const question *self, int axis, const wk_way *way) {
    int parts = self->grid->sizes[axis];
    double total = 0;
    for (int i = 0; i < self->node->operand_count; i++) {
        const wk_offer *offer = &self->offers[i];
        if (offer->gathered >> axis & 1) continue;
        total += bytes_seen(self->grid, offer->bytes, offer->split, axis) *
                 share_moved(offer->split->cuts[axis], offer->partial >> axis & 1, way->cuts[i], parts);
    }
    if (self->wish->indifferent >> axis & 1 && !way->is_partial) return total;
    int64_t bytes = wk_shape_count(&self->node->shape) * wk_dtype_size(self->node->dtype);
    return total +
           bytes_seen(self->grid, bytes, &self->wish->split, axis) *
               share_moved(way->cuts[WK_RESULT], way->is_partial, self->wish->split.cuts[axis], parts);
}

/* Among equals the earlier one stays. */
static void weigh(const question *self, const wk_choice *choice, int axis, const wk_way *way, answer *best) {
    if (!wk_choice_admits(self->grid, self->graph, self->node, choice, axis, way)) return;
    double bytes = bytes_moved(self, axis, way);
    if (bytes < best->bytes) *best = (answer){*way, bytes};
}

static answer best_division(const question *self, const wk_choice *choice, int axis) {
    answer best = {.bytes = INFINITY};
    int parts = self->grid->sizes[axis];
    wk_way way;
    for (const int *operand = self->order; operand < self->order + self->node->operand_count; operand++)
        if (wk_way_from(self->graph, self->node, *operand, self->offers[*operand].split->cuts[axis], parts,
                        &way))
            weigh(self, choice, axis, &way, &best);
    if (wk_way_from(self->graph, self->node, WK_RESULT, self->wish->split.cuts[axis], parts, &way))
        weigh(self, choice, axis, &way, &best);
    if (isinf(best.bytes) && self->offers[self->order[0]].split->cuts[axis].block &&
        wk_way_elsewhere(self->grid, self->graph, self->node, choice, self->order[0], axis, &way))
        weigh(self, choice, axis, &way, &best);
    return best;
}

bool wk_choose(const wk_problem *problem, wk_id id, const wk_offer *offers, wk_choice *choice) {
    question self = {&problem->grid, problem->graph,       &problem->graph->nodes[id],
                     offers,         &problem->wishes[id], {0}};
    wk_operands_by_precedence(self.graph, self.node, self.order);
    unsigned cut_axes = 0, settled = choice->divided;
    for (int i = 0; i < self.node->operand_count; i++) cut_axes |= wk_split_axes(self.grid, offers[i].split);
    bool lacks_way = false;
    /* Axes that move nothing go first, so that no other takes their cuts. */
    for (int round = 0; round < 2; round++) {
        for (int axis = 0; axis < self.grid->axis_count; axis++) {
            if (settled >> axis & 1) continue;
            answer best = best_division(&self, choice, axis);
            if (round == 0 && best.bytes > 0) continue;
            lacks_way |= isinf(best.bytes) && cut_axes >> axis & 1;
            if (!wk_is_heavy(self.node)) weigh(&self, choice, axis, &(wk_way){0}, &best);
            wk_choice_add(choice, axis, &best.way);
            settled |= 1u << axis;
        }
    }
    return lacks_way;
}
