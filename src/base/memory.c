#include "base/memory.h"
#include "base/os.h"
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_CHAINS = 1 << 16, SMALL_BYTES = 1024 };

/* The sanitizer should know when each block ends. */
#ifdef __SANITIZE_ADDRESS__
enum { MOST_IN_STOCK = 0 };
#else
enum { MOST_IN_STOCK = 4096 };
#endif

static _Atomic int64_t countdown = -1;
static atomic_bool fails_new_chains;
static _Atomic uint64_t chains[MOST_CHAINS];
static atomic_int chain_count;

bool wk_fail_allocation_after(int64_t count) { return atomic_exchange(&countdown, count) >= 0; }

int wk_fail_new_allocations(bool armed) {
    fails_new_chains = armed;
    return chain_count;
}

static bool is_new_chain(void) {
    uint64_t chain = wk_os_hash_callers() | 1;
    for (uint64_t slot = chain >> 32; chain_count < MOST_CHAINS / 2; slot++) {
        uint64_t found = 0;
        if (atomic_compare_exchange_strong(&chains[slot % MOST_CHAINS], &found, chain)) return ++chain_count;
        if (found == chain) break;
    }
    return false;
}

bool wk_allocation_should_fail(void) {
    if (atomic_load_explicit(&fails_new_chains, memory_order_relaxed)) return is_new_chain();
    return atomic_load_explicit(&countdown, memory_order_relaxed) >= 0 &&
           atomic_fetch_sub(&countdown, 1) == 0;
}

/* Before glibc 2.41, only malloc takes from the thread's cache of small blocks. */
void *wk_alloc(size_t bytes) {
    if (wk_allocation_should_fail()) return NULL;
    if (bytes > SMALL_BYTES) return calloc(1, bytes);
    void *block = malloc(bytes ? bytes : 1);
    __asm__("" : "+r"(block)); /* or the compiler would make a calloc of the two calls */
    return block ? memset(block, 0, bytes) : NULL;
}

void *wk_stock_take(wk_stock *stock) {
    void *block = stock->first;
    if (!block) return wk_alloc(stock->bytes);
    if (wk_allocation_should_fail()) return NULL;
    memcpy((void *)&stock->first, block, sizeof block);
    stock->count--;
    for (size_t at = 0; stock->first && at < stock->bytes; at += WK_ALIGNMENT)
        __builtin_prefetch((char *)stock->first + at, 1);
    return memset(block, 0, stock->bytes);
}

void wk_stock_give(wk_stock *stock, void *block) {
    if (stock->count >= MOST_IN_STOCK) {
        free(block);
        return;
    }
    memcpy(block, (void *)&stock->first, sizeof block);
    stock->first = block;
    stock->count++;
}

void *wk_resize(void *block, size_t bytes) {
    return wk_allocation_should_fail() ? NULL : realloc(block, bytes ? bytes : 1);
}

void *wk_alloc_aligned(size_t bytes) {
    if (wk_allocation_should_fail() || bytes > SIZE_MAX / 2) return NULL;
    size_t lines = bytes ? (bytes + WK_ALIGNMENT - 1) / WK_ALIGNMENT : 1;
    return aligned_alloc(WK_ALIGNMENT, lines * WK_ALIGNMENT);
}

void wk_free(void *block) { free(block); }
