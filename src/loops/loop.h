/* The loop IR: element-wise ops, stores and reductions over one iteration space, in one pass over memory. */
#ifndef WK_LOOPS_LOOP_H
#define WK_LOOPS_LOOP_H

#include "base/arena.h"
#include "base/shape.h"
#include "base/team.h"
#include "ir/ops.h"

#define WK_NO_ACCESS (-1)

/* An array that the loop reads or writes, not both. Its address comes with each run. */
typedef struct {
    wk_dtype dtype;
    /* In elements. Reads may have zero and negative strides and may overlap; writes may have negative
     * ones. A reduction's result has stride 0 along the reduced dimensions. */
    int64_t strides[WK_MAX_RANK];
    /* For a store: the read access with the same address, strides and element size, whose old values the
     * whole body must see; or WK_NO_ACCESS. Writes overlap nothing else. */
    int overwrites;
} wk_access;

/* SSA: an operand is the index of an earlier instruction. `op` is
 *   input      loads `access`;
 *   constant   `immediate`, encoded as in the graph IR;
 *   iota       immediate + i . strides of `access`, whose address is not used;
 *   gather     element `operand 0`, an i32, of the table at `access`, whose strides are 0. Any position
 *              outside 0 to `immediate` reads that last one;
 *   update     stores operand 0 to `access`, and has no value;
 *   a reduction   stores its result to `access`, and has no value;
 *   element-wise  as in ops.def. */
typedef struct {
    wk_op op;
    wk_dtype dtype; /* of the result */
    int operands[3];
    int access;
    int64_t immediate;
} wk_instruction;

/* The space is not empty, and its dimensions come in no particular order. */
typedef struct {
    wk_shape shape;
    unsigned reduced; /* bit mask of the dimensions that all its reductions reduce */
    int access_count, instruction_count;
    const wk_access *accesses;
    const wk_instruction *instructions;
} wk_loop;

/* The first `require` that failed, and one element that it failed for (the same on every run). */
typedef struct {
    int instruction;
    int64_t value; /* a float's is the bits of a double */
} wk_loop_fault;

typedef struct wk_tiled_loop wk_tiled_loop;
typedef struct wk_code_generator wk_code_generator;

/* Plans the loop, with machine code from `generator` unless that is NULL. The plan lives in `arena`, whose
 * escape is set, and keeps no pointer into `loop`. */
const wk_tiled_loop *wk_loop_plan(const wk_loop *loop, wk_target target, const wk_code_generator *generator,
                                  wk_arena *arena);
wk_scratch wk_loop_scratch(const wk_tiled_loop *loop);
/* Whether a run would use more than the calling thread. */
bool wk_loop_is_parallel(const wk_tiled_loop *loop);
/* `addresses` has each access's element (0, 0, ...). False, with `fault` filled, if a `require` failed.
 * The bits depend neither on the threads nor on where in a tile an element falls. */
bool wk_loop_run(const wk_tiled_loop *loop, void *const *addresses, const wk_workspace *workspace,
                 wk_loop_fault *fault);
/* For a loop that neither checks nor reduces: runs one of `parts` parts of its tasks, which may be empty. */
void wk_loop_run_part(const wk_tiled_loop *loop, void *const *addresses, const wk_workspace *workspace,
                      int64_t part, int64_t parts, int worker);

#endif
