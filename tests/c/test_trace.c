/* The trace against plain arrays: aliasing, automatic barriers, failed checks, failed allocations, threads.
 */
#include "base/memo.h"
#include "check.h"
#include "runtime/pool.h"
#include "trace/trace.h"
#include <pthread.h>

enum { ROWS = 4, COLUMNS = 6, COUNT = ROWS * COLUMNS, TAG = 7 };

static void *pause_nothing(int *threads) {
    *threads = 1;
    return NULL;
}

static void resume_nothing(void *paused) { (void)paused; }

/* x + number, on i64; with `checked`, it fails on a negative x. */
static wk_fragment *adding(const wk_shape *shape, bool checked) {
    wk_graph *graph = wk_graph_new();
    wk_id x = wk_input(graph, WK_I64, shape->rank, shape->sizes), number = wk_input(graph, WK_I64, 0, NULL);
    if (checked) {
        wk_id ok = wk_apply(graph, "le", 2, (const wk_id[]){wk_scalar(graph, WK_I64, 0), x});
        x = wk_graph_add(graph, WK_OP_require, 2, (const wk_id[]){x, ok}, 1, (const int64_t[]){TAG});
    }
    wk_output(graph, wk_apply(graph, "add", 2, (const wk_id[]){x, number}));
    wk_fragment *fragment = graph->error.status == WK_OK ? wk_fragment_new(graph) : NULL;
    CHECK(fragment, "%s", graph->error.message);
    wk_graph_free(graph);
    return fragment;
}

static wk_status add(wk_fragment *fragment, const wk_window *to, const wk_window *from, int64_t number,
                     wk_trace_error *error) {
    wk_operand operands[] = {{.kind = WK_FROM_WINDOW, .window = from},
                             {.kind = WK_FROM_SCALAR, .scalar = number}};
    return wk_trace_record(&(wk_call){fragment, operands, &(wk_write){0, to}, 1, 0}, error);
}

typedef struct {
    wk_storage *storage;
    wk_window whole;
    int64_t expected[COUNT];
} array;

static const wk_shape whole_shape = {2, {ROWS, COLUMNS}};

static array new_array(void) {
    array made = {.whole = {.dtype = WK_I64, .shape = whole_shape, .strides = {COLUMNS, 1}}};
    wk_trace_error error;
    for (int i = 0; i < COUNT; i++) made.expected[i] = i;
    CHECK(wk_storage_new(sizeof made.expected, &made.storage, &made.whole.address, &error) == WK_OK &&
              wk_trace_fill(&made.whole, made.expected, NULL, NULL, &error) == WK_OK,
          "%s", error.error.message);
    return made;
}

static void check_contents(const array *checked) {
    wk_trace_error error;
    wk_loan *loan;
    void *data;
    uint64_t bytes;
    CHECK(wk_trace_lend(checked->whole.address, false, &loan, &data, &bytes, &error) == WK_OK, "%s",
          error.error.message);
    CHECK(bytes == sizeof checked->expected && memcmp(data, checked->expected, bytes) == 0, "wrong contents");
    wk_loan_end(loan);
}

static void finish(array *finished) {
    check_contents(finished);
    wk_storage_release(finished->storage);
}

static int64_t position(const wk_window *window, int64_t element) {
    int64_t columns = window->shape.sizes[1];
    return wk_window_map(window).offset + element / columns * window->strides[0] +
           element % columns * window->strides[1];
}

static wk_window random_window(const array *within, const wk_shape *shape) {
    for (;;) {
        wk_window window = {
            within->whole.address, WK_I64, *shape, {random_between(1, 6), random_between(1, 6)}};
        wk_map map = wk_window_map(&window);
        int64_t spare = COUNT - 1 - position(&window, wk_shape_count(shape) - 1);
        if (spare < 0 || !wk_map_is_injective(shape, &map)) continue;
        window.address += sizeof(int64_t) * (uint64_t)random_between(0, spare);
        return window;
    }
}

/* With `failing`, allocations fail now and then, and the call that meets one must change nothing. */
static void test_random_writes(bool failing) {
    const wk_shape shapes[] = {whole_shape, {2, {COLUMNS, ROWS}}, {2, {2, 3}}, {2, {1, 4}}};
    wk_fragment *fragments[WK_COUNT_OF(shapes)];
    for (int i = 0; i < WK_COUNT_OF(shapes); i++) fragments[i] = adding(&shapes[i], false);
    array arrays[] = {new_array(), new_array(), new_array()};

    for (int step = 0; step < 1500; step++) {
        array *to = &arrays[random_between(0, 2)], *from = &arrays[random_between(0, 2)];
        int64_t kind = random_between(0, WK_COUNT_OF(shapes) - 1), read[COUNT];
        wk_window target = random_window(to, &shapes[kind]), source = random_window(from, &shapes[kind]);
        wk_trace_error error;
        if (failing) wk_fail_allocation_after(random_between(0, 30));
        wk_status recorded = add(fragments[kind], &target, &source, step, &error);
        wk_status synced = random_between(0, 5) == 0 ? wk_trace_sync(0, &error) : WK_OK;
        wk_fail_allocation_after(-1);
        CHECK(recorded == WK_OK || (failing && recorded == WK_NO_MEMORY), "%s", error.error.message);
        CHECK(synced == WK_OK || (failing && synced == WK_NO_MEMORY), "%s", error.error.message);

        int64_t count = recorded == WK_OK ? wk_shape_count(&shapes[kind]) : 0;
        for (int i = 0; i < count; i++) read[i] = from->expected[position(&source, i)];
        for (int i = 0; i < count; i++) to->expected[position(&target, i)] = read[i] + step;
        if (random_between(0, 7) == 0) check_contents(from);
    }
    for (int i = 0; i < WK_COUNT_OF(arrays); i++) finish(&arrays[i]);
    for (int i = 0; i < WK_COUNT_OF(shapes); i++) wk_fragment_release(fragments[i]);
}

