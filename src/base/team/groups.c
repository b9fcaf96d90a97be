/* Dividing a team into smaller ones, which work side by side. */
#include "base/numa.h"
#include "base/team/state.h"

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
        wk_team_serve(&own->team, wk_team_join(&own->team));
        return;
    }
    self->body(&own->team, self->context, self->number);
    wk_team_dismiss(&own->team);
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
        wk_team_set_up(&own->team, groups->threads_each, 1);
        atomic_init(&own->has_leader, false);
    }
    wk_parallel(team, (int64_t)groups->count * groups->threads_each, join_group,
                &(group_job){groups, body, context, 0});
}
