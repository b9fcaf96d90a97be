/* A function: programs for any sizes, with calls of its host between them.
 *
 * Its steps are segments and host calls. A segment is a list of lowered calls, each a symbolic graph. For new
 * sizes it joins them into one graph and compiles that, and asks the host to lower a call only where every
 * symbolic graph that it has for it fails a guard. Several threads may call one function. */
#ifndef WK_FUNCTION_FUNCTION_H
#define WK_FUNCTION_FUNCTION_H

#include "function/symbolic.h"
#include "runtime/program.h"

/* The host has failed, and keeps the reason itself. The C API never returns this. */
#define WK_HOST_FAILED ((wk_status)(WK_BAD_FILE + 2))

/* What a function sees of one of the host's objects. */
typedef struct {
    bool is_number;
    wk_dtype dtype; /* of a number: bool, i64 or f64 */
    wk_number number;
    int rank;
    const int64_t *sizes, *strides;
    wk_argument argument;
    void *keeper; /* NULL, or a reference that keeps the argument's handle alive */
} wk_host_value;

/* Tensors, numbers and callees are the host's objects, which it counts references to. Those that these
 * functions give come with one. False or NULL stands for WK_HOST_FAILED. */
typedef struct {
    void (*retain)(void *object), (*release)(void *object);
    /* May put a stand-in in place of the object. A frozen tensor comes with its segment's `weights`, and
     * gets a handle. */
    bool (*read)(void **object, bool is_written, void *weights, wk_host_value *value);
    void *(*new_number)(wk_dtype dtype, wk_number number);
    /* Without `strides`, a tensor that no user sees, in the port's layout. */
    void *(*new_tensor)(const wk_port *port, const int64_t *strides, void **data);
    /* A `result_count` of -1 asks for the callee's answer as one object, whatever it is. */
    bool (*call)(void *callee, void *const *arguments, int count, void **results, int result_count);
    /* Gives a symbolic graph for the segment's call; or else a callee, which is to take the whole segment's
     * place for its present arguments. It is asked again, with the next `attempt`, if the graph does not
     * serve. */
    bool (*lower)(void *lowerer, int call, int attempt, const wk_graph *graph, const wk_terms *terms,
                  wk_symbolic_graph **symbolic, void **callee);
    /* For a segment that the host runs itself. Takes the assembly's graph, and gives a callee that makes the
     * segment's tensors. */
    void *(*delegate)(void *delegate, wk_assembly *assembly);
    /* How many threads to compute with, or -1. */
    int (*threads)(void);
    /* Called around each run of a program. */
    void *(*pause)(void);
    void (*resume)(void *paused);
} wk_function_host;

/* Bits of a parameter's flags. */
enum {
    WK_IS_SIZE = 1,   /* a number that programs are made for, as they are for shapes */
    WK_IS_FROZEN = 2, /* a tensor that keeps its values */
    /* A tensor that arrives in any layout. The list has its axes as the host would order them, the fastest
     * first, or else the strides that the host would give it. */
    WK_LISTS_AXES = 4,
    WK_LISTS_STRIDES = 8,
};

/* A description is a sequence of words. [x] is a count and as many x. An object is an index into `objects`.
 *
 *   function:  input count, [step], [read]
 *   step:      [read], result count, callee; or with -1 for the callee, a segment
 *   read:      a slot, or ~object. Slots hold the inputs, and then each step's results in turn.
 *   segment:   lowerer, copier, observer, weights, delegate, precision, kind count,
 *              a parameter for each read, [call], a result for each result, [write]
 *   parameter: flags, precision as a weight, [word]
 *   call:      kind, source, result count, [term]
 *   term:      counts the parameters, and then each call's results in turn
 *   result:    term, whether it may lie in any layout
 *   write:     parameter, term
 *
 * Calls of one kind share their symbolic graphs. The copier copies its second argument into its first, for a
 * written tensor that overlaps another. The observer gets the arguments of each new program. It, the weights
 * and the delegate may be -1. */
typedef struct {
    const int64_t *words;
    size_t word_count;
    void *const *objects;
    int object_count;
    /* NULL, or how many more slots may be made, which this counts down. One word can ask for millions. */
    int64_t *slots_left;
    /* The objects never change and need no references, so a call spares itself their cold memory. */
    bool has_lasting_objects;
} wk_description;

typedef struct wk_function wk_function;

/* Checks and copies the description. */
wk_status wk_function_new(const wk_function_host *host, const wk_description *description,
                          wk_function **function, wk_error *error);
void wk_function_free(wk_function *function);

int wk_function_input_count(const wk_function *function);
int wk_function_output_count(const wk_function *function);

/* Takes a reference to each input, and gives it up after the input's last use. With WK_BAD_VALUE, `fault`
 * says which check failed; its tag is -1 unless function/faults.h has a text for it. */
wk_status wk_function_call(wk_function *function, void *const *inputs, void **outputs, wk_fault *fault,
                           wk_error *error);

#endif
