/* Finds attention that a model spells out, and keys and values that it repeats for grouped queries. The op
 * that takes the place of matmul, softmax and matmul is stepwise, so no bit changes.
 *
 * The pattern is softmax(q @ k.T * scale + bias + mask) @ v, with any of the three terms and with reshapes
 * between the steps. The scale may divide or differ by head, and a select may apply the mask. Heads may be up
 * to 512 deep. */
#include "ir/attention.h"
#include "base/numbers.h"
#include "passes/passes.h"
#include "passes/rewrite.h"
#include <math.h>

/* What meets the scores on their way to the softmax, and their shape at that point. */
typedef struct {
    wk_id value;
    const wk_shape *scores; /* NULL if there is no such term */
} term;

typedef struct {
    const wk_graph *graph;
    const int *uses;
    wk_id at;   /* walks from the weights back to the scores */
    bool holds; /* once false, `at` means nothing */
    int64_t flags;
    term scale, bias, mask, fill;
} matcher;

static const wk_node *node_of(const matcher *self, wk_id id) { return &self->graph->nodes[id]; }

/* The node's operands, if it is that op with so many uses; else the match fails. */
static const wk_id *expect(matcher *self, wk_id id, wk_op op, int uses) {
    static const wk_id none[WK_MAX_OPERANDS];
    self->holds = self->holds && node_of(self, id)->op == op && self->uses[id] == uses;
    return self->holds ? node_of(self, id)->operands : none;
}

static void expect_row_reduction(matcher *self, wk_id id, wk_op op, int uses, wk_id of) {
    const wk_node *node = node_of(self, id);
    self->holds = expect(self, id, op, uses)[0] == of && self->holds && node->dtype == WK_F32 &&
                  node->attributes[0] == 1 << (node->shape.rank - 1);
}

/* Passes a reshape that keeps the matrices as they are, and is its operand's only user. */
static void skip_reshape(matcher *self) {
    const wk_node *node = node_of(self, self->at);
    if (!self->holds || !wk_is_reshape(self->graph, node)) return;
    self->at = node->operands[0];
    const wk_shape *from = &node_of(self, self->at)->shape, *to = &node->shape;
    self->holds = self->uses[self->at] == 1 && from->rank >= 2 && to->rank >= 2 &&
                  from->sizes[from->rank - 1] == to->sizes[to->rank - 1] &&
                  from->sizes[from->rank - 2] == to->sizes[to->rank - 2];
}

/* exp(x - peak) * (1 / total). Where a row of -inf is to give zeros, selects guard the peak and the total. */
static void skip_softmax(matcher *self) {
    const wk_id *factors = expect(self, self->at, WK_OP_mul, 1);
    int second = node_of(self, factors[1])->op == WK_OP_div;
    wk_id powers = factors[1 - second];
    const wk_id *quotient = expect(self, factors[second], WK_OP_div, 1);
    const wk_id *difference = expect(self, expect(self, powers, WK_OP_exp, 2)[0], WK_OP_sub, 1);
    wk_id total = quotient[1], peak = difference[1];
    bool is_guarded = node_of(self, total)->op == WK_OP_select;
    if (is_guarded) {
        const wk_id *totals = expect(self, total, WK_OP_select, 1),
                    *peaks = expect(self, peak, WK_OP_select, 1);
        const wk_id *sides = expect(self, totals[0], WK_OP_eq, 2);
        total = totals[2], peak = peaks[2];
        self->holds = self->holds && totals[0] == peaks[0] && wk_is_number(node_of(self, totals[1]), 1) &&
                      wk_is_number(node_of(self, peaks[1]), 0) && (sides[0] == peak || sides[1] == peak) &&
                      wk_is_number(node_of(self, sides[sides[0] == peak]), -INFINITY);
    }
    self->at = difference[0];
    expect_row_reduction(self, total, WK_OP_sum, 1, powers);
    expect_row_reduction(self, peak, WK_OP_amax, 1 + is_guarded, self->at);
    self->holds = self->holds && wk_is_number(node_of(self, quotient[0]), 1) && self->uses[self->at] == 2 &&
                  wk_shape_equal(&node_of(self, factors[second])->shape, &node_of(self, peak)->shape) &&
                  wk_shape_equal(&node_of(self, powers)->shape, &node_of(self, self->at)->shape);
    self->flags |= is_guarded ? 0 : WK_NAN_IF_EMPTY;
}

