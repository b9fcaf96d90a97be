/* Compiling a graph to a program, and running it. Every function is safe from several threads. */
#ifndef WK_RUNTIME_PROGRAM_H
#define WK_RUNTIME_PROGRAM_H

#include "base/cpu.h"
#include "ir/graph.h"
#include "runtime/store.h"
#include <stdatomic.h>

typedef struct {
    wk_target target;
    unsigned disabled_passes; /* bit i switches off the pass that wk_pass_names[i] names */
    bool describes;           /* for a profile */
} wk_settings;

/* The process's settings for `threads` threads: WICK_ISA and WICK_DISABLE_PASSES, unless overridden. */
wk_status wk_settings_current(int threads, wk_settings *settings, wk_error *error);
/* For tests: values that stand in for the two variables; NULL goes back to the variable. */
wk_status wk_settings_override(const char *isa, const char *disabled_passes, wk_error *error);
/* Changes with each call of wk_settings_changed, for front ends that remember programs. */
unsigned wk_settings_epoch(void);
void wk_settings_changed(void);

/* As wk_graph_like, with the CPU's kernels. */
wk_graph *wk_graph_in(wk_arena *arena);

/* The program for this graph, from the cache or newly compiled. wk_program_free drops the reference. */
wk_status wk_program_get(const wk_graph *graph, const wk_settings *settings, wk_program **program,
                         wk_error *error);
void wk_program_retain(wk_program *program);

/* The memory of the program itself, which a run's is no part of. */
size_t wk_program_bytes(const wk_program *program);

typedef struct {
    wk_dtype dtype;
    wk_shape shape;
    wk_map layout;    /* its offset is 0 */
    size_t bytes;     /* from the first element to the end of the last */
    int input;        /* for an output that is written over an input: that input's number; else -1 */
    int32_t sharding; /* a wk_sharding; 0 unless the program is partitioned */
} wk_port;

typedef struct {
    int input_count, output_count;
    const wk_port *inputs, *outputs;
} wk_signature;

const wk_signature *wk_program_signature(const wk_program *program);

/* Why a run ended with WK_BAD_VALUE. */
typedef struct {
    wk_id node;    /* in the graph given to wk_program_get: a require, or a gather or scatter out of bounds */
    int64_t tag;   /* the require's; else -1 */
    int64_t value; /* the element it refused; a float's is the bits of a double */
} wk_fault;

/* Runs the program. Outputs overlap nothing; the entry of one that goes into an input is ignored, and that
 * input overlaps no other. A run that fails, for memory or for a value, has changed no input. */
wk_status wk_program_execute(wk_program *program, const wk_argument *inputs, void *const *outputs,
                             wk_fault *fault, wk_error *error);

/* Once `count` changes, this thread's runs end with WK_INTERRUPTED at their next step, unless they have begun
 * to overwrite an input or are partitioned. NULL ends that. */
void wk_heed_interrupts(const atomic_uint *count);

#endif
