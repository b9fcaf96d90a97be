/* Follows a kernel's result down its chain of only users, as long as they come in an epilogue's order, and
 * then through a formula. The kernel takes the place of the last node, where all the operands it has gained
 * exist. */
#include "ir/subnormals.h"
#include "passes/formulas.h"
#include "passes/passes.h"
#include "passes/rewrite.h"

/* An operand for the epilogue. */
typedef struct {
    wk_id value;
    enum { PER_CHANNEL, PER_ELEMENT, SCALAR } kind;
    /* From the channels to positions in `value`; for PER_ELEMENT, from `value` to positions in the kernel. */
    wk_map map;
} extra;

typedef struct {
    wk_id kernel, last;
    wk_map map; /* from the last node to positions in the kernel's result */
    unsigned parts;
    wk_found_formula *ending; /* or NULL */
    int extra_count;
    extra extras[WK_MAX_OPERANDS];
} chain;

static bool is_product(const wk_node *kernel) {
    return kernel->op == WK_OP_matmul || kernel->op == WK_OP_quantized_matmul;
}

static int channel_axis(const wk_node *kernel) { return is_product(kernel) ? kernel->shape.rank - 1 : 1; }

/* Whether dimension `d` of the chain's last node is the kernel's channels. */
static bool is_channel_axis(const wk_graph *graph, const chain *found, int d) {
    const wk_node *kernel = &graph->nodes[found->kernel];
    const int axis = channel_axis(kernel);
    return graph->nodes[found->last].shape.sizes[d] == kernel->shape.sizes[axis] &&
           found->map.strides[d] == wk_map_row_major(&kernel->shape).strides[axis];
}

/* Whether operand `i` of `user` varies along the channels alone, or for SCALAR not at all. */
static bool match(const wk_graph *graph, const chain *found, const wk_node *user, int i, extra *operand) {
    const wk_shape *shape = &user->shape;
    wk_map map = wk_map_broadcast(shape, &graph->nodes[user->operands[i]].shape);
    if (user->operands[i] == found->last || !wk_map_to_root(graph, user->operands[i], shape, &map))
        return false;
    operand->value = wk_root(graph, user->operands[i]);
    operand->map = (wk_map){.offset = map.offset};
    for (int d = 0; d < shape->rank; d++) {
        if (shape->sizes[d] == 1 || graph->nodes[operand->value].op == WK_OP_constant) continue;
        if (operand->kind != SCALAR && is_channel_axis(graph, found, d))
            operand->map.strides[0] = map.strides[d];
        else if (map.strides[d])
            return false;
    }
    return true;
}

static bool add_part(chain *found, unsigned part, int count, const extra *operands) {
    if (found->parts >= part) return false;
    found->parts |= part;
    for (int i = 0; i < count; i++) found->extras[found->extra_count++] = operands[i];
    return true;
}

/* A product's rows may be regrouped. A convolution's result may take any view that has each element once, as
 * those do that make it a sequence or a volume. */
static bool follow_view(const wk_graph *graph, chain *found, const wk_node *view) {
    const wk_shape *from = &graph->nodes[found->last].shape, *to = &view->shape;
    const wk_map map = wk_node_map(view);
    wk_map composed;
    if (is_product(&graph->nodes[found->kernel]) &&
        !(wk_is_reshape(graph, view) && to->rank && to->sizes[to->rank - 1] == from->sizes[from->rank - 1]))
        return false;
    if (wk_shape_count(to) != wk_shape_count(from) ||
        !wk_map_compose(to, &map, from, &found->map, &composed) || !wk_map_is_dense(to, &composed))
        return false;
    found->map = composed;
    return true;
}

static bool extend(const wk_graph *graph, chain *found, const wk_node *user) {
    const wk_shape *shape = &graph->nodes[found->last].shape;
    if (user->op == WK_OP_view) return follow_view(graph, found, user);
    if (wk_node_class(user) != WK_POINTWISE || !wk_shape_equal(&user->shape, shape)) return false;
    int other = user->operands[0] == found->last;
    extra pair[2] = {{.kind = PER_CHANNEL}, {.kind = PER_CHANNEL}};
    switch (user->op) {
    case WK_OP_add:
        if (match(graph, found, user, other, pair)) return add_part(found, WK_WITH_BIAS, 1, pair);
        pair[0] = (extra){user->operands[other], PER_ELEMENT, found->map};
        return wk_shape_equal(&graph->nodes[pair[0].value].shape, shape) &&
               add_part(found, WK_WITH_RESIDUAL, 1, pair);
    case WK_OP_fma:
        return match(graph, found, user, other, pair) && match(graph, found, user, 2, pair + 1) &&
               add_part(found, WK_WITH_SCALE_SHIFT, 2, pair);
    case WK_OP_clamp:
        pair[0].kind = pair[1].kind = SCALAR;
        return match(graph, found, user, 1, pair) && match(graph, found, user, 2, pair + 1) &&
               add_part(found, WK_WITH_CLAMP, 2, pair);
    default: return false;
    }
}

