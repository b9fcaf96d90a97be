/* Each node is appended to the new graph and then offered to the rules, which may answer with another value.
 * What they leave behind is dead. */
#include "base/numbers.h"
#include "passes/passes.h"
#include "passes/rewrite.h"
#include <math.h>
#include <string.h>

/* Rules offer their own nodes to the rules. Nested slices would make that as deep as the graph is long. */
enum { DEEPEST = 64 };

typedef struct {
    wk_graph *graph;
    wk_id *table; /* open addressing; holds id + 1 */
    uint64_t mask, filled;
    int depth;
} simplifier;

static wk_id settle(simplifier *self, wk_id id);

static bool same_node(const wk_node *a, const wk_node *b) {
    return a->op == b->op && a->precision == b->precision && a->attribute_count == b->attribute_count &&
           memcmp(a->operands, b->operands, sizeof(wk_id) * (size_t)a->operand_count) == 0 &&
           memcmp(a->attributes, b->attributes, sizeof(int64_t) * (size_t)a->attribute_count) == 0;
}

/* The first node that is the same as this one. */
static wk_id share(simplifier *self, wk_id id) {
    const wk_node *node = &self->graph->nodes[id];
    uint64_t hash = wk_hash(0, node->op);
    for (int i = 0; i < node->operand_count; i++) hash = wk_hash(hash, (uint64_t)node->operands[i]);
    for (int i = 0; i < node->attribute_count; i++) hash = wk_hash(hash, (uint64_t)node->attributes[i]);
    for (; self->table[hash & self->mask]; hash++) {
        wk_id other = self->table[hash & self->mask] - 1;
        if (same_node(node, &self->graph->nodes[other])) return other;
    }
    if (++self->filled < self->mask) self->table[hash & self->mask] = id + 1;
    return id;
}

static const wk_node *operand(const simplifier *self, const wk_node *node, int i) {
    return &self->graph->nodes[node->operands[i]];
}

static wk_id add_view(simplifier *self, wk_id value, const wk_shape *shape, const wk_map *map) {
    return settle(self, wk_graph_add_view(self->graph, value, shape, map));
}

static wk_id add_sum(simplifier *self, wk_id a, wk_id b) {
    return settle(self, wk_graph_add(self->graph, WK_OP_add, 2, (wk_id[]){a, b}, 0, NULL));
}

/* Whether the node is the second of two updates that make an array of two halves, as a complex value is. */
static bool joins_halves(const simplifier *self, const wk_node *second) {
    if (second->op != WK_OP_update || operand(self, second, 0)->op != WK_OP_update) return false;
    const wk_node *first = operand(self, second, 0);
    const wk_shape *half = &operand(self, second, 1)->shape;
    const int64_t count = wk_shape_count(half);
    wk_map map = wk_map_row_major(half), lower = wk_node_map(first), upper = wk_node_map(second);
    upper.offset -= count;
    return operand(self, first, 0)->op == WK_OP_undefined && second->shape.rank == half->rank + 1 &&
           wk_shape_count(&second->shape) == 2 * count &&
           wk_shape_equal(half, &operand(self, first, 1)->shape) && wk_map_equal(half, &map, &lower) &&
           wk_map_equal(half, &map, &upper);
}

/* So the parts of a complex value go from op to op without being joined. */
static wk_id view_one_half(simplifier *self, const wk_node *view) {
    const wk_node *second = operand(self, view, 0), *first = operand(self, second, 0);
    wk_shape shape = view->shape;
    wk_map map = wk_node_map(view);
    int64_t count = wk_shape_count(&second->shape) / 2, lowest, highest;
    wk_map_range(&shape, &map, &lowest, &highest);
    if (highest < count) return add_view(self, first->operands[1], &shape, &map);
    map.offset -= count;
    return lowest >= count ? add_view(self, second->operands[1], &shape, &map) : WK_NO_VALUE;
}

/* Halves that are views of one value, and differ only in their offset, are one view of it. */
static wk_id view_both_halves(simplifier *self, const wk_node *second) {
    const wk_node *lower = operand(self, operand(self, second, 0), 1), *upper = operand(self, second, 1);
    if (lower->op != WK_OP_view || upper->op != WK_OP_view || lower->operands[0] != upper->operands[0])
        return WK_NO_VALUE;
    wk_map map = wk_node_map(lower), other = wk_node_map(upper),
           both = {map.offset, {other.offset - map.offset}};
    other.offset = map.offset;
    if (!wk_map_equal(&lower->shape, &map, &other)) return WK_NO_VALUE;
    wk_shape shape = {lower->shape.rank + 1, {2}};
    for (int d = 0; d < lower->shape.rank; d++)
        shape.sizes[d + 1] = lower->shape.sizes[d], both.strides[d + 1] = map.strides[d];
    return wk_shape_equal(&shape, &second->shape) ? add_view(self, lower->operands[0], &shape, &both)
                                                  : WK_NO_VALUE;
}

