/* Fresh pages cost a fault each, so blocks from 32 KiB up come from a pool on huge pages, where freed
 * neighbours merge. The pool returns its free pages once the process has needed less than half of its peak
 * for five seconds, which it checks whenever any block is freed. */
#include "runtime/pool.h"
#include "base/memory.h"
#include "base/os.h"
#include "runtime/extents.h"

/* Large blocks are cut from regions of address space, lowest address first, and freed neighbours merge. So
 * the same warm pages serve blocks of any size: a training step's backward reuses what its forward freed. */
#define REGION_BYTES ((size_t)256 << 20)
#define REVIEW_NANOSECONDS 5000000000

#ifdef __SANITIZE_ADDRESS__
#define SMALLEST_POOLED SIZE_MAX /* so that the sanitizer knows every block's bounds */
#else
#define SMALLEST_POOLED ((size_t)32 << 10)
#endif

static wk_extent *free_extents;
static _Atomic size_t in_use, most_in_use;
static size_t peak, recent_peak;
static _Atomic int64_t next_review;

static size_t whole_pages(size_t bytes) {
    size_t page = wk_os_page_size();
    return (bytes + page - 1) / page * page;
}

static void unmap_free_extents(void) {
    wk_extents_release(&free_extents, wk_os_unmap);
    peak = in_use;
}

static void *take_pages(size_t bytes) {
    void *block = wk_extents_cut(&free_extents, bytes);
    if (block) return block;
    /* What is free is too scattered for this block, and keeping it would only raise the peak. */
    unmap_free_extents();
    block = wk_os_map(bytes + REGION_BYTES);
    if (!block) return wk_os_map(bytes);
    wk_extents_add(&free_extents, (char *)block + bytes, REGION_BYTES);
    return block;
}

/* Gives memory back once the process has for a while needed less than half of its peak. */
static void review(void) {
    int64_t now = wk_os_nanoseconds();
    if (now < next_review) return;
    wk_os_lock(WK_LOCK_POOL);
    if (now >= next_review) {
        if (recent_peak < peak / 2) unmap_free_extents();
        recent_peak = in_use;
        next_review = now + REVIEW_NANOSECONDS;
    }
    wk_os_unlock(WK_LOCK_POOL);
}

static void count_taken(size_t bytes) {
    size_t now = atomic_fetch_add(&in_use, bytes) + bytes;
    if (now > most_in_use) most_in_use = now;
}

/* While a model moves to the device, the heap would keep the pages of its old tensors beside the new ones.
 * The record only rises, so a steady loop never pays for this. */
static void trim_heap_after_growth(void) {
    static _Atomic size_t due = (size_t)16 << 20;
    const size_t most = most_in_use;
    if (most < due) return;
    due = most + most / 16 + ((size_t)8 << 20);
    wk_os_trim_heap();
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
    trim_heap_after_growth();
    return block;
}

void wk_pool_give(void *block, size_t bytes) {
    if (!block) return;
    in_use -= bytes;
    if (bytes < SMALLEST_POOLED) {
        wk_free(block);
    } else {
        wk_os_lock(WK_LOCK_POOL);
        wk_extents_add(&free_extents, block, whole_pages(bytes));
        wk_os_unlock(WK_LOCK_POOL);
    }
    review();
}

void wk_pool_trim(void) {
    wk_os_lock(WK_LOCK_POOL);
    unmap_free_extents();
    wk_os_unlock(WK_LOCK_POOL);
    wk_os_trim_heap();
}

size_t wk_pool_bytes_in_use(void) { return in_use; }

size_t wk_pool_most_bytes_in_use(void) { return most_in_use; }
