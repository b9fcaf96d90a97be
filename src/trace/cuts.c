/* Automatic barriers, for a loop that never asks for a result.
 *
 * The cut need not be where the recording stands. By the time there are too many records, the loop shows as
 * a period in them, and whole periods are run as programs of their own, which all have the same key. */
#include "base/counters.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "trace/batch.h"

enum {
    /* When to look for a period. That is more than one pass through most models, which stays one program. */
    RECORD_LIMIT = 8192,
    /* With no period in sight the limit doubles, up to this. */
    MOST_RECORDS = 65536,
    /* Short periods are run several at a time, to fuse across them. */
    FEWEST_RECORDS_IN_A_PROGRAM = 128,
    /* Memory that only pending records keep alive, and how much new memory makes it worth counting. */
    HELD_BYTES_LIMIT = 32 << 20,
    BYTES_BETWEEN_COUNTS = 1 << 20,
};

static int record_limit = RECORD_LIMIT;

/* Counted only after memory was added, typically a batch of data: a point that repeats, and never the middle
 * of an optimizer's update, when old parameters are held but the new ones take no memory yet. */
static bool holds_too_much(void) {
    wk_trace *trace = &wk_the_trace;
    if (trace->new_bytes < BYTES_BETWEEN_COUNTS) return false;
    trace->new_bytes = 0;
    trace->sweep++;
    size_t held = 0;
    for (const wk_record *record = trace->first; record; record = record->later) {
        for (int i = 0; i < record->operand_count; i++) {
            wk_value *value = record->operands[i];
            if (value->holders == 0 && value->sweep != trace->sweep) held += value->memory.bytes;
            value->sweep = trace->sweep;
        }
    }
    return held > HELD_BYTES_LIMIT;
}

typedef struct {
    uint64_t hash;
    int64_t serial;
    int border; /* scratch for find_repeat */
} item;

static void list_items(item *items) {
    wk_key key;
    wk_key_start(&key);
    for (const wk_record *record = wk_the_trace.first; record; record = record->later, items++) {
        key.count = 0;
        wk_key_add_record(&key, record);
        *items = (item){.hash = wk_key_hash(&key), .serial = record->serial};
    }
    wk_key_free(&key);
}

typedef struct {
    int start, end, period;
} repeat;

/* The longest stretch that repeats at least twice and reaches the last quarter of the items; that quarter
 * may still hold work that is about to be dropped. Knuth, Morris and Pratt's table, built backwards from
 * there, gives the period of each candidate. A period of 0 means that no long stretch repeats. */
static repeat find_repeat(item *items, int count) {
    int window = count - count / 4;
    item *last = &items[window - 1];
    repeat found = {.end = window};
    for (int i = 1, border = 0; i < window; i++) {
        while (border > 0 && last[-i].hash != last[-border].hash) border = last[1 - border].border;
        if (last[-i].hash == last[-border].hash) border++;
        last[-i].border = border;
        int length = i + 1;
        if (2 * border >= length && 2 * length >= window)
            found = (repeat){window - length, window, length - border};
    }
    while (found.period && found.end < count && items[found.end].hash == items[found.end - found.period].hash)
        found.end++;
    return found;
}

static wk_status cut_after(int64_t serial, wk_trace_error *error) {
    wk_count(WK_COUNTER_automatic_barriers, 1);
    return wk_run_until(serial, error);
}

/* Runs what precedes the stretch, then its periods but for the last, whose end may not be recorded yet. What
 * is left starts with a period, so the next cuts fall at the same place in the loop. */
static wk_status cut_periods(const item *items, repeat found, bool *has_cut, wk_trace_error *error) {
    if (found.period == 0) return WK_OK;
    int length = (int)wk_round_up(FEWEST_RECORDS_IN_A_PROGRAM, found.period);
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

    item *items = wk_alloc(sizeof(item) * (size_t)count);
    if (!items) return wk_trace_no_memory(error);
    list_items(items);
    bool has_cut = false;
    wk_status status = cut_periods(items, find_repeat(items, count), &has_cut, error);
    wk_free(items);
    if (!has_cut && (too_heavy || count >= MOST_RECORDS)) {
        status = cut_after(INT64_MAX, error);
    } else if (!has_cut) {
        record_limit *= 2;
    }
    wk_the_trace.new_bytes = 0;
    return status;
}
