/* What the passes make of small graphs, as text. test_random_graphs.c checks that the results are right. */
#include "check.h"
#include "compiler/assemble.h"
#include "compiler/compile.h"
#include "ir/parse.h"
#include "ir/print.h"
#include "passes/passes.h"

static wk_graph *graph;

static void given(const char *text) {
    wk_error error;
    wk_graph_free(graph);
    graph = wk_graph_new();
    CHECK(wk_parse_graph(text, graph, &error) == WK_OK, "%s", error.message);
}

static void given_repeated(const char *start, const char *middle, int count, const char *end) {
    wk_text text = {0};
    for (int i = -1; i <= count; i++) wk_text_add(&text, "%s", i < 0 ? start : i < count ? middle : end);
    given(text.data);
    wk_free(text.data);
}

static void print_simplified(wk_arena *arena, void *text) { wk_print_graph(text, wk_simplify(graph, arena)); }

static void print_tasks(wk_arena *arena, void *text) {
    wk_schedule schedule = {0};
    wk_build_schedule(&schedule, graph, &(wk_settings){.target.threads = 2}, arena);
    for (int t = 0; t < schedule.task_count; t++) {
        wk_print_task(text, &schedule, &schedule.tasks[t]);
        if (schedule.tasks[t].group && schedule.tasks[t].is_loop)
            wk_text_add(text, ", by %d rows", (int)schedule.tasks[t].group->tile_rows);
        wk_text_add(text, schedule.tasks[t].copies_base ? ", on a copy\n" : "\n");
    }
}

static void print_packs(wk_arena *arena, void *text) {
    wk_schedule schedule;
    wk_build_schedule(&schedule, graph, &(wk_settings){.target.threads = 2}, arena);
    int packs = 0, temporaries = 0;
    for (wk_id id = 0; id < schedule.graph->node_count; id++)
        if (schedule.graph->nodes[id].op == WK_OP_pack)
            packs++, temporaries += schedule.buffers[id]->bytes > 0;
    wk_text_add(text, "%d packs, %d of them temporaries", packs, temporaries);
}

static void print_writes(wk_arena *arena, void *text) {
    wk_schedule schedule;
    wk_build_schedule(&schedule, graph, &(wk_settings){.target.threads = 2}, arena);
    for (const wk_task *task = schedule.tasks; task < schedule.tasks + schedule.task_count; task++)
        for (int i = 0; i < task->reference_count; i++)
            if (task->references[i].writes) wk_text_add(text, "%%%d ", task->references[i].value);
}

static void expect(void (*print)(wk_arena *, void *), const char *expected) {
    wk_arena arena = {0};
    wk_text text = {0};
    wk_error error;
    CHECK(wk_arena_try(&arena, print, &text, &error) == WK_OK, "%s", error.message);
    CHECK(text.data && strcmp(text.data, expected) == 0, "got\n%sinstead of\n%s", text.data, expected);
    wk_free(text.data);
    wk_arena_free(&arena);
}

static void test_equal_nodes_are_shared_and_identities_dropped(void) {
    given("%x: f32[2,3] = input\n"
          "%y: f32[2,3] = input\n"
          "%three: f32[] = constant 3\n"
          "%two: f32[] = constant 2\n"
          "%one = sub %three %two\n"
          "%same = mul %x %one\n"
          "%turned: f32[3,2] = view %same @[1,3]\n"
          "%back: f32[2,3] = view %turned @[1,2]\n"
          "%unused = exp %x\n"
          "%a = add %back %y\n"
          "%b = add %y %x\n"
          "%c = sub %a %b\n"
          "output %c\n");
    expect(print_simplified, "%0: f32[2,3] = input @[3,1]\n"
                             "%1: f32[2,3] = input @[3,1]\n"
                             "%2: f32[2,3] = add %0 %1\n"
                             "%3: f32[2,3] = sub %2 %2\n"
                             "output %3\n");
}

