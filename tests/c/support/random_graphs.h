/* Seeded random graphs of views, writes, loops and kernels, with every placement of the outputs. Values are
 * small integers, so that results are exact. */
#ifndef WK_TESTS_RANDOM_GRAPHS_H
#define WK_TESTS_RANDOM_GRAPHS_H

#include "check.h"
#include "passes/rewrite.h"

enum { MOST_VALUES = 256, MOST_PORTS = 128 };

static wk_graph *graph;
static wk_id values[MOST_VALUES];
static int value_count;

static inline bool one_in(int n) { return random_between(1, n) == 1; }
static inline wk_shape shape_of(wk_id id) { return graph->nodes[id].shape; }

static inline wk_id add(wk_op op, const wk_id *operands, int attribute_count, const int64_t *attributes) {
    wk_id id = wk_graph_add(graph, op, wk_ops[op].operand_count, operands, attribute_count, attributes);
    CHECK(id != WK_NO_VALUE, "%s", graph->error.message);
    return id;
}

static inline wk_id scalar(double value) {
    return wk_graph_add_constant(graph, WK_F32, &(wk_shape){0}, value);
}
static inline wk_id bounded(wk_id value) {
    return add(WK_OP_clamp, (wk_id[]){value, scalar(-5), scalar(6)}, 0, NULL);
}
static inline wk_id pick(void) {
    return values[random_between(one_in(2) ? 0 : wk_max(value_count - 2, 0), value_count - 1)];
}

static inline wk_shape random_shape(void) {
    static const int64_t sizes[] = {1, 2, 2, 3, 3, 4, 4, 6, 9};
    wk_shape shape = {.rank = (int)random_between(0, 4)};
    for (int d = 0; d < shape.rank; d++)
        shape.sizes[d] = one_in(100) ? 0 : sizes[random_between(0, WK_COUNT_OF(sizes) - 1)];
    if (shape.rank && one_in(12)) shape.sizes[0] *= 17;
    if (one_in(40))
        shape = (wk_shape){3, {2, random_between(47, 48), 96}}; /* large enough for threads and row tiles */
    return shape;
}

static inline wk_map random_layout(const wk_shape *shape) {
    wk_map order = {0};
    for (int d = 0; d < shape->rank; d++) order.strides[d] = random_between(1, 100);
    wk_map layout = one_in(2) ? wk_map_row_major(shape) : wk_map_dense_like(shape, &order);
    for (int d = 0, gap = one_in(6) ? 2 : 1; d < shape->rank; d++) layout.strides[d] *= gap;
    return layout;
}

/* A value of this shape: an old one, a reshaped one, a constant or a new input. */
static inline wk_id shaped(wk_shape shape) {
    for (int tries = 0; tries < 6; tries++) {
        wk_id old = pick();
        if (wk_shape_count(&graph->nodes[old].shape) == wk_shape_count(&shape))
            return wk_add_reshape(graph, old, &shape);
    }
    if (one_in(5) || graph->input_count == MOST_PORTS)
        return wk_graph_add_constant(graph, WK_F32, &shape, (double)random_between(0, 2));
    if (one_in(8))
        return bounded(add(WK_OP_cast, (wk_id[]){add(WK_OP_iota, NULL, shape.rank, shape.sizes)}, 1,
                           (int64_t[]){WK_F32}));
    wk_map layout = random_layout(&shape);
    return wk_graph_add_input(graph, WK_F32, &shape, layout.strides);
}

static inline wk_id broadcasting_to(wk_shape shape) {
    for (int d = 0, shrinks = one_in(2); d < shape.rank; d++)
        if (shrinks && !one_in(3)) shape.sizes[d] = 1;
    return shaped(shape);
}

/* Changes `shape` into that of a slice, flip and transposition of it, and returns their map. */
static inline wk_map random_window(wk_shape *shape) {
    if (one_in(4)) *shape = (wk_shape){1, {wk_shape_count(shape)}};
    wk_map map = wk_map_row_major(shape);
    for (int d = 0; d < shape->rank && wk_shape_count(shape); d++) {
        if (one_in(3)) {
            int64_t start = random_between(0, shape->sizes[d] - 1), step = random_between(1, 2);
            map.offset += start * map.strides[d];
            map.strides[d] *= step;
            shape->sizes[d] = random_between(1, wk_ceil_div(shape->sizes[d] - start, step));
        }
        if (one_in(8)) {
            map.offset += (shape->sizes[d] - 1) * map.strides[d];
            map.strides[d] *= -1;
        }
        if (d && one_in(3)) {
            int64_t size = shape->sizes[d], stride = map.strides[d];
            shape->sizes[d] = shape->sizes[d - 1], map.strides[d] = map.strides[d - 1];
            shape->sizes[d - 1] = size, map.strides[d - 1] = stride;
        }
    }
    return map;
}

