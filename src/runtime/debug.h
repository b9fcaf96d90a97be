/* WICK_DEBUG: what the compiler did and where the time went, on standard error. */
#ifndef WK_RUNTIME_DEBUG_H
#define WK_RUNTIME_DEBUG_H

#include "base/text.h"
#include "passes/schedule.h"

wk_status wk_debug_check_setting(wk_error *error);
/* Whether WICK_DEBUG holds that word. */
bool wk_debugs(const char *topic);
/* Prints the graph under this title, if "ir" is asked for. */
void wk_debug_graph(const char *title, const wk_graph *graph);
/* One line, without its end: a kernel's node, or a loop's space and instructions. */
void wk_print_task(wk_text *text, const wk_schedule *schedule, const wk_task *task);

#endif
