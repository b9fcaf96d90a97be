/* Why a batch had to be compiled: how it differs from the last one that was wired like it. */
#include "base/memory.h"
#include "base/numbers.h"
#include "trace/batch.h"

enum { REMEMBERED_BATCHES = 256 };

typedef struct {
    uint64_t wiring;
    int count;
    wk_input_type inputs[];
} remembered;

uint64_t wk_batch_wiring(const wk_batch *batch) {
    uint64_t wiring = 0;
    for (int r = 0; r < batch->record_count; r++) {
        const wk_record *record = batch->records[r];
        wiring = wk_hash(wiring + 1, record->kind);
        for (int i = 0; i < record->operand_count; i++)
            wiring = wk_hash(wiring, (uint64_t)record->operands[i]->number);
    }
    return wiring;
}

static wk_change compare(const remembered *before, const remembered *now) {
    wk_change change = {.has_run = before && before->wiring == now->wiring && before->count == now->count,
                        .input = -1};
    for (int i = 0; change.has_run && i < now->count; i++) {
        const wk_input_type *old = &before->inputs[i], *new = &now->inputs[i];
        if (old->dtype != new->dtype || !wk_shape_equal(&old->shape, &new->shape))
            return (wk_change){true, i, *old, *new};
    }
    return change;
}

wk_change wk_note_compile(const wk_batch *batch) {
    static remembered *batches[REMEMBERED_BATCHES];
    remembered *now = wk_alloc(sizeof *now + sizeof(wk_input_type) * (size_t)batch->input_count);
    if (!now) return (wk_change){0};
    now->wiring = wk_batch_wiring(batch);
    now->count = batch->input_count;
    for (int i = 0; i < now->count; i++)
        now->inputs[i] = (wk_input_type){batch->inputs[i]->dtype, batch->inputs[i]->shape};
    remembered **place = &batches[now->wiring % REMEMBERED_BATCHES];
    wk_change change = compare(*place, now);
    wk_free(*place);
    *place = now;
    return change;
}
