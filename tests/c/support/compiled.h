/* A program for some number of threads, from a graph's text. */
#ifndef WK_TESTS_COMPILED_H
#define WK_TESTS_COMPILED_H

#include "check.h"
#include "ir/parse.h"
#include "runtime/program.h"

static inline wk_program *compiled(const char *text, wk_isa isa, int threads) {
    wk_graph *graph = wk_graph_new();
    wk_program *program = NULL;
    wk_error error;
    CHECK(wk_parse_graph(text, graph, &error) == WK_OK, "%s", error.message);
    CHECK(wk_program_get(graph, &(wk_settings){.target = {isa, threads}}, &program, &error) == WK_OK, "%s",
          error.message);
    wk_graph_free(graph);
    return program;
}

#endif
