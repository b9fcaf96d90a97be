/* All that the passes and the runtime know about a target: its kernel families, and a few of its limits. */
#ifndef WK_IR_TARGET_H
#define WK_IR_TARGET_H

#include "base/team.h"
#include "ir/typing.h"

/* A kernel node, and how its arrays lie. Those are its operands, and then its results. */
typedef struct {
    const wk_node *node;
    const wk_node *arrays[WK_MAX_OPERANDS + WK_MAX_RESULTS]; /* NULL for a result that is not wanted */
    wk_map layouts[WK_MAX_OPERANDS + WK_MAX_RESULTS];
    const struct wk_activation *formula; /* the node's, once it is planned */
    bool avoids_winograd;                /* as the schedule does */
} wk_kernel;

typedef struct {
    const wk_map *wish; /* of the result's users, or NULL */
    bool optimises;
    /* Set by the family, with a bit for each array: those that are worth computing in the layout that it asks
     * for, and those that it does not read. */
    unsigned preferred, unread;
} wk_layout_choice;

typedef struct {
    double flops; /* of the plain algorithm; none where a kernel only moves or compares */
    bool repays_threads;
} wk_cost;

/* A packed form of a kernel's second operand. */
typedef struct {
    size_t bytes;      /* 0 if packing ahead gains nothing */
    uint64_t format;   /* with the weight's shape and strides, all that decides the packed bytes */
    wk_pack_need need; /* if it is required, the format is a wk_format */
} wk_packing;

/* Where one of a step's arrays lies. */
typedef enum {
    WK_IN_ARENA,
    WK_IN_INPUT,
    WK_IN_OUTPUT,
    WK_IN_STORE, /* a pack that outlasts the run; if it has bytes, in the arena when the store declines it */
    WK_IN_GROUP, /* a tile at a time, in its group's scratch */
    WK_IN_PROGRAM, /* a constant */
} wk_region;

typedef struct {
    /* For each kernel in turn: its arrays, and then its packed weight if its second operand is a `pack`. That
     * operand's own address is the weight's as it lies, and the packed one may be NULL. */
    void *const *addresses;
    wk_workspace workspace;
    int64_t refused; /* the bad value, if the step fails */
} wk_step_call;

/* What a step does. `run` returns false if it met a bad value. */
typedef struct {
    bool (*run)(const void *plan, wk_step_call *call);
    const void *plan;
    wk_scratch scratch;
} wk_work;

enum { WK_MOST_KERNELS_A_STEP = 4 };

/* Plans go into `arena`, whose escape is set, and keep no pointer into the graph. */
typedef struct {
    bool (*accepts)(wk_op op);
    /* The shape rule: checks the node, and gives it its dtype and shape. */
    wk_status (*infer)(const wk_typing *typing);
    /* Changes the layouts that it cannot work with, an epilogue's apart. The operands come as they lie, and
     * one result as row-major. NULL takes them so. */
    void (*choose_layouts)(wk_kernel *kernel, wk_layout_choice *choice);
    wk_cost (*cost)(const wk_kernel *kernel);
    /* One kernel, or a group with one op that one of the two tests below has passed. */
    wk_work (*prepare)(const wk_kernel *kernels, int count, wk_target target, wk_arena *arena);

    /* The rest may be NULL. The addresses of a pack's work are the weight's, the result's, and that of its
     * handle's importance or NULL. */
    wk_packing (*packing)(const wk_kernel *kernel, wk_target target);
    wk_work (*prepare_pack)(const wk_kernel *kernel, wk_arena *arena);
    /* Whether its pack has each of the weight's float32 elements as it is, and zeros. */
    bool (*packs_losslessly)(const wk_kernel *kernel);
    /* Whether two kernels, of which neither feeds the other, gain from running in one step. */
    bool (*fuses_horizontally)(const wk_kernel *first, const wk_kernel *second);
    /* Whether kernels of which each is the only user of the one before, as its first operand, can run a tile
     * at a time, and the last gains from that. All but the last have passed. */
    bool (*tiles_depth_first)(const wk_kernel *kernels, int count, wk_target target);
    /* The tasks of prepared work that can be a stage, as wk_parallel_stages has them; else 0. */
    int64_t (*stage_tasks)(const wk_work *work);
    /* By address of such work: the bytes from there on within which one task reads and writes. They come with
     * an end of 0, which stands for the whole array. */
    void (*bound_task)(const wk_work *work, int64_t task, wk_interval *bytes);
} wk_family;

/* A kind of target. */
typedef struct wk_backend {
    const wk_family *const *families; /* ends with NULL */
    /* The deepest product of queries and keys that attention sums as a matmul does. */
    int64_t deepest_attention;
    /* In elements: a tile of rows stays in the cache, and outweighs starting its loops. */
    int64_t largest_row_tile, smallest_row_tile;
    /* Whether a cheap op on a broadcast operand costs less for each element than a loop of its own does. */
    bool repeats_broadcast_ops;
} wk_backend;

/* It has every kernel op, so its families' shape rules are the IR's. */
extern const wk_backend wk_cpu_backend;

/* NULL if the backend has no kernel for the op. */
const wk_family *wk_family_of(const wk_backend *backend, wk_op op);

/* The node as a kernel with its first result. Only its operands get layouts, from `layouts`, which are by
 * node and may be NULL. */
wk_kernel wk_kernel_of(const wk_graph *graph, const wk_node *node, const wk_map *layouts);
/* Of all its arrays. */
int64_t wk_kernel_elements(const wk_kernel *kernel);

#endif
