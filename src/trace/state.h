/* What the files of src/trace share. Unless said otherwise, all of it is used between wk_trace_enter and
 * wk_trace_leave.
 *
 * Storages and records hold references to values. A pending value points to the record that will compute
 * it, and a record lives while one of its outputs does, so dead work vanishes as it is dropped. */
#ifndef WK_TRACE_STATE_H
#define WK_TRACE_STATE_H

#include "base/error.h"
#include "ir/ranges.h"
#include "runtime/store.h"
#include "spmd/sharding.h"
#include "trace/trace.h"
#include <stdatomic.h>

/* Work that cannot be done where it arises. It is the first member of the object that it concerns. */
typedef struct wk_chore {
    struct wk_chore *next;
    void (*run)(struct wk_chore *chore);
} wk_chore;

typedef struct wk_interval_check wk_interval_check;

struct wk_fragment {
    atomic_int references;
    int64_t serial; /* never reused, so it can stand for the graph in a key */
    wk_interval_check *checks;
    bool has_other_checks; /* which only a program can make */
    const char *name;      /* may be NULL */
    wk_arena arena;
    wk_graph *graph;
    const uint8_t *weights;    /* of a variant: each operand's mark */
    wk_fragment *next_variant; /* it holds a reference */
};

typedef struct wk_record wk_record;
typedef struct wk_mark wk_mark;

typedef struct {
    void *data;
    size_t bytes;
    wk_chore *give_back; /* for memory of the host's; NULL for the pool's */
} wk_memory;

/* Pending if it has a record, else failed or ready. Ready values never change, except
 * when only one storage can see them. */
typedef struct wk_value {
    int references;
    int holders;    /* how many of the references are storages' */
    int64_t holder; /* as in wk_captured_input */
    wk_dtype dtype;
    wk_shape shape;

    wk_record *record;
    int output; /* its number among the record's */
    /* For an in-place write: the storage's earlier value, which is one of the record's operands. That is the
     * memory to reuse. */
    struct wk_value *previous;
    int64_t last_reader;         /* the serial of the latest record that has it as an operand */
    const wk_map *wanted_layout; /* set only during a barrier that asks for it */

    bool failed;
    wk_failure failure;

    wk_memory memory;
    wk_map layout;        /* dense; of a split value, it only orders the shards' dimensions */
    wk_sharding sharding; /* of the memory */
    bool is_result;       /* of a program */
    bool is_placed;       /* by a program or a mark, if only as one whole */
    int writable_loans;   /* how many of the references are those of shards lent for writing */
    wk_handle handle;
    struct wk_stand_in
        *stand_in;       /* NULL, or the pack that has its elements while its memory's data is NULL */
    bool may_be_rounded; /* a quantized pack may stand in */
    bool has_range;
    wk_range range;
    int64_t scalar; /* the memory of a value that was recorded as a number */

    /* Scratch for one sweep over the records; stale unless `sweep` is the trace's. */
    int64_t sweep;
    int number, uses;
    struct wk_value *origin;
} wk_value;

typedef enum {
    WK_RECORD_FRAGMENT,
    WK_RECORD_ZEROS,
    WK_RECORD_VIEW,   /* (value), by `map` */
    WK_RECORD_UPDATE, /* (base, source), by `map` */
    WK_RECORD_SHARD,  /* (value), by `sharding` */
} wk_record_kind;

/* What a storage held before it was given one of a record's outputs. */
typedef struct wk_undo {
    struct wk_undo *next;
    int output;
    int64_t storage, serial, thread; /* the storage's serial; the trace's at the write; who made that */
    wk_value *value;                 /* a reference */
    wk_map placement;
} wk_undo;

struct wk_record {
    wk_record *earlier, *later;
    int64_t serial, thread;
    wk_record_kind kind;
    wk_fragment *fragment;
    wk_map map;
    wk_sharding sharding;
    unsigned piece;  /* how often its thread had called wk_trace_start_piece */
    int source;      /* as wk_node's; 0 outside a profile */
    bool needed;     /* by the barrier in progress */
    bool may_fail;   /* it has checks still to make */
    bool is_parked;  /* it was dropped, and runs only if a value of its own is needed */
    bool is_doomed;  /* by the failure in progress */
    bool is_claimed; /* by another thread's barrier, which may be overwriting its operands */
    wk_undo *undos;
    int operand_count, output_count, live_outputs;
    wk_value **outputs; /* NULL where nothing refers to one any more */
    wk_value *operands[];
};

