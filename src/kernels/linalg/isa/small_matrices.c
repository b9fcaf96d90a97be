/* Each matrix is copied into scratch as float64, in rows of whole vectors, and worked on there. */
#include "base/numbers.h"
#include "kernels/linalg/linalg.h"
#include "kernels/vec/vec_wide.h"
#include <math.h>

enum {
    BLOCK_VECTORS = 4, /* of right-hand sides, which are solved together */
    BLOCK_COLUMNS = BLOCK_VECTORS * WIDE_LANES,
    TASK_ELEMENTS = 2048,
};

typedef struct {
    double *first;
    int64_t rows, columns, pitch;
} matrix;

static inline double *row_of(matrix a, int64_t row) { return a.first + row * a.pitch; }

static wk_scratch linalg_scratch(const wk_linalg *problem) {
    const int64_t columns = wk_round_up(problem->order, WIDE_LANES) + BLOCK_COLUMNS;
    return (wk_scratch){0, sizeof(double) * (size_t)(problem->order * columns)};
}

/* Where a matrix lies in an array. */
typedef struct {
    int64_t first, row, column;
} place;

static place place_of(const int64_t strides[3], int64_t item, int64_t column, bool transposes) {
    return (place){item * strides[0] + column * strides[2], strides[1 + transposes], strides[2 - transposes]};
}

static void load(matrix to, wk_dtype dtype, const void *array, place from) {
    for (int64_t row = 0; row < to.rows; row++) {
        double *next = row_of(to, row), *end = next + to.columns;
        int64_t at = from.first + row * from.row;
        dvec_store(next + to.pitch - WIDE_LANES, (dvec){0});
        if (dtype == WK_F32)
            for (; next < end; at += from.column) *next++ = ((const float *)array)[at];
        else
            for (; next < end; at += from.column) *next++ = ((const double *)array)[at];
    }
}

static void store(matrix from, wk_dtype dtype, void *array, place to) {
    for (int64_t row = 0; array && row < from.rows; row++) {
        const double *next = row_of(from, row), *end = next + from.columns;
        int64_t at = to.first + row * to.row;
        if (dtype == WK_F32)
            for (; next < end; at += to.column) ((float *)array)[at] = (float)*next++;
        else
            for (; next < end; at += to.column) ((double *)array)[at] = *next++;
    }
}

static inline int64_t vector_start(int64_t column) { return column / WIDE_LANES * WIDE_LANES; }

/* The lanes of a vector at `start` that lie in `column` or beyond. */
WK_INLINE ivec lanes_from(int64_t column, int64_t start) {
    return vec_lane_numbers() >= (int32_t)(2 * wk_max(column - start, 0));
}

/* row -= factor * other, from `column` on. */
WK_INLINE void eliminate(double *row, const double *other, double factor, int64_t column, int64_t end) {
    for (int64_t start = vector_start(column); start < end; start += WIDE_LANES) {
        const dvec old = dvec_load(row + start), product = factor * dvec_load(other + start);
        dvec_store(row + start, (dvec)vec_select(lanes_from(column, start), (vec)(old - product), (vec)old));
    }
}

static void swap_rows(matrix a, int64_t first, int64_t second) {
    for (int64_t column = 0; column < a.pitch; column += WIDE_LANES) {
        const dvec kept = dvec_load(row_of(a, first) + column);
        dvec_store(row_of(a, first) + column, dvec_load(row_of(a, second) + column));
        dvec_store(row_of(a, second) + column, kept);
    }
}

/* Makes the upper triangle the transposed factor. As LAPACK does, it stops at a pivot that is not positive.
 */
static int32_t factor_cholesky(matrix a) {
    int32_t failure = 0;
    for (int64_t k = 0; k < a.rows; k++) {
        double *row = row_of(a, k);
        if (!(row[k] > 0)) {
            failure = (int32_t)k + 1;
            break;
        }
        const double root = sqrt(row[k]);
        for (int64_t start = vector_start(k); start < a.pitch; start += WIDE_LANES)
            dvec_store(row + start, dvec_load(row + start) / root);
        for (int64_t i = k + 1; i < a.rows; i++) eliminate(row_of(a, i), row, row[i], i, a.pitch);
        row[k] = root;
    }
    for (int64_t k = 1; k < a.rows; k++)
        for (int64_t start = 0; start < k; start += WIDE_LANES)
            dvec_store(row_of(a, k) + start,
                       (dvec)((ivec)dvec_load(row_of(a, k) + start) & lanes_from(k, start)));
    return failure;
}

static int32_t factor_lu(matrix a, wk_dtype dtype, int32_t *pivots) {
    int32_t failure = 0;
    for (int64_t k = 0; k < a.rows; k++) {
        int64_t best = k;
        for (int64_t i = k + 1; i < a.rows; i++)
            if (fabs(row_of(a, i)[k]) > fabs(row_of(a, best)[k])) best = i;
        if (pivots) pivots[k] = (int32_t)best + 1;
        swap_rows(a, k, best);
        const double pivot = row_of(a, k)[k];
        if (!failure && (dtype == WK_F32 ? (float)pivot : pivot) == 0) failure = (int32_t)k + 1;
        for (int64_t i = k + 1; pivot != 0 && i < a.rows; i++) {
            double *row = row_of(a, i), factor = row[k] / pivot;
            eliminate(row, row_of(a, k), factor, k + 1, a.pitch);
            row[k] = factor;
        }
    }
    return failure;
}

