/* The table of storages, which turns an address into one. */
#include "base/memory.h"
#include "trace/inspect.h"
#include "trace/state.h"
#include <inttypes.h>

typedef struct {
    wk_storage *storage; /* NULL if the slot is free */
    uint32_t next_free;
} slot;

static slot *slots;
static uint32_t slot_count;
static uint32_t first_free; /* slot_count if there is none */

static bool add_slots(void) {
    uint32_t count = slot_count ? 2 * slot_count : 1024;
    slot *grown = count <= 1u << WK_SLOT_BITS ? wk_resize(slots, sizeof(slot) * count) : NULL;
    if (!grown) return false;
    slots = grown;
    for (; slot_count < count; slot_count++) slots[slot_count] = (slot){NULL, slot_count + 1};
    return true;
}

void wk_storage_end(wk_storage *storage) {
    wk_storage_set(storage, NULL, &storage->placement);
    wk_marks_drop(storage);
    slots[storage->slot] = (slot){NULL, first_free};
    first_free = storage->slot;
    wk_free(storage);
}

static void end_storage(wk_chore *chore) { wk_storage_end((wk_storage *)chore); }

wk_storage *wk_storage_add(int64_t bytes) {
    wk_storage *storage = first_free < slot_count || add_slots() ? wk_alloc(sizeof *storage) : NULL;
    if (!storage) return NULL;
    storage->ending.run = end_storage;
    storage->slot = first_free;
    storage->serial = ++wk_the_trace.serial;
    storage->bytes = bytes;
    slots[first_free].storage = storage;
    first_free = slots[first_free].next_free;
    return storage;
}

wk_status wk_storage_new(uint64_t bytes, wk_storage **result, wk_address *address, wk_trace_error *error) {
    if (bytes >> WK_OFFSET_BITS)
        return wk_fail(&error->error, WK_NO_MEMORY,
                       "a storage of %" PRIu64 " bytes is too large for the device, whose limit is 256 GiB",
                       bytes);
    wk_trace_enter();
    wk_storage *storage = wk_storage_add((int64_t)bytes);
    if (storage) *address = wk_slot_address(storage->slot);
    wk_trace_leave();
    *result = storage;
    return storage ? WK_OK : wk_trace_no_memory(error);
}

void wk_storage_release(wk_storage *storage) { wk_chore_run_inside(&storage->ending); }

wk_storage *wk_storage_at(wk_address address, wk_trace_error *error) {
    uint32_t index = wk_address_slot(address);
    bool marked = address - (wk_address)wk_address_offset(address) == wk_slot_address(index);
    if (marked && index < slot_count && slots[index].storage) return wk_storage_awaited(slots[index].storage);
    wk_fail(&error->error, WK_BAD_ARGUMENT, "the tensor has no storage on the device");
    return NULL;
}

wk_storage *wk_storage_under(const wk_window *window, wk_trace_error *error) {
    wk_storage *storage = wk_storage_at(window->address, error);
    if (!storage) return NULL;
    wk_map map = wk_window_map(window);
    int64_t lowest, highest, size = wk_dtype_size(window->dtype);
    wk_map_range(&window->shape, &map, &lowest, &highest);
    bool aligned = map.offset * size == wk_address_offset(window->address);
    if (aligned && lowest >= 0 && highest < storage->bytes / size) return storage;
    wk_fail(&error->error, WK_BAD_ARGUMENT,
            "a tensor of shape %s does not fit its storage of %" PRId64 " bytes",
            wk_shape_text(&window->shape).text, storage->bytes);
    return NULL;
}

wk_storage *wk_storage_next(uint32_t *index) {
    while (*index < slot_count) {
        wk_storage *storage = slots[(*index)++].storage;
        if (storage) return wk_storage_awaited(storage);
    }
    return NULL;
}

void wk_storage_set(wk_storage *storage, wk_value *value, const wk_map *placement) {
    wk_value *old = storage->value;
    if (value) wk_value_retain(value)->holders++;
    if (value && value->holder == WK_HELD_BY_NONE) value->holder = storage->serial;
    if (old) old->holders--;
    if (old && value && value->record && (old->stand_in || old->handle.patience))
        wk_value_inherit_patience(value, old);
    if (!old) storage->first_write = wk_the_trace.serial;
    storage->value = value;
    storage->placement = *placement;
    wk_value_release(old);
}

/* A fill with numbers cannot fail, and keeping what it overwrites would double the memory of gradients that
 * are zeroed in place. Nor does a record refer to a later one, which might depend on it. */
static bool is_undoable(const wk_value *old, const wk_record *record) {
    if (!old || !record || (old->record && old->record->serial >= record->serial)) return false;
    for (int i = 0; i < record->operand_count; i++)
        if (record->operands[i]->holder > 0 || !wk_value_is_number(record->operands[i])) return true;
    return false;
}

bool wk_storage_write(wk_storage *storage, wk_value *value, const wk_map *placement) {
    if (is_undoable(storage->value, value->record)) {
        wk_undo *undo = wk_alloc(sizeof *undo);
        if (!undo) return false;
        *undo = (wk_undo){.next = value->record->undos,
                          .output = value->output,
                          .storage = storage->serial,
                          .serial = wk_the_trace.serial,
                          .thread = wk_trace_thread(),
                          .value = wk_value_retain(storage->value),
                          .placement = storage->placement};
        value->record->undos = undo;
    }
    wk_storage_set(storage, value, placement);
    return true;
}

const wk_undo *wk_undo_of(const wk_storage *storage, const wk_value *value) {
    const wk_undo *undo = value->record ? value->record->undos : NULL;
    while (undo && (undo->storage != storage->serial || undo->output != value->output)) undo = undo->next;
    return undo;
}

wk_status wk_trace_describe(wk_address address, wk_storage_facts *facts, wk_trace_error *error) {
    wk_trace_enter();
    const wk_storage *storage = wk_storage_at(address, error);
    if (storage)
        *facts =
            (wk_storage_facts){storage->serial, storage->value && storage->value->record, storage->is_orphan};
    wk_trace_leave();
    return storage ? WK_OK : WK_BAD_ARGUMENT;
}

bool wk_trace_reads_may_fail(void) {
    wk_trace_enter();
    uint32_t index = 0;
    const wk_storage *storage;
    while ((storage = wk_storage_next(&index))) {
        const wk_value *value = storage->value;
        if (value && (value->record || value->failed || value->sharding != WK_REPLICATED)) break;
    }
    wk_trace_leave();
    return storage != NULL;
}
