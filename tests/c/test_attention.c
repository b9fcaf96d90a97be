/* Attention and its gradients against their definitions in double precision. */
#include "kernels/attention/attention.h"
#include "loop_reference.h"
#include "typed_array.h"

typedef struct {
    wk_attention problem;
    int64_t sizes[WK_ATTENTION_OPERANDS][4];
    float *values[WK_ATTENTION_OPERANDS]; /* row-major; bools and seeds too */
    double *expected[WK_ATTENTION_RESULTS];
    char name[200];
} attention_case;

static int64_t count_of(const int64_t sizes[4]) { return sizes[0] * sizes[1] * sizes[2] * sizes[3]; }

static int64_t position(const int64_t sizes[4], int64_t batch, int64_t head, int64_t row) {
    return ((batch % sizes[0] * sizes[1] + head % sizes[1]) * sizes[2] + row % sizes[2]) * sizes[3];
}

static void result_sizes(const attention_case *test, int result, int64_t sizes[4]) {
    static const int like[] = {WK_GRAD, WK_GRAD, WK_QUERY, WK_KEY, WK_VALUE};
    memcpy(sizes, test->sizes[like[result]], 4 * sizeof *sizes);
    if (result == WK_TOTALS) sizes[3] = 2;
}

static double dot(const float *a, const float *b, int64_t count) {
    double sum = 0;
    for (int64_t i = 0; i < count; i++) sum += (double)a[i] * b[i];
    return sum;
}

static void add_scaled(double *to, double factor, const float *from, int64_t count) {
    for (int64_t i = 0; i < count; i++) to[i] += factor * from[i];
}

static double masked(const wk_attention *problem, double score, float mask, float fill) {
    if (problem->mask == WK_NO_MASK) return score;
    /* A score vanishes in the rounding of a huge mask. */
    if (problem->mask == WK_ADDED_MASK) return mask < -1e20 ? (float)(score + mask) : score + mask;
    return (mask != 0) == (problem->mask == WK_HIDING_MASK) ? fill : score;
}

/* Also fills in the row's facts, which the gradients take. */
static void reference_row(attention_case *test, int64_t batch, int64_t head, int64_t query, double *weights) {
    const wk_attention *problem = &test->problem;
    int64_t at[WK_ATTENTION_OPERANDS], depth = problem->depth, value_depth = problem->value_depth;
    const float *rows[WK_ATTENTION_OPERANDS];
    for (int i = 0; i < WK_ATTENTION_OPERANDS; i++) {
        bool is_shared = i == WK_KEY || i == WK_VALUE;
        at[i] =
            position(test->sizes[i], batch, is_shared ? head / (problem->heads / problem->key_heads) : head,
                     is_shared ? 0 : query);
        rows[i] = test->values[i] + (i == WK_SCALE ? 0 : at[i]);
    }
    double scale = problem->divides ? 1 / (double)*rows[WK_SCALE] : *rows[WK_SCALE], peak = -INFINITY,
           total = 0;
    int64_t reach = problem->causal ? wk_min(problem->keys, wk_round_up(query + 1, 512)) : problem->keys;
    for (int64_t key = 0; key < reach; key++) {
        weights[key] = masked(problem, scale * dot(rows[WK_QUERY], rows[WK_KEY] + key * depth, depth),
                              rows[WK_SCORE_MASK][key % test->sizes[WK_SCORE_MASK][3]], rows[WK_SCALE][1]);
        if (problem->causal && key > query) weights[key] = -INFINITY;
        peak = fmax(peak, weights[key]);
    }
    if (peak == -INFINITY && !problem->empty_rows_are_nan) peak = 0;
    for (int64_t key = 0; key < reach; key++) total += weights[key] = exp(weights[key] - peak);
    if (total == 0) total = 1;

    double *output = test->expected[WK_OUTPUT] + at[WK_GRAD], *passed = weights + reach, mean_slope = 0;
    for (int64_t key = 0; key < reach; key++) {
        int32_t word = reference_philox((uint64_t)*rows[WK_SEEDS], (uint64_t)(query * problem->keys + key));
        passed[key] = (word & (WK_KEEPS_ALL - 1)) < problem->kept ? (double)WK_KEEPS_ALL / problem->kept : 0;
        weights[key] /= total;
        add_scaled(output, weights[key] * passed[key], rows[WK_VALUE] + key * value_depth, value_depth);
    }
    for (int64_t i = 0; i < value_depth; i++) mean_slope += output[i] * rows[WK_GRAD][i];
    memcpy(test->expected[WK_TOTALS] + at[WK_ROWS] / 3 * 2, (double[]){peak, total}, 2 * sizeof(double));
    memcpy(test->values[WK_ROWS] + at[WK_ROWS], (float[]){(float)peak, (float)total, (float)mean_slope},
           3 * sizeof(float));
    for (int64_t key = 0; key < reach; key++) {
        double slope = dot(rows[WK_GRAD], rows[WK_VALUE] + key * value_depth, value_depth) * passed[key];
        slope = weights[key] * (slope - mean_slope) * scale;
        add_scaled(test->expected[WK_QUERY_GRAD] + at[WK_QUERY], slope, rows[WK_KEY] + key * depth, depth);
        add_scaled(test->expected[WK_KEY_GRAD] + at[WK_KEY] + key * depth, slope, rows[WK_QUERY], depth);
        add_scaled(test->expected[WK_VALUE_GRAD] + at[WK_VALUE] + key * value_depth,
                   weights[key] * passed[key], rows[WK_GRAD], value_depth);
    }
}

