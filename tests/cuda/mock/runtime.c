/* The calls of CUDA's runtime that PyTorch's allocators, streams, events and graphs make, over the mock
 * driver. Loaded before PyTorch, these take the place of libcudart's. Any other call reaches the real
 * libcudart, which reports that the driver is insufficient.
 *
 * As in the real runtime, a thread has no context until a call needs one, and cudaGetDevice does not. */
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#include "mock.h"

static _Thread_local int last_error;

static int bind_device(int device) {
    context *primary;
    TRY(cuInit(0));
    TRY(cuDevicePrimaryCtxRetain(&primary, device));
    return cuCtxSetCurrent(primary);
}

static int begin(bool needs_context) {
    in_runtime = true;
    return current_context() ? SUCCESS : needs_context ? bind_device(0) : cuInit(0);
}

static int end(int status) {
    in_runtime = false;
    if (status && status != NOT_READY) last_error = status;
    return status;
}

#define DEFINE(needs_context, name, parameters, call)                                                        \
    EXPORT int name parameters {                                                                             \
        int failure = begin(needs_context);                                                                  \
        return end(failure ? failure : (call));                                                              \
    }
#define WITH_CONTEXT(...) DEFINE(true, __VA_ARGS__)
#define WITHOUT_CONTEXT(...) DEFINE(false, __VA_ARGS__)

static int give(int *out, int value) {
    if (out) *out = value;
    return SUCCESS;
}

EXPORT int cudaPeekAtLastError(void) { return last_error; }

EXPORT int cudaGetLastError(void) {
    int status = last_error;
    last_error = SUCCESS;
    return status;
}

EXPORT const char *cudaGetErrorName(int status) {
    const char *name;
    return cuGetErrorName(status, &name) ? "unrecognized error code" : name;
}

EXPORT const char *cudaGetErrorString(int status) {
    static _Thread_local char message[2 * MESSAGE_BYTES];
    const char *text;
    if (cuGetErrorString(status, &text)) return "unrecognized error code";
    snprintf(message, sizeof message, "%s (the mock's last failure: %s)", text, last_failure);
    return message;
}

/* CUDA 13's cudaDeviceProp. */
typedef struct {
    char name[256], uuid[16], luid[12];
    size_t memory, shared_per_block;
    int registers_per_block, warp;
    size_t pitch;
    int threads_per_block, block[3], grid[3];
    size_t constant_memory;
    int major, minor;
    size_t texture_alignments[2];
    int multiprocessors, integrated, can_map_host_memory, texture_limits[39];
    size_t surface_alignment;
    int concurrent_kernels, ecc, pci[3], tcc, engines, unified_addressing, bus_width, l2, persisting_l2;
    int threads_per_multiprocessor, priorities, l1[2];
    size_t shared_per_multiprocessor;
    int registers_per_multiprocessor, features[9];
    size_t shared_per_block_opt_in;
    char rest[328];
} properties;
_Static_assert(sizeof(properties) == 1008, "as in driver_types.h");

static int describe_device(properties *out, int device) {
    *out = (properties){"Mock GPU",
                        {(char)device},
                        .memory = DEVICE_BYTES,
                        .registers_per_block = 65536,
                        .shared_per_block = 48 << 10,
                        .block = {1024, 1024, 64},
                        .grid = {INT32_MAX, 65535, 65535},
                        .shared_per_multiprocessor = 164 << 10,
                        .registers_per_multiprocessor = 65536,
                        .shared_per_block_opt_in = 163 << 10,
                        .bus_width = 5120};
    int *const fields[] = {
        [1] = &out->threads_per_block,    [10] = &out->warp,  [16] = &out->multiprocessors,
        [19] = &out->can_map_host_memory, [38] = &out->l2,    [39] = &out->threads_per_multiprocessor,
        [41] = &out->unified_addressing,  [75] = &out->major, [76] = &out->minor};
    for (int attribute = 0; attribute < COUNT(fields); attribute++)
        if (fields[attribute]) TRY(cuDeviceGetAttribute(fields[attribute], attribute, device));
    return SUCCESS;
}

typedef struct {
    enum { UNREGISTERED, HOST, DEVICE } type;
    int device;
    void *on_device, *on_host;
} pointer_attributes;

static int describe_pointer(pointer_attributes *out, void *pointer) {
    LOCK;
    const allocation *block = find_allocation((uintptr_t)pointer, 1);
    *out = (pointer_attributes){UNREGISTERED, -2, NULL, pointer};
    if (block)
        *out = (pointer_attributes){block->on_host ? HOST : DEVICE, block->owner - contexts, pointer,
                                    block->on_host ? pointer : NULL};
    return SUCCESS;
}

