/* Attention and its gradients. */
#include "kernels/family.h"
#include "base/float_mode.h"
#include "kernels/attention/attention.h"
#include <string.h>

static wk_status check_attributes(const wk_typing *typing) {
    WK_TRY(wk_expect_attributes(typing, WK_ATTENTION_ATTRIBUTES));
    const int64_t *attributes = typing->node->attributes;
    int64_t flags = attributes[WK_ATTENTION_FLAGS], kept = attributes[WK_ATTENTION_KEPT];
    bool is_bool = typing->operands[3]->dtype == WK_BOOL;
    bool fit = flags & WK_STEPWISE ? typing->node->op == WK_OP_attention && !typing->result &&
                                         kept == WK_KEEPS_ALL && !(flags & WK_CAUSAL)
                                   : flags < WK_STEPWISE && !is_bool;
    if (fit && flags >= 0 && flags < WK_ATTENTION_FLAGS_END && kept >= 0 && kept <= WK_KEEPS_ALL)
        return WK_OK;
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

static wk_status infer(const wk_typing *typing) {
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
    const wk_shape scores = {4, {batch, heads, queries, keys}}, by_head = {4, {batch, heads, 1, 1}};
    const int64_t flags = node->attributes[WK_ATTENTION_FLAGS];
    if (flags & WK_STEPWISE && mask != WK_BOOL && heads == key_heads && typing->operands[4]->shape.rank)
        WK_TRY(check_operand(typing, 4, WK_F32, by_head, true));
    else
        WK_TRY(check_operand(typing, 4, WK_F32, (wk_shape){mask == WK_BOOL, {2}}, false));
    WK_TRY(flags & WK_BIASED ? check_operand(typing, 5, WK_F32, scores, true)
                             : check_operand(typing, 5, WK_I64, by_head, true));
    node->dtype = WK_F32;
    node->shape = output;
    if (typing->result) node->shape.sizes[3] = 2;
    if (node->op == WK_OP_attention) return WK_OK;
    node->shape = typing->operands[typing->result]->shape;
    WK_TRY(check_operand(typing, 6, WK_F32, output, false));
    return check_operand(typing, 7, WK_F32, (wk_shape){4, {batch, heads, queries, 3}}, false);
}

static void choose_layouts(wk_kernel *kernel, wk_layout_choice *choice) {
    const wk_node *node = kernel->node;
    if (!(node->attributes[WK_ATTENTION_FLAGS] & WK_MASKED)) choice->unread |= 1u << WK_SCORE_MASK;
    if (node->attributes[WK_ATTENTION_KEPT] == WK_KEEPS_ALL &&
        !(node->attributes[WK_ATTENTION_FLAGS] & WK_BIASED))
        choice->unread |= 1u << WK_SEEDS;
    /* A table of biases often comes with its heads innermost, and would be read an element at a time. */
    for (int i = 0; i < 2; i++) {
        const int operand = i ? WK_SCORE_BIAS : WK_SCORE_MASK;
        const wk_shape *shape = &kernel->arrays[operand]->shape;
        const wk_map *layout = &kernel->layouts[operand];
        if (choice->optimises && shape->sizes[3] > 1 && layout->strides[3] > 1 &&
            wk_map_is_dense(shape, layout))
            kernel->layouts[operand] = wk_map_row_major(shape);
    }
    /* A result's rows are dense. */
    if (choice->wish &&
        (kernel->arrays[node->operand_count]->shape.sizes[3] == 1 || choice->wish->strides[3] == 1))
        kernel->layouts[node->operand_count] = *choice->wish;
}

/* Each gradient counts as much as the output. */
static wk_cost cost(const wk_kernel *kernel) {
    const wk_node *node = kernel->node;
    const int64_t *query = kernel->arrays[WK_QUERY]->shape.sizes,
                  *value = kernel->arrays[WK_VALUE]->shape.sizes;
    double scores = (double)(query[0] * query[1] * query[2]) * (double)value[2];
    if (node->attributes[WK_ATTENTION_FLAGS] & WK_CAUSAL) scores /= 2;
    return wk_cost_of(kernel,
                      2 * scores * (double)(query[3] + value[3]) * (node->op == WK_OP_attention ? 1 : 3));
}

typedef struct {
    wk_attention problem;
    const wk_attention_kernel *method;
    int operand_count;
    /* By result: its number among the step's addresses, or 0 if it is not wanted. */
    int places[WK_ATTENTION_RESULTS];
    int64_t strides[WK_ATTENTION_RESULTS][3];
} attention_plan;

static bool run(const void *plan, wk_step_call *call) {
    const attention_plan *self = plan;
    wk_attention_arrays arrays = {0};
    for (int i = 0; i < self->operand_count; i++) arrays.operands[i] = call->addresses[i];
    for (int i = 0; i < WK_ATTENTION_RESULTS; i++) {
        if (self->places[i]) arrays.results[i].first = call->addresses[self->places[i]];
        memcpy(arrays.results[i].strides, self->strides[i], sizeof self->strides[i]);
    }
    /* The stepwise form flushes where separate products would. */
    const wk_attention *problem = &self->problem;
    const uint64_t mode = wk_flush_subnormals(!problem->stepwise || problem->batch * problem->heads > 1);
    self->method->run(problem, &arrays, &call->workspace);
    wk_set_float_mode(mode);
    return true;
}

static wk_attention problem_of(const wk_kernel *kernel) {
    const wk_node *node = kernel->node, *query = kernel->arrays[WK_QUERY];
    const int64_t *values = kernel->arrays[WK_VALUE]->shape.sizes;
    int64_t flags = node->attributes[WK_ATTENTION_FLAGS];
    wk_attention problem = {.batch = values[0],
                            .heads = query->shape.sizes[1],
                            .key_heads = values[1],
                            .queries = query->shape.sizes[2],
                            .keys = values[2],
                            .depth = query->shape.sizes[3],
                            .value_depth = values[3],
                            .dtype = query->dtype,
                            .kept = (int32_t)node->attributes[WK_ATTENTION_KEPT],
                            .causal = flags & WK_CAUSAL,
                            .divides = flags & WK_DIVIDES,
                            .stepwise = flags & WK_STEPWISE,
                            .biased = flags & WK_BIASED,
                            .empty_rows_are_nan = flags & WK_NAN_IF_EMPTY};
    if (flags & WK_MASKED)
        problem.mask = kernel->arrays[WK_SCORE_MASK]->dtype != WK_BOOL ? WK_ADDED_MASK
                       : flags & WK_MASK_HIDES                         ? WK_HIDING_MASK
                                                                       : WK_SHOWING_MASK;
    for (int i = 0; i < node->operand_count; i++) {
        const wk_shape *shape = &kernel->arrays[i]->shape;
        for (int d = 0; d < shape->rank; d++)
            problem.strides[i][d] = shape->sizes[d] == 1 ? 0 : kernel->layouts[i].strides[d];
    }
    return problem;
}

static wk_work prepare(const wk_kernel *kernel, int count, wk_target target, wk_arena *arena) {
    (void)count;
    const wk_node *node = kernel->node;
    bool is_forward = node->op == WK_OP_attention;
    attention_plan *plan = WK_NEW(arena, attention_plan, 1);
    plan->problem = problem_of(kernel);
    plan->method = is_forward ? wk_attention_forward(target.isa) : wk_attention_backward(target.isa);
    plan->operand_count = node->operand_count;
    for (int i = 0; i < wk_result_count(node->op); i++) {
        int array = node->operand_count + i, result = (is_forward ? WK_OUTPUT : WK_QUERY_GRAD) + i;
        if (kernel->arrays[array]) plan->places[result] = array;
        memcpy(plan->strides[result], kernel->layouts[array].strides, sizeof plan->strides[result]);
    }
    /* The backward kernel computes the scores again in float32, and the totals must be those of its scores.
     */
    plan->problem.may_round =
        !plan->problem.stepwise &&
        (plan->problem.dtype == WK_BF16 || (node->precision == WK_BF16_OPERANDS && !plan->places[WK_TOTALS]));
    return (wk_work){run, plan, plan->method->scratch(&plan->problem)};
}

const wk_family wk_attention_family = {.accepts = wk_is_attention,
                                       .infer = infer,
                                       .choose_layouts = choose_layouts,
                                       .cost = cost,
                                       .prepare = prepare};
