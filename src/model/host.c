/* The host of a loaded model's functions: its objects, and the run on each thread. */
#include "model/host.h"
#include "base/error.h"
#include "base/memory.h"
#include "runtime/pool.h"

/* Of the run on this thread. */
static _Thread_local struct {
    const wk_model *model;
    int threads;
    const char *kind;
    wk_error error;
} run;

bool wk_host_fail(wk_status status, const char *message) {
    wk_fail(&run.error, status, "%s", message);
    return false;
}

bool wk_host_refuse(const char *what) {
    wk_fail(&run.error, WK_BAD_FILE, "the model is invalid: %s", what);
    return false;
}

void *wk_host_no_memory(void) {
    wk_host_fail(WK_NO_MEMORY, "out of memory while running a model");
    return NULL;
}

/* Objects */

void wk_object_retain(void *pointer) {
    wk_object *object = pointer;
    if (object->is_counted) object->references++;
}

void wk_object_release(void *pointer) {
    wk_object *object = pointer;
    if (!object || !object->is_counted || --object->references > 0) return;
    if (object->kind == WK_AN_ARRAY && object->data) wk_pool_give(object->data, object->pool_bytes);
    wk_free(object);
}

static wk_object *counted(wk_object contents) {
    wk_object *object = wk_alloc(sizeof *object);
    if (!object) return wk_host_no_memory();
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

wk_object *wk_new_array(wk_object form, size_t bytes) {
    wk_object *array = counted(form);
    if (!array) return NULL;
    array->data = wk_pool_take(array->pool_bytes = bytes);
    if (array->data) return array;
    wk_object_release(array);
    return wk_host_no_memory();
}

static void *new_tensor(const wk_port *port, const int64_t *strides, void **data) {
    (void)strides; /* which are the port's, but for dimensions of size 1 */
    wk_object *array = wk_new_array(
        (wk_object){WK_AN_ARRAY, .dtype = port->dtype, .shape = port->shape, .layout = port->layout},
        port->bytes);
    *data = array ? array->data : NULL;
    return array;
}

void *wk_new_number(wk_dtype dtype, wk_number number) {
    if (dtype != WK_BOOL && dtype != WK_I64 && dtype != WK_F64)
        return wk_host_refuse("a number's type is invalid"), NULL;
    if (dtype == WK_BOOL) number.integer = number.integer != 0;
    return counted((wk_object){WK_A_NUMBER, .dtype = dtype, .number = number});
}

static bool read_object(void **pointer, bool is_written, void *weights, wk_host_value *value) {
    const wk_object *object = *pointer;
    if (object->kind > WK_A_NUMBER || (is_written && !object->is_state))
        return wk_host_refuse("a program reads what is no array, or writes what is no state");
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
    if (lowerer->kind != WK_A_LOWERER || call >= lowerer->call_count)
        return wk_host_refuse("a call has no graphs");
    const wk_stored_call *stored = &lowerer->calls[call];
    if (attempt < stored->kind->count) wk_symbolic_retain(*symbolic = stored->kind->graphs[attempt]);
    return *symbolic || wk_host_fail(WK_BAD_SHAPE, stored->failure);
}

/* Calls */

static const wk_fault_text *text_of(int64_t tag) {
    if (run.model->is_live) return wk_fault_text_of(tag);
    return tag % WK_FAULT_TEXTS < run.model->fault_count ? &run.model->faults[tag % WK_FAULT_TEXTS] : NULL;
}

bool wk_host_call_function(wk_function *function, wk_object *const *inputs, wk_object **outputs) {
    wk_fault fault;
    wk_error error;
    for (int i = 0; i < wk_function_input_count(function); i++) wk_object_retain(inputs[i]);
    wk_status status = wk_function_call(function, (void *const *)inputs, (void **)outputs, &fault, &error);
    const wk_fault_text *text = status == WK_BAD_VALUE && fault.tag >= 0 ? text_of(fault.tag) : NULL;
    if (text) run.kind = wk_fault_describe(text, fault.tag, fault.value, &error);
    if (status != WK_OK && status != WK_HOST_FAILED) run.error = error;
    return status == WK_OK;
}

static void *delegate(void *callee, wk_assembly *assembly) {
    (void)callee, (void)assembly;
    return wk_host_refuse("a segment has a delegate"), NULL;
}

static int threads(void) { return run.threads; }
static void *pause_nothing(void) { return NULL; }
static void resume_nothing(void *paused) { (void)paused; }

const wk_function_host wk_model_host = {wk_object_retain, wk_object_release, read_object,   wk_new_number,
                                        new_tensor,       wk_call_builtin,   lower,         delegate,
                                        threads,          pause_nothing,     resume_nothing};

wk_status wk_call_stored(const wk_model *model, int thread_count, wk_function *function,
                         wk_object *const *inputs, wk_object **outputs, const char **kind, wk_error *error) {
    run.model = model;
    run.threads = thread_count;
    run.kind = NULL;
    if (wk_host_call_function(function, inputs, outputs)) return WK_OK;
    *kind = run.kind;
    return wk_fail(error, run.error.status, "%s", run.error.message);
}
