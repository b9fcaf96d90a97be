/* Small integer helpers. */
#ifndef WK_BASE_NUMBERS_H
#define WK_BASE_NUMBERS_H

#include <stdint.h>

#define WK_COUNT_OF(array) ((int)(sizeof(array) / sizeof((array)[0])))

static inline int64_t wk_min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t wk_max(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t wk_abs(int64_t a) { return a < 0 ? -a : a; }
static inline int64_t wk_ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
static inline int64_t wk_round_up(int64_t a, int64_t multiple) { return wk_ceil_div(a, multiple) * multiple; }

/* Folds one word into a running hash. */
static inline uint64_t wk_hash(uint64_t hash, uint64_t word) {
    hash = (hash ^ word) * 0x9e3779b97f4a7c15u;
    return hash ^ (hash >> 29);
}

#endif
