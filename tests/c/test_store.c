/* What is kept between runs: folded values and packed weights, who shares them, and when they are freed. */
#include "base/counters.h"
#include "check.h"
#include "compiler/cache.h"
#include "ir/parse.h"
#include "runtime/pool.h"
#include "runtime/program.h"
#include <stdio.h>

enum { SIDE = 96, COUNT = SIDE * SIDE };

static float *x, *weight, *scale;

/* The size stands in the text as `%1$d`, and the promise as `%2$s`. */
static wk_program *compiled(const char *format, int size, const char *promise) {
    char text[1000];
    (void)snprintf(text, sizeof text, format, size, promise);
    wk_graph *graph = wk_graph_new();
    wk_program *program;
    wk_error error;
    CHECK(wk_parse_graph(text, graph, &error) == WK_OK, "%s", error.message);
    CHECK(wk_compile(graph, 1, &program, &error) == WK_OK, "%s", error.message);
    wk_graph_free(graph);
    return program;
}

static const char product[] = "%%x: f32[%1$d,96] = input\n"
                              "%%weight: f32[96,96] = input%2$s\n"
                              "%%scale: f32[96] = input%2$s\n"
                              "%%y = matmul %%x %%weight\n"
                              "output %%y\n";

static const char scaled_product[] = "%%x: f32[%1$d,96] = input\n"
                                     "%%weight: f32[96,96] = input%2$s\n"
                                     "%%scale: f32[96] = input%2$s\n"
                                     "%%scaled = mul %%weight %%scale\n"
                                     "%%y = matmul %%x %%scaled\n"
                                     "output %%y\n";

static wk_status run(wk_program *program, wk_handle *handles, float *result) {
    wk_argument arguments[] = {{x, NULL}, {weight, handles}, {scale, handles ? handles + 1 : NULL}};
    return wk_program_execute(program, arguments, (void *[]){result}, NULL, NULL);
}

/* Against the same graph without promises; returns how many programs ran. */
static int64_t check_run(const char *format, int rows, const char *promise, wk_handle *handles) {
    static float expected[COUNT], actual[COUNT];
    wk_program *plain = compiled(format, rows, ""), *promised = compiled(format, rows, promise);
    CHECK(run(plain, NULL, expected) == WK_OK, "no plain run");
    wk_counters_reset();
    CHECK(wk_program_signature(promised)->input_count == 3, "a folded value shows in the signature");
    CHECK(run(promised, handles, actual) == WK_OK, "no run");
    CHECK(memcmp(expected, actual, sizeof(float) * SIDE * (size_t)rows) == 0, "the bits differ");
    wk_program_free(plain);
    wk_program_free(promised);
    return wk_counter_value(WK_COUNTER_executions);
}

static int64_t packs(void) { return wk_counter_value(WK_COUNTER_weight_packs); }

static void test_a_weight_is_packed_when_a_second_run_sees_it(void) {
    wk_handle handles[2] = {0};
    for (int round = 0; round < 6; round++) {
        if (round < 3) wk_handle_clear(&handles[0]);
        check_run(product, SIDE, ".unchanged", handles);
        CHECK(packs() == (round == 3) && (wk_pool_bytes_in_use() > 0) == (round >= 3), "in round %d", round);
    }
    wk_handle_clear(&handles[0]);
    CHECK(wk_pool_bytes_in_use() == 0, "the pack outlived its weight");
}

static void test_shapes_share_what_is_frozen_until_any_of_its_inputs_changes(void) {
    wk_handle handles[2] = {0};
    for (int changed = 0; changed < 2; changed++) {
        CHECK(check_run(scaled_product, 40, ".frozen", handles) == 2 && packs() == 1, "nothing was folded");
        CHECK(check_run(scaled_product, 50, ".frozen", handles) == 1 && packs() == 0, "it was folded again");
        (changed ? scale : weight)[0] += 1;
        wk_handle_clear(&handles[changed]);
        CHECK(wk_pool_bytes_in_use() == 0, "a folded value outlived input %d", changed);
    }
    CHECK(check_run(scaled_product, 40, ".frozen", NULL) == 2 && wk_pool_bytes_in_use() == 0,
          "kept without a handle");
}

