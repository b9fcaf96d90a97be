/* Cutting one device's graph into steps: pieces of computing, and between them the starts and waits of
 * collectives. The result depends on nothing that differs between devices, so all have the same steps. */
#ifndef WK_SPMD_STEPS_H
#define WK_SPMD_STEPS_H

#include "spmd/exchange.h"

enum { WK_NO_STEP = -1 };

typedef enum { WK_COMPUTE, WK_START, WK_WAIT } wk_action_kind;

typedef struct {
    wk_action_kind kind;
    int bucket;
} wk_action;

/* Exchanges that travel as one collective. Each of its blocks holds theirs side by side. */
typedef struct {
    wk_id first; /* has the kind, dtype and axes of all */
    int exchange_count;
    int64_t count;   /* the elements of a block */
    int start, wait; /* steps */
} wk_bucket;

typedef struct {
    /* Where the node is computed, or an exchange's operand is written into its bucket. WK_NO_STEP for inputs,
     * and for nodes that each piece computes for itself: views, sources and the arithmetic of the last
     * writes. */
    int step;
    int last_use;
    int bucket;     /* an exchange's */
    int64_t offset; /* in a block of the bucket */
} wk_timing;

typedef struct {
    const wk_graph *graph;
    int step_count, bucket_count;
    wk_action *steps;
    wk_bucket *buckets;
    wk_timing *timings; /* by node */
    int *output_steps;
    int last_check; /* the last step that can meet a bad value, or WK_NO_STEP */
    /* Inputs are overwritten in these two steps alone, which follow all checks and waits. The second writes
     * what several devices of a process share, and runs once; it is WK_NO_STEP unless that is needed. */
    int commit, shared_commit;
} wk_timetable;

/* `may_fail` goes by node, and `is_shared` by output. The arena's escape is set. */
wk_timetable wk_order_steps(const wk_graph *graph, const wk_grid *grid, const bool *may_fail,
                            const bool *is_shared, wk_arena *arena);

/* The elements of one of an exchange's blocks. */
int64_t wk_block_count(const wk_graph *graph, wk_id exchange);

#endif
