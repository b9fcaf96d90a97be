/* The driver's allocations and copies. Device memory lies in the host's, but its addresses have one more bit
 * set, so a host that reads through one crashes, as with a GPU. Pinned memory has one address for both.
 * New memory holds bytes of 0xff, which are NaNs. */
#include <search.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "ptx.h"

#define DEVICE_BIT ((uint64_t)1 << 48)
enum { ALIGNMENT = 512, FILLED_BYTES = 32 << 20, HOST_ALLOC_DEVICEMAP = 2 };

static void *allocations;

/* Ranges that overlap are equal. */
static int compare_ranges(const void *left, const void *right) {
    const allocation *a = left, *b = right;
    return a->address < b->address ? -(b->address - a->address >= a->size)
                                   : a->address - b->address >= b->size;
}

allocation *find_allocation(uint64_t address, size_t size) {
    allocation **found = tfind(&(allocation){.address = address, .size = 1}, &allocations, compare_ranges);
    return found && size <= (*found)->size - (address - (*found)->address) ? *found : NULL;
}

allocation *allocate(context *owner, size_t size, bool on_host) {
    void *bytes;
    if (size > DEVICE_BYTES - owner->allocated || posix_memalign(&bytes, ALIGNMENT, size + ALIGNMENT))
        return NULL;
    memset(bytes, 0xff, size < FILLED_BYTES ? size : FILLED_BYTES);
    allocation *block = zeroed(sizeof *block);
    *block =
        (allocation){(uintptr_t)bytes | (on_host ? 0 : DEVICE_BIT), size, bytes, owner, .on_host = on_host};
    tsearch(block, &allocations, compare_ranges);
    owner->allocated += size;
    counts.allocations++;
    return block;
}

void release(allocation *block) {
    tdelete(block, &allocations, compare_ranges);
    block->owner->allocated -= block->size;
    counts.allocations--;
    if (block->history) munmap(block->history, history_bytes(block->size));
    free(block->bytes);
    free(block);
}

/* Where the host finds these bytes, or NULL if they are not all in one allocation. */
EXPORT void *mock_host_address(uint64_t address, size_t size) {
    LOCK;
    return find_allocation(address, size) ? (void *)(address & ~DEVICE_BIT) : NULL;
}

static int allocate_for_caller(size_t size, bool on_host, allocation **block) {
    if (!size) return fail(INVALID_VALUE, "an allocation of no bytes");
    *block = allocate(current_context(), size, on_host);
    return *block ? SUCCESS : fail(OUT_OF_MEMORY, "no room for %zu bytes", size);
}

/* PyTorch relies on the wait, which the reference only says may happen. */
static int free_for_caller(uint64_t address, bool on_host) {
    allocation *block = find_allocation(address, 1);
    if (!block || block->address != address || block->on_host != on_host || block->of_module)
        return fail(INVALID_VALUE, "%p is not the start of such an allocation", (void *)address);
    if (!in_runtime && !on_host && block->owner != current_context())
        return fail(INVALID_CONTEXT, "%p belongs to another context", (void *)address);
    int status = finish_context(block->owner);
    release(block);
    return status;
}

int cuMemAlloc_v2(uint64_t *address, size_t size) {
    ENTER(CONTEXT | UNSAFE);
    allocation *block;
    TRY(allocate_for_caller(size, false, &block));
    *address = block->address;
    return SUCCESS;
}

int cuMemFree_v2(uint64_t address) {
    ENTER(CONTEXT | UNSAFE | RELEASES);
    return free_for_caller(address, false);
}

int cuMemGetInfo_v2(size_t *available, size_t *total) {
    ENTER(CONTEXT);
    *total = DEVICE_BYTES;
    *available = DEVICE_BYTES - current_context()->allocated;
    return SUCCESS;
}

int cuMemHostAlloc(void **pointer, size_t size, unsigned flags) {
    ENTER(CONTEXT | UNSAFE);
    if (flags > 7) return fail(INVALID_VALUE, "unknown flags %#x", flags);
    allocation *block;
    TRY(allocate_for_caller(size, true, &block));
    block->mapped = flags & HOST_ALLOC_DEVICEMAP;
    *pointer = block->bytes;
    return SUCCESS;
}

EXPORT int cuMemHostGetDevicePointer_v2(uint64_t *address, void *pointer, unsigned flags) {
    ENTER(CONTEXT);
    const allocation *block = find_allocation((uintptr_t)pointer, 1);
    if (flags || !block || !block->mapped) return fail(INVALID_VALUE, "%p is not mapped memory", pointer);
    *address = (uintptr_t)pointer;
    return SUCCESS;
}

