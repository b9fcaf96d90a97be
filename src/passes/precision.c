#include "passes/passes.h"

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

void wk_reduce_precision(wk_graph *graph, const uint8_t *weights, wk_precision for_all, uint8_t *scratch) {
    uint8_t *allowed = scratch; /* by node: the least that any of its inputs allows */
    for (int i = 0; i < graph->input_count; i++) allowed[graph->inputs[i]] = weights[i];
    for (wk_id id = 0; id < graph->node_count; id++) {
        wk_node *node = &graph->nodes[id];
        if (node->op == WK_OP_input) continue;
        allowed[id] = CONSTANT;
        for (int i = 0; i < node->operand_count; i++)
            if (allowed[node->operands[i]] < allowed[id]) allowed[id] = allowed[node->operands[i]];
        /* A product of weights alone is a weight itself, and stays exact. */
        if (allowed[id] != WK_FULL_PRECISION || node->operand_count != 2) continue;
        const wk_precision table = allowed[node->operands[0]], own = allowed[node->operands[1]];
        const bool has_weight = own != WK_FULL_PRECISION && own != CONSTANT;
        if (node->op == WK_OP_gather && table >= WK_INT8_WEIGHT && table != CONSTANT)
            node->precision = table;
        else if (can_use(graph, node, own))
            node->precision = own;
        else if ((has_weight || for_all != WK_INT8_OPERANDS) && can_use(graph, node, for_all))
            node->precision = for_all;
    }
}
