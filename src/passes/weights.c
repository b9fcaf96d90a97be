/* Products and lookups whose weights may be quantized become the ops that read them so. A tied table has the
 * same view in both, and so one pack; so has a product with a weight's transpose.
 *
 * After simplification, a product also reads the bytes that its weight is dequantized from (kernels/affine),
 * which changes no bits. */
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
    const int64_t depth = weight->shape.sizes[rank - 2], width = weight->shape.sizes[rank - 1];
    const bool is_transposed = node->precision >= WK_INT8_TRANSPOSED;
    const int64_t columns = is_transposed ? depth : width, channels = is_transposed ? width : depth;
    const wk_precision precision =
        is_transposed ? node->precision - WK_INT8_TRANSPOSED + WK_INT8_WEIGHT : node->precision;
    const wk_format format = wk_choose_format(precision, columns, channels, false);
    if (format == WK_FORMAT_COUNT || !wk_dtype_is_float(weight->dtype)) return WK_NO_VALUE;
    wk_shape shape = {3, {rank == 3 ? weight->shape.sizes[0] : 1, columns, channels}};
    wk_map map = {.strides = {depth * width, is_transposed ? width : 1, is_transposed ? 1 : width}},
           located = map;
    /* Matrices that share a weight are one tall matrix. */
    if (wk_map_to_root(rewrite->from, node->operands[1], &shape, &located) && !located.strides[0])
        shape.sizes[0] = 1;
    wk_shape rows = {3, {shape.sizes[0], wk_shape_count(&node->shape) / shape.sizes[0] / width, depth}};
    wk_graph *graph = rewrite->to;
    wk_id source =
        wk_add_reshape(graph, wk_add_cast(graph, rewrite->renamed[node->operands[0]], WK_F32), &rows);
    return add_reader(graph, node, is_transposed ? WK_OP_quantized_input_grad : WK_OP_quantized_matmul,
                      source, add_weight(graph, rewrite->renamed[node->operands[1]], &shape, map), format);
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

/* A product whose weight is dequantized from bytes, as torchao's weight-only layers have it, reads those
 * bytes instead. The floats are then never stored, and the bits stay. */

/* Where the weight's elements, as [columns, groups, channels of a group], come from. */
typedef struct {
    wk_id value; /* no view; WK_NO_VALUE if no map leads there */
    wk_map map;
} origin;

typedef struct {
    const wk_graph *graph;
    wk_shape shape;
} matcher;

static origin rooted(const matcher *self, wk_id value, wk_map map) {
    return (origin){wk_map_to_root(self->graph, value, &self->shape, &map) ? wk_root(self->graph, value)
                                                                           : WK_NO_VALUE,
                    map};
}

static bool is_op(const matcher *self, origin at, wk_op op) {
    return at.value != WK_NO_VALUE && self->graph->nodes[at.value].op == op;
}

static origin operand_of(const matcher *self, origin at, int i) {
    const wk_node *node = &self->graph->nodes[at.value];
    wk_map map;
    if (!wk_operand_map(self->graph, node, i, &self->shape, &at.map, &map)) return (origin){WK_NO_VALUE, {0}};
    return rooted(self, node->operands[i], map);
}

static bool is_one_for_a_group(origin at) { return at.value != WK_NO_VALUE && !at.map.strides[2]; }

/* Finds the bytes of `byte` or `byte - zero point`, in f32. */
static bool match_difference(const matcher *self, origin at, origin *bytes, origin *points) {
    points->value = WK_NO_VALUE;
    if (is_op(self, at, WK_OP_sub)) {
        if (!is_one_for_a_group(*points = operand_of(self, at, 1))) return false;
        at = operand_of(self, at, 0);
    }
    if (!is_op(self, at, WK_OP_cast)) return false;
    *bytes = operand_of(self, at, 0);
    const int64_t *sizes = self->shape.sizes, *strides = bytes->map.strides;
    return bytes->value != WK_NO_VALUE && self->graph->nodes[bytes->value].dtype == WK_I8 &&
           (sizes[1] == 1 || strides[1] == sizes[2] * strides[2]);
}

