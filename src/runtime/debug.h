/* WICK_DEBUG: what the compiler did and where the time went, on standard error. */
#ifndef WK_RUNTIME_DEBUG_H
#define WK_RUNTIME_DEBUG_H

#include "ir/graph.h"

wk_status wk_debug_check_setting(wk_error *error);
/* Whether WICK_DEBUG holds that word. */
bool wk_debugs(const char *topic);
/* Prints the graph under this title, if "ir" is asked for. */
void wk_debug_graph(const char *title, const wk_graph *graph);

#endif
