/* The one way to the heap, so that tests can make any allocation fail. */
#ifndef WK_BASE_MEMORY_H
#define WK_BASE_MEMORY_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define WK_ALIGNMENT 64

/* Zeroed memory, or NULL. */
void *wk_alloc(size_t bytes);
static inline void *wk_alloc_array(size_t count, size_t size) { return wk_alloc(count * size); }
/* As realloc: on NULL the old block stays valid. New bytes are not zeroed. */
void *wk_resize(void *block, size_t bytes);
/* Uninitialised memory aligned to WK_ALIGNMENT, or NULL. */
void *wk_alloc_aligned(size_t bytes);
void wk_free(void *block);

/* Freed blocks of one size, for objects that are made and freed by the hundred. The caller keeps other
 * threads out. */
typedef struct {
    size_t bytes;
    void *first;
    int count;
} wk_stock;

/* As wk_alloc and wk_free. */
void *wk_stock_take(wk_stock *stock);
void wk_stock_give(wk_stock *stock, void *block);

/* For tests: lets `count` allocations succeed and fails the next, once. A negative count disarms.
 * Returns whether an earlier request was still waiting. */
bool wk_fail_allocation_after(int64_t count);
/* For tests: while `armed`, an allocation fails if none has yet been made through the same chain of calls.
 * Returns how many have failed in this way. */
int wk_fail_new_allocations(bool armed);
/* Asked by every allocator before it allocates. */
bool wk_allocation_should_fail(void);

#endif
