/* The inside of a program: a list of steps, each a planned loop or a kernel call. */
#ifndef WK_RUNTIME_STEP_H
#define WK_RUNTIME_STEP_H

#include "kernels/attention/attention.h"
#include "kernels/conv/cascade.h"
#include "kernels/gemm/gemm.h"
#include "kernels/gemm/wide_gemm.h"
#include "kernels/index/indexing.h"
#include "kernels/index/order.h"
#include "kernels/index/resample.h"
#include "kernels/index/scan.h"
#include "kernels/pool/pool.h"
#include "loops/formula.h"
#include "passes/schedule.h"
#include "runtime/program.h"
#include <stdatomic.h>

/* An address that is known once a run has its memory. */
typedef struct {
    wk_region region;
    int port;
    int64_t offset; /* in bytes */
} wk_place;

typedef struct wk_step wk_step;

/* What a step is called with. */
typedef struct {
    void *const *addresses; /* one for each of its places */
    const float *packed;    /* its weight, or NULL */
    wk_workspace workspace;
    wk_fault *fault;
} wk_call;

struct wk_step {
    /* False, with the call's fault filled, if it met a bad value. */
    bool (*run)(const wk_step *step, const wk_call *call);
    /* Packs the weight at the step's second place; NULL unless that is an input and worth packing. */
    void (*pack)(const wk_step *step, const wk_call *call, float *packed);
    uint64_t pack_key; /* all that decides the packed bytes, the address apart */
    /* A weight that many steps multiply by a few rows is packed once a run, if nobody keeps it packed. Its
     * place in the arena starts with a flag for whether it is filled, which the first of those steps clears.
     */
    bool has_run_pack, opens_run_pack;
    size_t run_pack_offset;
    wk_kernel_needs needs;
    size_t shared_offset; /* of its shared scratch, in the arena */
    bool has_own_workers; /* the workers' scratch follows that, not the temporaries */
    /* So many steps after this one run in its call, on its scratch. Their calls follow its own. */
    int companions;
    int task;     /* the schedule's first that it runs... */
    bool is_copy; /* ...or the one that it precedes */
    int place_count;
    wk_place *places;
    wk_node node;      /* a kernel's, or a loop's last, without attributes or formula */
    int64_t tag;       /* of a check */
    const char *label; /* if WICK_DEBUG asks for times */
    union {
        const wk_tiled_loop *loop;
        const struct wk_banded_loops *band;
        wk_gemm gemm;
        struct {
            wk_conv conv;
            const wk_conv_kernel *conv_kernel;
            const wk_cascade *cascade; /* if it has companions */
        };
        struct {
            wk_attention attention;
            int64_t attention_strides[3]; /* of its result */
        };
        wk_pool pool;
        wk_indexing indexing;
        struct {
            wk_along along;
            wk_order order;
            bool searches_right;
        };
        wk_resampling resampling;
        wk_wide_gemm wide_gemm;
    };
    const wk_formula_plan *formula; /* of its epilogue, or NULL */
    float bounds[2];                /* of an epilogue's clamp, where they are constants */
    bool is_constant_bound[2];
};

struct wk_program {
    wk_arena arena; /* holds all that the program points to */
    atomic_int references;
    wk_signature signature;
    wk_target target;
    bool is_parallel;
    int step_count, most_places;
    int harmless_steps; /* so many come before the first that writes to an input */
    wk_step *steps;
    const char *description; /* if its settings ask for one */
    /* The arena of a run: the temporaries, and then each worker's scratch. */
    size_t temporary_bytes, worker_bytes;
    /* A program that is made of others has these in place of steps. */
    wk_status (*run_pieces)(wk_program *program, const wk_argument *inputs, void *const *outputs,
                            wk_fault *fault, wk_error *error);
    void (*free_pieces)(wk_program *program);
    size_t piece_bytes;
};

/* A run whose memory and threads the caller has found. */
typedef struct {
    const wk_argument *inputs;
    void *const *outputs;
    char *arena;     /* of wk_run_bytes */
    uint64_t number; /* from wk_next_run; the pieces of one run share it */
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

/* Fills in how a kernel task runs and what it needs; not its places. */
void wk_prepare_kernel(wk_step *step, const wk_schedule *schedule, const wk_task *task, wk_target target);
void wk_prepare_attention(wk_step *step, const wk_graph *graph, const wk_task *task, wk_target target);
/* The part of that for ops that are WK_PLAIN. */
void wk_prepare_plain_kernel(wk_step *step, const wk_graph *graph, const wk_task *task);
/* The same for a loop, whose plan goes into `arena`. */
void wk_prepare_loop(wk_step *step, const wk_loop *loop, wk_target target, wk_arena *arena);

/* Joins a prepared convolution and its companions. */
void wk_prepare_cascade(wk_step *first, wk_target target, wk_arena *arena);

/* The same for the band that starts with this task; the step knows its number of places. */
void wk_prepare_band(wk_step *step, const wk_task *first, wk_isa isa, wk_arena *arena);

/* Gives the program its signature and steps. */
void wk_assemble(wk_program *program, const wk_schedule *schedule, bool reuses_memory, wk_arena *arena);

#endif