/* Each row sees a band of the keys, with a few holes; some see nothing. */
static void fill_mask(attention_case *test) {
    const int64_t *sizes = test->sizes[WK_SCORE_MASK];
    wk_mask_kind kind = test->problem.mask;
    float hidden = (const float[]){-INFINITY, -FLT_MAX, -1e30f}[random_between(0, 2)];
    int64_t before = random_between(0, sizes[3]), after = random_between(0, sizes[3] / 2),
            shift = random_between(0, sizes[3]);
    test->values[WK_SCALE][1] = random_between(0, 5) ? hidden : 0;
    for (int64_t row = 0; row < count_of(sizes) / sizes[3]; row++) {
        bool is_empty = random_between(0, 30) == 0;
        for (int64_t key = 0; key < sizes[3]; key++) {
            int64_t distance = key - (row % sizes[2] + shift) % sizes[3];
            bool hides = is_empty || distance < -before || distance > after || random_between(0, 9) == 0;
            float *element = &test->values[WK_SCORE_MASK][row * sizes[3] + key];
            *element = kind != WK_ADDED_MASK ? (float)(hides == (kind == WK_HIDING_MASK))
                       : hides               ? hidden
                                             : *element;
        }
    }
}

static attention_case make_case(wk_attention problem, bool non_finite) {
    int64_t batch = problem.batch, heads = problem.heads, queries = problem.queries, keys = problem.keys;
    attention_case test = {problem, .sizes = {{batch, heads, queries, problem.depth},
                                              {batch, problem.key_heads, keys, problem.depth},
                                              {batch, problem.key_heads, keys, problem.value_depth},
                                              {batch, heads, queries, random_between(0, 9) ? keys : 1},
                                              {2, 1, 1, 1},
                                              {batch, heads, 1, 1},
                                              {batch, heads, queries, problem.value_depth},
                                              {batch, heads, queries, 3}}};
    for (int d = 0; d < 3; d++)
        if (random_between(0, 2) < 2 - d / 2) test.sizes[WK_SCORE_MASK][d] = 1;
    for (int i = 0; i < WK_ATTENTION_OPERANDS; i++) {
        test.values[i] = random_floats(count_of(test.sizes[i]));
        /* Multiples of 1/64 are exact in both half types. */
        for (int64_t j = 0; j < count_of(test.sizes[i]); j++) {
            if (i <= WK_VALUE && problem.dtype != WK_F32)
                test.values[i][j] = roundf(test.values[i][j] * 64) / 64;
            if (i == WK_SEEDS) test.values[i][j] = (float)random_between(0, 1 << 20);
        }
    }
    *test.values[WK_SCALE] =
        (problem.divides ? 0.3f : 3) * powf((float)problem.depth, problem.divides ? 0.5f : -0.5f);
    fill_mask(&test);
    if (non_finite) {
        int operand = (const int[]){WK_QUERY, WK_KEY, WK_VALUE, WK_VALUE, WK_GRAD}[random_between(0, 4)];
        test.values[operand][random_between(0, count_of(test.sizes[operand]) - 1)] = NAN;
    }
    for (int result = 0; result < WK_ATTENTION_RESULTS; result++) {
        int64_t sizes[4];
        result_sizes(&test, result, sizes);
        test.expected[result] = calloc((size_t)count_of(sizes), sizeof(double));
    }
    double *weights = malloc(2 * sizeof(double) * (size_t)keys);
    for (int64_t row = 0; row < batch * heads * queries; row++)
        reference_row(&test, row / queries / heads, row / queries % heads, row % queries, weights);
    free(weights);
    snprintf(test.name, sizeof test.name,
             "%s %ld x %ld/%ld x (%ld, %ld, %ld, %ld), mask %d, causal %d, stepwise %d",
             wk_dtype_name(problem.dtype), (long)batch, (long)heads, (long)problem.key_heads, (long)queries,
             (long)keys, (long)problem.depth, (long)problem.value_depth, problem.mask, problem.causal,
             problem.stepwise);
    return test;
}

