/* The host of a loaded model's functions: its arrays and numbers, and the few things that it can call. */
#include "base/error.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "base/os.h"
#include "function/faults.h"
#include "model/model.h"
#include "runtime/pool.h"
#include <string.h>

/* A fuzzer must not wait for a loop that a file makes endless. */
#ifdef WK_FUZZER
#define WK_MOST_TURNS 64
#else
#define WK_MOST_TURNS INT64_MAX
#endif

wk_object wk_builtins[WK_BUILTIN_COUNT] = {
    {WK_A_BUILTIN, .builtin = WK_NOTHING},    {WK_A_BUILTIN, .builtin = WK_ITEM},
    {WK_A_BUILTIN, .builtin = WK_SEED},       {WK_A_BUILTIN, .builtin = WK_COND},
    {WK_A_BUILTIN, .builtin = WK_WHILE_LOOP}, {WK_A_BUILTIN, .builtin = WK_SCAN},
};

/* Of the run on this thread. */
static _Thread_local struct {
    int threads;
    const char *kind;
    wk_error error;
} run;

static bool misused(const char *what) {
    wk_fail(&run.error, WK_BAD_FILE, "the model is invalid: %s", what);
    return false;
}

static void *no_memory(void) {
    wk_fail(&run.error, WK_NO_MEMORY, "out of memory while running a model");
    return NULL;
}

/* Objects */

static void retain(void *pointer) {
    wk_object *object = pointer;
    if (object->is_counted) object->references++;
}

static void release(void *pointer) {
    wk_object *object = pointer;
    if (!object || !object->is_counted || --object->references > 0) return;
    if (object->kind == WK_AN_ARRAY && object->data) wk_pool_give(object->data, object->pool_bytes);
    wk_free(object);
}

static wk_object *counted(wk_object contents) {
    wk_object *object = wk_alloc(sizeof *object);
    if (!object) return no_memory();
    *object = contents;
    object->is_counted = true;
    object->references = 1;
    return object;
}

wk_object wk_dense_array(wk_dtype dtype, const wk_shape *shape, void *data) {
    return (wk_object){WK_AN_ARRAY, .dtype = dtype, .shape = *shape, .layout = wk_map_row_major(shape),
                       .data = data};
}

size_t wk_array_bytes(const wk_object *array) {
    return (size_t)(wk_shape_count(&array->shape) * wk_dtype_size(array->dtype));
}

bool wk_is_dense_array(const wk_object *object) {
    if (object->kind != WK_AN_ARRAY) return false;
    wk_map dense = wk_map_row_major(&object->shape);
    return wk_array_bytes(object) == 0 || wk_map_equal(&object->shape, &object->layout, &dense);
}

/* `bytes` of new memory, for an array that is otherwise like `form`. */
static wk_object *new_array(wk_object form, size_t bytes) {
    wk_object *array = counted(form);
    if (!array) return NULL;
    array->data = wk_pool_take(array->pool_bytes = bytes);
    if (array->data) return array;
    release(array);
    return no_memory();
}

static void *new_tensor(const wk_port *port, const int64_t *strides, void **data) {
    (void)strides; /* which are the port's, but for dimensions of size 1 */
    wk_object *array = new_array(
        (wk_object){WK_AN_ARRAY, .dtype = port->dtype, .shape = port->shape, .layout = port->layout},
        port->bytes);
    *data = array ? array->data : NULL;
    return array;
}

static void *new_number(wk_dtype dtype, wk_number number) {
    if (dtype != WK_BOOL && dtype != WK_I64 && dtype != WK_F64)
        return misused("a number's type is invalid"), NULL;
    if (dtype == WK_BOOL) number.integer = number.integer != 0;
    return counted((wk_object){WK_A_NUMBER, .dtype = dtype, .number = number});
}

static bool read_object(void **pointer, bool is_written, void *weights, wk_host_value *value) {
    const wk_object *object = *pointer;
    if (object->kind > WK_A_NUMBER || (is_written && !object->is_state))
        return misused("a program reads what is no array, or writes what is no state");
    *value = (wk_host_value){object->kind == WK_A_NUMBER,
                             object->dtype,
                             object->number,
                             object->shape.rank,
                             object->shape.sizes,
                             object->layout.strides,
                             {object->data, weights ? object->handle : NULL},
                             NULL};
    return true;
}

static bool lower(void *pointer, int call, int attempt, const wk_graph *graph, const wk_terms *terms,
                  wk_symbolic_graph **symbolic, void **callee) {
    (void)graph, (void)terms, (void)callee;
    const wk_object *lowerer = pointer;
    if (lowerer->kind != WK_A_LOWERER || call >= lowerer->call_count) return misused("a call has no graphs");
    const wk_stored_call *stored = &lowerer->calls[call];
    if (attempt < stored->kind->count) wk_symbolic_retain(*symbolic = stored->kind->graphs[attempt]);
    return *symbolic || wk_fail(&run.error, WK_BAD_SHAPE, "%s", stored->failure) == WK_OK;
}

