/* A decoder reads its weights in the same order for each token, and each worker the same part of them. So a
 * thread can tell from its own past what it will read next, also across programs and calls of the host. A
 * wrong guess costs only bandwidth, since a prefetch never faults. */
#include "base/team/streams.h"
#include "base/numbers.h"

enum { LINE_BYTES = 64, LENGTH_BITS = 22, MOST_LINES = (1 << LENGTH_BITS) - 1, LINES_AT_ONCE = 8 };

static _Thread_local struct {
    wk_streams *borrowed, own;
} thread;

wk_streams *wk_own_streams(void) { return thread.borrowed ? thread.borrowed : &thread.own; }
void wk_use_streams(wk_streams *streams) { thread.borrowed = streams; }

static uint64_t *stream_at(wk_streams *self, int64_t number) {
    return &self->streams[(uint64_t)number % WK_REMEMBERED_STREAMS];
}

static int64_t start_of(uint64_t stream) { return (int64_t)(stream >> LENGTH_BITS); }
static int64_t length_of(uint64_t stream) { return (int64_t)(stream & MOST_LINES); }

/* A stretch that goes on where the last one ended joins it, however many tasks a share has. */
void wk_note_stream(const void *start, size_t bytes) {
    wk_streams *self = wk_own_streams();
    if (self->is_stealing) return;
    self->noted_bytes += (int64_t)bytes;
    const uint64_t last = *stream_at(self, self->count - 1);
    int64_t first = (int64_t)((uintptr_t)start / LINE_BYTES);
    const int64_t end = (int64_t)(((uintptr_t)start + bytes + LINE_BYTES - 1) / LINE_BYTES);
    if (first > start_of(last) && first <= start_of(last) + length_of(last))
        first = start_of(last);
    else
        self->count++;
    *stream_at(self, self->count - 1) =
        (uint64_t)first << LENGTH_BITS | (uint64_t)wk_min(end - first, MOST_LINES);
}

static bool repeats(wk_streams *self, int64_t period) {
    return start_of(*stream_at(self, self->count - 1)) ==
           start_of(*stream_at(self, self->count - 1 - period));
}

static void catch_up(wk_streams *self) {
    self->known_count = self->count;
    if (!self->period || !repeats(self, self->period)) {
        self->period = self->next = 0;
        for (int64_t period = 1; !self->period && period < wk_min(self->count, WK_REMEMBERED_STREAMS);
             period++)
            if (repeats(self, period)) self->period = period;
    }
    if (self->next < self->count) self->next = self->count, self->lines = 0;
    self->room = wk_level2_bytes() / 2 / LINE_BYTES - self->lines;
    for (int64_t number = self->count; number < self->next; number++)
        self->room -= length_of(*stream_at(self, number - self->period));
}

wk_interval wk_next_stream(void) {
    wk_streams *self = wk_own_streams();
    if (self->known_count != self->count) catch_up(self);
    const uint64_t stream = self->period ? *stream_at(self, self->count - self->period) : 0;
    return (wk_interval){start_of(stream) * LINE_BYTES, (start_of(stream) + length_of(stream)) * LINE_BYTES};
}

uintptr_t wk_read_ahead(wk_streams *self) {
    if (self->known_count != self->count) catch_up(self);
    if (self->room <= 0 || self->next - self->period >= self->count) return 0;
    const uint64_t stream = *stream_at(self, self->next - self->period);
    const uintptr_t first = (uintptr_t)(start_of(stream) + self->lines) * LINE_BYTES;
    const int64_t lines = wk_min(LINES_AT_ONCE, length_of(stream) - self->lines);
    for (uintptr_t line = first; line < first + (uintptr_t)lines * LINE_BYTES; line += LINE_BYTES)
        __builtin_prefetch((const void *)line, 0, 2); /* NOLINT(performance-no-int-to-ptr) */
    self->room -= lines;
    if ((self->lines += lines) >= length_of(stream)) self->next++, self->lines = 0;
    return first;
}
