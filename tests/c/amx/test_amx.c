/* When AMX is used, what it leaves of a thread's state, and attention on it. test_bytes.c and
 * test_precision.c run on the stand-ins too, for products and convolutions. */
#include "conv_check.h"
#include "gemm_check.h"
#include "kernels/amx/isa/instructions.h"
#include "kernels/amx/verdict.h"
#include "kernels/attention/attention.h"
#include "settings_check.h"
#include "stand_ins.h"
#include <sys/wait.h>

#define FOR_EACH_ISA_WITH_AMX(isa) FOR_EACH_ISA(isa) if ((isa) != WK_PORTABLE)

/* Checks a product whose operands bfloat16 holds, and tells whether AMX was used for it. */
static bool multiplies(wk_isa isa, bool of_bytes) {
    enum { M = 40, N = 50, K = 70 };
    float left[M * K], right[N * K];
    uint8_t a[M * K], b[N * K];
    for (int i = 0; i < M * K; i++) left[i] = a[i] = (uint8_t)random_word();
    for (int i = 0; i < N * K; i++) right[i] = (int8_t)(b[i] = (uint8_t)random_word());
    wk_gemm gemm = {1, M, N, K, {0, K, 1}, {0, 1, K}, .precision = WK_BF16_OPERANDS};
    product_case test = {&gemm,          gemm_needs, gemm_pack, gemm_run, {.first = left, .second = right},
                         (int64_t)M * N, .name = ""};
    if (of_bytes) {
        gemm.bytes.source = WK_U8, gemm.precision = WK_FULL_PRECISION;
        test.operands = (wk_kernel_operands){.first = (const float *)a, .second = (const float *)b};
    }
    free(run_case(test, (wk_target){isa, 1}, false)); /* It may decide. */
    const long before = machine.products;
    float *result = run_case(test, (wk_target){isa, 1}, true);
    for (int i = 0; i < M * N; i++) {
        float sum = 0;
        for (int k = 0; k < K; k++) sum += left[i / N * K + k] * right[i % N * K + k];
        CHECK(result[i] == sum, "%s: element %d is %g, not %g", wk_isa_name(isa), i, result[i], sum);
    }
    free(result);
    return machine.products > before;
}

static void expect(wk_isa isa, bool is_used, long requests, const char *situation) {
    wk_forget_amx_verdict();
    machine.requests = 0;
    machine.is_permitted = false;
    for (int of_bytes = 0; of_bytes < 2; of_bytes++)
        CHECK(multiplies(isa, of_bytes) == is_used, "%s, %s", wk_isa_name(isa), situation);
    CHECK(machine.requests == requests, "%s: %ld requests", situation, (long)machine.requests);
}

static void expect_with(bool *flaw, wk_isa isa, long requests, const char *situation) {
    *flaw = true;
    expect(isa, false, requests, situation);
    *flaw = false;
}

static void check_verdicts(wk_isa isa) {
    expect_with(&machine.lacks_amx, isa, 0, "without AMX");
    expect_with(&machine.refuses_permission, isa, 1, "without permission");
    expect_with(&machine.spoils_pairs, isa, 1, "with wrong sums of pairs");
    expect_with(&machine.spoils_bytes, isa, 1, "with wrong sums of bytes");
    setenv("WICK_AMX", "0", 1);
    expect(isa, false, 0, "under WICK_AMX=0");
    unsetenv("WICK_AMX");

    wk_forget_amx_verdict();
    machine.requests = 0;
    check_conv(square_conv(1, 6, 20, 20, 3, 1), false);
    CHECK(machine.requests == 0, "float32 asks for permission");
    expect(isa, true, 1, "with AMX");
}

static void check_configuration_stays(wk_isa isa) {
    const tile_configuration others[] = {{.palette = 1, .row_bytes = {8, 8, 12}, .rows = {5, 3, 5}}, {0}};
    for (int i = 0; i < 4; i++) {
        tile_configuration after;
        ldtilecfg(&others[i / 2]);
        CHECK(multiplies(isa, i % 2), "AMX is not used");
        sttilecfg(&after);
        CHECK(!memcmp(&after, &others[i / 2], sizeof after), "another library's configuration has changed");
    }
}

/* The stand-ins must refuse what the processor does. */
static void check_refused(tile_configuration given, const char *flaw) {
    int status = 0;
    if (fork() == 0) {
        fclose(stderr);
        ldtilecfg(&given);
        tdpbusd(0, 1, 2);
        _Exit(0);
    }
    CHECK(wait(&status) > 0 && WIFEXITED(status) && WEXITSTATUS(status) == (flaw != NULL), "%s",
          flaw ? flaw : "a sound one");
}

