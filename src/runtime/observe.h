/* Watching programs run: timing their steps for a profile, and showing them to the host's profiler. */
#ifndef WK_RUNTIME_OBSERVE_H
#define WK_RUNTIME_OBSERVE_H

#include "base/text.h"
#include "runtime/program.h"

/* One run. */
typedef struct wk_timing {
    struct wk_timing *earlier;
    wk_program *program;
    const char *description; /* see wk_describe */
    int count;
    int64_t times[]; /* when each step began, and then when the last one ended */
} wk_timing;

/* While a profile is open, programs are compiled with descriptions, and each of their runs is timed. False if
 * one is open already. */
bool wk_profile_start(void);
bool wk_profile_is_open(void);
/* Hands over the runs, the last first. Each is freed with wk_timing_free. */
wk_timing *wk_profile_end(void);
void wk_timing_free(wk_timing *timing);

/* From now on, each run that this thread leads adds its program's description, if it has one, as a line.
 * `into` may be NULL. Returns the one before. */
wk_text *wk_collect_descriptions(wk_text *into);

/* `enter` is called before each step, on the thread that leads the run; `leave` gets what it returned. */
typedef struct {
    void *(*enter)(const char *name);
    void (*leave)(void *entered);
} wk_step_viewer;

/* NULL shows steps to nobody. A viewer lasts for good. */
void wk_show_steps(const wk_step_viewer *viewer);

/* For a run: whether it must go through wk_run_observed, which calls `run_step` for each step. */
bool wk_is_observed(const wk_program *program);
bool wk_run_observed(const wk_program *program, bool (*run_step)(void *context, int step), void *context);

#endif
