#include "runtime/debug.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "base/words.h"
#include "ir/print.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char *const topics[] = {"0", "1", "ir", "times", "perf"};

static wk_status read_topics(unsigned *mask, wk_error *error) {
    return wk_read_words("WICK_DEBUG", getenv("WICK_DEBUG"), topics, WK_COUNT_OF(topics), mask, error);
}

wk_status wk_debug_check_setting(wk_error *error) { return read_topics(&(unsigned){0}, error); }

bool wk_debugs(const char *topic) {
    unsigned mask;
    (void)read_topics(&mask, NULL);
    for (int i = 0; mask >> i; i++)
        if (mask >> i & 1 && strcmp(topics[i], topic) == 0) return true;
    return false;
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
