#include "base/memory.h"
#include "base/os.h"
#include <stdatomic.h>
#include <stdlib.h>

enum { MOST_CHAINS = 1 << 16 };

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

void *wk_alloc(size_t bytes) { return wk_allocation_should_fail() ? NULL : calloc(1, bytes ? bytes : 1); }

void *wk_resize(void *block, size_t bytes) {
    return wk_allocation_should_fail() ? NULL : realloc(block, bytes ? bytes : 1);
}

void *wk_alloc_aligned(size_t bytes) {
    if (wk_allocation_should_fail() || bytes > SIZE_MAX / 2) return NULL;
    size_t lines = bytes ? (bytes + WK_ALIGNMENT - 1) / WK_ALIGNMENT : 1;
    return aligned_alloc(WK_ALIGNMENT, lines * WK_ALIGNMENT);
}

void wk_free(void *block) { free(block); }
