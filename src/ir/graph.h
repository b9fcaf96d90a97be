/* The graph IR: SSA values with static shapes and no mutation. Operands precede their users, and the order
 * of the nodes is the order in which the front end would have run them, which scheduling stays close to. */
#ifndef WK_IR_GRAPH_H
#define WK_IR_GRAPH_H

#include "base/arena.h"
#include "base/dtype.h"
#include "base/shape.h"
#include "ir/ops.h"

/* In a caller's graph. Passes multiply the nodes by small factors, and all counts stay far inside an int. */
#define WK_MAX_NODES (1 << 22)
#define WK_MAX_OPERANDS 8
#define WK_MAX_RESULTS 3
#define WK_MAX_ATTRIBUTES (2 + 2 * WK_MAX_RANK)

/* What a kernel node applies to its result, in this order. Each part appends its operands to the node's. */
enum {
    WK_WITH_BIAS = 1,
    WK_WITH_SCALE_SHIFT = 2,
    WK_WITH_RESIDUAL = 4,
    WK_WITH_CLAMP = 8,
    WK_EPILOGUE_END = 16
};

/* Where the height of each pair lies in a convolution's attributes, and in a pooling's. */
enum { WK_CONV_STRIDE = 0, WK_CONV_PADDING = 2, WK_CONV_DILATION = 4, WK_CONV_GROUPS = 6, WK_CONV_SIZE = 7 };
enum {
    WK_POOL_KERNEL = 0,
    WK_POOL_STRIDE = 2,
    WK_POOL_PADDING = 4,
    WK_POOL_DILATION = 6,
    WK_POOL_SIZE = 8,
    WK_POOL_COUNTS_PADDING = 10,
    WK_POOL_DIVISOR = 11,
};

enum { WK_PACK_FORMAT, WK_PACK_BYTES, WK_PACK_NEED, WK_PACK_ATTRIBUTES };
typedef enum {
    WK_PACK_OPTIONAL,
    WK_PACK_URGENT,   /* without it, the kernel spends most of its time on the weight */
    WK_PACK_REQUIRED, /* without it, the kernel cannot run */
} wk_pack_need;

/* What the caller says about an input from run to run. Unless it may change, its argument brings a wk_handle.
 */
typedef enum {
    WK_MAY_CHANGE,
    WK_UNCHANGED, /* it often stays: it is packed, for keeps, once a second run finds it so */
    WK_FROZEN,    /* it stays: all that depends on frozen inputs alone is computed once */
} wk_promise;

typedef struct wk_formula wk_formula;

typedef struct {
    wk_op op;
    wk_dtype dtype;
    wk_shape shape;
    int operand_count, attribute_count;
    wk_id operands[WK_MAX_OPERANDS];
    const int64_t *attributes;
    unsigned epilogue;         /* WK_WITH_ bits; only the epilogue pass sets this and `formula` */
    wk_precision precision;    /* of a matmul or convolution */
    wk_promise promise;        /* of an input */
    wk_id origin;              /* the node of the caller's graph that this one came from */
    const wk_formula *formula; /* ends the epilogue, or is NULL */
    int source;                /* the front end's number for the line of the user's that made it, or 0 */
} wk_node;

typedef enum {
    WK_ANY_LAYOUT,   /* dense, in the order of dimensions that suits the compiler */
    WK_GIVEN_LAYOUT, /* with the given strides, which are free of overlap */
    WK_INTO_INPUT,   /* over an input of the same dtype and shape, with that input's strides */
} wk_placement;

typedef struct {
    wk_id value;
    wk_placement placement;
    int input;     /* for WK_INTO_INPUT: its number among the inputs */
    wk_map layout; /* for WK_GIVEN_LAYOUT */
} wk_graph_output;

struct wk_graph {
    wk_arena *arena;
    const struct wk_backend *backend; /* whose families have the kernels' shape rules */
    wk_node *nodes;
    wk_id *inputs;
    wk_graph_output *outputs;
    bool *is_written; /* by input, up to `written_count`: an output goes into it */
    int written_count;
    int node_count, input_count, output_count;
    int node_capacity, input_capacity, output_capacity;
    int source;     /* for the nodes that are added next; with 0, each takes its first operand's */
    wk_error error; /* the last failure of a call below; a failed call leaves the graph as it was */
};

/* An empty graph that lives in, and dies with, `arena`. If the arena has an escape, failures take it. */
wk_graph *wk_graph_like(const wk_graph *other, wk_arena *arena);

/* Checks the node, infers its dtype and shape and appends it; WK_NO_VALUE on failure. */
wk_id wk_graph_add(wk_graph *graph, wk_op op, int operand_count, const wk_id *operands, int attribute_count,
                   const int64_t *attributes);
/* An input, view, gather, update or scatter; `first` is an input's dtype or a scatter's combination. */
wk_id wk_graph_add_mapped(wk_graph *graph, wk_op op, const wk_id *operands, int64_t first,
                          const wk_shape *shape, const wk_map *map);
/* An `undefined`, or a constant with these bits. */
wk_id wk_graph_add_filling(wk_graph *graph, wk_op op, wk_dtype dtype, const wk_shape *shape, int64_t bits);
wk_id wk_graph_add_input(wk_graph *graph, wk_dtype dtype, const wk_shape *shape, const int64_t *strides);
wk_id wk_graph_add_view(wk_graph *graph, wk_id value, const wk_shape *shape, const wk_map *map);
wk_id wk_graph_add_update(wk_graph *graph, wk_id base, wk_id source, const wk_map *map);
/* `value` must be one that `dtype` can hold, up to rounding. */
wk_id wk_graph_add_constant(wk_graph *graph, wk_dtype dtype, const wk_shape *shape, double value);
wk_status wk_graph_add_output(wk_graph *graph, const wk_graph_output *output);

/* Appends the nodes of `fragment`, with `inputs` in place of its inputs, whose strides are ignored, and
 * stores the values of its outputs. */
wk_status wk_graph_inline(wk_graph *graph, const wk_graph *fragment, const wk_id *inputs, wk_id *outputs);

/* Appends a copy of another graph's node, unchecked; `renamed`, if set, gives its operands' names here. */
wk_id wk_graph_import(wk_graph *graph, const wk_node *node, const wk_id *renamed);
/* The same for node `id` of `from`. Graphs of one arena share the attributes. */
wk_id wk_graph_import_from(wk_graph *graph, const wk_graph *from, wk_id id, const wk_id *renamed);

/* Where the operands of one part of the node's epilogue start, or would. */
int wk_epilogue_operand(const wk_node *node, unsigned part);

/* A constant's value, converted to double. */
double wk_node_number(const wk_node *constant);

/* The map in the attributes of an input, view, update, gather or scatter. */
wk_map wk_node_map(const wk_node *node);

static inline wk_op_class wk_node_class(const wk_node *node) { return wk_ops[node->op].class; }

#endif
