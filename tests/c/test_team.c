/* Every task runs exactly once, whatever the threads do. */
#include "base/memory.h"
#include "check.h"
#include <pthread.h>

enum { MOST_TASKS = 50, ROUNDS = 300 };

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
        int count = round % MOST_TASKS;
        memset(self->visits, 0, sizeof self->visits);
        wk_parallel(team, count, visit, self);
        for (int i = 0; i < MOST_TASKS; i++)
            CHECK(self->visits[i] == (i < count), "task %d ran %d times", i, self->visits[i]);
    }
}

static void *run_teams(void *unused) {
    for (int threads = 1; threads <= 5; threads++)
        wk_with_team(threads, run_jobs, &(tally){.threads = threads});
    return unused;
}

int main(void) {
    wk_fail_allocation_after(0);
    wk_with_team(2, run_jobs, &(tally){.threads = 1});
    CHECK(!wk_fail_allocation_after(-1), "the team took no memory");

    pthread_t other;
    CHECK(pthread_create(&other, NULL, run_teams, NULL) == 0, "no thread");
    run_teams(NULL);
    pthread_join(other, NULL);
    return 0;
}
