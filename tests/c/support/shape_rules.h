/* Checks that a kernel's shape rule refuses all that lies near a valid node. */
#ifndef WK_TESTS_SHAPE_RULES_H
#define WK_TESTS_SHAPE_RULES_H

#include "check.h"
#include "ir/graph.h"

typedef struct {
    wk_op op;
    wk_shape shapes[WK_MAX_OPERANDS], result;
    wk_dtype dtypes[WK_MAX_OPERANDS];    /* 0 stands for f32 */
    unsigned free_axes[WK_MAX_OPERANDS]; /* a bit for each size that may grow alone */
    unsigned shorter;                    /* a bit for each operand that may lack its last dimension */
    int attribute_count;
    int64_t attributes[3], ends[3]; /* valid attributes lie from 0 to below these */
} valid_node;

static bool is_taken(const valid_node *node) {
    wk_arena arena = {0};
    wk_graph *graph = wk_graph_in(&arena);
    wk_id operands[WK_MAX_OPERANDS];
    const int count = wk_ops[node->op].operand_count;
    for (int i = 0; i < count; i++)
        operands[i] =
            wk_graph_add_constant(graph, node->dtypes[i] ? node->dtypes[i] : WK_F32, &node->shapes[i], 1);
    wk_id id = wk_graph_add(graph, node->op, count, operands, node->attribute_count, node->attributes);
    CHECK(id == WK_NO_VALUE || !node->result.rank || wk_shape_equal(&graph->nodes[id].shape, &node->result),
          "%s: the result's shape", wk_ops[node->op].name);
    wk_arena_free(&arena);
    return id != WK_NO_VALUE;
}

static void check_operand(valid_node node, int i) {
    const wk_shape own = node.shapes[i];
    for (int change = 0; change < 2 * own.rank + 1 + (own.rank > 0); change++, node.shapes[i] = own) {
        const bool resizes = change < 2 * own.rank, grows = change % 2;
        if (resizes)
            node.shapes[i].sizes[change / 2] = grows ? own.sizes[change / 2] + 1 : 0;
        else
            node.shapes[i].sizes[own.rank] = 1, node.shapes[i].rank += grows ? -1 : 1;
        CHECK(is_taken(&node) ==
                  (grows && (resizes ? node.free_axes[i] >> change / 2 : node.shorter >> i) & 1),
              "%s: operand %d as %s", wk_ops[node.op].name, i, wk_shape_text(&node.shapes[i]).text);
    }
    node.dtypes[i] = WK_I16;
    CHECK(!is_taken(&node), "%s: operand %d as i16", wk_ops[node.op].name, i);
}

static void check_shape_rule(const valid_node *valid) {
    const char *name = wk_ops[valid->op].name;
    CHECK(is_taken(valid), "%s: a valid node is refused", name);
    valid_node node = *valid;
    node.result.rank = 0;
    for (int i = 0; i < wk_ops[node.op].operand_count; i++) check_operand(node, i);
    for (int change = 0; change < 2 * node.attribute_count; change++) {
        node.attributes[change / 2] = change % 2 ? node.ends[change / 2] : -1;
        CHECK(!is_taken(&node), "%s: attribute %d is taken out of range", name, change / 2);
        node.attributes[change / 2] = valid->attributes[change / 2];
    }
    node.attribute_count++;
    CHECK(!is_taken(&node), "%s: one more attribute is taken", name);
}

#endif
