/* Linear algebra on batches of small matrices. */
#include "kernels/family.h"
#include "kernels/linalg/linalg.h"

enum { MATRICES, SIDES, PIVOTS };
/* The results of a factorisation. */
enum { FACTORS, FAILURES, NEW_PIVOTS };

_Static_assert(WK_OP_lu_solve - WK_OP_cholesky == WK_LU_SOLVE, "an op for each method");

static bool accepts(wk_op op) { return op >= WK_OP_cholesky && op <= WK_OP_lu_solve; }

static bool solves(const wk_node *node) { return node->op >= WK_OP_triangular_solve; }

static wk_status infer(const wk_typing *typing) {
    wk_node *node = typing->node;
    const int attributes = node->op == WK_OP_triangular_solve ? 2 : solves(node);
    WK_TRY(wk_unify_dtypes(typing, 1u << PIVOTS, WK_I32));
    WK_TRY(wk_expect_attributes(typing, attributes));
    for (int i = 0; i < attributes; i++) WK_TRY(wk_expect_below(typing, "flag", i, 2));
    const wk_shape *matrices = &typing->operands[MATRICES]->shape;
    const wk_shape *sides = solves(node) ? &typing->operands[SIDES]->shape : matrices;
    const int64_t batch = matrices->sizes[0], order = matrices->sizes[1];
    if (matrices->rank != 3 || sides->rank != 3 || matrices->sizes[2] != order || !wk_shape_count(sides) ||
        sides->sizes[0] != batch || sides->sizes[1] != order)
        return wk_mismatch(typing, matrices, sides, "are not [B,N,N] and [B,N,K], with elements");
    const wk_shape pivots = {2, {batch, order}};
    if (node->op == WK_OP_lu_solve) WK_TRY(wk_expect_shape(typing, PIVOTS, pivots));
    node->shape = typing->result == FACTORS    ? *sides
                  : typing->result == FAILURES ? (wk_shape){1, {batch}}
                                               : pivots;
    if (typing->result != FACTORS) node->dtype = WK_I32;
    return WK_OK;
}

/* Matrices are read as they lie, and written as their users wish: LAPACK's are column-major. */
static void choose_layouts(wk_kernel *kernel, wk_layout_choice *choice) {
    const int result = kernel->node->operand_count;
    if (kernel->node->op == WK_OP_lu_solve)
        kernel->layouts[PIVOTS] = wk_map_row_major(&kernel->arrays[PIVOTS]->shape);
    if (choice->wish && kernel->arrays[result]->shape.rank == 3) kernel->layouts[result] = *choice->wish;
}

static wk_cost cost(const wk_kernel *kernel) {
    const wk_shape *shape = &kernel->node->shape;
    const double products = (double)wk_shape_count(shape) * (double)shape->sizes[1];
    return wk_cost_of(kernel,
                      products * (double[]){1.0 / 3, 2.0 / 3, 1, 2}[kernel->node->op - WK_OP_cholesky]);
}

typedef struct {
    wk_linalg problem;
    /* Numbers among the step's addresses, or 0 for an array that it lacks. */
    int result, failures, pivots;
} linalg_plan;

static bool run(const void *plan, wk_step_call *call) {
    const linalg_plan *self = plan;
    void *const *at = call->addresses;
    const wk_linalg_arrays arrays = {.matrices = at[MATRICES],
                                     .sides = at[SIDES],
                                     .result = self->result ? at[self->result] : NULL,
                                     .failures = self->failures ? at[self->failures] : NULL,
                                     .pivots = self->pivots ? at[self->pivots] : NULL};
    wk_linalg_kernels(call->workspace.target.isa)->run(&self->problem, &arrays, &call->workspace);
    return true;
}

static int address_of(const wk_kernel *kernel, int result) {
    const int array = kernel->node->operand_count + result;
    return kernel->arrays[array] ? array : 0;
}

static wk_work prepare(const wk_kernel *kernel, int count, wk_target target, wk_arena *arena) {
    (void)count;
    const wk_node *node = kernel->node;
    const bool is_triangular = node->op == WK_OP_triangular_solve, reads_pivots = node->op == WK_OP_lu_solve;
    linalg_plan *plan = WK_NEW(arena, linalg_plan, 1);
    *plan = (linalg_plan){{.method = (wk_linalg_method)(node->op - WK_OP_cholesky),
                           .dtype = node->dtype,
                           .batch = node->shape.sizes[0],
                           .order = node->shape.sizes[1],
                           .columns = solves(node) ? node->shape.sizes[2] : 0,
                           .is_upper = is_triangular && node->attributes[0],
                           .has_unit_diagonal = is_triangular && node->attributes[1],
                           .is_transposed = reads_pivots && node->attributes[0]},
                          .result = address_of(kernel, FACTORS),
                          .failures = address_of(kernel, FAILURES),
                          .pivots = reads_pivots ? PIVOTS : address_of(kernel, NEW_PIVOTS)};
    for (int axis = 0; axis < 3; axis++) {
        plan->problem.matrix_strides[axis] = kernel->layouts[MATRICES].strides[axis];
        plan->problem.side_strides[axis] = kernel->layouts[SIDES].strides[axis];
        plan->problem.result_strides[axis] = kernel->layouts[node->operand_count].strides[axis];
    }
    return (wk_work){run, plan, wk_linalg_kernels(target.isa)->scratch(&plan->problem)};
}

const wk_family wk_linalg_family = {
    .accepts = accepts, .infer = infer, .choose_layouts = choose_layouts, .cost = cost, .prepare = prepare};