static wk_id simplify_view(simplifier *self, const wk_node *view) {
    const wk_node *source = operand(self, view, 0);
    wk_map map = wk_node_map(view);
    if (wk_is_reshape(self->graph, view) && wk_shape_equal(&view->shape, &source->shape))
        return view->operands[0];
    if (source->op == WK_OP_constant) {
        int64_t attributes[2 + WK_MAX_RANK] = {source->attributes[0], source->attributes[1]};
        memcpy(attributes + 2, view->shape.sizes, sizeof view->shape.sizes);
        return settle(self,
                      wk_graph_add(self->graph, WK_OP_constant, 0, NULL, 2 + view->shape.rank, attributes));
    }
    if (joins_halves(self, source)) return view_one_half(self, view);
    if (source->op != WK_OP_view && source->op != WK_OP_update) return WK_NO_VALUE;
    wk_map inner = wk_node_map(source);
    if (source->op == WK_OP_view)
        return wk_map_compose(&view->shape, &map, &source->shape, &inner, &map)
                   ? add_view(self, source->operands[0], &view->shape, &map)
                   : WK_NO_VALUE;
    bool reads_back = wk_shape_equal(&view->shape, &operand(self, source, 1)->shape) &&
                      wk_map_equal(&view->shape, &map, &inner);
    return reads_back ? source->operands[1] : WK_NO_VALUE;
}

/* An update of every element is a view of its source. */
static wk_id simplify_update(simplifier *self, const wk_node *update) {
    if (joins_halves(self, update)) return view_both_halves(self, update);
    wk_shape source = operand(self, update, 1)->shape;
    wk_map map = wk_node_map(update);
    if (wk_shape_count(&source) != wk_shape_count(&update->shape) || !wk_map_is_dense(&source, &map))
        return WK_NO_VALUE;
    wk_shape ordered;
    wk_map permutation = wk_order_dimensions(&source, &map, &ordered);
    wk_map reshape = wk_map_row_major(&update->shape);
    return add_view(self, add_view(self, update->operands[1], &ordered, &permutation), &update->shape,
                    &reshape);
}

static bool holds_all_of(wk_dtype wide, wk_dtype narrow) {
    if (narrow == WK_BOOL) return true;
    return wk_dtype_is_float(wide) == wk_dtype_is_float(narrow) &&
           wk_dtype_size(wide) > wk_dtype_size(narrow);
}

static wk_id simplify_cast(simplifier *self, const wk_node *cast) {
    const wk_node *source = operand(self, cast, 0);
    if (source->dtype == cast->dtype) return cast->operands[0];
    if (source->op == WK_OP_cast && operand(self, source, 0)->dtype == cast->dtype &&
        holds_all_of(source->dtype, cast->dtype))
        return source->operands[0];
    return WK_NO_VALUE;
}

/* A constant's value as the loop would hold it, for the dtypes where C computes what the loop does. */
static bool read_constant(const wk_node *node, double *value) {
    if (node->op != WK_OP_constant || (node->dtype != WK_F32 && node->dtype != WK_F64)) return false;
    *value = node->dtype == WK_F32 ? (float)wk_node_number(node) : wk_node_number(node);
    return true;
}

/* Rounding one of these results to double and then to float gives the float result. */
static wk_id fold(simplifier *self, const wk_node *node) {
    double a, b = 0, result;
    if (!read_constant(operand(self, node, 0), &a) || (node->dtype != WK_F32 && node->dtype != WK_F64) ||
        (node->operand_count > 1 && !read_constant(operand(self, node, 1), &b)))
        return WK_NO_VALUE;
    switch (node->op) {
    case WK_OP_cast: result = a; break;
    case WK_OP_neg: result = -a; break;
    case WK_OP_sqrt: result = sqrt(a); break;
    case WK_OP_add: result = a + b; break;
    case WK_OP_sub: result = a - b; break;
    case WK_OP_mul: result = a * b; break;
    case WK_OP_div: result = a / b; break;
    default: return WK_NO_VALUE;
    }
    return settle(self, wk_graph_add_constant(self->graph, node->dtype, &node->shape, result));
}

/* The operand that the op passes through unchanged, or -1. A float's x + 0 is not x when x is -0. */
static int identity_operand(const simplifier *self, const wk_node *node) {
    switch (node->op) {
    case WK_OP_copy: return 0;
    case WK_OP_mul:
        return wk_is_number(operand(self, node, 1), 1) ? 0 : wk_is_number(operand(self, node, 0), 1) ? 1 : -1;
    case WK_OP_div:
    case WK_OP_require: return wk_is_number(operand(self, node, 1), 1) ? 0 : -1;
    case WK_OP_add:
        if (wk_dtype_is_float(node->dtype)) return -1;
        return wk_is_number(operand(self, node, 1), 0) ? 0 : wk_is_number(operand(self, node, 0), 0) ? 1 : -1;
    case WK_OP_select:
        return wk_is_number(operand(self, node, 0), 1) ? 1 : wk_is_number(operand(self, node, 0), 0) ? 2 : -1;
    default: return -1;
    }
}

