/* Errors, the program cache, and what a failed run leaves behind. */
#include "base/counters.h"
#include "check.h"
#include "compiler/cache.h"
#include "runtime/pool.h"
#include "runtime/step.h"

enum { SIDE = 96, COUNT = SIDE * SIDE };

static wk_id matrix(wk_graph *graph, int64_t rows, int64_t columns) {
    return wk_input(graph, WK_F32, 2, (int64_t[]){rows, columns});
}

static void expect_refusal(wk_graph *graph, wk_id value, wk_status status, const char *words) {
    wk_program *program;
    wk_error error;
    wk_output(graph, wk_apply(graph, "neg", 1, &value));
    CHECK(wk_compile(graph, 1, &program, &error) == status && !program, "accepted: %s", words);
    CHECK(error.status == status && strstr(error.message, words), "'%s' lacks '%s'", error.message, words);
    wk_graph_free(graph);
}

static void test_bad_graphs_are_named(void) {
    const int64_t ones[] = {1, 1}, zeros[] = {0, 0};
    wk_graph *g = wk_graph_new();
    expect_refusal(g, wk_apply(g, "matmul", 2, (wk_id[]){matrix(g, 2, 3), matrix(g, 4, 5)}), WK_BAD_SHAPE,
                   "[2,3] and [4,5] differ in the inner dimension");
    g = wk_graph_new();
    expect_refusal(g, wk_apply(g, "add", 2, (wk_id[]){matrix(g, 2, 3), matrix(g, 2, 2)}), WK_BAD_SHAPE,
                   "do not broadcast");
    g = wk_graph_new();
    expect_refusal(g, wk_apply(g, "add", 2, (wk_id[]){matrix(g, 2, 3), wk_scalar(g, WK_I64, 1)}),
                   WK_BAD_DTYPE, "i64, not f32");
    g = wk_graph_new();
    expect_refusal(g, wk_apply(g, "add", 1, (wk_id[]){matrix(g, 2, 3)}), WK_BAD_ARGUMENT, "takes 2 operands");
    g = wk_graph_new();
    expect_refusal(g, wk_apply(g, "exp", 1, (wk_id[]){7}), WK_BAD_ARGUMENT, "no value of this graph");
    g = wk_graph_new();
    expect_refusal(g, wk_apply(g, "sine", 1, (wk_id[]){matrix(g, 2, 3)}), WK_BAD_ARGUMENT, "no op 'sine'");
    g = wk_graph_new();
    expect_refusal(g, matrix(g, 2, -3), WK_BAD_SHAPE, "negative");
    g = wk_graph_new();
    expect_refusal(g, matrix(g, INT64_MAX, 4), WK_BAD_SHAPE, "too many elements");
    g = wk_graph_new();
    expect_refusal(g, wk_reshape(g, matrix(g, 2, 3), 1, (int64_t[]){5}), WK_BAD_SHAPE, "[2,3] and [5]");
    g = wk_graph_new();
    expect_refusal(g, wk_reduce(g, "sum", matrix(g, 2, 3), 2), WK_BAD_SHAPE, "no such axis");
    g = wk_graph_new();
    expect_refusal(g, wk_scalar(g, WK_I8, 128), WK_BAD_ARGUMENT, "cannot hold");
    g = wk_graph_new();
    wk_id image = wk_input(g, WK_F32, 4, (int64_t[]){1, 3, 2, 2}),
          weight = wk_input(g, WK_F32, 4, (int64_t[]){4, 3, 3, 3});
    expect_refusal(g, wk_conv2d(g, image, weight, ones, zeros, ones, 1), WK_BAD_SHAPE,
                   "no place for a window");
    expect_refusal(NULL, matrix(NULL, 2, 3), WK_NO_MEMORY, "memory");
}

static void test_a_graph_past_the_limit_is_refused(void) {
    wk_graph *graph = wk_graph_new();
    wk_id value = matrix(graph, 2, 3);
    graph->node_count = WK_MAX_NODES; /* a real one takes a gigabyte */
    expect_refusal(graph, value, WK_BAD_ARGUMENT, "at most 4194304 values");
}

/* exp(x w) w */
static wk_status compile_products(wk_program **program, wk_error *error) {
    wk_graph *graph = wk_graph_new();
    wk_id x = matrix(graph, SIDE, SIDE), weight = matrix(graph, SIDE, SIDE);
    wk_id hidden = wk_apply(graph, "exp", 1, (wk_id[]){wk_apply(graph, "matmul", 2, (wk_id[]){x, weight})});
    wk_output(graph, wk_apply(graph, "matmul", 2, (wk_id[]){hidden, weight}));
    wk_status status = wk_compile(graph, 2, program, error);
    wk_graph_free(graph);
    return status;
}