static void test_zero_is_no_identity_for_floats(void) {
    given("%x: f32[2] = input\n"
          "%zero: f32[] = constant 0\n"
          "%sum = add %x %zero\n"
          "%product = mul %sum %zero\n"
          "output %product\n");
    expect(print_simplified, "%0: f32[2] = input @[1]\n"
                             "%1: f32[] = constant 0\n"
                             "%2: f32[2] = add %0 %1\n"
                             "%3: f32[2] = mul %1 %2\n"
                             "output %3\n");
}

static void test_a_residual_block_is_two_kernels_in_channels_last(void) {
    given("%x: f32[1,8,5,5] = input\n"
          "%weight: f32[8,8,1,1] = input\n"
          "%scale: f32[8,1,1] = input\n"
          "%shift: f32[8,1,1] = input\n"
          "%y = conv %x %weight 1,1,0,0,1,1,1\n"
          "%y = add %y %shift\n"
          "%y = silu %y\n"
          "%y = conv %y %weight 1,1,0,0,1,1,1\n"
          "%y = fma %y %scale %shift\n"
          "%y = add %x %y\n"
          "%low: f32[] = constant 0\n"
          "%high: f32[] = constant 6\n"
          "%y = clamp %y %low %high\n"
          "output %y\n");
    expect(print_tasks,
           "loop [1,8,5,5]: load(%0) store(%5)\n"
           "%6: f32[1,8,5,5] = conv+bias+silu %5 %1 %4 1,1,0,0,1,1,1\n"
           "%13: f32[1,8,5,5] = conv+scale_shift+residual+clamp %6 %1 %9 %10 %5 %11 %12 1,1,0,0,1,1,1\n");
}

static void test_an_epilogue_reaches_through_a_reshape(void) {
    given("%x: f32[2,3,4] = input\n"
          "%weight: f32[4,4] = input\n"
          "%rows: f32[6,4] = view %x\n"
          "%turned: f32[4,4] = view %weight @[1,4]\n"
          "%y = matmul %rows %turned\n"
          "%y: f32[2,3,4] = view %y\n"
          "%y = add %y %x\n"
          "%y = gelu %y\n"
          "output %y @[12,4,1]\n");
    expect(print_tasks, "%5: f32[6,4] = matmul+residual+gelu %2 %3 %4\n");
}

static void test_a_total_of_transposed_products_is_kept_by_their_epilogues(void) {
    given_repeated("%x: f32[2,3] = input\n"
                   "%weight: f32[3,4] = input\n"
                   "%product = matmul %x %weight\n"
                   "%total: f32[4,2] = view %product @[1,4]\n",
                   "%weight: f32[3,4] = input\n"
                   "%product = matmul %x %weight\n"
                   "%turned: f32[4,2] = view %product @[1,4]\n"
                   "%total = add %total %turned\n",
                   2, "output %total\n");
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
    given_repeated("%x: f32[2,3] = input\n"
                   "%total: f32[2,4] = input\n",
                   "%weight: f32[3,4] = input\n"
                   "%product = matmul %x %weight\n"
                   "%total = sub %total %product\n",
                   40, "output %total\n");
    expect(print_widest_loop, "10 arrays");
}

static void test_sums_of_one_array_share_a_loop(void) {
    given("%x: f32[6,4] = input\n"
          "%sum = sum %x over [0]\n"
          "%square = mul %x %x\n"
          "%squares = sum %square over [0]\n"
          "%spread = sub %squares %sum\n"
          "%y = div %x %spread\n"
          "output %y @[4,1]\n");
    expect(print_tasks, "loop [6,4]: load(%0) sum(%1) mul sum(%3)\n"
                        "loop [1,4]: load(%3) load(%1) sub store(%4 in place)\n"
                        "loop [6,4]: load(%0) load(%4) div store(%5)\n");
}

static void test_softmax_runs_a_few_rows_at_a_time(void) {
    given("%x: f32[4,96,256] = input\n"
          "%largest = amax %x over [2]\n"
          "%shifted = sub %x %largest\n"
          "%weights = exp %shifted\n"
          "%total = sum %weights over [2]\n"
          "%y = div %weights %total\n"
          "output %y @[24576,256,1]\n");
    expect(print_tasks, "loop [4,96,256]: load(%0) amax(%1), by 64 rows\n"
                        "loop [4,96,256]: load(%0) load(%1) sub exp store(%3) sum(%4), by 64 rows\n"
                        "loop [4,96,256]: load(%3) load(%4) div store(%5), by 64 rows\n");
}

