/* A team is one parallel region of the host's OpenMP pool (GOMP_parallel, which libgomp and libomp both
 * export). Without such a pool, after a fork, where libgomp hangs, and under ThreadSanitizer, it has threads
 * of its own, which spin for half a millisecond and then sleep. Each worker starts on a contiguous share, and
 * then steals. */
#include "base/team.h"
#include "base/float_mode.h"
#include "base/memory.h"
#include "base/numa.h"
#include "base/numbers.h"
#include "base/os.h"

enum { SPINS_BEFORE_YIELD = 1000, NANOSECONDS_BEFORE_SLEEP = 500000 };

/* The tasks that a worker has left: the first in the low half of the word, the end in the high half. */
typedef struct {
    _Alignas(WK_ALIGNMENT) _Atomic uint64_t range;
} share;

/* A job ends when its tasks are done, not when every worker has looked in, so a worker that lost its core
 * holds up nobody. Workers read `task` only after they have claimed an index, which keeps the job open. */
struct wk_team {
    _Alignas(WK_ALIGNMENT) atomic_uint generation;
    atomic_int sleepers;
    atomic_bool dismissed;
    bool rehearses;
    int threads;
    void (*task)(void *context, int64_t index, int worker);
    void *context;
    int64_t first_index;
    uint64_t float_mode; /* the leader's: else a result would depend on who had stolen which task */
    _Alignas(WK_ALIGNMENT) _Atomic int64_t unfinished;
    atomic_int arrivals;
    share shares[WK_MAX_THREADS];
};

