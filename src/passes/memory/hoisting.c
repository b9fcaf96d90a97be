/* The gradient of a gated product has two element-wise halves, and autograd puts a layer's matrix products
 * between them. Fusion would run the second half late, and keep all of its operands until then. So a chain of
 * element-wise nodes that ends in a kernel moves up to its first node, if that one is the last to read two
 * large values. It can then share a loop with their other readers. */
#include "passes/passes.h"
#include "passes/rewrite.h"

enum { FEWEST_ELEMENTS = 16 << 10, MOST_NODES = 32 };

typedef struct {
    wk_rewrite rewrite;
    const int *uses;
    wk_id *last_user; /* of a value, or of any view of it */
    wk_id *user;      /* the last of the value itself */
    bool *is_kept;
} hoister;

static bool is_movable(const wk_node *node) {
    return node->op == WK_OP_view || node->op == WK_OP_constant ||
           (wk_node_class(node) == WK_POINTWISE && !(wk_ops[node->op].flags & WK_CHECKS));
}

static bool frees_two_values(const hoister *self, wk_id id) {
    const wk_graph *graph = self->rewrite.from;
    const wk_node *node = &graph->nodes[id];
    wk_id freed = WK_NO_VALUE;
    for (int i = 0; i < node->operand_count; i++) {
        const wk_id root = wk_root(graph, node->operands[i]);
        if (self->last_user[root] != id || wk_node_class(&graph->nodes[root]) != WK_KERNEL ||
            wk_shape_count(&graph->nodes[root].shape) != wk_shape_count(&node->shape))
            continue;
        if (freed != WK_NO_VALUE && freed != root) return true;
        freed = root;
    }
    return false;
}

/* The node that a kernel reads, if `id` leads there through nodes of its size that have one user each. */
static wk_id chain_end(const hoister *self, wk_id id) {
    const wk_node *nodes = self->rewrite.from->nodes;
    for (int length = 0; length < MOST_NODES && self->user[id]; length++, id = self->user[id]) {
        const wk_node *user = &nodes[self->user[id]];
        if (wk_node_class(user) == WK_KERNEL) return id;
        if (!is_movable(user) || wk_shape_count(&user->shape) != wk_shape_count(&nodes[id].shape) ||
            (self->uses[id] != 1 && user->op != WK_OP_view))
            break;
    }
    return WK_NO_VALUE;
}

/* Whether the node needs only a few more movable ones. */
static bool is_ready(const hoister *self, wk_id id, int *allowed) {
    if (self->is_kept[id]) return true;
    const wk_node *node = &self->rewrite.from->nodes[id];
    if (!is_movable(node) || --*allowed < 0) return false;
    for (int i = 0; i < node->operand_count; i++)
        if (!is_ready(self, node->operands[i], allowed)) return false;
    return true;
}

static void keep(hoister *self, wk_id id) {
    if (self->is_kept[id]) return;
    const wk_node *node = &self->rewrite.from->nodes[id];
    for (int i = 0; i < node->operand_count; i++) keep(self, node->operands[i]);
    wk_rewrite_keep(&self->rewrite, id);
    self->is_kept[id] = true;
}

wk_graph *wk_hoist_chains(const wk_graph *graph, wk_arena *arena) {
    const int count = graph->node_count;
    hoister self = {wk_rewrite_start(graph, arena), wk_count_uses(graph, arena), WK_NEW(arena, wk_id, count),
                    WK_NEW(arena, wk_id, count), WK_NEW(arena, bool, count)};
    for (wk_id id = 0; id < count; id++) {
        const wk_node *node = &graph->nodes[id];
        for (int i = 0; i < node->operand_count; i++)
            self.user[node->operands[i]] = self.last_user[wk_root(graph, node->operands[i])] = id;
    }
    for (wk_id id = 0; id < count; id++) {
        const wk_node *node = &graph->nodes[id];
        keep(&self, id);
        if (wk_node_class(node) != WK_POINTWISE || wk_shape_count(&node->shape) < FEWEST_ELEMENTS ||
            !frees_two_values(&self, id))
            continue;
        const wk_id end = chain_end(&self, id);
        if (end != WK_NO_VALUE && is_ready(&self, end, &(int){MOST_NODES})) keep(&self, end);
    }
    return wk_rewrite_finish(&self.rewrite);
}
