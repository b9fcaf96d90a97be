/* Functions under a host that is plain C. */
#include "compiler/cache.h"
#include "function/faults.h"
#include "function/function.h"
#include "support/check.h"
#include <pthread.h>

enum { LONGEST = 40 };

/* A vector of floats, or a number. */
typedef struct {
    atomic_int references;
    bool is_number;
    int64_t size, stride;
    float data[LONGEST];
} object;

static atomic_int live_objects, lowerings;

static object *new_object(bool is_number, int64_t size) {
    object *made = calloc(1, sizeof *made);
    CHECK(made, "out of memory");
    *made = (object){1, is_number, size, 1, {0}};
    live_objects++;
    return made;
}

static void retain(void *pointer) { ((object *)pointer)->references++; }

static void release(void *pointer) {
    if (--((object *)pointer)->references > 0) return;
    live_objects--;
    free(pointer);
}

static bool read_object(void **pointer, bool is_written, void *weights, wk_host_value *value) {
    CHECK(!is_written && !weights, "nothing is written or frozen");
    object *self = *pointer;
    *value = (wk_host_value){.dtype = WK_F32,
                             .rank = 1,
                             .sizes = &self->size,
                             .strides = &self->stride,
                             .argument.data = self->data};
    return true;
}

static void *new_number(wk_dtype dtype, wk_number number) {
    CHECK(dtype == WK_I64, "a number of another type");
    return new_object(true, number.integer);
}

static void *new_tensor(const wk_port *port, const int64_t *strides, void **data) {
    CHECK(strides && strides[0] == 1, "other strides than the tape's");
    object *made = new_object(false, port->shape.sizes[0]);
    *data = made->data;
    return made;
}

/* The only callee adds 1 to a number. */
static bool call(void *callee, void *const *arguments, int count, void **results, int result_count) {
    CHECK(callee && count == 1 && result_count == -1, "another call than the description's");
    *results = new_object(true, ((object *)arguments[0])->size + 1);
    return true;
}

/* Reverses a vector, and gives twice its size too. Short and long vectors are lowered apart. */
static bool lower(void *lowerer, int index, int attempt, const wk_graph *graph, const wk_terms *terms,
                  wk_symbolic_graph **symbolic, void **callee) {
    CHECK(lowerer && index == 0 && attempt == 0 && !*callee, "another call than the description's");
    bool is_short = graph->nodes[terms->operands[0]->id].shape.sizes[0] < 10;
    const wk_tape_instruction tape[] = {
        {WK_TAPE_tensor, 0, 0, 0},
        {WK_TAPE_size, 0, 0, 0},
        {WK_TAPE_constant, 10, 0, 0},
        {WK_TAPE_lt, 1, 2, 0},
        {WK_TAPE_guard, 3, is_short, 0},
        {WK_TAPE_constant, 1, 0, 0},
        {WK_TAPE_sub, 1, 5, 0},
        {WK_TAPE_set, 1, 0, 6},
        {WK_TAPE_set, 1, 1, 1},
        {WK_TAPE_result, 1, 0, 0},
        {WK_TAPE_result_stride, 0, 5, 0},
        {WK_TAPE_add, 1, 1, 0},
        {WK_TAPE_result_number, 11, WK_I64, 0},
    };
    wk_graph *example = wk_graph_new();
    const wk_shape three = {1, {3}};
    bool is_made =
        example && wk_graph_add_input(example, WK_F32, &three, (int64_t[]){1}) == 0 &&
        wk_graph_add_view(example, 0, &three, &(wk_map){2, {-1}}) == 1 &&
        wk_symbolic_new(example, tape, WK_COUNT_OF(tape), &(wk_extras){0}, symbolic, NULL) == WK_OK;
    wk_graph_free(example);
    lowerings += is_made;
    return is_made;
}

static int threads(void) { return 1; }
static void *pause_nothing(void) { return NULL; }
static void resume_nothing(void *paused) { CHECK(!paused, "another token than pause gave"); }

static const wk_function_host host = {retain, release, read_object, new_number,    new_tensor,    call,
                                      lower,  NULL,    threads,     pause_nothing, resume_nothing};

/* clang-format off */
static const int64_t words[] = {
    1, 2,
    1, 0, 2, -1, /* a segment: */ 0, 0, -1, -1, -1, 0, 1,
        0, 0, 0, /* its parameter */
        1, 0, 0, 2, 1, 0, /* its call */
        1, 0, 2, 0, /* its results */
        0,
    1, 2, -1, 0, /* the host's call */
    2, 1, 3,
};
/* clang-format on */

static wk_status make(const int64_t *description, size_t count, wk_function **function) {
    void *objects[] = {new_object(true, 0)};
    wk_error error;
    wk_status status = wk_function_new(&host, &(wk_description){description, count, objects, 1, NULL, false},
                                       function, &error);
    release(objects[0]);
    return status;
}