static void test_every_allocation_can_fail(void) {
    static float zeros[COUNT], ones[COUNT], result[COUNT];
    for (int i = 0; i < COUNT; i++) ones[i] = 1;
    int failures = 0;
    for (bool reached_the_end = false; !reached_the_end; failures++) {
        wk_program *program;
        wk_error error;
        wk_cache_reset(0);
        result[COUNT - 1] = 0;
        wk_fail_allocation_after(failures);
        wk_status status = compile_products(&program, &error);
        if (status == WK_OK)
            status = wk_run(program, (const void *[]){zeros, ones}, (void *[]){result}, &error);
        reached_the_end = wk_fail_allocation_after(-1);
        wk_program_free(program);
        CHECK(status == WK_OK ? result[COUNT - 1] == SIDE : status == WK_NO_MEMORY && !reached_the_end, "%s",
              error.message);
        CHECK(wk_pool_bytes_in_use() == 0, "a run kept its temporaries");
    }
    CHECK(failures > 8, "only %d allocations", failures);
}

static void test_equal_graphs_share_a_program(void) {
    wk_program *first, *second;
    wk_cache_reset(0);
    wk_counters_reset();
    CHECK(compile_products(&first, NULL) == WK_OK && compile_products(&second, NULL) == WK_OK, "no program");
    CHECK(first == second && wk_counter_value(WK_COUNTER_compiles) == 1, "compiled twice");
    wk_error error;
    CHECK(wk_run(first, (const void *[]){NULL, NULL}, NULL, &error) == WK_BAD_ARGUMENT, "ran on NULL");
    wk_program_free(first);
    wk_program_free(second);
}

static size_t compile_long_chain(int64_t rows) {
    wk_graph *graph = wk_graph_new();
    wk_id x = matrix(graph, rows, 2);
    for (int i = 0; i < 1000; i++)
        wk_output(graph, x = wk_apply(graph, "matmul", 2, (wk_id[]){x, matrix(graph, 2, 2)}));
    wk_program *program;
    CHECK(wk_compile(graph, 1, &program, NULL) == WK_OK, "no program");
    size_t bytes = wk_program_bytes(program);
    wk_program_free(program);
    wk_graph_free(graph);
    return bytes;
}

static void test_large_programs_leave_the_cache_early(void) {
    int64_t count = 0;
    for (size_t total = 0; total <= WK_PROGRAM_CACHE_BYTES;) total += compile_long_chain(++count);
    CHECK(count < 500, "the programs are too small to tell");
    compile_long_chain(++count);
    wk_counters_reset();
    compile_long_chain(count - 1);
    CHECK(wk_counter_value(WK_COUNTER_compiles) == 0, "a recent program was dropped");
    compile_long_chain(1);
    CHECK(wk_counter_value(WK_COUNTER_compiles) == 1, "the oldest program was kept");
    wk_cache_reset(0);
}

static void test_a_failed_check_changes_no_input(void) {
    wk_graph *graph = wk_graph_new();
    wk_id state = matrix(graph, 1, 2), label = wk_input(graph, WK_I64, 0, NULL);
    wk_graph_add_output(graph, &(wk_graph_output){wk_apply(graph, "neg", 1, &state), WK_INTO_INPUT, 0, {0}});
    wk_id holds = wk_apply(graph, "lt", 2, (wk_id[]){label, wk_scalar(graph, WK_I64, 10)});
    wk_id check = wk_graph_add(graph, WK_OP_require, 2, (wk_id[]){label, holds}, 1, (int64_t[]){77});
    wk_output(graph, check);
    wk_program *program;
    CHECK(wk_compile(graph, 1, &program, NULL) == WK_OK, "no program");
    float values[] = {1, 2};
    int64_t given = 12, checked;
    wk_argument arguments[] = {{values, NULL}, {&given, NULL}};
    wk_fault fault;
    CHECK(wk_program_execute(program, arguments, (void *[]){NULL, &checked}, &fault, NULL) == WK_BAD_VALUE,
          "passed");
    CHECK(fault.node == check && fault.tag == 77 && fault.value == 12 && values[0] == 1,
          "wrong fault or state");
    given = 3;
    CHECK(wk_program_execute(program, arguments, (void *[]){NULL, &checked}, &fault, NULL) == WK_OK,
          "failed");
    CHECK(checked == 3 && values[0] == -1 && values[1] == -2, "wrong results");
    wk_program_free(program);
    wk_graph_free(graph);
}