static wk_dtype dtype_of(const wk_attention *problem, int operand) {
    if (operand <= WK_VALUE) return problem->dtype;
    if (operand == WK_SCORE_MASK && problem->mask >= WK_SHOWING_MASK) return WK_BOOL;
    return operand == WK_SEEDS ? WK_I64 : WK_F32;
}

typedef struct {
    wk_attention problem;
    wk_attention_arrays arrays;
    const wk_attention_kernel *kernel;
} attention_run;

static void run_kernel(const wk_workspace *workspace, void *context) {
    const attention_run *run = context;
    run->kernel->run(&run->problem, &run->arrays, workspace);
}

/* Runs one direction for the results in `wanted`, which are then the caller's to free. */
static wk_attention_arrays run_attention(const attention_case *test, wk_target target, unsigned wanted,
                                         bool relaid) {
    static const int orders[][4] = {{3, 2, 1, 0}, {3, 1, 2, 0}, {2, 3, 1, 0}};
    bool is_backward = wanted >= 1u << WK_QUERY_GRAD;
    attention_run run = {test->problem, .kernel = is_backward ? wk_attention_backward(target.isa)
                                                              : wk_attention_forward(target.isa)};
    void *memory[WK_ATTENTION_OPERANDS] = {0};
    for (int i = 0; i < (is_backward ? WK_ATTENTION_OPERANDS : WK_GRAD); i++) {
        typed_array array =
            lay_out_as(dtype_of(&test->problem, i), test->values[i], test->sizes[i],
                       orders[relaid ? random_between(0, 2) : 0], relaid && random_between(0, 3) == 0);
        memcpy(run.problem.strides[i], array.strides, sizeof array.strides);
        run.arrays.operands[i] = array.first;
        memory[i] = array.memory;
    }
    if (test->problem.mask < WK_SHOWING_MASK) /* There is no fill, and all heads share the scale. */
        memset(run.problem.strides[WK_SCALE], 0, sizeof run.problem.strides[WK_SCALE]);
    for (int result = 0; result < WK_ATTENTION_RESULTS; result++) {
        int64_t sizes[4];
        result_sizes(test, result, sizes);
        if (wanted >> result & 1)
            run.arrays.results[result] =
                (wk_attention_result){random_floats(count_of(sizes)),
                                      {sizes[1] * sizes[2] * sizes[3], sizes[2] * sizes[3], sizes[3]}};
    }
    with_workspace(target, run.kernel->scratch(&run.problem), run_kernel, &run);
    for (int i = 0; i < WK_ATTENTION_OPERANDS; i++) free(memory[i]);
    return run.arrays;
}

