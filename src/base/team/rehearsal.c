#include "base/team/rehearsal.h"
#include "base/numbers.h"
#include "base/os.h"
#include "base/team/state.h"
#include <stdlib.h>

static _Thread_local wk_rehearsal *current;
static _Thread_local int64_t spared_nanoseconds;

void wk_rehearse(wk_rehearsal *rehearsal) { current = rehearsal; }
bool wk_teams_rehearse(void) { return current; }
int64_t wk_team_nanoseconds(void) { return wk_os_nanoseconds() - spared_nanoseconds; }

static void note(int64_t time) {
    if (current->count < current->capacity) current->times[current->count] = time;
    current->count++;
}

void wk_rehearse_job(int threads, int64_t count, wk_task_function *task, void *context) {
    const int64_t start = wk_os_nanoseconds();
    int64_t index = 0;
    note(start - spared_nanoseconds);
    for (int worker = 0; worker < threads; worker++) {
        const int64_t began = wk_os_nanoseconds();
        for (; index < wk_ceil_div(count * (worker + 1), threads); index++) task(context, index, worker);
        note(wk_os_nanoseconds() - began);
    }
    spared_nanoseconds += wk_os_nanoseconds() - start;
}

/* A task is long enough that its owner starts it before the leader could steal it. */
enum { ROUNDS = 1001, TASK_NANOSECONDS = 3000 };

typedef struct {
    struct {
        _Alignas(WK_ALIGNMENT) atomic_int round;
    } leader, workers[WK_MAX_THREADS];
    int threads;
    int64_t times[ROUNDS];
} trial;

static void pass_on(void *context, int64_t index, int worker) {
    trial *self = context;
    const int round = self->leader.round + self->workers[(index + 1) % self->threads].round % 2;
    (void)worker;
    for (const int64_t end = wk_os_nanoseconds() + TASK_NANOSECONDS; wk_os_nanoseconds() < end;) continue;
    self->workers[index].round = round;
}

static void time_rounds(wk_team *team, void *context) {
    trial *self = context;
    for (int round = 0; round < ROUNDS; round++) {
        const int64_t start = wk_os_nanoseconds();
        self->leader.round = round;
        wk_parallel(team, self->threads, pass_on, self);
        self->times[round] = wk_os_nanoseconds() - start - TASK_NANOSECONDS;
    }
}

static int by_time(const void *a, const void *b) {
    return (*(const int64_t *)a > *(const int64_t *)b) - (*(const int64_t *)a < *(const int64_t *)b);
}

int64_t wk_measure_hand_over(int threads) {
    trial self = {.threads = (int)wk_min(threads, WK_MAX_THREADS)};
    wk_with_team(self.threads, time_rounds, &self);
    qsort(self.times, ROUNDS, sizeof *self.times, by_time);
    return self.times[ROUNDS / 2];
}
