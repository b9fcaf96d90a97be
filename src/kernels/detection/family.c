/* Non-maximum suppression, and pooling of regions. */
#include "kernels/family.h"
#include "kernels/detection/detection.h"

/* The attributes of roi_align. */
enum { BINS, SAMPLES = 2, IS_ALIGNED, ATTRIBUTE_COUNT };

static bool accepts(wk_op op) { return op == WK_OP_nms || op == WK_OP_roi_align; }

/* Both ops take an i64 for each box, and then the boxes. */
static wk_status expect_boxes(const wk_typing *typing) {
    const wk_shape *labels = &typing->operands[1]->shape, *boxes = &typing->operands[2]->shape;
    if (labels->rank != 1 || !wk_shape_equal(boxes, &(wk_shape){2, {labels->sizes[0], 4}}))
        return wk_mismatch(typing, labels, boxes, "are not [K] and [K,4]");
    return WK_OK;
}

static wk_status infer_nms(const wk_typing *typing) {
    WK_TRY(wk_expect_attributes(typing, 0));
    if (typing->operands[0]->shape.rank)
        return wk_fail(typing->error, WK_BAD_SHAPE, "%s: the threshold has dimensions", typing->name);
    typing->node->dtype = WK_BOOL;
    typing->node->shape = typing->operands[1]->shape;
    return WK_OK;
}

static wk_status infer_roi_align(const wk_typing *typing) {
    const wk_shape *images = &typing->operands[0]->shape;
    const int64_t *attributes = typing->node->attributes, regions = typing->operands[1]->shape.sizes[0];
    WK_TRY(wk_expect_attributes(typing, ATTRIBUTE_COUNT));
    WK_TRY(wk_expect_at_least(typing, "number of bins", BINS, 2, 1));
    WK_TRY(wk_expect_at_least(typing, "number of samples", SAMPLES, 1, 0));
    if (attributes[IS_ALIGNED] != 0 && attributes[IS_ALIGNED] != 1)
        return wk_fail(typing->error, WK_BAD_ARGUMENT, "%s: `aligned` is neither 0 nor 1", typing->name);
    if (images->rank != 4)
        return wk_fail(typing->error, WK_BAD_SHAPE, "%s: %s is no batch of images, [N,C,H,W]", typing->name,
                       wk_shape_text(images).text);
    typing->node->shape = (wk_shape){4, {regions, images->sizes[1], attributes[BINS], attributes[BINS + 1]}};
    return WK_OK;
}

static wk_status infer(const wk_typing *typing) {
    WK_TRY(wk_unify_dtypes(typing, 1u << 1, WK_I64));
    WK_TRY(expect_boxes(typing));
    return typing->node->op == WK_OP_nms ? infer_nms(typing) : infer_roi_align(typing);
}

static void choose_layouts(wk_kernel *kernel, wk_layout_choice *choice) {
    for (int i = 1; i < 3; i++) kernel->layouts[i] = wk_map_row_major(&kernel->arrays[i]->shape);
    if (kernel->node->op == WK_OP_nms) return;
    wk_prefer_channels_last(kernel, choice, 0);
    wk_prefer_channels_last(kernel, choice, 3);
}

static wk_cost cost(const wk_kernel *kernel) {
    return kernel->node->op == WK_OP_nms ? (wk_cost){0, false} : wk_cost_of(kernel, 0);
}

static bool run_nms(const void *plan, wk_step_call *call) {
    void *const *at = call->addresses;
    wk_nms_run(plan, at[2], at[1], at[0], at[3], &call->workspace);
    return true;
}

static bool run_roi_align(const void *plan, wk_step_call *call) {
    void *const *at = call->addresses;
    wk_roi_align_run(plan, (wk_roi_align_arrays){at[0], at[1], at[2], at[3]}, &call->workspace);
    return true;
}

static wk_work prepare(const wk_kernel *kernel, int count, wk_target target, wk_arena *arena) {
    (void)count, (void)target;
    const wk_node *node = kernel->node, *first = kernel->arrays[0];
    if (node->op == WK_OP_nms) {
        wk_nms *nms = WK_NEW(arena, wk_nms, 1);
        *nms = (wk_nms){first->dtype, node->shape.sizes[0]};
        return (wk_work){run_nms, nms, wk_nms_scratch(nms)};
    }
    const int64_t *sizes = first->shape.sizes;
    wk_roi_align *align = WK_NEW(arena, wk_roi_align, 1);
    *align = (wk_roi_align){.dtype = node->dtype,
                            .batch = sizes[0],
                            .channels = sizes[1],
                            .size = {sizes[2], sizes[3]},
                            .regions = node->shape.sizes[0],
                            .bins = {node->attributes[BINS], node->attributes[BINS + 1]},
                            .samples = node->attributes[SAMPLES],
                            .is_aligned = node->attributes[IS_ALIGNED]};
    return (wk_work){run_roi_align, align, {0}};
}

const wk_family wk_detection_family = {
    .accepts = accepts, .infer = infer, .choose_layouts = choose_layouts, .cost = cost, .prepare = prepare};