int cuMemFreeHost(void *pointer) {
    ENTER(CONTEXT | UNSAFE | RELEASES);
    return free_for_caller((uintptr_t)pointer, true);
}

typedef struct {
    work head;
    uint64_t to, from; /* Without `from`, the bytes are `staged`, or else all `value`. */
    size_t size;
    bool is_staged;
    unsigned char value;
    char staged[];
} transfer;

static int check_range(uint64_t address, size_t size) {
    if (!(address & DEVICE_BIT) && address) return SUCCESS;
    const allocation *block = find_allocation(address, size);
    if (!block)
        return fail(INVALID_VALUE, "%zu bytes at %p are outside an allocation", size, (void *)address);
    if (in_runtime || block->owner == current_context()) return SUCCESS;
    return fail(INVALID_VALUE, "%p belongs to another context", (void *)address);
}

static int run_transfer(work *self, context *owner __attribute__((unused))) {
    const transfer *t = (const transfer *)self;
    if ((t->to & DEVICE_BIT && !find_allocation(t->to, t->size)) ||
        (t->from & DEVICE_BIT && !find_allocation(t->from, t->size)))
        return fail(ILLEGAL_ADDRESS, "a copy's memory was freed before it ran");
    void *to = (void *)(t->to & ~DEVICE_BIT);
    if (t->from || t->is_staged) {
        memmove(to, t->from ? (const void *)(t->from & ~DEVICE_BIT) : t->staged, t->size);
    } else {
        memset(to, t->value, t->size);
    }
    return SUCCESS;
}

/* A copy from pageable memory reads it at once, but arrives in the stream's order. One to it also waits. */
static int copy(uint64_t to, uint64_t from, size_t size, stream *handle, bool synchronous) {
    stream *queue;
    TRY(find_stream(handle, &queue));
    if (!size) return SUCCESS;
    TRY(check_range(to, size));
    TRY(check_range(from, size));
    bool staged = !find_allocation(from, size), to_pageable = !find_allocation(to, size);
    if (queue->capture && (staged || to_pageable))
        return break_capture(queue->capture, STREAM_CAPTURE_UNSUPPORTED, "a copy with pageable memory");
    if (synchronous && staged) TRY(finish_stream(queue));
    transfer *t = new_work(sizeof *t + (staged ? size : 0), run_transfer);
    *t = (transfer){t->head, to, staged ? 0 : from, size, staged, 0};
    if (staged) memcpy(t->staged, (const void *)from, size);
    TRY(submit(queue, &t->head));
    bool waits = to_pageable || (synchronous && !staged && !(to & from & DEVICE_BIT));
    counts.synchronizations += waits || (synchronous && staged);
    return waits ? finish_stream(queue) : SUCCESS;
}

int cuMemcpy(uint64_t to, uint64_t from, size_t size) {
    ENTER(CONTEXT | UNSAFE);
    return copy(to, from, size, NULL, true);
}

int cuMemcpyAsync(uint64_t to, uint64_t from, size_t size, stream *handle) {
    ENTER(CONTEXT);
    return copy(to, from, size, handle, false);
}

static int check_direction(uint64_t device, const void *host) {
    if (device & DEVICE_BIT && !((uintptr_t)host & DEVICE_BIT)) return SUCCESS;
    return fail(INVALID_VALUE, "%p must be the device's and %p the host's", (void *)device, host);
}

EXPORT int cuMemcpyHtoD_v2(uint64_t to, const void *from, size_t size) {
    TRY(check_direction(to, from));
    return cuMemcpy(to, (uintptr_t)from, size);
}

EXPORT int cuMemcpyDtoH_v2(void *to, uint64_t from, size_t size) {
    TRY(check_direction(from, to));
    return cuMemcpy((uintptr_t)to, from, size);
}

int cuMemsetD8Async(uint64_t to, unsigned char value, size_t size, stream *handle) {
    ENTER(CONTEXT);
    stream *queue;
    TRY(find_stream(handle, &queue));
    if (!size) return SUCCESS;
    TRY(check_direction(to, NULL));
    TRY(check_range(to, size));
    transfer *t = new_work(sizeof *t, run_transfer);
    *t = (transfer){t->head, to, 0, size, false, value};
    return submit(queue, &t->head);
}
