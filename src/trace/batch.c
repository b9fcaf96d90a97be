/* Gathering a batch: its inputs, its outputs and their places, and the key that finds its program. */
#include "trace/batch.h"
#include <string.h>

static void add_shape(wk_key *key, const wk_shape *shape) {
    wk_key_add(key, shape->rank);
    wk_key_append(key, shape->sizes, shape->rank);
}

static void add_strides(wk_key *key, const wk_shape *shape, const wk_map *map) {
    for (int d = 0; d < shape->rank; d++) wk_key_add(key, shape->sizes[d] == 1 ? 0 : map->strides[d]);
}

void wk_key_add_record(wk_key *key, const wk_record *record) {
    wk_key_add(key, (int64_t)record->source << 32 | record->kind);
    if (record->kind == WK_RECORD_FRAGMENT) {
        wk_key_add(key, record->fragment->serial);
        return;
    }
    const wk_value *mapped = record->kind == WK_RECORD_UPDATE ? record->operands[1] : record->outputs[0];
    wk_key_add(key, mapped->dtype);
    wk_key_add(key, record->sharding);
    add_shape(key, &mapped->shape);
    add_strides(key, &mapped->shape, &record->map);
}

static void meet(wk_value *value, int number, wk_value *origin) {
    value->sweep = wk_the_trace.sweep;
    value->number = number;
    value->uses = 0;
    value->origin = origin;
}

static void add_operand(wk_batch *batch, wk_value *value) {
    bool is_new = value->sweep != wk_the_trace.sweep;
    if (is_new) {
        meet(value, ~batch->input_count, value);
        batch->inputs[batch->input_count++] = value;
    }
    value->uses++;
    wk_key_add(&batch->key, value->number);
    if (!is_new) return;
    wk_key_add(&batch->key, value->dtype);
    wk_key_add(&batch->key, value->sharding);
    add_shape(&batch->key, &value->shape);
    add_strides(&batch->key, &value->shape, &value->layout);
}

/* A value's origin is the input that a chain of in-place writes leads back to, if there is one. */
static void add_record(wk_batch *batch, wk_record *record) {
    batch->records[batch->record_count++] = record;
    wk_key_add_record(&batch->key, record);
    if (record->kind == WK_RECORD_VIEW || record->kind == WK_RECORD_UPDATE)
        batch->offsets[batch->offset_count++] = record->map.offset;
    for (int i = 0; i < record->operand_count; i++) add_operand(batch, record->operands[i]);
    for (int i = 0; i < record->output_count; i++, batch->value_count++) {
        wk_value *output = record->outputs[i];
        if (output) meet(output, batch->value_count, output->previous ? output->previous->origin : NULL);
    }
}

/* What is kept to undo a write is not needed once the write has run. */
static void count_undos(const wk_record *record) {
    for (const wk_undo *undo = record->undos; undo; undo = undo->next)
        if (undo->value->sweep == wk_the_trace.sweep) undo->value->uses++;
}

static wk_sharding wanted_sharding(const wk_value *value) {
    if (value->wanted_layout) return WK_REPLICATED;
    if (value->record->kind == WK_RECORD_SHARD) return value->record->sharding;
    return value->origin ? value->origin->sharding : WK_ANY_SHARDING;
}

/* An updated value keeps its origin's layout and sharding even in new memory, so that the next step has the
 * same key. */
static void place(wk_batch_output *output) {
    wk_value *value = output->value, *origin = value->origin;
    const wk_map *layout = value->wanted_layout ? value->wanted_layout : origin ? &origin->layout : NULL;
    output->sharding = wanted_sharding(value);
    if (origin && origin->uses == origin->references && !wk_value_is_number(origin) &&
        origin->sharding == output->sharding && wk_map_equal(&value->shape, layout, &origin->layout)) {
        output->placement = WK_INTO_INPUT;
        output->input = ~origin->number;
        origin->uses = 0; /* so that no other output claims it */
    } else if (layout) {
        output->placement = WK_GIVEN_LAYOUT;
        output->layout = layout;
    }
}

/* An output is a value that a storage or a record outside the batch refers to. */
static void add_outputs(wk_batch *batch, const wk_record *record, int first_number) {
    for (int i = 0; i < record->output_count; i++) {
        wk_value *value = record->outputs[i];
        if (record->live_outputs > 0 && (!value || value->uses == value->references)) continue;
        wk_batch_output *output = &batch->outputs[batch->output_count++];
        *output = (wk_batch_output){.value = value, .number = first_number + i, .sharding = WK_ANY_SHARDING};
        if (value) place(output);
        wk_key_append(&batch->key,
                      (const int64_t[]){output->number, output->placement, output->input, output->sharding},
                      4);
        if (output->layout) add_strides(&batch->key, &value->shape, output->layout);
    }
}

static void start(wk_batch *batch) {
    memset(batch, 0, sizeof *batch);
    wk_key_start(&batch->key);
    wk_key_add(&batch->key, WK_CACHES_BATCH);
}

static bool fill(wk_batch *batch, wk_record *const *records, int count) {
    int operands = 0, outputs = 0;
    for (int r = 0; r < count; r++) {
        operands += records[r]->operand_count;
        outputs += records[r]->output_count;
    }
    batch->offsets = WK_NEW(&batch->arena, int64_t, count);
    batch->inputs = WK_NEW(&batch->arena, wk_value *, operands);
    batch->outputs = WK_NEW(&batch->arena, wk_batch_output, outputs);
    if (!batch->records || !batch->offsets || !batch->inputs || !batch->outputs) return false;

    wk_the_trace.sweep++;
    wk_key_add(&batch->key, count);
    for (int r = 0; r < count; r++) add_record(batch, records[r]);
    for (int r = 0; r < count; r++) count_undos(records[r]);
    for (int r = 0, number = 0; r < count; number += records[r++]->output_count)
        add_outputs(batch, records[r], number);
    return true;
}

bool wk_batch_of(wk_batch *batch, wk_record *const *records, int count) {
    start(batch);
    batch->records = WK_NEW(&batch->arena, wk_record *, count);
    return fill(batch, records, count);
}

bool wk_batch_gather(wk_batch *batch) {
    start(batch);
    int count = 0;
    for (const wk_record *record = wk_the_trace.first; record; record = record->later)
        count += record->needed;
    if (count == 0) return true;
    wk_record **next = batch->records = WK_NEW(&batch->arena, wk_record *, count);
    for (wk_record *record = wk_the_trace.first; record; record = record->later) {
        if (record->needed && next) *next++ = record;
        record->needed = false;
    }
    return next && fill(batch, batch->records, count);
}

void wk_batch_free(wk_batch *batch) {
    if (batch->cached) wk_cached_release(&batch->cached->item);
    wk_key_free(&batch->key);
    wk_arena_free(&batch->arena);
}
