/* What the passes make of small graphs, as text. test_random_graphs.c checks that the results are right. */
#include "check.h"
#include "compiler/compile.h"
#include "ir/print.h"
#include "passes/passes.h"
#include "runtime/debug.h"

#define SIZES(...)                                                                                           \
    WK_COUNT_OF(((int64_t[]){__VA_ARGS__})), (int64_t[]) { __VA_ARGS__ }
#define INPUT(...) wk_input(graph, WK_F32, SIZES(__VA_ARGS__))
#define APPLY(op, ...) wk_apply(graph, op, WK_COUNT_OF(((wk_id[]){__VA_ARGS__})), (wk_id[]){__VA_ARGS__})

static wk_graph *graph;

static wk_id number(double value) { return wk_scalar(graph, WK_F32, value); }

static wk_id convolve(wk_id image, wk_id weight) {
    return wk_conv2d(graph, image, weight, (int64_t[]){1, 1}, (int64_t[]){0, 0}, (int64_t[]){1, 1}, 1);
}

static void keep(wk_id value) { wk_graph_add_output(graph, &(wk_graph_output){.value = value}); }

static void write_back(wk_id value, int input) {
    wk_graph_add_output(graph,
                        &(wk_graph_output){.value = value, .placement = WK_INTO_INPUT, .input = input});
}

static void print_simplified(wk_arena *arena, void *text) { wk_print_graph(text, wk_simplify(graph, arena)); }

static void print_tasks(wk_arena *arena, void *text) {
    wk_schedule schedule = {0};
    wk_build_schedule(&schedule, graph, &(wk_settings){.target.threads = 2}, arena);
    for (int t = 0; t < schedule.task_count; t++) {
        wk_print_task(text, &schedule, &schedule.tasks[t]);
        if (schedule.tasks[t].band)
            wk_text_add(text, ", by %d rows", (int)schedule.tasks[t].band->block_rows);
        wk_text_add(text, schedule.tasks[t].copies_base ? ", on a copy\n" : "\n");
    }
}

/* Checks the graph built so far, and starts the next. */
static void expect(void (*print)(wk_arena *, void *), const char *expected) {
    wk_arena arena = {0};
    wk_text text = {0};
    wk_error error;
    CHECK(graph->error.status == WK_OK, "%s", graph->error.message);
    CHECK(wk_arena_try(&arena, print, &text, &error) == WK_OK, "%s", error.message);
    CHECK(text.data && strcmp(text.data, expected) == 0, "got\n%sinstead of\n%s", text.data, expected);
    wk_free(text.data);
    wk_arena_free(&arena);
    wk_graph_free(graph);
    graph = wk_graph_new();
}

static void test_equal_nodes_are_shared_and_identities_dropped(void) {
    wk_id x = INPUT(2, 3), y = INPUT(2, 3);
    wk_id same = wk_transpose(
        graph, wk_transpose(graph, APPLY("mul", x, APPLY("sub", number(3), number(2))), 0, 1), 0, 1);
    APPLY("exp", x);
    keep(APPLY("sub", APPLY("add", same, y), APPLY("add", y, x)));
    expect(print_simplified, "%0: f32[2,3] = input @[3,1]\n"
                             "%1: f32[2,3] = input @[3,1]\n"
                             "%2: f32[2,3] = add %0 %1\n"
                             "%3: f32[2,3] = sub %2 %2\n"
                             "output %3\n");
}

static void test_zero_is_no_identity_for_floats(void) {
    keep(APPLY("mul", APPLY("add", INPUT(2), number(0)), number(0)));
    expect(print_simplified, "%0: f32[2] = input @[1]\n"
                             "%1: f32[] = constant 0\n"
                             "%2: f32[2] = add %0 %1\n"
                             "%3: f32[2] = mul %1 %2\n"
                             "output %3\n");
}

static void test_a_residual_block_is_two_kernels_in_channels_last(void) {
    wk_id x = INPUT(1, 8, 5, 5), weight = INPUT(8, 8, 1, 1), scale = INPUT(8, 1, 1), shift = INPUT(8, 1, 1);
    wk_id y = APPLY("silu", APPLY("add", convolve(x, weight), shift));
    y = APPLY("add", x, APPLY("fma", convolve(y, weight), scale, shift));
    keep(APPLY("clamp", y, number(0), number(6)));
    expect(print_tasks,
           "loop [1,8,5,5]: load(%0) store(%5)\n"
           "%6: f32[1,8,5,5] = conv+bias+silu %5 %1 %4 1,1,0,0,1,1,1\n"
           "%13: f32[1,8,5,5] = conv+scale_shift+residual+clamp %6 %1 %9 %10 %5 %11 %12 1,1,0,0,1,1,1\n");
}

