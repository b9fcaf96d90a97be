/* Running a batch in pieces that share programs. The price is that nothing fuses across them.
 *
 * A model whose sizes keep changing runs layer by layer, so a new size compiles one layer, and the work
 * before and after them. A very long batch of small values is cut too, since the compiler takes memory for
 * each node. And the host starts a piece where a checkpoint is computed again. */
#include "base/numbers.h"
#include "trace/batch.h"
#include "trace/repeats.h"

enum {
    FEWEST_LAYERS = 4,
    FEWEST_RECORDS_IN_A_LAYER = 16,
    /* A cut that more values cross, as in a training step, would cost the memory plan too much. */
    MOST_CROSSING_VALUES = 4,
    /* A warm-up and then the real sizes are not yet a habit. */
    SIZES_RUN_WHOLE = 2,
    REMEMBERED_MODELS = 256,
};

typedef struct {
    uint64_t wiring, sizes[SIZES_RUN_WHOLE];
    int size_count;
} model;

/* Notes the batch, and says whether others with its wiring and other sizes came before. */
static bool keeps_changing(const wk_batch *batch) {
    static model models[REMEMBERED_MODELS];
    uint64_t wiring = wk_batch_wiring(batch), sizes = 0;
    for (int r = 0; r < batch->record_count; r++)
        for (int i = 0; i < batch->records[r]->operand_count; i++)
            sizes = wk_hash(sizes, (uint64_t)wk_shape_count(&batch->records[r]->operands[i]->shape));
    model *known = &models[wiring % REMEMBERED_MODELS];
    if (known->wiring != wiring) *known = (model){.wiring = wiring};
    for (int i = 0; i < known->size_count; i++)
        if (known->sizes[i] == sizes) return false;
    if (known->size_count == SIZES_RUN_WHOLE) return true;
    known->sizes[known->size_count++] = sizes;
    return false;
}

/* The values that a cut would have to put in memory. */
typedef struct {
    int count;
    double bytes;
} crossing;

/* For each record, how what crosses a cut before it differs from what crosses the cut one earlier. Only the
 * values that the layers make count: those from before them cross every cut. */
static crossing *list_changes(wk_batch *batch, int first_layer) {
    crossing *changes = WK_NEW(&batch->arena, crossing, batch->record_count + 1);
    bool *is_used = WK_NEW(&batch->arena, bool, batch->value_count);
    if (!changes || !is_used) return NULL;
    for (int r = batch->record_count; r-- > first_layer;) {
        const wk_record *record = batch->records[r];
        for (int i = 0; i < record->operand_count + record->output_count; i++) {
            const wk_value *value = record->operands[i]; /* the outputs follow */
            bool is_output = i >= record->operand_count;
            if (!value || !value->record || value->record->serial < batch->records[first_layer]->serial ||
                is_used[value->number] != is_output)
                continue;
            is_used[value->number] = true;
            int sign = is_output ? 1 : -1;
            changes[r + 1].count += sign;
            changes[r + 1].bytes +=
                sign * (double)wk_shape_count(&value->shape) * wk_dtype_size(value->dtype);
        }
    }
    return changes;
}

/* The record of the second period before which a cut is cheapest, or 0 if none is cheap. */
static int cheapest_cut(wk_batch *batch, wk_repeat layers) {
    const crossing *changes = list_changes(batch, layers.start);
    crossing now = {0}, least = {0};
    int best = 0;
    for (int r = layers.start; changes && r < layers.start + 2 * layers.period; r++) {
        now = (crossing){now.count + changes[r].count, now.bytes + changes[r].bytes};
        if (r < layers.start + layers.period || now.count > MOST_CROSSING_VALUES) continue;
        if (!best || now.bytes < least.bytes) best = r, least = now;
    }
    return best;
}

static wk_repeat find_period(wk_batch *batch) {
    wk_item *items = WK_NEW(&batch->arena, wk_item, batch->record_count);
    if (!items) return (wk_repeat){0};
    for (int r = 0; r < batch->record_count; r++) {
        items[r] = wk_item_of(batch->records[r]);
        /* Layers that differ in an offset would share a program that gathers where a view would do. */
        items[r].hash = wk_hash(items[r].hash, (uint64_t)batch->records[r]->map.offset);
    }
    return wk_find_repeat(items, batch->record_count);
}

bool wk_find_layers(wk_batch *batch, wk_repeat *layers) {
    if (batch->record_count < FEWEST_LAYERS * FEWEST_RECORDS_IN_A_LAYER || !keeps_changing(batch))
        return false;
    *layers = find_period(batch);
    if (layers->period == 0) return false;
    int length = (int)wk_round_up(FEWEST_RECORDS_IN_A_LAYER, layers->period);
    int cut = layers->end - layers->start >= FEWEST_LAYERS * length ? cheapest_cut(batch, *layers) : 0;
    *layers = (wk_repeat){cut - layers->period, layers->end, length};
    return cut > 0;
}

enum {
    MOST_NODES = 32 << 10,
    PIECE_NODES = 2 << 10,
    /* With more data than this, what a cut puts in memory could cost more than the compiler does. */
    MOST_BYTES_A_NODE = 4 << 10,
};

static int node_count(const wk_record *record) {
    return record->fragment ? record->fragment->graph->node_count - record->operand_count : 1;
}

bool wk_is_too_long(const wk_batch *batch) {
    double nodes = 0, bytes = 0;
    for (int r = 0; r < batch->record_count; r++) {
        const wk_record *record = batch->records[r];
        nodes += node_count(record);
        for (int i = 0; i < record->output_count; i++) {
            const wk_value *value = record->outputs[i];
            if (value) bytes += (double)wk_shape_count(&value->shape) * wk_dtype_size(value->dtype);
        }
    }
    return nodes > MOST_NODES && bytes < nodes * MOST_BYTES_A_NODE;
}

/* A long piece ends before a record like its own first, so the layers of a deep model fall into equal pieces.
 */
int wk_piece_end(const wk_batch *batch, int start, bool is_long, int64_t update) {
    const uint64_t hash = is_long ? wk_item_of(batch->records[start]).hash : 0;
    int end = start;
    for (int64_t nodes = 0; end < batch->record_count; end++) {
        const wk_record *record = batch->records[end], *before = batch->records[wk_max(start, end - 1)];
        if (update && before->serial > update) return batch->record_count;
        if (nodes >= 2 * (int64_t)PIECE_NODES) break;
        if (record->thread == before->thread && record->piece != before->piece) break;
        if (nodes >= PIECE_NODES && wk_item_of(record).hash == hash) break;
        if (is_long) nodes += node_count(record);
    }
    return end;
}
