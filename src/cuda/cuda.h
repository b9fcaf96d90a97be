/* Programs for an NVIDIA GPU. Each kernel is PTX text that the driver compiles; docs/internals/cuda.md has
 * the design. Every function is safe from several threads. */
#ifndef WK_CUDA_CUDA_H
#define WK_CUDA_CUDA_H

#include "runtime/program.h"

/* Whether a graph for a GPU may hold the op. */
bool wk_cuda_has_op(wk_op op);

/* Loads the driver, and fails with the reason unless that device can run Wick's kernels. */
wk_status wk_cuda_check_device(int device, wk_error *error);
/* A stream that waits for no other, and lasts for good. */
wk_status wk_cuda_new_stream(int device, void **stream, wk_error *error);

enum { WK_CUDA_ALIGNMENT = 16 };

typedef enum {
    WK_ALIGNED_ON_GPU, /* as all outputs and the temporaries are */
    WK_ON_GPU,
    WK_ON_HOST /* one element, which each run passes as a kernel's parameter */
} wk_cuda_input;

typedef struct wk_cuda_program wk_cuda_program;

wk_status wk_cuda_compile(const wk_graph *graph, const wk_cuda_input *inputs, int device,
                          wk_cuda_program **program, wk_error *error);
void wk_cuda_free(wk_cuda_program *program);
const wk_signature *wk_cuda_signature(const wk_cuda_program *program);
size_t wk_cuda_temporary_bytes(const wk_cuda_program *program);

/* Host memory in which kernels report the checks that fail. */
typedef struct wk_cuda_report wk_cuda_report;
wk_status wk_cuda_report_take(int device, wk_cuda_report **report, wk_error *error);
/* No kernel that has it may be pending. */
void wk_cuda_report_give(wk_cuda_report *report);
/* Whether a kernel was launched with it since it was taken. */
bool wk_cuda_report_is_used(const wk_cuda_report *report);
/* Whether a check has failed, which it then forgets. */
bool wk_cuda_report_clear(wk_cuda_report *report);

typedef struct {
    void *stream;
    void *const *inputs, *const *outputs;
    void *temporaries;
    /* For a caller that captures the stream, and will read the report after each replay; else NULL. */
    wk_cuda_report *report;
} wk_cuda_call;

/* Launches the kernels, and waits for those up to the last check. If that fails, no input has changed. In
 * another's capture of the stream nothing can wait, so a check that fails traps, as PyTorch's own do. */
wk_status wk_cuda_run(const wk_cuda_program *program, const wk_cuda_call *call, wk_fault *fault,
                      wk_error *error);

#endif
