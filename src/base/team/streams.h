/* What a thread has streamed from memory lately, and what it expects to stream next. */
#ifndef WK_BASE_TEAM_STREAMS_H
#define WK_BASE_TEAM_STREAMS_H

#include "base/team.h"

enum { WK_REMEMBERED_STREAMS = 1024 };

/* Streams are numbered as they come. Each is expected to be the one of `period` earlier. */
typedef struct {
    bool is_stealing; /* so its tasks say nothing about its next ones */
    int64_t noted_bytes;
    int64_t count, known_count;              /* the second: when the period was last checked */
    int64_t period;                          /* or 0 */
    int64_t next, lines;                     /* the stream that is being prefetched, and how far */
    int64_t room;                            /* in lines, for prefetching further */
    uint64_t streams[WK_REMEMBERED_STREAMS]; /* the first line, and in 22 bits how many there are */
} wk_streams;

/* Says that this task reads that stretch of a weight once, so that memory sets its pace. If a thread's
 * stretches repeat, as they do from token to token, it prefetches the coming ones while it waits. */
void wk_note_stream(const void *start, size_t bytes);

/* The addresses of the stretch that this thread will most likely note next, or none. */
wk_interval wk_next_stream(void);

wk_streams *wk_own_streams(void);
/* For a rehearsal: until it is called with NULL, these are this thread's. */
void wk_use_streams(wk_streams *streams);
/* Prefetches a few more lines, unless half of the level-2 cache is waiting to be read. Returns the address of
 * the first, or 0. */
uintptr_t wk_read_ahead(wk_streams *self);

#endif
