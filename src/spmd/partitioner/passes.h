/* The two passes from a graph of whole values to the graph of one device. They allocate from an arena whose
 * escape is set. */
#ifndef WK_SPMD_PASSES_H
#define WK_SPMD_PASSES_H

#include "spmd/partitioner/exchange.h"
#include "spmd/partitioner/rules.h"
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

/* For wk_partition: choosing how to divide a node, and writing one device's share of it. */

/* How an operand is to be had. */
typedef struct {
    const wk_split *split;
    unsigned partial;
    unsigned gathered; /* the axes along which a whole copy is at hand */
    int64_t bytes;     /* of the whole */
} wk_offer;

/* Gives a way to each axis that `choice` has not divided yet. Returns whether some axis cuts an operand, and
 * the op has no way for it. */
bool wk_choose(const wk_problem *problem, wk_id id, const wk_offer *offers, wk_choice *choice);

/* `operands` are the local values, split as `choice` says. The result is partial only where it is to be
 * summed. A `constant` or `undefined` node takes whatever split the choice gives its result. */
wk_part wk_localize(const wk_local *local, const wk_graph *graph, wk_id id, const wk_choice *choice,
                    const wk_id *operands);

#endif
