/* A symbolic graph: one lowered call, for any sizes that its guards admit.
 *
 * It is the graph that lowering built for some example, and a tape of instructions (symbolic.def) that
 * recomputes each attribute which depends on a size, and checks each fact that lowering relied on. */
#ifndef WK_FUNCTION_SYMBOLIC_H
#define WK_FUNCTION_SYMBOLIC_H

#include "ir/graph.h"

typedef enum {
#define INSTRUCTION(name, fields) WK_TAPE_##name,
#include "function/symbolic.def"
#undef INSTRUCTION
    WK_TAPE_COUNT
} wk_tape_op;

extern const char *const wk_tape_names[WK_TAPE_COUNT];

typedef struct {
    int64_t op, a, b, c;
} wk_tape_instruction;

typedef union {
    int64_t integer; /* also a bool, as 0 or 1 */
    double real;
} wk_number;

/* The values of a variable for which a program holds. NaN is outside any bounds. */
typedef struct {
    bool is_fixed, is_bounded;
    wk_number fixed;
    double low, high;
} wk_number_range;

/* A tensor or a number among the calls of a graph under construction. */
typedef struct {
    wk_id id; /* WK_NO_VALUE for a number that is no input, and so is known */
    bool is_number;
    union {
        int64_t strides[WK_MAX_RANK]; /* as the host would lay the tensor out */
        struct {
            wk_dtype dtype;
            wk_number number;
            wk_number_range limits;
        };
    };
} wk_segment_term;

/* The graph that calls are added to. */
typedef struct {
    wk_graph *graph;
    int64_t random_count;
    /* The host's objects for the inputs beyond the arguments, each with a reference of its own. */
    void **extras;
    int extra_count, extra_capacity;
    wk_id shared_extras[2];
} wk_assembly;

#define WK_MAX_EXTRAS 3

typedef struct {
    void *objects[WK_MAX_EXTRAS];
    int count;
    void (*retain)(void *object), (*release)(void *object);
} wk_extras;

typedef struct wk_symbolic_graph wk_symbolic_graph;

/* Checks and copies its arguments. The graph's outputs mean nothing. */
wk_status wk_symbolic_new(const wk_graph *graph, const wk_tape_instruction *tape, int length,
                          const wk_extras *extras, wk_symbolic_graph **result, wk_error *error);
void wk_symbolic_retain(wk_symbolic_graph *symbolic);
void wk_symbolic_release(wk_symbolic_graph *symbolic);

typedef struct {
    wk_segment_term *const *operands;
    wk_segment_term *results;
    int operand_count, result_count;
} wk_terms;

/* Appends the nodes for these operands, and fills the results. WK_BAD_SHAPE if it does not serve them, and
 * WK_NO_MEMORY; the assembly and the operands are then as they were. */
wk_status wk_symbolic_apply(const wk_symbolic_graph *symbolic, wk_assembly *assembly, const wk_terms *call);

#endif