static void check_direction(const attention_case *test, wk_isa isa, unsigned all) {
    unsigned some = all & (unsigned)random_word();
    wk_attention_arrays plain = run_attention(test, (wk_target){isa, 1}, all, false);
    wk_attention_arrays other =
        run_attention(test, (wk_target){isa, (int)random_between(2, 5)}, some ? some : all, true);
    for (int result = 0; result < WK_ATTENTION_RESULTS; result++) {
        int64_t sizes[4];
        result_sizes(test, result, sizes);
        const float *actual = plain.results[result].first, *again = other.results[result].first;
        for (int64_t i = 0; actual && i < count_of(sizes); i++) {
            double expected = test->expected[result][i],
                   tolerance = (result <= WK_TOTALS ? 3e-6 : 2e-5) * (1 + fabs(expected));
            CHECK(isnan(expected) ? isnan(actual[i])
                                  : actual[i] == expected || fabs(actual[i] - expected) <= tolerance,
                  "%s, %s: element %ld of result %d is %.9g, not %.9g", test->name, wk_isa_name(isa), (long)i,
                  result, actual[i], expected);
            CHECK(!again || again[i] == actual[i] || (isnan(again[i]) && isnan(actual[i])),
                  "%s, %s: element %ld of result %d depends on strides or threads", test->name,
                  wk_isa_name(isa), (long)i, result);
        }
        free(plain.results[result].first);
        free(other.results[result].first);
    }
}

static void check_attention(int64_t queries, int64_t keys, int64_t most_depth, int64_t most_heads,
                            bool non_finite) {
    wk_attention problem = {.batch = random_between(1, wk_min(2, most_heads)),
                            .key_heads = random_between(1, wk_min(2, most_heads)),
                            .queries = queries,
                            .keys = keys,
                            .depth = random_between(0, 2) ? random_between(1, most_depth) : 16,
                            .value_depth = random_between(0, 2) ? random_between(1, most_depth) : 16,
                            .dtype =
                                (const wk_dtype[]){WK_F32, WK_F32, WK_F16, WK_BF16}[random_between(0, 3)],
                            .stepwise = random_between(0, 3) == 0,
                            .kept = WK_KEEPS_ALL};
    problem.heads = problem.key_heads * random_between(1, most_heads);
    problem.mask =
        (wk_mask_kind)random_between(WK_NO_MASK, problem.stepwise ? WK_HIDING_MASK : WK_ADDED_MASK);
    if (problem.stepwise) {
        problem.divides = random_between(0, 1);
        problem.empty_rows_are_nan = random_between(0, 1);
    } else {
        problem.causal = random_between(0, 1);
        if (random_between(0, 2) == 0) problem.kept = (int32_t)random_between(0, 4) * (WK_KEEPS_ALL / 5);
    }
    attention_case test = make_case(problem, non_finite);
    FOR_EACH_ISA(isa) {
        check_direction(&test, isa, 1u << WK_OUTPUT | (problem.stepwise ? 0 : 1u << WK_TOTALS));
        if (!problem.stepwise) check_direction(&test, isa, 7u << WK_QUERY_GRAD);
    }
    for (int i = 0; i < WK_ATTENTION_OPERANDS; i++) free(test.values[i]);
    for (int i = 0; i < WK_ATTENTION_RESULTS; i++) free(test.expected[i]);
}

int main(int argc, char **argv) {
    long rounds = argc > 1 ? strtol(argv[1], NULL, 10) : 1;
    for (long round = 0; round < rounds; round++) {
        for (int i = 0; i < 60; i++)
            check_attention(random_between(1, 20), random_between(1, 40), 40, 3, i % 3 == 0);
        /* A few rows over a cache, several spans and blocks, and beyond the reach of a causal NaN. */
        for (int i = 0; i < 16; i++)
            check_attention(random_between(1, 2), random_between(200, 700), 80, 2, i % 3 == 0);
        for (int i = 0; i < 10; i++)
            check_attention(random_between(70, 330), random_between(100, 300), 9, 1, i % 3 == 0);
        for (int i = 0; i < 3; i++) check_attention(530, 540, 2, 1, true);
    }
    return 0;
}
