/* What a failed check does to the trace.
 *
 * Eager PyTorch would have raised at the failing call, before any later write. So a storage whose in-place
 * updates depend on the failure returns to the value that it had then; a bad label leaves the parameters and
 * the optimizer's state as they were. Other values that depend on it fail, and raise when they are used. */
#include "trace/state.h"

wk_status wk_value_check(const wk_value *value, wk_trace_error *error) {
    if (!value->failed) return WK_OK;
    error->failure = value->failure;
    error->reported = true;
    return wk_fail(&error->error, WK_BAD_VALUE, "the tensor depends on a call that failed");
}

static bool depends_on_failure(const wk_record *record) {
    for (int i = 0; i < record->operand_count; i++)
        if (record->operands[i]->failed) return true;
    return false;
}

static void roll_back(wk_storage *storage, int64_t serial) {
    wk_value *value = storage->value;
    if (!value || !value->failed) return;
    while (value && value->record && value->record->serial >= serial)
        value = value->writer == storage->serial ? value->previous : NULL;
    if (value && !value->failed) wk_storage_set(storage, value, &storage->placement);
}

void wk_contain_failure(wk_record *failed, const wk_failure *failure, wk_record **doomed) {
    int count = 0;
    int64_t serial = failed->serial;
    for (wk_record *record = failed; record; record = record->later) {
        if (record != failed && !depends_on_failure(record)) continue;
        doomed[count++] = record;
        record->live_outputs++; /* keeps it on the list while storages let go of its outputs */
        for (int i = 0; i < record->output_count; i++) {
            if (!record->outputs[i]) continue;
            record->outputs[i]->failed = true;
            record->outputs[i]->failure = *failure;
        }
    }
    uint32_t slot = 0;
    for (wk_storage *storage; (storage = wk_storage_next(&slot));) roll_back(storage, serial);
    wk_records_retire(doomed, count);
}
