/* Lists of cache lines, which a multiplication prefetches while its arithmetic runs. */
#ifndef WK_KERNELS_LINES_H
#define WK_KERNELS_LINES_H

#include "base/numbers.h"
#include <stdbool.h>
#include <stddef.h>

enum { WK_LINE_BYTES = 64, WK_LINE_FLOATS = 16 };

/* Line i lies at `lines[i] + shift`, which need not be a valid address. */
typedef struct {
    uintptr_t *lines, shift;
    int64_t count, capacity;
} wk_line_list;

/* Appends the lines of `runs` runs of floats that start `step` apart, as far as there is room. */
static inline void wk_list_lines(wk_line_list *list, const float *first, int64_t runs, int64_t length,
                                 int64_t step) {
    if (length == step) {
        length *= runs;
        runs = 1;
    }
    uintptr_t *next = list->lines + list->count, *const full = list->lines + list->capacity,
              shift = list->shift;
    for (int64_t run = 0; run < runs; run++) {
        uintptr_t start = (uintptr_t)(first + run * step), end = start + sizeof(float) * (size_t)length;
        for (start -= start % WK_LINE_BYTES; start < end && next < full; start += WK_LINE_BYTES)
            *next++ = start - shift;
    }
    list->count = next - list->lines;
}

/* Returns the offset of `bytes` more in a scratch area of size `*used`. */
static inline size_t wk_reserve(size_t *used, int64_t bytes) {
    size_t offset = *used;
    *used += (size_t)wk_round_up(bytes, WK_LINE_BYTES);
    return offset;
}

/* Rounds up to an odd number of lines: arrays that lie this far apart don't compete for a cache's sets. */
static inline int64_t wk_odd_lines(int64_t floats) {
    return (wk_ceil_div(floats, WK_LINE_FLOATS) | 1) * WK_LINE_FLOATS;
}

/* Whether one line from each of many pixels, `step` floats apart, spreads over enough of a level-1 cache's
 * sets and few enough pages to be read where it lies. */
static inline bool wk_caches_well(int64_t step) { return step <= 192 && step % 128 != 0; }

#endif
