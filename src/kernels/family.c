#include "kernels/family.h"

/* The list of families: each is `wk_NAME_family`, in its folder's family.c. */
#define FAMILIES(X)                                                                                          \
    X(gemm)                                                                                                  \
    X(grouped_gemm)                                                                                          \
    X(weights)                                                                                               \
    X(affine) X(conv) X(attention) X(recurrent) X(ctc) X(linalg) X(pool) X(index) X(detection) X(fft)

#define DECLARED(name) extern const wk_family wk_##name##_family;
#define LISTED(name) &wk_##name##_family,
FAMILIES(DECLARED)

const wk_backend wk_cpu_backend = {.families = (const wk_family *const[]){FAMILIES(LISTED) NULL},
                                   .deepest_attention = 512,
                                   .largest_row_tile = 16384,
                                   .smallest_row_tile = 2048};

wk_status wk_infer_bytes(const wk_typing *typing, int attribute_count) {
    wk_dtype source = typing->operands[0]->dtype;
    if (source != WK_U8 && source != WK_I8)
        return wk_fail(typing->error, WK_BAD_DTYPE, "%s: does not take %s with i8", typing->name,
                       wk_dtype_name(source));
    WK_TRY(wk_expect_attributes(typing, attribute_count + 1));
    int64_t zero_point = typing->node->attributes[attribute_count], least = source == WK_I8 ? INT8_MIN : 0;
    if (zero_point < least || zero_point > least + UINT8_MAX)
        return wk_fail(typing->error, WK_BAD_ARGUMENT, "%s: the zero point is no %s", typing->name,
                       wk_dtype_name(source));
    typing->node->dtype = typing->node->op == WK_OP_wide_matmul ? WK_I32 : WK_F32;
    return WK_OK;
}

wk_bytes wk_bytes_of(const wk_kernel *kernel) {
    const wk_node *node = kernel->node;
    if (!wk_takes_bytes(kernel->arrays[1])) return (wk_bytes){0};
    return (wk_bytes){kernel->arrays[0]->dtype, (int)node->attributes[node->attribute_count - 1],
                      node->dtype == WK_I32};
}

wk_operand_plan wk_plan_operands(const wk_kernel *kernel) {
    return (wk_operand_plan){kernel->node->epilogue, kernel->node->operand_count,
                             kernel->arrays[1]->op == WK_OP_pack,
                             kernel->formula ? *kernel->formula : (wk_activation){0}};
}

wk_kernel_operands wk_bind_operands(const wk_operand_plan *plan, void *const **addresses,
                                    wk_activation *formula) {
    void *const *first = *addresses, *const *next = first + 2, *const *result = first + plan->operand_count;
    wk_epilogue epilogue = {.clamps = plan->parts & WK_WITH_CLAMP};
    if (plan->parts & WK_WITH_BIAS) epilogue.bias = *next++;
    if (plan->parts & WK_WITH_SCALE_SHIFT) epilogue.scale = *next++, epilogue.shift = *next++;
    if (plan->parts & WK_WITH_RESIDUAL) epilogue.residual = *next++;
    if (epilogue.clamps) epilogue.low = *(const float *)*next++, epilogue.high = *(const float *)*next++;
    if (plan->formula.apply) {
        *formula = (wk_activation){plan->formula.apply, plan->formula.plan, next};
        epilogue.activation = formula;
    }
    *addresses = result + 1 + plan->is_packed;
    return (wk_kernel_operands){first[0], first[1], plan->is_packed ? result[1] : NULL, *result, epilogue};
}

bool wk_packs_exact_floats(const wk_kernel *kernel) {
    return kernel->arrays[1]->dtype == WK_F32 && kernel->node->precision == WK_FULL_PRECISION;
}