/* The mock's graphs have no edges, so the next node depends on none. */
static int describe_capture(stream *handle, int *status, unsigned long long *id, graph **out, size_t *count) {
    if (count) *count = 0;
    TRY(cuStreamIsCapturing(handle, status));
    if (*status && id) *id = capture_id(handle->capture);
    if (*status && out) *out = handle->capture;
    return SUCCESS;
}

static int unsupported(void) { return fail(NOT_SUPPORTED, "the mock lacks this call of the driver"); }

/* PyTorch looks up many calls that it never makes, and insists on finding them. */
static int find_entry_point(const char *name, void **out, int *found) {
    char versioned[128];
    snprintf(versioned, sizeof versioned, "%s_v2", name);
    void *driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    if (!(*out = dlsym(driver, versioned)) && !(*out = dlsym(driver, name))) *out = (void *)unsupported;
    return give(found, SUCCESS);
}

/* PyTorch's kernels are machine code, which cannot run. While `mock_spy_on_launch` has a buffer, a launch
 * gives up its second argument: in the kernels of distributions, that is the generator's PhiloxCudaState. */
static _Thread_local struct {
    void *buffer;
    size_t size;
} spy;

EXPORT void mock_spy_on_launch(void *buffer, size_t size) {
    spy.buffer = buffer;
    spy.size = size;
}

static int launch_machine_code(void **arguments) {
    if (!spy.buffer)
        return fail(NOT_SUPPORTED, "this op launches one of PyTorch's kernels, and needs a stand-in");
    memcpy(spy.buffer, arguments[1], spy.size);
    return SUCCESS;
}

typedef struct {
    unsigned x, y, z;
} dim3;

/* NOLINTBEGIN(misc-unused-parameters, bugprone-reserved-identifier): the signatures are NVIDIA's. */
#pragma GCC diagnostic ignored "-Wunused-parameter"
/* clang-format off */
WITHOUT_CONTEXT(cudaDriverGetVersion, (int *version), cuDriverGetVersion(version))
WITHOUT_CONTEXT(cudaGetDeviceCount, (int *count), give(count, DEVICES))
WITHOUT_CONTEXT(cudaGetDevice, (int *device), give(device, current_context() ? current_context() - contexts : 0))
WITHOUT_CONTEXT(cudaSetDevice, (int device), bind_device(device))
WITHOUT_CONTEXT(cudaGetDeviceProperties, (properties *out, int device), describe_device(out, device))
WITHOUT_CONTEXT(cudaDeviceGetAttribute, (int *out, int which, int device), cuDeviceGetAttribute(out, which, device))
WITHOUT_CONTEXT(cudaDeviceCanAccessPeer, (int *can, int device, int peer), give(can, false))
WITHOUT_CONTEXT(cudaPointerGetAttributes, (pointer_attributes *out, void *pointer), describe_pointer(out, pointer))
WITHOUT_CONTEXT(cudaThreadExchangeStreamCaptureMode, (int *mode), cuThreadExchangeStreamCaptureMode(mode))
WITHOUT_CONTEXT(cudaGetDriverEntryPointByVersion,
                (const char *name, void **out, unsigned version, unsigned long long flags, int *found),
                find_entry_point(name, out, found))
WITH_CONTEXT(cudaDeviceSynchronize, (void), cuCtxSynchronize())
WITH_CONTEXT(cudaDeviceGetStreamPriorityRange, (int *least, int *most), give(least, 0) | give(most, -5))

WITH_CONTEXT(cudaMalloc, (uint64_t *out, size_t size), size ? cuMemAlloc_v2(out, size) : (int)(*out = 0))
WITH_CONTEXT(cudaFree, (uint64_t address), address ? cuMemFree_v2(address) : SUCCESS)
WITH_CONTEXT(cudaHostAlloc, (void **out, size_t size, unsigned flags), cuMemHostAlloc(out, size, flags))
WITH_CONTEXT(cudaFreeHost, (void *pointer), pointer ? cuMemFreeHost(pointer) : SUCCESS)
WITH_CONTEXT(cudaMemGetInfo, (size_t *available, size_t *total), cuMemGetInfo_v2(available, total))
WITH_CONTEXT(cudaMemcpy, (uint64_t to, uint64_t from, size_t size, int kind), cuMemcpy(to, from, size))
WITH_CONTEXT(cudaMemcpyAsync, (uint64_t to, uint64_t from, size_t size, int kind, stream *handle),
             cuMemcpyAsync(to, from, size, handle))
