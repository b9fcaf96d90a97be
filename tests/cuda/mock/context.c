/* The driver's devices, contexts, handles and errors, and the checks that every call starts with.
 * Device 0 has few multiprocessors, so that small tensors fill it, and device 1 has an A100's. */
#include <pthread.h>
#include <search.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "mock.h"

context contexts[DEVICES];
statistics counts;
char last_failure[MESSAGE_BYTES];
_Thread_local bool in_runtime;

static pthread_mutex_t mutex = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static pthread_cond_t progress = PTHREAD_COND_INITIALIZER;
static bool initialized;
static int64_t failing_call;
static void *handles[EXECUTABLE + 1];
static _Thread_local context *stack[64];
static _Thread_local int depth;

int lock(void) { return pthread_mutex_lock(&mutex); }
void unlock(const int *unused __attribute__((unused))) { pthread_mutex_unlock(&mutex); }
void wait_for_other_threads(void) { pthread_cond_wait(&progress, &mutex); }
void wake_other_threads(void) { pthread_cond_broadcast(&progress); }

void *zeroed(size_t bytes) {
    void *record = calloc(1, bytes);
    if (!record) abort();
    return record;
}

int fail(int status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(last_failure, sizeof last_failure, format, arguments);
    va_end(arguments);
    return status;
}

void poison(context *owner, int status) {
    if (owner->sticky) return;
    owner->sticky = status;
    memcpy(owner->cause, last_failure, sizeof last_failure);
    fprintf(stderr, "mock CUDA: %s\n", owner->cause);
}

int check_health(const context *owner) { return owner->sticky ? fail(owner->sticky, "%s", owner->cause) : 0; }

static int compare_addresses(const void *a, const void *b) {
    return ((uintptr_t)a > (uintptr_t)b) - ((uintptr_t)a < (uintptr_t)b);
}

void add_handle(void *handle, handle_kind kind) { tsearch(handle, &handles[kind], compare_addresses); }
void remove_handle(void *handle, handle_kind kind) { tdelete(handle, &handles[kind], compare_addresses); }

int check_handle(const void *handle, handle_kind kind) {
    static const char *const names[] = {"module", "function", "stream", "event", "graph", "executable graph"};
    if (tfind(handle, &handles[kind], compare_addresses)) return SUCCESS;
    return fail(INVALID_HANDLE, "%p is not a live %s", handle, names[kind]);
}

context *current_context(void) { return depth ? stack[depth - 1] : NULL; }

static int count_call(const char *call, int traits) {
    if (in_runtime || traits & RELEASES) return SUCCESS;
    counts.calls++;
    return counts.calls == failing_call ? fail(OUT_OF_MEMORY, "%s was made to fail", call) : SUCCESS;
}

int enter(const char *call, int traits) {
    if (!initialized) return fail(NOT_INITIALIZED, "%s before cuInit", call);
    TRY(count_call(call, traits));
    if (traits & CONTEXT && !depth) return fail(INVALID_CONTEXT, "%s without a current context", call);
    if (traits & CONTEXT) TRY(check_health(current_context()));
    return traits & UNSAFE ? check_unsafe_call(call) : SUCCESS;
}

int cuInit(unsigned flags) {
    LOCK;
    TRY(count_call(__func__, 0));
    if (flags) return fail(INVALID_VALUE, "cuInit's flags must be 0");
    initialized = true;
    return SUCCESS;
}

int cuDriverGetVersion(int *version) {
    *version = DRIVER_VERSION;
    return SUCCESS;
}

static int describe(int status, const char **out, bool by_name) {
#define AS_CASE(name, number, text)                                                                          \
    case name: *out = by_name ? "CUDA_ERROR_" #name : (text); break;
    switch (status) {
        ERRORS(AS_CASE)
    case SUCCESS: *out = by_name ? "CUDA_SUCCESS" : "no error"; break;
    default: *out = NULL;
    }
    return *out ? SUCCESS : INVALID_VALUE;
}

int cuGetErrorName(int status, const char **name) { return describe(status, name, true); }
int cuGetErrorString(int status, const char **text) { return describe(status, text, false); }

static int check_device(int device) {
    return device >= 0 && device < DEVICES ? SUCCESS : fail(INVALID_DEVICE, "there is no device %d", device);
}

