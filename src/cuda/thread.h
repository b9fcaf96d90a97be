/* The part of a kernel that knows which elements a thread has, and moves them from and to memory. */
#ifndef WK_CUDA_THREAD_H
#define WK_CUDA_THREAD_H

#include "cuda/kernel.h"
#include "cuda/ptx.h"

typedef struct {
    wk_term is_valid; /* none if it always is */
    wk_term coordinates[WK_MAX_RANK];
} wk_point;

typedef struct {
    wk_term negated, multiplier, shift;
} wk_divisor;

/* What has been worked out for an access. Those with equal strides share all but the base. */
typedef struct wk_cursor {
    struct wk_cursor *like;
    wk_term strides[WK_MAX_RANK], row_offset, offsets[WK_MOST_STEPS];
    wk_term base; /* its address, or its value if it is on the host */
    wk_term last; /* position of a table */
} wk_cursor;

/* Code is straight but for one loop over a long row, which runs at least once. So what is written once can
 * be used by all that follows. */
typedef struct {
    wk_ptx *ptx;
    const wk_cuda_loop *loop;
    const wk_geometry *geometry;
    wk_dtype index; /* i32 or i64 */
    wk_term number, place_in_row, length, position;
    wk_point row, steps[WK_MOST_STEPS];
    wk_divisor divisors[WK_MAX_RANK];
    wk_cursor *cursors;
    wk_cuda_patch *patches;
    int patch_count, round_label;
} wk_thread;

/* Finds the thread's row. */
wk_thread wk_thread_start(wk_ptx *ptx, const wk_cuda_loop *loop, const wk_geometry *geometry);
/* What lies between these two is done for all of the thread's steps along its row. */
void wk_thread_begin_pass(wk_thread *thread);
void wk_thread_end_pass(wk_thread *thread);
/* The bits of the thread's number in which those of one row differ. */
unsigned wk_row_bits(const wk_geometry *geometry);

/* A parameter that each run fills. */
wk_term wk_thread_patched(wk_thread *thread, wk_dtype dtype, wk_cuda_place place);
/* Of that element of a table. */
wk_term wk_thread_address(wk_thread *thread, int access, wk_term position);
/* How far the access has moved at that element, in the thread's type of index. */
wk_term wk_thread_index(wk_thread *thread, int access, int step, int lane);

/* transfers.c: `lanes` has a vector's elements, or one if the access does not move along the vector. A
 * thread that the guard keeps out loads zeros. */
void wk_thread_load(wk_thread *thread, int access, int step, wk_term guard, wk_term *lanes);
void wk_thread_store(wk_thread *thread, int access, int step, wk_term guard, const wk_term *lanes);
wk_term wk_thread_gather(wk_thread *thread, const wk_instruction *gather, wk_term guard, wk_term position);
void wk_thread_scatter(wk_thread *thread, const wk_instruction *scatter, const wk_term *operands);

/* Either may be none. */
wk_term wk_both(wk_term first, wk_term second);

#endif
