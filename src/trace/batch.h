/* The records that one barrier runs, and the program that runs them. */
#ifndef WK_TRACE_BATCH_H
#define WK_TRACE_BATCH_H

#include "compiler/cache.h"
#include "trace/inspect.h"
#include "trace/repeats.h"

typedef struct {
    wk_value *value; /* NULL if it is computed only for its record's checks */
    int number;
    wk_placement placement;
    int input;            /* for WK_INTO_INPUT */
    const wk_map *layout; /* for WK_GIVEN_LAYOUT */
    wk_sharding sharding;
} wk_batch_output;

typedef struct {
    wk_cached item;
    unsigned epoch; /* of its settings; not in the key, whose hash users see as the program's name */
    int64_t *offsets;
    /* The offsets that have been seen to change. They are inputs of the program, after the batch's own. */
    bool *variable;
    wk_id *node_ends; /* for each record, the end of its nodes in the program's graph */
} wk_cached_program;

/* A barrier's hold on records while it works outside the lock. It must also keep their outputs alive. */
typedef struct wk_claim {
    wk_record *const *records;
    int record_count;
    bool had_company; /* another thread has been inside */
    bool is_revoked;  /* by another thread, so the records may be gone */
    /* The rest is claims.c's. */
    struct wk_claim *next;
    void (*finish)(void *context);
    void *context;
    atomic_bool is_done;
} wk_claim;

/* Calls `work`, outside the lock unless `claim` is NULL. Then `finish`, which may be NULL, is called inside,
 * by this thread or one that revokes the claim. */
void wk_work_aside(wk_claim *claim, void (*work)(void *), void (*finish)(void *), void *context);

/* The outputs of the records are numbered from 0, dead ones too. Input i has the number ~i. */
typedef struct {
    wk_arena arena;
    wk_record **records;
    wk_value **inputs;
    wk_batch_output *outputs;
    int64_t *offsets; /* of the views and updates, in order */
    int record_count, input_count, output_count, offset_count, value_count;
    wk_key key;                /* all that the program depends on, but for `offsets` */
    wk_cached_program *cached; /* a reference to what the cache has under that, or NULL */
    wk_claim *claim;           /* NULL if it is compiled and run inside the lock */
} wk_batch;

/* Gathers the records that are marked as needed, and clears their marks. Free the batch even on failure. */
bool wk_batch_gather(wk_batch *batch);
/* The same for some records, in order, that need no others. */
bool wk_batch_of(wk_batch *batch, wk_record *const *records, int count);
void wk_batch_free(wk_batch *batch);
/* A hash of some elements of the inputs that every process must have been given alike. */
uint64_t wk_batch_sample(const wk_batch *batch);
/* Adds what a record computes, less its operands and offset. */
void wk_key_add_record(wk_key *key, const wk_record *record);

/* Adds the batch's inputs and records to an empty graph, with the entry's variable offsets, and sets the
 * entry's `node_ends`. Returns each value's node by its number, or NULL on failure. */
const wk_id *wk_batch_add_nodes(wk_batch *batch, wk_graph *graph, wk_cached_program *cached);

/* The cache's entry for the batch, or NULL. It lasts as long as the batch. */
const wk_cached_program *wk_cached_program_find(wk_batch *batch, int threads);
/* Compiles the program that wk_cached_program_find has just missed, and caches it. */
wk_status wk_cached_program_make(wk_batch *batch, int threads, const wk_cached_program **result,
                                 wk_error *error);

/* Compiles the batch with all of its offsets fixed, and keeps no entry for it. */
wk_status wk_batch_compile(wk_batch *batch, int threads, wk_program **program, wk_error *error);

/* A hash of which records read which values, whatever their ops and sizes. */
uint64_t wk_batch_wiring(const wk_batch *batch);
/* Remembers a batch that was compiled. */
wk_change wk_note_compile(const wk_batch *batch);

/* Whether a batch that has no program is better run in pieces. They end at `start`, and a period later each
 * time up to `end`; the last one takes the rest. */
bool wk_find_layers(wk_batch *batch, wk_repeat *layers);

/* Whether compiling the batch whole would take about as much memory as its data. */
bool wk_is_too_long(const wk_batch *batch);
/* Where the piece that starts at record `start` ends: where the host has started one, or sooner if the batch
 * `is_long`. An optimizer's update, which is as in wk_trace_sync, is never cut: it could not all be undone.
 */
int wk_piece_end(const wk_batch *batch, int start, bool is_long, int64_t update);

/* Each chooses the record to blame for a batch's failure: the one whose check failed; for lack of memory, the
 * first of the large ones, if any is; for trouble with other processes, the first that needs them. */
void wk_blame_check(const wk_batch *batch, const wk_cached_program *cached, const wk_fault *fault,
                    wk_blame *blame);
void wk_blame_size(const wk_batch *batch, wk_blame *blame);
void wk_blame_peers(const wk_batch *batch, wk_blame *blame);

/* Readings of the process's counters. */
typedef struct {
    int64_t compiles, compile_ns, execute_ns;
} wk_effort;

wk_effort wk_effort_so_far(void);
/* Tells the watcher, if there is one, that the batch has run, and at what effort since `before`. */
void wk_report_run(const wk_batch *batch, const wk_effort *before);

/* stand_ins.c: the first two before the program runs on the batch, and the last after. They need only
 * its inputs, of which some may be NULL, and its claim. */
wk_status wk_batch_restore_inputs(const wk_batch *batch, const wk_program *program, wk_trace_error *error);
/* Whether the run may free some of them; only then are they to be settled. */
bool wk_batch_offer_inputs(const wk_batch *batch, const wk_program *program);
void wk_batch_settle_inputs(const wk_batch *batch);

#endif
