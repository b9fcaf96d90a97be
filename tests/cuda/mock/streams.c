/* The driver's streams and events. Work runs as late as the reference allows, only once something waits for
 * it, so a missing wait reads stale data. Work that is polled is not ready the first time, and is the second.
 */
#include <stdlib.h>

#include "mock.h"

enum { STREAM_LEGACY = 1, STREAM_NON_BLOCKING = 1 };

stream *streams;
_Thread_local char this_thread;

/* The moment when a stream has done `count` items. */
typedef struct {
    stream *queue;
    uint64_t count;
} moment;

struct event {
    context *owner;
    moment at;
    uint64_t capture; /* The id of the capture that it was last recorded in, or 0. */
};

void *new_work(size_t size, int (*run)(work *self, context *owner)) {
    work *item = zeroed(size);
    *item = (work){NULL, size, run};
    return item;
}

stream *new_stream(context *owner, bool blocking) {
    stream *queue = zeroed(sizeof *queue);
    *queue = (stream){streams, owner, .blocking = blocking};
    return streams = queue;
}

int find_stream(stream *handle, stream **found) {
    *found = (uintptr_t)handle <= STREAM_LEGACY ? current_context()->legacy : handle;
    if (*found != handle) return SUCCESS;
    TRY(check_handle(handle, STREAM));
    if (in_runtime || handle->owner == current_context()) return SUCCESS;
    return fail(INVALID_HANDLE, "the stream is another context's");
}

static void run_until(moment goal) {
    stream *queue = goal.queue;
    /* A host function's garbage collection may free memory, and so come back here. */
    while (queue && queue->done < goal.count && queue->runner != &this_thread) {
        if (queue->runner) {
            wait_for_other_threads();
            continue;
        }
        work *item = queue->first;
        queue->first = item->next;
        queue->runner = &this_thread;
        int status = queue->owner->sticky ? SUCCESS : item->run(item, queue->owner);
        if (status) poison(queue->owner, status);
        free(item);
        queue->runner = NULL;
        queue->done++;
        wake_other_threads();
    }
}

static void append(stream *queue, work *item) {
    item->next = NULL;
    *(queue->first ? &queue->last->next : &queue->first) = item;
    queue->last = item;
    queue->queued++;
}

typedef struct {
    work head;
    moment goal;
} dependency;

static int run_dependency(work *self, context *owner __attribute__((unused))) {
    run_until(((dependency *)self)->goal);
    return SUCCESS;
}

static void wait_for(stream *queue, moment goal) {
    if (!goal.queue || goal.queue == queue || goal.queue->done >= goal.count) return;
    dependency *item = new_work(sizeof *item, run_dependency);
    item->goal = goal;
    append(queue, &item->head);
}

/* The legacy stream and the blocking streams of its context wait for each other. */
static int order_with_legacy_stream(stream *queue) {
    TRY(check_legacy_stream(queue, true));
    stream *legacy = queue->owner->legacy;
    if (queue->blocking) wait_for(queue, (moment){legacy, legacy->queued});
    for (stream *other = streams; other && queue == legacy; other = other->next)
        if (other->blocking && other->owner == queue->owner) wait_for(queue, (moment){other, other->queued});
    return SUCCESS;
}

int submit(stream *queue, work *item) {
    if (queue->capture) return capture_work(queue, item);
    int status = order_with_legacy_stream(queue);
    if (status) free(item);
    if (!status) append(queue, item);
    return status;
}

int finish_stream(stream *queue) {
    if (queue->capture)
        return break_capture(queue->capture, STREAM_CAPTURE_UNSUPPORTED, "a wait for the stream");
    if (queue == queue->owner->legacy) TRY(order_with_legacy_stream(queue));
    run_until((moment){queue, queue->queued});
    return check_health(queue->owner);
}

int finish_context(context *owner) {
    for (stream *queue = streams; queue; queue = queue->next)
        if (queue->owner == owner) run_until((moment){queue, queue->queued});
    return check_health(owner);
}

static int poll_until(moment goal) {
    if (!goal.queue) return SUCCESS;
    if (goal.queue->done < goal.count && goal.queue->asked < goal.count) {
        goal.queue->asked = goal.count;
        return NOT_READY;
    }
    run_until(goal);
    return check_health(goal.queue->owner);
}

int cuCtxSynchronize(void) {
    ENTER(CONTEXT | UNSAFE);
    for (stream *queue = streams; queue; queue = queue->next)
        if (queue->capture && queue->owner == current_context())
            return break_capture(queue->capture, STREAM_CAPTURE_UNSUPPORTED, __func__);
    counts.synchronizations++;
    return finish_context(current_context());
}

int cuStreamCreateWithPriority(stream **out, unsigned flags, int priority) {
    ENTER(CONTEXT);
    if (flags > STREAM_NON_BLOCKING) return fail(INVALID_VALUE, "unknown flags %#x", flags);
    add_handle(*out = new_stream(current_context(), !flags), STREAM);
    (*out)->priority = priority;
    return SUCCESS;
}

