#include "runtime/pool.h"
#include "base/memory.h"
#include "base/os.h"

/* Large blocks are cut from regions of address space, lowest address first, and freed neighbours merge. So
 * the same warm pages serve blocks of any size: a training step's backward reuses what its forward freed. */
#define REGION_BYTES ((size_t)256 << 20)
#define REVIEW_NANOSECONDS 5000000000

#ifdef __SANITIZE_ADDRESS__
#define SMALLEST_POOLED SIZE_MAX /* so that the sanitizer knows every block's bounds */
#else
#define SMALLEST_POOLED ((size_t)32 << 10)
#endif

/* Stands at the start of the free memory that it describes. */
typedef struct extent {
    struct extent *next;
    size_t bytes;
} extent;

static extent *free_extents; /* by rising address */
static _Atomic size_t in_use, most_in_use;
static size_t peak, recent_peak;
static int64_t next_review;

static size_t whole_pages(size_t bytes) {
    size_t page = wk_os_page_size();
    return (bytes + page - 1) / page * page;
}

static void merge_with_next(extent *first) {
    if ((char *)first + first->bytes != (char *)first->next) return;
    first->bytes += first->next->bytes;
    first->next = first->next->next;
}

static void add_extent(void *start, size_t bytes) {
    extent **link = &free_extents, *before = NULL, *added = start;
    for (; *link && (uintptr_t)*link < (uintptr_t)added; link = &before->next) before = *link;
    *added = (extent){*link, bytes};
    *link = added;
    merge_with_next(added);
    if (before) merge_with_next(before);
}

static void *cut_extent(size_t bytes) {
    extent **link = &free_extents;
    while (*link && (*link)->bytes < bytes) link = &(*link)->next;
    extent *found = *link;
    if (!found) return NULL;
    *link = found->next;
    if (found->bytes > bytes) {
        *link = (extent *)((char *)found + bytes);
        **link = (extent){found->next, found->bytes - bytes};
    }
    return found;
}

static void unmap_free_extents(void) {
    while (free_extents) {
        extent *first = free_extents;
        free_extents = first->next;
        wk_os_unmap(first, first->bytes);
    }
    peak = in_use;
}

static void *take_pages(size_t bytes) {
    void *block = cut_extent(bytes);
    if (block) return block;
    /* What is free is too scattered for this block, and keeping it would only raise the peak. */
    unmap_free_extents();
    block = wk_os_map(bytes + REGION_BYTES);
    if (!block) return wk_os_map(bytes);
    add_extent((char *)block + bytes, REGION_BYTES);
    return block;
}

/* Gives memory back once the process has for a while needed less than half of its peak. */
static void review(void) {
    int64_t now = wk_os_nanoseconds();
    if (now < next_review) return;
    if (recent_peak < peak / 2) unmap_free_extents();
    recent_peak = in_use;
    next_review = now + REVIEW_NANOSECONDS;
}

static void count_taken(size_t bytes) {
    size_t now = atomic_fetch_add(&in_use, bytes) + bytes;
    if (now > most_in_use) most_in_use = now;
}

void *wk_pool_take(size_t bytes) {
    if (bytes < SMALLEST_POOLED) {
        void *block = wk_alloc_aligned(bytes);
        if (block) count_taken(bytes);
        return block;
    }
    if (wk_allocation_should_fail() || bytes > SIZE_MAX / 2) return NULL;
    wk_os_lock(WK_LOCK_POOL);
    void *block = take_pages(whole_pages(bytes));
    if (block) count_taken(bytes);
    if (in_use > peak) peak = in_use;
    if (in_use > recent_peak) recent_peak = in_use;
    wk_os_unlock(WK_LOCK_POOL);
    return block;
}

void wk_pool_give(void *block, size_t bytes) {
    if (!block) return;
    in_use -= bytes;
    if (bytes < SMALLEST_POOLED) {
        wk_free(block);
        return;
    }
    wk_os_lock(WK_LOCK_POOL);
    add_extent(block, whole_pages(bytes));
    review();
    wk_os_unlock(WK_LOCK_POOL);
}

void wk_pool_trim(void) {
    wk_os_lock(WK_LOCK_POOL);
    unmap_free_extents();
    wk_os_unlock(WK_LOCK_POOL);
}

size_t wk_pool_bytes_in_use(void) { return in_use; }

size_t wk_pool_most_bytes_in_use(void) { return most_in_use; }
