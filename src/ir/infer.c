#include "base/numbers.h"
#include "ir/formula.h"
#include "ir/target.h"
#include "ir/typing.h"
#include <inttypes.h>

/* Far more than any memory, and small enough that sums of positions and byte counts cannot overflow. */
#define MAX_ELEMENTS ((int64_t)1 << 48)

static wk_status check_size(const wk_typing *typing) {
    const wk_shape *shape = &typing->node->shape;
    int64_t count = 1;
    for (int d = 0; d < shape->rank; d++) {
        if (shape->sizes[d] < 0)
            return wk_fail(typing->error, WK_BAD_SHAPE, "%s: %s has a negative size", typing->name,
                           wk_shape_text(shape).text);
        if (__builtin_mul_overflow(count, wk_max(shape->sizes[d], 1), &count) || count > MAX_ELEMENTS)
            return wk_fail(typing->error, WK_BAD_SHAPE, "%s: %s has too many elements", typing->name,
                           wk_shape_text(shape).text);
    }
    return WK_OK;
}

/* Takes the shape from the attributes, of which `skipped` come first and `per_dimension` describe each. */
static wk_status read_shape(const wk_typing *typing, int skipped, int per_dimension) {
    wk_node *node = typing->node;
    int rank = (int)wk_max(node->attribute_count - skipped, 0) / per_dimension;
    WK_TRY(wk_expect_attributes(typing, skipped + rank * per_dimension));
    if (rank > WK_MAX_RANK)
        return wk_fail(typing->error, WK_BAD_SHAPE, "%s: %d dimensions are more than %d", typing->name, rank,
                       WK_MAX_RANK);
    node->shape.rank = rank;
    for (int d = 0; d < rank; d++) node->shape.sizes[d] = node->attributes[skipped + d];
    return check_size(typing);
}

static wk_status read_dtype(const wk_typing *typing, int attribute) {
    int64_t code = typing->node->attributes[attribute];
    if (code < 0 || code >= WK_DTYPE_COUNT)
        return wk_fail(typing->error, WK_BAD_DTYPE, "%s: %" PRId64 " is no dtype", typing->name, code);
    typing->node->dtype = (wk_dtype)code;
    return WK_OK;
}

static bool map_is_bounded(const wk_shape *shape, const wk_map *map) {
    for (int d = 0; d < shape->rank; d++) {
        int64_t bound = MAX_ELEMENTS / wk_max(shape->sizes[d] - 1, 1);
        if (map->strides[d] > bound || map->strides[d] < -bound) return false;
    }
    return map->offset <= MAX_ELEMENTS && map->offset >= -MAX_ELEMENTS;
}

/* Checks the node's map over `shape`; its positions must lie in `table`, if that is given. */
static wk_status check_map(const wk_typing *typing, const wk_shape *shape, const wk_shape *table) {
    wk_map map = wk_node_map(typing->node);
    if (!map_is_bounded(shape, &map))
        return wk_fail(typing->error, WK_BAD_SHAPE, "%s: a stride or the offset is too large", typing->name);
    if (!table || wk_shape_count(shape) == 0) return WK_OK;
    int64_t lowest, highest;
    wk_map_range(shape, &map, &lowest, &highest);
    if (lowest >= 0 && highest < wk_shape_count(table)) return WK_OK;
    return wk_fail(typing->error, WK_BAD_SHAPE,
                   "%s: %s spans positions %" PRId64 " to %" PRId64 ", outside %s", typing->name,
                   wk_shape_text(shape).text, lowest, highest, wk_shape_text(table).text);
}

static wk_status broadcast_into(const wk_typing *typing, wk_shape *shape, const wk_shape *other) {
    wk_shape joined = shape->rank >= other->rank ? *shape : *other;
    const wk_shape *shorter = shape->rank >= other->rank ? other : shape;
    for (int d = 0; d < shorter->rank; d++) {
        int64_t *size = &joined.sizes[joined.rank - shorter->rank + d];
        if (*size == 1) *size = shorter->sizes[d];
        if (shorter->sizes[d] != 1 && shorter->sizes[d] != *size)
            return wk_fail(typing->error, WK_BAD_SHAPE, "%s: %s and %s do not broadcast", typing->name,
                           wk_shape_text(shape).text, wk_shape_text(other).text);
    }
    *shape = joined;
    return WK_OK;
}

static wk_status check_index(const wk_typing *typing, const wk_node *index, const wk_shape *shape) {
    wk_shape joined = *shape;
    WK_TRY(broadcast_into(typing, &joined, &index->shape));
    if (wk_shape_equal(&joined, shape)) return WK_OK;
    return wk_fail(typing->error, WK_BAD_SHAPE, "%s: the index %s does not broadcast to %s", typing->name,
                   wk_shape_text(&index->shape).text, wk_shape_text(shape).text);
}

