#include "kernels/gemm/gemm.h"
#include "loop_reference.h"
#include "typed_array.h"

static wk_kernel_needs needs(const void *gemm, wk_target target) { return wk_gemm_needs(gemm, target); }

static void pack(const void *gemm, const float *b, float *packed, const wk_workspace *workspace) {
    wk_gemm_pack(gemm, b, packed, workspace);
}

static void run(const void *gemm, const wk_kernel_operands *operands, const wk_workspace *workspace) {
    wk_gemm_run(1, gemm, operands, workspace);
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
    wk_dtype b_dtype = (const wk_dtype[]){WK_F32, WK_F32, WK_F16, WK_BF16}[random_between(0, 3)];
    wk_dtype a_dtype = random_between(0, 3) ? b_dtype : WK_F32;
    if (a_dtype != WK_F32) round_to_halves(a, batch * m * k);
    if (b_dtype != WK_F32) round_to_halves(b, b_sizes[1] * k * n);
    if (non_finite) {
        a[random_between(0, batch * m * k - 1)] = INFINITY;
        b[random_between(0, k * n - 1)] = NAN;
    }
    wk_gemm gemm = {batch,
                    m,
                    n,
                    k,
                    {m * k, k, 1},
                    {b_sizes[1] == 1 ? 0 : k * n, n, 1},
                    b_dtype == WK_F32 ? 0 : b_dtype,
                    a_dtype != WK_F32,
                    .precision = WK_FULL_PRECISION},
            other = gemm;
    typed_array plain_a = lay_out_as(a_dtype, a, a_sizes, row_major, false);
    typed_array plain_b = lay_out_as(b_dtype, b, b_sizes, row_major, false);
    product_case test = {&gemm,
                         needs,
                         pack,
                         run,
                         {.first = plain_a.first, .second = plain_b.first},
                         batch * m * n,
                         n,
                         reference(&gemm, a, b),
                         sum_tolerance(k),
                         ""};
    test.operands.epilogue = random_epilogue(test.count, n);
    snprintf(test.name, sizeof test.name, "%s by %s, %ld x (%ld, %ld, %ld)", wk_dtype_name(a_dtype),
             wk_dtype_name(b_dtype), (long)batch, (long)m, (long)n, (long)k);

    typed_array other_a = lay_out_as(a_dtype, a, a_sizes, random_between(0, 1) ? transposed : row_major,
                                     random_between(0, 3) == 0);
    typed_array other_b = lay_out_as(b_dtype, b, b_sizes, random_between(0, 5) ? transposed : row_major,
                                     random_between(0, 3) == 0);
    memcpy(other.a_strides, other_a.strides + 1, sizeof other.a_strides);
    memcpy(other.b_strides, other_b.strides + 1, sizeof other.b_strides);
    product_case relaid = test;
    relaid.problem = &other;
    relaid.operands.first = other_a.first;
    relaid.operands.second = other_b.first;
    check_case(&test, &relaid);

    free_epilogue(&test.operands.epilogue);
    free(test.sums);
    free(plain_a.memory);
    free(plain_b.memory);
    free(other_a.memory);
    free(other_b.memory);
    free(a);
    free(b);
}

/* One times each of the 65,536 float16s, in both of the layouts that are read in place. */
static void check_every_float16(void) {
    enum { COUNT = 1 << 16, DEPTH = 32 };
    static uint16_t weight[COUNT];
    static double sums[COUNT];
    float source[DEPTH] = {0};
    for (int i = 0; i < COUNT; i++) weight[i] = (uint16_t)i;
    for (int picked = 0; picked <= DEPTH; picked++) {
        int64_t depth = picked < DEPTH ? DEPTH : 1, columns = COUNT / depth;
        for (int k = 0; k < DEPTH; k++) source[k] = (float)(k == picked % DEPTH);
        for (int64_t column = 0; column < columns; column++) {
            sums[column] = 0;
            for (int64_t k = 0; k < depth; k++)
                sums[column] += source[k] * decode_f16(weight[column * depth + k]);
        }
        wk_gemm gemm = {1,
                        1,
                        columns,
                        depth,
                        {0, depth, 1},
                        {0, 1, depth},
                        WK_F16,
                        false,
                        .precision = WK_FULL_PRECISION};
        product_case test = {&gemm,   needs,   pack, run, {.first = source, .second = (const void *)weight},
                             columns, columns, sums, 0,   "every float16"};
        if (picked % 15 < 2 || depth == 1) check_case(&test, &test);
    }
}