/* Calls. Each function leaves the results that it has made, also on failure, in places that were NULL. */

static bool call_function(wk_function *function, wk_object *const *inputs, wk_object **outputs) {
    wk_fault fault;
    wk_error error;
    for (int i = 0; i < wk_function_input_count(function); i++) retain(inputs[i]);
    wk_status status = wk_function_call(function, (void *const *)inputs, (void **)outputs, &fault, &error);
    if (status == WK_BAD_VALUE && fault.tag >= 0)
        run.kind = wk_fault_describe(fault.tag, fault.value, &error);
    if (status != WK_OK && status != WK_HOST_FAILED) run.error = error;
    return status == WK_OK;
}

static bool call_body(const wk_object *body, wk_object *const *inputs, int count, wk_object **outputs,
                      int output_count) {
    if (body->kind != WK_A_FUNCTION || wk_function_input_count(body->function) != count ||
        wk_function_output_count(body->function) != output_count)
        return misused("control flow has a body that does not fit");
    /* A body is no argument, so calls nest no deeper than the file's functions do. */
    for (int i = 0; i < count; i++)
        if (inputs[i]->kind > WK_A_NUMBER) return misused("a body's input is no array or number");
    if (!call_function(body->function, inputs, outputs)) return false;
    for (int i = 0; i < output_count; i++)
        if (outputs[i]->kind > WK_A_NUMBER) return misused("a body's result is no array or number");
    return true;
}

/* Of a number, or of an array of one bool, i64 or f64. */
static bool read_scalar(const wk_object *object, wk_number *number) {
    if (object->kind == WK_A_NUMBER) return *number = object->number, true;
    if (object->kind != WK_AN_ARRAY || wk_shape_count(&object->shape) != 1)
        return misused("an array is no scalar");
    number->integer = 0;
    memcpy(number, object->data, (size_t)wk_dtype_size(object->dtype));
    return true;
}

static void replace(wk_object **old, wk_object **replacements, int count) {
    for (int i = 0; i < count; i++) {
        release(old[i]);
        old[i] = replacements[i];
        replacements[i] = NULL;
    }
}

/* `inputs` start with the carried values, and `spare` has room for as many as the body gives. */
typedef struct {
    wk_object **inputs, **spare, **results;
    int input_count, result_count;
} loop;

static bool repeat(const wk_object *condition, const wk_object *body, const loop *self) {
    if (self->result_count > self->input_count) return misused("a loop carries more than it takes");
    for (int64_t turn = 0; turn < WK_MOST_TURNS; turn++) {
        wk_number goes_on;
        if (!call_body(condition, self->inputs, self->input_count, self->spare, 1) ||
            !read_scalar(*self->spare, &goes_on))
            return false;
        replace(self->spare, &(wk_object *){NULL}, 1);
        if (!goes_on.integer) return replace(self->results, self->inputs, self->result_count), true;
        if (!call_body(body, self->inputs, self->input_count, self->spare, self->result_count)) return false;
        replace(self->inputs, self->spare, self->result_count);
    }
    return misused("a loop does not end");
}

static wk_object *copy_of_row(const wk_object *array, int64_t row) {
    wk_shape shape = {.rank = array->shape.rank - 1};
    memcpy(shape.sizes, array->shape.sizes + 1, sizeof *shape.sizes * (size_t)shape.rank);
    wk_object form = wk_dense_array(array->dtype, &shape, NULL),
              *copy = new_array(form, wk_array_bytes(&form));
    if (copy && copy->pool_bytes)
        memcpy(copy->data, (char *)array->data + (size_t)row * copy->pool_bytes, copy->pool_bytes);
    return copy;
}

static bool stack(wk_object **whole, int64_t rows, int64_t row, const wk_object *part) {
    if (!wk_is_dense_array(part) || part->shape.rank == WK_MAX_RANK)
        return misused("a scan's result cannot be stacked");
    wk_shape shape = {part->shape.rank + 1, {rows}};
    memcpy(shape.sizes + 1, part->shape.sizes, sizeof *shape.sizes * (size_t)part->shape.rank);
    int64_t count = rows;
    for (int axis = 1; axis < shape.rank; axis++)
        if (__builtin_mul_overflow(count, wk_max(shape.sizes[axis], 1), &count) || count >> 48)
            return no_memory();
    size_t bytes = wk_array_bytes(part);
    if (!*whole && !(*whole = new_array(wk_dense_array(part->dtype, &shape, NULL), bytes * (size_t)rows)))
        return false;
    if ((*whole)->dtype != part->dtype || !wk_shape_equal(&(*whole)->shape, &shape))
        return misused("a scan's results differ in shape");
    if (bytes) memcpy((char *)(*whole)->data + (size_t)row * bytes, part->data, bytes);
    return true;
}

