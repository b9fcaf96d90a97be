/* A set of free ranges of memory. Neighbours merge, and a block is cut from the lowest range that holds it.
 * Each operation takes time logarithmic in the number of ranges. */
#ifndef WK_RUNTIME_EXTENTS_H
#define WK_RUNTIME_EXTENTS_H

#include <stddef.h>

/* Stands at the end of the free memory that it describes, so that cutting a block touches no new page. An
 * empty set is NULL. */
typedef struct wk_extent wk_extent;

/* Sizes are multiples of the page size. */
void wk_extents_add(wk_extent **set, void *start, size_t bytes);
/* NULL if no range is large enough. */
void *wk_extents_cut(wk_extent **set, size_t bytes);
/* Empties the set. */
void wk_extents_release(wk_extent **set, void (*release)(void *start, size_t bytes));

#endif
