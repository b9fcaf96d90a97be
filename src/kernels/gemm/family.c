/* Matrix products. */
#include "kernels/family.h"
#include "base/float_mode.h"
#include "ir/subnormals.h"
#include "kernels/gemm/grouped.h"
#include "kernels/gemm/wide_gemm.h"

_Static_assert((int)WK_MOST_KERNELS_A_STEP <= (int)WK_MOST_PRODUCTS, "a step is one call");

static bool accepts(wk_op op) { return op == WK_OP_matmul || op == WK_OP_wide_matmul; }

static bool takes_halves(const wk_typing *typing) {
    wk_dtype first = typing->operands[0]->dtype, second = typing->operands[1]->dtype;
    return (second == WK_F16 || second == WK_BF16) && (first == second || first == WK_F32);
}

static wk_status infer(const wk_typing *typing) {
    if (wk_takes_bytes(typing->operands[1]))
        WK_TRY(wk_infer_bytes(typing, 0));
    else if (typing->node->op == WK_OP_matmul && takes_halves(typing))
        typing->node->dtype = WK_F32;
    else
        WK_TRY(wk_unify_dtypes(typing, 0, 0));
    WK_TRY(wk_expect_attributes(typing, wk_takes_bytes(typing->operands[1])));
    const wk_shape *a = &typing->operands[0]->shape, *b = &typing->operands[1]->shape;
    if (a->rank != b->rank || a->rank < 2 || a->rank > 3)
        return wk_mismatch(typing, a, b, "must both have 2 dimensions, or both 3");
    if (a->sizes[a->rank - 1] != b->sizes[b->rank - 2])
        return wk_mismatch(typing, a, b, "differ in the inner dimension");
    if (a->rank == 3 && a->sizes[0] != b->sizes[0])
        return wk_mismatch(typing, a, b, "differ in the batch dimension");
    typing->node->shape = *a;
    typing->node->shape.sizes[a->rank - 1] = b->sizes[b->rank - 1];
    return WK_OK;
}

/* Also of a quantized_matmul with panels. */
static wk_gemm gemm_of(const wk_kernel *kernel) {
    const wk_node *a = kernel->arrays[0], *b = kernel->arrays[1];
    const wk_shape *result = &kernel->node->shape;
    const int rank = a->shape.rank, b_rank = kernel->node->op == WK_OP_grouped_matmul ? b->shape.rank : rank;
    wk_gemm gemm = {.batch = rank == 3 ? a->shape.sizes[0] : 1,
                    .m = a->shape.sizes[rank - 2],
                    .n = result->sizes[result->rank - 1],
                    .k = a->shape.sizes[rank - 1],
                    .half = b->dtype == WK_F16 || b->dtype == WK_BF16 ? b->dtype : 0,
                    .half_a = a->dtype == WK_F16 || a->dtype == WK_BF16,
                    .bytes = wk_bytes_of(kernel),
                    .precision = kernel->node->precision,
                    .dtype = kernel->node->dtype};
    for (int d = 0; d < rank; d++) gemm.a_strides[3 - rank + d] = kernel->layouts[0].strides[d];
    for (int d = 0; d < b_rank; d++) gemm.b_strides[3 - b_rank + d] = kernel->layouts[1].strides[d];
    if (kernel->node->op != WK_OP_quantized_matmul) return gemm;
    gemm.half = 0, gemm.precision = WK_INT8_OPERANDS;
    gemm.b_strides[0] = 1; /* Each matrix has its own panels. */
    return gemm;
}

static bool is_wide(const wk_kernel *kernel) {
    return kernel->node->op == WK_OP_wide_matmul && !wk_takes_bytes(kernel->arrays[1]);
}

static wk_cost cost(const wk_kernel *kernel) {
    const wk_shape *a = &kernel->arrays[0]->shape;
    double flops = 2 * (double)wk_shape_count(&kernel->node->shape) * (double)a->sizes[a->rank - 1];
    if (is_wide(kernel)) return wk_cost_of(kernel, flops);
    return (wk_cost){flops, wk_kernel_elements(kernel) >= 32768 || flops > 1 << 19};
}

static bool run_wide(const void *plan, wk_step_call *call) {
    wk_wide_gemm_run(plan, call->addresses[0], call->addresses[1], call->addresses[2], &call->workspace);
    return true;
}

typedef struct {
    int count;
    wk_gemm *gemms;
    wk_operand_plan *operands;
    int64_t tasks;
} gemm_plan;

static bool run(const void *plan, wk_step_call *call) {
    const gemm_plan *self = plan;
    wk_kernel_operands operands[WK_MOST_PRODUCTS];
    wk_activation formulas[WK_MOST_PRODUCTS];
    for (int i = 0; i < self->count; i++)
        operands[i] = wk_bind_operands(&self->operands[i], &call->addresses, &formulas[i]);
    wk_gemm_run(self->count, self->gemms, operands, &call->workspace);
    return true;
}

static bool run_flushing(const void *plan, wk_step_call *call) {
    const uint64_t mode = wk_flush_subnormals(true);
    run(plan, call);
    wk_set_float_mode(mode);
    return true;
}