EXPORT int cuDeviceGetCount(int *count) {
    ENTER(0);
    *count = DEVICES;
    return SUCCESS;
}

EXPORT int cuDeviceGet(int *device, int ordinal) {
    ENTER(0);
    TRY(check_device(ordinal));
    *device = ordinal;
    return SUCCESS;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    ENTER(0);
    TRY(check_device(device));
    const int known[][2] = {
        {1, 1024},              /* MAX_THREADS_PER_BLOCK */
        {2, 1024},              /* MAX_BLOCK_DIM_X */
        {5, INT32_MAX},         /* MAX_GRID_DIM_X */
        {6, 65535},             /* MAX_GRID_DIM_Y */
        {8, 48 << 10},          /* MAX_SHARED_MEMORY_PER_BLOCK */
        {10, 32},               /* WARP_SIZE */
        {13, 1410000},          /* CLOCK_RATE */
        {16, device ? 108 : 4}, /* MULTIPROCESSOR_COUNT */
        {19, 1},                /* CAN_MAP_HOST_MEMORY */
        {36, 1215000},          /* MEMORY_CLOCK_RATE */
        {38, 40 << 20},         /* L2_CACHE_SIZE */
        {39, 2048},             /* MAX_THREADS_PER_MULTIPROCESSOR */
        {41, 1},                /* UNIFIED_ADDRESSING */
        {75, CAPABILITY / 10},  /* COMPUTE_CAPABILITY_MAJOR */
        {76, CAPABILITY % 10},  /* COMPUTE_CAPABILITY_MINOR */
    };
    for (int i = 0; i < COUNT(known); i++) {
        if (known[i][0] != attribute) continue;
        *value = known[i][1];
        return SUCCESS;
    }
    return fail(INVALID_VALUE, "the mock has no attribute %d", attribute);
}

int cuDevicePrimaryCtxRetain(context **out, int device) {
    ENTER(0);
    TRY(check_device(device));
    *out = &contexts[device];
    if (!(*out)->retained) (*out)->legacy = new_stream(*out, false);
    (*out)->retained = true;
    return SUCCESS;
}

EXPORT int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    ENTER(RELEASES); /* PyTorch asks this, in destructors too. */
    TRY(check_device(device));
    *flags = 0;
    *active = contexts[device].retained;
    return SUCCESS;
}

static int check_context(const context *handle) {
    for (int i = 0; i < DEVICES; i++)
        if (handle == &contexts[i] && handle->retained) return SUCCESS;
    return fail(INVALID_CONTEXT, "%p is not a context", (const void *)handle);
}

EXPORT int cuCtxGetCurrent(context **out) {
    ENTER(0);
    *out = current_context();
    return SUCCESS;
}

int cuCtxSetCurrent(context *next) {
    ENTER(0);
    if (next) TRY(check_context(next));
    if (depth) depth--;
    if (next) stack[depth++] = next;
    return SUCCESS;
}

EXPORT int cuCtxPushCurrent_v2(context *next) {
    ENTER(0);
    TRY(check_context(next));
    if (depth == COUNT(stack)) return fail(INVALID_VALUE, "contexts are pushed and never popped");
    stack[depth++] = next;
    return SUCCESS;
}

EXPORT int cuCtxPopCurrent_v2(context **out) {
    ENTER(RELEASES);
    if (!depth) return fail(INVALID_CONTEXT, "there is no context to pop");
    if (out) *out = current_context();
    depth--;
    return SUCCESS;
}

EXPORT const statistics *mock_counts(void) { return &counts; }
EXPORT const char *mock_last_failure(void) { return last_failure; }

/* Makes the nth call from now run out of memory, or none if 0. */
EXPORT void mock_fail_call(int64_t nth) { failing_call = counts.calls + nth; }

/* As a failed assertion in one of PyTorch's kernels. */
EXPORT void mock_assert(int device, const char *message) {
    LOCK;
    poison(&contexts[device], fail(ASSERT, "%s", message));
}

/* Runs the queued work, and returns and clears any sticky error, which on a GPU takes a new process. */
EXPORT int mock_recover(void) {
    LOCK;
    int status = SUCCESS;
    for (int i = 0; i < DEVICES; i++) {
        if (finish_context(&contexts[i])) status = contexts[i].sticky;
        contexts[i].sticky = SUCCESS;
    }
    return status;
}