static inline wk_id random_view(wk_id value) {
    wk_shape shape = shape_of(value);
    wk_map map = random_window(&shape);
    if (shape.rank && shape.rank < 5 && shape.sizes[0] > 1 && wk_shape_count(&shape) < 2000 &&
        one_in(5)) { /* expands or unfolds */
        map.strides[shape.rank] = one_in(2) ? 0 : map.strides[0];
        shape.sizes[0]--;
        shape.sizes[shape.rank++] = 2;
    }
    return wk_graph_add_view(graph, value, &shape, &map);
}

static inline wk_id random_update(wk_id base) {
    wk_shape shape = shape_of(base);
    wk_map map = random_window(&shape);
    wk_id source = shaped(shape);
    if (one_in(2))
        source =
            bounded(add(WK_OP_sub, (wk_id[]){wk_graph_add_view(graph, base, &shape, &map), source}, 0, NULL));
    return wk_graph_add_update(graph, base, source, &map);
}

/* Of two or three parts, which are mostly of one size. */
static inline wk_id concatenation(wk_id first) {
    wk_shape part = shape_of(first), whole = part;
    if (!part.rank || wk_shape_count(&part) > 2000) return first;
    int axis = (int)random_between(0, part.rank - 1), count = (int)random_between(2, 3);
    int64_t sizes[3] = {part.sizes[axis], part.sizes[axis] + one_in(4), part.sizes[axis]};
    for (int i = 1; i < count; i++) whole.sizes[axis] += sizes[i];
    int64_t attributes[1 + WK_MAX_RANK] = {WK_F32};
    memcpy(attributes + 1, whole.sizes, sizeof whole.sizes);
    wk_map map = wk_map_row_major(&whole);
    wk_id result = add(WK_OP_undefined, NULL, 1 + whole.rank, attributes);
    for (int i = 0; i < count; map.offset += sizes[i++] * map.strides[axis]) {
        part.sizes[axis] = sizes[i];
        result = wk_graph_add_update(graph, result, i ? shaped(part) : first, &map);
    }
    if (one_in(2)) return result;
    wk_id other = add(WK_OP_neg, (wk_id[]){broadcasting_to(whole)}, 0, NULL);
    return add(WK_OP_sub, (wk_id[]){result, other}, 0, NULL);
}

static inline wk_id random_indexing(wk_id table) {
    int64_t count = wk_shape_count(&graph->nodes[table].shape);
    if (count < 8) return table;
    wk_id index =
        add(WK_OP_clamp, (wk_id[]){shaped((wk_shape){2, {3, random_between(1, 2)}}), scalar(0), scalar(6)}, 0,
            NULL);
    wk_id holds = add(WK_OP_lt, (wk_id[]){index, scalar(7)}, 0, NULL);
    index = add(WK_OP_require, (wk_id[]){index, holds}, 1, (int64_t[]){0});
    index = add(WK_OP_cast, &index, 1, (int64_t[]){WK_I64});
    if (one_in(2)) return add(WK_OP_gather, (wk_id[]){table, index}, 5, (int64_t[]){0, 3, 2, 0, 1});
    wk_id operands[] = {table, shaped((wk_shape){2, {3, 2}}), index};
    return add(WK_OP_scatter, operands, 4, (int64_t[]){one_in(2), count - 8, 0, 1});
}