struct wk_storage {
    wk_chore ending;
    uint32_t slot;
    int64_t serial;
    int64_t bytes;
    int64_t first_write; /* the trace's serial then */
    bool is_orphan;      /* as in wk_trace_take_orphans */
    wk_value *value;     /* covers the storage; NULL until it is first used */
    wk_map placement;    /* dense, from the value's elements to the storage's */
    wk_mark *marks;
    int64_t sweep;          /* as a value's */
    struct wk_claim *claim; /* of a replay that is writing to it outside the lock, or NULL */
    wk_precision precision; /* of the products that have it as their weight, as a mark */
};

typedef struct {
    wk_record *first, *last; /* the pending records, in the order of recording */
    int record_count;        /* less the parked and claimed ones */
    int64_t serial, sweep;
    int64_t new_bytes; /* memory that values have gained since automatic barriers last looked */
    wk_generator generator;
} wk_trace;

extern wk_trace wk_the_trace;

/* Hears of all that one thread does to storages and the generator, so that it can be done again. Every way to
 * read or change a storage's contents from outside must tell it. */
typedef struct wk_witness {
    /* Before the call is recorded. */
    void (*call)(struct wk_witness *self, const wk_call *call);
    /* Before the window is given a ready value. */
    void (*fill)(struct wk_witness *self, const wk_window *window, wk_value *value);
    /* The host gets the window's elements, which lie at `data` by `layout`. */
    void (*read)(struct wk_witness *self, const wk_window *window, const void *data, const wk_map *layout);
    /* Anything else, in words such as "a call fails". */
    void (*other)(struct wk_witness *self, const char *what);
} wk_witness;

extern _Thread_local wk_witness *wk_the_witness;

#define WK_TELL_WITNESS(event, ...)                                                                          \
    (wk_the_witness ? wk_the_witness->event(wk_the_witness, __VA_ARGS__) : (void)0)

/* lock.c */

/* What the thread that holds the lock has to see to when it leaves. */
typedef struct {
    bool paused;
    void *pause;
    int threads;
    wk_chore *outside_chores;
    int64_t turn; /* how often the lock had been given up when this thread stepped out */
} wk_visit;

void wk_trace_enter(void);
void wk_trace_leave(void);
/* Give up the lock, with the host paused, and take it back. The second says whether anyone else had it. */
wk_visit wk_trace_step_out(void);
bool wk_trace_step_in(wk_visit visit);
/* A number for the calling thread, which is positive and never another's. */
int64_t wk_trace_thread(void);
/* Call before long work: pauses the host until wk_trace_leave. Returns how many threads to compute with. */
int wk_trace_pause_host(void);
/* From outside: has the chore run inside, now or when the thread that is inside leaves. */
void wk_chore_run_inside(wk_chore *chore);
/* Runs those that have been handed in since this thread entered. */
void wk_run_inside_chores(void);
/* Has the chore run after wk_trace_leave. */
void wk_chore_run_outside(wk_chore *chore);

/* claims.c */

/* Whether other threads' barriers have claimed any records, or any that are marked as needed. */
bool wk_has_claims(bool only_needed);
/* Waits for their programs, without leaving. Records that have then run are gone, and the rest pending. */
void wk_revoke_claims(bool only_needed);
void wk_revoke_claim(struct wk_claim *claim);
/* Clears the marks, and waits outside until a claim may have ended. */
void wk_await_claims(void);

/* values.c. Functions that return a value give the caller a reference, or NULL when out of memory. */

/* Ready once it has memory. */
wk_value *wk_value_new(wk_dtype dtype, const wk_shape *shape);
void wk_value_give_memory(wk_value *value, wk_memory memory, const wk_map *layout);
void wk_value_release(wk_value *value);
void wk_memory_release(wk_memory memory);