static wk_status infer_source(const wk_typing *typing) {
    const wk_node *node = typing->node;
    if (node->op == WK_OP_iota) {
        typing->node->dtype = WK_I64;
        return read_shape(typing, 0, 1);
    }
    WK_TRY(read_shape(typing, node->op == WK_OP_constant ? 2 : 1, node->op == WK_OP_input ? 2 : 1));
    if (node->op == WK_OP_input) WK_TRY(check_map(typing, &node->shape, NULL));
    return read_dtype(typing, 0);
}

static wk_status infer_read(const wk_typing *typing) {
    const wk_shape *shape = &typing->node->shape;
    WK_TRY(wk_unify_dtypes(typing, 1u << 1, WK_I64));
    WK_TRY(read_shape(typing, 1, 2));
    if (typing->node->op == WK_OP_view) return check_map(typing, shape, &typing->operands[0]->shape);
    WK_TRY(check_map(typing, shape, NULL));
    return check_index(typing, typing->operands[1], shape);
}

static wk_status infer_write(const wk_typing *typing) {
    wk_node *node = typing->node;
    const wk_shape *source = &typing->operands[1]->shape;
    node->shape = typing->operands[0]->shape;
    WK_TRY(wk_unify_dtypes(typing, 1u << 2, WK_I64));
    WK_TRY(wk_expect_attributes(typing, source->rank + (node->op == WK_OP_scatter ? 2 : 1)));
    WK_TRY(check_map(typing, source, node->op == WK_OP_update ? &node->shape : NULL));
    if (node->op == WK_OP_update) return WK_OK;
    int64_t combination = node->attributes[0];
    if (combination < 0 || combination > 4)
        return wk_fail(typing->error, WK_BAD_ARGUMENT, "scatter: %" PRId64 " is no combination", combination);
    if (combination && !(wk_ops[combination == 1 ? WK_OP_eq : WK_OP_mul].dtypes >> node->dtype & 1))
        return wk_fail(typing->error, WK_BAD_DTYPE, "scatter: cannot accumulate %s",
                       wk_dtype_name(node->dtype));
    return check_index(typing, typing->operands[2], source);
}

wk_status wk_infer_indexing(const wk_typing *typing) {
    return typing->node->op == WK_OP_gather ? infer_read(typing) : infer_write(typing);
}

static wk_status broadcast_operands(const wk_typing *typing) {
    for (int i = 0; i < typing->node->operand_count; i++)
        WK_TRY(broadcast_into(typing, &typing->node->shape, &typing->operands[i]->shape));
    return check_size(typing);
}

static wk_status infer_pointwise(const wk_typing *typing) {
    wk_node *node = typing->node;
    if (node->op == WK_OP_philox)
        WK_TRY(wk_unify_dtypes(typing, 3, WK_I64));
    else
        WK_TRY(wk_unify_dtypes(typing,
                               node->op == WK_OP_select    ? 1
                               : node->op == WK_OP_require ? 2
                                                           : 0,
                               WK_BOOL));
    WK_TRY(wk_expect_attributes(typing, node->op == WK_OP_cast || node->op == WK_OP_require));
    if (node->op == WK_OP_cast) WK_TRY(read_dtype(typing, 0));
    if (node->op == WK_OP_philox) node->dtype = WK_I32;
    if (wk_ops[node->op].flags & WK_COMPARES) node->dtype = WK_BOOL;
    return broadcast_operands(typing);
}

static wk_status infer_reduction(const wk_typing *typing) {
    wk_node *node = typing->node;
    WK_TRY(wk_unify_dtypes(typing, 0, 0));
    wk_dtype operand = node->dtype;
    bool is_extremum = node->op == WK_OP_amax || node->op == WK_OP_amin;
    WK_TRY(wk_expect_attributes(typing, 2));
    WK_TRY(read_dtype(typing, 1));
    if (node->dtype != operand &&
        (is_extremum || node->dtype != (wk_dtype_is_float(operand) ? WK_F64 : WK_I64)))
        return wk_fail(typing->error, WK_BAD_DTYPE, "%s: of %s cannot give %s", typing->name,
                       wk_dtype_name(operand), wk_dtype_name(node->dtype));
    WK_TRY(broadcast_operands(typing));
    if ((uint64_t)node->attributes[0] >> node->shape.rank)
        return wk_fail(typing->error, WK_BAD_SHAPE, "%s: %s lacks one of the axes", typing->name,
                       wk_shape_text(&node->shape).text);
    for (int d = 0; d < node->shape.rank; d++) {
        if (!(node->attributes[0] >> d & 1)) continue;
        if (is_extremum && node->shape.sizes[d] == 0)
            return wk_fail(typing->error, WK_BAD_SHAPE, "%s: axis %d is empty", typing->name, d);
        node->shape.sizes[d] = 1;
    }
    return WK_OK;
}

