/* Products and lookups whose weights may be quantized become the ops that read them so. A tied table has the
 * same view in both, and so one pack. */
#include "ir/formats.h"
#include "passes/passes.h"
#include "passes/rewrite.h"

static bool allows_format(const wk_node *node) { return node->precision >= WK_INT8_WEIGHT; }

/* The weight as [batch, columns, channels], by `map`. Halves need not be widened first. */
static wk_id add_weight(wk_graph *graph, wk_id value, const wk_shape *shape, wk_map map) {
    for (wk_map located = map; wk_map_to_root(graph, value, shape, &located);) {
        const wk_node *root = &graph->nodes[value = wk_root(graph, value)];
        map = located;
        if (root->op != WK_OP_cast || root->dtype != WK_F32) break;
        wk_dtype narrow = graph->nodes[root->operands[0]].dtype;
        if (narrow != WK_F16 && narrow != WK_BF16) break;
        value = root->operands[0];
    }
    if (shape->sizes[0] == 1) map.strides[0] = 0;
    return wk_graph_add_view(graph, value, shape, &map);
}

static wk_id add_reader(wk_graph *graph, const wk_node *old, wk_op op, wk_id first, wk_id weight,
                        wk_format format) {
    const int64_t *sizes = graph->nodes[weight].shape.sizes, attributes[] = {format, sizes[1], sizes[2]};
    wk_id id = wk_graph_add(graph, op, 2, (wk_id[]){first, weight}, WK_WEIGHT_ATTRIBUTES, attributes);
    graph->nodes[id].origin = old->origin;
    graph->nodes[id].source = old->source;
    return wk_add_reshape(graph, wk_add_cast(graph, id, old->dtype), &old->shape);
}

static wk_id rewrite_product(wk_rewrite *rewrite, const wk_node *node) {
    const wk_node *weight = &rewrite->from->nodes[node->operands[1]];
    const int rank = node->shape.rank;
    const int64_t channels = weight->shape.sizes[rank - 2], columns = weight->shape.sizes[rank - 1];
    const wk_format format = wk_choose_format(node->precision, columns, channels, false);
    if (format == WK_FORMAT_COUNT || !wk_dtype_is_float(weight->dtype)) return WK_NO_VALUE;
    wk_shape shape = {3, {rank == 3 ? weight->shape.sizes[0] : 1, columns, channels}};
    wk_map map = {.strides = {columns * channels, 1, columns}}, located = map;
    /* Matrices that share a weight are one tall matrix. */
    if (wk_map_to_root(rewrite->from, node->operands[1], &shape, &located) && !located.strides[0])
        shape.sizes[0] = 1;
    wk_shape rows = {3, {shape.sizes[0], wk_shape_count(&node->shape) / shape.sizes[0] / columns, channels}};
    wk_graph *graph = rewrite->to;
    wk_id source =
        wk_add_reshape(graph, wk_add_cast(graph, rewrite->renamed[node->operands[0]], WK_F32), &rows);
    return add_reader(graph, node, WK_OP_quantized_matmul, source,
                      add_weight(graph, rewrite->renamed[node->operands[1]], &shape, map), format);
}

/* The numbers of the rows, if the gather takes whole rows of a matrix. */
static wk_id rows_taken(const wk_graph *graph, const wk_node *gather) {
    const wk_shape *table = &graph->nodes[gather->operands[0]].shape, *shape = &gather->shape;
    if (table->rank != 2 || !shape->rank || shape->sizes[shape->rank - 1] != table->sizes[1])
        return WK_NO_VALUE;
    wk_map map = wk_node_map(gather), along_rows = {0};
    along_rows.strides[shape->rank - 1] = 1;
    const wk_node *shift = &graph->nodes[gather->operands[1]];
    if (!wk_map_equal(shape, &map, &along_rows) ||
        (shift->shape.rank && shift->shape.sizes[shift->shape.rank - 1] != 1) ||
        wk_shape_count(&shift->shape) * table->sizes[1] != wk_shape_count(shape))
        return WK_NO_VALUE;
    while (wk_is_reshape(graph, shift)) shift = &graph->nodes[shift->operands[0]];
    bool is_scaled = shift->op == WK_OP_mul &&
                     wk_is_number(&graph->nodes[shift->operands[1]], (double)table->sizes[1]) &&
                     wk_shape_equal(&graph->nodes[shift->operands[0]].shape, &shift->shape);
    return is_scaled ? shift->operands[0] : WK_NO_VALUE;
}

static wk_id rewrite_lookup(wk_rewrite *rewrite, const wk_node *node) {
    const wk_id rows = rows_taken(rewrite->from, node);
    if (rows == WK_NO_VALUE || !wk_dtype_is_float(node->dtype) || node->dtype == WK_F64) return WK_NO_VALUE;
    const int64_t *sizes = rewrite->from->nodes[node->operands[0]].shape.sizes;
    const wk_format format = wk_choose_format(node->precision, sizes[0], sizes[1], true);
    if (format == WK_FORMAT_COUNT) return WK_NO_VALUE;
    wk_graph *graph = rewrite->to;
    wk_shape shape = {3, {1, sizes[0], sizes[1]}}, list = {1, {wk_shape_count(&node->shape) / sizes[1]}};
    wk_id index = wk_add_reshape(graph, rewrite->renamed[rows], &list);
    return add_reader(
        graph, node, WK_OP_dequantize, index,
        add_weight(graph, rewrite->renamed[node->operands[0]], &shape, wk_map_row_major(&shape)), format);
}

/* A convolution keeps its op, and its kernel asks for the pack. */
static void keep(wk_rewrite *rewrite, wk_id id) {
    const wk_node *node = &rewrite->from->nodes[id];
    const wk_id kept = wk_rewrite_keep(rewrite, id);
    if (node->precision == WK_INT8_OPERANDS &&
        !(node->op == WK_OP_conv &&
          wk_filter_gains(rewrite->from->nodes[node->operands[1]].shape.sizes, node->attributes)))
        rewrite->to->nodes[kept].precision = WK_FULL_PRECISION;
}

const wk_graph *wk_quantize_weights(const wk_graph *graph, wk_arena *arena) {
    bool has_any = false;
    for (wk_id id = 0; id < graph->node_count; id++) has_any |= allows_format(&graph->nodes[id]);
    if (!has_any) return graph;
    wk_rewrite rewrite = wk_rewrite_start(graph, arena);
    for (wk_id id = 0; id < graph->node_count; id++) {
        const wk_node *node = &graph->nodes[id];
        wk_id *made = &rewrite.renamed[id];
        *made = !allows_format(node)       ? WK_NO_VALUE
                : node->op == WK_OP_matmul ? rewrite_product(&rewrite, node)
                : node->op == WK_OP_gather ? rewrite_lookup(&rewrite, node)
                                           : WK_NO_VALUE;
        if (*made == WK_NO_VALUE) keep(&rewrite, id);
    }
    return wk_drop_dead(wk_rewrite_finish(&rewrite), arena);
}