static void test_an_optimizer_step_is_one_loop_in_place(void) {
    given("%weight: f32[6,4] = input\n"
          "%momentum: f32[6,4] = input\n"
          "%gradient: f32[6,4] = input\n"
          "%decay: f32[] = constant 0.9\n"
          "%new_momentum = fma %momentum %decay %gradient\n"
          "%rate: f32[] = constant -0.1\n"
          "%new_weight = fma %new_momentum %rate %weight\n"
          "output %new_momentum into %momentum\n"
          "output %new_weight into %weight\n");
    expect(print_tasks, "loop [6,4]: load(%1) constant load(%2) fma store(%4 in place) constant load(%0) fma "
                        "store(%6 in place)\n");
}

static void test_writing_a_row_touches_that_row(void) {
    given("%cache: f32[100,4] = input\n"
          "%x: f32[4] = input\n"
          "%row = exp %x\n"
          "%written = update %cache %row @40+[1]\n"
          "output %written into %cache\n");
    expect(print_tasks, "loop [4]: load(%1) exp store(%3)\n");
}

static void test_slices_among_zeros_are_added_where_they_lie(void) {
    given("%zeros: f32[3,4] = constant 0\n"
          "%column: f32[3] = input\n"
          "%total = update %zeros %column @[4]\n"
          "%next = update %zeros %column @1+[4]\n"
          "%total = add %total %next\n"
          "%next = update %zeros %column @2+[4]\n"
          "%total = add %total %next\n"
          "%next = update %zeros %column @3+[4]\n"
          "%total = add %total %next\n"
          "output %total\n");
    expect(print_tasks, "loop [3,4]: constant store(%4)\n"
                        "loop [3]: load(%0) constant add store(%5)\n"
                        "loop [3]: load(%0) constant add store(%8)\n"
                        "loop [3]: load(%8) load(%0) add store(%11 in place)\n"
                        "loop [3]: load(%11) load(%0) add store(%14 in place)\n");
}

static void test_a_write_over_its_own_source_is_not_in_place(void) {
    given("%x: f32[8] = input\n"
          "%head: f32[7] = view %x @[1]\n"
          "%shifted = update %x %head @1+[1]\n"
          "output %shifted into %x\n");
    expect(print_tasks, "loop [7]: load(%0) store(%2), on a copy\n");
}

static void test_a_cheap_value_is_computed_again_after_a_kernel(void) {
    given("%x: f32[64,64] = input\n"
          "%one: f32[] = constant 1\n"
          "%shifted = add %x %one\n"
          "%y = exp %shifted\n"
          "%y = matmul %y %x\n"
          "%y = mul %y %shifted\n"
          "%y = sub %y %x\n"
          "output %y @[64,1]\n");
    expect(print_tasks, "loop [64,64]: load(%0) constant add exp store(%3)\n"
                        "%4: f32[64,64] = matmul %3 %0\n"
                        "loop [64,64]: load(%0) constant add load(%4) mul sub store(%7)\n");
}

static void print_prelude(wk_arena *arena, void *text) {
    const wk_graph *prelude = NULL;
    wk_fold_frozen(graph, &prelude, arena);
    wk_print_graph(text, prelude);
}

static void test_both_halves_of_a_gates_gradient_share_a_loop(void) {
    given("%x: f32[128,8] = input\n"
          "%v: f32[8,128] = input\n"
          "%w: f32[128,8] = input\n"
          "%gate: f32[128,128] = input\n"
          "%up = matmul %x %v\n"
          "%grad = matmul %w %v\n"
          "%active = silu %gate\n"
          "%first = mul %grad %active\n"
          "%second = mul %grad %up\n"
          "%a = matmul %first %w\n"
          "%slope = sigmoid %gate\n"
          "%last = mul %second %slope\n"
          "%b = matmul %last %w\n"
          "output %a\n"
          "output %b\n");
    expect(print_tasks, "%4: f32[128,128] = matmul %0 %1\n"
                        "%5: f32[128,128] = matmul %2 %1\n"
                        "loop [128,128]: load(%3) silu load(%5) mul store(%7 in place) load(%4) mul sigmoid "
                        "mul store(%10 in place)\n"
                        "%11: f32[128,8] = matmul %7 %2\n"
                        "%12: f32[128,8] = matmul %10 %2\n");
}

