/* Writing one device's share of a node's work. */
#include "spmd/partitioner/mapping.h"
#include "spmd/partitioner/passes.h"
#include <math.h>
#include <string.h>

typedef struct {
    wk_graph *graph; /* the device's */
    const wk_device *device;
    const wk_graph *whole;
    const wk_node *node;
    const wk_choice *choice;
    wk_id operands[WK_MAX_OPERANDS];
    wk_shape shape; /* of the local result */
} job;

static wk_id apply(wk_graph *graph, wk_op op, wk_id a, wk_id b) {
    return wk_graph_add(graph, op, 2, (wk_id[]){a, b}, 0, NULL);
}

static wk_id selected(wk_graph *graph, wk_id condition, wk_id if_true, wk_id if_false) {
    return wk_graph_add(graph, WK_OP_select, 3, (wk_id[]){condition, if_true, if_false}, 0, NULL);
}

static wk_id scalar(wk_graph *graph, wk_dtype dtype, double value) {
    return wk_graph_add_constant(graph, dtype, &(wk_shape){0}, value);
}

static wk_id with_integer(wk_graph *graph, wk_op op, wk_id value, int64_t integer) {
    return apply(graph, op, value, scalar(graph, WK_I64, (double)integer));
}

/* Where `keeps` is false, the one number that adds nothing, even to -0. */
static wk_id term_where(wk_graph *graph, wk_id keeps, wk_id value) {
    return selected(graph, keeps, value, scalar(graph, graph->nodes[value].dtype, -0.0));
}

/* Unchecked, because not every kernel takes the empty operands that a shard may be. The pipeline removes it.
 */
static wk_id add_same_op(const job *self, wk_node node) {
    node.shape = self->shape;
    memcpy(node.operands, self->operands, sizeof node.operands);
    return wk_graph_import(self->graph, &node, NULL);
}

/* A shard that has fewer channels of a grouped convolution has fewer groups. */
static wk_id add_convolution(const job *self) {
    int64_t attributes[WK_MAX_ATTRIBUTES];
    wk_node node = *self->node;
    node.attributes = memcpy(attributes, node.attributes, sizeof(int64_t) * (size_t)node.attribute_count);
    for (int axis = 0; node.attributes[WK_CONV_GROUPS] > 1 && axis < self->device->grid->axis_count; axis++)
        if (self->choice->splits[0].cuts[axis].dimension == 1)
            attributes[WK_CONV_GROUPS] /= self->device->grid->sizes[axis];
    return add_same_op(self, node);
}

static wk_id add_movement(const job *self) {
    const wk_split *splits = self->choice->splits;
    bool writes = self->node->op == WK_OP_update;
    wk_mapping mapping;
    wk_node_mapping(self->whole, self->node, &mapping);
    wk_map map = wk_local_map(self->device, &mapping, &splits[writes ? 1 : WK_RESULT], &splits[0]);
    return writes ? wk_graph_add_update(self->graph, self->operands[0], self->operands[1], &map)
                  : wk_graph_add_view(self->graph, self->operands[0], &self->shape, &map);
}

/* Turns an index into one for the device's shard of the table. `elements` cuts the dimension along which the
 * index moves; stores where the index falls in the shard, if that is not everywhere. */
static wk_id local_index(const job *self, wk_id index, const wk_mapping *mapping, const wk_split *elements,
                         const wk_map *local, wk_id *is_own) {
    wk_graph *graph = self->graph;
    int last = mapping->shape.rank - 1, axes[WK_MAX_AXES];
    wk_id row = with_integer(graph, WK_OP_div, index, mapping->map.strides[last]);
    for (int i = 0, count = wk_split_order(self->device->grid, elements, last, axes); i < count; i++) {
        int64_t block = elements->cuts[axes[i]].block, parts = self->device->grid->sizes[axes[i]];
        wk_id blocks = with_integer(graph, WK_OP_div, row, block);
        wk_id owner = with_integer(graph, WK_OP_rem, blocks, parts);
        wk_id matches = with_integer(graph, WK_OP_eq, owner, self->device->coordinates[axes[i]]);
        *is_own = i ? apply(graph, WK_OP_and, *is_own, matches) : matches;
        wk_id earlier = with_integer(graph, WK_OP_mul, with_integer(graph, WK_OP_div, blocks, parts), block);
        row = apply(graph, WK_OP_add, earlier, with_integer(graph, WK_OP_rem, row, block));
    }
    index = with_integer(graph, WK_OP_mul, row, local->strides[last]);
    return *is_own == WK_NO_VALUE ? index : term_where(graph, *is_own, index);
}

/* A shard's bounds are not the table's, so the index is checked against those first, in the node's name. */
static wk_id checked_index(const job *self, wk_id index, const wk_mapping *mapping) {
    wk_graph *graph = self->graph;
    int last = mapping->shape.rank - 1;
    wk_id fits =
        with_integer(graph, WK_OP_lt, index, mapping->shape.sizes[last] * mapping->map.strides[last]);
    fits = apply(graph, WK_OP_and, fits, apply(graph, WK_OP_le, scalar(graph, WK_I64, 0), index));
    index = wk_graph_add(graph, WK_OP_require, 2, (wk_id[]){index, fits}, 1, (int64_t[]){0});
    graph->nodes[index].origin = self->node->origin;
    return index;
}

/* Whether the device is the first along all of these axes. */
static bool leads(const wk_device *device, unsigned axes) {
    for (int axis = 0; axis < device->grid->axis_count; axis++)
        if (axes >> axis & 1 && device->coordinates[axis]) return false;
    return true;
}

