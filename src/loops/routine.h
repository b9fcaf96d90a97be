/* What a loop asks of a code generator: routines, which run element-wise ops, stores and reductions over rows
 * of elements. The tile interpreter defines their bits. Sizes, strides, addresses and constants all come with
 * a run, so loops that differ in those alone share their code. */
#ifndef WK_LOOPS_ROUTINE_H
#define WK_LOOPS_ROUTINE_H

#include "loops/loop.h"

#define WK_MOST_PORTS 128
/* Each keeps a vector register to itself. */
#define WK_MOST_ROW_TOTALS 4
#define WK_FRAME_BYTES (16 << 10)

/* What moves an array's element. */
typedef enum {
    WK_BY_COLUMN, /* a row is contiguous */
    WK_BY_ROW,    /* one element for each row */
    WK_FIXED,
} wk_motion;

/* clamp(x, y, infinity), which takes half the work. */
#define WK_OP_at_least ((wk_op)WK_OP_COUNT)

/* SSA, with the ops of ops.def and the types of primitives.h. A port is an array, and has one statement:
 *   input         loads it;
 *   gather        reads 32-bit elements of it, at operand 0 or operand 1, whichever is lower as unsigned;
 *   update        stores operand 0 to it;
 *   a reduction   folds into its totals; only amax and amin have one for each row.
 * Each element passes the statements in order, so a store may lie over a load that has no later use. */
typedef struct {
    int16_t op;
    int16_t type, result; /* of the last operand, and of the value; for a load or store, any of that size */
    int16_t port, motion;
    int16_t operands[3]; /* earlier statements; 0 beyond the op's own */
} wk_statement;

typedef struct {
    wk_isa isa;
    bool has_long_rows; /* worth taking many vectors at a time */
    int statement_count, port_count;
    const wk_statement *statements;
} wk_routine_source;

typedef struct {
    char *address;
    int64_t pitch; /* in bytes, from row to row */
} wk_routine_port;

/* What a run works in. The caller sets the sizes, which are positive, and the ports; the run spoils them. */
typedef struct {
    int64_t rows, columns;
    int64_t tail;          /* the elements after a row's last whole vector, */
    uint16_t tail_bits[2]; /* and their masks */
    _Alignas(64) int32_t tail_lanes[16];
    wk_routine_port ports[WK_MOST_PORTS];
    _Alignas(64) char vectors[WK_FRAME_BYTES];
} wk_frame;

typedef struct wk_routine wk_routine;

struct wk_code_generator {
    /* Looks at the op and the types. */
    bool (*has)(const wk_statement *statement);
    /* The code, which lasts as long as `owner`, whose escape is set. With NULL, the loop is interpreted. */
    const wk_routine *(*get)(const wk_routine_source *source, wk_arena *owner);
    void (*run)(const wk_routine *routine, wk_frame *frame);
};

#endif
