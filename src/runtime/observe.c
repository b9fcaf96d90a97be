#include "runtime/observe.h"
#include "base/memory.h"
#include "base/team/rehearsal.h"
#include "runtime/step.h"
#include <stdio.h>

static atomic_bool is_open;
static wk_timing *_Atomic timings;
static const wk_step_viewer *_Atomic the_viewer;
static _Thread_local wk_text *collected;

void wk_timing_free(wk_timing *timing) {
    wk_program_free(timing->program);
    wk_free(timing);
}

bool wk_profile_start(void) {
    if (atomic_exchange(&is_open, true)) return false;
    /* Runs of other threads may have outlasted the last profile. */
    for (wk_timing *stale = atomic_exchange(&timings, NULL), *next; stale; stale = next) {
        next = stale->earlier;
        wk_timing_free(stale);
    }
    wk_settings_changed();
    return true;
}

bool wk_profile_is_open(void) { return is_open; }

wk_timing *wk_profile_end(void) {
    is_open = false;
    wk_settings_changed();
    return atomic_exchange(&timings, NULL);
}

wk_text *wk_collect_descriptions(wk_text *into) {
    wk_text *before = collected;
    collected = into;
    return before;
}

void wk_show_steps(const wk_step_viewer *viewer) { the_viewer = viewer; }

static bool has_labels(const wk_program *program) {
    return program->step_count && program->steps[program->step_count - 1].label;
}

bool wk_is_observed(const wk_program *program) {
    return the_viewer || (program->description && (is_open || collected)) || has_labels(program);
}

static void print_times(const wk_program *program, const wk_timing *timing) {
    (void)fprintf(stderr, "wick: ran %d steps with %zu bytes of temporaries\n", timing->count - 1,
                  program->temporary_bytes);
    const int64_t *time = timing->times;
    for (const wk_step *step = program->steps; step < program->steps + program->step_count; step++) {
        if (step->kind == WK_PACKS) continue;
        (void)fprintf(stderr, "%10.1f us  %s\n", (double)(time[1] - time[0]) / 1e3, step->label);
        time++;
    }
}

static void hand_in(const wk_program *program, wk_timing *timing) {
    if (has_labels(program)) print_times(program, timing);
    if (!program->description || !is_open) {
        wk_free(timing);
        return;
    }
    timing->program = (wk_program *)program;
    timing->description = program->description;
    wk_program_retain(timing->program);
    timing->earlier = timings;
    while (!atomic_compare_exchange_weak(&timings, &timing->earlier, timing)) continue;
}

/* Without memory for its times, a run goes untimed. */
bool wk_run_observed(const wk_program *program, bool (*run_step)(void *context, int step), void *context) {
    const wk_step_viewer *viewer = the_viewer;
    if (collected && program->description) wk_text_add(collected, "%s\n", program->description);
    wk_timing *timing = wk_alloc(sizeof *timing + sizeof(int64_t) * (size_t)(program->step_count + 1));
    if (timing) timing->times[timing->count++] = wk_team_nanoseconds();
    bool succeeded = true;
    for (int i = 0; succeeded && i < program->step_count; i++) {
        if (program->steps[i].kind == WK_PACKS) {
            succeeded = run_step(context, i);
            continue;
        }
        void *entered = viewer ? viewer->enter(program->steps[i].name) : NULL;
        succeeded = run_step(context, i);
        if (viewer) viewer->leave(entered);
        if (timing) timing->times[timing->count++] = wk_team_nanoseconds();
    }
    if (timing && succeeded)
        hand_in(program, timing);
    else
        wk_free(timing);
    return succeeded;
}