static void test_unknown_settings_are_named(void) {
    wk_error error;
    wk_settings settings;
    CHECK(wk_settings_override("sse", NULL, &error) != WK_OK && strstr(error.message, "'sse'"), "%s",
          error.message);
    CHECK(wk_settings_override(NULL, "fuse,fuze", &error) != WK_OK && strstr(error.message, "'fuze'"), "%s",
          error.message);
    CHECK(wk_settings_override("portable", " simplify, epilogue,", &error) == WK_OK, "%s", error.message);
    CHECK(wk_settings_current(1, &settings, &error) == WK_OK, "%s", error.message);
    CHECK(settings.target.isa == WK_PORTABLE && settings.disabled_passes == 9, "%u",
          settings.disabled_passes);
    wk_settings_override(NULL, NULL, NULL);
}

static unsigned disabled_by(const char *names) {
    wk_settings settings;
    CHECK(wk_settings_override(NULL, names, NULL) == WK_OK &&
              wk_settings_current(1, &settings, NULL) == WK_OK,
          "%s", names);
    wk_settings_override(NULL, NULL, NULL);
    return settings.disabled_passes;
}

static void test_four_passes_have_a_second_name(void) {
    static const char *const names[][2] = {{"horizontal_fusion", "bundles"},
                                           {"depth_first_tiling", "cascades"},
                                           {"row_tiling", "bands"},
                                           {"concatenations", "pieces"}};
    for (int i = 0; i < WK_COUNT_OF(names); i++)
        CHECK(disabled_by(names[i][0]) && disabled_by(names[i][0]) == disabled_by(names[i][1]), "%s",
              names[i][1]);
    wk_error error;
    wk_settings_override(NULL, "typo", &error);
    CHECK(strstr(error.message, "pieces"), "the list is cut short: %s", error.message);
}

static void test_live_blocks_never_overlap(void) {
    enum { BLOCKS = 24 };
    char *blocks[BLOCKS] = {0};
    size_t sizes[BLOCKS] = {0};
    for (int round = 0; round < 400; round++) {
        int i = (int)random_between(0, BLOCKS - 1);
        for (size_t at = 0; at < sizes[i]; at += 997)
            CHECK(blocks[i][at] == i, "block %d was overwritten", i);
        wk_pool_give(blocks[i], sizes[i]);
        if (round % 100 == 0) wk_pool_trim();
        sizes[i] = (size_t)random_between(0, 200000);
        blocks[i] = wk_pool_take(sizes[i]);
        CHECK(blocks[i] && (uintptr_t)blocks[i] % WK_ALIGNMENT == 0, "no aligned block");
        memset(blocks[i], i, sizes[i]);
    }
    for (int i = 0; i < BLOCKS; i++) wk_pool_give(blocks[i], sizes[i]);
    CHECK(wk_pool_bytes_in_use() == 0, "bytes are still counted");
}

static void test_a_small_program_stays_on_the_calling_thread(void) {
    for (int64_t width = 128; width <= 1024; width *= 8) {
        wk_graph *graph = wk_graph_new();
        wk_id product =
            wk_apply(graph, "matmul", 2, (wk_id[]){matrix(graph, 2, width), matrix(graph, width, width)});
        wk_output(graph, wk_reduce(graph, "sum", wk_apply(graph, "tanh", 1, &product), 1));
        wk_program *program;
        wk_error error;
        CHECK(wk_compile(graph, 4, &program, &error) == WK_OK, "%s", error.message);
        CHECK(program->is_parallel == (width > 128), "a width of %d has the wrong team", (int)width);
        wk_program_free(program);
        wk_graph_free(graph);
    }
}

int main(void) {
    test_bad_graphs_are_named();
    test_a_graph_past_the_limit_is_refused();
    test_every_allocation_can_fail();
    test_equal_graphs_share_a_program();
    test_large_programs_leave_the_cache_early();
    test_a_failed_check_changes_no_input();
    test_unknown_settings_are_named();
    test_four_passes_have_a_second_name();
    test_live_blocks_never_overlap();
    test_a_small_program_stays_on_the_calling_thread();
    wk_cache_reset(0);
    return 0;
}
