/* The gradient of a slice, or of some indexed rows, is those elements among zeros: it is padded. A loop over
 * `x[i]` thus gives x a gradient that is a long sum of padded terms, and each need touch only its elements.
 *
 * Adding the padding changes nothing but a -0, so the pass follows where a running total may have one. */
#include "passes/passes.h"
#include "passes/rewrite.h"
#include <math.h>

/* A scatter to more than this part of an array is slower than a pass over all of it. */
enum { SPARSEST = 8 };

/* What is known of a value of the old graph. A node's number is never 0 here. */
typedef struct {
    bool is_clean; /* it has no -0 */
    wk_id dirty;   /* else, a slice outside of which it has none */
    wk_id zeros;   /* in the new graph: an array of zeros that an earlier term has used, and put back */
} facts;

typedef struct {
    wk_rewrite rewrite;
    const int *uses;
    wk_id *last_user;
    facts *known;
} summer;

static const wk_node *old_node(const summer *self, wk_id id) { return &self->rewrite.from->nodes[id]; }

static const wk_shape *written_shape(const summer *self, const wk_node *padded) {
    return &old_node(self, padded->operands[1])->shape;
}

static bool is_padded(const summer *self, wk_id id, const wk_shape *shape) {
    const wk_node *node = old_node(self, id);
    if (!wk_has_base(node) || !wk_shape_equal(&node->shape, shape)) return false;
    const wk_node *base = old_node(self, node->operands[0]);
    return wk_is_number(base, 0) && !signbit(wk_node_number(base)) &&
           (node->op == WK_OP_update ||
            (node->attributes[0] <= 1 &&
             wk_shape_count(written_shape(self, node)) <= wk_shape_count(shape) / SPARSEST));
}

/* Whether a padded value has each of its source's elements as it is. A moving slice is a scatter. */
static bool is_slice(const summer *self, const wk_node *padded) {
    const wk_map map = wk_node_map(padded);
    return padded->op == WK_OP_update ||
           (padded->attributes[0] == 0 && wk_shape_count(&old_node(self, padded->operands[2])->shape) == 1 &&
            wk_map_is_injective(written_shape(self, padded), &map));
}

static bool are_separate(const summer *self, const wk_node *a, const wk_node *b) {
    if (a->op != WK_OP_update || b->op != WK_OP_update) return false;
    wk_shape both = *written_shape(self, a);
    wk_map map = wk_node_map(a), other = wk_node_map(b);
    int64_t distance = other.offset - map.offset;
    other.offset = map.offset;
    if (both.rank == WK_MAX_RANK || !wk_shape_equal(&both, written_shape(self, b)) ||
        !wk_map_equal(&both, &map, &other))
        return false;
    map.strides[both.rank] = distance;
    both.sizes[both.rank++] = 2;
    return wk_map_is_injective(&both, &map);
}

/* A bad index is reported at the node that it came from. */
static wk_id add_access(summer *self, const wk_node *padded, wk_op op, const wk_id *operands,
                        int64_t combination) {
    const wk_map map = wk_node_map(padded);
    wk_id id =
        wk_graph_add_mapped(self->rewrite.to, op, operands, combination, written_shape(self, padded), &map);
    self->rewrite.to->nodes[id].origin = padded->origin;
    return id;
}

static wk_id index_of(const summer *self, const wk_node *padded) {
    return padded->op == WK_OP_update ? WK_NO_VALUE : self->rewrite.renamed[padded->operands[2]];
}

static wk_id read_part(summer *self, const wk_node *padded, wk_id whole) {
    return add_access(self, padded, padded->op == WK_OP_update ? WK_OP_view : WK_OP_gather,
                      (wk_id[]){whole, index_of(self, padded)}, 0);
}

static wk_id write_part(summer *self, const wk_node *padded, wk_id whole, wk_id part) {
    return add_access(self, padded, padded->op, (wk_id[]){whole, part, index_of(self, padded)}, 0);
}

static wk_id add(summer *self, wk_id a, wk_id b) {
    return wk_graph_add(self->rewrite.to, WK_OP_add, 2, (wk_id[]){a, b}, 0, NULL);
}

static wk_id without_minus_zero(summer *self, wk_id value) {
    wk_graph *to = self->rewrite.to;
    return add(self, value, wk_graph_add_constant(to, to->nodes[value].dtype, &(wk_shape){0}, 0));
}

static wk_id source_of(const summer *self, const wk_node *padded) {
    return self->rewrite.renamed[padded->operands[1]];
}

static wk_id add_slice(summer *self, wk_id total, const wk_node *slice) {
    return write_part(self, slice, total, add(self, read_part(self, slice, total), source_of(self, slice)));
}

/* Indices may repeat, so the term is made as it was written, but among zeros that are then put back. */
static wk_id add_indexed(summer *self, wk_id total, const wk_node *padded, wk_id *zeros) {
    const wk_id base = *zeros ? *zeros : self->rewrite.renamed[padded->operands[0]];
    const wk_id term =
        add_access(self, padded, WK_OP_scatter,
                   (wk_id[]){base, source_of(self, padded), index_of(self, padded)}, padded->attributes[0]);
    const wk_id own = read_part(self, padded, term);
    const wk_id sum = write_part(self, padded, total, add(self, read_part(self, padded, total), own));
    *zeros =
        write_part(self, padded, term,
                   wk_graph_add_constant(self->rewrite.to, padded->dtype, written_shape(self, padded), 0));
    return sum;
}

