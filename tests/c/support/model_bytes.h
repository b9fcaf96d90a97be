/* Loads a model from any bytes, and runs all of its functions. Programs that include this are linked with
 * --wrap for the two functions below, since a valid model may take any time and memory. */
#ifndef WK_TESTS_MODEL_BYTES_H
#define WK_TESTS_MODEL_BYTES_H

#include "base/error.h"
#include "model/checksum.h"
#include "model/model.h"
#include "runtime/pool.h"
#include "runtime/step.h"
#include "spmd/process.h"

#include "check.h"

enum { MOST_CALLS = 200, MOST_WORK = 1 << 18 };

static _Thread_local int calls_left = INT32_MAX;
/* Inputs hold small numbers, unless they are wild. */
static struct {
    int threads, second_size;
    bool is_wild;
} manner = {1, 5, false};

// NOLINTBEGIN(bugprone-reserved-identifier)
__typeof__(wk_function_call) __real_wk_function_call, __wrap_wk_function_call;
__typeof__(wk_process_compile) __real_wk_process_compile, __wrap_wk_process_compile;

wk_status __wrap_wk_function_call(wk_function *function, void *const *inputs, void **outputs, wk_fault *fault,
                                  wk_error *error) {
    if (--calls_left >= 0) return __real_wk_function_call(function, inputs, outputs, fault, error);
    for (int i = 0; i < wk_function_input_count(function); i++) wk_model_host.release(inputs[i]);
    return wk_fail(error, WK_NO_MEMORY, "the test has had enough of this loop");
}

static inline double estimate_work(const wk_graph *graph, const wk_node *node) {
    double elements = 1, window = 1;
    for (int axis = 0; axis < node->shape.rank; axis++)
        elements *= (double)wk_max(node->shape.sizes[axis], 1);
    if (node->op >= WK_OP_max_pool && node->op <= WK_OP_avg_pool_grad)
        window = (double)node->attributes[WK_POOL_KERNEL] * (double)node->attributes[WK_POOL_KERNEL + 1];
    else if (node->op == WK_OP_roi_align && node->attributes[2])
        window = (double)node->attributes[2] * (double)node->attributes[2];
    else if (node->op == WK_OP_roi_align) /* A huge box has a few samples for each pixel. */
        window = 4 * (double)wk_shape_count(&graph->nodes[node->operands[0]].shape);
    else if (node->op == WK_OP_roi_align_grad)
        window = (double)wk_shape_count(&graph->nodes[node->operands[0]].shape) *
                 (4 + (double)node->attributes[3] * (double)node->attributes[3]);
    else if (node->op >= WK_OP_matmul)
        window = (double)wk_shape_count(&graph->nodes[node->operands[node->operand_count > 1]].shape) / 512;
    return elements * (1 + window);
}

/* A transform's tables are made by the compile, and are as large as a line of its result. */
static inline bool has_long_transform(const wk_graph *graph) {
    for (const wk_node *node = graph->nodes; node < graph->nodes + graph->node_count; node++)
        if (node->op >= WK_OP_fft && node->op <= WK_OP_irfft && estimate_work(graph, node) > MOST_WORK)
            return true;
    return false;
}

/* A large graph is compiled, and not run. */
wk_status __wrap_wk_process_compile(const wk_graph *graph, const wk_sharding *inputs,
                                    const wk_sharding *outputs, const wk_settings *settings,
                                    wk_program **program, wk_error *error) {
    if (has_long_transform(graph))
        return wk_fail(error, WK_NO_MEMORY, "the test has no time for these tables");
    WK_TRY(__real_wk_process_compile(graph, inputs, outputs, settings, program, error));
    const wk_signature *ports = wk_program_signature(*program);
    double work = (double)wk_run_bytes(*program) / 256;
    for (int i = 0; i < ports->output_count; i++) work += (double)ports->outputs[i].bytes / 256;
    for (wk_id id = 0; id < graph->node_count; id++) work += estimate_work(graph, &graph->nodes[id]);
    if (work <= MOST_WORK) return WK_OK;
    wk_program_free(*program);
    *program = NULL;
    return wk_fail(error, WK_NO_MEMORY, "the test has no time for this program");
}
// NOLINTEND(bugprone-reserved-identifier)

static inline void read_container(wk_arena *arena, void *context) {
    wk_container *container = context;
    wk_read_container(container->code, container, arena);
}

/* Its strings and tensors' places are not kept. */
static inline bool find_parts(wk_bytes file, wk_container *container) {
    wk_arena arena = {0};
    container->code = file;
    wk_status status = wk_arena_try(&arena, read_container, container, NULL);
    wk_arena_free(&arena);
    return status == WK_OK;
}

static inline void mend_checksum(unsigned char *file, size_t size) {
    wk_container parts;
    if (!find_parts((wk_bytes){file, size}, &parts)) return;
    uint64_t sum = wk_checksum(file, size, parts.checksum_place, 1);
    memcpy(file + parts.checksum_place, &sum, sizeof sum);
}

