/* Cutting one device's graph into steps: subprograms that compute, and between them the starts and waits of
 * collectives. The result depends on nothing that differs between devices, so all have the same steps. */
#ifndef WK_SPMD_STEPS_H
#define WK_SPMD_STEPS_H

#include "spmd/partitioner/exchange.h"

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
     * and for nodes that each subprogram computes for itself: views, sources and the arithmetic of the last
     * writes. */
    int step;
    int last_use;
    int bucket;     /* an exchange's */
    int64_t offset; /* in a block of the bucket */
} wk_node_timing;

typedef struct {
    const wk_graph *graph;
    int step_count, bucket_count;
    wk_action *steps;
    wk_bucket *buckets;
    wk_node_timing *timings; /* by node */
    int *output_steps;
    int last_check; /* the last step that can meet a bad value, or WK_NO_STEP */
    /* These follow all checks and waits, and write the outputs that are left. The second runs once, for those
     * that are WK_SHARED; it is WK_NO_STEP if there are none. */
    int commit, shared_commit;
} wk_timetable;

/* When an output may be written over its input. */
typedef enum {
    WK_AFTER_CHECKS, /* as soon as no check is left, and no reader of the input */
    WK_AT_THE_END,   /* after the last wait, as any wait may fail */
    WK_SHARED,       /* after all else, as all devices of the process read the one array */
} wk_writing;

/* `writings` goes by output. The arena's escape is set. */
wk_timetable wk_order_steps(const wk_graph *graph, const wk_grid *grid, const wk_writing *writings,
                            wk_arena *arena);

#endif