WK_INLINE void substitute_vectors(int vectors, matrix a, matrix x, bool is_upper, bool has_unit_diagonal) {
    const int64_t first = is_upper ? a.rows - 1 : 0, way = is_upper ? -1 : 1;
    for (int64_t i = first; i >= 0 && i < a.rows; i += way) {
        const double *factors = row_of(a, i);
        dvec sums[BLOCK_VECTORS];
        WK_UNROLL for (int64_t v = 0; v < vectors; v++) sums[v] = dvec_load(row_of(x, i) + v * WIDE_LANES);
        for (int64_t k = first; k != i; k += way)
            WK_UNROLL for (int64_t v = 0; v < vectors; v++) sums[v] -=
                factors[k] * dvec_load(row_of(x, k) + v * WIDE_LANES);
        WK_UNROLL for (int64_t v = 0; v < vectors; v++)
            dvec_store(row_of(x, i) + v * WIDE_LANES, has_unit_diagonal ? sums[v] : sums[v] / factors[i]);
    }
}

static void substitute(matrix a, matrix x, bool is_upper, bool has_unit_diagonal) {
    switch (x.pitch / WIDE_LANES) {
    case 1: substitute_vectors(1, a, x, is_upper, has_unit_diagonal); break;
    case 2: substitute_vectors(2, a, x, is_upper, has_unit_diagonal); break;
    case 3: substitute_vectors(3, a, x, is_upper, has_unit_diagonal); break;
    default: substitute_vectors(BLOCK_VECTORS, a, x, is_upper, has_unit_diagonal); break;
    }
}

static void apply_pivot(matrix x, const int32_t *pivots, int64_t k) {
    if (pivots[k] >= 1 && pivots[k] <= x.rows) swap_rows(x, k, pivots[k] - 1);
}

/* With `is_transposed`, `a` holds the transposed factors. */
static void solve_lu(matrix a, matrix x, const int32_t *pivots, bool is_transposed) {
    for (int64_t k = 0; !is_transposed && k < x.rows; k++) apply_pivot(x, pivots, k);
    substitute(a, x, false, !is_transposed);
    substitute(a, x, true, is_transposed);
    for (int64_t k = x.rows - 1; is_transposed && k >= 0; k--) apply_pivot(x, pivots, k);
}

/* A piece is one matrix to factor, or one block of its right-hand sides. */
typedef struct {
    const wk_linalg *problem;
    const wk_linalg_arrays *arrays;
    const wk_workspace *workspace;
    int64_t blocks, task_pieces;
} linalg_run;

static void factor(const linalg_run *run, matrix a, int64_t item) {
    const wk_linalg *problem = run->problem;
    const wk_linalg_arrays *arrays = run->arrays;
    const bool is_cholesky = problem->method == WK_CHOLESKY;
    load(a, problem->dtype, arrays->matrices, place_of(problem->matrix_strides, item, 0, is_cholesky));
    const int32_t failure =
        is_cholesky ? factor_cholesky(a)
                    : factor_lu(a, problem->dtype, arrays->pivots ? arrays->pivots + item * a.rows : NULL);
    if (arrays->failures) arrays->failures[item] = failure;
    store(a, problem->dtype, arrays->result, place_of(problem->result_strides, item, 0, is_cholesky));
}

static void solve(const linalg_run *run, matrix a, int64_t item, int64_t column) {
    const wk_linalg *problem = run->problem;
    const int64_t columns = wk_min(BLOCK_COLUMNS, problem->columns - column);
    const matrix x = {row_of(a, a.rows), a.rows, columns, wk_round_up(columns, WIDE_LANES)};
    load(x, problem->dtype, run->arrays->sides, place_of(problem->side_strides, item, column, false));
    if (problem->method == WK_LU_SOLVE)
        solve_lu(a, x, run->arrays->pivots + item * a.rows, problem->is_transposed);
    else
        substitute(a, x, problem->is_upper, problem->has_unit_diagonal);
    store(x, problem->dtype, run->arrays->result, place_of(problem->result_strides, item, column, false));
}

static void run_task(void *context, int64_t task, int worker) {
    const linalg_run *run = context;
    const wk_linalg *problem = run->problem;
    const matrix a = {wk_worker_scratch(run->workspace, worker), problem->order, problem->order,
                      wk_round_up(problem->order, WIDE_LANES)};
    const int64_t first = task * run->task_pieces;
    const int64_t end = wk_min(first + run->task_pieces, problem->batch * run->blocks);
    for (int64_t piece = first; piece < end; piece++) {
        if (!problem->columns) {
            factor(run, a, piece);
            continue;
        }
        const int64_t item = piece / run->blocks, block = piece % run->blocks;
        if (piece == first || (block == 0 && problem->matrix_strides[0]))
            load(a, problem->dtype, run->arrays->matrices,
                 place_of(problem->matrix_strides, item, 0, problem->is_transposed));
        solve(run, a, item, block * BLOCK_COLUMNS);
    }
}

static void run_linalg(const wk_linalg *problem, const wk_linalg_arrays *arrays,
                       const wk_workspace *workspace) {
    const int64_t columns = problem->columns ? wk_min(problem->columns, BLOCK_COLUMNS) : problem->order;
    linalg_run run = {problem, arrays, workspace, wk_max(1, wk_ceil_div(problem->columns, BLOCK_COLUMNS)),
                      wk_ceil_div(TASK_ELEMENTS, problem->order * wk_round_up(columns, WIDE_LANES))};
    wk_parallel(workspace->team, wk_ceil_div(problem->batch * run.blocks, run.task_pieces), run_task, &run);
}

const wk_linalg_kernel WK_PER_ISA(wk_linalg_kernels) = {linalg_scratch, run_linalg};
