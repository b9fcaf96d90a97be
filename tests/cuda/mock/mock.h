/* A stand-in for two NVIDIA GPUs: the driver's API, the part of the runtime's that PyTorch uses, and an
 * interpreter of PTX. It follows NVIDIA's references, and what they leave undefined is an error here.
 *
 * It does not model time, caches, the limits on registers, ptxas's optimizer, peer access, managed memory or
 * contexts other than the primary ones. This header holds what its files share. */
#ifndef MOCK_H
#define MOCK_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))
#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))
#define TRY(call)                                                                                            \
    do {                                                                                                     \
        int status_ = (call);                                                                                \
        if (status_) return status_;                                                                         \
    } while (0)

/* CUresult. The runtime's cudaError_t gives the same numbers to these. */
#define ERRORS(X)                                                                                            \
    X(INVALID_VALUE, 1, "invalid argument")                                                                  \
    X(OUT_OF_MEMORY, 2, "out of memory")                                                                     \
    X(NOT_INITIALIZED, 3, "initialization error")                                                            \
    X(INVALID_DEVICE, 101, "invalid device ordinal")                                                         \
    X(INVALID_CONTEXT, 201, "invalid device context")                                                        \
    X(INVALID_PTX, 218, "a PTX JIT compilation failed")                                                      \
    X(UNSUPPORTED_PTX_VERSION, 222, "the provided PTX was compiled with an unsupported toolchain")           \
    X(INVALID_HANDLE, 400, "invalid resource handle")                                                        \
    X(ILLEGAL_STATE, 401, "the operation cannot be performed in the present state")                          \
    X(NOT_FOUND, 500, "named symbol not found")                                                              \
    X(NOT_READY, 600, "device not ready")                                                                    \
    X(ILLEGAL_ADDRESS, 700, "an illegal memory access was encountered")                                      \
    X(LAUNCH_TIMEOUT, 702, "the launch timed out and was terminated")                                        \
    X(ASSERT, 710, "device-side assert triggered")                                                           \
    X(MISALIGNED_ADDRESS, 716, "misaligned address")                                                         \
    X(LAUNCH_FAILED, 719, "unspecified launch failure")                                                      \
    X(NOT_SUPPORTED, 801, "operation not supported")                                                         \
    X(STREAM_CAPTURE_UNSUPPORTED, 900, "operation not permitted when stream is capturing")                   \
    X(STREAM_CAPTURE_INVALIDATED, 901, "operation failed due to a previous error during capture")            \
    X(STREAM_CAPTURE_MERGE, 902, "operation would result in a merge of separate capture sequences")          \
    X(STREAM_CAPTURE_UNMATCHED, 903, "capture was not ended in the same stream as it began")                 \
    X(STREAM_CAPTURE_UNJOINED, 904, "capturing stream has unjoined work")                                    \
    X(STREAM_CAPTURE_ISOLATION, 905, "dependency created on uncaptured work in another stream")              \
    X(STREAM_CAPTURE_IMPLICIT, 906, "operation would make the legacy stream depend on a capturing stream")   \
    X(CAPTURED_EVENT, 907, "operation not permitted on an event last recorded in a capturing stream")        \
    X(STREAM_CAPTURE_WRONG_THREAD, 908, "attempt to terminate a thread-local capture from another thread")
#define AS_ENUM(name, number, text) name = (number),
enum { SUCCESS, ERRORS(AS_ENUM) };

/* context.c */

enum { DEVICES = 2, DRIVER_VERSION = 13000, CAPABILITY = 80, MESSAGE_BYTES = 512 };
#define DEVICE_BYTES ((size_t)16 << 30)

typedef struct context {
    bool retained;
    int sticky; /* The error of a kernel, which every later call returns. */
    char cause[MESSAGE_BYTES];
    size_t allocated;
    struct stream *legacy;
} context;
extern context contexts[DEVICES];
context *current_context(void);

typedef struct {
    int64_t modules, unloads, kernels, launches, graph_launches, synchronizations, allocations, calls;
    void *last_stream;
} statistics;
extern statistics counts;