/* The arrays to scan follow the carried values, in `given` as among the loop's inputs. */
static bool scan(const wk_object *body, int64_t carried, int64_t scanned, wk_object *const *given,
                 const loop *self) {
    if (carried < 0 || carried > self->result_count || scanned < 1 || scanned > self->input_count - carried)
        return misused("a scan's counts do not fit");
    for (int64_t i = carried; i < carried + scanned; i++)
        if (!wk_is_dense_array(given[i]) || given[i]->shape.rank == 0 ||
            given[i]->shape.sizes[0] != given[carried]->shape.sizes[0])
            return misused("a scan's arrays do not fit");
    int64_t rows = given[carried]->shape.sizes[0];
    if (rows == 0 || rows > WK_MOST_TURNS)
        return wk_fail(&run.error, WK_BAD_SHAPE, "a scan or a map has no rows") == WK_OK;
    for (int64_t row = 0; row < rows; row++) {
        for (int64_t i = carried; i < carried + scanned; i++) {
            replace(&self->inputs[i], &(wk_object *){copy_of_row(given[i], row)}, 1);
            if (!self->inputs[i]) return false;
        }
        if (!call_body(body, self->inputs, self->input_count, self->spare, self->result_count)) return false;
        replace(self->inputs, self->spare, (int)carried);
        for (int64_t i = carried; i < self->result_count; i++) {
            if (!stack(&self->results[i], rows, row, self->spare[i])) return false;
            replace(&self->spare[i], &(wk_object *){NULL}, 1);
        }
    }
    replace(self->results, self->inputs, (int)carried);
    return true;
}

/* while_loop(condition, body, inputs...) or scan(body, carried count, scanned count, inputs...) */
static bool run_loop(wk_builtin builtin, wk_object *const *arguments, int count, wk_object **results,
                     int result_count) {
    int first = builtin == WK_SCAN ? 3 : 2, total = count - first + result_count + 1;
    wk_object **room = (wk_object **)wk_alloc_array((size_t)total, sizeof *room);
    if (!room) return no_memory();
    const loop self = {room, room + count - first, results, count - first, result_count};
    for (int i = first; i < count; i++) retain(room[i - first] = arguments[i]);
    wk_number carried, scanned;
    bool has_run = builtin == WK_WHILE_LOOP
                       ? repeat(arguments[0], arguments[1], &self)
                       : read_scalar(arguments[1], &carried) && read_scalar(arguments[2], &scanned) &&
                             scan(arguments[0], carried.integer, scanned.integer, arguments + first, &self);
    for (int i = 0; i < total; i++) release(room[i]);
    wk_free((void *)room);
    return has_run;
}

static bool call(void *pointer, void *const *given, int count, void **results, int result_count) {
    static _Atomic uint64_t seeds;
    const wk_object *callee = pointer;
    wk_object *const *arguments = (wk_object *const *)given;
    wk_builtin builtin = callee->kind == WK_A_BUILTIN ? callee->builtin : WK_NOTHING;
    wk_number number;
    if (builtin == WK_SEED && result_count == -1) {
        number.integer = (int64_t)wk_hash((uint64_t)wk_os_nanoseconds(), ++seeds);
        wk_object *seed = *results = new_array(wk_dense_array(WK_I64, &(wk_shape){0}, NULL), sizeof number);
        return seed && memcpy(seed->data, &number, sizeof number);
    }
    if (builtin == WK_ITEM && count == 1 && result_count == -1)
        return read_scalar(arguments[0], &number) && (*results = new_number(arguments[0]->dtype, number));
    if (builtin == WK_COND && count >= 3 && result_count >= 0)
        return read_scalar(arguments[0], &number) &&
               call_body(arguments[number.integer ? 1 : 2], arguments + 3, count - 3, (wk_object **)results,
                         result_count);
    if (builtin >= WK_WHILE_LOOP && count >= 3 && result_count >= 0)
        return run_loop(builtin, arguments, count, (wk_object **)results, result_count);
    return misused("a call has no callee, or other arguments than its callee takes");
}

static void *delegate(void *callee, wk_assembly *assembly) {
    (void)callee, (void)assembly;
    return misused("a segment has a delegate"), NULL;
}

static int threads(void) { return run.threads; }
static void *pause_nothing(void) { return NULL; }
static void resume_nothing(void *paused) { (void)paused; }

const wk_function_host wk_model_host = {retain, release,  read_object, new_number,    new_tensor,    call,
                                        lower,  delegate, threads,     pause_nothing, resume_nothing};

wk_status wk_call_stored(wk_function *function, wk_object *const *inputs, wk_object **outputs,
                         int thread_count, const char **kind, wk_error *error) {
    run.threads = thread_count;
    run.kind = NULL;
    if (call_function(function, inputs, outputs)) return WK_OK;
    *kind = run.kind;
    return wk_fail(error, run.error.status, "%s", run.error.message);
}
