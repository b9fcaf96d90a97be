/* The public calls on models. */
#include "base/error.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "base/os.h"
#include "model/model.h"
#include "runtime/pool.h"
#include <errno.h>
#include <inttypes.h>
#include <string.h>

wk_status wk_model_open(const char *path, int threads, wk_model **model, wk_error *error) {
    if (!model) return wk_fail(error, WK_BAD_ARGUMENT, "wk_model_open: there is no place for the model");
    *model = NULL;
    if (!path) return wk_fail(error, WK_BAD_ARGUMENT, "wk_model_open: the path is NULL");
    if (threads < 0) return wk_fail(error, WK_BAD_ARGUMENT, "%d is no number of threads", threads);
    wk_bytes file;
    int code = wk_os_map_file(path, (const void **)&file.data, &file.size);
    if (code)
        return wk_fail(error, code == ENOMEM ? WK_NO_MEMORY : WK_BAD_FILE, "the file cannot be opened: %s",
                       code == ENODEV ? "it is a pipe or a device, which cannot be mapped" : strerror(code));
    wk_status status = wk_model_from_bytes(file, true, threads, model, error);
    if (status != WK_OK) wk_os_unmap((void *)file.data, file.size);
    return status;
}

void wk_model_close(wk_model *model) {
    if (!model) return;
    wk_arena_free(&model->arena);
    if (model->is_mapped) wk_os_unmap((void *)model->file.data, model->file.size);
    wk_free(model);
}

int wk_model_function_count(const wk_model *model) { return model ? model->entry_count : 0; }

const wk_function_info *wk_model_function(const wk_model *model, int function) {
    return function >= 0 && function < wk_model_function_count(model) ? &model->entries[function].info : NULL;
}

int wk_model_find(const wk_model *model, const char *name) {
    for (int function = name ? wk_model_function_count(model) : 0; function-- > 0;)
        if (strcmp(model->entries[function].info.name, name) == 0) return function;
    return -1;
}

/* State */

struct wk_state {
    const wk_model *model;
    atomic_bool is_busy;
    int count;
    wk_object arrays[];
};

wk_status wk_state_new(const wk_model *model, wk_state **state, wk_error *error) {
    if (state) *state = NULL;
    if (!model || !state) return wk_fail(error, WK_BAD_ARGUMENT, "wk_state_new: an argument is NULL");
    wk_state *self = *state = wk_alloc(sizeof *self + sizeof(wk_object) * (size_t)model->state_count);
    for (; self && self->count < model->state_count; self->count++) {
        const wk_object *initial = &model->initial_states[self->count];
        wk_object *array = &self->arrays[self->count];
        *array = wk_dense_array(initial->dtype, &initial->shape, wk_pool_take(wk_array_bytes(initial)));
        if (!array->data) break;
        array->is_state = true;
        memcpy(array->data, initial->data, wk_array_bytes(initial));
    }
    if (self && self->count == model->state_count) return self->model = model, WK_OK;
    wk_state_free(self);
    *state = NULL;
    return wk_fail(error, WK_NO_MEMORY, "out of memory for a model's state");
}

void wk_state_free(wk_state *state) {
    for (int i = 0; state && i < state->count; i++)
        wk_pool_give(state->arrays[i].data, wk_array_bytes(&state->arrays[i]));
    wk_free(state);
}

static wk_array public_form(const wk_object *object) {
    wk_array array = {object->dtype, object->shape.rank, {0}, object->data};
    memcpy(array.sizes, object->shape.sizes, sizeof *array.sizes * (size_t)array.rank);
    return array;
}

const char *wk_state_array(wk_state *state, int index, wk_array *array) {
    if (!state || index < 0 || index >= state->count) return NULL;
    if (array) *array = public_form(&state->arrays[index]);
    return state->model->state_names[index];
}

/* Running */

void wk_array_free(wk_array *array) {
    if (!array || !array->data) return;
    size_t bytes = (size_t)wk_dtype_size(array->dtype);
    for (int axis = 0; axis < array->rank; axis++) bytes *= (size_t)array->sizes[axis];
    wk_pool_give(array->data, bytes);
    array->data = NULL;
}

static wk_status check_size(const wk_array_info *port, int axis, int64_t size, wk_error *error) {
    const wk_size_info *range = &port->sizes[axis];
    if (range->least <= size && size <= range->most) return WK_OK;
    if (range->least == range->most)
        return wk_fail(error, WK_BAD_SHAPE,
                       "dimension %d of the input '%s' must be %" PRId64 ", not %" PRId64
                       "; `dynamic_shapes` makes a size variable at export",
                       axis, port->name, range->least, size);
    return wk_fail(error, WK_BAD_SHAPE,
                   "dimension %d of the input '%s' must be at %s %" PRId64 ", not %" PRId64, axis, port->name,
                   size < range->least ? "least" : "most", size < range->least ? range->least : range->most,
                   size);
}

