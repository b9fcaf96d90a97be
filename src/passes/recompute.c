/* In a training step, a batch norm's result is used by its activation and again, much later, by that
 * activation's gradient. Its one large operand is still alive then, so computing it a second time, inside
 * the gradient's loop, saves writing it, keeping it and reading it. */
#include "passes/passes.h"
#include "passes/rewrite.h"

enum { SMALLEST_WORTHWHILE = 4096 };
/* For a product's factor: its elements, how far apart its products lie, and how often one uses each element.
 */
enum { SMALLEST_FACTOR = 128 << 10, FEWEST_KERNELS_BETWEEN = 2, FEWEST_REUSES = 128 };

/* The operand that is as large as the result, if the node is cheap and has exactly one. */
static wk_id only_large_operand(const wk_graph *graph, const wk_node *node) {
    int64_t count = wk_shape_count(&node->shape);
    /* A gate's SiLU is dear, but no more so than the memory for its result. */
    const bool is_dear = wk_ops[node->op].flags & (WK_COSTLY | WK_CHECKS) && node->op != WK_OP_silu;
    if (wk_node_class(node) != WK_POINTWISE || is_dear || count < SMALLEST_WORTHWHILE) return WK_NO_VALUE;
    wk_id large = WK_NO_VALUE;
    for (int i = 0; i < node->operand_count; i++) {
        const wk_node *operand = &graph->nodes[node->operands[i]];
        if (operand->op == WK_OP_constant || wk_shape_count(&operand->shape) < count) continue;
        if (large != WK_NO_VALUE) return WK_NO_VALUE;
        large = node->operands[i];
    }
    return large;
}

/* Small integers are widened for arithmetic. Kept across a reduction, as for an argmax, the wide copy would
 * take several times the memory of the input. */
static bool widens_an_integer_input(const wk_graph *graph, const wk_node *node) {
    if (node->op != WK_OP_cast || wk_shape_count(&node->shape) < SMALLEST_WORTHWHILE) return false;
    const wk_node *source = &graph->nodes[node->operands[0]];
    return source->op == WK_OP_input && !wk_dtype_is_float(source->dtype) &&
           wk_dtype_size(source->dtype) < wk_dtype_size(node->dtype);
}

typedef struct {
    wk_rewrite rewrite;
    const wk_id *last_user;
    const bool *pinned; /* kept in memory anyway: kernels and outputs need it there */
    /* Distance is counted in kernels, since no loop spans one. */
    int kernels, *computed_at, *multiplied_at;
} recomputer;

static void compute_again(recomputer *self, wk_id value) {
    wk_rewrite_keep(&self->rewrite, value);
    self->computed_at[value] = self->kernels;
}

/* The one large operand from which `user` could have the value computed again, or WK_NO_VALUE. */
static wk_id live_source(const recomputer *self, wk_id value, wk_id user) {
    const wk_id large = only_large_operand(self->rewrite.from, &self->rewrite.from->nodes[value]);
    return large != WK_NO_VALUE && self->last_user[large] >= user ? large : WK_NO_VALUE;
}

static void refresh(recomputer *self, wk_id value, wk_id user) {
    const wk_graph *graph = self->rewrite.from;
    if (self->pinned[value]) return;
    if (widens_an_integer_input(graph, &graph->nodes[value]) ||
        (self->computed_at[value] != self->kernels && live_source(self, value, user) != WK_NO_VALUE))
        compute_again(self, value);
}

/* A layer norm's result waits for the gradient of the weight that it was multiplied by. That takes a loop
 * more, which is little beside the product. */
static void refresh_factor(recomputer *self, wk_id factor, wk_id product) {
    const wk_graph *graph = self->rewrite.from;
    const wk_id value = graph->nodes[factor].op == WK_OP_view ? graph->nodes[factor].operands[0] : factor,
                large = live_source(self, value, product);
    if (large == WK_NO_VALUE || wk_shape_count(&graph->nodes[value].shape) < SMALLEST_FACTOR) return;
    const wk_node *node = &graph->nodes[product];
    const int64_t reuse = node->shape.sizes[node->shape.rank - (factor == node->operands[0] ? 1 : 2)];
    int *latest = &self->multiplied_at[value];
    if (*latest > 0 && self->kernels - *latest >= FEWEST_KERNELS_BETWEEN && reuse >= FEWEST_REUSES) {
        refresh(self, large, product);
        compute_again(self, value);
        *latest = -1; /* Once is enough: the steps of a recurrence would each do it. */
    }
    if (*latest >= 0) *latest = self->kernels + 1;
    const wk_id *renamed = self->rewrite.renamed;
    if (factor != value && self->rewrite.to->nodes[renamed[factor]].operands[0] != renamed[value])
        wk_rewrite_keep(&self->rewrite, factor);
}

wk_graph *wk_recompute(const wk_graph *graph, wk_arena *arena) {
    wk_id *last_user = WK_NEW(arena, wk_id, graph->node_count);
    bool *pinned = WK_NEW(arena, bool, graph->node_count);
    for (wk_id id = 0; id < graph->node_count; id++) {
        const wk_node *node = &graph->nodes[id];
        for (int i = 0; i < node->operand_count; i++) {
            last_user[node->operands[i]] = id;
            pinned[node->operands[i]] |=
                wk_node_class(node) != WK_POINTWISE && wk_node_class(node) != WK_REDUCTION;
        }
    }
    for (int i = 0; i < graph->output_count; i++) pinned[graph->outputs[i].value] = true;

    recomputer self = {
        wk_rewrite_start(graph, arena),       last_user, pinned, 0, WK_NEW(arena, int, graph->node_count),
        WK_NEW(arena, int, graph->node_count)};
    for (wk_id id = 0; id < graph->node_count; id++) {
        const wk_node *node = &graph->nodes[id];
        for (int i = 0; i < node->operand_count; i++)
            (node->op == WK_OP_matmul ? refresh_factor : refresh)(&self, node->operands[i], id);
        wk_rewrite_keep(&self.rewrite, id);
        self.kernels += wk_node_class(node) == WK_KERNEL;
        self.computed_at[id] = self.kernels;
    }
    return wk_drop_dead(wk_rewrite_finish(&self.rewrite), arena);
}