static inline wk_value *wk_value_retain(wk_value *value) {
    value->references++;
    return value;
}

static inline bool wk_value_is_number(const wk_value *value) { return value->memory.data == &value->scalar; }

/* Forgets what was derived from a ready value, whose memory is about to change. */
void wk_value_will_change(wk_value *value);

/* Appends a record, which takes references of its own, and stores its outputs. */
bool wk_record_fragment(wk_fragment *fragment, wk_value *const *operands, wk_value **outputs);
wk_value *wk_record_zeros(wk_dtype dtype, const wk_shape *shape);
wk_value *wk_record_view(wk_value *value, const wk_shape *shape, const wk_map *map);
wk_value *wk_record_update(wk_value *base, wk_value *source, const wk_map *map);
wk_value *wk_record_shard(wk_value *value, wk_sharding sharding);
/* Takes records that have run or failed off the list. */
void wk_records_retire(wk_record *const *records, int count);

/* record.c */

/* wk_trace_record, less its barrier and its witness. */
wk_status wk_record_call(const wk_call *call, wk_trace_error *error);

/* storages.c */

/* A storage as from wk_storage_new, or NULL; and its end. */
wk_storage *wk_storage_add(int64_t bytes);
void wk_storage_end(wk_storage *storage);

/* Waits, without leaving, for a replay that writes to the storage. Each way to find a storage does so. */
static inline wk_storage *wk_storage_awaited(wk_storage *storage) {
    if (storage->claim) wk_revoke_claim(storage->claim);
    return storage;
}

/* NULL with an error for an address that is not the device's. */
wk_storage *wk_storage_at(wk_address address, wk_trace_error *error);
/* The same, for a non-empty window, which must also lie within the storage. */
wk_storage *wk_storage_under(const wk_window *window, wk_trace_error *error);
/* The live storage in the lowest slot from `*index` on, which moves past it; NULL at the end. */
wk_storage *wk_storage_next(uint32_t *index);
/* Takes a reference of its own. */
void wk_storage_set(wk_storage *storage, wk_value *value, const wk_map *placement);
/* The same, so that a failure can undo it while the value is pending. False when out of memory. */
bool wk_storage_write(wk_storage *storage, wk_value *value, const wk_map *placement);
/* How to undo the write that gave the storage this value, or NULL. */
const wk_undo *wk_undo_of(const wk_storage *storage, const wk_value *value);

/* access.c */

wk_status wk_window_read(const wk_window *window, wk_value **value, wk_trace_error *error);
wk_status wk_window_write(const wk_window *window, wk_value *value, wk_trace_error *error);
/* Makes sure that the storage has a sound value of the window's dtype. */
wk_status wk_storage_prepare(wk_storage *storage, const wk_window *window, wk_trace_error *error);
/* Reads a prepared storage, whatever its marks say. */
wk_value *wk_storage_read(const wk_storage *storage, const wk_window *window);
/* wk_storage_write, which also notes if the value is an in-place update of the one before. */
bool wk_storage_succeed(wk_storage *storage, wk_value *value, const wk_map *placement);
/* Whether the window shows the storage's value just as that is. */
bool wk_window_is_value(const wk_window *window, const wk_storage *storage);
/* Whether each of the storage's elements is exactly one of the window's. */
bool wk_window_covers(const wk_window *window, const wk_storage *storage);
/* From the elements of a window to the row-major positions in its storage's value, if one map does that. */
bool wk_window_locate(const wk_window *window, const wk_storage *storage, wk_map *map);

/* marks.c */

/* Splits the storage's value as a mark that covers it says, unless it is split so. */
wk_status wk_marks_enforce(wk_storage *storage, wk_trace_error *error);
/* Takes what was read through the window, which may be NULL, and gives it as a mark of that window says. */
wk_value *wk_marks_apply(const wk_storage *storage, const wk_window *window, wk_value *value);
/* Gives a copy of a storage the mark that covers the source, unless it has one. False when out of memory. */
bool wk_marks_inherit(wk_storage *storage, const wk_storage *source);
void wk_marks_drop(wk_storage *storage);

