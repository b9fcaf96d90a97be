#include "ir/graph.h"
#include "base/error.h"
#include "ir/typing.h"
#include <string.h>

wk_graph *wk_graph_like(const wk_graph *other, wk_arena *arena) {
    return WK_KEEP(arena, wk_graph, {.arena = arena, .backend = other->backend});
}

/* Where the graph is the compiler's own, a bad node is a fault in a pass. */
static wk_id failed(wk_graph *graph) {
    if (graph->arena->escape) {
        graph->error.status = WK_INTERNAL;
        wk_arena_escape(graph->arena, &graph->error);
    }
    return WK_NO_VALUE;
}

static void *allocate(wk_graph *graph, size_t bytes) {
    void *block = wk_arena_alloc(graph->arena, bytes);
    if (!block) wk_fail(&graph->error, WK_NO_MEMORY, "out of memory while building a graph");
    return block;
}

/* Makes room for one more item in the array that `field` points to. */
static bool reserve(wk_graph *graph, void *field, size_t item_size, int count, int *capacity) {
    if (count < *capacity) return true;
    int grown = count ? 2 * count : 4;
    void *old, *items = allocate(graph, item_size * (size_t)grown);
    if (!items) return false;
    memcpy((void *)&old, field, sizeof old);
    if (count) memcpy(items, old, item_size * (size_t)count);
    memcpy(field, (void *)&items, sizeof items);
    *capacity = grown;
    return true;
}

/* The copy points to the node's own attributes. */
static wk_id append_sharing(wk_graph *graph, const wk_node *node, const wk_id *renamed) {
    bool is_input = node->op == WK_OP_input;
    if (graph->node_count >= WK_MAX_NODES && !graph->arena->escape) {
        wk_fail(&graph->error, WK_BAD_ARGUMENT, "a graph holds at most %d values; split it", WK_MAX_NODES);
        return WK_NO_VALUE;
    }
    if (!reserve(graph, (void *)&graph->nodes, sizeof *node, graph->node_count, &graph->node_capacity) ||
        (is_input &&
         !reserve(graph, (void *)&graph->inputs, sizeof(wk_id), graph->input_count, &graph->input_capacity)))
        return WK_NO_VALUE;
    if (is_input) graph->inputs[graph->input_count++] = graph->node_count;
    wk_node *copy = &graph->nodes[graph->node_count];
    *copy = *node;
    for (int i = 0; renamed && i < node->operand_count; i++) copy->operands[i] = renamed[node->operands[i]];
    return graph->node_count++;
}

wk_id wk_graph_import(wk_graph *graph, const wk_node *node, const wk_id *renamed) {
    int64_t *attributes = allocate(graph, sizeof(int64_t) * (size_t)node->attribute_count);
    wk_id id = attributes ? append_sharing(graph, node, renamed) : WK_NO_VALUE;
    if (id == WK_NO_VALUE) return id;
    for (int i = 0; i < node->attribute_count; i++) attributes[i] = node->attributes[i];
    graph->nodes[id].attributes = attributes;
    return id;
}

wk_id wk_graph_import_from(wk_graph *graph, const wk_graph *from, wk_id id, const wk_id *renamed) {
    return (from->arena == graph->arena ? append_sharing : wk_graph_import)(graph, &from->nodes[id], renamed);
}

wk_id wk_graph_add(wk_graph *graph, wk_op op, int operand_count, const wk_id *operands, int attribute_count,
                   const int64_t *attributes) {
    if ((unsigned)op >= WK_OP_COUNT) {
        wk_fail(&graph->error, WK_BAD_ARGUMENT, "%d is no op", (int)op);
        return failed(graph);
    }
    wk_node node = {.op = op,
                    .operand_count = operand_count,
                    .attribute_count = attribute_count,
                    .attributes = attributes,
                    .origin = graph->node_count};
    for (int i = 0; i < operand_count && i < WK_MAX_OPERANDS; i++) node.operands[i] = operands[i];
    if (wk_infer(graph, &node, &graph->error) != WK_OK) return failed(graph);
    node.source = graph->source || !operand_count ? graph->source : graph->nodes[operands[0]].source;
    return wk_graph_import(graph, &node, NULL);
}

wk_id wk_graph_add_mapped(wk_graph *graph, wk_op op, const wk_id *operands, int64_t first,
                          const wk_shape *shape, const wk_map *map) {
    int64_t attributes[WK_MAX_ATTRIBUTES] = {first};
    int count = op == WK_OP_input || op == WK_OP_scatter;
    if (op != WK_OP_input) attributes[count++] = map->offset;
    for (int d = 0; op != WK_OP_update && op != WK_OP_scatter && d < shape->rank; d++)
        attributes[count++] = shape->sizes[d];
    for (int d = 0; d < shape->rank; d++) attributes[count++] = map->strides[d];
    return wk_graph_add(graph, op, wk_ops[op].operand_count, operands, count, attributes);
}

wk_id wk_graph_add_input(wk_graph *graph, wk_dtype dtype, const wk_shape *shape, const int64_t *strides) {
    wk_map map = {0};
    for (int d = 0; d < shape->rank; d++) map.strides[d] = strides[d];
    return wk_graph_add_mapped(graph, WK_OP_input, NULL, dtype, shape, &map);
}

wk_id wk_graph_add_view(wk_graph *graph, wk_id value, const wk_shape *shape, const wk_map *map) {
    return wk_graph_add_mapped(graph, WK_OP_view, &value, 0, shape, map);
}

