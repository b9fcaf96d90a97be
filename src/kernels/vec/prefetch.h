/* Cache lines, and asking for them ahead of their use. */
#ifndef WK_KERNELS_ISA_PREFETCH_H
#define WK_KERNELS_ISA_PREFETCH_H

#include "kernels/lines.h"
#include "kernels/vec/vec.h"

/* The smallest L2 that is planned for: 1 MiB with AVX-512, else 512 KiB. It affects speed only. */
#define L2_FLOATS (LANES == 16 ? 256 << 10 : 128 << 10)

/* Brings a line, which need not exist, into L2. */
WK_INLINE void prefetch_address(intptr_t address) { __builtin_prefetch((const void *)address, 0, 2); }

/* The same into L1. */
WK_INLINE void prefetch_soon(intptr_t address) { __builtin_prefetch((const void *)address); }

/* The same for a line that will be written: another core may hold it, and must give it up. */
WK_INLINE void prefetch_to_write(intptr_t address) { __builtin_prefetch((const void *)address, 1); }

/* Walks `runs` runs of bytes, so that the next operand arrives while this one is multiplied. All zero fetches
 * nothing. */
typedef struct {
    intptr_t next, end; /* in the current run */
    int64_t runs, length, stride;
    int64_t step; /* up to two lines */
} prefetcher;

WK_INLINE prefetcher prefetch_runs(intptr_t first, int64_t runs, int64_t floats, int64_t stride_floats) {
    intptr_t start = first & -WK_LINE_BYTES, end = first + 4 * floats;
    return (prefetcher){start, end, runs, end - start, 4 * stride_floats, WK_LINE_BYTES};
}

/* Spreads the walk over most of `steps` steps. A burst would hold all of L1's miss buffers, and stall the
 * loads that feed the FMAs. */
WK_INLINE void pace(prefetcher *ahead, int64_t steps) {
    ahead->step = wk_min(2 * WK_LINE_BYTES, ahead->runs * ahead->length * 5 / (4 * steps + 1) + 1);
}

/* A walk that has ended stays on the stack, which costs the FMAs around it less than a branch taken. */
WK_INLINE void prefetch_step(prefetcher *ahead) {
    if (__builtin_expect(ahead->next >= ahead->end, 0)) {
        if (ahead->runs > 1) {
            ahead->runs--;
            ahead->end += ahead->stride;
            ahead->next = ahead->end - ahead->length;
        } else {
            ahead->next = (intptr_t)__builtin_frame_address(0);
            ahead->end = ahead->next + 1, ahead->step = 0;
        }
    }
    prefetch_address(ahead->next);
    ahead->next += ahead->step;
    prefetch_address(ahead->next - WK_LINE_BYTES);
}

#endif
