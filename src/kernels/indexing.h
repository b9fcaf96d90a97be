/* Gather and scatter: moving elements between an array and computed positions in a flat table. */
#ifndef WK_KERNELS_INDEXING_H
#define WK_KERNELS_INDEXING_H

#include "base/shape.h"
#include "base/team.h"

/* Element i of `shape`, which is not empty, pairs values[i . value_strides] with
 * table[table_map(i) + index[i . index_strides]]. */
typedef struct {
    wk_dtype dtype;
    wk_shape shape;
    wk_map table_map;
    int64_t value_strides[WK_MAX_RANK], index_strides[WK_MAX_RANK];
    int64_t table_count;
    bool accumulates; /* scatter adds instead of writing */
} wk_indexing;

/* Whether every position lies in the table. Costs time in proportion to the indices, not the elements. */
bool wk_indexing_in_bounds(const wk_indexing *indexing, const int64_t *index);
/* Both need positions that are in bounds. Scatter's result is that of going in row-major order. */
void wk_gather(const wk_indexing *indexing, const void *table, const int64_t *index, void *values,
               const wk_workspace *workspace);
void wk_scatter(const wk_indexing *indexing, void *table, const int64_t *index, const void *values,
                const wk_workspace *workspace);

#endif
