/* What a graph proves about an integer. That tells which dimension of its table a gather or scatter moves in,
 * and whether a check of an index can fail. */
#ifndef WK_IR_RANGES_H
#define WK_IR_RANGES_H

#include "ir/graph.h"

/* Each element lies between the bounds and is a multiple of `multiple`, which is 0 if all are 0. */
typedef struct {
    int64_t lowest, highest, multiple;
} wk_range;

#define WK_ANY_RANGE ((wk_range){INT64_MIN, INT64_MAX, 1})
#define WK_EMPTY_RANGE ((wk_range){INT64_MAX, INT64_MIN, 0})
/* A search gives up after this many steps, which also bounds its recursion. */
#define WK_RANGE_VISITS 256

wk_range wk_range_union(wk_range a, wk_range b);

/* In a run whose checks pass. */
wk_range wk_range_of(const wk_graph *graph, wk_id id);

/* A search that knows about the graph's inputs; for a float, about its value as an integer. */
typedef struct wk_range_search {
    const wk_graph *graph;
    int *visits;
    wk_range (*of_input)(const struct wk_range_search *search, wk_id input, const int64_t *ignored);
    const void *context;
} wk_range_search;

/* Elements that equal `*ignored`, unless that is NULL, may lie outside the result. */
wk_range wk_range_find(const wk_range_search *search, wk_id id, const int64_t *ignored);

#endif
