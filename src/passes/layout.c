/* Convolutions and poolings work in channels-last, and element-wise ops follow their operands, so a network
 * changes layout only at its ends. A copy is an element-wise op: after a loop, it costs nothing. */
#include "ir/attention.h"
#include "passes/rewrite.h"
#include "passes/schedule.h"

typedef struct {
    wk_rewrite rewrite;
    const wk_backend *backend;
    wk_map *layouts;                  /* by node of the new graph */
    wk_id *copies;                    /* by node of the new graph: its latest copy, or 0 */
    wk_id (*results)[WK_MAX_RESULTS]; /* by kernel of the old graph: its further results so far, or 0 */
    wk_map *wishes; /* by node of the old graph: the layout that its users would like, if `has_wish` */
    bool *has_wish;
    bool optimises;
} chooser;

static const wk_node *node_of(const chooser *self, wk_id id) { return &self->rewrite.to->nodes[id]; }

static bool has_strides(const chooser *self, wk_id id, wk_map wanted) {
    wanted.offset = self->layouts[id].offset;
    return wk_map_equal(&node_of(self, id)->shape, &self->layouts[id], &wanted);
}

static bool is_in_memory(const chooser *self, wk_id id) {
    const wk_node *root = node_of(self, wk_root(self->rewrite.to, id));
    return root->op == WK_OP_input || wk_node_class(root) != WK_SOURCE;
}

/* Whether `id` is a value in memory, or a view of each of its elements once. */
static bool is_whole(const chooser *self, wk_id id) {
    const wk_node *node = node_of(self, id), *root = node_of(self, wk_root(self->rewrite.to, id));
    return is_in_memory(self, id) && wk_shape_count(&node->shape) == wk_shape_count(&root->shape) &&
           wk_map_is_dense(&node->shape, &self->layouts[id]);
}

static wk_id add_copy(chooser *self, wk_id value, wk_map layout) {
    wk_id copy = wk_graph_add(self->rewrite.to, WK_OP_copy, 1, &value, 0, NULL);
    self->layouts[copy] = layout;
    return copy;
}

/* The value, in memory, with these strides. */
static wk_id in_layout(chooser *self, wk_id value, wk_map layout) {
    if (is_in_memory(self, value) && has_strides(self, value, layout)) return value;
    if (!self->copies[value] || !has_strides(self, self->copies[value], layout))
        self->copies[value] = add_copy(self, value, layout);
    return self->copies[value];
}

static wk_id in_row_major(chooser *self, wk_id value) {
    return in_layout(self, value, wk_map_row_major(&node_of(self, value)->shape));
}

/* Whether the value has all the dimensions of `shape` in memory, and so an opinion on their order. */
static bool orders(const chooser *self, wk_id id, const wk_shape *shape) {
    if (!is_in_memory(self, id) || !wk_shape_equal(&node_of(self, id)->shape, shape)) return false;
    for (int d = 0; d < shape->rank; d++)
        if (shape->sizes[d] > 1 && self->layouts[id].strides[d] == 0) return false;
    return true;
}

static wk_map wished_or_row_major(const chooser *self, wk_id old) {
    return self->has_wish[old] ? self->wishes[old] : wk_map_row_major(&self->rewrite.from->nodes[old].shape);
}

/* The order of an operand: one that the users like, else a computed one's, else an input's. */
static wk_map follow_operands(const chooser *self, const wk_node *node, wk_id old) {
    wk_shape space = wk_node_space(self->rewrite.to, node);
    wk_map best = wished_or_row_major(self, old);
    int best_rank = 0;
    for (int i = 0; self->optimises && i < node->operand_count; i++) {
        wk_id operand = node->operands[i];
        if (!orders(self, operand, &space)) continue;
        wk_map layout = wk_map_dense_like(&node->shape, &self->layouts[operand]);
        bool is_liked = self->has_wish[old] && wk_map_equal(&node->shape, &layout, &self->wishes[old]);
        int rank = is_liked                                                               ? 3
                   : node_of(self, wk_root(self->rewrite.to, operand))->op != WK_OP_input ? 2
                                                                                          : 1;
        if (rank > best_rank) best = layout, best_rank = rank;
    }
    return best;
}

