/* Products with a weight of bytes that is dequantized as it is read. */
#include "kernels/family.h"
#include "kernels/affine/affine.h"

enum { SOURCE, WEIGHT, SCALES, ZERO_POINTS, RESULT };

static bool accepts(wk_op op) { return op == WK_OP_affine_matmul; }

static wk_status infer(const wk_typing *typing) {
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

static wk_work prepare(const wk_kernel *kernel, int count, wk_target target, wk_arena *arena) {
    (void)count;
    const int64_t *sizes = kernel->arrays[WEIGHT]->shape.sizes;
    const int64_t *scales = kernel->layouts[SCALES].strides, *points = kernel->layouts[ZERO_POINTS].strides;
    const int64_t group = kernel->node->attributes[0] ? sizes[1] / kernel->arrays[SCALES]->shape.sizes[1] : 0;
    wk_affine_product *product = WK_KEEP(arena, wk_affine_product,
                                         {kernel->node->shape.sizes[0],
                                          sizes[0],
                                          sizes[1],
                                          group,
                                          {{scales[0], scales[1]}, {points[0], points[1]}}});
    return (wk_work){run, product, wk_affine(target.isa)->scratch(product)};
}

const wk_family wk_affine_family = {
    .accepts = accepts, .infer = infer, .choose_layouts = choose_layouts, .cost = cost, .prepare = prepare};
