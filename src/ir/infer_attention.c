/* The types of the attention ops. */
#include "ir/attention.h"
#include "ir/typing.h"

static wk_status check_attributes(const wk_typing *typing) {
    WK_TRY(wk_expect_attributes(typing, WK_ATTENTION_ATTRIBUTES));
    const int64_t *attributes = typing->node->attributes;
    int64_t flags = attributes[WK_ATTENTION_FLAGS], kept = attributes[WK_ATTENTION_KEPT];
    bool is_bool = typing->operands[3]->dtype == WK_BOOL;
    bool fit = flags & WK_STEPWISE
                   ? typing->node->op == WK_OP_attention && kept == 1 << 24 && !(flags & WK_CAUSAL)
                   : flags < WK_STEPWISE && !is_bool;
    if (fit && flags >= 0 && flags < WK_ATTENTION_FLAGS_END && kept >= 0 && kept <= 1 << 24) return WK_OK;
    return wk_fail(typing->error, WK_BAD_ARGUMENT, "%s: its attributes do not go together", typing->name);
}

static wk_status check_operand(const wk_typing *typing, int i, wk_dtype dtype, wk_shape shape,
                               bool broadcasts) {
    const wk_node *operand = typing->operands[i];
    bool fits = operand->dtype == dtype && operand->shape.rank == shape.rank;
    for (int d = 0; fits && d < shape.rank; d++)
        fits = operand->shape.sizes[d] == shape.sizes[d] || (broadcasts && operand->shape.sizes[d] == 1);
    if (fits) return WK_OK;
    return wk_fail(typing->error, operand->dtype == dtype ? WK_BAD_SHAPE : WK_BAD_DTYPE,
                   "%s: operand %d is %s%s, which does not fit %s%s", typing->name, i,
                   wk_dtype_name(operand->dtype), wk_shape_text(&operand->shape).text, wk_dtype_name(dtype),
                   wk_shape_text(&shape).text);
}

wk_status wk_infer_attention(const wk_typing *typing) {
    wk_node *node = typing->node;
    const wk_node *query = typing->operands[0], *key = typing->operands[1], *value = typing->operands[2];
    WK_TRY(check_attributes(typing));
    for (int i = 0; i < 3; i++)
        if (typing->operands[i]->shape.rank != 4 || wk_shape_count(&typing->operands[i]->shape) == 0)
            return wk_fail(typing->error, WK_BAD_SHAPE, "%s: operand %d must have 4 dimensions, and elements",
                           typing->name, i);
    if (query->dtype != WK_F32 && query->dtype != WK_F16 && query->dtype != WK_BF16)
        return wk_fail(typing->error, WK_BAD_DTYPE, "%s: does not take %s", typing->name,
                       wk_dtype_name(query->dtype));
    int64_t batch = query->shape.sizes[0], heads = query->shape.sizes[1], queries = query->shape.sizes[2];
    int64_t key_heads = key->shape.sizes[1], keys = key->shape.sizes[2], value_depth = value->shape.sizes[3];
    if (heads % key_heads)
        return wk_fail(typing->error, WK_BAD_SHAPE, "%s: the heads of %s are no multiple of those of %s",
                       typing->name, wk_shape_text(&query->shape).text, wk_shape_text(&key->shape).text);
    wk_shape output = {4, {batch, heads, queries, value_depth}};
    wk_dtype mask = typing->operands[3]->dtype == WK_BOOL ? WK_BOOL : WK_F32;
    WK_TRY(check_operand(typing, 1, query->dtype,
                         (wk_shape){4, {batch, key_heads, keys, query->shape.sizes[3]}}, false));
    WK_TRY(
        check_operand(typing, 2, query->dtype, (wk_shape){4, {batch, key_heads, keys, value_depth}}, false));
    WK_TRY(check_operand(typing, 3, mask, (wk_shape){4, {batch, heads, queries, keys}}, true));
    WK_TRY(check_operand(typing, 4, WK_F32, (wk_shape){mask == WK_BOOL, {2}}, false));
    WK_TRY(check_operand(typing, 5, WK_I64, (wk_shape){4, {batch, heads, 1, 1}}, true));
    node->dtype = WK_F32;
    node->shape = output;
    if (node->op == WK_OP_attention_totals) node->shape.sizes[3] = 2;
    if (node->op < WK_OP_attention_query_grad) return WK_OK;
    node->shape = typing->operands[node->op - WK_OP_attention_query_grad]->shape;
    WK_TRY(check_operand(typing, 6, WK_F32, output, false));
    return check_operand(typing, 7, WK_F32, (wk_shape){4, {batch, heads, queries, 3}}, false);
}
