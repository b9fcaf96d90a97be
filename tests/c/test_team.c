/* Every task runs exactly once, whatever the threads do. */
#include "base/memory.h"
#include "base/team/rehearsal.h"
#include "base/team/state.h"
#include "base/team/streams.h"
#include "check.h"
#include <pthread.h>

enum { MOST_TASKS = 6000, FEW_TASKS = 50, ROUNDS = 300 };

typedef struct {
    int threads;
    int visits[MOST_TASKS];
} tally;

static void visit(void *context, int64_t index, int worker) {
    tally *self = context;
    CHECK(worker >= 0 && worker < self->threads, "worker %d of %d", worker, self->threads);
    self->visits[index]++;
}

enum { STAGES = 12, MOST_THREADS = 30, SEQUENCES = 40 };

typedef struct {
    wk_team *team;
    int threads, first;
    wk_stage stages[STAGES];
    wk_wait waits[STAGES][MOST_THREADS][WK_MOST_WAITS];
    int visits[STAGES][MOST_TASKS];
} sequence;

typedef struct {
    sequence *all;
    int stage;
} staged_job;

static void check_finished(const sequence *self, int stage, int share) {
    const wk_interval tasks = wk_tasks_of_share(&self->stages[stage], self->threads, share);
    for (int64_t task = tasks.first; stage >= self->first && task < tasks.end; task++)
        CHECK(self->visits[stage][task] == 1, "share %d has not finished stage %d", share, stage);
}

static void visit_in_turn(void *context, int64_t index, int worker) {
    const staged_job *job = context;
    sequence *self = job->all;
    CHECK(worker >= 0 && worker < self->threads, "worker %d of %d", worker, self->threads);
    self->visits[job->stage][index]++;
    for (int share = 0; share < self->threads; share++) {
        const wk_interval tasks = wk_tasks_of_share(&self->stages[job->stage], self->threads, share);
        if (tasks.first == tasks.end || (index != tasks.first && index != tasks.end - 1)) continue;
        if (job->stage) check_finished(self, job->stage - 1, share);
        const wk_wait *waits = self->waits[job->stage][share];
        for (int i = 0; i < WK_MOST_WAITS && waits[i].back; i++)
            for (int other = waits[i].first; other <= waits[i].last; other++)
                check_finished(self, job->stage - waits[i].back, other);
    }
}

static void run_stage(void *context, int64_t stage, int worker) {
    staged_job job = {context, (int)stage};
    if (job.all->stages[stage].tasks == 1)
        visit_in_turn(&job, 0, worker);
    else
        wk_parallel(job.all->team, job.all->stages[stage].tasks, visit_in_turn, &job);
}

static int draw(uint64_t *state, int end) { return (int)((*state = wk_hash(*state, 1)) % (uint64_t)end); }

/* The stages are freed at once, so a worker that looks at them late would show. */
static void run_sequence(wk_team *team, uint64_t seed) {
    sequence *self = calloc(1, sizeof *self);
    CHECK(self, "out of memory");
    const int threads = self->threads = wk_team_threads(self->team = team);
    for (int stage = 0; stage < STAGES; stage++) {
        const int tasks = 1 + draw(&seed, draw(&seed, 20) ? 2 * threads : MOST_TASKS);
        self->stages[stage] = (wk_stage){tasks, draw(&seed, threads), stage, self->waits[stage]};
        for (int share = 0; stage && share < threads; share++)
            for (int i = draw(&seed, WK_MOST_WAITS + 1); i-- > 0;) {
                const int first = draw(&seed, threads), last = first + draw(&seed, threads - first);
                self->waits[stage][share][i] =
                    (wk_wait){(uint16_t)(1 + draw(&seed, stage)), (uint8_t)first, (uint8_t)last};
            }
    }
    self->first = draw(&seed, STAGES / 2);
    wk_parallel_stages(team, self->stages + self->first, STAGES - self->first, run_stage, self);
    for (int stage = 0; stage < STAGES; stage++)
        for (int share = 0; share < threads; share++) check_finished(self, stage, share);
    free(self);
}

