/* Handing a job to a team. A job is cut into units, each one task or, if there are very many, a run of them.
 * A worker starts on its contiguous share of the units, and then steals: from its cluster at once, and from
 * other clusters if the job goes on. The job ends when its units are done, not when every worker has looked
 * in, so a worker that lost its core holds up nobody. Idle workers spin for half a millisecond, then sleep.
 */
#include "base/float_mode.h"
#include "base/numbers.h"
#include "base/os.h"
#include "base/team/state.h"

enum {
    MOST_UNITS_A_SHARE = 255,
    SPINS_BEFORE_HELP = 64, /* a microsecond or two */
    SPINS_BEFORE_YIELD = 1000,
    NANOSECONDS_BEFORE_SLEEP = 500000,
};

#define DISMISSED UINT64_MAX

static uint64_t number_of(uint64_t word) { return word >> 16; }
static int units_of(uint64_t job) { return (int)(job & 0xffff); }

static int first_unit(const wk_team *team, uint64_t job, int share) {
    return (units_of(job) * share + team->threads - 1) / team->threads;
}

static int cluster_end(const wk_team *team, int share) {
    return (int)wk_min(share - share % WK_CLUSTER + WK_CLUSTER, team->threads);
}

static void relax(int64_t spins) {
    if (spins >= SPINS_BEFORE_YIELD) {
        wk_os_yield();
        return;
    }
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

/* The unit's place in the share, or -1. The owner takes from the front and thieves from the back, so each
 * keeps a contiguous run. A job that has ended has emptied its shares, so a late worker gets nothing. */
static int claim(_Atomic uint64_t *share, uint64_t job, int size, bool is_owner) {
    uint64_t seen = atomic_load_explicit(share, memory_order_relaxed);
    while (number_of(seen) <= number_of(job)) {
        const uint64_t taken = number_of(seen) == number_of(job) ? seen : number_of(job) << 16;
        const int front = (int)(taken >> 8 & 0xff), back = (int)(taken & 0xff);
        if (front + back >= size) break;
        if (atomic_compare_exchange_weak(share, &seen, taken + (is_owner ? 1 << 8 : 1)))
            return is_owner ? front : size - 1 - back;
    }
    return -1;
}

/* Returns whether the share's cluster has nothing left. Whoever ends a cluster's work reports all of it. */
static bool report(wk_team *team, uint64_t job, int share, int units) {
    if (team->threads <= WK_CLUSTER) return atomic_fetch_add(&team->finished, units) + units == units_of(job);
    atomic_int *finished = &team->clusters[share / WK_CLUSTER].finished;
    const int all =
        first_unit(team, job, cluster_end(team, share)) - first_unit(team, job, share - share % WK_CLUSTER);
    if (atomic_fetch_add(finished, units) + units < all) return false;
    atomic_store_explicit(finished, 0, memory_order_relaxed);
    atomic_fetch_add(&team->finished, all);
    return true;
}

/* Runs what is left of a share. Returns whether that has ended its cluster's work. */
static bool empty_share(wk_team *team, uint64_t job, int share, int worker) {
    const int first = first_unit(team, job, share), size = first_unit(team, job, share + 1) - first;
    int units = 0;
    for (int place;
         units < size && (place = claim(&team->shares[share].taken, job, size, share == worker)) >= 0;
         units++) {
        if (worker && !units) wk_set_float_mode(team->float_mode);
        int64_t index = first + place, end = index + 1;
        if (team->count != units_of(job))
            index = team->count * index / units_of(job), end = team->count * end / units_of(job);
        for (; index < end; index++) team->task(team->context, index, worker);
    }
    return units && report(team, job, share, units);
}

static void work_in_cluster(wk_team *team, uint64_t job, int worker) {
    const int first = worker - worker % WK_CLUSTER, size = cluster_end(team, worker) - first;
    for (int i = 0; i < size; i++)
        if (empty_share(team, job, first + (worker - first + i) % size, worker)) return;
}

/* One share of each, so that few threads look at any one. */
static void help_other_clusters(wk_team *team, uint64_t job, int worker) {
    const int seats = (int)wk_round_up(team->threads, WK_CLUSTER);
    for (int apart = WK_CLUSTER; apart < seats; apart += WK_CLUSTER) {
        const int share = (worker + apart) % seats;
        if (share < team->threads) empty_share(team, job, share, worker);
    }
}

static void sleep_until_news(wk_team *team, uint64_t job) {
    const unsigned alarms = team->alarms;
    team->sleepers++;
    if (team->job == job) wk_os_wait(&team->alarms, alarms);
    team->sleepers--;
}

static void announce(wk_team *team, uint64_t job) {
    team->job = job;
    if (!team->sleepers) return;
    team->alarms++;
    wk_os_wake_all(&team->alarms);
}

/* A worker without a share lets the owners start first, whose caches hold what the tasks read. */
void wk_team_serve(wk_team *team, int worker) {
    for (uint64_t job; (job = team->job) != DISMISSED;) {
        const bool has_share = first_unit(team, job, worker + 1) > first_unit(team, job, worker);
        if (has_share) work_in_cluster(team, job, worker);
        int64_t deadline = 0;
        for (int64_t spins = 0; team->job == job; spins++) {
            relax(spins);
            if (spins == SPINS_BEFORE_HELP && !has_share) work_in_cluster(team, job, worker);
            if (spins == SPINS_BEFORE_HELP) help_other_clusters(team, job, worker);
            if (spins == SPINS_BEFORE_YIELD) deadline = wk_os_nanoseconds() + NANOSECONDS_BEFORE_SLEEP;
            if (deadline && wk_os_nanoseconds() > deadline) sleep_until_news(team, job);
        }
    }
}

void wk_team_dismiss(wk_team *team) { announce(team, DISMISSED); }

/* The leader alone looks at every share, since whole clusters may be absent. */
static void lead(wk_team *team, uint64_t job) {
    work_in_cluster(team, job, 0);
    for (int64_t spins = 0; team->finished < units_of(job); spins++) {
        relax(spins);
        if (spins == SPINS_BEFORE_HELP) help_other_clusters(team, job, 0);
        for (int share = WK_CLUSTER; spins == 4 * (int64_t)SPINS_BEFORE_HELP && share < team->threads;
             share++)
            empty_share(team, job, share, 0);
    }
    atomic_store_explicit(&team->finished, 0, memory_order_relaxed);
}

void wk_parallel(wk_team *team, int64_t count, wk_task_function *task, void *context) {
    if (!team || count <= 1) {
        for (int64_t i = 0; i < count; i++) task(context, i, 0);
        return;
    }
    if (team->rehearses) {
        wk_rehearse_job(team->threads, count, task, context);
        return;
    }
    const uint64_t number = number_of(atomic_load_explicit(&team->job, memory_order_relaxed)) + 1;
    const uint64_t job = number << 16 | (uint64_t)wk_min(count, (int64_t)MOST_UNITS_A_SHARE * team->threads);
    const uint64_t float_mode = wk_float_mode();
    team->task = task, team->context = context, team->count = count, team->float_mode = float_mode;
    announce(team, job);
    lead(team, job);
}
