/* The inside of a program for a GPU: a list of launches. */
#ifndef WK_CUDA_PROGRAM_H
#define WK_CUDA_PROGRAM_H

#include "cuda/cuda.h"

/* What a kernel may take, and how much of that needs no newer driver. */
enum { WK_MOST_PARAMETER_WORDS = 4095, WK_FEW_PARAMETER_WORDS = 512 };

typedef enum {
    WK_NOWHERE, /* an iota */
    WK_AMONG_TEMPORARIES,
    WK_IN_GPU_INPUT,
    WK_IN_GPU_OUTPUT,
    WK_IN_HOST_INPUT,
    WK_IN_REPORT
} wk_cuda_region;

typedef struct {
    wk_cuda_region region;
    int port;
    int64_t offset;  /* in bytes */
    bool is_aligned; /* the region's start is */
} wk_cuda_place;

/* A parameter that a run fills: with an address, or with the element of an input on the host. */
typedef struct {
    int word;
    wk_cuda_place place;
} wk_cuda_patch;

/* What a kernel writes if its check fails. */
typedef struct {
    int64_t value, has_failed;
} wk_cuda_finding;

typedef struct {
    void *function;
    unsigned blocks, parts, block_threads;
    int word_count, patch_count;
    const uint64_t *words;
    const wk_cuda_patch *patches;
    wk_id origin; /* of its check, if it has one... */
    int64_t tag;  /* ...as is this */
} wk_cuda_launch;

struct wk_cuda_program {
    wk_arena arena; /* holds all that the program points to */
    wk_signature signature;
    int device, launch_count;
    int checked_launches; /* so many come up to the last check */
    wk_cuda_launch *launches;
    size_t temporary_bytes;
};

/* modules.c: gives each launch the function of its text. The texts that are new to the device become one
 * module, which stays loaded: a CUDA graph may launch its kernels at any time. */
void wk_cuda_load(wk_cuda_program *program, const char *const *texts, wk_arena *arena);

#endif