static inline size_t bytes_of(const wk_array *array) {
    size_t bytes = (size_t)wk_dtype_size(array->dtype);
    for (int axis = 0; axis < array->rank; axis++) bytes *= (size_t)array->sizes[axis];
    return bytes;
}

/* With variable sizes as near to `wish` as they may be. A large array gets no data. */
static inline wk_array make_input(const wk_array_info *port, int64_t wish) {
    wk_array array = {port->dtype, port->rank, {0}, NULL};
    double count = 1;
    for (int axis = 0; axis < port->rank; axis++) {
        array.sizes[axis] = wk_min(wk_max(wish, port->sizes[axis].least), port->sizes[axis].most);
        count *= (double)array.sizes[axis];
    }
    if (count > MOST_WORK) return array;
    array.data = memset(malloc(bytes_of(&array)), 0, bytes_of(&array));
    for (int64_t i = 0; i < (int64_t)count; i++) {
        int64_t value =
            (int64_t)(wk_hash((uint64_t)i, (uint64_t)wish) >> 32) % (port->dtype == WK_BOOL ? 2 : 4);
        uint64_t bits =
            wk_hash((uint64_t)i, (uint64_t)manner.second_size) | (value == 1 ? 0xfff8ffc0fff8ffc0 : 0);
        size_t size = (size_t)wk_dtype_size(port->dtype);
        if (manner.is_wild && port->dtype != WK_BOOL && value < 2)
            memcpy((char *)array.data + (size_t)i * size, &bits, size);
        else if (port->dtype == WK_F32)
            ((float *)array.data)[i] = (float)value - 1.25f;
        else
            ((char *)array.data)[(size_t)i * size] = (char)value;
    }
    return array;
}

static inline wk_status run_function(const wk_model *model, wk_state *state, int function, int64_t wish,
                                     wk_error *error) {
    const wk_function_info *info = wk_model_function(model, function);
    CHECK(wk_model_find(model, info->name) >= 0, "%s is not found", info->name);
    wk_array *inputs = malloc(sizeof *inputs * (size_t)info->input_count),
             *outputs = malloc(sizeof *outputs * (size_t)info->output_count);
    for (int i = 0; i < info->input_count; i++) inputs[i] = make_input(&info->inputs[i], wish);
    calls_left = MOST_CALLS;
    wk_status status = wk_model_run(model, state, function, inputs, outputs, error);
    for (int i = 0; i < info->output_count; i++) {
        CHECK((status == WK_OK) == (outputs[i].data != NULL), "output %d, with the status %d", i, status);
        if (outputs[i].data) memset(outputs[i].data, 0, bytes_of(&outputs[i]));
        wk_array_free(&outputs[i]);
    }
    for (int i = 0; i < info->input_count; i++) free(inputs[i].data);
    free(inputs);
    free(outputs);
    return status;
}

static inline int receive_few(void *count, int64_t token) {
    (void)token;
    return ++*(int *)count >= 3;
}

/* The second prompt returns to the middle of what the session holds. */
static inline wk_status generate(const wk_model *model, wk_error *error) {
    wk_session *session;
    wk_status status = wk_session_new(model, &session, error);
    int64_t prompt[64];
    for (int turn = 0; status == WK_OK && turn < 2; turn++) {
        for (int i = 0; i < WK_COUNT_OF(prompt); i++) prompt[i] = (i + turn * (i > 2)) % 3;
        calls_left = MOST_CALLS;
        status = wk_session_generate(session, NULL, prompt, manner.second_size + turn, receive_few, &(int){0},
                                     error);
    }
    wk_session_free(session);
    return status;
}

/* Gives the first failure, which must have a message, and must not be the compiler's own. */
static inline wk_status load_and_run(const unsigned char *bytes, size_t size, wk_error *error) {
    size_t pooled = wk_pool_bytes_in_use();
    void *file;
    CHECK(posix_memalign(&file, WK_ALIGNMENT, size) == 0, "out of memory");
    wk_model *model;
    wk_state *state = NULL;
    wk_status status = wk_model_from_bytes((wk_bytes){memcpy(file, bytes, size), size}, false, manner.threads,
                                           &model, error);
    if (status == WK_OK) status = wk_state_new(model, &state, error);
    for (int call = 0; status == WK_OK && call < 2 * wk_min(wk_model_function_count(model), 4); call++)
        status = run_function(model, state, call / 2, call % 2 ? manner.second_size : 3, error);
    if (status == WK_OK && wk_model_generation(model)) status = generate(model, error);
    wk_state_free(state);
    wk_model_close(model);
    (free)(file); /* not the macro of guard_pages.h */
    CHECK(status == WK_OK || (error->status == status && *error->message), "status %d has no message",
          status);
    CHECK(status != WK_INTERNAL && status <= WK_BAD_FILE, "%s", error->message);
    CHECK(wk_pool_bytes_in_use() == pooled, "%zu bytes are lost", wk_pool_bytes_in_use() - pooled);
    return status;
}

#endif
