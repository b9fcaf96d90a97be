/* Running one device, whose collectives go through the host.
 *
 * A device that meets a bad value stops computing but goes on with its collectives, so that no other waits
 * for it in vain. After the last check the devices tell each other their verdicts, and none overwrites an
 * input before it has heard them all. */
#include "base/numbers.h"
#include "spmd/run.h"
#include <string.h>

typedef struct {
    wk_run_of_pieces *run;
    const wk_partitioned *program;
    const wk_transport *transport;
    wk_verdict *told; /* the device's own, as it was sent */
    void *hearing;
    bool is_hearing;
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

static wk_status wait_for(const remote *self, int bucket, wk_error *error) {
    const wk_transfer *transfer = transfer_of(self, bucket);
    if (stays_here(self, transfer)) return WK_OK;
    wk_status status = self->transport->wait(self->transport->context, self->run->pending[bucket], error);
    if (status == WK_OK && wk_receives_from_each(transfer->kind))
        reorder(wk_address_of(self->run, 0, transfer->receive), wk_block_bytes(transfer),
                transfer->group->ranks, transfer->group->count);
    return status;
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
    return self->transport->wait(self->transport->context, self->hearing, error);
}

static void compute(wk_team *team, void *run) { wk_run_piece(run, 0, team); }

/* Waits for what had started before the current step, and is to end after it. Returns whether all went well.
 */
static bool wind_down(remote *self) {
    const wk_action *steps = self->program->steps;
    wk_error ignored;
    bool is_quiet = hear_verdicts(self, &ignored) == WK_OK;
    for (int late = self->run->step + 1; late < self->program->step_count; late++)
        for (int early = 0; steps[late].kind == WK_WAIT && early < self->run->step; early++)
            if (steps[early].kind == WK_START && steps[early].bucket == steps[late].bucket)
                is_quiet &= wait_for(self, steps[late].bucket, &ignored) == WK_OK;
    return is_quiet;
}

wk_status wk_run_with_transport(wk_run_of_pieces *run, bool *is_in_use, wk_error *error) {
    const wk_partitioned *program = run->program;
    remote self = {run, program, program->transport, run->own_verdicts + 1, NULL, false};
    for (run->step = 0; run->step < program->step_count; run->step++) {
        const wk_action *step = &program->steps[run->step];
        const wk_program *piece = program->plans[0].pieces[run->step].program;
        wk_status status = WK_OK;
        if (step->kind == WK_START) status = start(&self, step->bucket, error);
        if (step->kind == WK_WAIT) status = wait_for(&self, step->bucket, error);
        if (run->step == program->commit) status = hear_verdicts(&self, error);
        *is_in_use = status != WK_OK && step->kind != WK_START;
        if (status == WK_OK && run->step == program->commit && wk_first_verdict(run)) break;
        if (status == WK_OK && piece)
            wk_with_team(piece->is_parallel ? piece->target.threads : 1, compute, run);
        if (run->step == program->last_check) status = tell_verdict(&self, error);
        if (status == WK_OK) continue;
        *is_in_use |= !wind_down(&self);
        return status;
    }
    return WK_OK;
}