WITH_CONTEXT(cudaMemcpyPeerAsync, (uint64_t to, int device, uint64_t from, int peer, size_t size, stream *handle),
             cuMemcpyAsync(to, from, size, handle))
WITH_CONTEXT(cudaMemsetAsync, (uint64_t to, int value, size_t size, stream *handle),
             cuMemsetD8Async(to, value, size, handle))

WITH_CONTEXT(cudaStreamCreateWithFlags, (stream **out, unsigned flags), cuStreamCreateWithPriority(out, flags, 0))
WITH_CONTEXT(cudaStreamCreateWithPriority, (stream **out, unsigned flags, int priority),
             cuStreamCreateWithPriority(out, flags, priority))
WITH_CONTEXT(cudaStreamGetPriority, (stream *handle, int *out), give(out, handle ? handle->priority : 0))
WITH_CONTEXT(cudaStreamDestroy, (stream *handle), cuStreamDestroy_v2(handle))
WITH_CONTEXT(cudaStreamSynchronize, (stream *handle), cuStreamSynchronize(handle))
WITH_CONTEXT(cudaStreamQuery, (stream *handle), cuStreamQuery(handle))
WITH_CONTEXT(cudaStreamWaitEvent, (stream *handle, event *mark, unsigned flags),
             cuStreamWaitEvent(handle, mark, flags))
WITH_CONTEXT(cudaEventCreateWithFlags, (event **out, unsigned flags), cuEventCreate(out, flags))
WITH_CONTEXT(cudaEventDestroy, (event *mark), cuEventDestroy_v2(mark))
WITH_CONTEXT(cudaEventRecord, (event *mark, stream *handle), cuEventRecord(mark, handle))
WITH_CONTEXT(cudaEventRecordWithFlags, (event *mark, stream *handle, unsigned flags),
             flags ? unsupported() : cuEventRecord(mark, handle))
WITH_CONTEXT(cudaEventQuery, (event *mark), cuEventQuery(mark))
WITH_CONTEXT(cudaEventSynchronize, (event *mark), cuEventSynchronize(mark))

WITH_CONTEXT(cudaStreamBeginCapture, (stream *handle, int mode), cuStreamBeginCapture_v2(handle, mode))
WITH_CONTEXT(cudaStreamEndCapture, (stream *handle, graph **out), cuStreamEndCapture(handle, out))
WITH_CONTEXT(cudaStreamIsCapturing, (stream *handle, int *status), cuStreamIsCapturing(handle, status))
WITH_CONTEXT(cudaStreamGetCaptureInfo,
             (stream *handle, int *status, unsigned long long *id, graph **out, void *nodes, void *edges, size_t *count),
             describe_capture(handle, status, id, out, count))
WITH_CONTEXT(cudaGraphGetNodes, (graph *source, void **nodes, size_t *count), cuGraphGetNodes(source, nodes, count))
WITH_CONTEXT(cudaGraphInstantiateWithFlags, (graph **out, graph *source, unsigned long long flags),
             cuGraphInstantiateWithFlags(out, source, flags))
WITH_CONTEXT(cudaGraphLaunch, (graph *executable, stream *handle), cuGraphLaunch(executable, handle))
WITH_CONTEXT(cudaGraphDestroy, (graph *source), cuGraphDestroy(source))
WITH_CONTEXT(cudaGraphExecDestroy, (graph *executable), cuGraphExecDestroy(executable))

WITH_CONTEXT(__cudaPushCallConfiguration, (dim3 grid, dim3 block, size_t shared, stream *handle), SUCCESS)
WITH_CONTEXT(__cudaPopCallConfiguration, (dim3 *grid, dim3 *block, size_t *shared, stream **handle), SUCCESS)
WITH_CONTEXT(__cudaGetKernel, (void **kernel, void *function), (*kernel = function, SUCCESS))
WITH_CONTEXT(__cudaLaunchKernel, (void *kernel, dim3 grid, dim3 block, void **arguments), launch_machine_code(arguments))
WITH_CONTEXT(cudaLaunchKernel, (void *function, dim3 grid, dim3 block, void **arguments), launch_machine_code(arguments))
/* clang-format on */
/* NOLINTEND(misc-unused-parameters, bugprone-reserved-identifier) */
