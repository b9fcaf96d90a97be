#include "kernels/vec/peak.h"
#include "base/os.h"
#include "base/team.h"
#include <string.h>

#define ATTEMPTS 8
#define ROUNDS 4000000
#define MEMORY_BYTES ((size_t)512 << 20) /* far beyond the caches */

typedef struct {
    const wk_peak_loops *loops;
    int threads;
    const float *memory;
    int64_t floats_per_thread;
    volatile float sinks[WK_MAX_THREADS];
    wk_limits *limits;
} experiment;

static void multiply_add_task(void *context, int64_t index, int worker) {
    experiment *trial = context;
    trial->sinks[worker] = trial->loops->multiply_add(ROUNDS, 1e-7f / (float)(index + 1));
}

static void read_task(void *context, int64_t index, int worker) {
    experiment *trial = context;
    const float *share = trial->memory + index * trial->floats_per_thread;
    trial->sinks[worker] = trial->loops->sum(share, trial->floats_per_thread);
}

static double best_seconds(wk_team *team, void (*task)(void *, int64_t, int), experiment *trial) {
    int64_t best = INT64_MAX;
    for (int attempt = 0; attempt < ATTEMPTS; attempt++) {
        int64_t start = wk_os_nanoseconds();
        wk_parallel(team, trial->threads, task, trial);
        int64_t elapsed = wk_os_nanoseconds() - start;
        if (elapsed < best) best = elapsed;
    }
    return (double)best * 1e-9;
}

static void measure(wk_team *team, void *context) {
    experiment *trial = context;
    double flops = (double)ROUNDS * trial->loops->flops_per_round * trial->threads;
    double bytes = (double)trial->floats_per_thread * sizeof(float) * trial->threads;
    trial->limits->flops_per_second = flops / best_seconds(team, multiply_add_task, trial);
    trial->limits->bytes_per_second = bytes / best_seconds(team, read_task, trial);
}

bool wk_measure_limits(wk_target target, wk_limits *limits) {
    float *memory = wk_os_map(MEMORY_BYTES);
    if (!memory) return false;
    memset(memory, 0, MEMORY_BYTES); /* Pages that were never written would all be one page of zeros. */
    int64_t share = (int64_t)(MEMORY_BYTES / sizeof(float)) / target.threads / 1024 * 1024;
    experiment trial = {wk_peak_loops_for(target.isa), target.threads, memory, share, .limits = limits};
    wk_with_team(target.threads, measure, &trial);
    wk_os_unmap(memory, MEMORY_BYTES);
    return true;
}