extern char last_failure[MESSAGE_BYTES];
int fail(int status, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* Makes `status`, with the last failure's message, the context's sticky error. */
void poison(context *owner, int status);
int check_health(const context *owner);
/* calloc, for the mock's own records. */
void *zeroed(size_t bytes);

typedef enum { MODULE, FUNCTION, STREAM, EVENT, GRAPH, EXECUTABLE } handle_kind;
void add_handle(void *handle, handle_kind kind);
void remove_handle(void *handle, handle_kind kind);
int check_handle(const void *handle, handle_kind kind);

/* One lock guards everything. It is released while a host function runs. */
int lock(void);
void unlock(const int *unused);
void wait_for_other_threads(void);
void wake_other_threads(void);
#define LOCK __attribute__((cleanup(unlock))) const int locked = lock()

enum {
    CONTEXT = 1,  /* Needs a current context without a sticky error. */
    UNSAFE = 2,   /* Is "potentially unsafe" during a capture. */
    RELEASES = 4, /* Gives something back, so is never made to run out of memory. */
};
/* Whether the present call came through the runtime's API. */
extern _Thread_local bool in_runtime;
int enter(const char *call, int traits);
#define ENTER(traits)                                                                                        \
    LOCK;                                                                                                    \
    TRY(enter(__func__, traits))

/* memory.c */

typedef struct {
    uint64_t address;
    size_t size;
    char *bytes;
    context *owner;
    bool on_host, mapped, of_module;
    struct history *history; /* For races.c; reserved at a kernel's first access. */
} allocation;
allocation *allocate(context *owner, size_t size, bool on_host);
void release(allocation *block);
/* The allocation that holds all of these bytes, or NULL. */
allocation *find_allocation(uint64_t address, size_t size);

/* streams.c */

/* An entry of a queue or a graph. It is the head of a larger record, which is copied as plain bytes. */
typedef struct work {
    struct work *next;
    size_t size;
    int (*run)(struct work *self, context *owner);
} work;
void *new_work(size_t size, int (*run)(work *self, context *owner));

typedef struct stream {
    struct stream *next;
    context *owner;
    bool blocking;
    int priority;
    work *first, *last;
    uint64_t queued, done, asked;
    const void *runner; /* The thread that is running its work. */
    struct graph *capture;
    uint64_t captured, joined;
} stream;
extern stream *streams;
/* Its address identifies a thread. */
extern _Thread_local char this_thread;

stream *new_stream(context *owner, bool blocking);
int find_stream(stream *handle, stream **found);
/* Queues or captures `item`, which it owns from then on. */
int submit(stream *queue, work *item);
int finish_stream(stream *queue);
int finish_context(context *owner);

/* graphs.c */

int capture_work(stream *queue, work *item);
/* Fails, and invalidates the capture. */
int break_capture(struct graph *capture, int status, const char *what);
int check_unsafe_call(const char *call);
int check_legacy_stream(const stream *queue, bool invalidate);
uint64_t capture_id(const struct graph *capture);
struct graph *find_capture(uint64_t id);

/* The driver's calls that other files of the mock make. */

EXPORT int cuInit(unsigned flags);
EXPORT int cuDriverGetVersion(int *version);
EXPORT int cuGetErrorName(int status, const char **name);
EXPORT int cuGetErrorString(int status, const char **text);
EXPORT int cuDeviceGetAttribute(int *value, int attribute, int device);
EXPORT int cuDevicePrimaryCtxRetain(context **out, int device);
EXPORT int cuCtxSetCurrent(context *next);
EXPORT int cuCtxSynchronize(void);
EXPORT int cuMemAlloc_v2(uint64_t *address, size_t size);
EXPORT int cuMemFree_v2(uint64_t address);
EXPORT int cuMemGetInfo_v2(size_t *available, size_t *total);
EXPORT int cuMemHostAlloc(void **pointer, size_t size, unsigned flags);
EXPORT int cuMemFreeHost(void *pointer);
EXPORT int cuMemcpy(uint64_t to, uint64_t from, size_t size);
EXPORT int cuMemcpyAsync(uint64_t to, uint64_t from, size_t size, stream *handle);
EXPORT int cuMemsetD8Async(uint64_t to, unsigned char value, size_t size, stream *handle);
EXPORT int cuStreamCreateWithPriority(stream **out, unsigned flags, int priority);
EXPORT int cuStreamDestroy_v2(stream *handle);
EXPORT int cuStreamSynchronize(stream *handle);
EXPORT int cuStreamQuery(stream *handle);
typedef struct event event;
EXPORT int cuStreamWaitEvent(stream *handle, event *mark, unsigned flags);
EXPORT int cuEventCreate(event **out, unsigned flags);
EXPORT int cuEventDestroy_v2(event *mark);
EXPORT int cuEventRecord(event *mark, stream *handle);
EXPORT int cuEventQuery(event *mark);
EXPORT int cuEventSynchronize(event *mark);
typedef struct graph graph;
EXPORT int cuThreadExchangeStreamCaptureMode(int *mode);
EXPORT int cuStreamBeginCapture_v2(stream *handle, int mode);
EXPORT int cuStreamEndCapture(stream *handle, graph **out);
EXPORT int cuStreamIsCapturing(stream *handle, int *status);
EXPORT int cuGraphGetNodes(graph *source, void **nodes, size_t *count);
EXPORT int cuGraphInstantiateWithFlags(graph **out, graph *source, unsigned long long flags);
EXPORT int cuGraphLaunch(graph *executable, stream *handle);
EXPORT int cuGraphDestroy(graph *source);
EXPORT int cuGraphExecDestroy(graph *executable);

#endif