static wk_id add_indexing(job *self) {
    const wk_grid *grid = self->device->grid;
    const wk_choice *choice = self->choice;
    bool writes = self->node->op == WK_OP_scatter;
    wk_id *operands = self->operands, *index = &operands[1 + writes], is_own = WK_NO_VALUE;
    wk_map map = wk_node_map(self->node);
    wk_mapping mapping;
    wk_node_mapping(self->whole, self->node, &mapping);
    bool is_cut = wk_split_axes(grid, &choice->splits[0]) != 0;
    if (is_cut) {
        if (!mapping.is_proven) *index = checked_index(self, *index, &mapping);
        wk_split elements = choice->splits[writes ? 1 : WK_RESULT];
        for (int axis = 0; axis < grid->axis_count; axis++)
            if (choice->masked >> axis & 1)
                wk_cut_to_elements(&mapping, choice->splits[0].cuts[axis], grid->sizes[axis],
                                   &elements.cuts[axis]);
        map = wk_local_map(self->device, &mapping, &elements, &choice->splits[0]);
        *index = local_index(self, *index, &mapping, &elements, &map, &is_own);
    }
    if (writes && choice->masked) operands[1] = term_where(self->graph, is_own, operands[1]);
    if (writes && choice->partial)
        operands[0] = term_where(
            self->graph, scalar(self->graph, WK_BOOL, leads(self->device, choice->partial)), operands[0]);

    const wk_shape *moved = writes ? &self->graph->nodes[operands[1]].shape : &self->shape;
    wk_id result =
        wk_graph_add_mapped(self->graph, self->node->op, operands, self->node->attributes[0], moved, &map);
    self->graph->nodes[result].origin = is_cut || mapping.is_proven ? WK_NO_VALUE : self->node->origin;
    return !writes && choice->masked ? term_where(self->graph, is_own, result) : result;
}

/* What changes no maximum, or no minimum. */
static wk_id extreme(wk_graph *graph, const wk_node *node, const wk_shape *shape) {
    bool is_low = node->op == WK_OP_amax;
    if (wk_dtype_is_float(node->dtype))
        return wk_graph_add_constant(graph, node->dtype, shape, is_low ? -INFINITY : INFINITY);
    int64_t highest = node->dtype == WK_BOOL ? 1 : node->dtype == WK_I32 ? INT32_MAX : INT64_MAX;
    int64_t lowest = node->dtype == WK_BOOL ? 0 : -highest - 1;
    return wk_graph_add_filling(graph, WK_OP_constant, node->dtype, shape, is_low ? lowest : highest);
}

/* An empty shard has no maximum. */
static void give_elements_to_reduce(job *self) {
    const wk_shape *whole = &self->whole->nodes[self->node->operands[0]].shape;
    if (!wk_split_leaves_a_shard_empty(self->device->grid, &self->choice->splits[0], whole)) return;
    wk_shape shape = self->graph->nodes[self->operands[0]].shape;
    for (int d = 0; d < shape.rank; d++)
        if (self->node->attributes[0] >> d & 1 && shape.sizes[d] == 0) shape.sizes[d] = 1;
    self->operands[0] =
        wk_add_padding(self->graph, self->operands[0], extreme(self->graph, self->node, &shape));
}

/* Collectives only add, so the devices' maxima or products are gathered side by side, and reduced again. */
static wk_part reduce_again(const wk_local *local, const wk_node *node, wk_part part) {
    const wk_grid *grid = local->device->grid;
    int d = __builtin_ctzll((uint64_t)node->attributes[0]);
    wk_part results = {part.id, part.shape, part.split, 0};
    for (int axis = grid->axis_count; axis-- > 0;) {
        if (!(part.partial >> axis & 1)) continue;
        results.split.cuts[axis] = (wk_cut){d, results.shape.sizes[d]};
        results.shape.sizes[d] *= grid->sizes[axis];
    }
    wk_id gathered = wk_reshard(local, results, &part.split, 0).id;
    part.id = wk_graph_add(local->graph, node->op, 1, &gathered, 2, (int64_t[]){1 << d, node->dtype});
    part.partial = 0;
    return part;
}

static wk_id add_node(job *self) {
    const wk_node *node = self->node;
    switch (node->op) {
    case WK_OP_constant:
    case WK_OP_undefined:
        return wk_graph_add_filling(self->graph, node->op, node->dtype, &self->shape,
                                    node->op == WK_OP_constant ? node->attributes[1] : 0);
    case WK_OP_view:
    case WK_OP_update: return add_movement(self);
    case WK_OP_gather:
    case WK_OP_scatter: return add_indexing(self);
    case WK_OP_conv:
    case WK_OP_conv_input_grad:
    case WK_OP_conv_weight_grad: return add_convolution(self);
    case WK_OP_amax:
    case WK_OP_amin: give_elements_to_reduce(self); return add_same_op(self, *node);
    default: return add_same_op(self, *node);
    }
}

wk_part wk_localize(const wk_local *local, const wk_graph *graph, wk_id id, const wk_choice *choice,
                    const wk_id *operands) {
    wk_node node = graph->nodes[id];
    node.origin = id;
    const wk_split *split = &choice->splits[WK_RESULT];
    job self = {local->graph,
                local->device,
                graph,
                &node,
                choice,
                {0},
                wk_local_shape(local->device, split, &node.shape)};
    for (int i = 0; i < node.operand_count; i++) self.operands[i] = operands[i];
    wk_part part = {add_node(&self), node.shape, *split, choice->partial};
    bool is_sum = wk_node_class(&node) != WK_REDUCTION || node.op == WK_OP_sum || node.op == WK_OP_dot;
    return part.partial && !is_sum ? reduce_again(local, &node, part) : part;
}
