/* The driver's stream capture and graphs. A graph is a list of work in the order of its capture, so branches
 * that were captured from several streams do not run in any other order. */
#include <stdlib.h>
#include <string.h>

#include "mock.h"

enum { MODE_GLOBAL, MODE_THREAD_LOCAL, MODE_RELAXED };
enum { NOT_CAPTURING, CAPTURING, INVALIDATED };

struct graph {
    work *first, *last;
    context *owner;
    /* Of its capture. */
    uint64_t id;
    stream *origin;
    const void *thread;
    int mode;
    bool invalid;
};

static _Thread_local int thread_mode;

uint64_t capture_id(const graph *capture) { return capture ? capture->id : 0; }

graph *find_capture(uint64_t id) {
    for (stream *queue = streams; queue; queue = queue->next)
        if (capture_id(queue->capture) == id) return queue->capture;
    return NULL;
}

int break_capture(graph *capture, int status, const char *what) {
    if (capture) capture->invalid = true;
    return fail(status, "%s during a capture", what);
}

int check_unsafe_call(const char *call) {
    for (stream *queue = streams; queue && thread_mode != MODE_RELAXED; queue = queue->next) {
        graph *capture = queue->capture;
        if (capture &&
            (capture->thread == &this_thread ? capture->mode != MODE_RELAXED
                                             : capture->mode == MODE_GLOBAL && thread_mode == MODE_GLOBAL))
            return break_capture(capture, STREAM_CAPTURE_UNSUPPORTED, call);
    }
    return SUCCESS;
}

int check_legacy_stream(const stream *queue, bool invalidate) {
    for (stream *other = streams; other && queue == queue->owner->legacy; other = other->next)
        if (other->capture && other->blocking && other->owner == queue->owner)
            return break_capture(invalidate ? other->capture : NULL, STREAM_CAPTURE_IMPLICIT,
                                 "a use of the legacy stream");
    return SUCCESS;
}

static void add_node(graph *to, work *item) {
    item->next = NULL;
    *(to->first ? &to->last->next : &to->first) = item;
    to->last = item;
}

static work *duplicate(const work *item) { return memcpy(zeroed(item->size), item, item->size); }

static void free_graph(graph *old) {
    for (work *item = old->first, *next; item; item = next) {
        next = item->next;
        free(item);
    }
    free(old);
}

int capture_work(stream *queue, work *item) {
    add_node(queue->capture, item);
    queue->captured++;
    return queue->capture->invalid ? STREAM_CAPTURE_INVALIDATED : SUCCESS;
}

static int check_mode(int mode) {
    return mode >= MODE_GLOBAL && mode <= MODE_RELAXED ? SUCCESS : fail(INVALID_VALUE, "no mode %d", mode);
}

int cuThreadExchangeStreamCaptureMode(int *mode) {
    ENTER(RELEASES);
    TRY(check_mode(*mode));
    int previous = thread_mode;
    thread_mode = *mode;
    *mode = previous;
    return SUCCESS;
}

int cuStreamBeginCapture_v2(stream *handle, int mode) {
    static uint64_t captures;
    ENTER(CONTEXT);
    stream *queue;
    TRY(find_stream(handle, &queue));
    TRY(check_mode(mode));
    if (queue != handle) return fail(STREAM_CAPTURE_UNSUPPORTED, "the legacy stream cannot be captured");
    if (queue->capture) return fail(ILLEGAL_STATE, "the stream is already capturing");
    queue->capture = zeroed(sizeof(graph));
    *queue->capture = (graph){NULL, NULL, queue->owner, ++captures, queue, &this_thread, mode, false};
    return SUCCESS;
}

int cuStreamEndCapture(stream *handle, graph **out) {
    ENTER(CONTEXT | RELEASES);
    stream *queue;
    TRY(find_stream(handle, &queue));
    graph *capture = queue->capture;
    *out = NULL;
    if (!capture) return fail(ILLEGAL_STATE, "the stream is not capturing");
    if (capture->origin != queue) return break_capture(capture, STREAM_CAPTURE_UNMATCHED, __func__);
    if (capture->mode != MODE_RELAXED && capture->thread != &this_thread)
        return fail(STREAM_CAPTURE_WRONG_THREAD, "another thread began the capture");
    int status = capture->invalid ? STREAM_CAPTURE_INVALIDATED : SUCCESS;
    for (stream *other = streams; other; other = other->next) {
        if (other->capture != capture) continue;
        if (!status && other != queue && other->joined < other->captured)
            status = fail(STREAM_CAPTURE_UNJOINED, "a stream of the capture was not joined");
        other->capture = NULL;
        other->captured = other->joined = 0;
    }
    if (status) free_graph(capture);
    if (!status) add_handle(*out = capture, GRAPH);
    return status;
}

int cuStreamIsCapturing(stream *handle, int *status) {
    ENTER(CONTEXT);
    stream *queue;
    TRY(find_stream(handle, &queue));
    TRY(check_legacy_stream(queue, false));
    *status = !queue->capture ? NOT_CAPTURING : queue->capture->invalid ? INVALIDATED : CAPTURING;
    return SUCCESS;
}

int cuGraphGetNodes(graph *source, void **nodes, size_t *count) {
    ENTER(0);
    TRY(check_handle(source, GRAPH));
    if (nodes) return fail(NOT_SUPPORTED, "the mock only counts a graph's nodes");
    *count = 0;
    for (const work *item = source->first; item; item = item->next) ++*count;
    return SUCCESS;
}

/* The flags concern priorities and nodes that allocate, which the mock does not have. */
int cuGraphInstantiateWithFlags(graph **out, graph *source,
                                unsigned long long flags __attribute__((unused))) {
    ENTER(CONTEXT);
    TRY(check_handle(source, GRAPH));
    add_handle(*out = zeroed(sizeof(graph)), EXECUTABLE);
    (*out)->owner = source->owner;
    for (const work *item = source->first; item; item = item->next) add_node(*out, duplicate(item));
    return SUCCESS;
}

int cuGraphLaunch(graph *executable, stream *handle) {
    ENTER(CONTEXT);
    stream *queue;
    TRY(check_handle(executable, EXECUTABLE));
    TRY(find_stream(handle, &queue));
    if (queue->owner != executable->owner) return fail(INVALID_VALUE, "the graph is another context's");
    if (queue->capture) return break_capture(queue->capture, STREAM_CAPTURE_UNSUPPORTED, __func__);
    for (const work *item = executable->first; item; item = item->next) TRY(submit(queue, duplicate(item)));
    counts.graph_launches++;
    counts.last_stream = handle;
    return SUCCESS;
}

static int destroy(graph *old, handle_kind kind) {
    TRY(check_handle(old, kind));
    remove_handle(old, kind);
    free_graph(old);
    return SUCCESS;
}

int cuGraphDestroy(graph *source) {
    ENTER(RELEASES);
    return destroy(source, GRAPH);
}

int cuGraphExecDestroy(graph *executable) {
    ENTER(RELEASES);
    return destroy(executable, EXECUTABLE);
}
