/* Handing a job to a team. A job has stages, and a stage is cut into units, each one task or, if there are
 * very many, a run of them. Each worker owns a contiguous share of each stage's units. A share goes through
 * the stages in order, and whoever finishes its last unit opens its next stage.
 *
 * A worker that cannot go on with its own share steals from those that can: from its neighbours first, and
 * from further away if it stays idle. The job ends when its units are done, not when every worker has looked
 * in, so a worker that lost its core holds up nobody. Idle workers prefetch and spin for half a millisecond,
 * then sleep. */
#include "base/float_mode.h"
#include "base/numbers.h"
#include "base/os.h"
#include "base/team/state.h"
#include "base/team/streams.h"
#include <assert.h>

enum {
    MOST_UNITS_A_SHARE = 255,
    CLUSTER = 8,            /* so many neighbours steal from each other first */
    SPINS_BEFORE_HELP = 64, /* a microsecond or two */
    SPINS_BEFORE_YIELD = 1024,
    NANOSECONDS_BEFORE_SLEEP = 500000,
};

#define DISMISSED UINT64_MAX

static uint64_t number_of(uint64_t word) { return word >> 16; }
static int units_of(uint64_t job) { return (int)(job & 0xffff); }
static int front_of(uint64_t left) { return (int)(left >> 8 & 0xff); }
static int end_of(uint64_t left) { return (int)(left & 0xff); }

static int units_for(int64_t tasks, int threads) {
    return (int)wk_min(tasks, (int64_t)MOST_UNITS_A_SHARE * threads);
}

static int first_unit(int units, int threads, int share) { return (units * share + threads - 1) / threads; }

static int share_size(int units, int threads, int share) {
    return first_unit(units, threads, share + 1) - first_unit(units, threads, share);
}

static int rotated(const wk_stage *stage, int threads, int share) {
    return share - stage->rotation + (share < stage->rotation ? threads : 0);
}

static int64_t first_task(int64_t tasks, int units, int unit) {
    return tasks == units ? unit : tasks * unit / units;
}

wk_interval wk_tasks_of_share(const wk_stage *stage, int threads, int share) {
    const int units = units_for(stage->tasks, threads), place = rotated(stage, threads, share);
    return (wk_interval){first_task(stage->tasks, units, first_unit(units, threads, place)),
                         first_task(stage->tasks, units, first_unit(units, threads, place + 1))};
}

/* A worker's turn at one stage of one share. */
typedef struct {
    wk_share *share;
    int worker;
    bool is_owner;
    int64_t tasks;
    int units, first, size; /* the stage's units, and the share's */
    int place, claimed;     /* in the share, of the unit that it has claimed last; how many it has */
} turn;

/* While this thread is in the function of a stage. */
static _Thread_local turn *current_turn;

/* The owner takes from the front and thieves from the back, so each keeps a contiguous run. */
static bool take(turn *self, uint64_t *seen, uint64_t left) {
    if (!atomic_compare_exchange_weak(&self->share->left, seen, self->is_owner ? left + (1 << 8) : left - 1))
        return false;
    self->place = self->is_owner ? front_of(left) : end_of(left) - 1;
    self->claimed++;
    return true;
}

/* The share stays at its stage until this worker has reported. */
static bool claim_another(turn *self) {
    if (self->claimed == self->size) return false;
    for (uint64_t seen = self->share->left; front_of(seen) < end_of(seen);)
        if (take(self, &seen, seen)) return true;
    return false;
}

static void run_units(turn *self, wk_task_function *task, void *context) {
    do {
        const int unit = self->first + self->place;
        const int64_t end = first_task(self->tasks, self->units, unit + 1);
        for (int64_t index = first_task(self->tasks, self->units, unit); index < end; index++)
            task(context, index, self->worker);
    } while (claim_another(self));
}

static void measure_turn(turn *self, const wk_stage *stage, int threads, int share) {
    const int place = rotated(stage, threads, share);
    self->tasks = stage->tasks;
    self->units = units_for(stage->tasks, threads);
    self->first = first_unit(self->units, threads, place);
    self->size = first_unit(self->units, threads, place + 1) - self->first;
}

/* A stage without waits is a job's only one, and `function` is its task. */
static void run_turn(turn *self, const wk_stage *stage, wk_task_function *function, void *context) {
    if (!stage->waits) {
        run_units(self, function, context);
        return;
    }
    current_turn = self;
    function(context, stage->index, self->worker);
    current_turn = NULL;
}