static wk_status infer_result(const wk_graph *graph, const wk_typing *typing) {
    wk_node *node = typing->node, kernel = *typing->operands[0];
    WK_TRY(wk_expect_attributes(typing, 1));
    if (node->attributes[0] < 1 || node->attributes[0] >= wk_result_count(kernel.op))
        return wk_fail(typing->error, WK_BAD_ARGUMENT, "result: %s has no further result %" PRId64,
                       wk_ops[kernel.op].name, node->attributes[0]);
    wk_typing again = {&kernel, {0}, (int)node->attributes[0], wk_ops[kernel.op].name, typing->error};
    for (int i = 0; i < kernel.operand_count; i++) again.operands[i] = &graph->nodes[kernel.operands[i]];
    WK_TRY(wk_family_of(graph->backend, kernel.op)->infer(&again));
    node->dtype = kernel.dtype;
    node->shape = kernel.shape;
    return WK_OK;
}

static wk_status infer_by_class(const wk_graph *graph, const wk_typing *typing) {
    switch (wk_node_class(typing->node)) {
    case WK_SOURCE: return infer_source(typing);
    case WK_VIEW: return infer_read(typing);
    case WK_UPDATE: return infer_write(typing);
    case WK_POINTWISE: return infer_pointwise(typing);
    case WK_REDUCTION: return infer_reduction(typing);
    case WK_KERNEL: break;
    }
    wk_op op = typing->node->op;
    if (op == WK_OP_result) return infer_result(graph, typing);
    if (op != WK_OP_shard && op != WK_OP_pack) return wk_family_of(graph->backend, op)->infer(typing);
    typing->node->dtype = typing->operands[0]->dtype;
    typing->node->shape = typing->operands[0]->shape;
    return wk_expect_attributes(typing, op == WK_OP_pack ? WK_PACK_ATTRIBUTES : 1);
}

wk_status wk_infer(const wk_graph *graph, wk_node *node, wk_error *error) {
    wk_typing typing = {.node = node, .name = wk_ops[node->op].name, .error = error};
    int expected =
        wk_epilogue_operand(node, WK_EPILOGUE_END) + (node->formula ? node->formula->operand_count : 0);
    if (node->operand_count != expected)
        return wk_fail(error, WK_BAD_ARGUMENT, "%s: takes %d operands, not %d", typing.name, expected,
                       node->operand_count);
    for (int i = 0; i < node->operand_count; i++) {
        if (node->operands[i] < 0 || node->operands[i] >= graph->node_count)
            return wk_fail(error, WK_BAD_ARGUMENT, "%s: operand %d is no value of this graph", typing.name,
                           i);
        typing.operands[i] = &graph->nodes[node->operands[i]];
    }
    node->shape = (wk_shape){0};
    WK_TRY(infer_by_class(graph, &typing));
    return check_size(&typing);
}

static wk_status check_layout(const wk_shape *shape, const wk_map *layout, wk_error *error) {
    bool is_valid = layout->offset == 0 && map_is_bounded(shape, layout);
    for (int d = 0; d < shape->rank; d++) is_valid = is_valid && layout->strides[d] >= 0;
    if (is_valid) return WK_OK;
    return wk_fail(error, WK_BAD_SHAPE, "output: a stride for %s is negative or too large",
                   wk_shape_text(shape).text);
}

wk_status wk_check_output(const wk_graph *graph, const wk_graph_output *output, wk_error *error) {
    if (output->value < 0 || output->value >= graph->node_count)
        return wk_fail(error, WK_BAD_ARGUMENT, "output: %d is no value of this graph", output->value);
    const wk_node *node = &graph->nodes[output->value];
    if (output->placement == WK_GIVEN_LAYOUT) return check_layout(&node->shape, &output->layout, error);
    if (output->placement != WK_INTO_INPUT) return WK_OK;
    if (output->input < 0 || output->input >= graph->input_count)
        return wk_fail(error, WK_BAD_ARGUMENT, "output: there is no input %d", output->input);
    const wk_node *input = &graph->nodes[graph->inputs[output->input]];
    wk_map layout = wk_node_map(input);
    WK_TRY(check_layout(&input->shape, &layout, error));
    if (input->dtype == node->dtype && wk_shape_equal(&input->shape, &node->shape)) return WK_OK;
    return wk_fail(error, WK_BAD_SHAPE, "output: %s%s does not fit into the input %s%s",
                   wk_dtype_name(node->dtype), wk_shape_text(&node->shape).text, wk_dtype_name(input->dtype),
                   wk_shape_text(&input->shape).text);
}

wk_status wk_verify(const wk_graph *graph, wk_error *error) {
    wk_graph earlier = *graph;
    for (wk_id id = 0; id < graph->node_count; id++) {
        const wk_node *node = &graph->nodes[id];
        wk_node retyped = *node;
        earlier.node_count = id;
        WK_TRY(wk_infer(&earlier, &retyped, error));
        if (retyped.dtype != node->dtype || !wk_shape_equal(&retyped.shape, &node->shape))
            return wk_fail(error, WK_INTERNAL, "%s %%%d: its type does not follow from its operands",
                           wk_ops[node->op].name, id);
    }
    for (int i = 0; i < graph->output_count; i++) WK_TRY(wk_check_output(graph, &graph->outputs[i], error));
    return WK_OK;
}
