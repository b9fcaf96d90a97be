/* A concatenation is a chain of updates, whose result must lie in memory. Where an element-wise op is its
 * only user, the op moves into each part instead, along with whatever feeds that op alone. So a rotary
 * embedding, x * cos + cat(-x2, x1) * sin, computes its two halves straight from x.
 *
 * This applies to concatenations of up to four parts. */
#include "passes/passes.h"
#include "passes/rewrite.h"

enum { MOST_PARTS = 4, DEEPEST = 8 };
/* Parts that are contiguous for fewer elements are slow to visit. */
enum { SHORTEST_RUN = 8 };

/* A value as parts of the new graph, side by side along one dimension. */
typedef struct {
    int dimension, count;
    int64_t starts[MOST_PARTS + 1];
    wk_id parts[MOST_PARTS];
} row_of_parts;

typedef struct {
    wk_rewrite rewrite;
    const int *uses;
    const row_of_parts **rows; /* by node of the old graph, or NULL */
} splitter;

/* The parts that an update ends, if they fill its result from the start without a gap. */
static bool find_parts(const splitter *self, wk_id id, row_of_parts *row) {
    const wk_graph *graph = self->rewrite.from;
    const wk_node *node = &graph->nodes[id];
    if (node->op == WK_OP_undefined) return true;
    int dimension;
    int64_t start;
    if (self->uses[id] != 1 || !wk_is_slab(graph, node, &dimension, &start) || ++row->count > MOST_PARTS)
        return false;
    int later = row->count;
    if (!find_parts(self, node->operands[0], row)) return false;
    int part = row->count - later;
    if (start != row->starts[part] || (part > 0 && dimension != row->dimension)) return false;
    const wk_shape *shape = &graph->nodes[node->operands[1]].shape;
    row->dimension = dimension;
    row->starts[part + 1] = start + shape->sizes[dimension];
    row->parts[part] = self->rewrite.renamed[node->operands[1]];
    return shape->sizes[dimension] * wk_map_row_major(shape).strides[dimension] >= SHORTEST_RUN;
}

static const row_of_parts *concatenation(const splitter *self, wk_id id) {
    row_of_parts row = {0};
    if (!find_parts(self, id, &row) ||
        row.starts[row.count] != self->rewrite.from->nodes[id].shape.sizes[row.dimension])
        return NULL;
    return WK_KEEP(self->rewrite.to->arena, row_of_parts, row);
}

static bool is_plain(const wk_node *node) {
    return wk_node_class(node) == WK_POINTWISE && !(wk_ops[node->op].flags & WK_CHECKS);
}

static wk_id slice(wk_graph *graph, wk_id value, int dimension, int64_t start, int64_t end) {
    wk_shape shape = graph->nodes[value].shape;
    wk_map map = wk_map_row_major(&shape);
    map.offset = start * map.strides[dimension];
    shape.sizes[dimension] = end - start;
    return wk_graph_add_view(graph, value, &shape, &map);
}

static bool are_cut_alike(const row_of_parts *a, int a_dimension, const row_of_parts *b) {
    for (int i = 0; i <= MOST_PARTS; i++)
        if (a->starts[i] != b->starts[i]) return false;
    return a_dimension == b->dimension;
}

/* One part of an old value, which broadcasts to the rank that `row` is about. At depth 0, always computed
 * anew. */
static wk_id part_of(splitter *self, wk_id id, int rank, const row_of_parts *row, int part, int depth) {
    const wk_node *node = &self->rewrite.from->nodes[id];
    wk_graph *to = self->rewrite.to;
    int dimension = row->dimension - (rank - node->shape.rank);
    if (dimension < 0 || node->shape.sizes[dimension] == 1) return self->rewrite.renamed[id];
    if (self->rows[id] && are_cut_alike(row, dimension, self->rows[id])) return self->rows[id]->parts[part];
    if (depth > 0 && (!is_plain(node) || self->uses[id] != 1 || self->rows[id] || depth > DEEPEST))
        return slice(to, self->rewrite.renamed[id], dimension, row->starts[part], row->starts[part + 1]);
    wk_id operands[3];
    for (int i = 0; i < node->operand_count; i++)
        operands[i] = part_of(self, node->operands[i], rank, row, part, depth + 1);
    wk_id made =
        wk_graph_add(to, node->op, node->operand_count, operands, node->attribute_count, node->attributes);
    to->nodes[made].origin = node->origin;
    return made;
}

static const row_of_parts *operand_in_parts(const splitter *self, const wk_node *node) {
    for (int i = 0; is_plain(node) && i < node->operand_count; i++) {
        wk_id operand = node->operands[i];
        if (self->rows[operand] && wk_shape_equal(&self->rewrite.from->nodes[operand].shape, &node->shape))
            return self->rows[operand];
    }
    return NULL;
}

/* Computes the node in parts, and returns their concatenation. It is dead if the node's user does the same.
 */
static wk_id split(splitter *self, wk_id id, const row_of_parts *like) {
    const wk_node *node = &self->rewrite.from->nodes[id];
    wk_graph *to = self->rewrite.to;
    row_of_parts *row = WK_KEEP(to->arena, row_of_parts, *like);
    for (int i = 0; i < row->count; i++) row->parts[i] = part_of(self, id, node->shape.rank, like, i, 0);
    if (self->uses[id] == 1) self->rows[id] = row;

    wk_id whole = wk_graph_add_filling(to, WK_OP_undefined, node->dtype, &node->shape, 0);
    wk_map map = wk_map_row_major(&node->shape);
    for (int i = 0; i < row->count; i++) {
        map.offset = row->starts[i] * map.strides[row->dimension];
        whole = wk_graph_add_update(to, whole, row->parts[i], &map);
    }
    return whole;
}

const wk_graph *wk_sink_concatenations(const wk_graph *graph, wk_arena *arena) {
    bool concatenates = false;
    for (wk_id id = 0; id < graph->node_count; id++) concatenates |= graph->nodes[id].op == WK_OP_undefined;
    if (!concatenates) return graph;
    splitter self = {wk_rewrite_start(graph, arena), wk_count_uses(graph, arena),
                     WK_NEW(arena, const row_of_parts *, graph->node_count)};
    for (wk_id id = 0; id < graph->node_count; id++) {
        const row_of_parts *like = operand_in_parts(&self, &graph->nodes[id]);
        self.rewrite.renamed[id] = like ? split(&self, id, like) : wk_rewrite_keep(&self.rewrite, id);
        if (graph->nodes[id].op == WK_OP_update) self.rows[id] = concatenation(&self, id);
    }
    return wk_drop_dead(wk_rewrite_finish(&self.rewrite), arena);
}
