/* Doing again, as one program, what a thread once did on the device.
 *
 * A tape notes the thread's calls, uploads and reads, wherever barriers fall between them. It names memory by
 * regions, numbered in the order of their first use, so the tapes of two steps can be compared. A plan is a
 * tape's program, with the ways to its inputs and outputs. */
#ifndef WK_REPLAY_REPLAY_H
#define WK_REPLAY_REPLAY_H

#include "trace/trace.h"

/* Tapes */

typedef enum {
    WK_REGION_GIVEN,    /* the bytes under some overlapping tensors that the tape was told of */
    WK_REGION_FRESH,    /* a storage that was made meanwhile */
    WK_REGION_UPLOADED, /* the same, with contents from the host */
} wk_region_kind;

typedef struct {
    wk_region_kind kind;
    int64_t bytes;
    int first, count; /* if given: its tensors, in the tape's order; the first starts where it does */
    int dtype;        /* -1 until it is used */
    wk_precision precision;
    bool is_written;
    struct wk_value *contents; /* if uploaded */
    wk_window upload;
} wk_region;

/* An operand or a write. */
typedef struct {
    int region;       /* -1 for a number, or a window without elements */
    int number;       /* -1 for a window */
    int output;       /* of a write */
    wk_window window; /* its address counts from the region's start */
} wk_place_on_tape;

typedef struct {
    int entry;
    wk_operand_kind kind;
    wk_dtype dtype;
    int64_t bits; /* of an offset: how far the generator has moved on the tape */
    double unrounded, low, high;
} wk_number_on_tape;

typedef enum { WK_ENTRY_CALL, WK_ENTRY_UPLOAD, WK_ENTRY_READ } wk_entry_kind;

typedef struct {
    wk_entry_kind kind;
    uint64_t digest; /* of all but its numbers and contents */
    wk_fragment *fragment;
    wk_place_on_tape *places; /* the operands, then the writes; one unless it is a call */
    int write_count;
    const void *contents; /* row-major for a read, and NULL for a long one */
    size_t bytes;
} wk_entry;

typedef struct {
    wk_address start, end;
    int tensor; /* its number in the list that the tape was given */
    wk_window window;
    int region; /* -1 until it is used */
} wk_given_tensor;

typedef struct {
    wk_given_tensor *tensors; /* those with elements, by address */
    wk_region *regions;
    wk_entry *entries;
    wk_number_on_tape *numbers;
    int tensor_count, region_count, entry_count, number_count;
    int64_t random_count;
    const char *problem; /* why it has ended early and can have no plan, or NULL */
} wk_tape;

/* Starts to note what this thread does. It may use only these tensors, and those that it makes. NULL when out
 * of memory. */
wk_tape *wk_tape_start(const wk_window *tensors, int count);
bool wk_tape_is_running(void);
/* On the thread that started it. */
void wk_tape_stop(wk_tape *tape);
void wk_tape_free(wk_tape *tape);
/* Where a window with elements lies; false if the tape knows nothing of it. */
bool wk_tape_locate(wk_tape *tape, const wk_window *window, wk_place_on_tape *place);

/* Plans */

/* A run gets the addresses of a list of tensors, which starts as the tape's did, and a list of numbers. Each
 * item here is an index into one of those, or -1. */
typedef struct {
    const int *sources;   /* by region: for an uploaded one, a tensor like it; else it keeps its contents */
    const int *results;   /* by region: for one that is not given, a tensor whose storage is to get it */
    const int *copies;    /* by entry: for a read, a row-major tensor to get it; else it must be as it was */
    const int *variables; /* by number; else it keeps its value */
} wk_wiring;

typedef struct wk_plan wk_plan;

wk_status wk_plan_new(const wk_tape *tape, const wk_wiring *wiring, wk_plan **result, wk_trace_error *error);
void wk_plan_free(wk_plan *plan);

/* Runs what this thread has pending, which may fail. Then runs the plan, unless the storages are not as it
 * needs them, a read or a check comes out otherwise, or memory is short: in those cases it changes nothing.
 */
wk_status wk_plan_run(const wk_plan *plan, const wk_address *tensors, const int64_t *numbers, bool *has_run,
                      wk_trace_error *error);

#endif
