/* Where a team's threads come from. A team is one parallel region of the host's OpenMP pool (GOMP_parallel,
 * which libgomp and libomp both export). Without such a pool, after a fork, where libgomp hangs, and under
 * ThreadSanitizer, it has threads of its own.
 *
 * A thread keeps its worker's number from run to run, so it meets the same part of each weight again. With
 * several NUMA nodes, each node has a range of the numbers. Wick's own threads are bound to theirs; the
 * host's are left where they run, and take their numbers accordingly. */
#include "base/float_mode.h"
#include "base/memory.h"
#include "base/numa.h"
#include "base/numbers.h"
#include "base/os.h"
#include "base/team/state.h"

void wk_team_set_up(wk_team *team, int threads, int nodes) {
    team->threads = threads;
    team->nodes = nodes;
    team->rehearses = team->places_weights = team->is_in_stages = false;
    team->stage_count = 0;
    atomic_init(&team->job, (uint64_t)UINT16_MAX << 16); /* so that no wait reaches back past zero */
    atomic_init(&team->sleepers, 0);
    atomic_init(&team->alarms, 0);
    for (int i = 0; i < threads; i++) {
        wk_share *share = &team->shares[i];
        atomic_init(&share->left, 0);
        for (int j = 0; j < WK_MOST_WAITS; j++) atomic_init(&share->waits[j], (wk_wait){0});
        atomic_init(&share->finished, 0);
        atomic_init(&share->has_owner, i == 0);
        atomic_init(&share->reached, 0);
    }
}

int wk_team_threads(const wk_team *team) { return team ? team->threads : 1; }

int wk_team_join(wk_team *team) {
    static _Thread_local int latest;
    const int node = team->nodes > 1 ? wk_numa_current_node() : 0;
    int worker = latest < team->threads && wk_node_of_worker(team, latest) == node ? latest : 0;
    for (int pass = 0; pass < 2; pass++)
        for (int i = 0; i < team->threads; i++, worker = (worker + 1) % team->threads)
            if ((pass || wk_node_of_worker(team, worker) == node) &&
                !atomic_exchange(&team->shares[worker].has_owner, true))
                return latest = worker;
    return 0; /* No more threads join than the team has room for. */
}

/* A team borrowed from OpenMP, for the length of one parallel region. */
typedef struct {
    wk_team team;
    void (*body)(wk_team *team, void *context);
    void *context;
    const void *leader;
} region;

static const void *this_thread(void) {
    static _Thread_local char marker;
    return &marker;
}

static void enter_region(void *argument) {
    region *self = argument;
    if (this_thread() != self->leader) {
        uint64_t hosts_mode = wk_float_mode();
        wk_team_serve(&self->team, wk_team_join(&self->team));
        wk_set_float_mode(hosts_mode);
        return;
    }
    self->body(&self->team, self->context);
    wk_team_dismiss(&self->team);
}

/* Wick's own threads: one lasting team for each thread count in use. */
typedef struct own_team {
    wk_team team;
    struct own_team *next;
    int fork_depth;
    atomic_bool busy;
} own_team;

typedef struct {
    wk_team *team;
    int worker;
} member;

static void serve(void *context) {
    const member *self = context;
    wk_team_serve(self->team, self->worker);
}

static void *start_own_thread(void *team) {
    member self = {team, wk_team_join(team)};
    wk_numa_run_on(self.team->nodes > 1 ? wk_node_of_worker(team, self.worker) : WK_ANY_NODE, serve, &self);
    return NULL;
}

static own_team *own_team_of(int threads) {
    static own_team *teams;
    wk_os_lock(WK_LOCK_TEAMS);
    own_team *own = teams;
    while (own && (own->team.threads != threads || own->fork_depth != wk_os_fork_depth())) own = own->next;
    if (!own) {
        own = wk_alloc_aligned(sizeof *own);
        if (own) {
            wk_team_set_up(&own->team, threads, wk_numa_nodes_for(threads));
            own->next = teams;
            own->fork_depth = wk_os_fork_depth();
            atomic_init(&own->busy, false);
            teams = own;
            /* The share of a thread that fails to start gets stolen. */
            for (int i = 1; i < threads; i++) wk_os_start_thread(start_own_thread, &own->team);
        }
    }
    wk_os_unlock(WK_LOCK_TEAMS);
    return own;
}

/* While it is held, and not at work. */
static _Thread_local wk_team *idle_team;

typedef struct {
    void (*body)(void *context);
    void *context;
} holder;

static void hold(wk_team *team, void *context) {
    const holder *self = context;
    wk_team *outer = idle_team;
    idle_team = team;
    self->body(self->context);
    idle_team = outer;
}

void wk_hold_team(int threads, void (*body)(void *context), void *context) {
    wk_with_team(threads, hold, &(holder){body, context});
}

void wk_with_team(int threads, void (*body)(wk_team *team, void *context), void *context) {
    threads = (int)wk_min(threads, WK_MAX_THREADS);
    wk_team *held = idle_team;
    if (held && held->threads == threads) {
        idle_team = NULL;
        body(held, context);
        idle_team = held;
        return;
    }
    if (wk_teams_rehearse()) {
        wk_team alone;
        wk_team_set_up(&alone, threads, 1);
        alone.rehearses = true;
        body(&alone, context);
        return;
    }
    wk_openmp_parallel *openmp = threads > 1 ? wk_os_openmp() : NULL;
    if (openmp) {
        region borrowed;
        wk_team_set_up(&borrowed.team, threads, wk_numa_nodes_for(threads));
        borrowed.body = body;
        borrowed.context = context;
        borrowed.leader = this_thread();
        openmp(enter_region, &borrowed, (unsigned)threads, 0);
        return;
    }
    own_team *own = threads > 1 ? own_team_of(threads) : NULL;
    if (own && !atomic_exchange(&own->busy, true)) {
        body(&own->team, context);
        own->busy = false;
    } else {
        body(NULL, context);
    }
}