/* The layout for a base that is not in memory yet: a concatenation's is that of its first part. */
static wk_map fresh_base_layout(const chooser *self, const wk_node *node, wk_id old) {
    const wk_shape *source = &node_of(self, node->operands[1])->shape;
    if (node->op == WK_OP_scatter || !self->optimises) return wk_map_row_major(&node->shape);
    if (self->has_wish[old] || source->rank != node->shape.rank || !orders(self, node->operands[1], source))
        return wished_or_row_major(self, old);
    for (int d = 0; d < source->rank; d++)
        if (source->sizes[d] == 1 && node->shape.sizes[d] > 1) return wk_map_row_major(&node->shape);
    return wk_map_dense_like(&node->shape, &self->layouts[node->operands[1]]);
}

static bool can_write(const chooser *self, const wk_node *node, const wk_map *layout) {
    wk_map map = wk_node_map(node), row_major = wk_map_row_major(&node->shape);
    if (node->op == WK_OP_scatter) return wk_map_equal(&node->shape, layout, &row_major);
    return wk_map_compose(&node_of(self, node->operands[1])->shape, &map, &node->shape, layout, &map);
}

/* Makes the first operand a whole value that the node's map can write to, and returns its layout. */
static wk_map prepare_base(chooser *self, wk_node *node, wk_id old) {
    wk_id *base = &node->operands[0];
    if (is_whole(self, *base) && can_write(self, node, &self->layouts[*base])) return self->layouts[*base];
    wk_map layout = fresh_base_layout(self, node, old);
    if (!can_write(self, node, &layout)) layout = wk_map_row_major(&node->shape);
    const wk_node *original = &self->rewrite.from->nodes[self->rewrite.from->nodes[old].operands[0]];
    if (original->op == WK_OP_undefined) {
        *base = wk_graph_import(self->rewrite.to, original, NULL);
        self->layouts[*base] = layout;
    } else {
        *base = add_copy(self, *base, layout);
    }
    return layout;
}

/* Has the family choose the layouts of the kernel's operands, and that of one result. */
static wk_layout_choice ask_family(const chooser *self, wk_kernel *kernel, const wk_node *result,
                                   const wk_map *wish) {
    const wk_family *family = wk_family_of(self->backend, kernel->node->op);
    wk_layout_choice choice = {.wish = wish, .optimises = self->optimises};
    int count = kernel->node->operand_count;
    kernel->arrays[count] = result;
    kernel->layouts[count] = wk_map_row_major(&result->shape);
    if (family->choose_layouts) family->choose_layouts(kernel, &choice);
    /* An epilogue's operands are dense, and those with an element for each of the result's lie as it does. */
    for (int i = wk_ops[kernel->node->op].operand_count; i < count; i++) {
        bool is_like_result = kernel->arrays[i]->shape.rank == result->shape.rank;
        kernel->layouts[i] =
            is_like_result ? kernel->layouts[count] : wk_map_row_major(&kernel->arrays[i]->shape);
        choice.preferred = (choice.preferred & ~(1u << i)) | (is_like_result & choice.preferred >> count)
                                                                 << i;
    }
    return choice;
}

static wk_map prepare_kernel(chooser *self, wk_node *node, wk_id old) {
    const wk_node *producer = node->op == WK_OP_result ? node_of(self, node->operands[0]) : node;
    wk_kernel kernel = wk_kernel_of(self->rewrite.to, producer, self->layouts);
    int count = producer->operand_count;
    for (int i = 0; i < count; i++)
        if (!is_in_memory(self, producer->operands[i]))
            kernel.layouts[i] = wk_map_row_major(&kernel.arrays[i]->shape);
    wk_layout_choice choice =
        ask_family(self, &kernel, node, self->has_wish[old] ? &self->wishes[old] : NULL);
    for (int i = wk_has_base(node); producer == node && i < count; i++) {
        bool is_bound =
            i >= wk_epilogue_operand(node, WK_WITH_CLAMP) && i < wk_epilogue_operand(node, WK_EPILOGUE_END);
        bool is_constant = node_of(self, wk_root(self->rewrite.to, node->operands[i]))->op == WK_OP_constant;
        if (!is_constant || !(is_bound || choice.unread >> i & 1))
            node->operands[i] = in_layout(self, node->operands[i], kernel.layouts[i]);
    }
    return wk_has_base(node) ? prepare_base(self, node, old) : kernel.layouts[count];
}

