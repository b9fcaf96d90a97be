/* One CUDA kernel: what it computes, how its threads share that, and its text. */
#ifndef WK_CUDA_KERNEL_H
#define WK_CUDA_KERNEL_H

#include "cuda/program.h"
#include "passes/schedule.h"

/* A loop of loops/loop.h, with a place for each access and these differences:
 *   A reduction stores nothing and has a value, so one kernel can hold all the loops of a softmax.
 *   An update whose strides are 0 along the reduced dimensions stores one element for each row.
 *   A gather's position may be i64.
 *   A scatter (value, i64 position, condition) has the combination `immediate`, and the table `access`.
 *   The condition keeps the position inside it.
 *   Only one `require` may occur. */
typedef struct {
    wk_shape shape;
    unsigned reduced;
    wk_instruction *instructions;
    wk_access *accesses;
    wk_cuda_place *places;
    int instruction_count, access_count, capacity;
    wk_arena *arena;
} wk_cuda_loop;

static inline int wk_cuda_operand_count(wk_op op) {
    return op == WK_OP_update || op == WK_OP_gather ? 1 : wk_ops[op].operand_count;
}

static inline wk_dtype wk_cuda_accumulator(const wk_instruction *reduction) {
    if (reduction->op == WK_OP_amax || reduction->op == WK_OP_amin)
        return reduction->dtype == WK_BOOL ? WK_I32 : reduction->dtype;
    return wk_dtype_is_float(reduction->dtype) ? WK_F64 : WK_I64;
}

/* loop.c: these two give the instruction's number. */
int wk_cuda_add(wk_cuda_loop *loop, wk_instruction instruction);
/* Gives it a new access. A table has no `strides`. */
int wk_cuda_add_access(wk_cuda_loop *loop, wk_instruction instruction, const int64_t *strides,
                       wk_cuda_place place);
/* The dimensions along which the access moves. */
unsigned wk_cuda_moves_along(const wk_cuda_loop *loop, int access);

/* Dimensions, the fastest first. Each may stand for several, and has the strides of the fastest of those. */
typedef struct {
    int rank, dimensions[WK_MAX_RANK];
    int64_t sizes[WK_MAX_RANK];
    int64_t count; /* of vectors */
    unsigned mask;
} wk_axes;

enum { WK_WARP = 32, WK_WIDEST = 8, WK_MOST_STEPS = 4 };

/* A row is the elements that reduce to one result; without reductions, it is one element. A thread takes
 * vectors along the fastest dimension, whose size in its axes counts those. */
typedef struct {
    wk_axes kept, reduced;
    bool reduces_fastest; /* if so, neighbouring threads share a row; else they have neighbouring rows */
    int width;            /* of a vector */
    unsigned vector_mask; /* the dimensions that a vector runs along */
    int row_threads, block_threads;
    int steps;        /* vectors of its row that a thread takes at a time */
    bool is_resident; /* those are all that it has, so they stay in registers */
    int parts;        /* blocks that share a row; each then stores its result one `rows` further */
    int64_t rows, blocks;
    bool is_wide; /* positions need 64 bits */
} wk_geometry;

/* geometry.c. It depends on the loop alone, and so do the results' bits. */
wk_geometry wk_cuda_geometry(const wk_cuda_loop *loop, bool may_split);

/* render.c: gives the kernel's text after its name, and fills all of the launch but its function and its
 * check. The launch's arrays go into `lasting`. */
const char *wk_cuda_render(const wk_cuda_loop *loop, const wk_geometry *geometry, wk_cuda_launch *launch,
                           wk_arena *lasting);

/* Where a schedule's values lie. */
typedef struct {
    const wk_schedule *schedule;
    const wk_cuda_input *inputs;
    wk_arena *arena;
} wk_cuda_layout;

wk_cuda_place wk_cuda_place_of(const wk_cuda_layout *layout, const wk_reference *reference);

/* merge.c: groups each reduction with the loops after it that work on the same rows. */
void wk_cuda_group_rows(wk_schedule *schedule, const wk_cuda_layout *layout);
/* One loop, or such a group. */
wk_cuda_loop wk_cuda_merge(const wk_cuda_layout *layout, int first, int last);

/* indexing.c: the loops of a gather or scatter, and how many bytes they need at `scratch`. */
enum { WK_MOST_INDEXING_LOOPS = 3 };
int wk_cuda_indexing_loops(const wk_cuda_layout *layout, int t, wk_cuda_place scratch, wk_cuda_loop *loops,
                           size_t *scratch_bytes);

#endif
