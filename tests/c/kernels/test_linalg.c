/* Factorisations and solutions, by multiplying them out. */
#include "kernels/linalg/linalg.h"
#include "runtime/program.h"
#include "shape_rules.h"
#include <math.h>

enum { BATCH = 3 };

typedef struct {
    wk_linalg problem;
    wk_linalg_arrays arrays;
} call;

static void run(const wk_workspace *workspace, void *context) {
    const call *test = context;
    wk_linalg_kernels(workspace->target.isa)->run(&test->problem, &test->arrays, workspace);
}

/* All arrays are row-major. */
static void apply(wk_isa isa, wk_linalg problem, wk_linalg_arrays arrays) {
    const int64_t order = problem.order, columns = problem.columns ? problem.columns : order;
    const int64_t square[] = {order * order, order, 1}, wide[] = {order * columns, columns, 1};
    problem.dtype = WK_F32, problem.batch = BATCH;
    memcpy(problem.matrix_strides, square, sizeof square);
    memcpy(problem.side_strides, wide, sizeof wide);
    memcpy(problem.result_strides, wide, sizeof wide);
    with_workspace((wk_target){isa, 2}, wk_linalg_kernels(isa)->scratch(&problem), run,
                   &(call){problem, arrays});
}

/* To within the rounding of the terms. */
static void check_product(const float *a, bool transposes, const float *x, const float *b, int64_t order,
                          int64_t columns) {
    for (int64_t at = 0; at < BATCH * order * columns; at++) {
        const int64_t first = at / (order * columns) * order, row = at / columns % order;
        double sum = 0, scale = 0;
        for (int64_t k = 0; k < order; k++) {
            const double factor = transposes ? a[(first + k) * order + row] : a[(first + row) * order + k];
            const double solved = x[(first + k) * columns + at % columns];
            sum += factor * solved, scale += fabs(solved);
        }
        CHECK(fabs(sum - b[at]) < 1e-5 * scale + 1e-6, "order %d: %g is not %g", (int)order, sum, b[at]);
    }
}

static void check_order(wk_isa isa, int64_t order, int64_t columns) {
    const int64_t count = BATCH * order * order, sides = BATCH * order * columns;
    float *a = random_floats(count), *factors = random_floats(count), *symmetric = random_floats(count);
    float *b = random_floats(sides), *x = random_floats(sides), *y = random_floats(sides);
    int32_t failures[BATCH], *pivots = malloc(sizeof *pivots * (size_t)(BATCH * order));
    apply(isa, (wk_linalg){WK_LU, .order = order}, (wk_linalg_arrays){a, NULL, factors, failures, pivots});
    for (int transposes = 0; transposes < 2; transposes++) {
        apply(isa, (wk_linalg){WK_LU_SOLVE, .order = order, .columns = columns, .is_transposed = transposes},
              (wk_linalg_arrays){factors, b, x, NULL, pivots});
        check_product(a, transposes, x, b, order, columns);
    }
    for (int64_t i = 0; i < BATCH * order; i++)
        pivots[i] = (int32_t[]){0, INT32_MIN, (int32_t)order + 1}[i % 3];
    apply(isa, (wk_linalg){WK_LU_SOLVE, .order = order, .columns = columns},
          (wk_linalg_arrays){factors, b, x, NULL, pivots});

    for (int64_t at = 0; at < count; at++) {
        const int64_t row = at / order % order, column = at % order,
                      mirror = at + (column - row) * (order - 1);
        symmetric[at] = row == column ? 2 : (a[at] + a[mirror]) / (float)(2 * order);
    }
    apply(isa, (wk_linalg){WK_CHOLESKY, .order = order},
          (wk_linalg_arrays){symmetric, NULL, factors, failures, NULL});
    CHECK(!failures[0] && !failures[BATCH - 1], "a definite matrix fails");
    apply(isa, (wk_linalg){WK_TRIANGULAR_SOLVE, .order = order, .columns = columns},
          (wk_linalg_arrays){factors, b, y, NULL, NULL});
    check_product(factors, false, y, b, order, columns);
    apply(isa,
          (wk_linalg){WK_TRIANGULAR_SOLVE, .order = order, .columns = columns, .is_upper = true,
                      .is_transposed = true},
          (wk_linalg_arrays){factors, y, x, NULL, NULL});
    check_product(symmetric, false, x, b, order, columns);
    free(a), free(factors), free(symmetric), free(b), free(x), free(y), free(pivots);
}

int main(void) {
    valid_node node = {WK_OP_cholesky,      {{3, {2, 4, 4}}, {3, {2, 4, 3}}, {2, {2, 4}}},
                       {3, {2, 4, 4}},      .dtypes = {[2] = WK_I32},
                       .free_axes = {1, 4}, .ends = {2, 2}};
    for (; node.op <= WK_OP_lu_solve; node.op++) {
        if (node.op >= WK_OP_triangular_solve) node.result = node.shapes[1], node.free_axes[0] = 0;
        node.attribute_count = (int[]){0, 0, 2, 1}[node.op - WK_OP_cholesky];
        check_shape_rule(&node);
    }
    FOR_EACH_ISA(isa) {
        for (int64_t order = 1; order < 36; order++) check_order(isa, order, random_between(1, 70));
    }
    return 0;
}