/* Whether the value could be the product of queries and keys, after up to that many element-wise steps. */
static bool is_product(const matcher *self, wk_id id, int steps) {
    const wk_node *node = node_of(self, wk_root(self->graph, id));
    if (!steps || (node->op != WK_OP_mul && node->op != WK_OP_div && node->op != WK_OP_add))
        return node->op == WK_OP_matmul;
    return is_product(self, node->operands[0], steps - 1) || is_product(self, node->operands[1], steps - 1);
}

static bool holds_scores(const matcher *self, const wk_node *node, int i, int steps) {
    return wk_shape_equal(&node_of(self, node->operands[i])->shape, &node->shape) &&
           is_product(self, node->operands[i], steps);
}

/* Goes on to an operand that has the node's shape, and no other user. */
static void descend(matcher *self, int i) {
    const wk_node *node = node_of(self, self->at);
    self->at = node->operands[i];
    self->holds = self->holds && self->uses[self->at] == 1 &&
                  wk_shape_equal(&node->shape, &node_of(self, self->at)->shape);
    skip_reshape(self);
}

static void skip_addition(matcher *self, term *added, int earlier_steps) {
    const wk_node *node = node_of(self, self->at);
    if (node->op != WK_OP_add) return;
    int scores = !holds_scores(self, node, 0, earlier_steps);
    *added = (term){node->operands[1 - scores], &node->shape};
    descend(self, scores);
}

static void skip_mask(matcher *self) {
    const wk_node *node = node_of(self, self->at);
    if (node->op != WK_OP_select) {
        skip_addition(self, &self->mask, 2);
        return;
    }
    int scores = holds_scores(self, node, 1, 2) ? 1 : 2;
    self->mask = (term){node->operands[0], &node->shape};
    self->fill = (term){node->operands[3 - scores], &node->shape};
    self->holds = self->holds && wk_shape_count(&node_of(self, self->fill.value)->shape) == 1;
    self->flags |= scores == 2 ? WK_MASK_HIDES : 0;
    descend(self, scores);
}

static void skip_scale(matcher *self) {
    const wk_node *node = node_of(self, self->at);
    if (node->op != WK_OP_mul && node->op != WK_OP_div) return;
    int scores = node->op == WK_OP_mul && !holds_scores(self, node, 0, 0);
    self->scale = (term){node->operands[1 - scores], &node->shape};
    self->flags |= node->op == WK_OP_div ? WK_DIVIDES : 0;
    descend(self, scores);
}

/* Scores of any rank as [batch, head, query, key]. */
static wk_shape four_dimensions(const wk_shape *scores) {
    wk_shape shape = {4, {1, 1, 1, 1}};
    for (int d = 0; d < scores->rank; d++) shape.sizes[wk_max(0, d + 4 - scores->rank)] *= scores->sizes[d];
    return shape;
}

/* The term as an operand that broadcasts to `four`, or WK_NO_VALUE. */
static wk_id add_term(wk_rewrite *rewrite, term found, const wk_shape *four) {
    wk_graph *to = rewrite->to;
    const wk_id value = rewrite->renamed[found.value];
    wk_shape shape = *four, spread = *found.scores, folded = four_dimensions(&spread);
    wk_map map = wk_map_row_major(&shape), broadcast = wk_map_broadcast(&spread, &to->nodes[value].shape);
    if (wk_map_compose(&shape, &map, &spread, &broadcast, &map)) {
        for (int d = 0; d < 4; d++)
            if (!map.strides[d]) shape.sizes[d] = 1;
        return wk_graph_add_view(to, value, &shape, &map);
    }
    if (!wk_shape_equal(&folded, four)) return WK_NO_VALUE;
    /* It varies along only some of the dimensions that become the batch, as the mask of shifted windows does,
     * and is repeated along the others. */
    for (int d = spread.rank - 3; d < spread.rank; d++)
        if (!broadcast.strides[d]) spread.sizes[d] = 1;
    shape = four_dimensions(&spread);
    return wk_add_reshape(to, wk_graph_add_view(to, value, &spread, &broadcast), &shape);
}

