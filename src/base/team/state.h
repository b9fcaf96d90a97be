/* The inside of a team. Each cache line has few writers, as a line that all write costs each of them a turn.
 */
#ifndef WK_BASE_TEAM_STATE_H
#define WK_BASE_TEAM_STATE_H

#include "base/memory.h"
#include "base/team.h"
#include <stdatomic.h>

/* So many neighbouring workers steal from each other first, and count their finished work together. */
enum { WK_CLUSTER = 8 };

struct wk_team {
    /* The leader writes this line. Workers read the fields after `job` only once they have claimed work,
     * which keeps the job open. */
    _Alignas(WK_ALIGNMENT) _Atomic uint64_t job; /* its number, and in 16 bits how many units it has */
    wk_task_function *task;
    void *context;
    int64_t count;
    uint64_t float_mode; /* the leader's: else a result would depend on who had stolen which task */
    int threads, nodes;
    bool rehearses, places_weights;

    _Alignas(WK_ALIGNMENT) atomic_int finished; /* units */
    _Alignas(WK_ALIGNMENT) atomic_int sleepers;
    atomic_uint alarms;
    struct {
        _Alignas(WK_ALIGNMENT) atomic_int finished;
    } clusters[WK_MAX_THREADS / WK_CLUSTER];
    struct {
        /* The number of the last job that used it, and in 8 bits each how many of that job's units were
         * taken from its front and its back. So nobody has to deal out the shares of a new job. */
        _Alignas(WK_ALIGNMENT) _Atomic uint64_t taken;
        atomic_bool has_owner;
    } shares[WK_MAX_THREADS];
};

/* Its workers are spread over that many NUMA nodes. */
void wk_team_set_up(wk_team *team, int threads, int nodes);
static inline int wk_node_of_worker(const wk_team *team, int worker) {
    return worker * team->nodes / team->threads;
}

/* Gives this thread a worker's number: the one that it had last if it can, else one of its NUMA node. */
int wk_team_join(wk_team *team);
/* Works on the team's jobs, until it is dismissed. */
void wk_team_serve(wk_team *team, int worker);
void wk_team_dismiss(wk_team *team);

bool wk_teams_rehearse(void);
void wk_rehearse_job(int threads, int64_t count, wk_task_function *task, void *context);

#endif
