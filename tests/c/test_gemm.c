#include "kernels/gemm.h"
#include "product_check.h"

static wk_kernel_needs needs(const void *gemm, wk_target target) { return wk_gemm_needs(gemm, target); }

static void pack(const void *gemm, const float *b, float *packed, const wk_workspace *workspace) {
    wk_gemm_pack(gemm, b, packed, workspace);
}

static void run(const void *gemm, const wk_kernel_operands *operands, const wk_workspace *workspace) {
    wk_gemm_run(gemm, operands, workspace);
}

static double *reference(const wk_gemm *gemm, const float *a, const float *b) {
    double *sums = calloc((size_t)(gemm->batch * gemm->m * gemm->n), sizeof(double));
    CHECK(sums, "out of memory");
    for (int64_t row = 0; row < gemm->batch * gemm->m; row++) {
        const float *matrix = b + row / gemm->m * gemm->b_strides[0];
        for (int64_t k = 0; k < gemm->k; k++) {
            double value = a[row * gemm->k + k];
            for (int64_t n = 0; n < gemm->n; n++) sums[row * gemm->n + n] += value * matrix[k * gemm->n + n];
        }
    }
    return sums;
}

static void check_gemm(int64_t batch, int64_t m, int64_t n, int64_t k, bool non_finite) {
    static const int transposed[4] = {2, 3, 1, 0};
    int64_t a_sizes[4] = {1, batch, m, k}, b_sizes[4] = {1, random_between(0, 2) ? batch : 1, k, n};
    float *a = random_floats(batch * m * k), *b = random_floats(b_sizes[1] * k * n);
    if (non_finite) {
        a[random_between(0, batch * m * k - 1)] = INFINITY;
        b[random_between(0, k * n - 1)] = NAN;
    }
    wk_gemm gemm = {batch, m, n, k, {m * k, k, 1}, {b_sizes[1] == 1 ? 0 : k * n, n, 1}}, other = gemm;
    product_case test = {&gemm,
                         needs,
                         pack,
                         run,
                         {.first = a, .second = b},
                         batch * m * n,
                         n,
                         reference(&gemm, a, b),
                         sum_tolerance(k),
                         ""};
    test.operands.epilogue = random_epilogue(test.count, n);
    snprintf(test.name, sizeof test.name, "%ld x (%ld, %ld, %ld)", (long)batch, (long)m, (long)n, (long)k);

    strided_array other_a =
        lay_out(a, a_sizes, random_between(0, 1) ? transposed : row_major, random_between(0, 3) == 0);
    strided_array other_b =
        lay_out(b, b_sizes, random_between(0, 5) ? transposed : row_major, random_between(0, 3) == 0);
    memcpy(other.a_strides, other_a.strides + 1, sizeof other.a_strides);
    memcpy(other.b_strides, other_b.strides + 1, sizeof other.b_strides);
    product_case relaid = test;
    relaid.problem = &other;
    relaid.operands.first = other_a.first;
    relaid.operands.second = other_b.first;
    check_case(&test, &relaid);

    free_epilogue(&test.operands.epilogue);
    free(test.sums);
    free(other_a.memory);
    free(other_b.memory);
    free(a);
    free(b);
}

int main(void) {
    for (int i = 0; i < 120; i++)
        check_gemm(random_between(1, 3), random_between(1, 20), random_between(1, 70), random_between(1, 40),
                   i % 8 == 0);
    /* Few rows, with several slices and blocks. */
    for (int i = 0; i < 24; i++)
        check_gemm(1 + i % 5 / 4, 1 + i % 13, random_between(1, 200), random_between(400, 1100), false);
    /* Many rows, with a small weight and with a large one. */
    for (int i = 0; i < 6; i++)
        check_gemm(1 + i % 2, random_between(250, 1200), random_between(1, 40), random_between(1, 30), false);
    check_gemm(1, 263, 135, 523, false);
    check_gemm(1, 1, 5000, 33, false);
    check_gemm(1, 70, 1, 700, false);
    check_gemm(70, 9, 17, 12, false);
    return 0;
}
