/* What the files of a function share: its steps, and the variants of its segments. */
#ifndef WK_FUNCTION_SEGMENT_H
#define WK_FUNCTION_SEGMENT_H

#include "compiler/cache.h"
#include "function/function.h"

typedef struct {
    int count;
    const int64_t *items;
} wk_list;

typedef struct {
    unsigned flags;
    uint8_t precision;
    bool is_written, is_lasting;
    wk_list layout;
} wk_parameter;

typedef struct {
    int kind, source, result_count;
    wk_list operands;
} wk_segment_call;

/* A call that pins a size has a symbolic graph for each value of it, so the oldest ones go. */
#define WK_MOST_LOWERINGS 32

/* The newest first. WK_LOCK_PROGRAMS guards them. */
typedef struct {
    wk_symbolic_graph *graphs[WK_MOST_LOWERINGS];
} wk_lowerings;

typedef struct wk_variant wk_variant;

typedef struct {
    const wk_function_host *host;
    void *lowerer, *copier, *observer, *weights, *delegate;
    wk_precision precision;
    int parameter_count, kind_count, call_count, result_count, term_count, most_operands;
    wk_parameter *parameters;
    wk_segment_call *calls;
    const int64_t *results; /* two words each */
    wk_list writes;         /* likewise */
    wk_lowerings *lowerings;

    int64_t serial;
    struct wk_pattern *_Atomic patterns;
    wk_variant *last; /* tried first, and kept whatever the cache drops; WK_LOCK_PROGRAMS guards it */
} wk_segment;

typedef struct {
    wk_list reads;
    int result_count;
    void *callee;
    wk_segment *segment; /* if there is no callee */
} wk_function_step;

struct wk_function {
    wk_arena arena;
    const wk_function_host *host;
    void **objects;
    int object_count, input_count, slot_count, step_count, most_reads;
    bool has_lasting_objects;
    wk_function_step *steps;
    wk_list outputs;
    int *last_steps; /* for each slot, the last step that needs it */
    size_t segment_room;
    void *_Atomic spare; /* the memory that a call works in, unless one is under way */
};

/* A segment for one set of sizes. */
struct wk_variant {
    wk_cached cached; /* its program is NULL if it has a callee or makes no tensor */
    const wk_function_host *host;
    void *callee;
    size_t callee_bytes;
    wk_number_range *limits; /* by parameter */
    wk_segment_term *results;
    void **extras;
    int extra_count, tensor_count;
    int key_length;
    int64_t *key;
    wk_variant *next_retired;
};

/* One call of a segment. */
typedef struct {
    wk_segment *segment;
    void **arguments;
    wk_host_value *values;
    int threads;
    bool writes_in_place; /* no written tensor overlaps another */
} wk_segment_arguments;

/* The inputs beyond the arguments: one for each call, and the two that calls share. */
static inline int wk_segment_most_extras(const wk_segment *segment) { return segment->call_count + 2; }

/* specialize.c: fills all of a zeroed variant but its key. On failure it holds what is to be released. */
wk_status wk_specialize(const wk_segment_arguments *given, wk_variant *variant, wk_error *error);

/* variants.c: gives a reference. `words` has room for wk_variant_key_words of them. */
wk_status wk_variant_get(const wk_segment_arguments *given, int64_t *words, wk_variant **variant,
                         wk_error *error);
size_t wk_variant_key_words(const wk_segment *segment);
void wk_segment_forget_variants(wk_segment *segment);

/* segment.c: `room` has wk_segment_room bytes. `results` arrives holding NULLs. */
size_t wk_segment_room(const wk_segment *segment);
wk_status wk_segment_run(wk_segment *segment, void **arguments, void **results, void *room, wk_fault *fault,
                         wk_error *error);

#endif
