/* A convolution whose result is too large for the caches, and feeds only another, runs with that as a cascade
 * (kernels/conv/cascade.h). */
#include "kernels/conv/cascade.h"
#include "passes/rewrite.h"
#include "passes/schedule.h"
#include <string.h>

/* How many loops may lie between two stages. */
enum { FARTHEST = 8 };

_Static_assert((int)WK_LONGEST_CASCADE <= (int)WK_LARGEST_BUNDLE, "a cascade is one call");

static bool reads_images_in_epilogue(const wk_graph *graph, const wk_node *node) {
    for (int i = 2; i < node->operand_count; i++)
        if (graph->nodes[node->operands[i]].shape.rank > 1) return true;
    return false;
}

/* Adds the next kernel to the cascade that starts at `*first`, if it belongs there. The loops before it,
 * which compute what its epilogue needs, move ahead of the cascade. */
static bool extend(wk_schedule *schedule, const int *uses, int *first, wk_cascade *cascade, int threads) {
    wk_task *tasks = schedule->tasks, members[WK_LONGEST_CASCADE];
    int end = *first + cascade->count, next = end;
    while (next < schedule->task_count && next < end + FARTHEST && tasks[next].is_loop) next++;
    if (next == schedule->task_count || wk_task_node(schedule, next)->op != WK_OP_conv) return false;
    wk_id between = tasks[end - 1].node;
    if (wk_task_node(schedule, next)->operands[0] != between || uses[between] != 1 ||
        reads_images_in_epilogue(schedule->graph, wk_task_node(schedule, end - 1)))
        return false;
    wk_cascade longer = *cascade;
    longer.stages[longer.count++] = wk_task_conv(schedule->graph, &tasks[next]);
    if (!wk_cascade_gains(&longer, threads)) return false;
    size_t bytes = sizeof *tasks * (size_t)cascade->count;
    memcpy(members, tasks + *first, bytes);
    memmove(tasks + *first, tasks + end, sizeof *tasks * (size_t)(next - end));
    *first += next - end;
    memcpy(tasks + *first, members, bytes);
    *cascade = longer;
    return true;
}

void wk_gather_cascades(wk_schedule *schedule, int threads, wk_arena *arena) {
    const int *uses = NULL;
    for (int t = 0; t < schedule->task_count; t += 1 + schedule->tasks[t].companions) {
        if (wk_task_node(schedule, t)->op != WK_OP_conv) continue;
        if (!uses) uses = wk_count_uses(schedule->graph, arena);
        wk_cascade cascade = {.count = 1, .stages = {wk_task_conv(schedule->graph, &schedule->tasks[t])}};
        while (cascade.count < WK_LONGEST_CASCADE && extend(schedule, uses, &t, &cascade, threads)) continue;
        schedule->tasks[t].companions = cascade.count - 1;
    }
}