static wk_id add_grid(wk_rewrite *rewrite, const matcher *self, origin at, double otherwise) {
    const wk_shape shape = {2, {self->shape.sizes[0], self->shape.sizes[1]}};
    if (at.value == WK_NO_VALUE) return wk_graph_add_constant(rewrite->to, WK_F32, &shape, otherwise);
    return wk_graph_add_view(rewrite->to, rewrite->renamed[at.value], &shape, &at.map);
}

typedef struct {
    matcher matcher;
    origin bytes, scales, points;
} affine_weight;

static bool match(const wk_graph *graph, const wk_node *product, affine_weight *found) {
    if (product->op != WK_OP_matmul || product->precision != WK_FULL_PRECISION || product->shape.rank != 2)
        return false;
    const wk_node *weight = &graph->nodes[product->operands[1]],
                  *root = &graph->nodes[wk_root(graph, product->operands[1])];
    if (weight->dtype != WK_F32 || (root->op != WK_OP_mul && root->op != WK_OP_cast) || !root->shape.rank)
        return false;
    const int64_t channels = weight->shape.sizes[0], columns = weight->shape.sizes[1];
    const int64_t group = root->op == WK_OP_mul ? root->shape.sizes[root->shape.rank - 1] : channels;
    if (!group || group % 4 || channels % group) return false;
    const matcher *self = &found->matcher;
    found->matcher = (matcher){graph, {3, {columns, channels / group, group}}};
    const origin whole =
        rooted(self, product->operands[1], (wk_map){.strides = {1, group * columns, columns}});
    found->scales.value = WK_NO_VALUE;
    if (!is_op(self, whole, WK_OP_mul)) return match_difference(self, whole, &found->bytes, &found->points);
    for (int i = 0; i < 2; i++)
        if (is_one_for_a_group(found->scales = operand_of(self, whole, 1 - i)) &&
            match_difference(self, operand_of(self, whole, i), &found->bytes, &found->points))
            return true;
    return false;
}

static wk_id add_product(wk_rewrite *rewrite, const wk_node *old, const affine_weight *weight) {
    const int64_t *sizes = weight->matcher.shape.sizes;
    const wk_map *map = &weight->bytes.map;
    const wk_id operands[] = {
        rewrite->renamed[old->operands[0]],
        wk_graph_add_view(rewrite->to, rewrite->renamed[weight->bytes.value],
                          &(wk_shape){2, {sizes[0], sizes[1] * sizes[2]}},
                          &(wk_map){.offset = map->offset, .strides = {map->strides[0], map->strides[2]}}),
        add_grid(rewrite, &weight->matcher, weight->scales, 1),
        add_grid(rewrite, &weight->matcher, weight->points, 0)};
    const wk_id id = wk_graph_add(rewrite->to, WK_OP_affine_matmul, 4, operands, 1,
                                  &(int64_t){weight->scales.value != WK_NO_VALUE});
    rewrite->to->nodes[id].origin = old->origin;
    rewrite->to->nodes[id].source = old->source;
    return id;
}

const wk_graph *wk_fuse_dequantizing(const wk_graph *graph, wk_arena *arena) {
    affine_weight weight;
    wk_id first = 0;
    while (first < graph->node_count && !match(graph, &graph->nodes[first], &weight)) first++;
    if (first == graph->node_count) return graph;
    wk_rewrite rewrite = wk_rewrite_start(graph, arena);
    for (wk_id id = 0; id < graph->node_count; id++) {
        if (match(graph, &graph->nodes[id], &weight))
            rewrite.renamed[id] = add_product(&rewrite, &graph->nodes[id], &weight);
        else
            wk_rewrite_keep(&rewrite, id);
    }
    return wk_drop_dead(wk_rewrite_finish(&rewrite), arena);
}