static wk_work prepare(const wk_kernel *kernels, int count, wk_target target, wk_arena *arena) {
    gemm_plan *plan = WK_NEW(arena, gemm_plan, 1);
    *plan = (gemm_plan){count, WK_NEW(arena, wk_gemm, count), WK_NEW(arena, wk_operand_plan, count), 0};
    wk_scratch scratch = {0};
    for (int i = 0; i < count; i++) {
        plan->gemms[i] = gemm_of(&kernels[i]);
        if (is_wide(kernels)) return (wk_work){run_wide, plan->gemms, wk_wide_gemm_scratch(plan->gemms)};
        plan->operands[i] = wk_plan_operands(&kernels[i]);
        scratch = wk_scratch_max(scratch, wk_gemm_needs(&plan->gemms[i], target).scratch);
    }
    plan->tasks = wk_gemm_plan(count, plan->gemms, target);
    return (wk_work){wk_flushes_subnormals(kernels->node) ? run_flushing : run, plan, scratch};
}

static int64_t stage_tasks(const wk_work *work) {
    return work->run == run_wide ? 0 : ((const gemm_plan *)work->plan)->tasks;
}

static wk_packing packing(const wk_kernel *kernel, wk_target target) {
    /* A product with more rows packs as it goes, at little cost. */
    enum { FEW_ROWS = 32 };
    if (is_wide(kernel)) return (wk_packing){0};
    wk_gemm gemm = gemm_of(kernel);
    wk_kernel_needs needs = wk_gemm_needs(&gemm, target);
    return (wk_packing){needs.packed_bytes, needs.packed_format, gemm.m <= FEW_ROWS};
}

static bool run_pack(const void *plan, wk_step_call *call) {
    wk_gemm_pack(plan, call->addresses[0], call->addresses[1], &call->workspace);
    return true;
}

static wk_work prepare_pack(const wk_kernel *kernel, wk_arena *arena) {
    return (wk_work){run_pack, WK_KEEP(arena, wk_gemm, gemm_of(kernel)), {0}};
}

/* Projections of one input share a hand-over to the threads. */
static bool fuses_horizontally(const wk_kernel *first, const wk_kernel *second) {
    return first->node->op == WK_OP_matmul && first->arrays[0] == second->arrays[0] &&
           first->arrays[1]->dtype == second->arrays[1]->dtype;
}

const wk_family wk_gemm_family = {.accepts = accepts,
                                  .infer = infer,
                                  .cost = cost,
                                  .prepare = prepare,
                                  .packing = packing,
                                  .prepare_pack = prepare_pack,
                                  .packs_losslessly = wk_packs_exact_floats,
                                  .fuses_horizontally = fuses_horizontally,
                                  .stage_tasks = stage_tasks};

static bool accepts_grouped(wk_op op) { return op == WK_OP_grouped_matmul; }

static wk_status infer_grouped(const wk_typing *typing) {
    const wk_shape *a = &typing->operands[0]->shape, *b = &typing->operands[1]->shape,
                   *ends = &typing->operands[2]->shape;
    if (takes_halves(typing) && typing->operands[2]->dtype == WK_I32)
        typing->node->dtype = WK_F32;
    else
        WK_TRY(wk_unify_dtypes(typing, 1 << 2, WK_I32));
    WK_TRY(wk_expect_attributes(typing, 0));
    if (a->rank != 2 || b->rank < 2 || b->rank > 3 || a->sizes[1] != b->sizes[b->rank - 2] ||
        !wk_shape_count(a) || !wk_shape_count(b))
        return wk_mismatch(typing, a, b, "are not the factors of a grouped product");
    if (ends->rank != 1 || !ends->sizes[0] || (b->rank == 3 && b->sizes[0] != ends->sizes[0]))
        return wk_mismatch(typing, b, ends, "differ in the number of groups");
    const int64_t rows = a->sizes[0], columns = b->sizes[b->rank - 1];
    typing->node->shape =
        b->rank == 3 ? (wk_shape){2, {rows, columns}} : (wk_shape){3, {ends->sizes[0], rows, columns}};
    return WK_OK;
}

static void choose_grouped_layouts(wk_kernel *kernel, wk_layout_choice *choice) {
    (void)choice;
    kernel->layouts[2] = wk_map_row_major(&kernel->arrays[2]->shape);
}

static wk_cost grouped_cost(const wk_kernel *kernel) {
    const wk_shape *b = &kernel->arrays[1]->shape;
    return wk_cost_of(kernel,
                      2 * (double)wk_shape_count(&kernel->arrays[0]->shape) * (double)b->sizes[b->rank - 1]);
}

static bool run_grouped(const void *plan, wk_step_call *call) {
    void *const *arrays = call->addresses;
    wk_grouped_gemm_run(plan, arrays[0], arrays[1], arrays[2], arrays[3], &call->workspace);
    return true;
}

static wk_work prepare_grouped(const wk_kernel *kernel, int count, wk_target target, wk_arena *arena) {
    (void)count;
    const wk_grouped_gemm *plan =
        WK_KEEP(arena, wk_grouped_gemm,
                {gemm_of(kernel), kernel->arrays[2]->shape.sizes[0], kernel->arrays[1]->shape.rank == 2});
    return (wk_work){run_grouped, plan, wk_grouped_gemm_scratch(plan, target)};
}

const wk_family wk_grouped_gemm_family = {.accepts = accepts_grouped,
                                          .infer = infer_grouped,
                                          .choose_layouts = choose_grouped_layouts,
                                          .cost = grouped_cost,
                                          .prepare = prepare_grouped};