static void test_an_epilogue_reaches_through_a_reshape(void) {
    wk_id x = INPUT(2, 3, 4), weight = INPUT(4, 4);
    wk_id product = APPLY("matmul", wk_reshape(graph, x, SIZES(6, 4)), wk_transpose(graph, weight, 0, 1));
    wk_output(graph, APPLY("gelu", APPLY("add", wk_reshape(graph, product, SIZES(2, 3, 4)), x)));
    expect(print_tasks, "%5: f32[6,4] = matmul+residual+gelu %2 %3 %4\n");
}

static void test_a_total_of_transposed_products_is_kept_by_their_epilogues(void) {
    wk_id x = INPUT(2, 3), total = wk_transpose(graph, APPLY("matmul", x, INPUT(3, 4)), 0, 1);
    for (int i = 0; i < 2; i++)
        total = APPLY("add", total, wk_transpose(graph, APPLY("matmul", x, INPUT(3, 4)), 0, 1));
    keep(total);
    expect(print_tasks, "%4: f32[2,4] = matmul %0 %1\n"
                        "%5: f32[2,4] = matmul+residual %0 %2 %4\n"
                        "%6: f32[2,4] = matmul+residual %0 %3 %5\n");
}

static void print_widest_loop(wk_arena *arena, void *text) {
    wk_schedule schedule = {0};
    wk_build_schedule(&schedule, graph, &(wk_settings){.target.threads = 2}, arena);
    int widest = 0;
    for (const wk_task *task = schedule.tasks; task < schedule.tasks + schedule.task_count; task++)
        if (task->reference_count > widest) widest = task->reference_count;
    wk_text_add(text, "%d arrays", widest);
}

static void test_a_long_total_keeps_few_products_waiting(void) {
    wk_id x = INPUT(2, 3), total = INPUT(2, 4);
    for (int i = 0; i < 40; i++) total = APPLY("sub", total, APPLY("matmul", x, INPUT(3, 4)));
    keep(total);
    expect(print_widest_loop, "10 arrays");
}

static void test_sums_of_one_array_share_a_loop(void) {
    wk_id x = INPUT(6, 4), sum = wk_reduce(graph, "sum", x, 0),
          squares = wk_reduce(graph, "sum", APPLY("mul", x, x), 0);
    wk_output(graph, APPLY("div", x, APPLY("sub", squares, sum)));
    expect(print_tasks, "loop [6,4]: load(%0) sum(%1) mul sum(%3)\n"
                        "loop [1,4]: load(%3) load(%1) sub store(%4 in place)\n"
                        "loop [6,4]: load(%0) load(%4) div store(%5)\n");
}

static void test_softmax_runs_a_few_rows_at_a_time(void) {
    wk_id x = INPUT(4, 96, 256), weights = APPLY("exp", APPLY("sub", x, wk_reduce(graph, "amax", x, 2)));
    wk_output(graph, APPLY("div", weights, wk_reduce(graph, "sum", weights, 2)));
    expect(print_tasks, "loop [4,96,256]: load(%0) amax(%1), by 64 rows\n"
                        "loop [4,96,256]: load(%0) load(%1) sub exp store(%3) sum(%4), by 64 rows\n"
                        "loop [4,96,256]: load(%3) load(%4) div store(%5), by 64 rows\n");
}

static void test_an_optimizer_step_is_one_loop_in_place(void) {
    wk_id weight = INPUT(6, 4), momentum = INPUT(6, 4), gradient = INPUT(6, 4);
    momentum = APPLY("fma", momentum, number(0.9), gradient);
    write_back(momentum, 1);
    write_back(APPLY("fma", momentum, number(-0.1), weight), 0);
    expect(print_tasks, "loop [6,4]: load(%1) constant load(%2) fma store(%4 in place) constant load(%0) fma "
                        "store(%6 in place)\n");
}

static void test_writing_a_row_touches_that_row(void) {
    wk_id cache = INPUT(100, 4), row = APPLY("exp", INPUT(4));
    write_back(wk_graph_add_update(graph, cache, row, &(wk_map){40, {1}}), 0);
    expect(print_tasks, "loop [4]: load(%1) exp store(%3)\n");
}

static void test_slices_among_zeros_are_added_where_they_lie(void) {
    wk_id zeros = wk_graph_add_constant(graph, WK_F32, &(wk_shape){2, {3, 4}}, 0), column = INPUT(3);
    wk_id total = wk_graph_add_update(graph, zeros, column, &(wk_map){0, {4}});
    for (int i = 1; i < 4; i++)
        total = APPLY("add", total, wk_graph_add_update(graph, zeros, column, &(wk_map){i, {4}}));
    keep(total);
    expect(print_tasks, "loop [3,4]: constant store(%2)\n"
                        "loop [3]: load(%0) store(%3)\n"
                        "loop [3,4]: constant store(%4)\n"
                        "loop [3]: load(%0) store(%5)\n"
                        "loop [3,4]: load(%3) load(%5) add store(%6)\n"
                        "loop [3]: load(%0) load(%6) add store(%9 in place)\n"
                        "loop [3]: load(%0) load(%9) add store(%12 in place)\n");
}

