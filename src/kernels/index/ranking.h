/* Sorting and selecting among items with unsigned keys.
 *
 * PyTorch's sort, topk and mode leave ties to the GNU C++ library's heap, introselect and introsort.
 * Those below make the same exchanges, so equal keys end in the same order. */
#ifndef WK_KERNELS_RANKING_H
#define WK_KERNELS_RANKING_H

#include <stdint.h>

typedef struct {
    uint64_t key;
    int64_t position;
} wk_ranked;

/* Keeps the order of equal keys. Returns `items` or `spare`, which is as long: whichever holds the result. */
wk_ranked *wk_sort_stably(wk_ranked *items, wk_ranked *spare, int64_t count);
void wk_sort_quickly(wk_ranked *items, int64_t count);
/* Puts the item of that rank in its place, with none larger before it and none smaller after it. */
void wk_select_rank(wk_ranked *items, int64_t count, int64_t rank);
/* The same by Sedgewick's quickselect, as PyTorch's kthvalue. */
void wk_quickselect(wk_ranked *items, int64_t count, int64_t rank);

/* A heap keeps the smallest items that it has met, the largest of them first. */
void wk_heap_make(wk_ranked *heap, int64_t size);
/* Exchanges each candidate that is smaller for the heap's largest. */
void wk_heap_offer(wk_ranked *heap, int64_t size, wk_ranked *candidates, int64_t count);
void wk_heap_sort(wk_ranked *heap, int64_t size);

#endif
