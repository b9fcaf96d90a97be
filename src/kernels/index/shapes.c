#include "kernels/index/shapes.h"
#include <inttypes.h>

static wk_status refuse(const wk_typing *typing, int operand, const char *problem) {
    return wk_fail(typing->error, WK_BAD_SHAPE, "%s: %s %s", typing->name,
                   wk_shape_text(&typing->operands[operand]->shape).text, problem);
}

static int attribute_count(wk_op op) {
    switch (op) {
    case WK_OP_argtopk: return 4;
    case WK_OP_argsort: return 3;
    case WK_OP_argkth:
    case WK_OP_argmedian:
    case WK_OP_spread: return 2;
    default: return 1;
    }
}

static wk_status infer_order(const wk_typing *typing, int64_t *length) {
    wk_node *node = typing->node;
    node->dtype = WK_I64;
    if (node->op == WK_OP_argsort) return WK_OK;
    int64_t wanted = node->op == WK_OP_argtopk || node->op == WK_OP_argkth ? node->attributes[1] : 1;
    if (wanted < (node->op != WK_OP_argtopk) || wanted > *length)
        return wk_fail(typing->error, WK_BAD_SHAPE, "%s: a line of %" PRId64 " has no element %" PRId64,
                       typing->name, *length, wanted);
    *length = node->op == WK_OP_argtopk ? wanted : 1;
    return WK_OK;
}

static wk_status infer_resampling(const wk_typing *typing, int64_t *length) {
    wk_node *node = typing->node;
    const wk_shape *taps = &typing->operands[1]->shape;
    if (taps->rank != 3) return refuse(typing, 1, "is no table of taps, [groups,taps,windows]");
    if (taps->sizes[0] != 1 && (node->attributes[0] == 0 || taps->sizes[0] != node->shape.sizes[0]))
        return refuse(typing, 1, "has neither one group nor one for each item of the batch");
    if (node->operand_count == 3 && !wk_shape_equal(taps, &typing->operands[2]->shape))
        return refuse(typing, 2, "is not one weight for each tap");
    if (node->op == WK_OP_spread && taps->sizes[2] != *length)
        return refuse(typing, 1, "has not one window for each element");
    if ((node->op == WK_OP_spread ? node->attributes[1] : *length) > INT32_MAX)
        return refuse(typing, 0, "has a longer axis than a tap can name");
    *length = node->op == WK_OP_spread ? node->attributes[1] : taps->sizes[2];
    if (node->op == WK_OP_window_argmax) node->dtype = WK_I32;
    return WK_OK;
}

static wk_status infer_along(const wk_typing *typing) {
    wk_node *node = typing->node;
    WK_TRY(wk_expect_attributes(typing, attribute_count(node->op)));
    node->shape = typing->operands[0]->shape;
    if (node->attributes[0] < 0 || node->attributes[0] >= node->shape.rank)
        return refuse(typing, 0, "lacks the axis");
    int64_t *length = &node->shape.sizes[node->attributes[0]];
    if (node->op >= WK_OP_resample) return infer_resampling(typing, length);
    if (node->op >= WK_OP_argsort) return infer_order(typing, length);
    if (node->op >= WK_OP_cumargmax) node->dtype = WK_I64;
    return WK_OK;
}

static wk_status infer_search(const wk_typing *typing) {
    const wk_shape *boundaries = &typing->operands[0]->shape, *values = &typing->operands[1]->shape;
    WK_TRY(wk_expect_attributes(typing, 1));
    if (boundaries->rank != 2) return refuse(typing, 0, "is no matrix");
    if (values->rank != 2 || values->sizes[0] != boundaries->sizes[0])
        return refuse(typing, 1, "is not one row of values for each row of boundaries");
    typing->node->dtype = WK_I64;
    typing->node->shape = *values;
    return WK_OK;
}

static wk_status infer_bags(const wk_typing *typing) {
    const wk_shape *table = &typing->operands[0]->shape, *taps = &typing->operands[1]->shape,
                   *offsets = &typing->operands[2]->shape;
    WK_TRY(wk_expect_attributes(typing, 0));
    if (table->rank != 2) return refuse(typing, 0, "is no matrix");
    if (taps->rank != 1 || !wk_shape_equal(taps, &typing->operands[3]->shape))
        return refuse(typing, 1, "is no list with one weight for each entry");
    if (offsets->rank != 1 || offsets->sizes[0] < 1) return refuse(typing, 2, "is no list of offsets");
    typing->node->shape = (wk_shape){2, {offsets->sizes[0] - 1, table->sizes[1]}};
    return WK_OK;
}

wk_status wk_infer_index_op(const wk_typing *typing) {
    wk_op op = typing->node->op;
    if (op == WK_OP_gather || op == WK_OP_scatter) return wk_infer_indexing(typing);
    /* Taps are the second operand, and a bag's offsets the third. */
    WK_TRY(wk_unify_dtypes(typing, op == WK_OP_search ? 0 : op == WK_OP_bag_sum ? 6 : 2, WK_I32));
    if (op == WK_OP_search) return infer_search(typing);
    return op == WK_OP_bag_sum ? infer_bags(typing) : infer_along(typing);
}
