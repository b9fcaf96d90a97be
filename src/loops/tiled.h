/* A loop as the tile interpreter runs it, and the stages that plan it.
 *
 * A value is kept in a place: a slot of the worker's scratch, a constant of the plan, or, where an access is
 * dense, the array itself. A place holds a tile in row-major order without gaps, or one scalar. */
#ifndef WK_LOOPS_TILED_H
#define WK_LOOPS_TILED_H

#include "loops/routine.h"
#include "loops/space.h"

#define WK_NONE (-1)

/* How often a step runs. A phase uses values of the same and of earlier phases. */
typedef enum {
    WK_PHASE_UNIFORM, /* scalars that are the same for every tile */
    WK_PHASE_SCALAR,  /* scalars that differ between tiles */
    WK_PHASE_PLANE, /* tiles that stay the same while only the rows or layers advance: per-channel operands */
    WK_PHASE_TILE,
    WK_PHASE_COUNT
} wk_phase;

typedef enum {
    WK_STEP_CONSTANT, /* needs no work at run time */
    WK_STEP_LOAD,
    WK_STEP_COPY, /* from a scalar or a tile to a tile */
    WK_STEP_IOTA,
    WK_STEP_POINTWISE,
    WK_STEP_GATHER,
    WK_STEP_ROUTINE,
    WK_STEP_STORE, /* this and the rest have no value */
    WK_STEP_REQUIRE,
    WK_STEP_REDUCE,
    WK_STEP_SUM_AND_DOT,
} wk_step_kind;

/* Where one of a routine's ports lies. */
typedef struct {
    enum { WK_PORT_PLACE, WK_PORT_ACCESS, WK_PORT_TOTALS } kind;
    int index, size;
    bool is_fixed;
} wk_tile_port;

typedef struct {
    wk_routine_source source;
    const wk_tile_port *ports;
    bool by_rows; /* or else it takes a tile as one row */
    const wk_routine *code;
} wk_tile_routine;

typedef struct {
    wk_step_kind kind;
    int result, operands[3]; /* in a node, earlier nodes; in a plan, places */
    unsigned scalars;        /* bit i is set if operand i is a scalar */
    int access;
    int size; /* of an element that it makes or stores, in bytes */
    union {
        wk_pointwise *pointwise;
        wk_move *move;
        wk_tile_routine *routine;
        uint64_t immediate; /* a constant's bits, or an iota's first element */
        int reductions[2];  /* one, or a sum and a dot */
        struct {
            int instruction;
            wk_dtype dtype;
        } check;
    };
} wk_tile_step;

/* One value or effect of the body. */
typedef struct {
    wk_tile_step step;
    wk_op op; /* of an element-wise node or a reduction */
    int operand_count;

    int cost;        /* for each element, in about sixteenths of a cycle */
    unsigned varies; /* the mask of the dimensions that the result depends on */
    wk_phase phase;
    int type, result_type; /* of `op`'s last operand, and of its value */
    bool is_native;        /* a routine runs it; for a load, routines read the array */
} wk_tile_node;

typedef struct {
    int access;
    int total_size, result_size;
    uint64_t identity;    /* the bits that a total starts from */
    wk_folds folds;       /* a tile into totals */
    wk_folds merges;      /* totals into other totals */
    wk_pointwise *finish; /* casts totals to the result's dtype, or NULL */
    wk_move *fill, *store;
} wk_tile_reduction;

/* The instructions, broken into what the primitives can do for one shape of tile. */
typedef struct {
    int node_count, reduction_count;
    wk_tile_node *nodes;
    wk_tile_reduction *reductions;
    int *loads;   /* for each access: the node that loads it, or WK_NONE */
    bool by_rows; /* how its routines take a tile */
} wk_tile_body;

/* An access whose array serves as a place; the place has the access's number. A tile that ends inside a
 * granule goes through the spare slot instead. */
typedef struct {
    int access, size;
    bool written;
    size_t spare;
} wk_binding;

