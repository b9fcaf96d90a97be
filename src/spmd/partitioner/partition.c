/* One sweep. Each node chooses its way, fetches its operands in the splits that the way needs, and leaves its
 * result as it falls. A value is moved only when a user asks, and users share the copies.
 *
 * Partial sums pass through views and additions, so that several terms share one collective. Otherwise they
 * are summed at once, so that the collective starts early. */
#include "base/numbers.h"
#include "spmd/partitioner/passes.h"

/* A weight is gathered anew when more kernels than this have run since its last use. */
enum { KERNELS_TO_KEEP_A_WEIGHT = 4 };

typedef struct copy {
    struct copy *next;
    wk_part part;
    int last_use; /* in kernels */
} copy;

typedef struct {
    wk_part part; /* its id is WK_NO_VALUE for a value that is written where it is fetched */
    copy *copies;
    bool is_weight; /* comes from the inputs without a kernel */
    int uses;
    wk_id last_user; /* WK_NO_VALUE for an output */
} value;

typedef struct {
    const wk_problem *problem;
    const wk_graph *graph;
    const wk_grid *grid;
    wk_local local;
    value *values;
    int kernels, unpartitioned;
} partitioner;

static wk_id fetch(partitioner *self, wk_id id, const wk_split *split);

static bool is_kept(const partitioner *self, const value *of, const copy *made) {
    return !of->is_weight || self->kernels - made->last_use <= KERNELS_TO_KEEP_A_WEIGHT;
}

/* Whether slices alone lead from one split to the other. */
static bool contains(const wk_grid *grid, const wk_split *coarse, const wk_split *fine) {
    for (int axis = 0; axis < grid->axis_count; axis++)
        if (coarse->cuts[axis].block && !wk_cut_equal(coarse->cuts[axis], fine->cuts[axis])) return false;
    return true;
}

static wk_part write_view(partitioner *self, wk_id id, const wk_choice *choice) {
    wk_id operand = fetch(self, self->graph->nodes[id].operands[0], &choice->splits[0]);
    return wk_localize(&self->local, self->graph, id, choice, &operand);
}

static void follow_operand(const partitioner *self, const wk_node *node, wk_choice *choice) {
    wk_choice_follow(self->grid, self->graph, node, choice, 0, &self->values[node->operands[0]].part.split);
}

/* It is better to move a value than a view of all of it, which may be larger or need a copy. */
static bool fetch_under_view(partitioner *self, wk_id id, const wk_split *split, wk_id *result) {
    const wk_node *view = &self->graph->nodes[id];
    if (wk_shape_count(&view->shape) < wk_shape_count(&self->graph->nodes[view->operands[0]].shape))
        return false;
    wk_choice choice = {0};
    wk_choice_follow(self->grid, self->graph, view, &choice, WK_RESULT, split);
    if (choice.divided != wk_split_axes(self->grid, split)) return false;
    *result = write_view(self, id, &choice).id;
    return true;
}

static wk_part as_it_falls(partitioner *self, wk_id id) {
    if (self->values[id].part.id != WK_NO_VALUE) return self->values[id].part;
    wk_choice choice = {0};
    follow_operand(self, &self->graph->nodes[id], &choice);
    return write_view(self, id, &choice);
}

static wk_id make_filling(partitioner *self, wk_id id, const wk_split *split) {
    wk_choice choice = {0};
    choice.splits[WK_RESULT] = *split;
    return wk_localize(&self->local, self->graph, id, &choice, NULL).id;
}

static bool is_filling(const wk_node *node) {
    return node->op == WK_OP_constant || node->op == WK_OP_undefined;
}

static wk_id fetch(partitioner *self, wk_id id, const wk_split *split) {
    value *wanted = &self->values[id];
    wk_id result;
    if (is_filling(&self->graph->nodes[id])) return make_filling(self, id, split);
    if (wanted->part.id == WK_NO_VALUE && fetch_under_view(self, id, split, &result)) return result;
    if (!wanted->part.partial && contains(self->grid, &wanted->part.split, split))
        return wk_reshard(&self->local, as_it_falls(self, id), split, 0).id;
    copy *made = wanted->copies;
    while (made && !(is_kept(self, wanted, made) && contains(self->grid, &made->part.split, split)))
        made = made->next;
    if (!made) {
        wk_part moved = wk_reshard(&self->local, as_it_falls(self, id), split, 0);
        made = wanted->copies = WK_KEEP(self->local.graph->arena, copy, {wanted->copies, moved, 0});
    }
    made->last_use = self->kernels;
    return wk_reshard(&self->local, made->part, split, 0).id;
}

