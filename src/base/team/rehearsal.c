#include "base/team/rehearsal.h"
#include "base/numbers.h"
#include "base/os.h"
#include "base/team/state.h"
#include "base/team/streams.h"
#include <stdlib.h>

static _Thread_local wk_rehearsal *current;
static _Thread_local int64_t spared_nanoseconds;

static _Thread_local wk_streams *streams_by_share; /* without memory for them, all share the thread's */

void wk_rehearse(wk_rehearsal *rehearsal) {
    current = rehearsal;
    wk_free(streams_by_share);
    streams_by_share = rehearsal ? wk_alloc_array(WK_MAX_THREADS, sizeof *streams_by_share) : NULL;
}

bool wk_teams_rehearse(void) { return current; }
int64_t wk_team_nanoseconds(void) { return wk_os_nanoseconds() - spared_nanoseconds; }

static void note(int64_t time) {
    if (current->count < current->capacity) current->times[current->count] = time;
    current->count++;
}

void wk_rehearse_shares(int threads, const wk_stage *stage, int place, wk_task_function *run, void *context) {
    const int64_t start = wk_os_nanoseconds();
    note(start - spared_nanoseconds), note(stage->tasks), note(place);
    for (int share = 0; share < threads; share++) {
        const wk_interval tasks = wk_tasks_of_share(stage, threads, share);
        note(tasks.end - tasks.first);
        wk_use_streams(streams_by_share ? &streams_by_share[share] : NULL);
        const wk_streams *streams = wk_own_streams();
        const int64_t streamed = streams->noted_bytes, began = wk_os_nanoseconds();
        run(context, 0, share);
        note(wk_os_nanoseconds() - began);
        note(streams->noted_bytes - streamed);
        for (int i = 0; i < WK_MOST_WAITS; i++) {
            const wk_wait wait = stage->waits ? stage->waits[share][i] : (wk_wait){0};
            note(wait.back), note(wait.first), note(wait.last);
        }
    }
    wk_use_streams(NULL);
    spared_nanoseconds += wk_os_nanoseconds() - start;
}

/* A task is long enough that its owner starts it before the leader could steal it. */
enum { ROUNDS = 1001, STAGES = 16, TASK_NANOSECONDS = 3000 };

typedef struct {
    struct {
        _Alignas(WK_ALIGNMENT) atomic_int round;
    } leader, workers[WK_MAX_THREADS];
    int threads;
    bool has_stages;
    wk_team *team;
    int64_t times[ROUNDS];
} trial;

static void pass_on(void *context, int64_t index, int worker) {
    trial *self = context;
    const int round = self->leader.round + self->workers[(index + 1) % self->threads].round % 2;
    (void)worker;
    for (const int64_t end = wk_os_nanoseconds() + TASK_NANOSECONDS; wk_os_nanoseconds() < end;) continue;
    self->workers[index].round = round;
}

static void run_stage(void *context, int64_t index, int worker) {
    trial *self = context;
    (void)index, (void)worker;
    wk_parallel(self->team, self->threads, pass_on, self);
}

/* Stages are timed some at a time, so each bears a part of their one hand-over. */
static void time_rounds(wk_team *team, void *context) {
    trial *self = context;
    const int count = self->has_stages && team ? STAGES : 1;
    wk_wait waits[WK_MAX_THREADS][WK_MOST_WAITS] = {0};
    wk_stage stages[STAGES];
    for (int i = 0; i < self->threads; i++) waits[i][0] = (wk_wait){1, 0, (uint8_t)(self->threads - 1)};
    for (int i = 0; i < STAGES; i++) stages[i] = (wk_stage){.tasks = self->threads, .waits = waits};
    self->team = team;
    for (int round = 0; round < ROUNDS; round++) {
        const int64_t start = wk_os_nanoseconds();
        self->leader.round = round;
        if (count > 1)
            wk_parallel_stages(team, stages, count, run_stage, self);
        else
            wk_parallel(team, self->threads, pass_on, self);
        self->times[round] = (wk_os_nanoseconds() - start) / count - TASK_NANOSECONDS;
    }
}

static int by_time(const void *a, const void *b) {
    return (*(const int64_t *)a > *(const int64_t *)b) - (*(const int64_t *)a < *(const int64_t *)b);
}

int64_t wk_measure_hand_over(int threads, bool stages) {
    trial self = {.threads = (int)wk_min(threads, WK_MAX_THREADS), .has_stages = stages};
    wk_with_team(self.threads, time_rounds, &self);
    qsort(self.times, ROUNDS, sizeof *self.times, by_time);
    return self.times[ROUNDS / 2];
}
