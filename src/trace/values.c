/* The lives of values and records. */
#include "base/memory.h"
#include "runtime/observe.h"
#include "runtime/pool.h"
#include "trace/inspect.h"
#include "trace/state.h"

/* Most records have no more operands and outputs than this. */
enum { FEW_VALUES = 6 };

static wk_stock values = {.bytes = sizeof(wk_value)};
static wk_stock small_records = {.bytes = sizeof(wk_record) + FEW_VALUES * sizeof(wk_value *)};

wk_value *wk_value_new(wk_dtype dtype, const wk_shape *shape) {
    wk_value *value = wk_stock_take(&values);
    if (!value) return NULL;
    value->references = 1;
    value->dtype = dtype;
    value->shape = *shape;
    return value;
}

void wk_value_give_memory(wk_value *value, wk_memory memory, const wk_map *layout) {
    value->memory = memory;
    value->layout = *layout;
    wk_the_trace.new_bytes += (int64_t)memory.bytes;
}

void wk_value_will_change(wk_value *value) {
    wk_value_forget_packs(value);
    value->has_range = value->may_be_rounded = false;
}

void wk_memory_release(wk_memory memory) {
    if (memory.give_back)
        wk_chore_run_outside(memory.give_back);
    else
        wk_pool_give(memory.data, memory.bytes);
}

static void free_value(wk_value *value) {
    wk_value_forget_packs(value);
    if (value->handle.importance) wk_free(value->handle.importance);
    if (value->memory.give_back || (value->memory.data && !wk_value_is_number(value)))
        wk_memory_release(value->memory);
    wk_stock_give(&values, value);
}

/* Moves a record from the pending list to a stack of dead ones. */
static void bury(wk_record *record, wk_record **dead) {
    wk_trace *trace = &wk_the_trace;
    *(record->earlier ? &record->earlier->later : &trace->first) = record->later;
    *(record->later ? &record->later->earlier : &trace->last) = record->earlier;
    trace->record_count -= !record->is_parked;
    record->later = *dead;
    *dead = record;
}

/* A record with checks to make stays even when its results are dropped, as eager would have raised. */
static void drop_reference(wk_value *value, wk_record **dead) {
    if (--value->references > 0) return;
    wk_record *record = value->record;
    if (record) {
        record->outputs[value->output] = NULL;
        if (--record->live_outputs == 0 && !record->may_fail) bury(record, dead);
    }
    free_value(value);
}

/* A chain of records can be too long for recursion. */
static void free_records(wk_record *dead) {
    while (dead) {
        wk_record *record = dead;
        dead = record->later;
        for (int i = 0; i < record->operand_count; i++) drop_reference(record->operands[i], &dead);
        for (wk_undo *undo; (undo = record->undos);) {
            record->undos = undo->next;
            drop_reference(undo->value, &dead);
            wk_free(undo);
        }
        wk_fragment_release(record->fragment);
        if (record->operand_count + record->output_count <= FEW_VALUES)
            wk_stock_give(&small_records, record);
        else
            wk_free(record);
    }
}

void wk_value_release(wk_value *value) {
    wk_record *dead = NULL;
    if (value) drop_reference(value, &dead);
    free_records(dead);
}

void wk_records_retire(wk_record *const *records, int count) {
    wk_record *dead = NULL;
    for (int r = 0; r < count; r++) {
        for (int i = 0; i < records[r]->output_count; i++) {
            wk_value *output = records[r]->outputs[i];
            if (!output) continue;
            output->record = NULL;
            output->previous = NULL;
        }
        bury(records[r], &dead);
    }
    free_records(dead);
}

static _Thread_local int next_source;
static _Thread_local unsigned next_piece;

void wk_trace_start_piece(void) { next_piece++; }

void wk_trace_set_source(int source) { next_source = source; }

/* Makes the record the source of `outputs`, which are new values. */
static wk_record *append(wk_record_kind kind, wk_value *const *operands, int operand_count,
                         wk_value *const *outputs, int output_count) {
    wk_trace *trace = &wk_the_trace;
    const size_t count = (size_t)operand_count + (size_t)output_count;
    wk_record *record = count <= FEW_VALUES ? wk_stock_take(&small_records)
                                            : wk_alloc(sizeof *record + sizeof(wk_value *) * count);
    if (!record) return NULL;
    record->serial = ++trace->serial;
    record->thread = wk_trace_thread();
    record->kind = kind;
    record->piece = next_piece;
    record->source = wk_profile_is_open() ? next_source : 0;
    record->operand_count = operand_count;
    record->output_count = record->live_outputs = output_count;
    record->outputs = record->operands + operand_count;
    for (int i = 0; i < operand_count; i++) {
        record->operands[i] = wk_value_retain(operands[i]);
        operands[i]->last_reader = record->serial;
    }
    for (int i = 0; i < output_count; i++) {
        record->outputs[i] = outputs[i];
        outputs[i]->record = record;
        outputs[i]->output = i;
    }
    record->earlier = trace->last;
    *(trace->last ? &trace->last->later : &trace->first) = record;
    trace->last = record;
    trace->record_count++;
    return record;
}

bool wk_record_fragment(wk_fragment *fragment, wk_value *const *operands, wk_value **outputs) {
    const wk_graph *graph = fragment->graph;
    int made = 0;
    for (; made < graph->output_count; made++) {
        const wk_node *node = &graph->nodes[graph->outputs[made].value];
        outputs[made] = wk_value_new(node->dtype, &node->shape);
        if (!outputs[made]) break;
    }
    wk_record *record = NULL;
    if (made == graph->output_count)
        record = append(WK_RECORD_FRAGMENT, operands, graph->input_count, outputs, made);
    if (!record) {
        while (made > 0) free_value(outputs[--made]);
        return false;
    }
    record->fragment = fragment;
    atomic_fetch_add(&fragment->references, 1);
    return true;
}

static wk_value *record_one(wk_record_kind kind, wk_value *const *operands, int operand_count, wk_dtype dtype,
                            const wk_shape *shape, const wk_map *map) {
    wk_value *output = wk_value_new(dtype, shape);
    if (!output) return NULL;
    wk_record *record = append(kind, operands, operand_count, &output, 1);
    if (!record) {
        free_value(output);
        return NULL;
    }
    record->map = *map;
    return output;
}

wk_value *wk_record_zeros(wk_dtype dtype, const wk_shape *shape) {
    return record_one(WK_RECORD_ZEROS, NULL, 0, dtype, shape, &(wk_map){0});
}

wk_value *wk_record_view(wk_value *value, const wk_shape *shape, const wk_map *map) {
    return record_one(WK_RECORD_VIEW, &value, 1, value->dtype, shape, map);
}

wk_value *wk_record_update(wk_value *base, wk_value *source, const wk_map *map) {
    return record_one(WK_RECORD_UPDATE, (wk_value *[]){base, source}, 2, base->dtype, &base->shape, map);
}

wk_value *wk_record_shard(wk_value *value, wk_sharding sharding) {
    wk_value *output = record_one(WK_RECORD_SHARD, &value, 1, value->dtype, &value->shape, &(wk_map){0});
    if (output) output->record->sharding = sharding;
    return output;
}
