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
