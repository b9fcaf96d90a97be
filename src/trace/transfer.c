/* Moving memory between the host and storages. */
#include "base/memory.h"
#include "base/numbers.h"
#include "runtime/pool.h"
#include "trace/state.h"
#include <string.h>

/* A ready value in new memory, which starts with `bytes` bytes of `data` and goes on with zeros. */
static wk_value *new_copy(wk_dtype dtype, const wk_shape *shape, const wk_map *layout, const void *data,
                          size_t bytes) {
    wk_memory memory = {.bytes = (size_t)(wk_shape_count(shape) * wk_dtype_size(dtype))};
    wk_value *value = wk_value_new(dtype, shape);
    if (value) memory.data = wk_pool_take(memory.bytes);
    if (!memory.data) {
        wk_value_release(value);
        return NULL;
    }
    if (memory.bytes >= WK_LONG_COPY_BYTES) wk_trace_pause_host();
    if (bytes > 0) memcpy(memory.data, data, bytes);
    memset((char *)memory.data + bytes, 0, memory.bytes - bytes);
    wk_value_give_memory(value, memory, layout);
    return value;
}

/* Gives a flat or unused storage a value that nothing else sees, with its bytes as this dtype and shape. */
static wk_status make_private(wk_storage *storage, wk_dtype dtype, const wk_shape *shape,
                              const wk_map *layout, wk_trace_error *error) {
    wk_value *old = storage->value;
    if (old && old->references == 1 &&
        (int64_t)old->memory.bytes == wk_shape_count(shape) * wk_dtype_size(dtype)) {
        wk_value_will_change(old);
        old->dtype = dtype;
        old->shape = *shape;
        storage->placement = old->layout = *layout;
        return WK_OK;
    }
    wk_value *copy =
        new_copy(dtype, shape, layout, old ? old->memory.data : NULL, old ? (size_t)storage->bytes : 0);
    if (!copy) return wk_trace_no_memory(error);
    wk_storage_set(storage, copy, &copy->layout);
    wk_value_release(copy);
    return WK_OK;
}

wk_status wk_storage_retype(wk_storage *storage, const wk_window *window, wk_trace_error *error) {
    wk_status status = wk_run_storages(&storage, 1, true, error);
    if (status != WK_OK) return status;
    wk_shape shape = {1, {wk_ceil_div(storage->bytes, wk_dtype_size(window->dtype))}};
    wk_map layout = {.strides = {1}};
    if (wk_window_covers(window, storage)) {
        shape = window->shape;
        layout = wk_window_map(window);
    }
    return make_private(storage, window->dtype, &shape, &layout, error);
}

wk_status wk_trace_copy_storage(wk_address destination, wk_address source, wk_trace_error *error) {
    wk_trace_enter();
    WK_TELL_WITNESS(other, "a whole storage is copied");
    wk_storage *to = wk_storage_at(destination, error), *from = wk_storage_at(source, error);
    wk_status status = to && from ? WK_OK : WK_BAD_ARGUMENT;
    if (status == WK_OK && to->bytes != from->bytes)
        status = wk_fail(&error->error, WK_BAD_ARGUMENT, "the storages differ in size");
    if (status == WK_OK && !wk_marks_inherit(to, from)) status = wk_trace_no_memory(error);
    if (status == WK_OK) wk_storage_set(to, from->value, &from->placement);
    wk_trace_leave();
    return status;
}

struct wk_loan {
    wk_chore ending;
    wk_value *value;
    bool is_writable_shard;
};

static void end_loan(wk_chore *chore) {
    wk_loan *loan = (wk_loan *)chore;
    loan->value->writable_loans -= loan->is_writable_shard;
    wk_value_release(loan->value);
    wk_free(loan);
}

void wk_loan_end(wk_loan *loan) { wk_chore_run_inside(&loan->ending); }

wk_status wk_loan_start(wk_value *value, bool is_writable_shard, wk_loan **loan, wk_trace_error *error) {
    *loan = wk_alloc(sizeof **loan);
    if (!*loan) return wk_trace_no_memory(error);
    **loan = (wk_loan){{.run = end_loan}, wk_value_retain(value), is_writable_shard};
    value->writable_loans += is_writable_shard;
    return WK_OK;
}

wk_status wk_storage_make_flat(wk_storage *storage, bool writable, wk_trace_error *error) {
    if (!storage->value) return wk_storage_retype(storage, &(wk_window){.dtype = WK_U8}, error);
    wk_status status = wk_run_storages(&storage, 1, true, error);
    const wk_value *value = storage->value;
    if (status != WK_OK || !writable) return status;
    return make_private(storage, value->dtype, &value->shape, &value->layout, error);
}

