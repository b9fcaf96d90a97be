/* The marks of a storage, and keeping its value as they say. */
#include "trace/marks.h"
#include "base/memory.h"
#include "spmd/process.h"
#include "trace/state.h"

/* A loop that marks slice after slice of a data set must not grow the list for ever. */
#define MOST_MARKS 32

/* The newest comes first. A window's address is only its offset, so that storages can share marks. */
struct wk_mark {
    wk_mark *next;
    wk_window window;
    wk_sharding sharding;
    bool covers;
};

static wk_window within_storage(const wk_window *window) {
    wk_window relative = *window;
    relative.address = (wk_address)wk_address_offset(window->address);
    return relative;
}

static const wk_mark *mark_of(const wk_storage *storage, const wk_window *window) {
    wk_window relative = within_storage(window);
    const wk_mark *mark = storage->marks;
    while (mark && !wk_windows_equal(&mark->window, &relative)) mark = mark->next;
    return mark;
}

static const wk_mark *covering_mark(const wk_storage *storage) {
    const wk_mark *mark = storage->marks;
    while (mark && !mark->covers) mark = mark->next;
    return mark;
}

static void drop_mark(wk_mark **link) {
    wk_mark *dropped = *link;
    *link = dropped->next;
    wk_free(dropped);
}

void wk_marks_drop(wk_storage *storage) {
    while (storage->marks) drop_mark(&storage->marks);
}

static bool add_mark(wk_storage *storage, wk_mark mark) {
    wk_mark *added = wk_alloc(sizeof *added);
    if (!added) return false;
    *added = mark;
    added->next = storage->marks;
    storage->marks = added;
    int count = 1;
    for (wk_mark **link = &added->next; *link;) {
        bool is_outdated = (*link)->covers
                               ? mark.covers
                               : wk_windows_equal(&(*link)->window, &mark.window) || ++count > MOST_MARKS;
        if (is_outdated) {
            drop_mark(link);
        } else {
            link = &(*link)->next;
        }
    }
    return true;
}

bool wk_marks_inherit(wk_storage *storage, const wk_storage *source) {
    const wk_mark *mark = covering_mark(source);
    return !mark || covering_mark(storage) || add_mark(storage, *mark);
}

/* What a value's sharding is or will be, if that is settled. */
static wk_sharding settled_sharding(const wk_value *value) {
    if (!value->record) return value->sharding;
    return value->record->kind == WK_RECORD_SHARD ? value->record->sharding : WK_ANY_SHARDING;
}

/* Takes over the reference to `value`, which may be NULL for want of memory. A whole value that is ready is
 * split by copying, which frees it at once and compiles nothing. */
static wk_value *resharded(wk_value *value, wk_sharding sharding) {
    if (!value || value->failed || wk_process_devices().count == 1 || settled_sharding(value) == sharding)
        return value;
    bool is_at_hand = !value->record && !value->stand_in && value->sharding == WK_REPLICATED;
    wk_value *result = is_at_hand ? wk_value_split(value, sharding) : wk_record_shard(value, sharding);
    wk_value_release(value);
    return result;
}

static wk_status reshard_storage(wk_storage *storage, const wk_window *window, wk_sharding sharding,
                                 wk_trace_error *error) {
    wk_value *value = resharded(wk_storage_read(storage, window), sharding);
    if (!value) return wk_trace_no_memory(error);
    wk_map placement = wk_window_map(window);
    bool is_set = value == storage->value || wk_storage_succeed(storage, value, &placement);
    value->is_placed = true;
    wk_value_release(value);
    return is_set ? WK_OK : wk_trace_no_memory(error);
}

wk_status wk_marks_enforce(wk_storage *storage, wk_trace_error *error) {
    const wk_mark *mark = covering_mark(storage);
    const wk_value *value = storage->value;
    if (!mark || !value || value->failed || value->dtype != mark->window.dtype ||
        wk_process_devices().count == 1)
        return WK_OK;
    return reshard_storage(storage, &mark->window, mark->sharding, error);
}

