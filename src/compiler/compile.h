/* From a graph to a program: what lies under wk_program_get. */
#ifndef WK_COMPILER_COMPILE_H
#define WK_COMPILER_COMPILE_H

#include "passes/schedule.h"
#include "runtime/program.h"

/* The pipeline, up to the memory plan. The escape of `arena` is set. */
void wk_build_schedule(wk_schedule *schedule, const wk_graph *graph, const wk_settings *settings,
                       wk_arena *arena);

wk_status wk_program_compile(const wk_graph *graph, const wk_settings *settings, wk_program **program,
                             wk_error *error);

/* As wk_program_get, but counts nothing: for the subprograms of a program. */
wk_status wk_program_find_or_compile(const wk_graph *graph, const wk_settings *settings, wk_program **program,
                                     bool *is_new, wk_error *error);

#endif
