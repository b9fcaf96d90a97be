/* The passes that take a graph to tasks over memory: layout, fusion, buffers and the memory plan. Each adds
 * its part to a wk_schedule, allocating from `arena`, whose escape is set. */
#ifndef WK_PASSES_SCHEDULE_H
#define WK_PASSES_SCHEDULE_H

#include "ir/target.h"
#include "loops/loop.h"

/* Some of the elements of a value that is no view. */
typedef struct {
    wk_id value; /* WK_NO_VALUE for an iota, which is not in memory */
    wk_map map;  /* from the task's space, or a kernel operand's shape, to the value's memory */
    bool writes;
} wk_reference;

/* Neighbouring tasks that run as one step: kernels of one op, or loops. */
typedef struct {
    int first, last;
    /* They all finish one tile before the next, so what only they use never exists as a whole. */
    bool is_tiled;
    int64_t rows, tile_rows; /* of loops; the last tile may have fewer */
} wk_task_group;

/* One fused loop, or one kernel. */
typedef struct {
    wk_id node; /* the kernel, or the loop's last node */
    bool is_loop;
    wk_loop loop;
    wk_access *accesses; /* the loop's, for the buffer pass to amend */
    /* One for each access of a loop. For a kernel, as the addresses of a wk_step_call. */
    int reference_count;
    wk_reference *references;
    wk_id base;       /* the value that an update or scatter starts from, or WK_NO_VALUE */
    bool gathers;     /* a loop that reads a table, and checks the positions */
    bool copies_base; /* an update or scatter that is not in place: the base's memory is copied first */
    const wk_task_group *group; /* or NULL */
} wk_task;

/* Memory that holds one value, or several in turn. */
typedef struct {
    wk_region region;
    int port;        /* which input, output or stored pack */
    int first, last; /* the tasks that it must last through */
    size_t bytes;
    size_t offset; /* in the arena, or in the output that lends its memory */
    bool is_pack;
} wk_buffer;

typedef struct {
    const wk_backend *backend;
    wk_target target;
    bool avoids_winograd;    /* in convolutions, by the user's choice */
    const wk_graph *prelude; /* from wk_fold_frozen, or NULL */

    /* From the layout pass. Each output is a value of its own, or a view of all of one. */
    const wk_graph *graph;
    const wk_map *layouts; /* for each node, from its elements to its root's memory */

    /* From fusion. */
    int task_count;
    wk_task *tasks;

    /* From the buffer pass. An output for an input that ends in the arena is copied after the last task. */
    wk_buffer **buffers; /* for each node that is in memory */
    int temporary_count, stored_count;
    wk_buffer **temporaries; /* the buffers in the arena */
} wk_schedule;

static inline const wk_node *wk_task_node(const wk_schedule *schedule, int t) {
    return &schedule->graph->nodes[schedule->tasks[t].node];
}

/* The pack that the task reads, or WK_NO_VALUE. */
static inline wk_id wk_task_pack(const wk_schedule *schedule, int t) {
    const wk_node *node = wk_task_node(schedule, t);
    bool has_pack = node->operand_count > 1 && schedule->graph->nodes[node->operands[1]].op == WK_OP_pack;
    return has_pack ? node->operands[1] : WK_NO_VALUE;
}

/* NULL for a loop. */
const wk_family *wk_task_family(const wk_schedule *schedule, int t);
wk_kernel wk_task_kernel(const wk_schedule *schedule, int t);

/* Gives every value strides, and adds copies where a kernel, a view or an output needs other ones. Unless
 * `optimises`, values are row-major wherever they can be. */
void wk_choose_layouts(wk_schedule *schedule, const wk_graph *graph, bool optimises, wk_arena *arena);

/* Has kernels read their weights through a `pack`, where that pays. */
void wk_pack_weights(wk_schedule *schedule, wk_arena *arena);

/* Which nodes make up each task. A task is named by its kernel or its last node, and runs in that one's
 * place. */
typedef struct {
    wk_id task;  /* WK_NO_VALUE for sources and views, which compute nothing, and for packs */
    bool stored; /* written to memory, for an output or another task */
    wk_map map;  /* from the task's space to positions in the node's own */
} wk_membership;

/* Fuses nodes into loops; unless `fuses`, each is alone. */
const wk_membership *wk_fuse(const wk_schedule *schedule, bool fuses, wk_arena *arena);
/* Writes the tasks out. */
void wk_build_tasks(wk_schedule *schedule, const wk_membership *members, wk_arena *arena);

/* Decides where each value lives; if `in_place`, over one whose last reader has run. */
void wk_assign_buffers(wk_schedule *schedule, bool in_place, wk_arena *arena);

/* Once groups are sealed: moves temporaries into outputs that are written after their last use. */
void wk_lend_outputs(wk_schedule *schedule, wk_arena *arena);
/* Takes the buffers that have moved into an output off the list of temporaries. */
void wk_unlist_outputs(wk_schedule *schedule);

/* These form groups: the first two before buffers are assigned, and the others after. */
void wk_fuse_horizontally(wk_schedule *schedule, wk_arena *arena);
void wk_tile_depth_first(wk_schedule *schedule, wk_arena *arena);
void wk_tile_rows(wk_schedule *schedule, wk_arena *arena);
void wk_join_loops(wk_schedule *schedule, wk_arena *arena);
/* Keeps the groups that the buffers allow. Whatever one of a group's tasks needs then lasts through all. */
void wk_seal_groups(wk_schedule *schedule);
/* A group of one task is none. */
void wk_add_group(wk_schedule *schedule, wk_task_group group, wk_arena *arena);
/* The kernel after task `t`, if it has the same op and only a few loops lie between; else 0. */
int wk_next_like_kernel(const wk_schedule *schedule, int t);
/* To an earlier place. */
void wk_move_task(wk_schedule *schedule, int from, int to);
/* The task's loop on one tile, whose rows are its first dimension, and for each access the bytes from tile to
 * tile. */
wk_loop wk_loop_on_tile(const wk_task *task, int64_t *advances, wk_arena *arena);

/* Sets the buffers' offsets, and returns the arena's size. If `reuses`, those that are never alive together
 * may share memory. Reorders `buffers`. */
size_t wk_plan_memory(wk_buffer **buffers, int count, bool reuses, wk_arena *arena);
/* The same, with reuse, in time that is linear in the buffers and the tasks. */
size_t wk_plan_by_sweep(wk_buffer *const *buffers, int count, wk_arena *arena);

/* An offset that counts from the start of a buffer which is not placed yet. */
typedef struct wk_relocation wk_relocation;
void wk_relocate_later(wk_relocation **list, int64_t *offset, const wk_buffer *buffer, wk_arena *arena);
/* After the plan: adds each buffer's own offset. */
void wk_apply_relocations(const wk_relocation *list);

/* From the first element of a value with this layout to the end of its last. */
size_t wk_layout_bytes(const wk_node *node, const wk_map *layout);

#endif
