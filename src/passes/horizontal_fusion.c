/* Kernels that do not depend on each other, such as the projections of one input, become neighbours, and then
 * one step.
 *
 * Up to four GEMMs with one first operand join if only loops lie between them, so the threads wait once. Each
 * keeps its weight, epilogue and result. With many threads, short loops that are neighbours join too, such as
 * an optimizer's updates: each alone would leave most threads idle. */
#include "base/team/shares.h"
#include "passes/schedule.h"

static bool feeds(const wk_task *writer, const wk_task *reader) {
    for (int i = 0; i < writer->reference_count; i++)
        for (int j = 0; writer->references[i].writes && j < reader->reference_count; j++)
            if (reader->references[j].value == writer->references[i].value) return true;
    return false;
}

/* Moves the next kernel to the end of the group, if it belongs there. */
static bool draw_in(wk_schedule *schedule, const wk_family *family, wk_task_group group) {
    int next = wk_next_like_kernel(schedule, group.last);
    if (!next) return false;
    for (int t = group.first; t < next; t++)
        if (feeds(&schedule->tasks[t], &schedule->tasks[next])) return false;
    wk_kernel first = wk_task_kernel(schedule, group.first), second = wk_task_kernel(schedule, next);
    if (!family->fuses_horizontally(&first, &second)) return false;
    wk_move_task(schedule, next, group.last + 1);
    return true;
}

void wk_fuse_horizontally(wk_schedule *schedule, wk_arena *arena) {
    for (int t = 0; t < schedule->task_count; t++) {
        const wk_family *family = wk_task_family(schedule, t);
        if (!family || !family->fuses_horizontally) continue;
        wk_task_group group = {.first = t, .last = t};
        while (group.last - t + 1 < WK_MOST_KERNELS_A_STEP && draw_in(schedule, family, group)) group.last++;
        wk_add_group(schedule, group, arena);
        t = group.last;
    }
}

enum { MOST_JOINED_LOOPS = 32, LARGEST_JOINED_LOOP = 1 << 18 };
/* In elements: what it costs to start a loop, and a job. */
enum { LOOP_START = 1024, HAND_OVER = 6144 };

/* A loop that checks or reduces has work left when its tasks are done. */
static bool can_join(const wk_schedule *schedule, int t) {
    const wk_task *task = &schedule->tasks[t];
    return task->is_loop && !task->group && !task->gathers && !task->copies_base && !task->loop.reduced &&
           wk_task_node(schedule, t)->op != WK_OP_require &&
           wk_shape_count(&task->loop.shape) <= LARGEST_JOINED_LOOP;
}

static bool share_written_memory(const wk_schedule *schedule, const wk_task *a, const wk_task *b) {
    for (const wk_reference *x = a->references; x < a->references + a->reference_count; x++)
        for (const wk_reference *y = b->references; y < b->references + b->reference_count; y++)
            if ((x->writes || y->writes) && x->value != WK_NO_VALUE && y->value != WK_NO_VALUE &&
                schedule->buffers[x->value] == schedule->buffers[y->value])
                return true;
    return false;
}

static bool is_independent(const wk_schedule *schedule, int first, int t) {
    while (first < t && !share_written_memory(schedule, &schedule->tasks[first], &schedule->tasks[t]))
        first++;
    return first == t;
}

void wk_join_loops(wk_schedule *schedule, wk_arena *arena) {
    for (int first = 0, end; schedule->target.threads > WK_FEW_THREADS && first < schedule->task_count;
         first = (int)wk_max(end, first + 1)) {
        int64_t elements = 0;
        for (end = first; end < wk_min(schedule->task_count, first + MOST_JOINED_LOOPS) &&
                          can_join(schedule, end) && is_independent(schedule, first, end);
             end++)
            elements += LOOP_START + wk_shape_count(&schedule->tasks[end].loop.shape);
        if (elements >= HAND_OVER)
            wk_add_group(schedule, (wk_task_group){.first = first, .last = end - 1}, arena);
    }
}
