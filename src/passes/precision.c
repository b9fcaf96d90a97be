#include "base/numbers.h"
#include "passes/passes.h"
#include "passes/rewrite.h"

/* Stands where a precision would, for a value that no input goes into. Every precision is less. */
#define CONSTANT WK_PRECISION_COUNT

static bool can_use(const wk_graph *graph, const wk_node *node, wk_precision precision) {
    const wk_node *weight = &graph->nodes[node->operands[1]];
    if (precision == WK_FULL_PRECISION || precision == CONSTANT || !wk_dtype_is_float(weight->dtype))
        return false;
    if (precision == WK_INT8_OPERANDS) return node->op == WK_OP_matmul || node->op == WK_OP_conv;
    bool is_convolution = node->op == WK_OP_conv || node->op == WK_OP_conv_input_grad;
    return node->op == WK_OP_matmul || (is_convolution && precision == WK_BF16_OPERANDS);
}

/* The input that a matmul's weight shows, perhaps widened, or WK_NO_VALUE. */
static wk_id find_weight(const wk_graph *graph, const wk_node *product, int *orientation) {
    wk_id value = product->operands[1];
    const wk_shape *shape = &graph->nodes[value].shape;
    for (wk_map map = wk_map_row_major(shape); wk_map_to_root(graph, value, shape, &map);) {
        const wk_node *root = &graph->nodes[value = wk_root(graph, value)];
        *orientation = map.strides[shape->rank - 2] == 1 ? WK_CHANNELS_LAST : WK_CHANNELS_NOT_LAST;
        if (root->op == WK_OP_input) return value;
        if (root->op != WK_OP_cast) break;
        value = root->operands[0];
    }
    return WK_NO_VALUE;
}

int wk_orientation_of(const wk_graph *graph, wk_id input) {
    int orientation;
    for (const wk_node *node = graph->nodes; node < graph->nodes + graph->node_count; node++)
        if (node->op == WK_OP_matmul && find_weight(graph, node, &orientation) == input) return orientation;
    return 0;
}

/* `marks` is by node. */
static wk_precision oriented(const wk_graph *graph, const wk_node *product, wk_precision own,
                             const uint8_t *marks) {
    if (own != WK_INT8_WEIGHT && own != WK_INT4_WEIGHT) return own;
    int orientation;
    const wk_id input = find_weight(graph, product, &orientation);
    const bool is_transposed = input != WK_NO_VALUE && marks[input] & WK_ORIENTATION & ~orientation;
    return is_transposed ? own - WK_INT8_WEIGHT + WK_INT8_TRANSPOSED : own;
}

void wk_reduce_precision(wk_graph *graph, const uint8_t *weights, wk_precision for_all, uint8_t *scratch) {
    uint8_t *allowed = scratch; /* by node: the least that any of its inputs allows */
    for (int i = 0; i < graph->input_count; i++) allowed[graph->inputs[i]] = weights[i];
    for (wk_id id = 0; id < graph->node_count; id++) {
        wk_node *node = &graph->nodes[id];
        if (node->op == WK_OP_input) continue;
        allowed[id] = CONSTANT;
        for (int i = 0; i < node->operand_count; i++)
            allowed[id] = (uint8_t)wk_min(allowed[id], allowed[node->operands[i]] & WK_MARKED_PRECISION);
        if (node->op == WK_OP_attention && for_all == WK_BF16_OPERANDS) node->precision = for_all;
        /* A product of weights alone is a weight itself, and stays exact. */
        if (allowed[id] != WK_FULL_PRECISION || node->operand_count != 2) continue;
        const wk_precision table = allowed[node->operands[0]] & WK_MARKED_PRECISION,
                           own = allowed[node->operands[1]] & WK_MARKED_PRECISION;
        const bool has_weight = own != WK_FULL_PRECISION && own != CONSTANT;
        if (node->op == WK_OP_gather && table >= WK_INT8_WEIGHT && table != CONSTANT)
            node->precision = table;
        else if (can_use(graph, node, own))
            node->precision = oriented(graph, node, own, allowed);
        else if ((has_weight || for_all != WK_INT8_OPERANDS) && can_use(graph, node, for_all))
            node->precision = for_all;
    }
}
