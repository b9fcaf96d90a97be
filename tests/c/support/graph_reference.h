/* Evaluates a float32 graph one node and one element at a time: the oracle for the compiler. */
#ifndef WK_TESTS_GRAPH_REFERENCE_H
#define WK_TESTS_GRAPH_REFERENCE_H

#include "check.h"
#include "ir/print.h"
#include "passes/rewrite.h"
#include "runtime/program.h"
#include <math.h>

/* Where `map` puts the element at row-major `position` of `shape`. */
static inline int64_t locate(const wk_shape *shape, const wk_map *map, int64_t position) {
    int64_t place = map->offset;
    for (int d = shape->rank; d-- > 0; position /= shape->sizes[d])
        place += position % shape->sizes[d] * map->strides[d];
    return place;
}

typedef struct {
    const wk_graph *graph;
    const wk_node *node;
    double **values; /* by node, in row-major order */
    double *result;
} evaluation;

static inline double broadcast_element(const evaluation *self, int operand, const wk_shape *space,
                                       int64_t position) {
    if (operand >= self->node->operand_count) return 0;
    wk_id id = self->node->operands[operand];
    wk_map map = wk_map_broadcast(space, &self->graph->nodes[id].shape);
    return self->values[id][locate(space, &map, position)];
}

static inline double apply(wk_op op, double a, double b, double c) {
    switch (op) {
    case WK_OP_copy:
    case WK_OP_cast:
    case WK_OP_require: return a;
    case WK_OP_neg: return -a;
    case WK_OP_add: return a + b;
    case WK_OP_sub: return a - b;
    case WK_OP_mul: return a * b;
    case WK_OP_lt: return a < b;
    case WK_OP_fma: return a * b + c;
    case WK_OP_clamp: return fmin(fmax(a, b), c);
    case WK_OP_select: return a != 0 ? b : c;
    default: CHECK(false, "no reference for %s", wk_ops[op].name);
    }
    return 0;
}

static inline void evaluate_loop(const evaluation *self) {
    const wk_node *node = self->node;
    wk_shape space = wk_node_space(self->graph, node);
    wk_map target = wk_map_broadcast(&space, &node->shape);
    for (int64_t i = 0; i < wk_shape_count(&node->shape); i++)
        self->result[i] = node->op == WK_OP_amax ? -INFINITY : 0;
    for (int64_t i = 0; i < wk_shape_count(&space); i++) {
        double a = broadcast_element(self, 0, &space, i), b = broadcast_element(self, 1, &space, i);
        double *to = &self->result[locate(&space, &target, i)];
        if (wk_node_class(node) == WK_POINTWISE)
            *to = apply(node->op, a, b, broadcast_element(self, 2, &space, i));
        else
            *to = node->op == WK_OP_amax ? fmax(*to, a) : *to + (node->op == WK_OP_dot ? a * b : a);
    }
}

static inline void evaluate_move(const evaluation *self) {
    const wk_node *node = self->node;
    const double *first = self->values[node->operands[0]];
    const wk_shape *space = wk_has_base(node) ? &self->graph->nodes[node->operands[1]].shape : &node->shape;
    wk_map map = wk_node_map(node);
    if (wk_has_base(node)) memcpy(self->result, first, sizeof(double) * (size_t)wk_shape_count(&node->shape));
    for (int64_t i = 0; i < wk_shape_count(space); i++) {
        int64_t at =
            locate(space, &map, i) + (int64_t)broadcast_element(self, wk_has_base(node) ? 2 : 1, space, i);
        if (!wk_has_base(node))
            self->result[i] = first[at];
        else if (node->op == WK_OP_scatter && node->attributes[0])
            self->result[at] += self->values[node->operands[1]][i];
        else
            self->result[at] = self->values[node->operands[1]][i];
    }
}

/* A matmul of two matrices, or a convolution with a 1x1 kernel and no groups. */
static inline void evaluate_product(const evaluation *self) {
    const double *a = self->values[self->node->operands[0]], *b = self->values[self->node->operands[1]];
    const int64_t *sizes = self->node->shape.sizes, columns = sizes[1];
    int64_t depth = self->graph->nodes[self->node->operands[0]].shape.sizes[1];
    bool is_conv = self->node->op == WK_OP_conv;
    int64_t pixels = is_conv ? sizes[2] * sizes[3] : 1;
    for (int64_t i = 0; i < wk_shape_count(&self->node->shape); i++) {
        int64_t pixel = i % pixels, column = i / pixels % columns, row = i / pixels / columns;
        for (int64_t k = 0; k < depth; k++)
            self->result[i] += a[(row * depth + k) * pixels + pixel] *
                               b[is_conv ? column * depth + k : k * columns + column];
    }
}

/* Every node's elements, in `arena`. */
static inline double **evaluate(const wk_graph *graph, float *const *inputs, wk_arena *arena) {
    double **values = WK_NEW(arena, double *, graph->node_count);
    for (wk_id id = 0; id < graph->node_count; id++) {
        const wk_node *node = &graph->nodes[id];
        int64_t count = wk_shape_count(&node->shape);
        evaluation self = {graph, node, values, values[id] = WK_NEW(arena, double, count)};
        if (node->op == WK_OP_input) {
            wk_map layout = wk_node_map(node);
            for (int64_t i = 0; i < count; i++) self.result[i] = (*inputs)[locate(&node->shape, &layout, i)];
            inputs++;
        } else if (wk_node_class(node) == WK_SOURCE) {
            for (int64_t i = 0; i < count; i++)
                self.result[i] = node->op == WK_OP_constant ? wk_node_number(node)
                                 : node->op == WK_OP_iota   ? (double)i
                                                            : 0;
        } else if (wk_node_class(node) == WK_POINTWISE || wk_node_class(node) == WK_REDUCTION) {
            evaluate_loop(&self);
        } else if (node->op == WK_OP_matmul || node->op == WK_OP_conv) {
            evaluate_product(&self);
        } else {
            evaluate_move(&self);
        }
    }
    return values;
}

static inline void check_port(const wk_graph *graph, const wk_port *port, const float *array,
                              const double *expected, unsigned disabled_passes) {
    for (int64_t i = 0; i < wk_shape_count(&port->shape); i++) {
        float got = array[locate(&port->shape, &port->layout, i)];
        wk_text text = {0};
        if (got != expected[i]) wk_print_graph(&text, graph);
        CHECK(got == expected[i], "element %d is %g, not %g, without passes %#x:\n%s", (int)i, got,
              expected[i], disabled_passes, text.data);
    }
}

#endif
