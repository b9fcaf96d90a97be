/* An output's memory is idle until its first write, so a temporary that dies before then can lie there. In a
 * training step, the activations that a layer saves thus take the place of the earlier layers' gradients.
 *
 * Only what is alive at the arena's peak is moved. Those buffers all overlap in time, so each output is
 * simply filled from its start. */
#include "base/memory.h"
#include "base/numbers.h"
#include "passes/rewrite.h"
#include "passes/schedule.h"
#include <stdlib.h>

enum { SMALLEST_MOVED = 64 << 10, SMALLEST_PEAK = 4 << 20, MOST_TRIED = 64 };

typedef struct {
    int port, first;
    size_t used, bytes;
} lender;

/* The task at which the arena holds most, or -1 if that is little. */
static int find_peak(const wk_schedule *schedule, wk_arena *arena) {
    double *changes = WK_NEW(arena, double, schedule->task_count + 2), alive = 0, most = SMALLEST_PEAK;
    for (int i = 0; i < schedule->temporary_count; i++) {
        const wk_buffer *buffer = schedule->temporaries[i];
        changes[buffer->first] += (double)buffer->bytes;
        changes[buffer->last + 1] -= (double)buffer->bytes;
    }
    int peak = -1;
    for (int t = 0; t < schedule->task_count; t++) {
        alive += changes[t];
        if (alive > most) most = alive, peak = t;
    }
    return peak;
}

static int written_later_first(const void *first, const void *second) {
    const lender *a = first, *b = second;
    return a->first != b->first ? b->first - a->first : a->port - b->port;
}

/* Gaps between an output's elements are not the program's to write. */
static int list_lenders(const wk_schedule *schedule, lender *lenders) {
    const wk_graph *graph = schedule->graph;
    int count = 0;
    for (int port = 0; port < graph->output_count; port++) {
        const wk_id root = wk_root(graph, graph->outputs[port].value);
        const wk_buffer *buffer = schedule->buffers[root];
        const size_t bytes = wk_layout_bytes(&graph->nodes[root], &schedule->layouts[root]);
        if (buffer && buffer->region == WK_IN_OUTPUT && buffer->port == port && bytes >= SMALLEST_MOVED &&
            wk_map_is_dense(&graph->nodes[root].shape, &schedule->layouts[root]))
            lenders[count++] = (lender){port, buffer->first, 0, bytes};
    }
    qsort(lenders, (size_t)count, sizeof *lenders, written_later_first);
    return count;
}

static int dying_later_first(const void *first, const void *second) {
    const wk_buffer *a = *(wk_buffer *const *)first, *b = *(wk_buffer *const *)second;
    if (a->last != b->last) return b->last - a->last;
    return a->bytes != b->bytes ? (a->bytes < b->bytes) - (a->bytes > b->bytes) : a->first - b->first;
}

/* Packs stay in the arena, whose alignment they rely on. */
static int list_borrowers(const wk_schedule *schedule, int peak, wk_buffer **borrowers) {
    int count = 0;
    for (int i = 0; i < schedule->temporary_count; i++) {
        wk_buffer *buffer = schedule->temporaries[i];
        if (buffer->region == WK_IN_ARENA && !buffer->is_pack && buffer->bytes >= SMALLEST_MOVED &&
            buffer->first <= peak && peak <= buffer->last)
            borrowers[count++] = buffer;
    }
    qsort((void *)borrowers, (size_t)count, sizeof *borrowers, dying_later_first);
    return count;
}

static size_t room_in(const lender *output) { return output->bytes - output->used; }

/* The fullest one that has room, or -1. */
static int best_fit(const lender *lenders, int count, size_t bytes) {
    int best = -1;
    for (int i = count; i-- > wk_max(0, count - MOST_TRIED);)
        if (room_in(&lenders[i]) >= bytes && (best < 0 || room_in(&lenders[i]) < room_in(&lenders[best])))
            best = i;
    return best;
}

void wk_lend_outputs(wk_schedule *schedule, wk_arena *arena) {
    const int peak = find_peak(schedule, arena);
    if (peak < 0) return;
    lender *lenders = WK_NEW(arena, lender, schedule->graph->output_count);
    wk_buffer **borrowers = WK_NEW(arena, wk_buffer *, schedule->temporary_count);
    const int lender_count = list_lenders(schedule, lenders),
              count = list_borrowers(schedule, peak, borrowers);
    /* The first `open` lenders have room, and are written after the borrower's death. */
    for (int i = 0, open = 0, next = 0; i < count; i++) {
        wk_buffer *buffer = borrowers[i];
        while (next < lender_count && lenders[next].first > buffer->last) lenders[open++] = lenders[next++];
        const int best = best_fit(lenders, open, buffer->bytes);
        if (best < 0) continue;
        lender *output = &lenders[best];
        buffer->region = WK_IN_OUTPUT;
        buffer->port = output->port;
        buffer->offset = output->used;
        output->used += (size_t)wk_round_up((int64_t)buffer->bytes, WK_ALIGNMENT);
        if (output->used + SMALLEST_MOVED > output->bytes) *output = lenders[--open];
    }
    wk_unlist_outputs(schedule);
}