static wk_map prepare_view(chooser *self, wk_node *node) {
    wk_map map = wk_node_map(node), layout;
    wk_id *source = &node->operands[0];
    if (wk_map_compose(&node->shape, &map, &node_of(self, *source)->shape, &self->layouts[*source], &layout))
        return layout;
    *source = in_row_major(self, *source);
    map.offset += self->layouts[*source].offset;
    return map;
}

/* Renames the node's operands to values that it can work on, and returns its layout. */
static wk_map prepare(chooser *self, wk_node *node, wk_id old) {
    for (int i = 0; i < node->operand_count; i++)
        node->operands[i] = self->rewrite.renamed[node->operands[i]];
    switch (wk_node_class(node)) {
    case WK_SOURCE:
        if (node->op == WK_OP_constant) return (wk_map){0};
        return node->op == WK_OP_input ? wk_node_map(node) : wk_map_row_major(&node->shape);
    case WK_VIEW: return prepare_view(self, node);
    case WK_UPDATE: return prepare_base(self, node, old);
    case WK_KERNEL: return prepare_kernel(self, node, old);
    default: return follow_operands(self, node, old);
    }
}

static wk_map required_layout(const wk_graph *graph, const wk_graph_output *output) {
    return output->placement == WK_INTO_INPUT ? wk_node_map(&graph->nodes[graph->inputs[output->input]])
                                              : output->layout;
}

static void wish(chooser *self, wk_id old, wk_map layout) {
    self->wishes[old] = wk_map_dense_like(&self->rewrite.from->nodes[old].shape, &layout);
    self->has_wish[old] = true;
}

static bool is_attention_result(const wk_graph *graph, wk_id id) {
    const wk_node *node = &graph->nodes[id];
    if (node->op == WK_OP_cast) node = &graph->nodes[node->operands[0]];
    return wk_is_attention(node->op == WK_OP_result ? graph->nodes[node->operands[0]].op : node->op);
}

/* Attention's heads are joined by a permutation and a reshape, which is free if the permuted value is
 * row-major. */
static void wish_for_permutation(chooser *self, const wk_node *view) {
    const wk_shape *shape = &self->rewrite.from->nodes[view->operands[0]].shape;
    wk_map map = wk_node_map(view), own = wk_map_row_major(shape), permuted = wk_map_row_major(&view->shape),
           layout = {0};
    for (int d = 0; d < shape->rank; d++) {
        for (int e = 0; e < view->shape.rank; e++) {
            int64_t steps = map.strides[e] > 0 ? own.strides[d] / map.strides[e] : 0;
            if (steps * map.strides[e] == own.strides[d] && steps * shape->sizes[d] <= view->shape.sizes[e])
                layout.strides[d] = steps * permuted.strides[e];
        }
        if (shape->sizes[d] > 1 && !layout.strides[d]) return;
    }
    wish(self, view->operands[0], layout);
}

static void wish_for_kernel(chooser *self, const wk_node *node) {
    wk_kernel kernel = wk_kernel_of(self->rewrite.from, node, NULL);
    unsigned preferred = ask_family(self, &kernel, node, NULL).preferred;
    for (int i = 0; i < node->operand_count; i++)
        if (preferred >> i & 1) wish(self, node->operands[i], kernel.layouts[i]);
}

/* Passes the layouts that outputs and kernels need back through element-wise ops and updates. */
static void gather_wishes(chooser *self) {
    const wk_graph *graph = self->rewrite.from;
    for (const wk_graph_output *output = graph->outputs; output < graph->outputs + graph->output_count;
         output++)
        if (output->placement != WK_ANY_LAYOUT) wish(self, output->value, required_layout(graph, output));
    for (wk_id id = graph->node_count; id-- > 0;) {
        const wk_node *node = &graph->nodes[id];
        if (node->op == WK_OP_view && is_attention_result(graph, node->operands[0]))
            wish_for_permutation(self, node);
        bool passes_on =
            self->has_wish[id] && (wk_node_class(node) == WK_POINTWISE || node->op == WK_OP_update);
        for (int i = 0; passes_on && i < node->operand_count; i++)
            if (wk_shape_equal(&graph->nodes[node->operands[i]].shape, &node->shape))
                wish(self, node->operands[i], self->wishes[id]);
        if (wk_node_class(node) == WK_KERNEL && node->op != WK_OP_result) wish_for_kernel(self, node);
    }
}

