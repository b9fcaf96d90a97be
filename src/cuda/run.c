/* Launching a program's kernels, and hearing of the checks that failed. */
#include "base/counters.h"
#include "base/error.h"
#include "base/memory.h"
#include "base/os.h"
#include "cuda/driver.h"
#include "cuda/program.h"
#include <string.h>

enum { FINDINGS = 256, PORTABLE_AND_MAPPED = 3 };

struct wk_cuda_report {
    wk_cuda_report *next;
    int device;
    bool is_used;
    wk_cuda_finding *findings;
    char *on_device;
};

/* Freeing such memory would wait for the whole device. WK_LOCK_CODE guards the list. */
static wk_cuda_report *spare_reports;

static wk_status map_report(wk_cuda_report *report, wk_error *error) {
    const size_t bytes = FINDINGS * sizeof *report->findings;
    WK_TRY(wk_cuda_enter(report->device, error));
    int result = wk_cu.MemHostAlloc((void **)&report->findings, bytes, PORTABLE_AND_MAPPED);
    if (!result) result = wk_cu.MemHostGetDevicePointer(&report->on_device, report->findings, 0);
    if (!result) memset(report->findings, 0, bytes);
    wk_cuda_leave();
    return wk_cuda_status(result, "map host memory", error);
}

wk_status wk_cuda_report_take(int device, wk_cuda_report **report, wk_error *error) {
    wk_os_lock(WK_LOCK_CODE);
    wk_cuda_report **link = &spare_reports;
    while (*link && (*link)->device != device) link = &(*link)->next;
    if ((*report = *link)) *link = (*link)->next;
    wk_os_unlock(WK_LOCK_CODE);
    if (*report) return WK_OK;
    wk_cuda_report *made = wk_alloc(sizeof *made);
    if (!made) return wk_fail(error, WK_NO_MEMORY, "out of memory while running a program");
    made->device = device;
    const wk_status status = map_report(made, error);
    if (status == WK_OK)
        *report = made;
    else
        wk_free(made);
    return status;
}

bool wk_cuda_report_is_used(const wk_cuda_report *report) { return report->is_used; }

bool wk_cuda_report_clear(wk_cuda_report *report) {
    bool has_failed = false;
    for (int i = 0; i < FINDINGS; i++) has_failed |= report->findings[i].has_failed != 0;
    if (has_failed) memset(report->findings, 0, FINDINGS * sizeof *report->findings);
    return has_failed;
}

void wk_cuda_report_give(wk_cuda_report *report) {
    (void)wk_cuda_report_clear(report);
    report->is_used = false;
    wk_os_lock(WK_LOCK_CODE);
    report->next = spare_reports;
    spare_reports = report;
    wk_os_unlock(WK_LOCK_CODE);
}

/* `finding` is where on the device its check reports, or NULL. */
static int launch(const wk_cuda_program *program, const wk_cuda_launch *kernel, const wk_cuda_call *call,
                  const char *finding) {
    uint64_t words[WK_MOST_PARAMETER_WORDS];
    memcpy(words, kernel->words, sizeof *words * (size_t)kernel->word_count);
    for (const wk_cuda_patch *patch = kernel->patches; patch < kernel->patches + kernel->patch_count;
         patch++) {
        const wk_cuda_place *place = &patch->place;
        uint64_t *word = &words[patch->word];
        switch (place->region) {
        case WK_IN_HOST_INPUT:
            memcpy(word, call->inputs[place->port], program->signature.inputs[place->port].bytes);
            break;
        case WK_IN_REPORT: *word = (uintptr_t)finding; break;
        case WK_IN_GPU_INPUT: *word = (uintptr_t)call->inputs[place->port] + (uint64_t)place->offset; break;
        case WK_IN_GPU_OUTPUT: *word = (uintptr_t)call->outputs[place->port] + (uint64_t)place->offset; break;
        default: *word = (uintptr_t)call->temporaries + (uint64_t)place->offset;
        }
    }
    return wk_cu.LaunchKernel(kernel->function, kernel->blocks, kernel->parts, 1, kernel->block_threads, 1, 1,
                              0, call->stream, (void *[]){words}, NULL);
}

/* Launch i reports in finding i - first. */
static wk_status launch_all(const wk_cuda_program *program, int first, int end, const wk_cuda_call *call,
                            const wk_cuda_report *report, wk_error *error) {
    for (int i = first; i < end; i++) {
        const char *finding =
            report ? report->on_device + (size_t)((i - first) % FINDINGS) * sizeof(wk_cuda_finding) : NULL;
        WK_TRY(
            wk_cuda_status(launch(program, &program->launches[i], call, finding), "launch a kernel", error));
        wk_count(WK_COUNTER_cuda_launches, 1);
    }
    return WK_OK;
}

static wk_status launch_and_check(const wk_cuda_program *program, const wk_cuda_call *call,
                                  const wk_cuda_report *report, wk_fault *fault, wk_error *error) {
    for (int first = 0; first < program->checked_launches; first += FINDINGS) {
        const int end =
            first + FINDINGS < program->checked_launches ? first + FINDINGS : program->checked_launches;
        const wk_status status = launch_all(program, first, end, call, report, error);
        const int waited = wk_cu.StreamSynchronize(call->stream);
        WK_TRY(status);
        WK_TRY(wk_cuda_status(waited, "finish a kernel", error));
        for (int i = first; i < end; i++) {
            const wk_cuda_finding *finding = &report->findings[i - first];
            if (!finding->has_failed) continue;
            *fault = (wk_fault){program->launches[i].origin, program->launches[i].tag, finding->value};
            return wk_fail(error, WK_BAD_VALUE, "the check at %%%d refused a value", fault->node);
        }
    }
    return WK_OK;
}

static wk_status run(const wk_cuda_program *program, const wk_cuda_call *call, wk_fault *fault,
                     wk_error *error) {
    int is_captured = call->report != NULL;
    if (program->checked_launches && call->report) call->report->is_used = true;
    if (program->checked_launches && !is_captured)
        WK_TRY(
            wk_cuda_status(wk_cu.StreamIsCapturing(call->stream, &is_captured), "inspect the stream", error));
    if (is_captured || !program->checked_launches)
        return launch_all(program, 0, program->launch_count, call, call->report, error);
    wk_cuda_report *report;
    WK_TRY(wk_cuda_report_take(program->device, &report, error));
    const wk_status status = launch_and_check(program, call, report, fault, error);
    wk_cuda_report_give(report);
    WK_TRY(status);
    return launch_all(program, program->checked_launches, program->launch_count, call, NULL, error);
}

wk_status wk_cuda_run(const wk_cuda_program *program, const wk_cuda_call *call, wk_fault *fault,
                      wk_error *error) {
    const int64_t start = wk_os_nanoseconds();
    WK_TRY(wk_cuda_enter(program->device, error));
    const wk_status status = run(program, call, fault, error);
    wk_cuda_leave();
    wk_count(WK_COUNTER_executions, 1);
    wk_count(WK_COUNTER_execute_ns, wk_os_nanoseconds() - start);
    return status;
}