static bool is_ready(const wk_team *team, const wk_share *share, uint64_t number) {
    for (int i = 0; i < WK_MOST_WAITS; i++) {
        const wk_wait wait = atomic_load_explicit(&share->waits[i], memory_order_relaxed);
        if (!wait.back) break;
        for (int other = wait.first; other <= wait.last; other++)
            if (team->shares[other].reached + wait.back <= number) return false;
    }
    return true;
}

/* Returns the number of the claimed unit's stage, or 0. A job that has ended has emptied its shares, so a
 * late worker gets nothing of it. If the waits that it has read are no longer the stage's, the claim fails.
 */
static uint64_t claim_first(const wk_team *team, uint64_t job, int share, turn *self) {
    for (uint64_t seen = self->share->left;;) {
        const uint64_t left =
            number_of(seen) >= number_of(job)
                ? seen
                : number_of(job) << 16 | (uint64_t)share_size(units_of(job), team->threads, share);
        if (front_of(left) == end_of(left) || !is_ready(team, self->share, number_of(left))) return 0;
        if (take(self, &seen, left)) return number_of(left);
    }
}

static void wake(wk_team *team) {
    if (!team->sleepers) return;
    team->alarms++;
    wk_os_wake_all(&team->alarms);
}

/* Moves a share on to the first of the job's further stages, from `next` on, in which it has units. */
static void move_on(wk_team *team, int share, uint64_t first_number, int next) {
    static const wk_wait none[WK_MOST_WAITS];
    const int count = team->stage_count, threads = team->threads;
    wk_share *own = &team->shares[share];
    int size = 0;
    for (const wk_stage *stage; next < count; next++) {
        stage = &team->stages[next];
        if ((size = share_size(units_for(stage->tasks, threads), threads, rotated(stage, threads, share))))
            break;
    }
    const wk_wait *waits = size ? team->stages[next].waits[share] : none;
    for (int i = 0; count && i < WK_MOST_WAITS; i++)
        atomic_store_explicit(&own->waits[i], waits[i], memory_order_relaxed);
    const uint64_t number = first_number + 1 + (uint64_t)next;
    atomic_store_explicit(&own->reached, number, memory_order_release);
    if (size) atomic_store_explicit(&own->left, number << 16 | (uint64_t)size, memory_order_release);
    if (count) wake(team); /* A worker that misses this is woken by the next, or has its units stolen. */
}

/* Runs what is left of the stage that a share is at, if that is ready. Returns the stage's units, or 0. */
static int take_turn(wk_team *team, uint64_t job, int share, int worker, wk_streams *streams) {
    turn self = {&team->shares[share], worker, .is_owner = share == worker};
    const uint64_t number = claim_first(team, job, share, &self);
    if (!number) return 0;
    const uint64_t first_number = number_of(team->job);
    const wk_stage *stage =
        number > first_number ? &team->stages[number - first_number - 1] : &(wk_stage){.tasks = team->count};
    measure_turn(&self, stage, team->threads, share);
    if (worker) wk_set_float_mode(team->float_mode);
    streams->is_stealing = !self.is_owner;
    if (stage->waits || !team->stage_count) run_turn(&self, stage, team->task, team->context);
    streams->is_stealing = false;
    if (self.claimed < self.size) {
        if (atomic_fetch_add(&self.share->finished, self.claimed) + self.claimed < self.size)
            return self.units;
        atomic_store_explicit(&self.share->finished, 0, memory_order_relaxed);
    }
    move_on(team, share, first_number, (int)(number - first_number));
    return self.units;
}

/* In its cluster, then one share of each other cluster, so that few threads look at any one. The leader alone
 * looks at every share, since whole clusters may be absent. */
static bool steal(wk_team *team, uint64_t job, int worker, int64_t spins, wk_streams *streams) {
    const int threads = team->threads, seats = (int)wk_round_up(threads, CLUSTER);
    for (int i = 1; i < CLUSTER; i++) {
        const int share = worker - worker % CLUSTER + (worker + i) % CLUSTER;
        if (share < threads && take_turn(team, job, share, worker, streams)) return true;
    }
    const int step = !worker && spins >= 4 * (int64_t)SPINS_BEFORE_HELP ? 1 : CLUSTER;
    bool has_stolen = false;
    for (int apart = CLUSTER; spins && apart < seats; apart += step) {
        const int share = (worker + apart) % seats;
        has_stolen |= share < threads && take_turn(team, job, share, worker, streams);
    }
    return has_stolen;
}

typedef struct {
    int64_t spins;    /* since its own last turn */
    bool steals_soon; /* shares have several units, so others may have some left */
    wk_streams *streams;
} patience;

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

/* Returns whether it has worked. It lets the owners start first, whose caches hold what the tasks read, and
 * looks at their lines ever more seldom, until it has waited long. */