static wk_id join_slices(summer *self, const wk_node *first, const wk_node *second) {
    const bool fill = 2 * wk_shape_count(written_shape(self, first)) == wk_shape_count(&first->shape);
    wk_id whole =
        fill ? wk_graph_add_filling(self->rewrite.to, WK_OP_undefined, first->dtype, &first->shape, 0)
             : self->rewrite.renamed[first->operands[0]];
    whole = write_part(self, first, whole, without_minus_zero(self, source_of(self, first)));
    return write_part(self, second, whole, without_minus_zero(self, source_of(self, second)));
}

/* Whether the sum's only user adds a slice that is separate from this one, which leaves no -0 anywhere. */
static bool is_cleaned_next(const summer *self, wk_id sum, const wk_node *slice) {
    const wk_node *user = old_node(self, self->last_user[sum]);
    if (self->uses[sum] != 1 || user->op != WK_OP_add || !wk_shape_equal(&user->shape, &slice->shape))
        return false;
    const wk_id next = user->operands[user->operands[0] == sum];
    return is_padded(self, next, &slice->shape) && are_separate(self, slice, old_node(self, next));
}

/* Node `id` adds the padded `term` to `earlier`. Returns WK_NO_VALUE if that takes a pass over all of it. */
static wk_id add_term(summer *self, wk_id id, wk_id earlier, wk_id term) {
    const wk_node *padded = old_node(self, term);
    const facts before = self->known[earlier];
    facts *after = &self->known[id];
    const wk_id total = self->rewrite.renamed[earlier];
    after->zeros = before.zeros;
    if (before.is_clean)
        return is_slice(self, padded) ? add_slice(self, total, padded)
                                      : add_indexed(self, total, padded, &after->zeros);
    if (!is_slice(self, padded)) return WK_NO_VALUE;
    after->dirty = term;
    const wk_node *dirty = before.dirty ? old_node(self, before.dirty) : NULL;
    after->is_clean = dirty && are_separate(self, dirty, padded);
    if (after->is_clean && before.dirty == earlier) return join_slices(self, dirty, padded);
    if (dirty) {
        const wk_id sum = add(self, read_part(self, padded, total), source_of(self, padded));
        const wk_id cleaned = without_minus_zero(self, read_part(self, dirty, total));
        return write_part(self, padded, write_part(self, dirty, total, cleaned), sum);
    }
    after->is_clean = is_cleaned_next(self, id, padded);
    return after->is_clean ? add_slice(self, without_minus_zero(self, total), padded) : WK_NO_VALUE;
}

static wk_id visit(summer *self, wk_id id) {
    const wk_node *node = old_node(self, id);
    facts *own = &self->known[id];
    if (is_padded(self, id, &node->shape)) {
        own->is_clean = !wk_dtype_is_float(node->dtype) || (node->op == WK_OP_scatter && node->attributes[0]);
        own->dirty = is_slice(self, node) ? id : 0;
    }
    if (node->op != WK_OP_add) return wk_rewrite_keep(&self->rewrite, id);
    const wk_id *terms = node->operands;
    const int last = terms[1] > terms[0],
              padded = is_padded(self, terms[last], &node->shape) ? last : 1 - last;
    wk_id sum = WK_NO_VALUE;
    if (is_padded(self, terms[padded], &node->shape) &&
        wk_shape_equal(&old_node(self, terms[1 - padded])->shape, &node->shape))
        sum = add_term(self, id, terms[1 - padded], terms[padded]);
    /* A sum is -0 only where both of its terms are. */
    own->is_clean |= self->known[terms[0]].is_clean || self->known[terms[1]].is_clean;
    return sum == WK_NO_VALUE ? wk_rewrite_keep(&self->rewrite, id) : sum;
}

const wk_graph *wk_add_slices_in_place(const wk_graph *graph, wk_arena *arena) {
    summer self = {.rewrite.from = graph};
    bool has_padded = false;
    for (wk_id id = 0; id < graph->node_count && !has_padded; id++)
        has_padded = is_padded(&self, id, &graph->nodes[id].shape);
    if (!has_padded) return graph;
    self = (summer){wk_rewrite_start(graph, arena), wk_count_uses(graph, arena),
                    WK_NEW(arena, wk_id, graph->node_count), WK_NEW(arena, facts, graph->node_count)};
    for (wk_id id = 0; id < graph->node_count; id++)
        for (int i = 0; i < graph->nodes[id].operand_count; i++)
            self.last_user[graph->nodes[id].operands[i]] = id;
    for (wk_id id = 0; id < graph->node_count; id++) self.rewrite.renamed[id] = visit(&self, id);
    return wk_drop_dead(wk_rewrite_finish(&self.rewrite), arena);
}
