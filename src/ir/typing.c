#include "ir/typing.h"
#include <inttypes.h>

wk_status wk_unify_dtypes(const wk_typing *typing, unsigned fixed, wk_dtype dtype) {
    wk_node *node = typing->node;
    node->dtype = typing->operands[fixed & 1]->dtype;
    for (int i = 0; i < node->operand_count; i++) {
        wk_dtype expected = fixed >> i & 1 ? dtype : node->dtype;
        if (typing->operands[i]->dtype != expected)
            return wk_fail(typing->error, WK_BAD_DTYPE, "%s: operand %d is %s, not %s", typing->name, i,
                           wk_dtype_name(typing->operands[i]->dtype), wk_dtype_name(expected));
    }
    if (wk_ops[node->op].dtypes >> node->dtype & 1) return WK_OK;
    return wk_fail(typing->error, WK_BAD_DTYPE, "%s: does not take %s", typing->name,
                   wk_dtype_name(node->dtype));
}

wk_status wk_expect_attributes(const wk_typing *typing, int count) {
    if (typing->node->attribute_count == count) return WK_OK;
    return wk_fail(typing->error, WK_BAD_ARGUMENT, "%s: takes %d attributes, not %d", typing->name, count,
                   typing->node->attribute_count);
}

wk_status wk_expect_below(const wk_typing *typing, const char *what, int attribute, int64_t end) {
    int64_t value = typing->node->attributes[attribute];
    if (value >= 0 && value < end) return WK_OK;
    return wk_fail(typing->error, WK_BAD_ARGUMENT, "%s: %" PRId64 " is no valid %s", typing->name, value,
                   what);
}

wk_status wk_expect_shape(const wk_typing *typing, int operand, wk_shape shape) {
    const wk_shape *given = &typing->operands[operand]->shape;
    if (wk_shape_equal(given, &shape)) return WK_OK;
    return wk_fail(typing->error, WK_BAD_SHAPE, "%s: operand %d is %s, not %s", typing->name, operand,
                   wk_shape_text(given).text, wk_shape_text(&shape).text);
}

wk_status wk_expect_images(const wk_typing *typing) {
    for (int i = 0; i < wk_ops[typing->node->op].operand_count; i++) {
        const wk_shape *shape = &typing->operands[i]->shape;
        if (shape->rank != 4 || shape->sizes[2] > WK_MAX_EXTENT || shape->sizes[3] > WK_MAX_EXTENT)
            return wk_fail(typing->error, WK_BAD_SHAPE, "%s: %s is no batch of images, [N,C,H,W]",
                           typing->name, wk_shape_text(shape).text);
    }
    return WK_OK;
}

wk_status wk_expect_at_least(const wk_typing *typing, const char *what, int first, int count, int64_t least) {
    for (int i = first; i < first + count; i++) {
        int64_t value = typing->node->attributes[i];
        if (value < least || value > WK_MAX_EXTENT)
            return wk_fail(typing->error, WK_BAD_SHAPE, "%s: %" PRId64 " is no valid %s", typing->name, value,
                           what);
    }
    return WK_OK;
}

wk_status wk_mismatch(const wk_typing *typing, const wk_shape *a, const wk_shape *b, const char *problem) {
    return wk_fail(typing->error, WK_BAD_SHAPE, "%s: %s and %s %s", typing->name, wk_shape_text(a).text,
                   wk_shape_text(b).text, problem);
}
