/* What plan.c makes and run.c runs. */
#ifndef WK_REPLAY_PLAN_H
#define WK_REPLAY_PLAN_H

#include "replay/replay.h"
#include "trace/state.h"

/* Bytes from a tensor's address on, which a run reads or writes. They lie in the order of addresses. */
typedef struct {
    int tensor;
    int64_t bytes;
    wk_precision precision;
    bool is_result; /* its storage is as large, and nothing else refers to it */
    bool is_read, is_written;
} wk_span;

/* A tensor that must lie at that distance from the first of its span. */
typedef struct {
    int tensor, first;
    wk_address distance;
} wk_neighbour;

typedef enum { WK_FEED_SPAN, WK_FEED_VARIABLE, WK_FEED_CONSTANT, WK_FEED_SEED, WK_FEED_OFFSET } wk_feed_kind;

/* Where one of the program's inputs comes from. */
typedef struct {
    wk_feed_kind kind;
    int64_t index;      /* of the span or the variable; or the distance from the generator's offset */
    wk_value *constant; /* a reference */
} wk_feed;

struct wk_plan {
    wk_arena arena;
    wk_program *program; /* NULL if there is nothing to compute */
    int threads;
    unsigned epoch;
    wk_span *spans;
    wk_neighbour *neighbours;
    wk_feed *feeds; /* by input */
    int *targets;   /* by output: its span, or -1 if it is computed for a check */
    int span_count, neighbour_count, feed_count, target_count;
    int64_t random_count;
};

#endif