/* The scale, and with it the fill if there is one; or WK_NO_VALUE. */
static wk_id add_numbers(wk_rewrite *rewrite, const matcher *found, const wk_shape *four) {
    wk_graph *to = rewrite->to;
    const wk_shape scalar = {0};
    wk_id scale = found->scale.scores ? add_term(rewrite, found->scale, four)
                                      : wk_graph_add_constant(to, WK_F32, &scalar, 1);
    if (scale == WK_NO_VALUE) return scale;
    const wk_shape shape = to->nodes[scale].shape;
    if (wk_shape_count(&shape) != 1)
        return found->fill.scores || shape.sizes[2] * shape.sizes[3] != 1 ? WK_NO_VALUE : scale;
    scale = wk_add_reshape(to, scale, &scalar);
    if (!found->fill.scores) return scale;
    wk_id twice = wk_graph_add_view(to, scale, &(wk_shape){1, {2}}, &(wk_map){0});
    return wk_graph_add_update(to, twice, wk_add_reshape(to, rewrite->renamed[found->fill.value], &scalar),
                               &(wk_map){.offset = 1});
}

/* The attention that this matmul ends, or WK_NO_VALUE. */
static wk_id add_spelled(wk_rewrite *rewrite, const int *uses, const wk_node *last, int64_t deepest) {
    matcher self = {rewrite->from, uses, last->operands[0], uses[last->operands[0]] == 1,
                    .flags = WK_STEPWISE};
    skip_reshape(&self);
    skip_softmax(&self);
    if (!self.holds) return WK_NO_VALUE;
    const wk_shape *scores = &node_of(&self, self.at)->shape;
    skip_reshape(&self);
    skip_mask(&self);
    skip_addition(&self, &self.bias, 1);
    skip_scale(&self);
    const wk_node *first = node_of(&self, self.at);
    if (!self.holds || first->op != WK_OP_matmul || scores->rank < 2) return WK_NO_VALUE;
    /* A model that joins batch and heads parts them again for its mask. */
    if (self.mask.scores && self.mask.scores->rank > scores->rank) scores = self.mask.scores;
    int64_t depth = node_of(&self, first->operands[0])->shape.sizes[first->shape.rank - 1];
    if (depth > deepest || node_of(&self, first->operands[0])->dtype != WK_F32) return WK_NO_VALUE;

    wk_graph *to = rewrite->to;
    const wk_id *renamed = rewrite->renamed;
    const wk_shape four = four_dimensions(scores), ones = {4, {1, 1, 1, 1}};
    int64_t batch = four.sizes[0], heads = four.sizes[1], queries = four.sizes[2], keys = four.sizes[3];
    wk_id operands[] = {
        wk_add_reshape(to, renamed[first->operands[0]], &(wk_shape){4, {batch, heads, queries, depth}}),
        wk_graph_add_view(to, wk_add_cast(to, renamed[first->operands[1]], WK_F32),
                          &(wk_shape){4, {batch, heads, keys, depth}},
                          &(wk_map){0, {heads * depth * keys, depth * keys, 1, keys}}),
        wk_add_reshape(to, wk_add_cast(to, renamed[last->operands[1]], WK_F32),
                       &(wk_shape){4, {batch, heads, keys, last->shape.sizes[last->shape.rank - 1]}}),
        self.mask.scores ? add_term(rewrite, self.mask, &four) : wk_graph_add_constant(to, WK_F32, &ones, 0),
        add_numbers(rewrite, &self, &four),
        self.bias.scores ? add_term(rewrite, self.bias, &four) : wk_graph_add_constant(to, WK_I64, &ones, 0)};
    for (int i = 0; i < WK_COUNT_OF(operands); i++)
        if (operands[i] == WK_NO_VALUE) return WK_NO_VALUE;
    int64_t attributes[] = {
        self.flags | (self.mask.scores ? WK_MASKED : 0) | (self.bias.scores ? WK_BIASED : 0), WK_KEEPS_ALL};
    return wk_graph_add(to, WK_OP_attention, WK_COUNT_OF(operands), operands, WK_COUNT_OF(attributes),
                        attributes);
}