static wk_status check_call(wk_function *function, int size) {
    object *x = new_object(false, size), *outputs[2];
    for (int i = 0; i < size; i++) x->data[i] = (float)i;
    wk_fault fault;
    wk_error error;
    wk_status status = wk_function_call(function, (void *[]){x}, (void **)outputs, &fault, &error);
    if (status != WK_OK) return status;
    CHECK(outputs[0]->size == size && outputs[1]->is_number && outputs[1]->size == 2 * size + 1, "size %d",
          size);
    for (int i = 0; i < size; i++) CHECK(outputs[0]->data[i] == (float)(size - 1 - i), "size %d", size);
    release(outputs[0]);
    release(outputs[1]);
    return WK_OK;
}

static void *call_every_size(void *function) {
    for (int size = 1; size <= LONGEST; size++) CHECK(check_call(function, size) == WK_OK, "size %d", size);
    return NULL;
}

static void test_the_host_lowers_only_where_a_guard_fails(void) {
    wk_function *function;
    CHECK(make(words, WK_COUNT_OF(words), &function) == WK_OK, "the description was refused");
    call_every_size(function);
    CHECK(lowerings == 2, "%d lowerings", lowerings);
    wk_function_free(function);
}

static void test_threads_share_a_function_while_the_cache_drops_its_programs(void) {
    wk_function *function;
    CHECK(make(words, WK_COUNT_OF(words), &function) == WK_OK, "the description was refused");
    wk_cache_reset(1);
    pthread_t others[3];
    for (int i = 0; i < 3; i++)
        CHECK(pthread_create(&others[i], NULL, call_every_size, function) == 0, "no thread");
    for (int i = 0; i < 3; i++) pthread_join(others[i], NULL);
    wk_cache_reset(WK_PROGRAM_CACHE_BYTES);
    wk_function_free(function);
}

static void test_each_allocation_may_fail(void) {
    for (int64_t count = 0;; count++) {
        wk_function *function;
        wk_cache_reset(0);
        wk_fail_allocation_after(count);
        if (make(words, WK_COUNT_OF(words), &function) == WK_OK) (void)check_call(function, 5);
        bool has_failed = !wk_fail_allocation_after(-1);
        CHECK(!function || check_call(function, 5) == WK_OK, "unusable after allocation %d failed",
              (int)count);
        wk_function_free(function);
        if (!has_failed) break;
    }
}

static void test_a_damaged_description_is_refused(void) {
    for (int at = 0; at < WK_COUNT_OF(words); at++) {
        int64_t damaged[WK_COUNT_OF(words)];
        wk_function *function;
        CHECK(make(words, (size_t)at, &function) == WK_BAD_ARGUMENT && !function, "cut at word %d", at);
        memcpy(damaged, words, sizeof words);
        damaged[at] = INT64_MIN;
        /* A result's second word is only true or false. */
        bool is_flag = at == 23 || at == 25;
        CHECK((make(damaged, WK_COUNT_OF(words), &function) == WK_OK) == is_flag, "word %d", at);
        wk_function_free(function);
    }
}

static void test_a_fault_has_its_text_element_and_size(void) {
    int64_t number = wk_fault_number(&(wk_fault_text){"IndexError", "{} of {size} %s {", false});
    CHECK(number == wk_fault_number(&(wk_fault_text){"IndexError", "{} of {size} %s {", false}),
          "two numbers");
    wk_error error;
    const char *kind = wk_fault_describe(wk_fault_text_of(number), number + 7 * WK_FAULT_TEXTS, -3, &error);
    CHECK(!strcmp(kind, "IndexError") && !strcmp(error.message, "-3 of 7 %s {"), "%s", error.message);
    number = wk_fault_number(&(wk_fault_text){"ValueError", "{}", true});
    const struct {
        double number;
        const char *text;
    } reals[] = {{0.1, "0.1"}, {-2, "-2.0"}, {1e300, "1e+300"}, {0.1f, "0.10000000149011612"}};
    for (int i = 0; i < WK_COUNT_OF(reals); i++) {
        wk_fault_describe(wk_fault_text_of(number), number, (wk_number){.real = reals[i].number}.integer,
                          &error);
        CHECK(!strcmp(error.message, reals[i].text), "%s", error.message);
    }
}

int main(void) {
    test_the_host_lowers_only_where_a_guard_fails();
    test_threads_share_a_function_while_the_cache_drops_its_programs();
    test_each_allocation_may_fail();
    test_a_damaged_description_is_refused();
    test_a_fault_has_its_text_element_and_size();
    wk_cache_reset(0);
    CHECK(live_objects == 0, "%d objects are left", live_objects);
    return 0;
}
