/* Follows a kernel's result down its chain of only users, as long as they come in an epilogue's order, and
 * then through a formula. The kernel takes the place of the last node, where all the operands it has gained
 * exist. */
#include "passes/formulas.h"
#include "passes/passes.h"
#include "passes/rewrite.h"

/* An operand for the epilogue. */
typedef struct {
    wk_id value;
    enum { PER_CHANNEL, PER_ELEMENT, SCALAR } kind;
    wk_map map; /* unless PER_ELEMENT: from the channels to positions in `value` */
} extra;

typedef struct {
    wk_id kernel, last;
    unsigned parts;
    wk_found_formula *ending; /* or NULL */
    int extra_count;
    extra extras[WK_MAX_OPERANDS];
} chain;

static bool is_product(const wk_node *kernel) {
    return kernel->op == WK_OP_matmul || kernel->op == WK_OP_quantized_matmul;
}

static int channel_axis(const wk_node *kernel, const wk_shape *shape) {
    return is_product(kernel) ? shape->rank - 1 : 1;
}

/* Whether operand `i` of `user` varies along the channels alone, or for SCALAR not at all. */
static bool match(const wk_graph *graph, const chain *found, const wk_node *user, int i, extra *operand) {
    const wk_shape *shape = &user->shape;
    wk_map map = wk_map_broadcast(shape, &graph->nodes[user->operands[i]].shape);
    if (user->operands[i] == found->last || !wk_map_to_root(graph, user->operands[i], shape, &map))
        return false;
    operand->value = wk_root(graph, user->operands[i]);
    operand->map = (wk_map){.offset = map.offset};
    int axis = operand->kind == SCALAR ? -1 : channel_axis(&graph->nodes[found->kernel], shape);
    for (int d = 0; d < shape->rank; d++) {
        if (shape->sizes[d] == 1 || graph->nodes[operand->value].op == WK_OP_constant) continue;
        if (d == axis)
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

static bool extend(const wk_graph *graph, chain *found, const wk_node *user) {
    const wk_node *kernel = &graph->nodes[found->kernel];
    const wk_shape *shape = &graph->nodes[found->last].shape;
    if (is_product(kernel) && wk_is_reshape(graph, user))
        return user->shape.rank && user->shape.sizes[user->shape.rank - 1] == shape->sizes[shape->rank - 1];
    if (wk_node_class(user) != WK_POINTWISE || !wk_shape_equal(&user->shape, shape)) return false;
    int other = user->operands[0] == found->last;
    extra pair[2] = {{.kind = PER_CHANNEL}, {.kind = PER_CHANNEL}};
    switch (user->op) {
    case WK_OP_add:
        if (match(graph, found, user, other, pair)) return add_part(found, WK_WITH_BIAS, 1, pair);
        pair[0] = (extra){.value = user->operands[other], .kind = PER_ELEMENT};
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
                (extra){ending.nodes[i], term->immediate ? SCALAR : PER_ELEMENT, {0}};
    }
}

static wk_id emit(wk_rewrite *rewrite, const chain *found) {
    wk_node kernel = rewrite->from->nodes[found->kernel];
    wk_shape channels = {1, {kernel.shape.sizes[channel_axis(&kernel, &kernel.shape)]}}, scalar = {0};
    wk_id operands[WK_MAX_OPERANDS];
    for (int i = 0; i < found->extra_count; i++) {
        const extra *operand = &found->extras[i];
        wk_id value = rewrite->renamed[operand->value];
        operands[i] = operand->kind == PER_ELEMENT
                          ? wk_add_reshape(rewrite->to, value, &kernel.shape)
                          : wk_graph_add_view(rewrite->to, value,
                                              operand->kind == SCALAR ? &scalar : &channels, &operand->map);
    }
    wk_id id = wk_graph_import(rewrite->to, &kernel, rewrite->renamed);
    wk_node *fused = &rewrite->to->nodes[id];
    fused->epilogue = found->parts;
    fused->formula = found->ending ? &found->ending->formula : NULL;
    for (int i = 0; i < found->extra_count; i++) fused->operands[fused->operand_count++] = operands[i];
    return wk_add_reshape(rewrite->to, id, &rewrite->from->nodes[found->last].shape);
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
        if (!(wk_ops[graph->nodes[id].op].flags & WK_TAKES_EPILOGUE) || graph->nodes[id].dtype != WK_F32)
            continue;
        chain *found = starting_at[id] = WK_KEEP(arena, chain, {.kernel = id, .last = id});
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