/* The weight in a Linear's layout must give the bits of a row-major one. */
static void check_linear(int64_t m, int64_t n, int64_t k) {
    float *a = random_floats(m * k), *b = random_floats(k * n);
    a[random_between(0, m * k - 1)] = INFINITY;
    typed_array weight = lay_out_as(WK_F32, b, (int64_t[]){1, 1, k, n}, (int[]){2, 3, 1, 0}, false);
    wk_gemm gemm = {1, m, n, k, {0, k, 1}, {0, n, 1}, .precision = WK_FULL_PRECISION}, linear = gemm;
    memcpy(linear.b_strides, weight.strides + 1, sizeof linear.b_strides);
    product_case test = {&gemm,
                         needs,
                         pack,
                         run,
                         {a, b, .epilogue = random_epilogue(m * n, n)},
                         m * n,
                         n,
                         reference(&gemm, a, b),
                         sum_tolerance(k),
                         "a Linear"},
                 relaid = test;
    relaid.problem = &linear;
    relaid.operands.second = weight.first;
    check_case(&test, &relaid);
    free_epilogue(&test.operands.epilogue);
    free(test.sums);
    free(weight.memory);
    free(a);
    free(b);
}

typedef struct {
    wk_gemm gemms[WK_MOST_PRODUCTS];
    wk_kernel_operands operands[WK_MOST_PRODUCTS];
} siblings;

static void run_siblings(const wk_workspace *workspace, void *context) {
    const siblings *all = context;
    wk_gemm_run(WK_MOST_PRODUCTS, all->gemms, all->operands, workspace);
}

static void check_together(int64_t m, int64_t fewest_columns, int64_t k, wk_target target) {
    siblings all;
    product_case alone[WK_MOST_PRODUCTS];
    wk_scratch scratch = {0};
    float *a = random_floats(m * k);
    for (int i = 0; i < WK_MOST_PRODUCTS; i++) {
        int64_t n = fewest_columns + random_between(0, 89), transposes = i == 2 || random_between(0, 1);
        all.gemms[i] = (wk_gemm){1, m,         n,
                                 k, {0, k, 1}, {0, transposes ? 1 : n, transposes ? k : 1},
                                 0, false,     .precision = WK_FULL_PRECISION};
        all.operands[i] = (wk_kernel_operands){a, random_floats(k * n), NULL, random_floats(m * n),
                                               random_epilogue(m * n, n)};
        alone[i] =
            (product_case){&all.gemms[i], needs, pack, run, all.operands[i], m * n, n, .name = "siblings"};
        scratch = wk_scratch_max(scratch, wk_gemm_needs(&all.gemms[i], target).scratch);
    }
    with_workspace(target, scratch, run_siblings, &all);
    for (int i = 0; i < WK_MOST_PRODUCTS; i++) {
        check_same_bits(&alone[i], all.operands[i].result, run_case(alone[i], target, false), "alone");
        free_epilogue(&all.operands[i].epilogue);
        free((void *)all.operands[i].second);
        free(all.operands[i].result);
    }
    free(a);
}

int main(void) {
    check_every_float16();
    FOR_EACH_ISA(isa) {
        for (int i = 0; i < 6; i++)
            check_together((const int64_t[]){1, 9, 420}[i % 3], 1, i % 3 < 2 ? 600 : 20,
                           (wk_target){isa, 2 + i / 3});
        check_together(14, 440, 600, (wk_target){isa, 3});
    }
    for (int i = 0; i < 120; i++)
        check_gemm(random_between(1, 3), random_between(1, 20), random_between(1, 70), random_between(1, 40),
                   i % 8 == 0);
    /* Few rows, with several slices and blocks. */
    for (int i = 0; i < 39; i++)
        check_gemm(1 + i % 5 / 4, i < 26 ? 1 + i % 14 : 1, random_between(1, 200),
                   random_between(200, 550) * 2 - i % 3 / 2, false);
    /* Few rows, and a weight so large that threads share its slices. */
    for (int i = 0; i < 8; i++)
        check_gemm(1, 1 + i % 2 * i, random_between(520, 700), random_between(1025, 1100), false);
    /* The operands swap roles; the deepest product's source does not stay cached. */
    check_linear(7, 1031, 257);
    check_linear(16, 245, 1100);
    check_linear(29, 517, 512);
    check_linear(62, 103, 2600);
    /* Many rows, with a small weight and with a large one. */
    for (int i = 0; i < 6; i++)
        check_gemm(1 + i % 2, random_between(250, 1200), random_between(1, 40), random_between(1, 30), false);
    check_gemm(1, 263, 135, 523, false);
    /* A transposed first operand is copied by all threads at once. */
    for (int i = 0; i < 8; i++)
        check_gemm(1, random_between(125, 140), random_between(128, 135), random_between(132, 150), i == 0);
    check_gemm(1, 1, 5000, 33, false);
    check_gemm(1, 70, 1, 700, false);
    check_gemm(70, 9, 17, 12, false);
    /* Batches of tiny matrices, the last in several tasks. */
    for (int i = 0; i < 40; i++)
        check_gemm(i < 38 ? random_between(2, 40) : 700, random_between(1, 16), random_between(1, 16),
                   random_between(1, 16), i % 8 == 0);
    return 0;
}
