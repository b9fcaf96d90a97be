/* Choosing how to divide a node, by the bytes that each way moves. */
#ifndef WK_SPMD_CHOOSE_H
#define WK_SPMD_CHOOSE_H

#include "spmd/partitioner/passes.h"
#include "spmd/partitioner/rules.h"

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

#endif
