/* The inside of a program: a list of steps, each a function, its plan and the places of its arrays. */
#ifndef WK_RUNTIME_STEP_H
#define WK_RUNTIME_STEP_H

#include "ir/target.h"
#include "runtime/program.h"
#include <stdatomic.h>

/* An address that is known once a run has its memory. */
typedef struct {
    wk_region region;
    int port;
    int64_t offset; /* in bytes; for WK_IN_PROGRAM, the address */
} wk_place;

/* A pack that is offered to the store. */
typedef struct {
    wk_derivation derivation;
    wk_pack_timing timing;
    /* Whether it holds all of its input. */
    enum { WK_HOLDS_A_PART, WK_STANDS_IN, WK_STANDS_IN_ROUNDED } stands_in;
    int64_t format;
    wk_shape shape; /* of the view that it packs */
    wk_map layout;
    bool has_room; /* among the rooms, at the offset of its place, for runs in which the store declines it */
} wk_stored_pack;

enum { WK_MOST_STAGE_PLACES = 40 };

typedef struct wk_step {
    wk_work work;
    int place_count;
    wk_place *places;
    size_t shared_offset; /* of its shared scratch, in the arena */
    size_t own_scratch;   /* the bytes from there on */
    bool has_own_workers; /* the workers' scratch follows that, not the temporaries */
    /* A copy or a pack prepares for the tasks, and runs none of them. A pack is timed with the step after. */
    enum { WK_RUNS_TASKS, WK_COPIES, WK_PACKS } kind;
    int first_task, last_task;
    const wk_stored_pack *stored; /* or NULL */
    /* If it needs no barrier. Those with only stored packs between them are neighbours in one array, which
     * ends with zeros. */
    const wk_stage *stage;
    wk_id origin; /* for a fault... */
    int64_t tag;  /* ...as is this */
    const char *name;
    const char *label; /* if WICK_DEBUG asks for times */
} wk_step;

/* How a program reads an input with a promise. */
typedef struct {
    bool is_read;             /* as it lies, and not just for want of a pack */
    bool is_multiplied;       /* so, and whole, as a kernel's weight */
    bool is_small;            /* so that no pack would take its place */
    const wk_step *only_pack; /* the step that packs it, if all reads are of that one pack; else NULL */
} wk_input_use;

typedef wk_status wk_executor(wk_program *program, const wk_argument *inputs, void *const *outputs,
                              wk_fault *fault, wk_error *error);

struct wk_program {
    wk_arena arena; /* holds all that the program points to */
    atomic_int references;
    atomic_int first_runs; /* in which weights may have moved between NUMA nodes */
    wk_signature signature;
    wk_target target;
    bool is_parallel;
    int step_count, most_places, stored_count;
    int harmless_steps; /* so many come before the first that writes to an input */
    wk_step *steps;
    const wk_input_use *input_uses; /* by input, folded ones included; NULL if none has a promise */
    int input_use_count;
    void **pack_lookups;     /* a wk_lookups, if it has a promise and many stored packs; else NULL */
    const char *description; /* if its settings ask for one */
    /* The arena of a run: the temporaries, and then each worker's scratch. The rooms for packs that the store
     * declines come last, so that their pages stay untouched otherwise. */
    size_t temporary_bytes, worker_bytes, room_bytes;
    /* A program that is made of others has these in place of steps. */
    wk_executor *run_subprograms;
    void (*free_subprograms)(wk_program *program);
    size_t subprogram_bytes;
    /* If it has folded values: what finds them, and calls wk_execute_body with those as further inputs. */
    const struct wk_prelude *prelude;
    wk_executor *execute_with_prelude;
};

/* A run whose memory and threads the caller has found. */
typedef struct {
    const wk_argument *inputs;
    void *const *outputs;
    char *arena;     /* of wk_run_bytes */
    uint64_t number; /* from wk_next_run; the subprograms of one run share it */
    wk_fault fault;
    /* If set, the run stops among its harmless steps once this count of interrupts leaves the one seen. */
    const atomic_uint *interrupts;
    unsigned interrupts_seen;
    bool was_interrupted;
} wk_run_state;

size_t wk_run_bytes(const wk_program *program);
uint64_t wk_next_run(void);
/* False if it was interrupted, or, with the fault filled, if a step met a bad value. `team` has at most the
 * program's threads. */
bool wk_run_steps(const wk_program *program, wk_run_state *run, wk_team *team);

wk_executor wk_execute_body;

#endif
