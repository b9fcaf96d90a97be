/* Every task runs exactly once, whatever the threads do. */
#include "base/memory.h"
#include "base/team/rehearsal.h"
#include "base/team/state.h"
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

static void run_jobs(wk_team *team, void *context) {
    tally *self = context;
    for (int round = 0; round < ROUNDS; round++) {
        int count = round % FEW_TASKS == 7 ? MOST_TASKS - round : round % FEW_TASKS;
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
    int64_t times[4] = {0, 0, 0, -1};
    wk_rehearsal rehearsal = {times, 0, 3};
    wk_rehearse(&rehearsal);
    wk_with_team(3, rehearse_job, workers);
    wk_rehearse(NULL);
    CHECK(!memcmp(workers, (int[]){0, 0, 1, 1, 2}, sizeof workers), "the shares are not contiguous");
    CHECK(rehearsal.count == 4 && times[0] <= wk_team_nanoseconds() && times[3] == -1, "the times are wrong");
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

    pthread_t other;
    CHECK(pthread_create(&other, NULL, run_teams, NULL) == 0, "no thread");
    run_teams(NULL);
    pthread_join(other, NULL);
    return 0;
}