static void test_overlap_is_never_missed(void) {
    array within = new_array();
    for (int round = 0; round < 2000; round++) {
        wk_shape shape = {2, {random_between(1, 3), random_between(1, 3)}};
        wk_window a = random_window(&within, &shape), b = random_window(&within, &shape);
        for (int i = 0; i < wk_shape_count(&shape); i++)
            for (int j = 0; j < wk_shape_count(&shape); j++)
                CHECK(position(&a, i) != position(&b, j) || wk_windows_overlap(&a, &b), "round %d", round);
    }
    finish(&within);
}

static void test_a_failed_check_undoes_later_writes_and_spreads(void) {
    wk_fragment *plain = adding(&whole_shape, false), *checked = adding(&whole_shape, true);
    array updated = new_array(), overwritten = new_array(), unrelated = new_array();
    wk_trace_error error;
    add(plain, &updated.whole, &updated.whole, -1, &error);
    add(checked, &updated.whole, &updated.whole, 100, &error);
    array spoiled = {.whole = updated.whole};
    wk_storage_new(sizeof spoiled.expected, &spoiled.storage, &spoiled.whole.address, &error);
    add(plain, &spoiled.whole, &updated.whole, 1, &error);
    add(plain, &overwritten.whole, &updated.whole, 1, &error);
    add(plain, &unrelated.whole, &unrelated.whole, -1, &error);

    CHECK(wk_trace_sync(0, &error) == WK_BAD_VALUE, "the check passed");
    CHECK(error.failure.tag == TAG && error.failure.value == -1 && error.occasion == WK_MET_AT_BARRIER,
          "wrong failure");
    CHECK(wk_trace_pending_count() == 0, "work was left over");
    CHECK(wk_trace_compute(&spoiled.whole.address, 1, false, &error) == WK_BAD_VALUE &&
              error.occasion == WK_MET_AT_USE,
          "a dependent value can be read");
    CHECK(add(checked, &unrelated.whole, &updated.whole, 0, &error) == WK_BAD_VALUE &&
              error.occasion == WK_MET_AT_CALL,
          "a value at hand was not checked");
    for (int i = 0; i < COUNT; i++) updated.expected[i] = i - 1;
    finish(&updated);
    finish(&overwritten);
    finish(&unrelated);
    wk_storage_release(spoiled.storage);
    wk_fragment_release(plain);
    wk_fragment_release(checked);
}

static void *count_up(void *fragment) {
    enum { STEPS = 6000 };
    array counter = new_array();
    for (int step = 0; step < STEPS; step++) {
        wk_trace_error error;
        CHECK(add(fragment, &counter.whole, &counter.whole, 1, &error) == WK_OK, "%s", error.error.message);
        CHECK(wk_trace_pending_count() <= 8192, "no automatic barrier");
    }
    for (int i = 0; i < COUNT; i++) counter.expected[i] += STEPS;
    finish(&counter);
    return NULL;
}

static void count_drop(void *drops) { ++*(int *)drops; }

static wk_memo memo = WK_EMPTY_MEMO(2500, count_drop);

static void test_a_memo_forgets_its_oldest_items_when_they_are_large(void) {
    int drops = 0;
    wk_key key;
    wk_key_start(&key);
    for (int i = 0; i < 5; i++) {
        wk_key_add(&key, i);
        CHECK(wk_memo_store(&memo, &key, &drops, 1000), "no memory");
    }
    CHECK(drops == 2, "%d items were dropped", drops);
    for (; key.count > 0; key.count--)
        CHECK(!wk_memo_find(&memo, &key) == (key.count <= 2), "item %d has the wrong fate", key.count);
    wk_memo_clear(&memo);
    CHECK(memo.bytes == 0, "%zu bytes are left", memo.bytes);
}

static void test_a_memo_tells_narrow_words_from_wide_ones(void) {
    const int64_t words[] = {0, -1, INT16_MIN + 1, INT16_MIN, INT16_MAX, INT16_MAX + 1, 1 << 16, INT64_MIN};
    int items[WK_COUNT_OF(words)] = {0};
    for (int finds = 0; finds < 2; finds++) {
        for (int i = 0; i < WK_COUNT_OF(words); i++) {
            wk_key key;
            wk_key_start(&key);
            wk_key_append(&key, (int64_t[]){words[i], 7, words[i]}, 3);
            CHECK(finds ? wk_memo_find(&memo, &key) == &items[i] : wk_memo_store(&memo, &key, &items[i], 0),
                  "word %d is lost", i);
        }
    }
    wk_memo_clear(&memo);
}

static void test_threads_without_barriers(void) {
    wk_fragment *fragment = adding(&whole_shape, false);
    pthread_t threads[3];
    for (int i = 0; i < WK_COUNT_OF(threads); i++)
        CHECK(pthread_create(&threads[i], NULL, count_up, fragment) == 0, "no thread");
    for (int i = 0; i < WK_COUNT_OF(threads); i++) pthread_join(threads[i], NULL);
    wk_fragment_release(fragment);
}

int main(void) {
    wk_trace_start(&(wk_host){pause_nothing, resume_nothing});
    test_random_writes(false);
    test_random_writes(true);
    test_overlap_is_never_missed();
    test_a_failed_check_undoes_later_writes_and_spreads();
    test_a_memo_forgets_its_oldest_items_when_they_are_large();
    test_a_memo_tells_narrow_words_from_wide_ones();
    test_threads_without_barriers();
    CHECK(wk_trace_pending_count() == 0 && wk_pool_bytes_in_use() == 0, "something outlived its storage");
    return 0;
}
