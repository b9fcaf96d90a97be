/* The memory of split values: making it from a whole one, lending it, and what processes compare of it. */
#include "base/numbers.h"
#include "runtime/pool.h"
#include "spmd/process.h"
#include "trace/batch.h"
#include "trace/marks.h"
#include <string.h>

/* How many elements of an input the processes compare. Different seeds or batches show in the first few. */
#define SAMPLES 32

static wk_port port_of(const wk_value *value) {
    return (wk_port){value->dtype, value->shape, value->layout, value->memory.bytes, -1, value->sharding};
}

static char *shard_data(const wk_value *value, int device) {
    if (value->sharding == WK_REPLICATED) return value->memory.data;
    size_t pitch = wk_shard_pitch(value->sharding, value->dtype, &value->shape);
    return (char *)value->memory.data + (size_t)(device - wk_process_devices().first) * pitch;
}

/* Copies the dimensions from `depth` on of `order`, which lists them slowest first; they are dense in `to`.
 */
static char *copy_box(char *to, const char *from, const wk_port *box, const wk_map *source, const int *order,
                      int depth) {
    int64_t size = wk_dtype_size(box->dtype), run = 1;
    bool is_one_run = true;
    for (int i = box->shape.rank; i-- > depth; run *= box->shape.sizes[order[i]])
        is_one_run &= box->shape.sizes[order[i]] == 1 || source->strides[order[i]] == run;
    if (is_one_run) return (char *)memcpy(to, from, (size_t)(run * size)) + run * size;
    int d = order[depth];
    for (int64_t i = 0; i < box->shape.sizes[d]; i++)
        to = copy_box(to, from + i * source->strides[d] * size, box, source, order, depth + 1);
    return to;
}

static void copy_shard(const wk_value *split, const wk_value *whole, int device) {
    wk_port all = port_of(split), shard = wk_shard_port(&all, device);
    if (shard.bytes == 0) return;
    int64_t starts[WK_MAX_RANK], offset = 0;
    int order[WK_MAX_RANK] = {0};
    wk_shard_shape(split->sharding, &split->shape, device, starts);
    for (int d = 0; d < shard.shape.rank; d++) {
        offset += starts[d] * whole->layout.strides[d];
        int place = d;
        for (; place > 0 && shard.layout.strides[order[place - 1]] < shard.layout.strides[d]; place--)
            order[place] = order[place - 1];
        order[place] = d;
    }
    const char *first = (const char *)whole->memory.data + offset * wk_dtype_size(whole->dtype);
    copy_box(shard_data(split, device), first, &shard, &whole->layout, order, 0);
}

/* A ready value of the same kind, whose memory is yet to be filled. */
static wk_value *blank_like(const wk_value *like, wk_sharding sharding, size_t bytes) {
    wk_value *value = wk_value_new(like->dtype, &like->shape);
    void *data = value ? wk_pool_take(bytes) : NULL;
    if (!data) {
        wk_value_release(value);
        return NULL;
    }
    if (bytes >= WK_LONG_COPY_BYTES) wk_trace_pause_host();
    wk_value_give_memory(value, (wk_memory){.data = data, .bytes = bytes}, &like->layout);
    value->sharding = sharding;
    value->is_placed = true;
    return value;
}

wk_value *wk_value_split(const wk_value *whole, wk_sharding sharding) {
    wk_devices devices = wk_process_devices();
    size_t pitch = wk_shard_pitch(sharding, whole->dtype, &whole->shape);
    wk_value *split = blank_like(whole, sharding, pitch * (size_t)devices.local_count);
    for (int i = 0; split && i < devices.local_count; i++) copy_shard(split, whole, devices.first + i);
    return split;
}

/* Leaves the storage with a value that only it, and those who write to it already, can see. */
static wk_status make_writable(wk_storage *storage, wk_trace_error *error) {
    wk_value *value = storage->value;
    if (value->references - value->writable_loans == 1) {
        wk_value_will_change(value);
        return WK_OK;
    }
    wk_value *copy = blank_like(value, value->sharding, value->memory.bytes);
    if (!copy) return wk_trace_no_memory(error);
    memcpy(copy->memory.data, value->memory.data, value->memory.bytes);
    wk_storage_set(storage, copy, &storage->placement);
    wk_value_release(copy);
    return WK_OK;
}

static wk_status lend_shard(const wk_window *window, int device, bool writable, wk_loan **loan, void **data,
                            wk_port *shard, wk_trace_error *error) {
    wk_devices devices = wk_process_devices();
    if (device < devices.first || device >= devices.first + devices.local_count)
        return wk_fail(&error->error, WK_BAD_ARGUMENT, "device %d is not this process's", device);
    wk_storage *storage = wk_storage_under(window, error);
    if (!storage) return WK_BAD_ARGUMENT;
    WK_TRY(wk_storage_prepare(storage, window, error));
    WK_TRY(wk_marks_enforce(storage, error));
    if (!wk_window_is_value(window, storage)) return WK_OK;
    WK_TRY(wk_run_storages(&storage, 1, false, error));
    if (writable) WK_TRY(make_writable(storage, error));
    wk_port whole = port_of(storage->value);
    *shard = wk_shard_port(&whole, device);
    shard->sharding = whole.sharding;
    *data = shard_data(storage->value, device);
    return wk_loan_start(storage->value, writable, loan, error);
}

wk_status wk_trace_lend_shard(const wk_window *window, int device, bool writable, wk_loan **loan, void **data,
                              wk_port *shard, wk_trace_error *error) {
    *loan = NULL;
    wk_trace_enter();
    wk_status status = lend_shard(window, device, writable, loan, data, shard, error);
    wk_trace_leave();
    return status;
}

/* A program's results are left out: on different processors they may differ in their last bits. Never 0. */
uint64_t wk_batch_sample(const wk_batch *batch) {
    uint64_t hash = 0;
    for (int i = 0; i < batch->input_count; i++) {
        const wk_value *input = batch->inputs[i];
        if (input->sharding != WK_REPLICATED || input->is_result) continue;
        int64_t count = wk_shape_count(&input->shape), size = wk_dtype_size(input->dtype);
        for (int64_t at = 0; at < count; at += wk_ceil_div(count, SAMPLES)) {
            uint64_t element = 0;
            memcpy(&element, (const char *)input->memory.data + at * size, (size_t)size);
            hash = wk_hash(hash + 1, element);
        }
    }
    return hash | 1;
}
