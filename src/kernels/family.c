#include "kernels/family.h"

/* The list of families: each is `wk_NAME_family`, in its folder's family.c. */
#define FAMILIES(X)                                                                                          \
    X(gemm) X(weights) X(conv) X(attention) X(recurrent) X(ctc) X(linalg) X(pool) X(index) X(detection) X(fft)

#define DECLARED(name) extern const wk_family wk_##name##_family;
#define LISTED(name) &wk_##name##_family,
FAMILIES(DECLARED)

const wk_backend wk_cpu_backend = {.families = (const wk_family *const[]){FAMILIES(LISTED) NULL},
                                   .deepest_attention = 512,
                                   .largest_row_tile = 16384,
                                   .smallest_row_tile = 2048};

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
