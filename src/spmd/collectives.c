/* Collectives between the devices of one process, which read each other's buffers. Sums go through the
 * members in order, so every device gets the same bits, in every run. */
#include "base/numbers.h"
#include "spmd/run.h"
#include <string.h>

enum { TILE_BYTES = 4096, TASK_BYTES = 16 * TILE_BYTES, LINE_BYTES = 64 };

typedef struct {
    const wk_partitioned_run *run;
    int bucket, device;
    const wk_transfer *transfer;
    size_t begin, end; /* the bytes of a block that this device works on */
} job;

/* The fixed count lets the compiler use vectors. Integers wrap. */
#define DEFINE_ADD(name, type)                                                                               \
    static void name(void *restrict to, const void *restrict from, size_t bytes) {                           \
        enum { LANES = LINE_BYTES / sizeof(type) };                                                          \
        typedef type element;                                                                                \
        element *restrict sums = to;                                                                         \
        const element *restrict terms = from;                                                                \
        size_t count = bytes / sizeof(type), i = 0;                                                          \
        for (; i + LANES <= count; i += LANES)                                                               \
            for (size_t lane = 0; lane < LANES; lane++) sums[i + lane] += terms[i + lane];                   \
        for (; i < count; i++) sums[i] += terms[i];                                                          \
    }
DEFINE_ADD(add_i32, uint32_t)
DEFINE_ADD(add_i64, uint64_t)
DEFINE_ADD(add_f32, float)
DEFINE_ADD(add_f64, double)

static void (*const adders[WK_DTYPE_COUNT])(void *, const void *, size_t) = {
    [WK_I32] = add_i32, [WK_I64] = add_i64, [WK_F32] = add_f32, [WK_F64] = add_f64};

static char *sent_by(const job *self, int device) {
    return wk_address_of(self->run, device, self->run->program->plans[device].transfers[self->bucket].send);
}

static char *received(const job *self) {
    return wk_address_of(self->run, self->device, self->transfer->receive);
}

/* Adds up these bytes of all members' buffers in `total`. */
static void sum_tile(const job *self, char *total, size_t offset, size_t bytes) {
    const wk_group *group = self->transfer->group;
    if (total != sent_by(self, group->members[0]) + offset)
        memcpy(total, sent_by(self, group->members[0]) + offset, bytes);
    for (int i = 1; i < group->count; i++)
        adders[self->transfer->dtype](total, sent_by(self, group->members[i]) + offset, bytes);
}

static void sum(const job *self, size_t begin, size_t end) {
    const wk_group *group = self->transfer->group;
    for (size_t at = begin; at < end; at += TILE_BYTES) {
        size_t bytes = (size_t)wk_min(TILE_BYTES, (int64_t)(end - at));
        if (self->transfer->kind == WK_reduce_scatter) {
            sum_tile(self, received(self) + at,
                     wk_block_bytes(self->transfer) * (size_t)self->transfer->own + at, bytes);
            continue;
        }
        char *total = sent_by(self, group->members[0]) + at;
        sum_tile(self, total, at, bytes);
        for (int i = 1; i < group->count; i++) memcpy(sent_by(self, group->members[i]) + at, total, bytes);
    }
}

static void copy(const job *self, size_t begin, size_t end) {
    const wk_transfer *transfer = self->transfer;
    size_t block = wk_block_bytes(transfer),
           own = transfer->kind == WK_all_to_all ? block * (size_t)transfer->own : 0;
    for (int i = 0; i < transfer->group->count; i++) {
        int sender = transfer->kind == WK_permute ? transfer->source : transfer->group->members[i];
        memcpy(received(self) + block * (size_t)i + begin, sent_by(self, sender) + own + begin, end - begin);
    }
}

static void run_task(void *context, int64_t index, int worker) {
    const job *self = context;
    size_t begin = self->begin + (size_t)index * TASK_BYTES,
           end = (size_t)wk_min((int64_t)(begin + TASK_BYTES), (int64_t)self->end);
    (void)worker;
    (self->transfer->kind == WK_all_reduce || self->transfer->kind == WK_reduce_scatter ? sum : copy)(
        self, begin, end);
}

void wk_move_blocks(const wk_partitioned_run *run, int bucket, int device, wk_team *team) {
    const wk_transfer *transfer = &run->program->plans[device].transfers[bucket];
    int64_t begin = 0, end = (int64_t)wk_block_bytes(transfer);
    if (transfer->kind == WK_all_reduce) {
        /* Each member sums one slice, for all. */
        int64_t slice = wk_round_up(wk_ceil_div(end, transfer->group->count), LINE_BYTES);
        begin = wk_min(slice * transfer->own, end);
        end = wk_min(begin + slice, end);
    }
    job self = {run, bucket, device, transfer, (size_t)begin, (size_t)end};
    wk_parallel(team, wk_ceil_div(end - begin, TASK_BYTES), run_task, &self);
}
