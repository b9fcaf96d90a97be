/* Kernels that do not depend on each other, such as the projections of one input, become neighbours, and then
 * one step.
 *
 * Up to four GEMMs with one first operand join if only loops lie between them, so the threads wait once. Each
 * keeps its weight, epilogue and result. */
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
