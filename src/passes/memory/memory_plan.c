/* Largest first, each buffer takes a place that is free for all of its life.
 *
 * Steps give the lower part of an array to the first thread and the upper part to the last, and writing a
 * line that another core holds is slow. So a buffer prefers to share its middle with an earlier one: the
 * memory below that point then stays with the same cores. Where this would cost much memory, each takes the
 * lowest place.
 *
 * That takes quadratic time, so a long program is planned by memory_sweep.c instead. */
#include "base/memory.h"
#include "passes/schedule.h"
#include <stdlib.h>
#include <string.h>

enum { SMALLEST_CENTRED = 32 << 10, MOST_CENTRES = 16, FREE_EXTRA_BYTES = 1 << 20, MOST_BUFFERS = 2048 };

typedef struct {
    wk_buffer *placed; /* by rising offset */
    int placed_count, centre_count;
    size_t centres[MOST_CENTRES];
} planner;

static int compare_sizes(const void *first, const void *second) {
    const wk_buffer *a = *(wk_buffer *const *)first, *b = *(wk_buffer *const *)second;
    return a->bytes != b->bytes ? (a->bytes < b->bytes) - (a->bytes > b->bytes) : a->first - b->first;
}

/* Saturates, so that an impossible size fails where it is allocated. */
static size_t end_of(const wk_buffer *buffer) {
    size_t end = (buffer->offset + buffer->bytes + WK_ALIGNMENT - 1) / WK_ALIGNMENT * WK_ALIGNMENT;
    return end < SIZE_MAX / 4 ? end : SIZE_MAX / 4;
}

/* The lowest offset from `offset` on that is free for the buffer. */
static size_t first_fit(const planner *self, const wk_buffer *buffer, size_t offset) {
    for (int i = 0; i < self->placed_count && self->placed[i].offset < offset + buffer->bytes; i++) {
        const wk_buffer *other = &self->placed[i];
        if (other->first <= buffer->last && buffer->first <= other->last && end_of(other) > offset)
            offset = end_of(other);
    }
    return offset;
}

static size_t centred_fit(planner *self, const wk_buffer *buffer) {
    for (int i = 0; i < self->centre_count; i++) {
        size_t offset = (self->centres[i] - buffer->bytes / 2) / WK_ALIGNMENT * WK_ALIGNMENT;
        if (first_fit(self, buffer, offset) == offset) return offset;
    }
    size_t offset = first_fit(self, buffer, 0);
    if (self->centre_count < MOST_CENTRES) self->centres[self->centre_count++] = offset + buffer->bytes / 2;
    return offset;
}

static size_t place_all(wk_buffer **buffers, int count, bool centres, wk_arena *arena) {
    planner self = {.placed = WK_NEW(arena, wk_buffer, count)};
    size_t total = 0;
    for (int i = 0; i < count; i++) {
        wk_buffer *buffer = buffers[i];
        buffer->offset = centres && buffer->bytes >= SMALLEST_CENTRED ? centred_fit(&self, buffer)
                                                                      : first_fit(&self, buffer, 0);
        int place = self.placed_count++;
        while (place > 0 && self.placed[place - 1].offset > buffer->offset) place--;
        memmove(self.placed + place + 1, self.placed + place, sizeof *buffer * (size_t)(i - place));
        self.placed[place] = *buffer;
        if (end_of(buffer) > total) total = end_of(buffer);
    }
    return total;
}

size_t wk_plan_memory(wk_buffer **buffers, int count, bool reuses, wk_arena *arena) {
    if (!reuses) {
        for (int i = 0; i < count; i++) buffers[i]->offset = i ? end_of(buffers[i - 1]) : 0;
        return count ? end_of(buffers[count - 1]) : 0;
    }
    if (count > MOST_BUFFERS) return wk_plan_by_sweep(buffers, count, arena);
    qsort((void *)buffers, (size_t)count, sizeof *buffers, compare_sizes);
    size_t tightest = place_all(buffers, count, false, arena);
    if (count == 0 || buffers[0]->bytes < SMALLEST_CENTRED) return tightest;
    size_t *lowest = WK_NEW(arena, size_t, count);
    for (int i = 0; i < count; i++) lowest[i] = buffers[i]->offset;
    size_t centred = place_all(buffers, count, true, arena);
    if (centred <= tightest + tightest / 32 + FREE_EXTRA_BYTES) return centred;
    for (int i = 0; i < count; i++) buffers[i]->offset = lowest[i];
    return tightest;
}

struct wk_relocation {
    wk_relocation *next;
    int64_t *offset;
    const wk_buffer *buffer;
};

void wk_relocate_later(wk_relocation **list, int64_t *offset, const wk_buffer *buffer, wk_arena *arena) {
    *list = WK_KEEP(arena, wk_relocation, {*list, offset, buffer});
}

void wk_apply_relocations(const wk_relocation *list) {
    for (; list; list = list->next) *list->offset += (int64_t)list->buffer->offset;
}