EXPORT int cuStreamCreate(stream **out, unsigned flags) { return cuStreamCreateWithPriority(out, flags, 0); }

/* Its work still runs, so its record stays. */
int cuStreamDestroy_v2(stream *handle) {
    ENTER(CONTEXT | RELEASES);
    TRY(check_handle(handle, STREAM));
    remove_handle(handle, STREAM);
    return SUCCESS;
}

int cuStreamSynchronize(stream *handle) {
    ENTER(CONTEXT | UNSAFE);
    stream *queue;
    TRY(find_stream(handle, &queue));
    counts.synchronizations++;
    return finish_stream(queue);
}

int cuStreamQuery(stream *handle) {
    ENTER(CONTEXT | UNSAFE);
    stream *queue;
    TRY(find_stream(handle, &queue));
    if (queue->capture) return break_capture(queue->capture, STREAM_CAPTURE_UNSUPPORTED, __func__);
    return poll_until((moment){queue, queue->queued});
}

int cuEventCreate(event **out, unsigned flags) {
    ENTER(CONTEXT);
    if (flags > 7) return fail(INVALID_VALUE, "unknown flags %#x", flags);
    add_handle(*out = zeroed(sizeof **out), EVENT);
    (*out)->owner = current_context();
    return SUCCESS;
}

int cuEventDestroy_v2(event *mark) {
    ENTER(RELEASES);
    TRY(check_handle(mark, EVENT));
    remove_handle(mark, EVENT);
    free(mark);
    return SUCCESS;
}

int cuEventRecord(event *mark, stream *handle) {
    ENTER(CONTEXT);
    stream *queue;
    TRY(check_handle(mark, EVENT));
    TRY(find_stream(handle, &queue));
    if (mark->owner != queue->owner) return fail(INVALID_HANDLE, "the event is another context's");
    if (!queue->capture) TRY(order_with_legacy_stream(queue));
    mark->capture = capture_id(queue->capture);
    mark->at = (moment){queue, queue->capture ? queue->captured : queue->queued};
    return SUCCESS;
}

static int check_uncaptured(const event *mark) {
    TRY(check_handle(mark, EVENT));
    return mark->capture ? break_capture(find_capture(mark->capture), CAPTURED_EVENT, "a wait for an event")
                         : 0;
}

int cuEventQuery(event *mark) {
    ENTER(UNSAFE);
    TRY(check_uncaptured(mark));
    return poll_until(mark->at);
}

int cuEventSynchronize(event *mark) {
    ENTER(UNSAFE);
    TRY(check_uncaptured(mark));
    counts.synchronizations++;
    context *owner = mark->owner;
    run_until(mark->at);
    return check_health(owner);
}

/* Waiting for an event of a capture draws the stream into that capture. */
int cuStreamWaitEvent(stream *handle, event *mark, unsigned flags) {
    ENTER(CONTEXT);
    stream *queue;
    TRY(check_handle(mark, EVENT));
    TRY(find_stream(handle, &queue));
    if (flags) return fail(NOT_SUPPORTED, "the mock has no external events");
    if (!mark->capture) {
        if (queue->capture && mark->at.queue)
            return break_capture(queue->capture, STREAM_CAPTURE_ISOLATION, "a wait for uncaptured work");
        wait_for(queue, mark->at);
        return SUCCESS;
    }
    graph *capture = find_capture(mark->capture);
    if (!capture) return fail(INVALID_VALUE, "the event's capture has ended");
    if (queue == queue->owner->legacy) return break_capture(capture, STREAM_CAPTURE_IMPLICIT, __func__);
    if (queue->capture && queue->capture != capture)
        return break_capture(capture, STREAM_CAPTURE_MERGE, __func__);
    queue->capture = capture;
    if (mark->at.queue != queue && mark->at.queue->joined < mark->at.count)
        mark->at.queue->joined = mark->at.count;
    return SUCCESS;
}

typedef struct {
    work head;
    void (*function)(void *);
    void *argument;
} host_call;

static int run_host_call(work *self, context *owner __attribute__((unused))) {
    const host_call *call = (const host_call *)self;
    bool was_in_runtime = in_runtime;
    in_runtime = false;
    unlock(NULL); /* The function takes Python's lock, whose holder may be about to call the driver. */
    call->function(call->argument);
    lock();
    in_runtime = was_in_runtime;
    return SUCCESS;
}

/* These two stand for the launch of one of PyTorch's kernels. They count nothing and need no context. */

/* Runs the stream's work, so that the caller can do the next piece itself. Gives -1 if it is capturing. */
EXPORT int mock_catch_up(int device, stream *handle) {
    LOCK;
    stream *queue = handle ? handle : contexts[device].legacy;
    return !queue ? SUCCESS : queue->capture ? -1 : finish_stream(queue);
}

EXPORT int mock_capture_call(stream *queue, void (*function)(void *), void *argument) {
    LOCK;
    host_call *call = new_work(sizeof *call, run_host_call);
    *call = (host_call){call->head, function, argument};
    return submit(queue, &call->head);
}