static wk_status read_input(const wk_array_info *port, const wk_array *array, wk_object *object,
                            wk_error *error) {
    if (array->dtype != port->dtype)
        return wk_fail(
            error, WK_BAD_DTYPE, "the input '%s' must be %s, not %s", port->name, wk_dtype_name(port->dtype),
            (unsigned)array->dtype < WK_DTYPE_COUNT ? wk_dtype_name(array->dtype) : "an unknown type");
    if (array->rank != port->rank)
        return wk_fail(error, WK_BAD_SHAPE, "the input '%s' must have %d dimensions, not %d", port->name,
                       port->rank, array->rank);
    wk_shape shape = {.rank = array->rank};
    int64_t count = 1;
    for (int axis = 0; axis < shape.rank; axis++) {
        WK_TRY(check_size(port, axis, shape.sizes[axis] = array->sizes[axis], error));
        if (__builtin_mul_overflow(count, wk_max(shape.sizes[axis], 1), &count) || count >> 48)
            return wk_fail(error, WK_BAD_SHAPE, "the input '%s' has too many elements", port->name);
    }
    *object = wk_dense_array(array->dtype, &shape, array->data);
    if (wk_array_bytes(object) &&
        (!array->data || (uintptr_t)array->data % (size_t)wk_dtype_size(array->dtype)))
        return wk_fail(error, WK_BAD_ARGUMENT, "the data of the input '%s' is NULL or misaligned",
                       port->name);
    return WK_OK;
}

/* Takes the memory from the results, which are new arrays. */
static wk_status hand_over(const wk_function_info *info, wk_object *const *results, wk_array *outputs,
                           wk_error *error) {
    for (int i = 0; i < info->output_count; i++) {
        wk_object *result = results[i];
        if (!wk_is_dense_array(result) || !result->is_counted || !result->data ||
            result->pool_bytes != wk_array_bytes(result) || result->dtype != info->outputs[i].dtype ||
            result->shape.rank != info->outputs[i].rank) {
            while (i > 0) wk_array_free(&outputs[--i]);
            return wk_fail(error, WK_BAD_FILE,
                           "the model is invalid: a result is not the new array that it declares");
        }
        outputs[i] = public_form(result);
        result->data = NULL;
    }
    return WK_OK;
}

/* `objects` has room for each input, and `pointers` for the states, the inputs and the results. */
static wk_status run_entry(const wk_model *model, const wk_entry *entry, wk_state *state,
                           const wk_array *inputs, wk_array *outputs, wk_object *objects, const char **kind,
                           wk_error *error) {
    const wk_function_info *info = &entry->info;
    wk_object **arguments = (wk_object **)(objects + info->input_count), **next = arguments;
    for (int i = 0; i < entry->state_count; i++) *next++ = &state->arrays[entry->states[i]];
    for (int i = 0; i < info->input_count; i++)
        WK_TRY(read_input(&info->inputs[i], &inputs[i], *next++ = &objects[i], error));
    WK_TRY(wk_call_stored(model, model->threads, entry->function, arguments, next, kind, error));
    wk_status status = hand_over(info, next, outputs, error);
    for (int i = 0; i < info->output_count; i++) wk_model_host.release(next[i]);
    return status;
}

wk_status wk_model_call(const wk_model *model, wk_state *state, int function, const wk_array *inputs,
                        wk_array *outputs, const char **kind, wk_error *error) {
    const wk_function_info *info = wk_model_function(model, function);
    if (!info) return wk_fail(error, WK_BAD_ARGUMENT, "the model has no function %d", function);
    const wk_entry *entry = &model->entries[function];
    if ((!inputs && info->input_count) || (!outputs && info->output_count))
        return wk_fail(error, WK_BAD_ARGUMENT, "the inputs or the outputs of '%s' are NULL", info->name);
    for (int i = 0; i < info->output_count; i++) outputs[i] = (wk_array){0};
    if (entry->state_count && (!state || state->model != model))
        return wk_fail(error, WK_BAD_ARGUMENT, "'%s' needs a state that wk_state_new made for this model",
                       info->name);
    if (entry->state_count && atomic_exchange(&state->is_busy, true))
        return wk_fail(error, WK_BAD_ARGUMENT,
                       "another thread is running with this state; give each thread its own");
    size_t pointers = (size_t)entry->state_count + (size_t)info->input_count + (size_t)info->output_count;
    wk_object *objects =
        wk_alloc(sizeof *objects * (size_t)info->input_count + sizeof(wk_object *) * pointers);
    wk_status status = objects ? run_entry(model, entry, state, inputs, outputs, objects, kind, error)
                               : wk_fail(error, WK_NO_MEMORY, "out of memory while running a model");
    wk_free(objects);
    if (entry->state_count) state->is_busy = false;
    return status;
}

wk_status wk_model_run(const wk_model *model, wk_state *state, int function, const wk_array *inputs,
                       wk_array *outputs, wk_error *error) {
    const char *kind;
    return wk_model_call(model, state, function, inputs, outputs, &kind, error);
}
