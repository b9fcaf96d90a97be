/* Telling the host about each program that a barrier runs. */
#include "base/counters.h"
#include "base/memory.h"
#include "trace/batch.h"
#include "trace/inspect.h"

static void (*_Atomic the_watcher)(const wk_program_report *report);
static _Thread_local int undelivered;

typedef struct {
    wk_chore chore;
    void (*watcher)(const wk_program_report *report);
    wk_program_report report;
} notice;

void wk_trace_watch(void (*watcher)(const wk_program_report *report)) { the_watcher = watcher; }

bool wk_trace_is_watched(void) { return the_watcher != NULL; }

wk_effort wk_effort_so_far(void) {
    return (wk_effort){wk_counter_value(WK_COUNTER_compiles), wk_counter_value(WK_COUNTER_compile_ns),
                       wk_counter_value(WK_COUNTER_execute_ns)};
}

static void deliver(wk_chore *chore) {
    undelivered--;
    ((notice *)chore)->watcher(&((notice *)chore)->report);
    wk_free(chore);
}

void wk_report_run(const wk_batch *batch, const wk_effort *before) {
    void (*watcher)(const wk_program_report *) = the_watcher;
    bool compiled = wk_counter_value(WK_COUNTER_compiles) > before->compiles;
    wk_change change = compiled ? wk_note_compile(batch) : (wk_change){0};
    notice *made = watcher ? wk_alloc(sizeof *made) : NULL;
    if (!made) return;
    wk_effort now = wk_effort_so_far();
    made->watcher = watcher;
    made->chore.run = deliver;
    made->report = (wk_program_report){.key = wk_key_hash(&batch->key),
                                       .record_count = batch->record_count,
                                       .input_count = batch->input_count,
                                       .output_count = batch->output_count,
                                       .is_first = undelivered++ == 0,
                                       .compiled = compiled,
                                       .change = change,
                                       .compile_ns = now.compile_ns - before->compile_ns,
                                       .execute_ns = now.execute_ns - before->execute_ns};
    wk_chore_run_outside(&made->chore);
}