static void run_jobs(wk_team *team, void *context) {
    tally *self = context;
    for (int round = 0; round < ROUNDS; round++) {
        int count = round % FEW_TASKS == 7 ? MOST_TASKS - round : round % FEW_TASKS;
        if (team && round % (ROUNDS / SEQUENCES) == 0) run_sequence(team, (uint64_t)round);
        memset(self->visits, 0, sizeof self->visits);
        wk_parallel(team, count, visit, self);
        for (int i = 0; i < MOST_TASKS; i++)
            CHECK(self->visits[i] == (i < count), "task %d ran %d times", i, self->visits[i]);
    }
}

static void *run_teams(void *unused) {
    for (int threads = 1; threads <= 5; threads++)
        wk_with_team(threads, run_jobs, &(tally){.threads = threads});
    wk_with_team(19, run_jobs, &(tally){.threads = 19}); /* in three clusters */
    return unused;
}

static void note_worker(void *workers, int64_t index, int worker) { ((int *)workers)[index] = worker; }

static void rehearse_job(wk_team *team, void *workers) { wk_parallel(team, 5, note_worker, workers); }

static void test_a_rehearsal_times_each_share(void) {
    int workers[5];
    int64_t times[5] = {[4] = -1};
    wk_rehearsal rehearsal = {times, 0, 4};
    wk_rehearse(&rehearsal);
    wk_with_team(3, rehearse_job, workers);
    wk_rehearse(NULL);
    CHECK(!memcmp(workers, (int[]){0, 0, 1, 1, 2}, sizeof workers), "the shares are not contiguous");
    CHECK(rehearsal.count == 3 + 3 * (3 + 3 * WK_MOST_WAITS) && times[0] <= wk_team_nanoseconds(),
          "it is wrong");
    CHECK(!memcmp(times + 1, (int64_t[]){5, 0, 2, -1}, 4 * sizeof *times), "the numbers are wrong");
}

/* Asks until nothing more is prefetched, and gives the first address and the last. */
static wk_interval read_all_ahead(void) {
    wk_interval read = {0};
    for (uintptr_t next; (next = wk_read_ahead(wk_own_streams())); read.end = (int64_t)next)
        if (!read.first) read.first = (int64_t)next;
    return read;
}

/* Each weight fills a third of the level-2 cache, and is read in two tasks. */
static void test_an_idle_thread_prefetches_what_came_next_before(void) {
    enum { WEIGHTS = 7, BURST = 512 };
    const int64_t size = wk_level2_bytes() / 3 / BURST / 2 * 2 * BURST, room = wk_level2_bytes() / 2;
    char *weights = aligned_alloc(WK_ALIGNMENT, (size_t)(2 * size * WEIGHTS));
    int64_t starts[3 * WEIGHTS];
    for (int i = 0; i < 3 * WEIGHTS; i++) starts[i] = (intptr_t)weights + 2 * size * (3 * i % WEIGHTS);
    for (int i = 0; i < 2 * WEIGHTS; i++) {
        const char *start = weights + (starts[i] - (intptr_t)weights);
        wk_note_stream(start, (size_t)size / 2);
        wk_note_stream(start + size / 2, (size_t)size / 2);
        const wk_interval read = read_all_ahead();
        const int64_t first = i < WEIGHTS ? 0 : starts[i + 1] + (i > WEIGHTS ? room - size : 0);
        CHECK(read.first == first, "it starts elsewhere after weight %d", i);
        CHECK(!first || read.end + BURST == starts[i + 2] + room - size, "it ends elsewhere after weight %d",
              i);
    }
    free(weights);
}

int main(void) {
    wk_fail_allocation_after(0);
    wk_with_team(2, run_jobs, &(tally){.threads = 1});
    CHECK(!wk_fail_allocation_after(-1), "the team took no memory");

    /* With no thread but the leader, whole clusters are absent. */
    static wk_team deserted;
    wk_team_set_up(&deserted, 30, 1);
    run_jobs(&deserted, &(tally){.threads = 1});
    test_a_rehearsal_times_each_share();
    test_an_idle_thread_prefetches_what_came_next_before();

    pthread_t other;
    CHECK(pthread_create(&other, NULL, run_teams, NULL) == 0, "no thread");
    run_teams(NULL);
    pthread_join(other, NULL);
    return 0;
}
