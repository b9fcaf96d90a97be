/* What a failure does to the trace.
 *
 * Eager PyTorch would have raised at one call, and its thread would have made no later one. So a failure is
 * blamed on one record, and what that thread has pending from there on is dropped: its writes are undone, and
 * its other records are parked, to run only if they are read. What depends on a failed check fails too. */
#include "trace/batch.h"

enum {
    /* Below this, it is not the size of the work that has made memory run out, so none of it is blamed. */
    FEWEST_BYTES_TO_BLAME = 4 << 20,
    /* A thread may have ended, so its error cannot wait for ever. */
    MOST_UNHEARD = 64,
};

wk_status wk_fail_on_value(wk_trace_error *error, const wk_failure *failure, wk_occasion occasion) {
    error->failure = *failure;
    error->occasion = occasion;
    return wk_fail(&error->error, WK_BAD_VALUE, "a call met an invalid value");
}

wk_status wk_value_check(const wk_value *value, wk_trace_error *error) {
    return value->failed ? wk_fail_on_value(error, &value->failure, WK_MET_AT_USE) : WK_OK;
}

/* Choosing the record to blame */

/* A parked record has been dropped before; it is in the batch for the sake of a later one. */
static void blame_record(const wk_batch *batch, int r, wk_blame *blame) {
    blame->culprit = batch->records[r];
    while (r < batch->record_count && batch->records[r]->is_parked) r++;
    blame->since = r < batch->record_count ? batch->records[r]->serial : INT64_MAX;
    blame->thread = r < batch->record_count ? batch->records[r]->thread : wk_trace_thread();
}

static bool checks_reals(const wk_record *record, int64_t tag) {
    for (wk_id id = 0; record->fragment && id < record->fragment->graph->node_count; id++) {
        const wk_node *node = &record->fragment->graph->nodes[id];
        if (node->op == WK_OP_require && node->attributes[0] == tag) return wk_dtype_is_float(node->dtype);
    }
    return false;
}

void wk_blame_check(const wk_batch *batch, const wk_cached_program *cached, const wk_fault *fault,
                    wk_blame *blame) {
    int r = 0;
    while (r + 1 < batch->record_count && cached->node_ends[r] <= fault->node) r++;
    blame_record(batch, r, blame);
    wk_failure failure = {fault->tag, fault->value, checks_reals(blame->culprit, fault->tag)};
    wk_fail_on_value(&blame->error, &failure, WK_MET_AT_BARRIER);
}

static double bytes_of(const wk_record *record, int output) {
    const wk_value *value = record->outputs[output];
    if (value) return (double)wk_shape_count(&value->shape) * wk_dtype_size(value->dtype);
    if (record->live_outputs > 0) return 0;
    const wk_graph *graph = record->fragment->graph; /* it is computed for its checks */
    const wk_node *node = &graph->nodes[graph->outputs[output].value];
    return (double)wk_shape_count(&node->shape) * wk_dtype_size(node->dtype);
}

/* What eager would allocate for the record. */
static double new_bytes(const wk_record *record) {
    double bytes = 0;
    for (int i = 0; i < record->output_count; i++) {
        const wk_value *value = record->outputs[i];
        if (!value || !(value->previous || (record->kind == WK_RECORD_VIEW && value->holders == 0)))
            bytes += bytes_of(record, i);
    }
    return bytes;
}

/* Half of the largest is enough, so that steadily growing results take few rounds. */
void wk_blame_size(const wk_batch *batch, wk_blame *blame) {
    double total = 0, largest = 0;
    for (int r = 0; r < batch->record_count; r++) {
        for (int i = 0; i < batch->records[r]->output_count; i++) total += bytes_of(batch->records[r], i);
        if (new_bytes(batch->records[r]) > largest) largest = new_bytes(batch->records[r]);
    }
    int r = 0;
    while (2 * new_bytes(batch->records[r]) < largest) r++;
    if (total >= FEWEST_BYTES_TO_BLAME) blame_record(batch, r, blame);
}

static bool touches_shards(const wk_record *record) {
    for (int i = 0; i < record->operand_count; i++)
        if (record->operands[i]->sharding != WK_REPLICATED) return true;
    return record->kind == WK_RECORD_SHARD && record->sharding != WK_REPLICATED;
}

void wk_blame_peers(const wk_batch *batch, wk_blame *blame) {
    int r = 0;
    while (r < batch->record_count && !touches_shards(batch->records[r])) r++;
    blame_record(batch, r < batch->record_count ? r : 0, blame); /* else a fragment splits its own values */
}

/* Dropping */