static void test_a_write_over_its_own_source_is_not_in_place(void) {
    wk_id x = INPUT(8), head = wk_graph_add_view(graph, x, &(wk_shape){1, {7}}, &(wk_map){0, {1}});
    write_back(wk_graph_add_update(graph, x, head, &(wk_map){1, {1}}), 0);
    expect(print_tasks, "loop [7]: load(%0) store(%2), on a copy\n");
}

static void test_a_cheap_value_is_computed_again_after_a_kernel(void) {
    wk_id x = INPUT(64, 64), shifted = APPLY("add", x, number(1));
    wk_id product = APPLY("matmul", APPLY("exp", shifted), x);
    wk_output(graph, APPLY("sub", APPLY("mul", product, shifted), x));
    expect(print_tasks, "loop [64,64]: load(%0) constant add exp store(%3)\n"
                        "%4: f32[64,64] = matmul %3 %0\n"
                        "loop [64,64]: load(%0) constant add load(%4) mul sub store(%7)\n");
}

static void test_frozen_work_is_split_off(void) {
    wk_id x = INPUT(2, 3), variance = INPUT(3);
    keep(APPLY("div", x, wk_reshape(graph, APPLY("sqrt", variance), SIZES(1, 3))));
    wk_graph *prelude = wk_graph_new(), *rest = wk_graph_new();
    CHECK(wk_split_frozen(graph, (bool[]){false, true}, prelude, rest, NULL) == WK_OK, "the split failed");
    wk_graph_free(graph);
    graph = prelude;
    expect(print_tasks, "loop [3]: load(%1) sqrt store(%2)\n");
    wk_graph_free(graph);
    graph = rest;
    expect(print_tasks, "loop [2,3]: load(%0) load(%2) div store(%4)\n");
}

static void plan_three_buffers(wk_arena *arena, void *text) {
    wk_buffer early = {.first = 0, .last = 1, .bytes = 640}, middle = {.first = 1, .last = 2, .bytes = 100},
              late = {.first = 2, .last = 3, .bytes = 300};
    size_t total = wk_plan_memory((wk_buffer *[]){&late, &middle, &early}, 3, true, arena);
    wk_text_add(text, "%zu %zu %zu of %zu", early.offset, middle.offset, late.offset, total);
}

static void plan_many_buffers(wk_arena *arena, void *text) {
    enum { COUNT = 5000 };
    wk_buffer *buffers = WK_NEW(arena, wk_buffer, COUNT), **list = WK_NEW(arena, wk_buffer *, COUNT);
    for (int i = 0; i < COUNT; i++) {
        int life = (int)random_between(0, i % 50 ? 8 : 2000);
        buffers[i] =
            (wk_buffer){.first = i / 2, .last = i / 2 + life, .bytes = 1 + (size_t)random_between(0, 100000)};
        list[i] = &buffers[i];
    }
    size_t total = wk_plan_memory(list, COUNT, true, arena), most_alive = 0;
    for (const wk_buffer *a = buffers; a < buffers + COUNT; a++) {
        size_t alive = a->bytes;
        CHECK(a->offset % WK_ALIGNMENT == 0 && a->offset + a->bytes <= total, "a buffer is misplaced");
        for (const wk_buffer *b = buffers; b < a; b++) {
            if (b->last < a->first) continue;
            alive += b->bytes;
            CHECK(a->offset >= b->offset + b->bytes || b->offset >= a->offset + a->bytes, "buffers overlap");
        }
        if (alive > most_alive) most_alive = alive;
    }
    wk_text_add(text, total <= most_alive + most_alive / 2 ? "tight" : "loose");
}

int main(void) {
    graph = wk_graph_new();
    test_equal_nodes_are_shared_and_identities_dropped();
    test_zero_is_no_identity_for_floats();
    test_a_residual_block_is_two_kernels_in_channels_last();
    test_an_epilogue_reaches_through_a_reshape();
    test_a_total_of_transposed_products_is_kept_by_their_epilogues();
    test_a_long_total_keeps_few_products_waiting();
    test_sums_of_one_array_share_a_loop();
    test_softmax_runs_a_few_rows_at_a_time();
    test_an_optimizer_step_is_one_loop_in_place();
    test_writing_a_row_touches_that_row();
    test_slices_among_zeros_are_added_where_they_lie();
    test_a_write_over_its_own_source_is_not_in_place();
    test_a_cheap_value_is_computed_again_after_a_kernel();
    test_frozen_work_is_split_off();
    expect(plan_three_buffers, "0 640 0 of 768");
    expect(plan_many_buffers, "tight");
    wk_graph_free(graph);
    return 0;
}
