/* The typing rules of convolution and pooling. */
#include "ir/typing.h"
#include <inttypes.h>

/* Keeps every product of a size and an attribute far from overflow. */
#define MAX_EXTENT (((int64_t)1 << 31) - 1)

static wk_status check_images(const wk_typing *typing) {
    for (int i = 0; i < wk_ops[typing->node->op].operand_count; i++) {
        const wk_shape *shape = &typing->operands[i]->shape;
        if (shape->rank != 4 || shape->sizes[2] > MAX_EXTENT || shape->sizes[3] > MAX_EXTENT)
            return wk_fail(typing->error, WK_BAD_SHAPE, "%s: %s is no batch of images, [N,C,H,W]",
                           typing->name, wk_shape_text(shape).text);
    }
    return WK_OK;
}

static wk_status check_range(const wk_typing *typing, const char *what, int first, int count, int64_t least) {
    for (int i = first; i < first + count; i++) {
        int64_t value = typing->node->attributes[i];
        if (value < least || value > MAX_EXTENT)
            return wk_fail(typing->error, WK_BAD_SHAPE, "%s: %" PRId64 " is no valid %s", typing->name, value,
                           what);
    }
    return WK_OK;
}

static wk_status mismatch(const wk_typing *typing, const wk_shape *a, const wk_shape *b,
                          const char *problem) {
    return wk_fail(typing->error, WK_BAD_SHAPE, "%s: %s and %s %s", typing->name, wk_shape_text(a).text,
                   wk_shape_text(b).text, problem);
}

static wk_status convolved_shape(const wk_typing *typing, const wk_shape *input, const wk_shape *weight,
                                 wk_shape *output) {
    const int64_t *geometry = typing->node->attributes, groups = geometry[WK_CONV_GROUPS];
    if (input->sizes[1] % groups || input->sizes[1] / groups != weight->sizes[1] || weight->sizes[0] % groups)
        return mismatch(typing, input, weight, "disagree on the channels of a group");
    *output = (wk_shape){4, {input->sizes[0], weight->sizes[0]}};
    for (int axis = 0; axis < 2; axis++) {
        int64_t window = (weight->sizes[2 + axis] - 1) * geometry[WK_CONV_DILATION + axis] + 1;
        int64_t padded = input->sizes[2 + axis] + 2 * geometry[WK_CONV_PADDING + axis];
        if (window < 1 || window > padded)
            return mismatch(typing, input, weight, "leave no place for a window");
        output->sizes[2 + axis] = (padded - window) / geometry[WK_CONV_STRIDE + axis] + 1;
    }
    return WK_OK;
}

wk_status wk_infer_conv(const wk_typing *typing) {
    wk_node *node = typing->node;
    WK_TRY(wk_expect_attributes(typing, WK_CONV_SIZE + (node->op == WK_OP_conv ? 0 : 2)));
    WK_TRY(check_images(typing));
    WK_TRY(check_range(typing, "stride", WK_CONV_STRIDE, 2, 1));
    WK_TRY(check_range(typing, "padding", WK_CONV_PADDING, 2, 0));
    WK_TRY(check_range(typing, "dilation", WK_CONV_DILATION, 2, 1));
    WK_TRY(check_range(typing, "number of groups", WK_CONV_GROUPS, 1, 1));
    const wk_shape *first = &typing->operands[0]->shape, *second = &typing->operands[1]->shape;
    if (node->op == WK_OP_conv) return convolved_shape(typing, first, second, &node->shape);

    WK_TRY(check_range(typing, "size", WK_CONV_SIZE, 2, 0));
    const int64_t *size = &node->attributes[WK_CONV_SIZE], groups = node->attributes[WK_CONV_GROUPS];
    wk_shape output = {0};
    if (node->op == WK_OP_conv_input_grad) {
        node->shape = (wk_shape){4, {first->sizes[0], 0, size[0], size[1]}};
        if (__builtin_mul_overflow(second->sizes[1], groups, &node->shape.sizes[1]))
            return mismatch(typing, first, second, "have too many channels");
        WK_TRY(convolved_shape(typing, &node->shape, second, &output));
    } else {
        node->shape = (wk_shape){4, {first->sizes[1], second->sizes[1] / groups, size[0], size[1]}};
        WK_TRY(convolved_shape(typing, second, &node->shape, &output));
    }
    if (wk_shape_equal(&output, first)) return WK_OK;
    return mismatch(typing, first, &output, "differ: the gradient must have the output's shape");
}

wk_status wk_infer_pool(const wk_typing *typing) {
    wk_node *node = typing->node;
    bool averages = node->op == WK_OP_avg_pool || node->op == WK_OP_avg_pool_grad;
    bool is_gradient = node->op == WK_OP_max_pool_grad || node->op == WK_OP_avg_pool_grad;
    WK_TRY(wk_expect_attributes(typing, averages ? WK_POOL_DIVISOR + 1 : WK_POOL_SIZE + 2));
    WK_TRY(check_images(typing));
    WK_TRY(check_range(typing, "kernel size", WK_POOL_KERNEL, 2, 1));
    WK_TRY(check_range(typing, "stride", WK_POOL_STRIDE, 2, 1));
    WK_TRY(check_range(typing, "padding", WK_POOL_PADDING, 2, 0));
    WK_TRY(check_range(typing, "dilation", WK_POOL_DILATION, 2, 1));
    WK_TRY(check_range(typing, "size", WK_POOL_SIZE, 2, 1));
    const wk_shape *operand = &typing->operands[0]->shape;
    if (node->op == WK_OP_max_pool_grad && !wk_shape_equal(operand, &typing->operands[1]->shape))
        return mismatch(typing, operand, &typing->operands[1]->shape, "differ");
    if (node->op == WK_OP_max_pool_index) node->dtype = WK_I32;

    const int64_t *window = node->attributes;
    node->shape =
        (wk_shape){4, {operand->sizes[0], operand->sizes[1], window[WK_POOL_SIZE], window[WK_POOL_SIZE + 1]}};
    const wk_shape *input = is_gradient ? &node->shape : operand,
                   *output = is_gradient ? operand : &node->shape;
    for (int axis = 0; axis < 2; axis++) {
        int64_t last_start = (output->sizes[2 + axis] - 1) * window[WK_POOL_STRIDE + axis];
        if (input->sizes[2 + axis] < 1 ||
            last_start - window[WK_POOL_PADDING + axis] >= input->sizes[2 + axis])
            return mismatch(typing, input, output, "put a window outside the input");
    }
    if (input->sizes[2] * input->sizes[3] > MAX_EXTENT)
        return mismatch(typing, input, output, "have more pixels than an index can name");
    return WK_OK;
}