/* Autograd adds up a shared weight's gradient from transposed products. Transposing the sum instead lets each
 * product's epilogue do the addition. */
static wk_id add_before_view(simplifier *self, const wk_node *add) {
    const wk_node *a = operand(self, add, 0), *b = operand(self, add, 1);
    if (a->op != WK_OP_view || b->op != WK_OP_view || !wk_shape_equal(&a->shape, &b->shape))
        return WK_NO_VALUE;
    const wk_node *first = operand(self, a, 0), *second = operand(self, b, 0);
    wk_map map = wk_node_map(a), other = wk_node_map(b);
    bool has_product = first->op == WK_OP_matmul || second->op == WK_OP_matmul;
    if (!has_product || !wk_shape_equal(&first->shape, &second->shape) ||
        wk_shape_count(&first->shape) != wk_shape_count(&a->shape) || !wk_map_equal(&a->shape, &map, &other))
        return WK_NO_VALUE;
    return add_view(self, add_sum(self, a->operands[0], b->operands[0]), &add->shape, &map);
}

static wk_id simplify_pointwise(simplifier *self, const wk_node *node) {
    int kept = identity_operand(self, node);
    if (kept >= 0) {
        wk_map broadcast = wk_map_broadcast(&node->shape, &operand(self, node, kept)->shape);
        return add_view(self, node->operands[kept], &node->shape, &broadcast);
    }
    wk_id simpler = WK_NO_VALUE;
    if (node->op == WK_OP_cast) simpler = simplify_cast(self, node);
    if (node->op == WK_OP_add) simpler = add_before_view(self, node);
    return simpler != WK_NO_VALUE ? simpler : fold(self, node);
}

/* A weight of halves is widened as it is read, to the same bits. */
static wk_id simplify_matmul(simplifier *self, const wk_node *matmul) {
    const wk_node *cast = &self->graph->nodes[wk_root(self->graph, matmul->operands[1])];
    wk_shape shape = operand(self, matmul, 1)->shape;
    wk_map map = wk_map_row_major(&shape);
    if (cast->op != WK_OP_cast || cast->dtype != WK_F32) return WK_NO_VALUE;
    wk_dtype narrow = operand(self, cast, 0)->dtype;
    if ((narrow != WK_F16 && narrow != WK_BF16) ||
        !wk_map_to_root(self->graph, matmul->operands[1], &shape, &map))
        return WK_NO_VALUE;
    wk_id operands[] = {matmul->operands[0], add_view(self, cast->operands[0], &shape, &map)};
    wk_id id = wk_graph_add(self->graph, WK_OP_matmul, 2, operands, 0, NULL);
    self->graph->nodes[id].precision = matmul->precision;
    return settle(self, id);
}

static wk_id apply_rules(simplifier *self, const wk_node *node) {
    if (node->op == WK_OP_view) return simplify_view(self, node);
    if (node->op == WK_OP_matmul) return simplify_matmul(self, node);
    if (node->op == WK_OP_update) return simplify_update(self, node);
    return wk_node_class(node) == WK_POINTWISE ? simplify_pointwise(self, node) : WK_NO_VALUE;
}

/* The simplest value that equals the node just added. */
static wk_id settle(simplifier *self, wk_id id) {
    wk_node *stored = &self->graph->nodes[id];
    if (stored->op == WK_OP_input) return id;
    if (wk_ops[stored->op].flags & WK_COMMUTES && stored->operands[0] > stored->operands[1]) {
        wk_id first = stored->operands[0];
        stored->operands[0] = stored->operands[1];
        stored->operands[1] = first;
    }
    wk_node node = *stored;
    wk_id simpler = ++self->depth > DEEPEST ? WK_NO_VALUE : apply_rules(self, &node);
    self->depth--;
    return simpler != WK_NO_VALUE ? simpler : share(self, id);
}

wk_graph *wk_simplify(const wk_graph *graph, wk_arena *arena) {
    wk_rewrite rewrite = wk_rewrite_start(graph, arena);
    uint64_t slots = 16;
    while (slots < 4 * (uint64_t)graph->node_count) slots *= 2;
    simplifier self = {rewrite.to, WK_NEW(arena, wk_id, slots), slots - 1, 0, 0};
    for (wk_id id = 0; id < graph->node_count; id++)
        rewrite.renamed[id] = settle(&self, wk_rewrite_keep(&rewrite, id));
    return wk_drop_dead(wk_rewrite_finish(&rewrite), arena);
}
