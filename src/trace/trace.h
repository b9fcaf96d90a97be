/* The lazy device: storages, the records pending on them, and the barriers that run those records.
 *
 * The host keeps each tensor's sizes and strides, and finds its storage by a made-up address that is never
 * dereferenced. A storage has a value, and a write through any window gives it a new one, so aliasing needs
 * no other bookkeeping. Every function is safe from several threads and after a fork. */
#ifndef WK_TRACE_TRACE_H
#define WK_TRACE_TRACE_H

#include "ir/graph.h"
#include "trace/window.h"

typedef struct {
    /* Called before a thread waits or computes, so that the host can let its other threads run. Stores how
     * many threads to compute with, and returns what `resume` gets afterwards. */
    void *(*pause)(int *threads);
    void (*resume)(void *paused);
} wk_host;

/* Call once, before anything else. */
void wk_trace_start(const wk_host *given);

/* A check that has failed. */
typedef struct {
    int64_t tag, value; /* as in wk_fault */
    bool is_real;       /* the value holds the bits of a double */
} wk_failure;

typedef enum {
    WK_MET_AT_CALL,    /* which has done nothing */
    WK_MET_AT_BARRIER, /* which has dropped work */
    WK_MET_AT_USE,     /* of a value that depends on an earlier failure */
} wk_occasion;

typedef struct {
    wk_error error;
    /* With WK_BAD_VALUE: */
    wk_failure failure;
    wk_occasion occasion;
} wk_trace_error;

/* Storages */

typedef struct wk_storage wk_storage;

/* A storage that reads as zeros and takes no memory until it is needed. */
wk_status wk_storage_new(uint64_t bytes, wk_storage **result, wk_address *address, wk_trace_error *error);
/* Never waits, and needs nothing from the host. */
void wk_storage_release(wk_storage *storage);

typedef struct {
    wk_precision precision;
    /* These hold for its present contents. */
    bool may_be_rounded;     /* once it is quantized, only that is kept */
    const float *importance; /* as a wk_handle's */
    int64_t channels;
} wk_weight_marks;

/* Lets the products that are recorded from now on lose accuracy, if they have this storage as their weight.
 */
wk_status wk_trace_set_precision(wk_address address, const wk_weight_marks *marks, wk_trace_error *error);
/* Gives those marks, less the importance itself. */
wk_status wk_trace_get_precision(wk_address address, wk_weight_marks *marks, wk_trace_error *error);

/* Recording */

typedef struct wk_fragment wk_fragment;

/* A copy of `graph` that records can share; NULL when out of memory. */
wk_fragment *wk_fragment_new(const wk_graph *graph);
size_t wk_fragment_bytes(const wk_fragment *fragment);
void wk_fragment_release(wk_fragment *fragment);

typedef enum { WK_FROM_WINDOW, WK_FROM_SCALAR, WK_FROM_SEED, WK_FROM_OFFSET, WK_FROM_VALUE } wk_operand_kind;

typedef struct {
    wk_operand_kind kind;
    const wk_window *window;
    int64_t scalar; /* starts with the bytes of one element, of the dtype that the fragment expects */
    /* For a witness, unless NULL: the number before it was rounded to `scalar`, and the lowest and highest
     * that the fragment serves. */
    const double *unrounded, *limits;
    struct wk_value *value; /* for WK_FROM_VALUE, which only wk_record_call takes */
} wk_operand;

typedef struct {
    int output;
    const wk_window *window; /* no two of its elements share a position */
} wk_write;

typedef struct {
    wk_fragment *fragment;
    const wk_operand *operands; /* one for each input of the fragment */
    const wk_write *writes;
    int write_count;
    int64_t random_count; /* how far the call moves the generator's offset */
} wk_call;

/* Notes that the call reads its operands and then makes its writes. May first run an automatic barrier.
 * Operands whose values are at hand are checked. A call that fails has made none of its writes. */
wk_status wk_trace_record(const wk_call *call, wk_trace_error *error);

typedef struct {
    int64_t seed, offset;
} wk_generator;

/* Returns the generator's state, then replaces it with `next` unless that is NULL, and adds `advance`. */
wk_generator wk_trace_exchange_generator(const wk_generator *next, int64_t advance);

/* Barriers. One that fails drops work, as failures.c says. A thread gets only the errors of its own calls. */

/* `update`, unless 0, is the time at which an optimizer's update began. That is the first to be dropped if
 * memory runs out. */
wk_status wk_trace_sync(int64_t update, wk_trace_error *error);
/* What this thread records from now on shares no program with what it has recorded. */
void wk_trace_start_piece(void);
/* Makes the checks that this thread's calls have left pending: all, by running those calls, or only those of
 * labels and indices, by computing just these. */
wk_status wk_trace_make_checks(bool all, wk_trace_error *error);
/* Runs only what these storages depend on. With `flat`, their memory ends up in the order of addresses. */
wk_status wk_trace_compute(const wk_address *addresses, int count, bool flat, wk_trace_error *error);
int wk_trace_pending_count(void);

/* Dropping work */

/* A time between the earlier calls and the later ones; never 0. */
int64_t wk_trace_now(void);
/* Drops what this thread has pending from that time on. */
void wk_trace_drop_since(int64_t time);
/* Orphans are storages that a thread made after a call that failed, so eager would have none of them. Returns
 * the time of this thread's first such call since it last asked, or 0. */
int64_t wk_trace_take_orphans(void);
/* Whether reading some storage could fail: it is pending, has failed or is split. */
bool wk_trace_reads_may_fail(void);

/* Moving data */

/* Memory lent to the host. */
typedef struct wk_loan wk_loan;

/* Lends the whole storage's bytes, in the order of addresses. A writable loan must end before the storage is
 * next used. */
wk_status wk_trace_lend(wk_address address, bool writable, wk_loan **loan, void **data, uint64_t *bytes,
                        wk_trace_error *error);
/* Lends a non-empty window for reading, in whatever layout it has; the strides are not negative. */
wk_status wk_trace_peek(const wk_window *window, wk_loan **loan, void **data, wk_map *layout,
                        wk_trace_error *error);
/* Never waits, and needs nothing from the host. */
void wk_loan_end(wk_loan *loan);

/* Gives one storage the contents of another of the same size, without computing them. */
wk_status wk_trace_copy_storage(wk_address destination, wk_address source, wk_trace_error *error);

/* Gives a storage its contents: `window` covers it, and `data` lies as the window does. With a `release`,
 * the storage takes over the memory and calls release(context) exactly once, on any thread, also if this
 * call fails. Without one, it takes a copy. */
wk_status wk_trace_fill(const wk_window *window, void *data, void (*release)(void *context), void *context,
                        wk_trace_error *error);

#endif
