/* Process-wide counts of what happened; wick.metrics shows them. */
#ifndef WK_BASE_COUNTERS_H
#define WK_BASE_COUNTERS_H

#include <stdint.h>

/* A name that ends in _ns is a timer. */
#define WK_COUNTERS(X)                                                                                       \
    X(compiles)           /* programs compiled; a cache hit is none */                                       \
    X(executions)         /* programs run */                                                                 \
    X(weight_packs)       /* weights packed for keeps */                                                     \
    X(jit_routines)       /* pieces of machine code generated; a shared one counts once */                   \
    X(recorded_ops)       /* ops recorded on the device */                                                   \
    X(automatic_barriers) /* traces that the device cut by itself */                                         \
    X(replays)            /* calls under wick.replay that ran no body */                                     \
    X(cuda_launches)      /* kernels launched on a GPU, or captured for a CUDA graph */                      \
    X(collectives)        /* collectives run; a bucket is one */                                             \
    X(collective_bytes)   /* what those sent from the first local device */                                  \
    X(unpartitioned_ops)  /* ops compiled that have no sharding rule, so their operands are gathered */      \
    X(jit_ns)             /* a part of compile_ns */                                                         \
    X(compile_ns)                                                                                            \
    X(execute_ns)

typedef enum {
#define WK_COUNTER(name) WK_COUNTER_##name,
    WK_COUNTERS(WK_COUNTER)
#undef WK_COUNTER
        WK_COUNTER_COUNT
} wk_counter;

void wk_count(wk_counter counter, int64_t amount);
int64_t wk_counter_value(wk_counter counter);
const char *wk_counter_name(wk_counter counter);
void wk_counters_reset(void);

#endif