/* A value for the output that no other output has, and that can be computed in the output's memory. */
static wk_id prepare_output(chooser *self, const wk_graph_output *output, bool *taken) {
    const wk_graph *from = self->rewrite.from;
    wk_id value = self->rewrite.renamed[output->value], root = wk_root(self->rewrite.to, value);
    const wk_shape *shape = &node_of(self, value)->shape;
    if (output->placement == WK_INTO_INPUT && output->value == from->inputs[output->input]) return value;
    if (wk_shape_count(shape) == 0) return value;
    wk_map layout = output->placement != WK_ANY_LAYOUT ? required_layout(from, output)
                    : orders(self, value, shape)       ? wk_map_dense_like(shape, &self->layouts[value])
                                                       : wk_map_row_major(shape);
    if (taken[root] || node_of(self, root)->op == WK_OP_input || !is_whole(self, value) ||
        !has_strides(self, value, layout))
        value = root = add_copy(self, value, layout);
    taken[root] = true;
    return value;
}

/* Nodes keep their order from here on, so the users of such a check can read the input instead of a copy. */
static bool checks_an_input(const chooser *self, const wk_node *node) {
    return node->op == WK_OP_require &&
           node_of(self, wk_root(self->rewrite.to, node->operands[0]))->op == WK_OP_input &&
           wk_shape_equal(&node->shape, &node_of(self, node->operands[0])->shape);
}

void wk_choose_layouts(wk_schedule *schedule, const wk_graph *graph, bool optimises, wk_arena *arena) {
    /* A node gains at most a copy for each operand, and an output one. */
    int most = graph->output_count, *next_output = WK_NEW(arena, int, graph->output_count);
    for (wk_id id = 0; id < graph->node_count; id++) most += 1 + graph->nodes[id].operand_count;
    chooser self = {wk_rewrite_start(graph, arena),
                    schedule->backend,
                    WK_NEW(arena, wk_map, most),
                    WK_NEW(arena, wk_id, most),
                    wk_arena_alloc(arena, sizeof *self.results * (size_t)graph->node_count),
                    WK_NEW(arena, wk_map, graph->node_count),
                    WK_NEW(arena, bool, graph->node_count),
                    optimises};
    if (optimises) gather_wishes(&self);

    /* Each node's outputs, as a list that counts from 1. */
    int *first_output = WK_NEW(arena, int, graph->node_count);
    for (int i = graph->output_count; i-- > 0;) {
        next_output[i] = first_output[graph->outputs[i].value];
        first_output[graph->outputs[i].value] = i + 1;
    }
    bool *taken = WK_NEW(arena, bool, most);
    wk_id *values = WK_NEW(arena, wk_id, graph->output_count);
    wk_graph *to = self.rewrite.to;
    for (wk_id old = 0; old < graph->node_count; old++) {
        wk_node node = graph->nodes[old];
        wk_id *result = node.op == WK_OP_result ? &self.results[node.operands[0]][node.attributes[0]] : NULL;
        if (result && *result) { /* A kernel writes each result to one place. */
            self.rewrite.renamed[old] = *result;
        } else if (node.op == WK_OP_undefined) { /* An update makes its own; any other user gets zeros. */
            self.rewrite.renamed[old] = wk_graph_add_constant(to, node.dtype, &node.shape, 0);
        } else {
            wk_map layout = prepare(&self, &node, old);
            self.rewrite.renamed[old] = wk_graph_import(to, &node, NULL);
            self.layouts[self.rewrite.renamed[old]] = layout;
            if (result) *result = self.rewrite.renamed[old];
            if (optimises && checks_an_input(&self, &node)) self.rewrite.renamed[old] = node.operands[0];
        }
        for (int i = first_output[old]; i; i = next_output[i - 1])
            values[i - 1] = prepare_output(&self, &graph->outputs[i - 1], taken);
    }
    for (int i = 0; i < graph->output_count; i++) {
        wk_graph_output output = graph->outputs[i];
        output.value = values[i];
        wk_graph_add_output(to, &output);
    }
    schedule->graph = to;
    schedule->layouts = self.layouts;
}
