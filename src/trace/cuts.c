/* Automatic barriers, for a loop that never asks for a result.
 *
 * The cut need not be where the recording stands. By the time there are too many records, the loop shows as
 * a period in them, and whole periods are run as programs of their own, which all have the same key. */
#include "base/counters.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "passes/rewrite.h"
#include "trace/repeats.h"

enum {
    /* When to look for a period. That is more than one pass through most models, which stays one program. */
    RECORD_LIMIT = 8192,
    /* With no period in sight the limit doubles, up to this. */
    MOST_RECORDS = 65536,
    /* Short periods are run several at a time, to fuse across them. */
    FEWEST_RECORDS_IN_A_PROGRAM = 128,
    /* A program passes once over a gradient that its records add slices to. This much of it costs as much as
     * a record. */
    BYTES_A_RECORD = 2048,
    /* Memory that only pending records keep alive, and how much new memory makes it worth counting. */
    HELD_BYTES_LIMIT = 32 << 20,
    BYTES_BETWEEN_COUNTS = 1 << 20,
};

static int record_limit = RECORD_LIMIT;

static bool is_waiting(const wk_record *record) { return !record->is_parked && !record->is_claimed; }

/* Counted only after memory was added, typically a batch of data: a point that repeats, and never the middle
 * of an optimizer's update, when old parameters are held but the new ones take no memory yet. */
static bool holds_too_much(void) {
    wk_trace *trace = &wk_the_trace;
    if (trace->new_bytes < BYTES_BETWEEN_COUNTS) return false;
    trace->new_bytes = 0;
    trace->sweep++;
    size_t held = 0;
    for (const wk_record *record = trace->first; record; record = record->later) {
        for (int i = 0; is_waiting(record) && i < record->operand_count; i++) {
            wk_value *value = record->operands[i];
            if (value->holders == 0 && value->sweep != trace->sweep) held += value->memory.bytes;
            value->sweep = trace->sweep;
        }
    }
    return held > HELD_BYTES_LIMIT;
}

static bool is_filling(const wk_value *value) { return value->record && !value->record->operand_count; }

/* Whether the record writes some elements into an array that it or another has just filled. */
static bool pads(const wk_record *record) {
    if (record->kind != WK_RECORD_FRAGMENT)
        return record->kind == WK_RECORD_UPDATE && is_filling(record->operands[0]);
    const wk_graph *graph = record->fragment->graph;
    const wk_node *result = &graph->nodes[wk_root(graph, graph->outputs[0].value)];
    if (result->op != WK_OP_scatter) return false;
    const wk_id base = wk_root(graph, result->operands[0]); /* a fragment's inputs come first */
    return base < record->operand_count ? is_filling(record->operands[base])
                                        : graph->nodes[base].op == WK_OP_constant;
}

static int64_t records_to_repay(const wk_record *record) {
    const wk_value *padded = record->output_count ? record->outputs[0] : NULL;
    if (!padded || !pads(record)) return 0;
    return wk_min(wk_shape_count(&padded->shape) * wk_dtype_size(padded->dtype) / BYTES_A_RECORD,
                  RECORD_LIMIT / 2);
}

static wk_status cut_after(int64_t serial, wk_trace_error *error) {
    wk_count(WK_COUNTER_automatic_barriers, 1);
    return wk_run_aside_until(serial, error);
}

/* Runs what precedes the stretch, then its periods but for the last, whose end may not be recorded yet. What
 * is left starts with a period, so the next cuts fall at the same place in the loop. */
static wk_status cut_periods(const wk_item *items, wk_repeat found, int64_t fewest, bool *has_cut,
                             wk_trace_error *error) {
    if (found.period == 0) return WK_OK;
    int length = (int)wk_round_up(fewest, found.period);
    *has_cut = found.start + length < found.end;
    wk_status status = WK_OK;
    for (int end = found.start; *has_cut && status == WK_OK && end < found.end; end += length)
        if (end > 0) status = cut_after(items[end - 1].serial, error);
    return status;
}

wk_status wk_cut_if_due(wk_trace_error *error) {
    int count = wk_the_trace.record_count;
    if (count < RECORD_LIMIT) record_limit = RECORD_LIMIT;
    bool too_heavy = holds_too_much();
    if (!too_heavy && count < record_limit) return WK_OK;

    wk_item *items = wk_alloc(sizeof(wk_item) * (size_t)count);
    if (!items) return wk_trace_no_memory(error);
    wk_item *next = items;
    int64_t fewest = FEWEST_RECORDS_IN_A_PROGRAM;
    for (const wk_record *record = wk_the_trace.first; record; record = record->later) {
        if (!is_waiting(record)) continue;
        *next++ = wk_item_of(record);
        fewest = wk_max(fewest, records_to_repay(record));
    }
    bool has_cut = false;
    wk_status status = cut_periods(items, wk_find_repeat(items, count), fewest, &has_cut, error);
    wk_free(items);
    if (!has_cut && (too_heavy || count >= MOST_RECORDS)) {
        status = cut_after(wk_the_trace.serial, error);
    } else if (!has_cut) {
        record_limit *= 2;
    }
    wk_the_trace.new_bytes = 0;
    return status;
}
