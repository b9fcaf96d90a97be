/* Largest first, each buffer takes the lowest offset that is free for all of its life. */
#include "base/memory.h"
#include "passes/schedule.h"
#include <stdlib.h>
#include <string.h>

static int compare_sizes(const void *first, const void *second) {
    const wk_buffer *a = *(wk_buffer *const *)first, *b = *(wk_buffer *const *)second;
    return a->bytes != b->bytes ? (a->bytes < b->bytes) - (a->bytes > b->bytes) : a->first - b->first;
}

/* Saturates, so that an impossible size fails where it is allocated. */
static size_t end_of(size_t offset, size_t bytes) {
    size_t end = (offset + bytes + WK_ALIGNMENT - 1) / WK_ALIGNMENT * WK_ALIGNMENT;
    return end < SIZE_MAX / 4 ? end : SIZE_MAX / 4;
}

size_t wk_plan_memory(wk_buffer **buffers, int count, bool reuses, wk_arena *arena) {
    qsort((void *)buffers, (size_t)count, sizeof *buffers, compare_sizes);
    wk_buffer *placed = WK_NEW(arena, wk_buffer, count); /* by rising offset */
    size_t total = 0;
    for (int i = 0; i < count; i++) {
        wk_buffer *buffer = buffers[i];
        buffer->offset = reuses ? 0 : total;
        for (const wk_buffer *other = placed;
             other < placed + i && other->offset < buffer->offset + buffer->bytes; other++) {
            size_t end = end_of(other->offset, other->bytes);
            if (other->first <= buffer->last && buffer->first <= other->last && end > buffer->offset)
                buffer->offset = end;
        }
        int place = i;
        while (place > 0 && placed[place - 1].offset > buffer->offset) place--;
        memmove(placed + place + 1, placed + place, sizeof *placed * (size_t)(i - place));
        placed[place] = *buffer;
        if (end_of(buffer->offset, buffer->bytes) > total) total = end_of(buffer->offset, buffer->bytes);
    }
    return total;
}
