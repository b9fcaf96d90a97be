/* Non-maximum suppression, and pooling of regions. */
#include "kernels/family.h"
#include "base/numbers.h"
#include "kernels/detection/detection.h"

/* The attributes of roi_align and of its gradient are some sizes of the result, and then these. */
enum { SAMPLES, IS_ALIGNED, OPTION_COUNT };
/* The samples of a bin cost time and no memory, so nothing else would bound what a file may ask for. */
enum { MOST_SAMPLES = 256 };

static int size_count(wk_op op) { return op == WK_OP_roi_align ? 2 : 3; }

static bool accepts(wk_op op) { return op >= WK_OP_nms && op <= WK_OP_roi_align_grad; }

/* All ops take an i64 for each box, and then the boxes. */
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
    const int sizes = size_count(typing->node->op);
    const bool is_gradient = typing->node->op == WK_OP_roi_align_grad;
    WK_TRY(wk_expect_attributes(typing, sizes + OPTION_COUNT));
    WK_TRY(wk_expect_at_least(typing, is_gradient ? "size" : "number of bins", 0, sizes, !is_gradient));
    WK_TRY(wk_expect_at_least(typing, "number of samples", sizes + SAMPLES, 1, 0));
    if (attributes[sizes + SAMPLES] > MOST_SAMPLES)
        return wk_fail(typing->error, WK_BAD_ARGUMENT, "%s: takes at most %d samples a side", typing->name,
                       MOST_SAMPLES);
    if (attributes[sizes + IS_ALIGNED] != 0 && attributes[sizes + IS_ALIGNED] != 1)
        return wk_fail(typing->error, WK_BAD_ARGUMENT, "%s: `aligned` is neither 0 nor 1", typing->name);
    if (images->rank != 4)
        return wk_fail(typing->error, WK_BAD_SHAPE, "%s: %s is no batch of images, [N,C,H,W]", typing->name,
                       wk_shape_text(images).text);
    if (is_gradient && images->sizes[0] != regions)
        return wk_mismatch(typing, images, &typing->operands[2]->shape, "differ in their number of regions");
    typing->node->shape = (wk_shape){4,
                                     {is_gradient ? attributes[0] : regions, images->sizes[1],
                                      attributes[sizes - 2], attributes[sizes - 1]}};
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

typedef struct {
    wk_dtype dtype;
    int64_t count;
} nms_plan;

static bool run_nms(const void *plan, wk_step_call *call) {
    void *const *at = call->addresses;
    const nms_plan *nms = plan;
    const wk_isa isa = call->workspace.target.isa;
    const wk_nms_kernel *kernel = nms->dtype == WK_F32 ? wk_nms_f32(isa) : wk_nms_f64(isa);
    const int64_t *groups = at[1], box_bytes = 4 * (int64_t)wk_dtype_size(nms->dtype);
    for (int64_t first = 0, end = 0; first < nms->count; first = end) {
        while (end < nms->count && groups[end] == groups[first]) end++;
        kernel->suppress((const char *)at[2] + first * box_bytes, end - first, at[0],
                         (uint8_t *)at[3] + first, call->workspace.shared);
    }
    return true;
}

static bool run_roi_align(const void *plan, wk_step_call *call) {
    const wk_roi_align *align = plan;
    const wk_isa isa = call->workspace.target.isa;
    const wk_roi_align_kernels *kernels =
        align->dtype == WK_F32 ? wk_roi_align_f32(isa) : wk_roi_align_f64(isa);
    void *const *at = call->addresses;
    wk_roi_align_job job = {align, at[0], at[1], at[2], at[3]};
    if (align->is_gradient)
        wk_parallel(call->workspace.team, align->batch * wk_ceil_div(align->channels, WK_CHANNELS_A_TASK),
                    kernels->spread, &job);
    else
        wk_parallel(call->workspace.team, align->regions, kernels->pool, &job);
    return true;
}

static wk_work prepare(const wk_kernel *kernel, int count, wk_target target, wk_arena *arena) {
    (void)count, (void)target;
    const wk_node *node = kernel->node, *first = kernel->arrays[0];
    if (node->op == WK_OP_nms) {
        nms_plan *nms = WK_KEEP(arena, nms_plan, {first->dtype, node->shape.sizes[0]});
        const int64_t bytes = 5 * (nms->count + WK_SPARE_BOXES) * wk_dtype_size(nms->dtype);
        return (wk_work){run_nms, nms, {.shared = (size_t)bytes}};
    }
    const bool is_gradient = node->op == WK_OP_roi_align_grad;
    const int64_t *sizes = (is_gradient ? node : first)->shape.sizes;
    const int64_t *pooled = (is_gradient ? first : node)->shape.sizes;
    const int64_t *options = node->attributes + size_count(node->op);
    wk_roi_align *align = WK_NEW(arena, wk_roi_align, 1);
    *align = (wk_roi_align){.dtype = node->dtype,
                            .batch = sizes[0],
                            .channels = sizes[1],
                            .size = {sizes[2], sizes[3]},
                            .regions = pooled[0],
                            .bins = {pooled[2], pooled[3]},
                            .samples = options[SAMPLES],
                            .is_aligned = options[IS_ALIGNED],
                            .is_gradient = is_gradient};
    return (wk_work){run_roi_align, align, {0}};
}

const wk_family wk_detection_family = {
    .accepts = accepts, .infer = infer, .choose_layouts = choose_layouts, .cost = cost, .prepare = prepare};