static bool work_or_wait(wk_team *team, uint64_t job, int worker, patience *self) {
    const int units = take_turn(team, job, worker, worker, self->streams);
    if (units) {
        self->spins = 0, self->steals_soon = units > team->threads;
        return true;
    }
    const int64_t spins = self->spins;
    const bool looks = spins < SPINS_BEFORE_HELP ? !spins && self->steals_soon
                                                 : spins >= SPINS_BEFORE_YIELD || !(spins & (spins - 1));
    if (looks && steal(team, job, worker, spins, self->streams)) return true;
    wk_read_ahead(self->streams);
    relax(spins); /* Without a pause, the processor would drop many of the prefetches. */
    self->spins++;
    return false;
}

static void sleep_until_news(wk_team *team, uint64_t job) {
    const unsigned alarms = team->alarms;
    team->sleepers++;
    if (team->job == job) wk_os_wait(&team->alarms, alarms);
    team->sleepers--;
}

static void announce(wk_team *team, uint64_t job) {
    team->job = job;
    wake(team);
}

void wk_team_serve(wk_team *team, int worker) {
    wk_streams *streams = wk_own_streams();
    for (uint64_t job; (job = team->job) != DISMISSED;) {
        patience self = {.streams = streams};
        for (int64_t deadline = 0; team->job == job;) {
            if (work_or_wait(team, job, worker, &self) || self.spins < SPINS_BEFORE_YIELD) {
                deadline = 0;
            } else if (!deadline) {
                deadline = wk_os_nanoseconds() + NANOSECONDS_BEFORE_SLEEP;
            } else if (wk_os_nanoseconds() > deadline) {
                sleep_until_news(team, job);
                break;
            }
        }
    }
}

void wk_team_dismiss(wk_team *team) { announce(team, DISMISSED); }

/* The job's first stage has `count` tasks. */
static void lead(wk_team *team, int64_t count, const wk_stage *stages, int stage_count,
                 wk_task_function *task, void *context) {
    const uint64_t number =
        number_of(atomic_load_explicit(&team->job, memory_order_relaxed)) + 1 + (uint64_t)team->stage_count;
    const int threads = team->threads, units = units_for(count, threads);
    const uint64_t job = number << 16 | (uint64_t)units, float_mode = wk_float_mode();
    patience self = {.streams = wk_own_streams()};
    team->task = task, team->context = context, team->count = count, team->float_mode = float_mode;
    team->stages = stages, team->stage_count = stage_count;
    announce(team, job);
    for (int share = 0; share < threads; share++)
        if (units >= threads || share_size(units, threads, share))
            while (team->shares[share].reached <= number + (uint64_t)stage_count)
                work_or_wait(team, job, 0, &self);
}

typedef struct {
    const wk_stage *stage;
    int threads;
    wk_task_function *task;
    void *context;
} rehearsed_stage;

/* A turn like any other, at a share that nobody else sees. */
static void rehearse_share(void *context, int64_t unused, int share) {
    const rehearsed_stage *job = context;
    (void)unused;
    wk_share own;
    turn self = {&own, share, .is_owner = true, .claimed = 1};
    measure_turn(&self, job->stage, job->threads, share);
    if (!self.size) return;
    atomic_init(&own.left, 1 << 8 | (uint64_t)self.size);
    run_turn(&self, job->stage, job->task, job->context);
}

void wk_parallel(wk_team *team, int64_t count, wk_task_function *task, void *context) {
    if (team && team->is_in_stages) {
        turn *self = current_turn;
        assert(self && count == self->tasks);
        current_turn = NULL;
        run_units(self, task, context);
    } else if (!team || count <= 1) {
        for (int64_t i = 0; i < count; i++) task(context, i, 0);
    } else if (team->rehearses) {
        const wk_stage whole = {.tasks = count};
        wk_rehearse_shares(team->threads, &whole, 0, rehearse_share,
                           &(rehearsed_stage){&whole, team->threads, task, context});
    } else {
        lead(team, count, NULL, 0, task, context);
    }
}

void wk_parallel_stages(wk_team *team, const wk_stage *stages, int count, wk_task_function *run,
                        void *context) {
    team->is_in_stages = true;
    for (const wk_stage *stage = stages; team->rehearses && stage < stages + count; stage++)
        wk_rehearse_shares(team->threads, stage, (int)(stage - stages) + 1, rehearse_share,
                           &(rehearsed_stage){stage, team->threads, run, context});
    if (!team->rehearses) lead(team, team->threads, stages, count, run, context);
    team->is_in_stages = false;
}
