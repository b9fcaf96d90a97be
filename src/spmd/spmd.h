/* Compiling a one-device graph for several devices, and running it. Every function is safe from several
 * threads. */
#ifndef WK_SPMD_SPMD_H
#define WK_SPMD_SPMD_H

#include "base/text.h"
#include "spmd/sharding.h"

/* WICK_NUM_DEVICES, else CPU_NUM_DEVICES, else 1. */
wk_status wk_device_count(int *count, wk_error *error);

/* Collectives. A block is `count` elements, and a buffer has either one or, in the order of `members`, one
 * for each member. */
#define WK_COLLECTIVES(X)                                                                                    \
    X(all_reduce)     /* one block, summed in place: `send` is `receive` */                                  \
    X(all_gather)     /* sends one block and receives each member's */                                       \
    X(reduce_scatter) /* sends a block for each member, and receives the sum of those for itself */          \
    X(all_to_all)     /* sends a block to each member and receives one from each */                          \
    X(permute)        /* sends one block to `destination` and receives one from `source` */

typedef enum {
#define WK_COLLECTIVE(name) WK_##name,
    WK_COLLECTIVES(WK_COLLECTIVE)
#undef WK_COLLECTIVE
        WK_COLLECTIVE_COUNT
} wk_collective_kind;

extern const char *const wk_collective_names[WK_COLLECTIVE_COUNT];

typedef struct {
    wk_collective_kind kind;
    wk_dtype dtype; /* sums are of i32, i64, f32 or f64; all that is only moved is u8 */
    int64_t count;  /* not 0 */
    int member_count;
    const int *members;      /* two or more devices, ascending, this one among them; none for a permute */
    int source, destination; /* for a permute: other devices */
    const void *send;
    void *receive;
} wk_collective;

/* How a process that runs one device reaches the others. Both calls come on the thread that runs the program.
 * All processes start their collectives in the same order, and several may be under way. Each start that
 * succeeds gets one wait, also after a failure. Once a wait has failed, the run gives up its buffers for
 * good, as the host may still be writing to them. */
typedef struct {
    wk_status (*start)(void *context, const wk_collective *collective, void **pending, wk_error *error);
    wk_status (*wait)(void *context, void *pending, wk_error *error);
    void *context;
} wk_transport;

typedef struct {
    wk_devices devices;
    /* Must outlive the program. NULL if all devices are local, or if the program is only to be looked at. */
    const wk_transport *transport;
    /* How each input arrives and each output is to leave; NULL stands for WK_REPLICATED everywhere. With
     * WK_ANY_SHARDING, a `shard` node keeps its sharding. An output that goes into an input has that input's,
     * whatever stands here. */
    const wk_sharding *inputs, *outputs;
} wk_spmd_request;

/* A program like any other, which counts as one compile and one execution. The graph has the shapes of whole
 * values, and `settings` the threads of the whole process. Its ports have those shapes too, and a `sharding`;
 * the `bytes` of a sharded one are those of the block, and its layout only orders the shards' dimensions.
 *
 * A check that fails on one device fails the run on all, with the same fault. A run that fails, in the
 * transport too, has changed no input.
 *
 * Needs no other process. Each call partitions anew: keep the result, under a key that holds the request's
 * shardings. */
wk_status wk_spmd_compile(const wk_graph *graph, const wk_spmd_request *request, const wk_settings *settings,
                          wk_program **result, wk_error *error);

/* Whether wk_spmd_compile made this program; the functions below take no other. */
bool wk_program_is_partitioned(const wk_program *program);

/* Equal in processes that compiled the same graph with the same shardings, whatever the arguments' strides.
 */
uint64_t wk_spmd_fingerprint(const wk_program *program);

/* What one run costs one device. */
typedef struct {
    int collectives[WK_COLLECTIVE_COUNT]; /* a bucket is one */
    int64_t bytes[WK_COLLECTIVE_COUNT];   /* that it sends, if sums and gathers go round a ring */
    int64_t multiplies;                   /* in products and convolutions */
    int64_t temporary_bytes;              /* all its memory but the inputs and outputs */
    int unpartitioned_ops;                /* have no rule, so that their operands are gathered */
    int64_t partition_ns;                 /* the time that all but compiling the subprograms took, once */
} wk_spmd_cost;

/* `local` counts from the process's first device. */
const wk_spmd_cost *wk_spmd_program_cost(const wk_program *program, int local);
/* The first local device's steps, one a line. The text is for people, and may change. */
void wk_spmd_describe(const wk_program *program, wk_text *text);

#endif