/* Computes the storage. If its value is split, `spare` takes its place, so that only a copy is gathered. */
static wk_status leave_split(wk_storage **storage, wk_storage *spare, wk_trace_error *error) {
    WK_TRY(wk_run_storages_aside(storage, 1, false, error));
    if (!(*storage)->value || (*storage)->value->sharding == WK_REPLICATED) return WK_OK;
    spare->bytes = (*storage)->bytes;
    wk_storage_set(spare, (*storage)->value, &(*storage)->placement);
    *storage = spare;
    return WK_OK;
}

wk_status wk_trace_lend(wk_address address, bool writable, wk_loan **loan, void **data, uint64_t *bytes,
                        wk_trace_error *error) {
    wk_trace_enter();
    WK_TELL_WITNESS(other, "PyTorch needs a tensor's memory, as for an op that falls back");
    wk_storage *storage = wk_storage_at(address, error), spare = {0};
    wk_status status = storage ? WK_OK : WK_BAD_ARGUMENT;
    if (storage && !writable && wk_storage_may_be_split(storage))
        status = leave_split(&storage, &spare, error);
    else if (storage)
        status = wk_run_storages_aside(&storage, 1, true, error);
    if (status == WK_OK) status = wk_storage_make_flat(storage, writable, error);
    if (status == WK_OK) {
        *data = storage->value->memory.data;
        *bytes = (uint64_t)storage->bytes;
        status = wk_loan_start(storage->value, false, loan, error);
    }
    wk_storage_set(&spare, NULL, &spare.placement);
    wk_trace_leave();
    return status;
}

/* Where the window's elements lie in the memory of its storage's ready value, if strides can say that. */
static bool find_in_memory(const wk_window *window, const wk_storage *storage, wk_map *layout) {
    const wk_value *value = storage->value;
    wk_map located;
    if (!value || value->dtype != window->dtype || value->sharding != WK_REPLICATED ||
        !wk_window_locate(window, storage, &located) ||
        !wk_map_compose(&window->shape, &located, &value->shape, &value->layout, layout))
        return false;
    for (int d = 0; d < window->shape.rank; d++)
        if (layout->strides[d] < 0) return false;
    return true;
}

wk_status wk_trace_peek(const wk_window *window, wk_loan **loan, void **data, wk_map *layout,
                        wk_trace_error *error) {
    wk_trace_enter();
    wk_storage *storage = wk_storage_under(window, error), spare = {0};
    wk_status status = storage ? leave_split(&storage, &spare, error) : WK_BAD_ARGUMENT;
    if (status == WK_OK && !find_in_memory(window, storage, layout)) {
        status = wk_storage_make_flat(storage, false, error);
        *layout = wk_window_map(window);
    }
    if (status == WK_OK) {
        *data = (char *)storage->value->memory.data + layout->offset * wk_dtype_size(window->dtype);
        layout->offset = 0;
        WK_TELL_WITNESS(read, window, *data, layout);
        status = wk_loan_start(storage->value, false, loan, error);
    }
    if (status != WK_OK) WK_TELL_WITNESS(other, "a read fails");
    wk_storage_set(&spare, NULL, &spare.placement);
    wk_trace_leave();
    return status;
}

typedef struct {
    wk_chore chore;
    void (*release)(void *context);
    void *context;
} borrowed;

static void give_back(wk_chore *chore) {
    ((borrowed *)chore)->release(((borrowed *)chore)->context);
    wk_free(chore);
}

/* Takes over `owner`, which is NULL if the data is to be copied. */
static wk_status fill(const wk_window *window, void *data, borrowed *owner, wk_trace_error *error) {
    wk_map map = wk_window_map(window);
    size_t bytes = (size_t)(wk_shape_count(&window->shape) * wk_dtype_size(window->dtype));
    wk_value *value = owner ? wk_value_new(window->dtype, &window->shape)
                            : new_copy(window->dtype, &window->shape, &map, data, bytes);
    if (!value) {
        if (owner) wk_chore_run_outside(&owner->chore);
        return wk_trace_no_memory(error);
    }
    if (owner) wk_value_give_memory(value, (wk_memory){data, bytes, &owner->chore}, &map);
    WK_TELL_WITNESS(fill, window, value);
    wk_status status = wk_window_write(window, value, error);
    wk_value_release(value);
    return status;
}

wk_status wk_trace_fill(const wk_window *window, void *data, void (*release)(void *context), void *context,
                        wk_trace_error *error) {
    borrowed *owner = NULL;
    if (release) {
        owner = wk_alloc(sizeof *owner);
        if (!owner) {
            release(context);
            return wk_trace_no_memory(error);
        }
        *owner = (borrowed){{.run = give_back}, release, context};
    }
    wk_trace_enter();
    wk_status status = fill(window, data, owner, error);
    wk_trace_leave();
    return status;
}