/* Places are numbered accesses first, then constants, then slots. */
typedef struct {
    wk_tile_step *steps;
    int phase_starts[WK_PHASE_COUNT + 1];
    int binding_count, constant_count, slot_count;
    const wk_binding *bindings;
    char *const *constants;
    const size_t *slots; /* offsets into `slot_bytes` of a worker's scratch, as the spares are */
    size_t slot_bytes;
    int footprint; /* bytes of slots in use for each element of a tile, spares aside */
    int cost;      /* of the nodes that run for each tile */
    bool checks;
} wk_tile_code;

/* Where a tile's elements lie, in elements. */
typedef struct {
    int64_t layer, row, column;
} wk_tile_pitch;

/* One axis of the grid of tiles. */
typedef struct {
    int dimension;
    int64_t count;
    uint64_t *strides; /* for each access, bytes from a tile to the next */
    uint64_t *carries; /* the same when the faster axes go back to 0 */
} wk_grid_axis;

/* Tiles are numbered with the reduced axes fastest, so the `span` tiles of a group, which fold into the same
 * totals, are consecutive. A group is cut into `chunks` by shape alone, and a task takes whole chunks. */
struct wk_tiled_loop {
    wk_isa isa;
    const wk_code_generator *generator;
    wk_tile_code code;
    int access_count, axis_count, reduction_count;
    const wk_tile_pitch *pitches; /* for each access */
    const wk_tile_reduction *reductions;
    wk_grid_axis axes[WK_MAX_RANK];
    wk_tile tile, last_tile;
    int advancing; /* the dimension that values of the plane phase don't depend on */
    /* The tile's dimensions that are reduced, and those of them that a fold reduces. If a fold cannot take
     * the columns, they are reduced once for each group. */
    unsigned reduced, folded;
    int64_t groups, span, chunks, tasks;
    size_t totals_bytes;                    /* of one reduction in one chunk */
    size_t offsets_at, totals_at, slots_at; /* in a worker's scratch, which starts with the places */
    size_t partials_at;                     /* in the shared scratch, which starts with the tasks' faults */
    wk_scratch scratch;
};

/* What the stages of planning work from. */
typedef struct {
    const wk_loop *loop;
    const wk_space *space;
    wk_tile tile;
    unsigned folded;
    wk_isa isa;
    const wk_code_generator *generator;
    wk_arena *arena;
} wk_tiling;

wk_tile_body wk_tile_translate(const wk_tiling *tiling);
void wk_tile_choose_native(const wk_tiling *tiling, wk_tile_body *body);
/* The routine, without its code, for these nodes. `places` has each node's, or WK_NONE. */
wk_tile_routine *wk_tile_write_routine(const wk_tiling *tiling, const wk_tile_body *body, const int *places,
                                       const int *ids, int count);
/* Orders the nodes, joins routines, and gives each value a place. */
wk_tile_code wk_tile_assign(const wk_tiling *tiling, const wk_tile_body *body);

static inline bool wk_phase_is_scalar(wk_phase phase) { return phase <= WK_PHASE_SCALAR; }

/* Stores, checks and reductions have none. */
static inline bool wk_node_has_value(const wk_tile_node *node) { return node->step.kind < WK_STEP_STORE; }

/* Whether the op sums or multiplies along the rows. The interpreter does that, since it widens from memory
 * and has the registers for many totals. */
static inline bool wk_accumulates_rows(const wk_tiling *tiling, wk_op op) {
    return tiling->folded & WK_COLUMNS && (op == WK_OP_sum || op == WK_OP_dot || op == WK_OP_prod);
}

/* What is left of a tile when the dimensions in `mask` are reduced. */
static inline wk_tile wk_tile_reduce(wk_tile tile, unsigned mask) {
    return (wk_tile){mask & WK_LAYERS ? 1 : tile.layers, mask & WK_ROWS ? 1 : tile.rows,
                     mask & WK_COLUMNS ? 1 : tile.columns};
}

#endif