static inline bool wk_storage_may_be_split(const wk_storage *storage) {
    return storage->marks || (storage->value && storage->value->sharding != WK_REPLICATED);
}

/* precision.c */

/* The call's fragment, or its variant for the operands' precisions; NULL when out of memory. */
wk_fragment *wk_fragment_for(const wk_call *call);

/* stand_ins.c */

/* Gives a value its memory back, if a pack stands in for it. The value may be NULL. */
wk_status wk_value_restore(wk_value *value, bool keeps_packs, wk_trace_error *error);
/* For a pending value that takes the place of `old` in a storage. */
void wk_value_inherit_patience(wk_value *value, const wk_value *old);
/* For a value that has its memory, or is ending. */
void wk_value_forget_packs(wk_value *value);

/* shards.c */

/* A copy of a ready, whole value. */
wk_value *wk_value_split(const wk_value *whole, wk_sharding sharding);

/* transfer.c */

/* Copies of this size are worth letting the host's other threads run. */
#define WK_LONG_COPY_BYTES (1 << 20)

/* Gives the storage a ready value that lies in the order of addresses; if `writable`, one that it alone sees.
 */
wk_status wk_storage_make_flat(wk_storage *storage, bool writable, wk_trace_error *error);
wk_status wk_loan_start(wk_value *value, bool is_writable_shard, wk_loan **loan, wk_trace_error *error);
/* Gives the storage a ready value with the same bytes and the window's dtype, which nothing else sees. */
wk_status wk_storage_retype(wk_storage *storage, const wk_window *window, wk_trace_error *error);

/* barrier.c */

/* Marks as needed the records up to that serial, and all that marked records depend on. */
void wk_mark_needed(int64_t serial);
/* Runs what the storages depend on; as wk_trace_compute. */
wk_status wk_run_storages(wk_storage *const *storages, int count, bool flat, wk_trace_error *error);
/* Runs the pending records up to the one with that serial, and those that are marked as needed. */
wk_status wk_run_until(int64_t serial, wk_trace_error *error);
/* These three let other threads in meanwhile, so the caller must rely on nothing that it has read from the
 * trace, and have marked no record. */
wk_status wk_run_storages_aside(wk_storage *const *storages, int count, bool flat, wk_trace_error *error);
wk_status wk_run_aside_until(int64_t serial, wk_trace_error *error);
/* Runs what this thread has pending. */
wk_status wk_run_own_aside(wk_trace_error *error);

/* checks.c */

typedef enum { WK_CHECK_PASSES, WK_CHECK_FAILS, WK_CHECK_WAITS } wk_check_result;

/* False when out of memory. */
bool wk_fragment_find_checks(wk_fragment *fragment);
/* What can be said of the fragment's checks without running anything. */
wk_check_result wk_check_operands(const wk_fragment *fragment, wk_value *const *operands,
                                  wk_failure *failure);

/* failures.c */

/* A failure, and the work that it costs: what depends on `culprit`, and what `thread` has recorded from the
 * serial `since` on. */
typedef struct {
    wk_trace_error error;
    wk_record *culprit; /* may be NULL */
    int64_t since, thread;
} wk_blame;

/* Returns WK_BAD_VALUE. */
wk_status wk_fail_on_value(wk_trace_error *error, const wk_failure *failure, wk_occasion occasion);
/* Fails if the value has. */
wk_status wk_value_check(const wk_value *value, wk_trace_error *error);
/* Allocates nothing. No record may be claimed. */
void wk_drop_work(const wk_blame *blame);
/* Keeps the error of another thread for its next wk_hear_of_failure. */
void wk_tell_of_failure(const wk_blame *blame);
wk_status wk_hear_of_failure(wk_trace_error *error);

/* cuts.c */

/* Runs some or all of the pending records if there are too many, or they keep too much memory alive. */
wk_status wk_cut_if_due(wk_trace_error *error);

static inline wk_status wk_trace_no_memory(wk_trace_error *error) {
    wk_fail(&error->error, WK_NO_MEMORY, "out of memory on the device");
    return WK_NO_MEMORY;
}

#endif
