/* From a graph to a program, past the cache. */
#ifndef WK_RUNTIME_COMPILE_H
#define WK_RUNTIME_COMPILE_H

#include "runtime/program.h"

wk_status wk_program_compile(const wk_graph *graph, const wk_settings *settings, wk_program **program,
                             wk_error *error);

#endif