static _Thread_local int64_t orphans_since;

static void note_orphans(const wk_blame *blame) {
    if (blame->culprit && (!orphans_since || blame->since < orphans_since)) orphans_since = blame->since;
}

static bool is_doomed(const wk_value *value) { return value->record && value->record->is_doomed; }

static void mark_doomed(wk_record *culprit) {
    for (wk_record *record = culprit; record; record = record->later) {
        record->is_doomed = record == culprit;
        for (int i = 0; i < record->operand_count; i++) record->is_doomed |= is_doomed(record->operands[i]);
    }
}

/* A storage that got its first value after the failure has no earlier state, so it keeps what it can. */
static void undo_writes(wk_storage *storage, const wk_blame *blame) {
    const wk_value *value = storage->value;
    if (!value || !value->record) return;
    bool is_new = storage->first_write >= blame->since;
    if (is_new && blame->culprit && value->record->thread == blame->thread) storage->is_orphan = true;
    if (is_new && !is_doomed(value)) return;
    const wk_undo *oldest = NULL;
    for (const wk_undo *undo; (undo = wk_undo_of(storage, value)); value = undo->value) {
        if (!is_doomed(value) && (undo->thread != blame->thread || undo->serial < blame->since)) break;
        oldest = undo;
    }
    if (oldest && !is_doomed(value) && !(is_new && value->record))
        wk_storage_set(storage, oldest->value, &oldest->placement);
}

static void park(wk_record *record) {
    wk_the_trace.record_count -= !record->is_parked;
    record->is_parked = true;
}

/* Such as an expanded view, which takes no memory only while it runs together with its reader. */
static void park_what_only_parked_records_read(void) {
    for (const wk_record *record = wk_the_trace.last; record; record = record->earlier) {
        for (int i = 0; record->is_parked && i < record->operand_count; i++) {
            wk_record *source = record->operands[i]->record;
            if (source && source->live_outputs == 1 && !source->may_fail &&
                record->operands[i]->references == 1)
                park(source);
        }
    }
}

static void drop_record(wk_record *record, const wk_blame *blame) {
    bool fails = record->is_doomed && blame->error.error.status == WK_BAD_VALUE;
    for (int i = 0; fails && i < record->output_count; i++) {
        if (!record->outputs[i]) continue;
        record->outputs[i]->failed = true;
        record->outputs[i]->failure = blame->error.failure;
    }
    park(record);
    record->is_doomed = record->may_fail = false;
    if (fails || record->live_outputs == 0) wk_records_retire(&record, 1);
}

void wk_drop_work(const wk_blame *blame) {
    WK_TELL_WITNESS(other, "a failure drops work");
    if (blame->thread == wk_trace_thread()) note_orphans(blame);
    mark_doomed(blame->culprit);
    uint32_t slot = 0;
    for (wk_storage *storage; (storage = wk_storage_next(&slot));) undo_writes(storage, blame);
    /* Retiring a record frees only earlier ones. */
    for (wk_record *record = wk_the_trace.first, *next; record; record = next) {
        next = record->later;
        if (record->is_doomed || (record->thread == blame->thread && record->serial >= blame->since))
            drop_record(record, blame);
    }
    park_what_only_parked_records_read();
}

int64_t wk_trace_now(void) {
    wk_trace_enter();
    int64_t serial = ++wk_the_trace.serial;
    wk_trace_leave();
    return serial;
}

void wk_trace_drop_since(int64_t time) {
    wk_trace_enter();
    wk_revoke_claims(false);
    wk_drop_work(&(wk_blame){.since = time, .thread = wk_trace_thread()});
    wk_trace_leave();
}

int64_t wk_trace_take_orphans(void) {
    int64_t time = orphans_since;
    orphans_since = 0;
    return time;
}

/* Telling the thread that is to blame */

static wk_blame unheard[MOST_UNHEARD];
static int64_t told_count;

void wk_tell_of_failure(const wk_blame *blame) { unheard[told_count++ % MOST_UNHEARD] = *blame; }

wk_status wk_hear_of_failure(wk_trace_error *error) {
    static _Thread_local int64_t heard_count;
    if (told_count == 0 || heard_count == told_count) return WK_OK;
    heard_count = told_count;
    const wk_blame *first = NULL;
    for (wk_blame *blame = unheard; blame < unheard + MOST_UNHEARD; blame++) {
        if (blame->thread != wk_trace_thread()) continue;
        note_orphans(blame);
        blame->thread = 0;
        if (!first || blame->since < first->since) first = blame;
    }
    if (first) *error = first->error;
    return first ? error->error.status : WK_OK;
}
