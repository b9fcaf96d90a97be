/* What a graph proves about an index. That tells which dimension of its table a gather or scatter moves in.
 */
#ifndef WK_SPMD_RANGES_H
#define WK_SPMD_RANGES_H

#include "ir/graph.h"

/* Each element lies between the bounds and is a multiple of `multiple`, which is 0 if all are 0. */
typedef struct {
    int64_t lowest, highest, multiple;
} wk_range;

/* For an i64 value, in a run whose checks pass. */
wk_range wk_range_of(const wk_graph *graph, wk_id id);

#endif