static inline wk_id random_product(wk_id value) {
    wk_shape shape = shape_of(value);
    int64_t channels = random_between(1, 9);
    wk_shape per_channel = {shape.rank - 1, {channels, 1, 1}};
    if (shape.rank == 2)
        value =
            add(WK_OP_matmul, (wk_id[]){value, shaped((wk_shape){2, {shape.sizes[1], channels}})}, 0, NULL);
    else if (shape.rank == 4 && wk_shape_count(&shape))
        value = add(WK_OP_conv, (wk_id[]){value, shaped((wk_shape){4, {channels, shape.sizes[1], 1, 1}})}, 7,
                    (int64_t[]){1, 1, 0, 0, 1, 1, 1});
    else
        return value;
    if (one_in(2)) value = add(WK_OP_add, (wk_id[]){value, broadcasting_to(per_channel)}, 0, NULL);
    if (one_in(2))
        value = add(WK_OP_fma, (wk_id[]){value, shaped(per_channel), shaped(per_channel)}, 0, NULL);
    if (one_in(2)) value = add(WK_OP_add, (wk_id[]){broadcasting_to(shape_of(value)), value}, 0, NULL);
    if (one_in(3)) {
        wk_id negated = add(WK_OP_neg, &value, 0, NULL),
              other = one_in(2) ? value : broadcasting_to(shape_of(value));
        value = add(WK_OP_sub, (wk_id[]){other, negated}, 0, NULL);
    }
    return bounded(value);
}

static inline wk_id random_node(void) {
    wk_id a = pick();
    wk_shape shape = shape_of(a);
    int64_t reduction[] = {random_between(0, (1 << shape.rank) - 1), WK_F32};
    if (wk_shape_count(&shape) > 4096 && shape.rank > 1 && one_in(2)) {
        reduction[0] = 1 << (shape.rank - 1);
        return add(WK_OP_sub, (wk_id[]){a, bounded(add(WK_OP_sum, &a, 2, reduction))}, 0, NULL);
    }
    switch (random_between(0, 13)) {
    case 0: return add(one_in(2) ? WK_OP_neg : WK_OP_copy, &a, 0, NULL);
    case 1: return add(WK_OP_sub, (wk_id[]){a, broadcasting_to(shape)}, 0, NULL);
    case 2: return add(WK_OP_add, (wk_id[]){broadcasting_to(shape), a}, 0, NULL);
    case 3: return bounded(add(WK_OP_mul, (wk_id[]){a, broadcasting_to(shape)}, 0, NULL));
    case 4: {
        wk_id condition = add(WK_OP_lt, (wk_id[]){broadcasting_to(shape), scalar(1)}, 0, NULL);
        return add(WK_OP_select, (wk_id[]){condition, a, broadcasting_to(shape)}, 0, NULL);
    }
    case 5:
        return bounded(add(one_in(2) && wk_shape_count(&shape) ? WK_OP_amax : WK_OP_sum, &a, 2, reduction));
    case 6: return bounded(add(WK_OP_dot, (wk_id[]){a, broadcasting_to(shape)}, 2, reduction));
    case 7:
    case 8: return random_view(a);
    case 9:
    case 10: return random_update(a);
    case 11: return one_in(2) ? concatenation(a) : random_indexing(a);
    default: return random_product(a);
    }
}

static inline void add_random_outputs(void) {
    bool written[MOST_PORTS] = {0};
    for (int64_t left = random_between(1, 5); left > 0; left--) {
        wk_graph_output output = {.value = pick(), .placement = one_in(2) ? WK_ANY_LAYOUT : WK_GIVEN_LAYOUT};
        output.layout = random_layout(&graph->nodes[output.value].shape);
        for (int i = 0; i < graph->input_count && output.placement != WK_INTO_INPUT; i++) {
            if (written[i] ||
                !wk_shape_equal(&graph->nodes[graph->inputs[i]].shape, &graph->nodes[output.value].shape) ||
                one_in(3))
                continue;
            written[i] = true;
            output.placement = WK_INTO_INPUT;
            output.input = i;
        }
        CHECK(wk_graph_add_output(graph, &output) == WK_OK, "%s", graph->error.message);
    }
}

/* Makes `graph` anew, from the values that `next_node` adds. */
static inline void build_random_graph(wk_id (*next_node)(void)) {
    wk_shape shape = random_shape();
    wk_map layout = random_layout(&shape);
    graph = wk_graph_new();
    values[0] = wk_graph_add_input(graph, WK_F32, &shape, layout.strides);
    value_count = 1;
    for (int64_t left = random_between(1, 14); left > 0; left--) {
        wk_id value = next_node();
        values[value_count++] = value;
    }
    add_random_outputs();
}

static inline float *small_integers(size_t bytes) {
    float *array = malloc(bytes ? bytes : 1);
    CHECK(array, "out of memory");
    for (size_t i = 0; i < bytes / sizeof(float); i++) array[i] = (float)random_between(-4, 4);
    return array;
}

#endif
