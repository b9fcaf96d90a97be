/* Running one device, whose collectives go through the host.
 *
 * A device that meets a bad value stops computing but goes on with its collectives, so that no other waits
 * for it in vain. After the last check the devices tell each other their verdicts, and none overwrites an
 * input before it has heard them all.
 *
 * Inputs are also kept until the last wait, so a lost peer changes none. That costs a copy of any value that
 * is written over an input and also read by a kernel, such as a key-value cache. */
#include "base/error.h"
#include "base/numbers.h"
#include "spmd/run.h"
#include <string.h>

typedef struct {
    wk_partitioned_run *run;
    const wk_partitioned *program;
    const wk_transport *transport;
    wk_verdict *told; /* the device's own, as it was sent */
    void *hearing;
    bool is_hearing;
    bool has_lost_track; /* a wait has failed */
} remote;

/* Block i becomes what block order[i] was. */
static void reorder(char *blocks, size_t bytes, const int *order, int count) {
    for (int i = 0; order && i < count; i++) {
        int other = order[i];
        while (other < i) other = order[other];
        char *a = blocks + bytes * (size_t)i, *b = blocks + bytes * (size_t)other, spare[4096];
        for (size_t at = 0; other != i && at < bytes; at += sizeof spare) {
            size_t length = (size_t)wk_min(sizeof spare, (int64_t)(bytes - at));
            memcpy(spare, a + at, length);
            memcpy(a + at, b + at, length);
            memcpy(b + at, spare, length);
        }
    }
}

static const wk_transfer *transfer_of(const remote *self, int bucket) {
    return &self->program->plans[0].transfers[bucket];
}

static bool stays_here(const remote *self, const wk_transfer *transfer) {
    return transfer->kind == WK_permute && transfer->source == self->program->devices.first;
}

static wk_status start(const remote *self, int bucket, wk_error *error) {
    const wk_transfer *transfer = transfer_of(self, bucket);
    const wk_group *group = transfer->group;
    char *send = wk_address_of(self->run, 0, transfer->send),
         *receive = wk_address_of(self->run, 0, transfer->receive);
    size_t bytes = wk_block_bytes(transfer);
    if (stays_here(self, transfer)) {
        memcpy(receive, send, bytes);
        return WK_OK;
    }
    if (wk_sends_to_each(transfer->kind)) reorder(send, bytes, group->blocks, group->count);
    bool sums = transfer->kind == WK_all_reduce || transfer->kind == WK_reduce_scatter;
    wk_collective collective = {.kind = transfer->kind,
                                .dtype = sums ? transfer->dtype : WK_U8,
                                .count = sums ? transfer->count : (int64_t)bytes,
                                .member_count = transfer->kind == WK_permute ? 0 : group->count,
                                .members = group->ascending,
                                .source = transfer->source,
                                .destination = transfer->destination,
                                .send = send,
                                .receive = receive};
    return self->transport->start(self->transport->context, &collective, &self->run->pending[bucket], error);
}

static wk_status finish(remote *self, void *pending, wk_error *error) {
    wk_status status = self->transport->wait(self->transport->context, pending, error);
    self->has_lost_track |= status != WK_OK;
    return status;
}

static wk_status wait_for(remote *self, int bucket, wk_error *error) {
    const wk_transfer *transfer = transfer_of(self, bucket);
    if (stays_here(self, transfer)) return WK_OK;
    WK_TRY(finish(self, self->run->pending[bucket], error));
    if (wk_receives_from_each(transfer->kind))
        reorder(wk_address_of(self->run, 0, transfer->receive), wk_block_bytes(transfer),
                transfer->group->ranks, transfer->group->count);
    return WK_OK;
}

static wk_status tell_verdict(remote *self, wk_error *error) {
    *self->told = *self->run->own_verdicts;
    wk_collective collective = {.kind = WK_all_gather,
                                .dtype = WK_U8,
                                .count = sizeof(wk_verdict),
                                .member_count = self->program->devices.count,
                                .members = self->program->everyone,
                                .send = self->told,
                                .receive = self->run->verdicts};
    wk_status status = self->transport->start(self->transport->context, &collective, &self->hearing, error);
    self->is_hearing = status == WK_OK;
    return status;
}

static wk_status hear_verdicts(remote *self, wk_error *error) {
    if (!self->is_hearing) return WK_OK;
    self->is_hearing = false;
    return finish(self, self->hearing, error);
}

static void compute(wk_team *team, void *run) { wk_run_subprogram(run, 0, team); }

static wk_status take_step(remote *self, wk_error *error) {
    const wk_partitioned *program = self->program;
    int number = self->run->step;
    const wk_action *step = &program->steps[number];
    if (step->kind == WK_START) return start(self, step->bucket, error);
    if (step->kind == WK_WAIT) return wait_for(self, step->bucket, error);
    if (number == program->commit) {
        WK_TRY(hear_verdicts(self, error));
        if (wk_first_verdict(self->run)) return WK_OK;
    }
    const wk_program *subprogram = program->plans[0].subprograms[number].program;
    if (subprogram)
        wk_with_team(subprogram->is_parallel ? subprogram->target.threads : 1, compute, self->run);
    return number == program->last_check ? tell_verdict(self, error) : WK_OK;
}

/* Waits for what is under way at the step that has failed. */
static void wind_down(remote *self) {
    const wk_action *steps = self->program->steps;
    wk_error ignored;
    hear_verdicts(self, &ignored);
    for (int late = self->run->step + 1; late < self->program->step_count; late++)
        for (int early = 0; steps[late].kind == WK_WAIT && early < self->run->step; early++)
            if (steps[early].kind == WK_START && steps[early].bucket == steps[late].bucket)
                wait_for(self, steps[late].bucket, &ignored);
}

wk_status wk_run_with_transport(wk_partitioned_run *run, bool *is_in_use, wk_error *error) {
    remote self = {.run = run,
                   .program = run->program,
                   .transport = run->program->transport,
                   .told = run->own_verdicts + 1};
    for (run->step = 0; run->step < self.program->step_count; run->step++) {
        wk_status status = take_step(&self, error);
        if (status == WK_OK) continue;
        wind_down(&self);
        *is_in_use = self.has_lost_track;
        return status;
    }
    return WK_OK;
}
