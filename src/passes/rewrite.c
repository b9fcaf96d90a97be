#include "passes/rewrite.h"

wk_rewrite wk_rewrite_start(const wk_graph *from, wk_arena *arena) {
    wk_graph *to = wk_graph_like(from, arena);
    to->node_capacity = from->node_count + from->node_count / 8 + 1;
    to->nodes = WK_NEW(arena, wk_node, to->node_capacity);
    return (wk_rewrite){from, to, WK_NEW(arena, wk_id, from->node_count)};
}

wk_id wk_rewrite_keep(wk_rewrite *rewrite, wk_id id) {
    rewrite->renamed[id] = wk_graph_import_from(rewrite->to, rewrite->from, id, rewrite->renamed);
    return rewrite->renamed[id];
}

wk_graph *wk_rewrite_finish(wk_rewrite *rewrite) {
    for (int i = 0; i < rewrite->from->output_count; i++) {
        wk_graph_output output = rewrite->from->outputs[i];
        output.value = rewrite->renamed[output.value];
        wk_graph_add_output(rewrite->to, &output);
    }
    return rewrite->to;
}

int *wk_count_uses(const wk_graph *graph, wk_arena *arena) {
    int *uses = WK_NEW(arena, int, graph->node_count);
    for (wk_id id = 0; id < graph->node_count; id++)
        for (int i = 0; i < graph->nodes[id].operand_count; i++) uses[graph->nodes[id].operands[i]]++;
    for (int i = 0; i < graph->output_count; i++) uses[graph->outputs[i].value]++;
    return uses;
}

void wk_mark_ancestors(const wk_graph *graph, bool *marked) {
    for (wk_id id = graph->node_count; id-- > 0;)
        for (int i = 0; marked[id] && i < graph->nodes[id].operand_count; i++)
            marked[graph->nodes[id].operands[i]] = true;
}

wk_id wk_root(const wk_graph *graph, wk_id id) {
    while (graph->nodes[id].op == WK_OP_view) id = graph->nodes[id].operands[0];
    return id;
}

bool wk_map_to_root(const wk_graph *graph, wk_id id, const wk_shape *shape, wk_map *map) {
    for (const wk_node *node = &graph->nodes[id]; node->op == WK_OP_view;
         node = &graph->nodes[node->operands[0]]) {
        wk_map view = wk_node_map(node);
        if (!wk_map_compose(shape, map, &node->shape, &view, map)) return false;
    }
    return true;
}

bool wk_is_reshape(const wk_graph *graph, const wk_node *node) {
    if (node->op != WK_OP_view) return false;
    wk_map map = wk_node_map(node), row_major = wk_map_row_major(&node->shape);
    return wk_shape_count(&node->shape) == wk_shape_count(&graph->nodes[node->operands[0]].shape) &&
           wk_map_equal(&node->shape, &map, &row_major);
}

wk_map wk_order_dimensions(const wk_shape *shape, const wk_map *dense, wk_shape *ordered) {
    const wk_map row_major = wk_map_row_major(shape);
    wk_map permutation = {0};
    *ordered = (wk_shape){0};
    for (int64_t remaining = wk_shape_count(shape); remaining > 1; ordered->rank++) {
        int d = 0;
        while (shape->sizes[d] == 1 || dense->strides[d] * shape->sizes[d] != remaining) d++;
        ordered->sizes[ordered->rank] = shape->sizes[d];
        permutation.strides[ordered->rank] = row_major.strides[d];
        remaining = dense->strides[d];
    }
    return permutation;
}

wk_id wk_add_reshape(wk_graph *graph, wk_id value, const wk_shape *shape) {
    if (wk_shape_equal(&graph->nodes[value].shape, shape)) return value;
    wk_map row_major = wk_map_row_major(shape);
    return wk_graph_add_view(graph, value, shape, &row_major);
}

wk_id wk_add_cast(wk_graph *graph, wk_id value, wk_dtype dtype) {
    if (graph->nodes[value].dtype == dtype) return value;
    return wk_graph_add(graph, WK_OP_cast, 1, &value, 1, (int64_t[]){dtype});
}

wk_shape wk_node_space(const wk_graph *graph, const wk_node *node) {
    if (node->op == WK_OP_update) return graph->nodes[node->operands[1]].shape;
    wk_shape space = node->shape;
    for (int i = 0; wk_node_class(node) == WK_REDUCTION && i < node->operand_count; i++) {
        const wk_shape *operand = &graph->nodes[node->operands[i]].shape;
        for (int d = 0; d < operand->rank; d++)
            if (operand->sizes[d] != 1) space.sizes[space.rank - operand->rank + d] = operand->sizes[d];
    }
    return space;
}

bool wk_operand_map(const wk_graph *graph, const wk_node *node, int i, const wk_shape *shape,
                    const wk_map *map, wk_map *result) {
    wk_shape space = wk_node_space(graph, node);
    wk_map broadcast = wk_map_broadcast(&space, &graph->nodes[node->operands[i]].shape);
    return wk_map_compose(shape, map, &space, &broadcast, result);
}

bool wk_is_slab(const wk_graph *graph, const wk_node *node, int *dimension, int64_t *start) {
    if (node->op != WK_OP_update) return false;
    const wk_shape *source = &graph->nodes[node->operands[1]].shape;
    int narrower = 0;
    for (int d = 0; source->rank == node->shape.rank && d < source->rank; d++)
        if (source->sizes[d] != node->shape.sizes[d]) narrower++, *dimension = d;
    if (narrower != 1) return false;
    wk_map map = wk_node_map(node), slab = wk_map_row_major(&node->shape);
    *start = map.offset / slab.strides[*dimension];
    slab.offset = *start * slab.strides[*dimension];
    return *start + source->sizes[*dimension] <= node->shape.sizes[*dimension] &&
           wk_map_equal(source, &map, &slab);
}