static void end_with_formula(const wk_formula_search *search, chain *found, wk_arena *arena) {
    int room = WK_MAX_OPERANDS - search->graph->nodes[found->kernel].operand_count - found->extra_count;
    wk_found_formula ending;
    if (!wk_find_formula(search, found->last, room, &ending)) return;
    found->ending = WK_KEEP(arena, wk_found_formula, ending);
    found->last = ending.nodes[ending.formula.term_count - 1];
    for (int i = 1; i < ending.formula.term_count; i++) {
        const wk_term *term = &ending.formula.terms[i];
        if (term->op == WK_OP_input)
            found->extras[found->extra_count++] =
                (extra){ending.nodes[i], term->immediate ? SCALAR : PER_ELEMENT,
                        term->immediate ? (wk_map){0} : found->map};
    }
}

/* The value with its dimensions in the order of a dense map's strides. */
static wk_id add_ordered(wk_graph *graph, wk_id value, const wk_map *map) {
    const wk_shape shape = graph->nodes[value].shape;
    const wk_map row_major = wk_map_row_major(&shape);
    if (wk_map_equal(&shape, map, &row_major)) return value;
    wk_shape ordered;
    const wk_map permutation = wk_order_dimensions(&shape, map, &ordered);
    return wk_graph_add_view(graph, value, &ordered, &permutation);
}

static wk_id emit(wk_rewrite *rewrite, const chain *found) {
    wk_node kernel = rewrite->from->nodes[found->kernel];
    wk_shape channels = {1, {kernel.shape.sizes[channel_axis(&kernel)]}}, scalar = {0};
    wk_id operands[WK_MAX_OPERANDS];
    for (int i = 0; i < found->extra_count; i++) {
        const extra *operand = &found->extras[i];
        wk_id value = rewrite->renamed[operand->value];
        operands[i] =
            operand->kind == PER_ELEMENT
                ? wk_add_reshape(rewrite->to, add_ordered(rewrite->to, value, &operand->map), &kernel.shape)
                : wk_graph_add_view(rewrite->to, value, operand->kind == SCALAR ? &scalar : &channels,
                                    &operand->map);
    }
    wk_id id = wk_graph_import(rewrite->to, &kernel, rewrite->renamed);
    wk_node *fused = &rewrite->to->nodes[id];
    fused->epilogue = found->parts;
    fused->formula = found->ending ? &found->ending->formula : NULL;
    for (int i = 0; i < found->extra_count; i++) fused->operands[fused->operand_count++] = operands[i];
    const wk_shape *shape = &rewrite->from->nodes[found->last].shape;
    const wk_map row_major = wk_map_row_major(shape);
    return wk_map_equal(shape, &found->map, &row_major)
               ? wk_add_reshape(rewrite->to, id, shape)
               : wk_graph_add_view(rewrite->to, id, shape, &found->map);
}

wk_graph *wk_attach_epilogues(const wk_graph *graph, wk_arena *arena) {
    const int *uses = wk_count_uses(graph, arena);
    wk_id *user = WK_NEW(arena, wk_id, graph->node_count); /* the first; 0 if only an output names the node */
    for (wk_id id = graph->node_count; id-- > 0;)
        for (int i = 0; i < graph->nodes[id].operand_count; i++) user[graph->nodes[id].operands[i]] = id;

    /* Of two kernels whose results are added, the later one gets the addition. */
    bool *claimed = WK_NEW(arena, bool, graph->node_count);
    chain **starting_at = WK_NEW(arena, chain *, graph->node_count);
    for (wk_id id = graph->node_count; id-- > 0;) {
        if (!(wk_ops[graph->nodes[id].op].flags & WK_TAKES_EPILOGUE) || graph->nodes[id].dtype != WK_F32 ||
            wk_flushes_subnormals(&graph->nodes[id]))
            continue;
        chain *found = starting_at[id] = WK_KEEP(
            arena, chain, {.kernel = id, .last = id, .map = wk_map_row_major(&graph->nodes[id].shape)});
        for (wk_id next = user[id]; next && uses[found->last] == 1; next = user[next]) {
            if (claimed[next] || !extend(graph, found, &graph->nodes[next])) break;
            claimed[next] = true;
            found->last = next;
        }
    }

    /* In order, so that a formula knows which earlier values come from kernels. */
    const chain **ending_at = WK_NEW(arena, const chain *, graph->node_count);
    for (wk_id id = 0; id < graph->node_count; id++) {
        chain *found = starting_at[id];
        if (!found) continue;
        end_with_formula(&(wk_formula_search){graph, uses, user, claimed}, found, arena);
        if (found->parts || found->ending) ending_at[found->last] = found;
    }

    wk_rewrite rewrite = wk_rewrite_start(graph, arena);
    for (wk_id id = 0; id < graph->node_count; id++)
        rewrite.renamed[id] = ending_at[id] ? emit(&rewrite, ending_at[id]) : wk_rewrite_keep(&rewrite, id);
    return wk_drop_dead(wk_rewrite_finish(&rewrite), arena);
}
