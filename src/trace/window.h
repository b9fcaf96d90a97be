/* A tensor as the host sees it: a strided window on a storage. */
#ifndef WK_TRACE_WINDOW_H
#define WK_TRACE_WINDOW_H

#include "base/dtype.h"
#include "base/shape.h"

/* Names one byte of one storage: a marker bit, the storage's slot, and the byte's offset. */
typedef uint64_t wk_address;

#define WK_OFFSET_BITS 38
#define WK_SLOT_BITS 24

static inline wk_address wk_slot_address(uint32_t slot) {
    return ((wk_address)1 << WK_SLOT_BITS | slot) << WK_OFFSET_BITS;
}
static inline uint32_t wk_address_slot(wk_address address) {
    return (uint32_t)(address >> WK_OFFSET_BITS) & ((1u << WK_SLOT_BITS) - 1);
}
static inline int64_t wk_address_offset(wk_address address) {
    return (int64_t)(address & (((wk_address)1 << WK_OFFSET_BITS) - 1));
}

typedef struct {
    wk_address address; /* of element (0, 0, ...); may be 0 if there are no elements */
    wk_dtype dtype;
    wk_shape shape;
    int64_t strides[WK_MAX_RANK]; /* not negative */
} wk_window;

/* From the window's elements to its storage's. */
static inline wk_map wk_window_map(const wk_window *window) {
    wk_map map = {.offset = wk_address_offset(window->address) >>
                            __builtin_ctz((unsigned)wk_dtype_size(window->dtype))};
    for (int d = 0; d < window->shape.rank; d++) map.strides[d] = window->strides[d];
    return map;
}

/* Past its last byte. It must have elements. */
wk_address wk_window_end(const wk_window *window);

bool wk_windows_equal(const wk_window *a, const wk_window *b);
/* May say yes for exotic windows that interleave without touching. */
bool wk_windows_overlap(const wk_window *a, const wk_window *b);

#endif
