/* The two passes from a graph of whole values to the graph of one device. They allocate from an arena whose
 * escape is set. */
#ifndef WK_SPMD_PASSES_H
#define WK_SPMD_PASSES_H

#include "spmd/partitioner/split.h"

/* The split that a value's users would like it to have. */
typedef struct {
    wk_split split;
    unsigned indifferent; /* the axes on which any cut will do */
} wk_wish;

typedef struct {
    const wk_graph *graph; /* simplified, and without degenerate or dead nodes */
    wk_grid grid;
    const wk_sharding *inputs;
    wk_sharding *outputs;  /* wk_partition settles those that are WK_ANY_SHARDING */
    const wk_wish *wishes; /* by node */
} wk_problem;

/* Finds the wishes: carries splits forwards from inputs and annotations, and then backwards from their uses.
 */
const wk_wish *wk_propagate(const wk_problem *problem, wk_arena *arena);

/* The graph of one device, over its shards and with the exchanges of exchange.h. The graphs of two devices
 * differ only in sizes, numbers and views. A node that can fail has its node in `problem->graph` as its
 * origin. Counts the kernels that no rule could divide. */
wk_graph *wk_partition(const wk_problem *problem, const wk_device *device, int *unpartitioned,
                       wk_arena *arena);

#endif
