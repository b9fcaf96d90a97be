/* What the descriptors of the CPU's kernel families share. */
#ifndef WK_KERNELS_FAMILY_H
#define WK_KERNELS_FAMILY_H

#include "ir/target.h"
#include "kernels/kernel.h"

/* Waking a team costs more than a kernel on fewer elements takes. */
enum { WK_FEWEST_PARALLEL_ELEMENTS = 8192 };

static inline wk_cost wk_cost_of(const wk_kernel *kernel, double flops) {
    return (wk_cost){flops, wk_kernel_elements(kernel) >= WK_FEWEST_PARALLEL_ELEMENTS};
}

static inline void wk_prefer_channels_last(wk_kernel *kernel, wk_layout_choice *choice, int array) {
    kernel->layouts[array] = wk_map_channels_last(&kernel->arrays[array]->shape);
    choice->preferred |= 1u << array;
}

/* Whether the array has these strides, at any offset. */
static inline bool wk_lies_as(const wk_kernel *kernel, int array, wk_map layout) {
    layout.offset = kernel->layouts[array].offset;
    return wk_map_equal(&kernel->arrays[array]->shape, &kernel->layouts[array], &layout);
}

/* Whether a product's node has the form that ops.def calls BYTES. */
static inline bool wk_takes_bytes(const wk_node *weight) { return weight->dtype == WK_I8; }
/* Checks such a node's first operand and zero point, which follows that many attributes. */
wk_status wk_infer_bytes(const wk_typing *typing, int attribute_count);
/* All zero if the kernel takes floats. */
wk_bytes wk_bytes_of(const wk_kernel *kernel);

/* How a kernel with a weight and an epilogue finds its operands among a step's addresses. */
typedef struct {
    unsigned parts;
    int operand_count;
    bool is_packed;
    wk_activation formula;
} wk_operand_plan;

static inline int wk_residual_operand(const wk_operand_plan *plan) {
    return 2 + (plan->parts & WK_WITH_BIAS ? 1 : 0) + (plan->parts & WK_WITH_SCALE_SHIFT ? 2 : 0);
}

wk_operand_plan wk_plan_operands(const wk_kernel *kernel);
/* Moves `*addresses` on to the next kernel's. The result points to `formula`. */
wk_kernel_operands wk_bind_operands(const wk_operand_plan *plan, void *const **addresses,
                                    wk_activation *formula);

/* A family's packs_losslessly, if its packs only move elements unless they are to lose precision. */
bool wk_packs_exact_floats(const wk_kernel *kernel);

#endif