wk_id wk_graph_add_update(wk_graph *graph, wk_id base, wk_id source, const wk_map *map) {
    wk_shape shape = source >= 0 && source < graph->node_count ? graph->nodes[source].shape : (wk_shape){0};
    return wk_graph_add_mapped(graph, WK_OP_update, (wk_id[]){base, source}, 0, &shape, map);
}

wk_id wk_graph_add_filling(wk_graph *graph, wk_op op, wk_dtype dtype, const wk_shape *shape, int64_t bits) {
    int64_t attributes[2 + WK_MAX_RANK] = {dtype, bits};
    int leading = op == WK_OP_constant ? 2 : 1;
    memcpy(attributes + leading, shape->sizes, sizeof shape->sizes);
    return wk_graph_add(graph, op, 0, NULL, leading + shape->rank, attributes);
}

wk_id wk_graph_add_constant(wk_graph *graph, wk_dtype dtype, const wk_shape *shape, double value) {
    int64_t bits;
    memcpy(&bits, &value, sizeof value);
    return wk_graph_add_filling(graph, WK_OP_constant, dtype, shape,
                                wk_dtype_is_float(dtype) ? bits : (int64_t)value);
}

static bool claim_input(wk_graph *graph, int input) {
    if (input >= graph->written_count) {
        int count = 2 * graph->input_count;
        bool *grown = allocate(graph, (size_t)count);
        if (!grown) return false;
        if (graph->written_count) memcpy(grown, graph->is_written, (size_t)graph->written_count);
        graph->is_written = grown;
        graph->written_count = count;
    }
    bool is_free = !graph->is_written[input];
    if (!is_free) wk_fail(&graph->error, WK_BAD_ARGUMENT, "output: input %d is already written", input);
    graph->is_written[input] = true;
    return is_free;
}

wk_status wk_graph_add_output(wk_graph *graph, const wk_graph_output *output) {
    if (wk_check_output(graph, output, &graph->error) != WK_OK ||
        !reserve(graph, (void *)&graph->outputs, sizeof *output, graph->output_count,
                 &graph->output_capacity) ||
        (output->placement == WK_INTO_INPUT && !claim_input(graph, output->input))) {
        failed(graph);
        return graph->error.status;
    }
    graph->outputs[graph->output_count++] = *output;
    return WK_OK;
}

static wk_status check_argument(wk_graph *graph, wk_id argument, const wk_node *parameter) {
    if (argument < 0 || argument >= graph->node_count)
        return wk_fail(&graph->error, WK_BAD_ARGUMENT, "inline: %d is no value of this graph", argument);
    const wk_node *node = &graph->nodes[argument];
    if (node->dtype == parameter->dtype && wk_shape_equal(&node->shape, &parameter->shape)) return WK_OK;
    return wk_fail(&graph->error, WK_BAD_SHAPE, "inline: got %s%s for %s%s", wk_dtype_name(node->dtype),
                   wk_shape_text(&node->shape).text, wk_dtype_name(parameter->dtype),
                   wk_shape_text(&parameter->shape).text);
}

wk_status wk_graph_inline(wk_graph *graph, const wk_graph *fragment, const wk_id *inputs, wk_id *outputs) {
    int count = fragment->node_count, count_before = graph->node_count;
    wk_id *renamed = allocate(graph, sizeof(wk_id) * (size_t)count);
    if (!renamed) return WK_NO_MEMORY;
    for (int i = 0; i < fragment->input_count; i++) {
        WK_TRY(check_argument(graph, inputs[i], &fragment->nodes[fragment->inputs[i]]));
        renamed[fragment->inputs[i]] = inputs[i];
    }
    for (wk_id id = 0; id < count; id++) {
        if (fragment->nodes[id].op == WK_OP_input) continue;
        renamed[id] = wk_graph_import(graph, &fragment->nodes[id], renamed);
        if (renamed[id] == WK_NO_VALUE) {
            graph->node_count = count_before;
            return graph->error.status;
        }
        graph->nodes[renamed[id]].origin = renamed[id];
        if (!fragment->nodes[id].source) graph->nodes[renamed[id]].source = graph->source;
    }
    for (int i = 0; i < fragment->output_count; i++) outputs[i] = renamed[fragment->outputs[i].value];
    return WK_OK;
}

int wk_epilogue_operand(const wk_node *node, unsigned part) {
    unsigned earlier = node->epilogue & (part - 1);
    if (!earlier) return wk_ops[node->op].operand_count;
    unsigned pairs = earlier & (WK_WITH_SCALE_SHIFT | WK_WITH_CLAMP);
    return wk_ops[node->op].operand_count + __builtin_popcount(earlier) + __builtin_popcount(pairs);
}

double wk_node_number(const wk_node *constant) {
    double value = (double)constant->attributes[1];
    if (wk_dtype_is_float(constant->dtype)) memcpy(&value, &constant->attributes[1], sizeof value);
    return value;
}

wk_map wk_node_map(const wk_node *node) {
    bool writes = node->op == WK_OP_update || node->op == WK_OP_scatter;
    int offset_at = node->op == WK_OP_scatter;
    int rank = writes ? node->attribute_count - offset_at - 1 : node->shape.rank;
    wk_map map = {.offset = node->op == WK_OP_input ? 0 : node->attributes[offset_at]};
    for (int d = 0; d < rank; d++) map.strides[d] = node->attributes[node->attribute_count - rank + d];
    return map;
}
