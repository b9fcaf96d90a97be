/* Looking into the device from outside: the programs that it runs, and the work that it has pending. */
#ifndef WK_TRACE_INSPECT_H
#define WK_TRACE_INSPECT_H

#include "trace/trace.h"

/* watch.c */

typedef struct {
    wk_dtype dtype;
    wk_shape shape;
} wk_input_type;

typedef struct {
    bool has_run; /* a batch of as many ops, wired alike, was compiled before */
    int input;    /* the first whose type differs from that batch's, or -1 */
    wk_input_type before, after;
} wk_change;

typedef struct {
    uint64_t key; /* the same for each run of one program */
    int record_count, input_count, output_count;
    bool is_first; /* of the programs that one call into the device has run */
    bool compiled; /* rather than found in a cache */
    int64_t compile_ns, execute_ns;
    wk_change change; /* if it was compiled */
} wk_program_report;

/* From now on `watcher`, unless NULL, hears of each program that a barrier has run: on the barrier's thread,
 * once that has left the device and resumed the host. */
void wk_trace_watch(void (*watcher)(const wk_program_report *report));
bool wk_trace_is_watched(void);

/* The number that this thread's later records give their nodes, as wk_node's `source`. */
void wk_trace_set_source(int source);

/* capture.c */

/* What captures call the fragment's records; false when out of memory. */
bool wk_fragment_set_name(wk_fragment *fragment, const char *name);

typedef struct {
    int64_t serial; /* positive, and never another's */
    bool is_pending, is_orphan;
} wk_storage_facts;

wk_status wk_trace_describe(wk_address address, wk_storage_facts *facts, wk_trace_error *error);

/* Holders that are no storage. */
enum { WK_HELD_BY_NONE = 0, WK_HELD_BY_GENERATOR = -1 };

typedef struct {
    struct wk_value *value;
    int64_t holder; /* the serial of the first storage that held it */
} wk_captured_input;

typedef struct {
    const char *name;
    int operand_count, output_count;
    wk_id *ids; /* the operands, then the outputs */
} wk_captured_record;

typedef struct {
    wk_arena arena;
    wk_captured_input *inputs; /* as the graph's */
    wk_captured_record *records;
    int input_count, record_count;
} wk_capture;

/* Builds, in an empty graph, what the windows have pending, with one output for each; nothing runs. With no
 * `windows` it takes all that is pending. Free the capture even on failure. */
wk_status wk_trace_capture(const wk_window *windows, int count, wk_graph *graph, wk_capture *capture,
                           wk_trace_error *error);
/* Gives a window of the input's dtype and shape its value. */
wk_status wk_capture_read(const wk_captured_input *input, const wk_window *window, wk_trace_error *error);
void wk_capture_free(wk_capture *capture);

#endif