static unsigned gathered_axes(const partitioner *self, const value *of) {
    unsigned axes = 0;
    for (const copy *made = of->copies; made; made = made->next)
        if (is_kept(self, of, made)) axes |= ~wk_split_axes(self->grid, &made->part.split);
    return axes;
}

static wk_offer offer_of(const partitioner *self, wk_id id) {
    const wk_node *node = &self->graph->nodes[id];
    const value *offered = &self->values[id];
    int64_t count = wk_shape_count(&node->shape);
    unsigned gathered = gathered_axes(self, offered);
    if (node->op == WK_OP_view && offered->part.id == WK_NO_VALUE) {
        count = wk_min(count, wk_shape_count(&self->graph->nodes[node->operands[0]].shape));
        gathered |= gathered_axes(self, &self->values[node->operands[0]]);
    }
    return (wk_offer){&offered->part.split, offered->part.partial, gathered,
                      count * wk_dtype_size(node->dtype)};
}

/* Whether the node of a sum is the sum of the node of each term, and no larger than they are. */
static bool passes_terms(const wk_graph *graph, const wk_node *node) {
    if (node->op != WK_OP_view && node->op != WK_OP_add && node->op != WK_OP_sub && node->op != WK_OP_neg &&
        node->op != WK_OP_sum)
        return false;
    for (int i = 0; i < node->operand_count; i++)
        if (wk_shape_count(&graph->nodes[node->operands[i]].shape) < wk_shape_count(&node->shape))
            return false;
    return true;
}

static unsigned passing_axes(const partitioner *self, const wk_node *node) {
    unsigned axes = passes_terms(self->graph, node) ? ~0u : 0;
    for (int i = 0; i < node->operand_count; i++) axes &= self->values[node->operands[i]].part.partial;
    return axes;
}

static void write_node(partitioner *self, wk_id id) {
    const wk_node *node = &self->graph->nodes[id];
    wk_offer offers[WK_MAX_OPERANDS];
    for (int i = 0; i < node->operand_count; i++) offers[i] = offer_of(self, node->operands[i]);
    unsigned passing = passing_axes(self, node);
    wk_choice choice = {.divided = passing, .partial = passing};
    /* A further result falls as its kernel's work was divided. */
    if (node->op == WK_OP_result) follow_operand(self, node, &choice);
    bool lacks_way = node->op != WK_OP_result && wk_choose(self->problem, id, offers, &choice);
    /* To gather the table of a lookup is one of its ways. */
    self->unpartitioned += lacks_way && wk_node_class(node) == WK_KERNEL && node->op != WK_OP_gather;

    wk_id operands[WK_MAX_OPERANDS];
    for (int i = 0; i < node->operand_count; i++)
        operands[i] = passing ? wk_reshard(&self->local, self->values[node->operands[i]].part,
                                           &choice.splits[i], passing)
                                    .id
                              : fetch(self, node->operands[i], &choice.splits[i]);
    value *result = &self->values[id];
    result->part = wk_localize(&self->local, self->graph, id, &choice, operands);
    self->kernels += wk_node_class(node) == WK_KERNEL;
    bool stays_partial = result->uses == 1 && result->last_user != WK_NO_VALUE &&
                         passes_terms(self->graph, &self->graph->nodes[result->last_user]);
    if (!result->part.partial || stays_partial) return;
    /* The wish decides between all-reduce and reduce-scatter; the other cuts wait for a user. */
    wk_split summed = result->part.split;
    for (int axis = 0; axis < self->grid->axis_count; axis++) {
        wk_cut cut = self->problem->wishes[id].split.cuts[axis];
        if (result->part.partial >> axis & 1 && wk_split_admits(self->grid, &summed, axis, cut))
            summed.cuts[axis] = cut;
    }
    result->part = wk_reshard(&self->local, result->part, &summed, 0);
}

