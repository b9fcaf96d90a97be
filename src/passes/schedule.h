/* The passes that take a graph to tasks over memory: layout, fusion, buffers and the memory plan. Each adds
 * its part to a wk_schedule, allocating from `arena`, whose escape is set. */
#ifndef WK_PASSES_SCHEDULE_H
#define WK_PASSES_SCHEDULE_H

#include "ir/graph.h"
#include "kernels/conv/conv.h"
#include "loops/loop.h"

/* Some of the elements of a value that is no view. */
typedef struct {
    wk_id value; /* WK_NO_VALUE for an iota, which is not in memory */
    wk_map map;  /* from the task's space, or a kernel operand's shape, to the value's memory */
    bool writes;
} wk_reference;

/* Neighbouring loops that run together, on one block of their rows at a time. */
typedef struct {
    int first, last;          /* tasks */
    int64_t rows, block_rows; /* the last block may have fewer */
    /* What only the band uses needs room for one block, in a worker's scratch. For each reference of each
     * task, its offset there in bytes, or WK_NOT_PRIVATE. */
    const int64_t *private_offsets;
    int64_t private_bytes;
} wk_band;

enum { WK_NOT_PRIVATE = -1 };

enum { WK_LARGEST_BUNDLE = 4 };

/* One fused loop, or one kernel. */
typedef struct {
    wk_id node; /* the kernel, or the loop's last node */
    bool is_loop;
    wk_loop loop;
    wk_access *accesses; /* the loop's, for the buffer pass to amend */
    /* One for each access of a loop. For a kernel, its operands and then its result. */
    int reference_count;
    wk_reference *references;
    wk_id base;          /* the value that an update or scatter starts from, or WK_NO_VALUE */
    bool gathers;        /* a loop that reads a table, and checks the positions */
    bool copies_base;    /* an update or scatter that is not in place: the base's memory is copied first */
    const wk_band *band; /* or NULL */
    int companions;      /* how many of the kernels that follow run in one call with this one */
} wk_task;

typedef enum { WK_IN_ARENA, WK_IN_INPUT, WK_IN_OUTPUT } wk_region;

/* Memory that holds one value, or several in turn. */
typedef struct {
    wk_region region;
    int port;        /* which input or output */
    int first, last; /* the tasks that it must last through */
    size_t bytes;
    size_t offset; /* in the arena */
} wk_buffer;

typedef struct {
    /* From the layout pass. Each output is a value of its own, or a view of all of one. */
    const wk_graph *graph;
    const wk_map *layouts; /* for each node, from its elements to its root's memory */

    /* From fusion. */
    int task_count;
    wk_task *tasks;

    /* From the buffer pass. An output for an input that ends in the arena is copied after the last task. */
    wk_buffer **buffers; /* for each node that is in memory */
    int temporary_count;
    wk_buffer **temporaries; /* the buffers in the arena */
} wk_schedule;

static inline const wk_node *wk_task_node(const wk_schedule *schedule, int t) {
    return &schedule->graph->nodes[schedule->tasks[t].node];
}

/* Gives every value strides, and adds copies where a kernel, a view or an output needs other ones. Unless
 * `optimises`, values are row-major wherever they can be. */
void wk_choose_layouts(wk_schedule *schedule, const wk_graph *graph, bool optimises, wk_arena *arena);

/* Which nodes make up each task. A group is named by its last node, and runs in that node's place. */
typedef struct {
    wk_id group; /* WK_NO_VALUE for sources and views, which compute nothing */
    bool stored; /* written to memory, for an output or another group */
    wk_map map;  /* from the group's space to positions in the node's own */
} wk_membership;

/* Groups nodes into loops; unless `fuses`, each is alone. */
const wk_membership *wk_fuse(const wk_schedule *schedule, bool fuses, wk_arena *arena);
/* Writes each group as a task. */
void wk_build_tasks(wk_schedule *schedule, const wk_membership *members, wk_arena *arena);

/* Gives kernels the siblings that they can run with. */
void wk_gather_bundles(wk_schedule *schedule);
/* Gives convolutions the ones that they feed, where that keeps an image in the cache. */
void wk_gather_cascades(wk_schedule *schedule, int threads, wk_arena *arena);
/* Once buffers are known, keeps those bundles and cascades that they allow. */
void wk_seal_bundles(wk_schedule *schedule);

/* Decides where each value lives; if `in_place`, over a value that has just died. */
void wk_assign_buffers(wk_schedule *schedule, bool in_place, wk_arena *arena);
/* For tasks that run as one: whatever one of them needs must last through all. */
void wk_run_together(wk_schedule *schedule, int first, int last);
/* Joins loops around a reduction along rows into bands. */
void wk_form_bands(wk_schedule *schedule, int threads, wk_arena *arena);
/* The task's loop on a block of `rows` of its band, and for each access the bytes from block to block. */
wk_loop wk_block_loop(const wk_task *task, int64_t rows, int64_t *advances, wk_arena *arena);
/* Sets the buffers' offsets, and returns the arena's size. If `reuses`, those that are never alive together
 * may share memory. Reorders `buffers`. */
size_t wk_plan_memory(wk_buffer **buffers, int count, bool reuses, wk_arena *arena);

/* The geometry of a convolution, or of one of its gradients. */
wk_conv wk_task_conv(const wk_graph *graph, const wk_task *task);

/* From the first element of a value with this layout to the end of its last. */
size_t wk_layout_bytes(const wk_node *node, const wk_map *layout);

#endif