wk_value *wk_marks_apply(const wk_storage *storage, const wk_window *window, wk_value *value) {
    const wk_mark *mark = mark_of(storage, window);
    return mark && !mark->covers ? resharded(value, mark->sharding) : value;
}

static wk_status mark(const wk_window *window, wk_sharding sharding, wk_trace_error *error) {
    WK_TRY(wk_sharding_check(sharding, &window->shape, wk_process_devices().count, &error->error));
    wk_storage *storage = wk_storage_under(window, error);
    if (!storage) return WK_BAD_ARGUMENT;
    WK_TRY(wk_storage_prepare(storage, window, error));
    bool covers = wk_window_covers(window, storage);
    if (!add_mark(storage, (wk_mark){NULL, within_storage(window), sharding, covers}))
        return wk_trace_no_memory(error);
    return covers ? reshard_storage(storage, window, sharding, error) : WK_OK;
}

wk_status wk_trace_mark(const wk_window *window, wk_sharding sharding, wk_trace_error *error) {
    wk_trace_enter();
    wk_status status = mark(window, sharding, error);
    wk_trace_leave();
    return status;
}

static wk_status unmark(const wk_window *window, wk_trace_error *error) {
    wk_storage *storage = wk_storage_under(window, error);
    if (!storage) return WK_BAD_ARGUMENT;
    bool was_marked = storage->marks != NULL;
    wk_marks_drop(storage);
    if (!storage->value || storage->value->failed) return WK_OK;
    if (wk_process_devices().count > 1 && (was_marked || settled_sharding(storage->value) != WK_REPLICATED))
        WK_TRY(wk_run_storages(&storage, 1, true, error));
    storage->value->is_placed = false;
    return WK_OK;
}

wk_status wk_trace_unmark(const wk_window *window, wk_trace_error *error) {
    wk_trace_enter();
    wk_status status = unmark(window, error);
    wk_trace_leave();
    return status;
}

static wk_sharding_state state_of(const wk_storage *storage, const wk_window *window, wk_sharding *sharding) {
    const wk_mark *mark = mark_of(storage, window);
    const wk_value *value = storage->value;
    *sharding = mark ? mark->sharding : WK_REPLICATED;
    if (mark || !value) return mark ? WK_IS_marked : WK_IS_unplaced;
    wk_sharding settled = settled_sharding(value);
    if (settled == WK_ANY_SHARDING) return WK_IS_pending;
    if (settled == WK_REPLICATED) return value->is_placed ? WK_IS_placed : WK_IS_unplaced;
    if (!wk_window_is_value(window, storage)) return WK_IS_derived;
    *sharding = settled;
    return WK_IS_placed;
}

wk_status wk_trace_sharding(const wk_window *window, wk_sharding_state *state, wk_sharding *sharding,
                            wk_trace_error *error) {
    wk_trace_enter();
    const wk_storage *storage = wk_storage_under(window, error);
    if (storage) *state = state_of(storage, window, sharding);
    wk_trace_leave();
    return storage ? WK_OK : WK_BAD_ARGUMENT;
}

static wk_status shard_like(const wk_window *window, const wk_window *model, wk_trace_error *error) {
    wk_storage *storage = wk_storage_under(window, error), *original = wk_storage_under(model, error);
    if (!storage || !original) return WK_BAD_ARGUMENT;
    wk_sharding sharding;
    state_of(original, model, &sharding);
    if (sharding == WK_REPLICATED || !wk_window_covers(window, storage)) return WK_OK;
    WK_TRY(wk_storage_prepare(storage, window, error));
    return reshard_storage(storage, window, sharding, error);
}

wk_status wk_trace_shard_like(const wk_window *window, const wk_window *model, wk_trace_error *error) {
    if (wk_process_devices().count == 1 || !wk_shape_equal(&window->shape, &model->shape)) return WK_OK;
    wk_trace_enter();
    wk_status status = shard_like(window, model, error);
    wk_trace_leave();
    return status;
}
