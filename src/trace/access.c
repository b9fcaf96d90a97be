/* Reading and writing a storage through a window. The storage's value keeps the shape that it was written
 * with; a window of another geometry reads by a view record and writes by an update record. */
#include "base/numbers.h"
#include "trace/state.h"

bool wk_window_covers(const wk_window *window, const wk_storage *storage) {
    wk_map map = wk_window_map(window);
    return wk_shape_count(&window->shape) * wk_dtype_size(window->dtype) == storage->bytes &&
           wk_map_is_dense(&window->shape, &map);
}

/* The view of a storage's value whose row-major order is the order of addresses. */
static void address_order(const wk_storage *storage, wk_shape *shape, wk_map *map) {
    const wk_shape *own = &storage->value->shape;
    const int64_t *placed = storage->placement.strides;
    wk_map row_major = wk_map_row_major(own);
    *shape = (wk_shape){0};
    *map = (wk_map){0};
    for (int d = 0; d < own->rank; d++) {
        if (own->sizes[d] == 1) continue;
        int place = 0;
        for (int other = 0; other < own->rank; other++)
            place += own->sizes[other] != 1 && placed[other] > placed[d];
        shape->sizes[place] = own->sizes[d];
        map->strides[place] = row_major.strides[d];
        shape->rank++;
    }
}

static wk_value *record_address_order(const wk_storage *storage) {
    wk_shape shape;
    wk_map map;
    address_order(storage, &shape, &map);
    return wk_record_view(storage->value, &shape, &map);
}

bool wk_window_locate(const wk_window *window, const wk_storage *storage, wk_map *map) {
    wk_shape ordered;
    wk_map to_value, to_storage = wk_window_map(window);
    address_order(storage, &ordered, &to_value);
    return wk_map_compose(&window->shape, &to_storage, &ordered, &to_value, map);
}

/* Takes over the reference to a value in the order of addresses, which may be NULL for want of memory. */
static wk_status set_in_address_order(wk_storage *storage, wk_value *value, wk_trace_error *error) {
    if (!value) return wk_trace_no_memory(error);
    wk_map placement = wk_map_row_major(&value->shape);
    bool is_set = wk_storage_write(storage, value, &placement);
    wk_value_release(value);
    return is_set ? WK_OK : wk_trace_no_memory(error);
}

/* Nothing is built on another thread's pending write, which a failure of that thread's may yet undo. */
static bool has_foreign_write(const wk_storage *storage) {
    const wk_record *record = storage->value->record;
    return record && record->undos && record->thread != wk_trace_thread() &&
           wk_undo_of(storage, storage->value);
}

wk_status wk_storage_prepare(wk_storage *storage, const wk_window *window, wk_trace_error *error) {
    if (!storage->value) {
        wk_shape flat = {1, {wk_ceil_div(storage->bytes, wk_dtype_size(window->dtype))}};
        return set_in_address_order(storage, wk_record_zeros(window->dtype, &flat), error);
    }
    if (has_foreign_write(storage)) WK_TRY(wk_run_storages(&storage, 1, false, error));
    if (storage->value->dtype != window->dtype) return wk_storage_retype(storage, window, error);
    return wk_value_check(storage->value, error);
}

bool wk_window_is_value(const wk_window *window, const wk_storage *storage) {
    wk_map map = wk_window_map(window);
    return window->dtype == storage->value->dtype && wk_shape_equal(&window->shape, &storage->value->shape) &&
           wk_map_equal(&window->shape, &map, &storage->placement);
}

wk_value *wk_storage_read(const wk_storage *storage, const wk_window *window) {
    if (wk_window_is_value(window, storage)) return wk_value_retain(storage->value);
    wk_map map = wk_window_map(window), located;
    if (wk_window_locate(window, storage, &located))
        return wk_record_view(storage->value, &window->shape, &located);
    wk_value *ordered = record_address_order(storage);
    wk_value *value = ordered ? wk_record_view(ordered, &window->shape, &map) : NULL;
    wk_value_release(ordered);
    return value;
}

wk_status wk_window_read(const wk_window *window, wk_value **value, wk_trace_error *error) {
    if (wk_shape_count(&window->shape) == 0) {
        *value = wk_record_zeros(window->dtype, &window->shape);
    } else {
        wk_storage *storage = wk_storage_under(window, error);
        wk_status status = storage ? wk_storage_prepare(storage, window, error) : WK_BAD_ARGUMENT;
        if (status == WK_OK && storage->marks) status = wk_marks_enforce(storage, error);
        if (status != WK_OK) return status;
        *value = wk_storage_read(storage, window);
        if (storage->marks) *value = wk_marks_apply(storage, window, *value);
    }
    return *value ? WK_OK : wk_trace_no_memory(error);
}

/* A call on lists has thousands of operands and as many writes, so it must not search for each. */
static bool is_operand(const wk_value *value, const wk_record *record) {
    for (int i = 0; value->last_reader > record->serial && i < record->operand_count; i++)
        if (record->operands[i] == value) return true;
    return value->last_reader == record->serial;
}

bool wk_storage_succeed(wk_storage *storage, wk_value *value, const wk_map *placement) {
    wk_value *old = storage->value;
    const wk_record *record = value->record;
    if (old && record && value->holders == 0 && !value->previous && old->dtype == value->dtype &&
        wk_shape_equal(&old->shape, &value->shape) &&
        wk_map_equal(&old->shape, &storage->placement, placement) && is_operand(old, record))
        value->previous = old;
    return wk_storage_write(storage, value, placement);
}

static wk_status write_part(const wk_window *window, wk_storage *storage, wk_value *value,
                            wk_trace_error *error) {
    wk_status status = wk_storage_prepare(storage, window, error);
    if (status != WK_OK) return status;
    wk_map map;
    if (!wk_window_locate(window, storage, &map) || !wk_map_is_injective(&window->shape, &map)) {
        map = wk_window_map(window);
        status = set_in_address_order(storage, record_address_order(storage), error);
        if (status != WK_OK) return status;
    }
    wk_value *updated = wk_record_update(storage->value, value, &map);
    bool is_set = updated && wk_storage_succeed(storage, updated, &storage->placement);
    wk_value_release(updated);
    return is_set ? WK_OK : wk_trace_no_memory(error);
}

wk_status wk_window_write(const wk_window *window, wk_value *value, wk_trace_error *error) {
    if (wk_shape_count(&window->shape) == 0) return WK_OK;
    wk_storage *storage = wk_storage_under(window, error);
    if (!storage) return WK_BAD_ARGUMENT;
    wk_map map = wk_window_map(window);
    if (wk_window_covers(window, storage)) {
        if (!wk_storage_succeed(storage, value, &map)) return wk_trace_no_memory(error);
    } else if (wk_map_is_injective(&window->shape, &map)) {
        WK_TRY(write_part(window, storage, value, error));
    } else {
        return wk_fail(&error->error, WK_BAD_ARGUMENT, "elements of the written-to tensor share memory");
    }
    return storage->marks ? wk_marks_enforce(storage, error) : WK_OK;
}
