/* The inside of a partitioned program: steps that all devices take together, and what each local device does
 * in them. */
#ifndef WK_SPMD_PARTITIONED_H
#define WK_SPMD_PARTITIONED_H

#include "runtime/step.h"
#include "spmd/steps.h"

/* An ordinary program, and where its arguments are. A place in the arena is in the device's own. */
typedef struct {
    wk_program *program; /* NULL if there is nothing to do */
    wk_place *inputs, *outputs;
    int64_t run_offset; /* of the program's own arena */
    wk_id *origins;     /* for each node that can fail, the caller's node */
} wk_subprogram;

/* The devices that differ from one only along some axes. */
typedef struct wk_group {
    const struct wk_group *next;
    unsigned axes;
    int count;
    const int *members; /* in the order of their blocks */
    /* For the transport. Unless the members ascend anyway, ascending[i] has the block blocks[i], and block i
     * is that of ascending[ranks[i]]. */
    const int *ascending, *blocks, *ranks;
} wk_group;

/* A device's part in a collective. */
typedef struct {
    wk_collective_kind kind;
    wk_dtype dtype;
    int64_t count;
    int exchange_count;
    const wk_group *group;
    int own; /* the device's place among the members */
    int source, destination;
    wk_place send, receive;
} wk_transfer;

typedef struct {
    wk_subprogram *subprograms; /* by step */
    wk_transfer *transfers;     /* by bucket */
    int most_inputs, most_outputs;
    size_t bytes; /* of its arena */
    wk_spmd_cost cost;
} wk_device_plan;

/* A check of the caller's graph. Tags are numbered by each process for itself. */
typedef struct {
    wk_id node;
    int64_t tag;
} wk_check;

typedef struct {
    wk_program program;
    wk_devices devices;
    const wk_transport *transport;
    uint64_t fingerprint;
    int threads_each; /* of a device */
    int step_count, bucket_count, check_count;
    const wk_action *steps;
    int last_check, commit, shared_commit; /* as in wk_timetable */
    wk_check *checks;
    int *everyone;           /* the devices, for the exchange of verdicts */
    wk_device_plan *plans;   /* by local device */
    const wk_group **groups; /* by device: a list of those that start with it, which their members share */
} wk_partitioned;

/* subprograms.c */

/* Compiles the subprograms of a local device and plans its memory. The first device settles the layouts of
 * `outputs` that the graph leaves open. `whole` is the graph that the origins of the table's nodes refer to.
 * Returns the time that went into the pipeline. */
int64_t wk_plan_device(wk_partitioned *program, int local, const wk_timetable *table, const wk_device *device,
                       const wk_graph *whole, wk_port *outputs, const wk_settings *settings, wk_arena *arena);

/* transfers.c */

/* The transfer of a bucket, without its places. It adds to the program's `groups`. */
wk_transfer wk_transfer_of(const wk_timetable *table, int bucket, const wk_device *device,
                           const wk_group **groups, wk_arena *lasting);
size_t wk_block_bytes(const wk_transfer *transfer);
int64_t wk_bytes_sent(const wk_transfer *transfer, int device);

/* run.c */

wk_status wk_run_partitioned(wk_program *whole, const wk_argument *inputs, void *const *outputs,
                             wk_fault *fault, wk_error *error);

#endif