static void check_stand_ins(void) {
    const tile_configuration sound = {.palette = 1, .row_bytes = {8, 12, 8}, .rows = {5, 5, 3}};
    tile_configuration given;
    check_refused(sound, NULL);
    given = sound, given.palette = 0, check_refused(given, "no configuration");
    given = sound, given.palette = 2, check_refused(given, "palette 2");
    given = sound, given.reserved[3] = 1, check_refused(given, "a reserved byte");
    given = sound, given.rows[0] = given.rows[1] = 17, check_refused(given, "17 rows");
    given = sound, given.rows[3] = 1, check_refused(given, "rows without bytes");
    given = sound, given.rows[2] = 4, check_refused(given, "depths that differ");
}

typedef struct {
    const wk_attention *problem;
    wk_attention_arrays arrays;
} attention_call;

static void attend_in(const wk_workspace *workspace, void *context) {
    const attention_call *call = context;
    wk_attention_forward(workspace->target.isa)->run(call->problem, &call->arrays, workspace);
}

static float *attend(const wk_attention *problem, float *const operands[3], wk_target target) {
    const int64_t width = problem->value_depth;
    const float scale[] = {0.3f, 0};
    float *output = random_floats(problem->heads * problem->queries * width);
    attention_call call = {
        problem,
        {{[WK_QUERY] = operands[0], [WK_KEY] = operands[1], [WK_VALUE] = operands[2], [WK_SCALE] = scale},
         {{output, {0, problem->queries * width, width}}}}};
    with_workspace(target, wk_attention_forward(target.isa)->scratch(problem), attend_in, &call);
    return output;
}

/* Against the vector kernel. Only the weights are rounded, by at most 2^-8, and the values are under 1. */
static void check_attention(wk_isa isa, int64_t queries, int64_t keys, int64_t depth, int64_t width,
                            bool causal) {
    wk_attention exact = {1,
                          2,
                          1,
                          queries,
                          keys,
                          depth,
                          width,
                          WK_F32,
                          .kept = WK_KEEPS_ALL,
                          .causal = causal,
                          .strides = {[WK_QUERY] = {0, queries * depth, depth, 1},
                                      [WK_KEY] = {0, 0, depth, 1},
                                      [WK_VALUE] = {0, 0, width, 1}}},
                 rounding = exact;
    rounding.may_round = true;
    const int64_t counts[] = {2 * queries * depth, keys * depth, keys * width};
    float *operands[3];
    for (int i = 0; i < 3; i++) round_to_halves(operands[i] = random_floats(counts[i]), counts[i]);
    if (random_between(0, 2) == 0) operands[2][random_between(0, counts[2] - 1)] = NAN;
    const long before = machine.products;
    float *expected = attend(&exact, operands, (wk_target){isa, 1});
    CHECK(machine.products == before, "exact attention uses AMX");
    float *result = attend(&rounding, operands, (wk_target){isa, 1});
    CHECK(machine.products > before, "attention does not use AMX");
    product_case test = {.count = 2 * queries * width};
    snprintf(test.name, sizeof test.name, "attention (%ld, %ld, %ld, %ld)", (long)queries, (long)keys,
             (long)depth, (long)width);
    for (int64_t i = 0; i < test.count; i++)
        CHECK(isnan(expected[i]) ? isnan(result[i]) : fabsf(result[i] - expected[i]) < 0x1p-8f,
              "%s: element %ld is %g, not %g", test.name, (long)i, result[i], expected[i]);
    check_same_bits(&test, result, attend(&rounding, operands, (wk_target){isa, 3}), "on three threads");
    free(expected), free(result), free(operands[0]), free(operands[1]), free(operands[2]);
}

int main(void) {
    check_mistyped_switch("WICK_AMX");
    FOR_EACH_ISA_WITH_AMX(isa) {
        check_verdicts(isa);
        check_stand_ins();
        check_configuration_stays(isa);
        for (int i = 0; i < 12; i++)
            check_attention(isa, random_between(8, 50), random_between(1, 90), random_between(16, 70),
                            random_between(1, 70), i % 2);
        check_attention(isa, 20, 301, 140, 24, false);
        check_attention(isa, 270, 270, 16, 16, true);
        check_attention(isa, 9, 33, 17, 290, false);
    }
    /* More columns than the unit sums at a time, and 3x3 windows that Winograd's method would otherwise take.
     */
    wk_conv conv = square_conv(1, 5, 16, 300, 1, 1);
    conv.precision = WK_BF16_OPERANDS;
    check_conv(conv, false);
    conv = square_conv(1, 12, 32, 40, 3, 1), conv.precision = WK_BF16_OPERANDS;
    check_conv(conv, true);
    conv = square_conv(1, 5, 16, 300, 2, 1), conv.precision = WK_BF16_OPERANDS;
    check_conv(conv, false);
    return 0;
}
