/* The inside of a team. Each cache line has few writers, as a line that all write costs each of them a turn.
 */
#ifndef WK_BASE_TEAM_STATE_H
#define WK_BASE_TEAM_STATE_H

#include "base/memory.h"
#include "base/team.h"
#include <stdatomic.h>

/* Each stage has a number, which counts on from job to job. A job's first stage has all of its tasks, or none
 * if it has further stages. */
typedef struct {
    /* The number of the stage that the share is at, and in 8 bits each the first and the end of its units
     * that nobody has claimed. With an earlier job's number it is at the first stage, with all its units. So
     * nobody has to deal out the shares of a new job. */
    _Alignas(WK_ALIGNMENT) _Atomic uint64_t left;
    /* A copy of that stage's: the stages may be gone by the time a late worker looks. */
    _Atomic wk_wait waits[WK_MOST_WAITS];
    atomic_int finished; /* units, if several workers took some */
    atomic_bool has_owner;
    _Alignas(WK_ALIGNMENT) _Atomic uint64_t reached; /* it has finished all stages with lower numbers */
} wk_share;

struct wk_team {
    /* The leader writes this line. Workers read the job's other fields only once they have claimed work,
     * which keeps the job open. */
    _Alignas(
        WK_ALIGNMENT) _Atomic uint64_t job; /* its first stage's number, and in 16 bits that one's units */
    wk_task_function *task;
    void *context;
    int64_t count;
    const wk_stage *stages;
    uint64_t float_mode; /* the leader's: else a result would depend on who had stolen which task */
    int stage_count, threads, nodes;
    bool rehearses, places_weights, is_in_stages;

    _Alignas(WK_ALIGNMENT) atomic_int sleepers;
    atomic_uint alarms;
    wk_share shares[WK_MAX_THREADS];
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
/* Times run(context, 0, share) for each share. */
void wk_rehearse_shares(int threads, const wk_stage *stage, int place, wk_task_function *run, void *context);

#endif
