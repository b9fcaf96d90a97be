/* What the passes that form task groups share. */
#include "base/numbers.h"
#include "passes/schedule.h"

int wk_next_like_kernel(const wk_schedule *schedule, int t) {
    enum { MOST_LOOPS_BETWEEN = 8 };
    int next = t + 1;
    while (next < schedule->task_count && next <= t + MOST_LOOPS_BETWEEN && schedule->tasks[next].is_loop)
        next++;
    return next < schedule->task_count && !schedule->tasks[next].is_loop &&
                   wk_task_node(schedule, next)->op == wk_task_node(schedule, t)->op
               ? next
               : 0;
}

void wk_move_task(wk_schedule *schedule, int from, int to) {
    wk_task moved = schedule->tasks[from];
    for (; from > to; from--) schedule->tasks[from] = schedule->tasks[from - 1];
    schedule->tasks[to] = moved;
}

void wk_add_group(wk_schedule *schedule, wk_task_group group, wk_arena *arena) {
    if (group.first == group.last) return;
    wk_task_group *kept = WK_KEEP(arena, wk_task_group, group);
    for (int t = group.first; t <= group.last; t++) schedule->tasks[t].group = kept;
}

static void provide_for(const wk_task_group *group, wk_buffer *buffer) {
    if (group->is_tiled && buffer->region == WK_IN_ARENA && buffer->first >= group->first &&
        buffer->last <= group->last) {
        buffer->region = WK_IN_GROUP;
        buffer->bytes = 0;
    }
    buffer->first = (int)wk_min(buffer->first, group->first);
    buffer->last = (int)wk_max(buffer->last, group->last);
}

void wk_seal_groups(wk_schedule *schedule) {
    for (int t = 0; t < schedule->task_count; t++) {
        const wk_task_group *group = schedule->tasks[t].group;
        if (!group || t != group->first) continue;
        wk_task *first = &schedule->tasks[t], *last = &schedule->tasks[group->last];
        /* A result that goes into an input could overwrite what another kernel reads. */
        bool holds = true;
        for (const wk_task *task = first; task <= last; task++)
            holds &= task->is_loop || schedule->buffers[task->node]->region != WK_IN_INPUT;
        for (wk_task *task = first; task <= last; task++) {
            if (!holds) task->group = NULL;
            for (int i = 0; holds && i < task->reference_count; i++)
                if (task->references[i].value != WK_NO_VALUE)
                    provide_for(group, schedule->buffers[task->references[i].value]);
        }
    }
}
