/* A kernel whose result is too large for the caches, and feeds only another, runs with that a tile at a time.
 */
#include "passes/rewrite.h"
#include "passes/schedule.h"

/* Adds the next kernel to the group, if it belongs there. The loops before it, which compute what its
 * epilogue needs, move ahead of the group. */
static bool extend(wk_schedule *schedule, const wk_family *family, const int *uses, wk_task_group *group) {
    int next = wk_next_like_kernel(schedule, group->last), count = group->last - group->first + 1;
    wk_id between = schedule->tasks[group->last].node;
    if (!next || count == WK_MOST_KERNELS_A_STEP || schedule->tasks[next].group ||
        wk_task_node(schedule, next)->operands[0] != between || uses[between] != 1)
        return false;
    wk_kernel kernels[WK_MOST_KERNELS_A_STEP];
    for (int i = 0; i <= count; i++)
        kernels[i] = wk_task_kernel(schedule, i < count ? group->first + i : next);
    if (!family->tiles_depth_first(kernels, count + 1, schedule->target)) return false;
    while (++group->last < next) wk_move_task(schedule, group->last, group->first++);
    return true;
}

void wk_tile_depth_first(wk_schedule *schedule, wk_arena *arena) {
    const int *uses = NULL;
    for (int t = 0; t < schedule->task_count; t++) {
        const wk_family *family = wk_task_family(schedule, t);
        if (!family || !family->tiles_depth_first || schedule->tasks[t].group) continue;
        if (!uses) uses = wk_count_uses(schedule->graph, arena);
        wk_task_group group = {.first = t, .last = t, .is_tiled = true};
        while (extend(schedule, family, uses, &group)) continue;
        wk_add_group(schedule, group, arena);
        t = group.last;
    }
}
