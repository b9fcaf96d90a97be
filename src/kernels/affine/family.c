/* Products with a weight of bytes that is dequantized as it is read. */
#include "kernels/family.h"
#include "kernels/affine/affine.h"

enum { SOURCE, WEIGHT, SCALES, ZERO_POINTS, RESULT };

static bool accepts(wk_op op) { return op == WK_OP_affine_matmul || op == WK_OP_nibble_matmul; }

static wk_status infer_nibbles(const wk_typing *typing) {
    WK_TRY(wk_expect_attributes(typing, 2));
    const wk_node *const *operands = typing->operands;
    for (int i = SOURCE; i <= SCALES; i++)
        if (operands[i]->dtype != (i == WEIGHT ? WK_U8 : WK_F32) ||
            operands[i]->shape.rank != 2 + (i == SCALES))
            return wk_fail(typing->error, WK_BAD_ARGUMENT, "%s: operand %d has the wrong dtype or rank",
                           typing->name, i);
    const wk_shape *source = &operands[SOURCE]->shape, *weight = &operands[WEIGHT]->shape,
                   *grid = &operands[SCALES]->shape;
    const int64_t channels = source->sizes[1], columns = weight->sizes[0], groups = grid->sizes[0];
    const int64_t block = typing->node->attributes[0], multiple = typing->node->attributes[1] ? 32 : 16;
    if (block < 1 || block % multiple || columns % 16)
        return wk_fail(typing->error, WK_BAD_ARGUMENT, "%s: the columns do not fit such blocks",
                       typing->name);
    if (!channels || channels % 4 || channels / 2 != weight->sizes[1])
        return wk_mismatch(typing, source, weight, "do not share their channels");
    if (!groups || channels / 4 % groups || grid->sizes[1] != columns || grid->sizes[2] != 2)
        return wk_mismatch(typing, weight, grid, "are not a weight and its groups");
    typing->node->dtype = WK_F32;
    typing->node->shape = (wk_shape){2, {source->sizes[0], columns}};
    return WK_OK;
}

static wk_status infer(const wk_typing *typing) {
    if (typing->node->op == WK_OP_nibble_matmul) return infer_nibbles(typing);
    WK_TRY(wk_expect_attributes(typing, 1));
    const wk_node *const *operands = typing->operands;
    for (int i = SOURCE; i < RESULT; i++)
        if (operands[i]->dtype != (i == WEIGHT ? WK_I8 : WK_F32) || operands[i]->shape.rank != 2)
            return wk_fail(typing->error, WK_BAD_ARGUMENT, "%s: operand %d is no matrix of %s", typing->name,
                           i, i == WEIGHT ? "i8" : "f32");
    const wk_shape *source = &operands[SOURCE]->shape, *weight = &operands[WEIGHT]->shape,
                   *grid = &operands[SCALES]->shape;
    if (source->sizes[1] != weight->sizes[1] || !weight->sizes[1])
        return wk_mismatch(typing, source, weight, "do not share their channels");
    if (!wk_shape_equal(grid, &operands[ZERO_POINTS]->shape) || grid->sizes[0] != weight->sizes[0] ||
        !grid->sizes[1] || weight->sizes[1] % (4 * grid->sizes[1]))
        return wk_mismatch(typing, weight, grid, "are not a weight and its groups");
    typing->node->dtype = WK_F32;
    typing->node->shape = (wk_shape){2, {source->sizes[0], weight->sizes[0]}};
    return WK_OK;
}

static void choose_layouts(wk_kernel *kernel, wk_layout_choice *choice) {
    for (int i = SOURCE; i <= WEIGHT; i++) kernel->layouts[i] = wk_map_row_major(&kernel->arrays[i]->shape);
    choice->preferred |= 1 << SOURCE;
    if (kernel->node->op == WK_OP_affine_matmul)
        choice->unread |= 1 << SCALES | 1 << ZERO_POINTS; /* A constant's one number serves. */
}

static wk_cost cost(const wk_kernel *kernel) {
    const double flops =
        2 * (double)wk_shape_count(&kernel->node->shape) * (double)kernel->arrays[SOURCE]->shape.sizes[1];
    return (wk_cost){flops, flops >= 65536};
}

static bool run(const void *plan, wk_step_call *call) {
    void *const *at = call->addresses;
    const wk_affine_operands operands = {at[SOURCE], at[WEIGHT], {at[SCALES], at[ZERO_POINTS]}, at[RESULT]};
    wk_affine(call->workspace.target.isa)->multiply(plan, &operands, &call->workspace);
    return true;
}

typedef struct {
    wk_affine_product product;
    int64_t second; /* where the grid's second numbers start */
} nibble_plan;

static bool run_nibbles(const void *plan, wk_step_call *call) {
    const nibble_plan *self = plan;
    void *const *at = call->addresses;
    const float *grid = at[SCALES];
    const wk_affine_operands operands = {at[SOURCE], at[WEIGHT], {grid, grid + self->second}, at[SCALES + 1]};
    wk_affine(call->workspace.target.isa)->multiply(&self->product, &operands, &call->workspace);
    return true;
}

static wk_work prepare_nibbles(const wk_kernel *kernel, wk_target target, wk_arena *arena) {
    const wk_node *node = kernel->node;
    const int64_t channels = kernel->arrays[SOURCE]->shape.sizes[1], *grid = kernel->layouts[SCALES].strides;
    const wk_affine_product product = {node->shape.sizes[0],
                                       node->shape.sizes[1],
                                       channels,
                                       channels / kernel->arrays[SCALES]->shape.sizes[0],
                                       {{grid[1], grid[0]}, {grid[1], grid[0]}},
                                       node->attributes[0],
                                       node->attributes[1] != 0};
    return (wk_work){run_nibbles, WK_KEEP(arena, nibble_plan, {product, grid[2]}),
                     wk_affine(target.isa)->scratch(&product)};
}

static wk_work prepare(const wk_kernel *kernel, int count, wk_target target, wk_arena *arena) {
    (void)count;
    if (kernel->node->op == WK_OP_nibble_matmul) return prepare_nibbles(kernel, target, arena);
    const int64_t *sizes = kernel->arrays[WEIGHT]->shape.sizes;
    const int64_t *scales = kernel->layouts[SCALES].strides, *points = kernel->layouts[ZERO_POINTS].strides;
    const int64_t group = kernel->node->attributes[0] ? sizes[1] / kernel->arrays[SCALES]->shape.sizes[1] : 0;
    wk_affine_product *product = WK_KEEP(arena, wk_affine_product,
                                         {kernel->node->shape.sizes[0],
                                          sizes[0],
                                          sizes[1],
                                          group,
                                          {{scales[0], scales[1]}, {points[0], points[1]}},
                                          0,
                                          false});
    return (wk_work){run, product, wk_affine(target.isa)->scratch(product)};
}

const wk_family wk_affine_family = {
    .accepts = accepts, .infer = infer, .choose_layouts = choose_layouts, .cost = cost, .prepare = prepare};
