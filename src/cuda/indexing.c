/* Gathers of rows, and scatters, as loops. A position outside the table reads its last element and writes
 * nothing: front ends check indices with `require`, which names the cause. */
#include "kernels/index/indexing.h"
#include "cuda/kernel.h"

typedef struct {
    const wk_cuda_layout *layout;
    const wk_node *node;
    const wk_reference *references;
    wk_shape shape;
    int64_t table_count;
    wk_cuda_loop *loop;
    int position; /* the loop's instruction */
} builder;

static const wk_node *operand_of(const builder *self, int i) {
    return &self->layout->schedule->graph->nodes[self->node->operands[i]];
}

static int add_op(const builder *self, wk_op op, wk_dtype dtype, int x, int y) {
    return wk_cuda_add(self->loop, (wk_instruction){op, dtype, {x, y}, 0, 0});
}

static int add_integer(const builder *self, wk_dtype dtype, int64_t number) {
    return wk_cuda_add(self->loop, (wk_instruction){WK_OP_constant, dtype, {0}, 0, number});
}

static int add_iota(const builder *self, wk_map map) {
    return wk_cuda_add_access(self->loop, (wk_instruction){WK_OP_iota, WK_I64, {0}, 0, map.offset},
                              map.strides, (wk_cuda_place){0});
}

/* The operand broadcasts to the loop's space. */
static int add_load(const builder *self, int i) {
    const wk_node *operand = operand_of(self, i);
    const int missing = self->shape.rank - operand->shape.rank;
    int64_t strides[WK_MAX_RANK] = {0};
    for (int d = 0; d < operand->shape.rank; d++)
        if (operand->shape.sizes[d] > 1) strides[missing + d] = self->references[i].map.strides[d];
    return wk_cuda_add_access(self->loop, (wk_instruction){.op = WK_OP_input, .dtype = operand->dtype},
                              strides, wk_cuda_place_of(self->layout, &self->references[i]));
}

static void start_loop(builder *self, wk_cuda_loop *loop) {
    *loop = (wk_cuda_loop){self->shape, .arena = self->layout->arena};
    self->loop = loop;
    const int unshifted = add_iota(self, wk_node_map(self->node));
    self->position =
        add_op(self, WK_OP_add, WK_I64, unshifted, add_load(self, self->node->operand_count - 1));
}

static int add_gather(const builder *self, wk_dtype dtype, wk_cuda_place table) {
    const wk_instruction gather = {WK_OP_gather, dtype, {self->position}, 0, self->table_count - 1};
    return wk_cuda_add_access(self->loop, gather, NULL, table);
}

static int add_is_inside(const builder *self) {
    const int from_first = add_op(self, WK_OP_le, WK_BOOL, add_integer(self, WK_I64, 0), self->position);
    const int count = add_integer(self, WK_I64, self->table_count);
    return add_op(self, WK_OP_and, WK_BOOL, from_first,
                  add_op(self, WK_OP_lt, WK_BOOL, self->position, count));
}

static void add_scatter(const builder *self, int64_t combination, int value, int condition,
                        wk_cuda_place table) {
    const wk_dtype dtype = self->loop->instructions[value].dtype;
    const wk_instruction scatter = {WK_OP_scatter, dtype, {value, self->position, condition}, 0, combination};
    wk_cuda_add_access(self->loop, scatter, NULL, table);
}

/* Of the elements that meet at a position, the last one in row-major order must stay. So each position first
 * learns that element's number, in a table of which only the entries that are written are touched. */
static size_t replace_in_order(builder *self, wk_cuda_place table, wk_cuda_place owners,
                               wk_cuda_loop *loops) {
    const wk_dtype dtype = wk_shape_count(&self->shape) > INT32_MAX ? WK_I64 : WK_I32;
    for (int pass = 0; pass < WK_MOST_INDEXING_LOOPS; pass++) {
        start_loop(self, &loops[pass]);
        const int is_inside = add_is_inside(self);
        const int own =
            pass ? add_op(self, WK_OP_cast, dtype, add_iota(self, wk_map_row_major(&self->shape)), 0)
                 : add_integer(self, dtype, 0);
        if (pass < 2) {
            add_scatter(self, pass ? WK_KEEP_LARGER : WK_REPLACE, own, is_inside, owners);
        } else {
            const int is_last = add_op(self, WK_OP_eq, WK_BOOL, own, add_gather(self, dtype, owners));
            const int stays = add_op(self, WK_OP_and, WK_BOOL, is_inside, is_last);
            add_scatter(self, WK_REPLACE, add_load(self, 1), stays, table);
        }
    }
    return (size_t)self->table_count * (size_t)wk_dtype_size(dtype);
}

int wk_cuda_indexing_loops(const wk_cuda_layout *layout, int t, wk_cuda_place scratch, wk_cuda_loop *loops,
                           size_t *scratch_bytes) {
    const wk_node *node = wk_task_node(layout->schedule, t);
    builder self = {layout, node, layout->schedule->tasks[t].references, .shape = node->shape};
    const wk_reference *result = &self.references[node->operand_count];
    const wk_cuda_place written = wk_cuda_place_of(layout, result);
    self.table_count = wk_shape_count(&operand_of(&self, 0)->shape);
    *scratch_bytes = 0;
    if (self.table_count == 0) return 0;
    if (node->op == WK_OP_gather) {
        start_loop(&self, loops);
        const int value = add_gather(&self, node->dtype, wk_cuda_place_of(layout, &self.references[0]));
        wk_cuda_add_access(loops, (wk_instruction){WK_OP_update, node->dtype, {value}, 0, 0},
                           result->map.strides, written);
        return 1;
    }
    self.shape = operand_of(&self, 1)->shape;
    const wk_map map = wk_node_map(node);
    const bool are_apart =
        wk_shape_count(&operand_of(&self, 2)->shape) == 1 && wk_map_is_injective(&self.shape, &map);
    if (node->attributes[0] == WK_REPLACE && !are_apart) {
        *scratch_bytes = replace_in_order(&self, written, scratch, loops);
        return WK_MOST_INDEXING_LOOPS;
    }
    start_loop(&self, loops);
    const int is_inside = add_is_inside(&self);
    add_scatter(&self, node->attributes[0], add_load(&self, 1), is_inside, written);
    return 1;
}
