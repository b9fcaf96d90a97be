/* A node has one result, but some kernels do better at several: attention's gradients share their weights,
 * and projections of one input share a hand-over to the threads. Such siblings become neighbours, and then
 * one call. */
#include "base/numbers.h"
#include "ir/attention.h"
#include "passes/schedule.h"
#include <string.h>

/* How many loops a kernel may move ahead of. */
enum { FARTHEST = 8 };

static bool are_siblings(const wk_schedule *schedule, const wk_node *a, const wk_node *b) {
    if (a->op == WK_OP_matmul)
        return b->op == a->op && a->operands[0] == b->operands[0] && a->dtype == WK_F32 &&
               schedule->graph->nodes[a->operands[1]].dtype == schedule->graph->nodes[b->operands[1]].dtype;
    return wk_is_attention(a->op) && wk_is_attention(b->op) && a->op != b->op &&
           a->operand_count == b->operand_count &&
           memcmp(a->operands, b->operands, sizeof(wk_id) * (size_t)a->operand_count) == 0 &&
           memcmp(a->attributes, b->attributes, sizeof(int64_t) * WK_ATTENTION_ATTRIBUTES) == 0;
}

static bool feeds(const wk_task *writer, const wk_task *reader) {
    for (int i = 0; i < writer->reference_count; i++)
        for (int j = 0; writer->references[i].writes && j < reader->reference_count; j++)
            if (reader->references[j].value == writer->references[i].value) return true;
    return false;
}

/* Moves the next kernel to the end of the bundle that starts at `first`, if it belongs there. */
static bool draw_in(wk_schedule *schedule, int first) {
    wk_task *tasks = schedule->tasks;
    int end = first + 1 + tasks[first].companions, next = end;
    while (next < schedule->task_count && next < end + FARTHEST && tasks[next].is_loop) next++;
    if (next == schedule->task_count || tasks[next].is_loop) return false;
    for (int t = first; t < next; t++)
        if (feeds(&tasks[t], &tasks[next]) ||
            (t < end && !are_siblings(schedule, wk_task_node(schedule, t), wk_task_node(schedule, next))))
            return false;
    wk_task moved = tasks[next];
    memmove(tasks + end + 1, tasks + end, sizeof moved * (size_t)(next - end));
    tasks[end] = moved;
    return true;
}

void wk_gather_bundles(wk_schedule *schedule) {
    for (int t = 0; t < schedule->task_count; t += 1 + schedule->tasks[t].companions) {
        wk_task *task = &schedule->tasks[t];
        if (wk_task_node(schedule, t)->op != WK_OP_matmul && !wk_is_attention(wk_task_node(schedule, t)->op))
            continue;
        while (task->companions + 1 < WK_LARGEST_BUNDLE && draw_in(schedule, t)) task->companions++;
    }
}

void wk_seal_bundles(wk_schedule *schedule) {
    for (int first = 0; first < schedule->task_count; first++) {
        int last = first + schedule->tasks[first].companions;
        /* A result that goes into an input could overwrite what a companion reads. */
        for (int t = first; t <= last && last > first; t++)
            if (schedule->buffers[schedule->tasks[t].node]->region == WK_IN_INPUT) last = first;
        schedule->tasks[first].companions = last - first;
        if (last > first) wk_run_together(schedule, first, last);
        for (int t = first; t < last && wk_task_node(schedule, t)->op == WK_OP_conv; t++)
            schedule->buffers[schedule->tasks[t].node]->bytes = 0; /* a cascade keeps these rows itself */
    }
}
