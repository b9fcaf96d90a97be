/* What the passes share. A pass reads one graph and builds the next in the same arena, whose escape is set,
 * so nothing here fails. */
#ifndef WK_PASSES_REWRITE_H
#define WK_PASSES_REWRITE_H

#include "ir/graph.h"

typedef struct {
    const wk_graph *from;
    wk_graph *to;
    wk_id *renamed; /* for each node of `from`, the value that stands for it in `to` */
} wk_rewrite;

wk_rewrite wk_rewrite_start(const wk_graph *from, wk_arena *arena);
/* Copies node `id` as it is, and returns its new name. */
wk_id wk_rewrite_keep(wk_rewrite *rewrite, wk_id id);
/* Copies the outputs. */
wk_graph *wk_rewrite_finish(wk_rewrite *rewrite);

/* How many operands and outputs name each node. */
int *wk_count_uses(const wk_graph *graph, wk_arena *arena);
/* Extends `marked` to all that the marked nodes need. */
void wk_mark_ancestors(const wk_graph *graph, bool *marked);

/* The value under any views of `id`. */
wk_id wk_root(const wk_graph *graph, wk_id id);
/* Turns `map`, from `shape` to positions in `id`, into one to positions in its root, if there is one. */
bool wk_map_to_root(const wk_graph *graph, wk_id id, const wk_shape *shape, wk_map *map);
bool wk_is_reshape(const wk_graph *graph, const wk_node *node);
/* The view that puts a value's dimensions in the order of a dense map's strides, and so undoes that map. */
wk_map wk_order_dimensions(const wk_shape *shape, const wk_map *dense, wk_shape *ordered);
wk_id wk_add_reshape(wk_graph *graph, wk_id value, const wk_shape *shape);
wk_id wk_add_cast(wk_graph *graph, wk_id value, wk_dtype dtype);

/* The elements that an element-wise op, a reduction or an update visits. */
wk_shape wk_node_space(const wk_graph *graph, const wk_node *node);

/* Given `map`, from `shape` to positions in the node's space, finds the one to positions in operand `i`. */
bool wk_operand_map(const wk_graph *graph, const wk_node *node, int i, const wk_shape *shape,
                    const wk_map *map, wk_map *result);

/* Whether the node is an update of one range of a dimension and all of the others, as a concatenation's are.
 */
bool wk_is_slab(const wk_graph *graph, const wk_node *node, int *dimension, int64_t *start);

static inline bool wk_is_number(const wk_node *node, double number) {
    return node->op == WK_OP_constant && wk_node_number(node) == number;
}

/* Whether the node's result starts as its first operand. */
static inline bool wk_has_base(const wk_node *node) {
    return node->op == WK_OP_update || node->op == WK_OP_scatter;
}

#endif