static void test_values_that_depend_on_the_shape_are_bounded(void) {
    static const char outer[] = "%%x: f32[] = input\n"
                                "%%weight: f32[1] = input%2$s\n"
                                "%%scale: f32[1] = input\n"
                                "%%long: f32[%1$d] = view %%weight @[0]\n"
                                "%%folded = neg %%long\n"
                                "%%last: f32[] = view %%folded @1000+[]\n"
                                "%%y = add %%x %%last\n"
                                "output %%y\n";
    enum { LENGTH = 4 << 20, SHAPES = 12 };
    wk_handle handles[2] = {0};
    for (int shape = 0; shape < SHAPES + 2; shape++) {
        float y;
        wk_program *program =
            compiled(outer, LENGTH + (shape < SHAPES ? shape : shape % 2 * (SHAPES - 1)), ".frozen");
        wk_counters_reset();
        CHECK(run(program, handles, &y) == WK_OK && y == *x - *weight, "a wrong result");
        CHECK(wk_counter_value(WK_COUNTER_executions) == 1 + (shape < SHAPES),
              "the first and the latest must stay");
        CHECK(wk_pool_bytes_in_use() <= (size_t)(128 + 17) << 20, "the store grows without bound");
        wk_program_free(program);
    }
    wk_handle_clear(handles);
    CHECK(wk_pool_bytes_in_use() == 0, "a folded value outlived its input");
}

static void test_a_check_of_frozen_values_fails_every_run(void) {
    static const char checked[] = "%%x: f32[] = input\n"
                                  "%%weight: f32[%1$d] = input%2$s\n"
                                  "%%scale: f32[] = input\n"
                                  "%%unused = neg %%x\n"
                                  "%%never = ne %%weight %%weight\n"
                                  "%%checked = require %%weight %%never 77\n"
                                  "%%y = add %%x %%checked\n"
                                  "output %%y\n";
    wk_handle handle = {0};
    wk_program *program = compiled(checked, 1, ".frozen");
    for (int round = 0; round < 2; round++) {
        float y;
        wk_fault fault;
        wk_argument arguments[] = {{x, NULL}, {weight, &handle}, {scale, NULL}};
        CHECK(wk_program_execute(program, arguments, (void *[]){&y}, &fault, NULL) == WK_BAD_VALUE,
              "it passed");
        CHECK(fault.node == 5 && fault.tag == 77 && wk_pool_bytes_in_use() == 0,
              "a wrong fault, or a kept value");
    }
    wk_program_free(program);
}

static void test_every_allocation_of_a_frozen_run_can_fail(void) {
    static float result[COUNT];
    wk_program *program = compiled(scaled_product, 40, ".frozen");
    wk_handle handles[2] = {0};
    for (int64_t countdown = 0, has_failed = true; has_failed; countdown++) {
        wk_cache_reset(0);
        wk_fail_allocation_after(countdown);
        wk_status status = run(program, handles, result);
        has_failed = !wk_fail_allocation_after(-1);
        CHECK(status == WK_OK || (has_failed && status == WK_NO_MEMORY), "status %d", status);
        check_run(scaled_product, 40, ".frozen", handles);
        wk_handle_clear(handles);
        CHECK(wk_pool_bytes_in_use() == 0, "a failed run left memory behind");
    }
    wk_program_free(program);
}

int main(void) {
    x = random_floats(COUNT), weight = random_floats(COUNT), scale = random_floats(SIDE);
    test_a_weight_is_packed_when_a_second_run_sees_it();
    test_shapes_share_what_is_frozen_until_any_of_its_inputs_changes();
    test_values_that_depend_on_the_shape_are_bounded();
    test_a_check_of_frozen_values_fails_every_run();
    test_every_allocation_of_a_frozen_run_can_fail();
    free(x), free(weight), free(scale);
    wk_cache_reset(0);
    return 0;
}
