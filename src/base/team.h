/* Threads. A team is assembled once for a whole program, and each parallel step hands it tasks. */
#ifndef WK_BASE_TEAM_H
#define WK_BASE_TEAM_H

#include "base/cpu.h"
#include <stddef.h>
#include <stdint.h>

#define WK_MAX_THREADS 256

typedef struct wk_team wk_team;
typedef void wk_task_function(void *context, int64_t index, int worker);

/* Calls `body` on this thread while up to `threads - 1` others stand by for wk_parallel. They come from
 * the host's OpenMP pool where one is loaded, else from Wick's own. Never fails: with no threads to be
 * had, `body` gets a NULL team. */
void wk_with_team(int threads, void (*body)(wk_team *team, void *context), void *context);
/* For a `body` that runs many short programs: its calls of wk_with_team for as many threads share one team.
 */
void wk_hold_team(int threads, void (*body)(void *context), void *context);

/* Runs task(context, index, worker) for each index below `count`, and returns when all are done; the
 * hand-over takes well under a microsecond. `worker` is below the team's thread count. Worker w starts on
 * the w-th contiguous share of the indices and then steals, so which worker runs a task must not affect
 * the result. A NULL team runs all tasks here as worker 0. Calls don't nest. */
void wk_parallel(wk_team *team, int64_t count, wk_task_function *task, void *context);

/* Stages are jobs that follow each other with no barrier. Each share of the workers takes them in order, and
 * waits only for the shares that it names. */
typedef struct {
    _Alignas(4) uint16_t back; /* how many stages earlier; 0 ends a list */
    uint8_t first, last;       /* the shares that must have finished that stage */
} wk_wait;

enum { WK_MOST_WAITS = 4 };

typedef struct {
    int64_t tasks;
    int rotation;                    /* the share that has the first task */
    int index;                       /* for the function that runs it */
    wk_wait (*waits)[WK_MOST_WAITS]; /* by share */
} wk_stage;

typedef struct {
    int64_t first, end;
} wk_interval;

wk_interval wk_tasks_of_share(const wk_stage *stage, int threads, int share);
/* Returns when all are done. Every worker that takes part in a stage calls run(context, its index, worker),
 * perhaps more than once. That must do nothing but call wk_parallel once, with the stage's number of tasks,
 * of which the worker then runs its part. It may instead run a stage's only task itself, or leave a stage
 * out. Stages before the first count as done. The team must have as many threads as the waits were made for.
 */
void wk_parallel_stages(wk_team *team, const wk_stage *stages, int count, wk_task_function *run,
                        void *context);
int wk_team_threads(const wk_team *team);

/* On several NUMA nodes, a weight should lie where its readers run. Asking the system takes microseconds, so
 * the runtime allows it in a weight's first runs only. */
bool wk_spans_nodes(const wk_team *team);
void wk_allow_placing(wk_team *team, bool allowed);
bool wk_places_weights(const wk_team *team);
/* If that is allowed: moves a stretch of a weight, which tasks `first` to `end` of a job of `count` read in
 * equal parts, in their order. */
void wk_place_weight(const wk_team *team, const void *start, size_t bytes, int64_t first, int64_t end,
                     int64_t count);

/* A team, divided: the workers from g * threads_each on make group g. With one thread each, groups may
 * outnumber the workers. */
typedef struct {
    int count, threads_each;
    void *memory;                             /* of wk_groups_bytes, aligned to 64 bytes */
    int (*node_of)(void *context, int group); /* the NUMA node that a group works on, or WK_ANY_NODE */
} wk_groups;

size_t wk_groups_bytes(int count, int threads_each);
/* Runs body(its own team, context, group) for each group, and returns when all are done. */
void wk_parallel_groups(wk_team *team, const wk_groups *groups,
                        void (*body)(wk_team *team, void *context, int group), void *context);

/* Temporary memory that a step asks for when it is planned, in bytes. */
typedef struct {
    size_t shared, per_worker;
} wk_scratch;

/* Enough for either of two that run one after the other. */
static inline wk_scratch wk_scratch_max(wk_scratch a, wk_scratch b) {
    return (wk_scratch){a.shared > b.shared ? a.shared : b.shared,
                        a.per_worker > b.per_worker ? a.per_worker : b.per_worker};
}

/* What a step runs with. Steps never allocate, so they cannot fail halfway. Scratch is aligned to 64
 * bytes and arrives holding garbage. */
typedef struct {
    wk_target target;
    wk_team *team;
    char *shared;
    char *workers;
    size_t worker_stride;
} wk_workspace;

static inline void *wk_worker_scratch(const wk_workspace *workspace, int worker) {
    return workspace->workers + (size_t)worker * workspace->worker_stride;
}

#endif
