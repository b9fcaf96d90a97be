/* One run of a partitioned program, as the files that carry it out see it. */
#ifndef WK_SPMD_RUN_H
#define WK_SPMD_RUN_H

#include "spmd/partitioned.h"

/* The first bad value that a device met. All i64, as processes exchange it. */
typedef struct {
    int64_t step; /* INT64_MAX if there was none */
    int64_t node, value;
} wk_verdict;

typedef struct {
    const wk_partitioned *program;
    const wk_argument *inputs;
    void *const *outputs;
    char *arenas; /* those of the local devices, this far apart: */
    size_t pitch;
    wk_verdict *own_verdicts; /* by local device, and one to spare */
    wk_verdict *verdicts;     /* by device; the same, unless others' have to be heard */
    void **pending;           /* by bucket: what the transport is to wait for */
    void *groups;             /* for wk_parallel_groups */
    uint64_t number;
    int step;
} wk_partitioned_run;

static inline char *wk_address_of(const wk_partitioned_run *run, int local, wk_place place) {
    char *base = place.region == WK_IN_ARENA   ? run->arenas + run->pitch * (size_t)local
                 : place.region == WK_IN_INPUT ? run->inputs[place.port].data
                                               : run->outputs[place.port];
    return base + place.offset;
}

/* run.c */

/* The earliest, as what other devices met later may come from it; or NULL. */
const wk_verdict *wk_first_verdict(const wk_partitioned_run *run);
/* Runs the device's subprogram of the current step, unless it has met a bad value. */
void wk_run_subprogram(const wk_partitioned_run *run, int local, wk_team *team);

/* collectives.c: the share of a collective that falls to one device, when all are in this process. */
void wk_move_blocks(const wk_partitioned_run *run, int bucket, int device, wk_team *team);

/* remote.c: all steps, for a process that runs one device of several. Stores whether the transport may still
 * be using the run's memory. */
wk_status wk_run_with_transport(wk_partitioned_run *run, bool *is_in_use, wk_error *error);

#endif