static void visit(partitioner *self, wk_id id) {
    const wk_node *node = &self->graph->nodes[id];
    value *result = &self->values[id];
    result->is_weight = wk_node_class(node) != WK_KERNEL || node->op == WK_OP_shard;
    for (int i = 0; i < node->operand_count; i++)
        result->is_weight &= self->values[node->operands[i]].is_weight;
    if (node->op == WK_OP_input) return;
    result->part = (wk_part){.id = WK_NO_VALUE, .shape = node->shape};
    const wk_part *first = &self->values[node->operand_count ? node->operands[0] : id].part;
    if (node->op == WK_OP_shard) {
        wk_split_of_sharding(self->grid, (wk_sharding)node->attributes[0], &node->shape, &result->part.split);
        result->part.id = fetch(self, node->operands[0], &result->part.split);
    } else if (node->op == WK_OP_view && !first->partial && first->id != WK_NO_VALUE) {
        wk_choice choice = {0};
        follow_operand(self, node, &choice);
        result->part.split = choice.splits[WK_RESULT];
    } else if (node->op == WK_OP_iota) {
        result->part.id = wk_graph_import(self->local.graph, node, NULL);
    } else if (!is_filling(node)) {
        write_node(self, id);
    }
}

/* The sharding that spells as much of the split as one can; drops the rest from `split`. */
static wk_sharding spelled(const partitioner *self, const wk_shape *shape, wk_split *split) {
    wk_digits digits = wk_split_to_digits(self->grid, shape, split);
    wk_sharding sharding;
    wk_error error;
    if (wk_sharding_of_digits(&digits, &sharding, &error) != WK_OK)
        wk_arena_escape(self->local.graph->arena, &error);
    return sharding;
}

/* An empty value is whole, whatever its sharding. */
static wk_shape local_port(const partitioner *self, const wk_node *node, wk_sharding sharding,
                           wk_map *layout) {
    wk_port whole = {node->dtype, node->shape, *layout,
                     0,           -1,          wk_shape_count(&node->shape) ? sharding : WK_REPLICATED};
    wk_port port = wk_shard_port(&whole, self->local.device->number);
    *layout = port.layout;
    return port.shape;
}

static void add_input(partitioner *self, wk_id id, wk_sharding sharding) {
    const wk_node *node = &self->graph->nodes[id];
    wk_map layout = wk_node_map(node);
    wk_shape shape = local_port(self, node, sharding, &layout);
    wk_part *part = &self->values[id].part;
    *part = (wk_part){.id = wk_graph_add_input(self->local.graph, node->dtype, &shape, layout.strides),
                      .shape = node->shape};
    self->local.graph->nodes[part->id].promise = node->promise;
    if (!wk_split_of_sharding(self->grid, sharding, &node->shape, &part->split))
        part->id = wk_relocate(&self->local, part->id, &node->shape, sharding,
                               spelled(self, &node->shape, &part->split));
}

static void add_output(partitioner *self, wk_graph_output output, wk_sharding *sharding) {
    const wk_node *node = &self->graph->nodes[output.value];
    wk_split split = self->values[output.value].part.split;
    if (*sharding == WK_ANY_SHARDING) *sharding = spelled(self, &node->shape, &split);
    bool is_own = wk_split_of_sharding(self->grid, *sharding, &node->shape, &split);
    output.value = fetch(self, output.value, &split);
    if (!is_own)
        output.value = wk_relocate(&self->local, output.value, &node->shape,
                                   spelled(self, &node->shape, &split), *sharding);
    local_port(self, node, *sharding, &output.layout);
    wk_graph_add_output(self->local.graph, &output);
}

static void note_use(value *used, wk_id user) {
    used->uses++;
    used->last_user = user;
}

wk_graph *wk_partition(const wk_problem *problem, const wk_device *device, int *unpartitioned,
                       wk_arena *arena) {
    const wk_graph *graph = problem->graph;
    partitioner self = {
        problem, graph, &problem->grid, {wk_graph_in(arena), device}, WK_NEW(arena, value, graph->node_count),
        0,       0};
    for (wk_id id = 0; id < graph->node_count; id++)
        for (int i = 0; i < graph->nodes[id].operand_count; i++)
            note_use(&self.values[graph->nodes[id].operands[i]], id);
    for (int i = 0; i < graph->output_count; i++)
        note_use(&self.values[graph->outputs[i].value], WK_NO_VALUE);

    for (int i = 0; i < graph->input_count; i++) add_input(&self, graph->inputs[i], problem->inputs[i]);
    for (wk_id id = 0; id < graph->node_count; id++) visit(&self, id);
    for (int i = 0; i < graph->output_count; i++) add_output(&self, graph->outputs[i], &problem->outputs[i]);
    *unpartitioned = self.unpartitioned;
    return self.local.graph;
}
