#include "runtime/debug.h"
#include "base/memory.h"
#include "ir/print.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

bool wk_debugs(const char *topic) {
    const char *topics = getenv("WICK_DEBUG");
    return topics && strstr(topics, topic);
}

void wk_debug_graph(const char *title, const wk_graph *graph) {
    if (!wk_debugs("ir")) return;
    wk_text text = {0};
    wk_print_graph(&text, graph);
    (void)fprintf(stderr, "wick: after %s\n%s", title, text.data ? text.data : "");
    wk_free(text.data);
}

void wk_print_task(wk_text *text, const wk_schedule *schedule, const wk_task *task) {
    if (!task->is_loop) {
        wk_print_node(text, schedule->graph, task->node);
        return;
    }
    wk_text_add(text, "loop %s:", wk_shape_text(&task->loop.shape).text);
    for (int i = 0; i < task->loop.instruction_count; i++) {
        const wk_instruction *instruction = &task->loop.instructions[i];
        wk_op op = instruction->op;
        wk_text_add(text, " %s", op == WK_OP_input ? "load" : op == WK_OP_update ? "store" : wk_ops[op].name);
        if (instruction->access == WK_NO_ACCESS || op == WK_OP_iota) continue;
        bool in_place = task->accesses[instruction->access].overwrites != WK_NO_ACCESS;
        wk_text_add(text, "(%%%d%s)", task->references[instruction->access].value,
                    in_place ? " in place" : "");
    }
}