/* Whether each head of the key or value comes `repeats` times in a row; if so, the map to one of each. */
static bool repeats_heads(const wk_graph *graph, wk_id id, int64_t repeats, wk_map *map) {
    const int64_t *sizes = graph->nodes[id].shape.sizes;
    wk_shape split = {5, {sizes[0], sizes[1] / repeats, repeats, sizes[2], sizes[3]}};
    *map = wk_map_row_major(&split);
    if (!wk_map_to_root(graph, id, &split, map) || map->strides[2]) return false;
    map->strides[2] = map->strides[3];
    map->strides[3] = map->strides[4];
    return true;
}

/* The same attention on keys and values without repeated heads, or `id` if they have none. */
static wk_id without_repeats(wk_graph *graph, wk_id id) {
    wk_node node = graph->nodes[id];
    int64_t heads = graph->nodes[node.operands[WK_KEY]].shape.sizes[1];
    if (graph->nodes[node.operands[WK_SCALE]].shape.rank == 4) return id; /* a sheet has one scale */
    for (int64_t repeats = heads; repeats > 1; repeats--) {
        wk_map maps[2];
        if (heads % repeats || !repeats_heads(graph, node.operands[WK_KEY], repeats, &maps[0]) ||
            !repeats_heads(graph, node.operands[WK_VALUE], repeats, &maps[1]))
            continue;
        for (int i = 0; i < 2; i++) {
            wk_id *operand = &node.operands[WK_KEY + i];
            wk_shape shape = graph->nodes[*operand].shape;
            shape.sizes[1] /= repeats;
            *operand = wk_graph_add_view(graph, wk_root(graph, *operand), &shape, &maps[i]);
        }
        return wk_graph_import(graph, &node, NULL);
    }
    return id;
}

/* Most graphs have nothing to find, and are not even copied. */
static bool is_candidate(const wk_graph *graph, const wk_node *node) {
    if (node->op == WK_OP_matmul) {
        const wk_node *weights = &graph->nodes[wk_root(graph, node->operands[0])];
        return weights->op == WK_OP_mul && (graph->nodes[weights->operands[0]].op == WK_OP_exp ||
                                            graph->nodes[weights->operands[1]].op == WK_OP_exp);
    }
    if (node->op != WK_OP_attention) return false;
    const wk_node *key = &graph->nodes[node->operands[WK_KEY]];
    return wk_shape_count(&key->shape) >
           wk_shape_count(&graph->nodes[wk_root(graph, node->operands[WK_KEY])].shape);
}

const wk_graph *wk_find_attention(const wk_graph *graph, const wk_backend *backend, wk_arena *arena) {
    wk_id start = 0;
    while (start < graph->node_count && !is_candidate(graph, &graph->nodes[start])) start++;
    if (start == graph->node_count) return graph;
    const int *uses = wk_count_uses(graph, arena);
    wk_rewrite rewrite = wk_rewrite_start(graph, arena);
    for (wk_id id = 0; id < graph->node_count; id++) {
        const wk_node *node = &graph->nodes[id];
        wk_id found = !is_candidate(graph, node) ? WK_NO_VALUE
                      : node->op == WK_OP_matmul
                          ? add_spelled(&rewrite, uses, node, backend->deepest_attention)
                          : wk_rewrite_keep(&rewrite, id);
        rewrite.renamed[id] =
            found == WK_NO_VALUE
                ? wk_rewrite_keep(&rewrite, id)
                : wk_add_reshape(rewrite.to, without_repeats(rewrite.to, found), &node->shape);
    }
    return wk_simplify(wk_rewrite_finish(&rewrite), arena);
}
