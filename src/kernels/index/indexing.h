/* Gather and scatter: moving elements between an array and computed positions in a flat table. */
#ifndef WK_KERNELS_INDEXING_H
#define WK_KERNELS_INDEXING_H

#include "base/shape.h"
#include "base/team.h"

/* What a scatter does to the entry that is in place. The extremes keep NaN. */
typedef enum { WK_REPLACE, WK_ADD_TO, WK_MULTIPLY_BY, WK_KEEP_LARGER, WK_KEEP_SMALLER } wk_combination;

/* Element i of `shape`, which is not empty, pairs values[i . value_strides] with
 * table[table_map(i) + index[i . index_strides]]. */
typedef struct {
    wk_dtype dtype;
    wk_shape shape;
    wk_map table_map;
    int64_t value_strides[WK_MAX_RANK], index_strides[WK_MAX_RANK];
    int64_t table_count;
    wk_combination combination;
    int64_t index_limit; /* if not 0, an index that is negative or reaches it has failed the run already */
} wk_indexing;

/* Both are false if a position lies outside the table; a scatter has then written nothing, unless
 * an index breaks the limit. Its result is that of going in row-major order. */
bool wk_gather(const wk_indexing *indexing, const void *table, const int64_t *index, void *values,
               const wk_workspace *workspace);
bool wk_scatter(const wk_indexing *indexing, void *table, const int64_t *index, const void *values,
                const wk_workspace *workspace);

#endif
