/* Measures the FMA peak and the read bandwidth of each instruction set, on one thread and on several.
 * Usage: peak [THREADS]. Prints one JSON object a line. */
#include "kernels/vec/peak.h"
#include "base/os.h"
#include "base/team.h"
#include <stdio.h>
#include <stdlib.h>

static bool report(wk_isa isa, int threads) {
    wk_limits limits;
    if (!wk_measure_limits((wk_target){isa, threads}, &limits)) return false;
    printf("{\"isa\": \"%s\", \"threads\": %d, \"flops_per_second\": %.4g, \"bytes_per_second\": %.4g}\n",
           wk_isa_name(isa), threads, limits.flops_per_second, limits.bytes_per_second);
    return true;
}

int main(int argc, char **argv) {
    long threads = argc > 1 ? strtol(argv[1], NULL, 10) : wk_os_core_count();
    if (threads < 1 || threads > WK_MAX_THREADS) {
        fprintf(stderr, "peak: the thread count must be from 1 to %d\n", WK_MAX_THREADS);
        return 1;
    }
    for (wk_isa isa = 0; isa < WK_ISA_COUNT; isa++) {
        if (!wk_isa_supported(isa) || (report(isa, 1) && (threads == 1 || report(isa, (int)threads))))
            continue;
        fprintf(stderr, "peak: out of memory\n");
        return 1;
    }
    return 0;
}
