/* Products that may lose accuracy: how much they lose, and that kernel.h's contract still holds. */
#include "conv_check.h"
#include "gemm_check.h"

static void check_gemm(int64_t m, int64_t n, int64_t k, bool is_exact) {
    static const int transposed[4] = {2, 3, 1, 0};
    int64_t batch = random_between(1, 2), weights = random_between(1, batch);
    float *a = random_floats(batch * m * k), *b = random_floats(weights * k * n);
    if (is_exact) round_to_halves(a, batch * m * k), round_to_halves(b, weights * k * n);
    if (random_between(0, 7) == 0) a[random_between(0, m * k - 1)] = b[random_between(0, k * n - 1)] = NAN;
    double *sums = calloc((size_t)(batch * m * n), sizeof(double));
    CHECK(sums, "out of memory");
    for (int64_t row = 0; row < batch * m; row++)
        for (int64_t i = 0; i < k * n; i++)
            sums[row * n + i % n] += (double)a[row * k + i / n] * b[row / m % weights * k * n + i];

    wk_gemm gemm = {batch,
                    m,
                    n,
                    k,
                    {m * k, k, 1},
                    {weights == 1 ? 0 : k * n, n, 1},
                    .precision = WK_BF16_OPERANDS},
            other = gemm;
    /* The second tolerance is six standard deviations of the sum of k rounding errors. */
    product_case test = {&gemm,
                         gemm_needs,
                         gemm_pack,
                         gemm_run,
                         {.first = a, .second = b},
                         batch * m * n,
                         n,
                         sums,
                         is_exact ? sum_tolerance(k) : 0.006 * sqrt((double)k),
                         ""};
    test.operands.epilogue = random_epilogue(test.count, n);
    snprintf(test.name, sizeof test.name, "%ld x (%ld, %ld, %ld)", (long)batch, (long)m, (long)n, (long)k);
    strided_array other_a = lay_out(a, (int64_t[]){1, batch, m, k},
                                    random_between(0, 1) ? transposed : row_major, random_between(0, 3) == 0);
    strided_array other_b = lay_out(b, (int64_t[]){1, weights, k, n}, transposed, random_between(0, 3) == 0);
    memcpy(other.a_strides, other_a.strides + 1, sizeof other.a_strides);
    memcpy(other.b_strides, other_b.strides + 1, sizeof other.b_strides);
    product_case relaid = test;
    relaid.problem = &other, relaid.operands.first = other_a.first, relaid.operands.second = other_b.first;
    check_case(&test, &relaid);

    free_epilogue(&test.operands.epilogue);
    free(sums), free(other_a.memory), free(other_b.memory), free(a), free(b);
}

int main(void) {
    for (int i = 0; i < 30; i++)
        check_gemm(random_between(1, 20), random_between(28, 100), random_between(28, 140), i % 2);
    check_gemm(1, 600, 520, true);
    check_gemm(100, 33, 2500, true);
    for (int i = 0; i < 24; i++) {
        wk_conv conv = random_conv(1 + i % 2, 25);
        conv.in_channels += 15 * conv.groups, conv.precision = WK_BF16_OPERANDS;
        check_conv(conv, i % 6 == 0);
    }
    for (int kernel = 1; kernel <= 9; kernel += 2) {
        wk_conv conv = square_conv(1, 8, kernel == 3 ? 165 : 21, 70, kernel, kernel == 3 ? 2 : 1);
        conv.precision = WK_BF16_OPERANDS;
        check_conv(conv, false);
    }
    return 0;
}
