/* Sharding the device's tensors. Every function is safe from several threads.
 *
 * A mark ties a sharding to a window. If that window covers its storage, the storage's value is split so, and
 * stays so through every write. Any other mark applies to what is read through that very window. */
#ifndef WK_TRACE_MARKS_H
#define WK_TRACE_MARKS_H

#include "spmd/sharding.h"
#include "trace/trace.h"

/* The windows here are not empty. */

/* Replaces an earlier mark of this window, or of another that covers the storage if this one does. */
wk_status wk_trace_mark(const wk_window *window, wk_sharding sharding, wk_trace_error *error);
/* Drops all marks of the storage, and makes its value whole. */
wk_status wk_trace_unmark(const wk_window *window, wk_trace_error *error);
/* Splits the value of `window` as that of `model` is split, if it is and their shapes agree. Sets no mark. */
wk_status wk_trace_shard_like(const wk_window *window, const wk_window *model, wk_trace_error *error);

#define WK_SHARDING_STATES(X)                                                                                \
    X(unplaced) /* whole, as the host gave it */                                                             \
    X(placed)   /* by a program or an earlier mark */                                                        \
    X(marked)                                                                                                \
    X(pending) /* the barrier will choose */                                                                 \
    X(derived) /* a view of a split value, which has no sharding until it is computed */

typedef enum {
#define WK_SHARDING_STATE(name) WK_IS_##name,
    WK_SHARDING_STATES(WK_SHARDING_STATE)
#undef WK_SHARDING_STATE
} wk_sharding_state;

/* Runs nothing. `*sharding` is WK_REPLICATED unless the window is placed or marked. */
wk_status wk_trace_sharding(const wk_window *window, wk_sharding_state *state, wk_sharding *sharding,
                            wk_trace_error *error);

/* Computes a window whose storage's value has its geometry, and lends what a local device holds of it. The
 * shard's `sharding` is the whole value's. Writable loans may overlap in time, but all must end before the
 * storage is next used. `*loan` is NULL if the window has another geometry. */
wk_status wk_trace_lend_shard(const wk_window *window, int device, bool writable, wk_loan **loan, void **data,
                              wk_port *shard, wk_trace_error *error);

#endif
