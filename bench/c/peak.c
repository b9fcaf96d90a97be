/* Measures the FMA peak and the read bandwidth of each instruction set, on one thread and on several.
 * Usage: peak [THREADS]. Prints one JSON object a line, each figure the best of several attempts. */
#include "peak.h"
#include "base/os.h"
#include "base/team.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define ATTEMPTS 8
#define ROUNDS 4000000
#define MEMORY_BYTES ((size_t)512 << 20) /* far beyond the caches */

typedef struct {
    const peak_loops *loops;
    int threads;
    const float *memory;
    int64_t floats_per_thread;
    volatile float sinks[WK_MAX_THREADS];
    double flops_per_second, bytes_per_second;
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
    trial->flops_per_second = flops / best_seconds(team, multiply_add_task, trial);
    trial->bytes_per_second = bytes / best_seconds(team, read_task, trial);
}

static void report(wk_isa isa, int threads, const float *memory) {
    int64_t share = (int64_t)(MEMORY_BYTES / sizeof(float)) / threads / 1024 * 1024;
    experiment trial = {
        .loops = peak_loops_for(isa), .threads = threads, .memory = memory, .floats_per_thread = share};
    wk_with_team(threads, measure, &trial);
    printf("{\"isa\": \"%s\", \"threads\": %d, \"flops_per_second\": %.4g, \"bytes_per_second\": %.4g}\n",
           wk_isa_name(isa), threads, trial.flops_per_second, trial.bytes_per_second);
}

int main(int argc, char **argv) {
    long threads = argc > 1 ? strtol(argv[1], NULL, 10) : wk_os_core_count();
    if (threads < 1 || threads > WK_MAX_THREADS) {
        fprintf(stderr, "peak: the thread count must be from 1 to %d\n", WK_MAX_THREADS);
        return 1;
    }
    float *memory = wk_os_map(MEMORY_BYTES);
    if (!memory) {
        fprintf(stderr, "peak: out of memory\n");
        return 1;
    }
    memset(memory, 0, MEMORY_BYTES); /* Pages that were never written would all be one page of zeros. */
    for (int isa = 0; isa < WK_ISA_COUNT; isa++) {
        if (!wk_isa_supported((wk_isa)isa)) continue;
        report((wk_isa)isa, 1, memory);
        if (threads > 1) report((wk_isa)isa, (int)threads, memory);
    }
    wk_os_unmap(memory, MEMORY_BYTES);
    return 0;
}