static void set_up(wk_team *team, int threads) {
    team->threads = threads;
    team->rehearses = false;
    atomic_init(&team->generation, 0);
    atomic_init(&team->sleepers, 0);
    atomic_init(&team->dismissed, false);
    atomic_init(&team->unfinished, 0);
    atomic_init(&team->arrivals, 0);
    for (int i = 0; i < threads; i++) atomic_init(&team->shares[i].range, 0);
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

/* The owner takes from the front and thieves from the back, so each keeps a contiguous run. */
static bool claim(share *from, bool is_owner, int64_t *index) {
    uint64_t range = atomic_load_explicit(&from->range, memory_order_relaxed);
    for (;;) {
        uint32_t first = (uint32_t)range, end = (uint32_t)(range >> 32);
        if (first >= end) return false;
        *index = is_owner ? first : end - 1;
        uint64_t rest = is_owner ? range + 1 : range - ((uint64_t)1 << 32);
        if (atomic_compare_exchange_weak(&from->range, &range, rest)) return true;
    }
}

static void work(wk_team *team, int worker) {
    int64_t finished = 0, index;
    for (int i = 0; i < team->threads && (i == 0 || team->unfinished > finished); i++) {
        share *from = &team->shares[(worker + i) % team->threads];
        for (; claim(from, i == 0, &index); finished++) {
            if (worker && !finished) wk_set_float_mode(team->float_mode);
            team->task(team->context, team->first_index + index, worker);
        }
    }
    if (finished) atomic_fetch_sub(&team->unfinished, finished);
}

static void await_news(wk_team *team, unsigned seen) {
    int64_t deadline = 0;
    for (int64_t spins = 0; team->generation == seen; spins++) {
        relax(spins);
        if (spins == SPINS_BEFORE_YIELD) deadline = wk_os_nanoseconds() + NANOSECONDS_BEFORE_SLEEP;
        if (deadline && wk_os_nanoseconds() > deadline) {
            team->sleepers++;
            wk_os_wait(&team->generation, seen);
            team->sleepers--;
        }
    }
}

static void announce(wk_team *team) {
    team->generation++;
    if (team->sleepers) wk_os_wake_all(&team->generation);
}

static void *serve(void *argument) {
    wk_team *team = argument;
    int worker = ++team->arrivals;
    for (;;) {
        unsigned seen = team->generation;
        if (team->dismissed) return NULL;
        work(team, worker);
        await_news(team, seen);
    }
}

static atomic_bool teams_rehearse;
static _Thread_local int64_t spared_nanoseconds;

void wk_rehearse(bool on) { teams_rehearse = on; }
int64_t wk_team_nanoseconds(void) { return wk_os_nanoseconds() - spared_nanoseconds; }

static void rehearse(int threads, int64_t count, void (*task)(void *context, int64_t index, int worker),
                     void *context) {
    int64_t start = wk_os_nanoseconds(), now = start, longest = 0, index = 0;
    for (int worker = 0; worker < threads; worker++) {
        int64_t began = now;
        for (; index < wk_ceil_div(count * (worker + 1), threads); index++) task(context, index, worker);
        now = wk_os_nanoseconds();
        longest = wk_max(longest, now - began);
    }
    spared_nanoseconds += now - start - longest;
}

void wk_parallel(wk_team *team, int64_t count, void (*task)(void *context, int64_t index, int worker),
                 void *context) {
    if (!team || count == 1) {
        for (int64_t i = 0; i < count; i++) task(context, i, 0);
        return;
    }
    if (team->rehearses) {
        rehearse(team->threads, count, task, context);
        return;
    }
    for (int64_t first = 0; first < count; first += INT32_MAX) {
        int64_t batch = wk_min(count - first, INT32_MAX);
        team->task = task;
        team->context = context;
        team->first_index = first;
        team->float_mode = wk_float_mode();
        atomic_store_explicit(&team->unfinished, batch, memory_order_relaxed);
        for (int i = 0; i < team->threads; i++) {
            uint64_t begin = wk_ceil_div(batch * i, team->threads);
            uint64_t end = wk_ceil_div(batch * (i + 1), team->threads);
            atomic_store_explicit(&team->shares[i].range, end << 32 | begin, memory_order_release);
        }
        announce(team);
        work(team, 0);
        for (int64_t spins = 0; team->unfinished; spins++) relax(spins);
    }
}

typedef struct {
    wk_team team;
    atomic_bool has_leader;
} group;

typedef struct {
    const wk_groups *groups;
    void (*body)(wk_team *team, void *context, int group);
    void *context;
    int number; /* of the group that one thread has joined */
} group_job;

size_t wk_groups_bytes(int count, int threads_each) {
    return threads_each > 1 ? sizeof(group) * (size_t)count : 0;
}

/* The first to reach a group leads it, so no thread waits for one that may never come. */
static void work_in_group(void *context) {
    const group_job *self = context;
    if (self->groups->threads_each == 1) {
        self->body(NULL, self->context, self->number);
        return;
    }
    group *own = (group *)self->groups->memory + self->number;
    if (atomic_exchange(&own->has_leader, true)) {
        serve(&own->team);
        return;
    }
    self->body(&own->team, self->context, self->number);
    own->team.dismissed = true;
    announce(&own->team);
}

static void join_group(void *context, int64_t index, int worker) {
    group_job job = *(const group_job *)context;
    (void)worker;
    job.number = (int)index / job.groups->threads_each;
    wk_numa_run_on(job.groups->node_of(job.context, job.number), work_in_group, &job);
}

void wk_parallel_groups(wk_team *team, const wk_groups *groups,
                        void (*body)(wk_team *team, void *context, int group), void *context) {
    for (int i = 0; groups->threads_each > 1 && i < groups->count; i++) {
        group *own = (group *)groups->memory + i;
        set_up(&own->team, groups->threads_each);
        atomic_init(&own->has_leader, false);
    }
    wk_parallel(team, (int64_t)groups->count * groups->threads_each, join_group,
                &(group_job){groups, body, context, 0});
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
        serve(&self->team);
        wk_set_float_mode(hosts_mode);
        return;
    }
    self->body(&self->team, self->context);
    self->team.dismissed = true;
    announce(&self->team);
}

/* Wick's own threads: one lasting team for each thread count in use. */
typedef struct own_team {
    wk_team team;
    struct own_team *next;
    int fork_depth;
    atomic_bool busy;
} own_team;

static own_team *own_team_of(int threads) {
    static own_team *teams;
    wk_os_lock(WK_LOCK_TEAMS);
    own_team *own = teams;
    while (own && (own->team.threads != threads || own->fork_depth != wk_os_fork_depth())) own = own->next;
    if (!own) {
        own = wk_alloc_aligned(sizeof *own);
        if (own) {
            set_up(&own->team, threads);
            own->next = teams;
            own->fork_depth = wk_os_fork_depth();
            atomic_init(&own->busy, false);
            teams = own;
            /* The share of a thread that fails to start gets stolen. */
            for (int i = 1; i < threads; i++) wk_os_start_thread(serve, &own->team);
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
    if (teams_rehearse) {
        body(&(wk_team){.rehearses = true, .threads = threads}, context);
        return;
    }
    wk_openmp_parallel *openmp = threads > 1 ? wk_os_openmp() : NULL;
    if (openmp) {
        region borrowed;
        set_up(&borrowed.team, threads);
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