static void test_a_cheap_factor_is_computed_again_for_a_distant_product(void) {
    given("%x: f32[512,256] = input\n"
          "%scale: f32[256] = input\n"
          "%w: f32[256,256] = input\n"
          "%normed = mul %x %scale\n"
          "%turned: f32[256,512] = view %normed @[1,256]\n"
          "%a = matmul %normed %w\n"
          "%b = matmul %a %w\n"
          "%c = matmul %b %w\n"
          "%for_w = matmul %turned %c\n"
          "%for_x = mul %c %x\n"
          "output %for_w\n"
          "output %for_x\n");
    expect(print_tasks, "loop [512,256]: load(%0) load(%1) mul store(%3)\n"
                        "%4: f32[512,256] = matmul %3 %2\n"
                        "%5: f32[512,256] = matmul %4 %2\n"
                        "%6: f32[512,256] = matmul %5 %2\n"
                        "loop [512,256]: load(%0) load(%1) mul store(%7)\n"
                        "%9: f32[256,256] = matmul %8 %6\n"
                        "loop [512,256]: load(%0) load(%6) mul store(%10)\n");
}

static void test_frozen_work_is_split_off(void) {
    given("%x: f32[2,3] = input\n"
          "%variance: f32[3] = input.frozen\n"
          "%deviation = sqrt %variance\n"
          "%row: f32[1,3] = view %deviation\n"
          "%y = div %x %row\n"
          "output %y\n");
    expect(print_prelude, "%0: f32[2,3] = input @[3,1]\n"
                          "%1: f32[3] = input.frozen @[1]\n"
                          "%2: f32[3] = sqrt %1\n"
                          "output %2 @[1]\n");
    expect(print_tasks, "loop [2,3]: load(%0) load(%2) div store(%4)\n");
}

static void test_a_weight_that_one_run_uses_again_and_again_is_packed(void) {
    given_repeated("%w: f32[64,64] = input\n%x: f32[8,64] = input\n", "%x = matmul %x %w\n", 3,
                   "output %x\n");
    expect(print_packs, "0 packs, 0 of them temporaries");
    given_repeated("%w: f32[64,64] = input\n%x: f32[8,64] = input\n", "%x = matmul %x %w\n", 4,
                   "output %x\n");
    expect(print_packs, "1 packs, 1 of them temporaries");
    given_repeated("%w: f32[64,64] = input.frozen\n%x: f32[8,64] = input\n", "%x = matmul %x %w\n", 3,
                   "output %x\n");
    expect(print_packs, "1 packs, 0 of them temporaries");
}

static void test_a_kernel_writes_only_the_results_that_are_used(void) {
    given("%q: f32[1,2,4,8] = input\n"
          "%rows: f32[1,2,4,3] = input\n"
          "%scale: f32[] = input\n"
          "%mask: f32[1,1,1,1] = constant 0\n"
          "%seeds: i64[1,1,1,1] = constant 0\n"
          "%query_grad = attention_grad %q %q %q %mask %scale %seeds %q %rows 0,16777216\n"
          "%key_grad = result %query_grad 1\n"
          "%value_grad = result %query_grad 2\n"
          "output %value_grad\n");
    expect(print_writes, "%6 ");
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
    test_both_halves_of_a_gates_gradient_share_a_loop();
    test_a_cheap_factor_is_computed_again_for_a_distant_product();
    test_frozen_work_is_split_off();
    test_a_weight_that_one_run_uses_again_and_again_is_packed();
    test_a_kernel_writes_only_the_results_that_are_used();
    expect(plan_three_buffers, "0 640 0 of 768");
    expect(plan_many_buffers, "tight");
    wk_graph_free(graph);
    return 0;
}
