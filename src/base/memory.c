#include "base/memory.h"
#include <stdatomic.h>
#include <stdlib.h>

static _Atomic int64_t countdown = -1;

bool wk_fail_allocation_after(int64_t count) { return atomic_exchange(&countdown, count) >= 0; }

bool wk_allocation_should_fail(void) {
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
