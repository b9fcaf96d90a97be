/* Barriers: choosing the records to run, running them as one program, and handing out the results. */
#include "base/memory.h"
#include "base/numbers.h"
#include "runtime/pool.h"
#include "spmd/process.h"
#include "trace/batch.h"

/* What a barrier is to run: what `storages` depend on, and the records up to the serial `until`. */
typedef struct {
    wk_storage *const *storages;
    int storage_count;
    bool flat;
    int64_t until;
    int64_t update;         /* as in wk_trace_sync */
    bool is_for_one_thread; /* `until` leaves other threads' records alone */
    bool steps_aside;       /* other threads may enter meanwhile */
} goal;

static void need(const wk_value *value) {
    if (value && value->record) value->record->needed = true;
}

/* Operands precede their users, so one backward sweep is enough. A thread waits for its own records in
 * another's program, as they may fail. */
static void mark_needed(int64_t serial, bool is_for_one_thread) {
    int64_t thread = wk_trace_thread();
    for (wk_record *record = wk_the_trace.last; record; record = record->earlier) {
        if (record->serial <= serial && !record->is_parked &&
            (record->thread == thread || !(is_for_one_thread || record->is_claimed)))
            record->needed = true;
        for (int i = 0; record->needed && i < record->operand_count; i++) need(record->operands[i]);
    }
}

void wk_mark_needed(int64_t serial) { mark_needed(serial, false); }

static void ask_for_flat_layouts(const goal *wanted, bool asking) {
    for (int i = 0; wanted->flat && i < wanted->storage_count; i++) {
        wk_storage *storage = wanted->storages[i];
        if (storage->value) storage->value->wanted_layout = asking ? &storage->placement : NULL;
    }
}

static wk_argument *list_arguments(wk_batch *batch, const wk_cached_program *cached) {
    wk_argument *arguments = WK_NEW(&batch->arena, wk_argument, batch->input_count + batch->offset_count);
    if (!arguments) return NULL;
    int count = 0;
    for (; count < batch->input_count; count++)
        arguments[count] = (wk_argument){batch->inputs[count]->memory.data, &batch->inputs[count]->handle};
    for (int i = 0; i < batch->offset_count; i++)
        if (cached->variable[i]) arguments[count++].data = &batch->offsets[i];
    for (int i = 0; i < batch->output_count; i++)
        if (batch->outputs[i].placement == WK_INTO_INPUT) arguments[batch->outputs[i].input].handle = NULL;
    return arguments;
}

static bool take_blocks(const wk_signature *signature, void **blocks) {
    for (int i = 0; i < signature->output_count; i++) {
        if (signature->outputs[i].input >= 0) continue;
        blocks[i] = wk_pool_take(signature->outputs[i].bytes);
        if (!blocks[i]) return false;
    }
    return true;
}

/* Gives each output its block, or the memory of the input that it overwrote. */
static void hand_out(const wk_batch *batch, const wk_signature *signature, void **blocks) {
    for (int i = 0; i < batch->output_count; i++) {
        const wk_port *port = &signature->outputs[i];
        wk_value *value = batch->outputs[i].value;
        if (!value) continue;
        value->sharding = port->sharding;
        value->is_result = value->is_placed = true;
        if (port->input >= 0) {
            wk_value *overwritten = batch->inputs[port->input];
            value->memory = overwritten->memory;
            value->layout = overwritten->layout;
            overwritten->memory = (wk_memory){0};
        } else {
            wk_value_give_memory(value, (wk_memory){.data = blocks[i], .bytes = port->bytes}, &port->layout);
            blocks[i] = NULL;
        }
    }
}

typedef struct {
    wk_batch *batch;
    wk_program *program;
    wk_effort before;
    wk_argument *arguments;
    void **blocks;
    uint64_t sample;
    bool may_free_inputs; /* so no other thread may enter */
    wk_fault fault;
    wk_trace_error *error;
    wk_status status;
} run;

static void run_program(void *context) {
    run *self = context;
    self->status = take_blocks(wk_program_signature(self->program), self->blocks)
                       ? wk_process_execute(self->program, self->sample, self->arguments, self->blocks,
                                            &self->fault, &self->error->error)
                       : wk_trace_no_memory(self->error);
}

static void finish_run(void *context) {
    const run *self = context;
    if (self->may_free_inputs) wk_batch_settle_inputs(self->batch);
    if (self->status != WK_OK) return;
    hand_out(self->batch, wk_program_signature(self->program), self->blocks);
    wk_report_run(self->batch, &self->before);
    wk_records_retire(self->batch->records, self->batch->record_count);
}

static wk_status execute(run *self, const wk_cached_program *cached) {
    wk_batch *batch = self->batch;
    self->program = cached->item.program;
    WK_TRY(wk_batch_restore_inputs(batch, self->program, self->error));
    self->arguments = list_arguments(batch, cached);
    self->blocks = WK_NEW(&batch->arena, void *, batch->output_count);
    if (!self->arguments || !self->blocks) return wk_trace_no_memory(self->error);
    self->sample = wk_process_shares(self->program) ? wk_batch_sample(batch) : 0;
    self->may_free_inputs = wk_batch_offer_inputs(batch, self->program);
    wk_work_aside(self->may_free_inputs ? NULL : batch->claim, run_program, finish_run, self);
    for (int i = 0; i < batch->output_count; i++)
        if (self->blocks[i])
            wk_pool_give(self->blocks[i], wk_program_signature(self->program)->outputs[i].bytes);
    return self->status;
}

/* Work that is kept only for its checks has no owner who could drop it, so it must not outlive a barrier
 * that cannot run it. */
static void abandon_checks(wk_batch *batch) {
    int count = 0;
    for (int r = 0; r < batch->record_count; r++)
        if (batch->records[r]->live_outputs == 0) batch->records[count++] = batch->records[r];
    wk_records_retire(batch->records, count);
}

static bool is_revoked(const wk_claim *claim) { return claim && claim->is_revoked; }

/* Work is dropped only while no other program runs, and by the trace as the failed batch found it. */
static bool can_blame(const wk_claim *claim) {
    return !(claim && claim->had_company) && !wk_has_claims(false);
}

/* Compiles the batch if `cached` is NULL. */
static wk_status run_whole(wk_batch *batch, const wk_cached_program *cached, wk_blame *blame) {
    run job = {.batch = batch, .before = wk_effort_so_far(), .error = &blame->error};
    wk_status status =
        cached ? WK_OK : wk_cached_program_make(batch, wk_trace_pause_host(), &cached, &blame->error.error);
    if (status == WK_OK && !is_revoked(batch->claim)) status = execute(&job, cached);
    if (status == WK_OK || status == WK_INTERRUPTED || !can_blame(batch->claim)) return status;
    if (status == WK_NO_MEMORY) {
        wk_blame_size(batch, blame);
    } else if (cached && status == WK_BAD_VALUE) {
        wk_blame_check(batch, cached, &job.fault, blame);
    } else if (cached && wk_process_shares(cached->item.program)) {
        wk_blame_peers(batch, blame);
    } else {
        abandon_checks(batch);
    }
    return status;
}

static wk_status run_piece(const goal *wanted, const wk_batch *whole, int start, int end, wk_blame *blame) {
    wk_batch piece;
    ask_for_flat_layouts(wanted, true);
    wk_status status =
        wk_batch_of(&piece, whole->records + start, end - start) ? WK_OK : wk_trace_no_memory(&blame->error);
    ask_for_flat_layouts(wanted, false);
    piece.claim = whole->claim;
    if (piece.claim) {
        piece.claim->records = whole->records + start;
        piece.claim->record_count = whole->record_count - start;
    }
    if (status == WK_OK)
        status = run_whole(&piece, wk_cached_program_find(&piece, wk_trace_pause_host()), blame);
    wk_batch_free(&piece);
    return status;
}

static wk_status run_batch(const goal *wanted, wk_batch *batch, wk_blame *blame) {
    const bool is_marked = wk_piece_end(batch, 0, false, wanted->update) < batch->record_count;
    const wk_cached_program *cached = is_marked ? NULL : wk_cached_program_find(batch, wk_trace_pause_host());
    if (cached) return run_whole(batch, cached, blame);
    wk_repeat layers = {0};
    /* Pieces of an optimizer's update could not all be undone. */
    const bool has_layers = !is_marked && !wanted->update && wk_find_layers(batch, &layers),
               is_long = !has_layers && wk_is_too_long(batch);
    if (!is_marked && !has_layers && !is_long) return run_whole(batch, NULL, blame);
    wk_status status = WK_OK;
    for (int done = 0, end = layers.start;
         status == WK_OK && done < batch->record_count && !is_revoked(batch->claim);
         done = end, end += layers.period) {
        if (!has_layers)
            end = wk_piece_end(batch, done, is_long, wanted->update);
        else if (end > layers.end)
            end = batch->record_count;
        if (end > done) status = run_piece(wanted, batch, done, end, blame);
    }
    return status;
}

/* Marks what the goal needs, once no other barrier is at work on any of it. */
static void mark_goal(const goal *wanted) {
    for (;;) {
        for (int i = 0; i < wanted->storage_count; i++) need(wanted->storages[i]->value);
        mark_needed(wanted->until, wanted->is_for_one_thread);
        if (!wk_has_claims(true)) return;
        if (wanted->steps_aside)
            wk_await_claims();
        else
            wk_revoke_claims(true);
    }
}

/* A watcher is told what the process's counters gained, and devices take their programs in one order. */
static bool may_step_aside(const goal *wanted) {
    return wanted->steps_aside && !wk_trace_is_watched() && wk_process_devices().count == 1;
}

static wk_status attempt(const goal *wanted, wk_claim *claim, wk_blame *blame) {
    wk_batch batch;
    mark_goal(wanted);
    ask_for_flat_layouts(wanted, true);
    wk_status status = wk_batch_gather(&batch) ? WK_OK : wk_trace_no_memory(&blame->error);
    ask_for_flat_layouts(wanted, false);
    if (status == WK_OK && batch.record_count > 0) {
        claim->records = batch.records;
        claim->record_count = batch.record_count;
        batch.claim = may_step_aside(wanted) ? claim : NULL;
        for (int i = 0; i < batch.output_count; i++)
            if (batch.outputs[i].value) wk_value_retain(batch.outputs[i].value);
        status = run_batch(wanted, &batch, blame);
        for (int i = 0; i < batch.output_count; i++) wk_value_release(batch.outputs[i].value);
    }
    wk_batch_free(&batch);
    return status;
}

static bool takes_second_chance(wk_status status, bool *has_had_one) {
    if (status == WK_BAD_VALUE || !wk_process_take_second_chance() || *has_had_one) return false;
    wk_run_inside_chores(); /* ends the storages that the host has just freed */
    return *has_had_one = true;
}

/* An optimizer's update is dropped whole. Where memory is short it goes first, as the rest may then fit. */
static void blame_update(int64_t start, wk_blame *blame) {
    if (blame->error.error.status == WK_NO_MEMORY) {
        blame->culprit = NULL;
        blame->since = start;
    } else if (blame->culprit) {
        blame->since = wk_min(blame->since, start);
    }
}

/* After a failure the barrier goes on with what is left, since an earlier call may fail too, and the first is
 * the one to report. Each round drops a record, so that comes to an end. */
static wk_status reach(goal wanted, wk_trace_error *error) {
    int64_t thread = wk_trace_thread(), first_failed = 0;
    bool has_had_second_chance = false;
    for (bool goes_on = true; goes_on;) {
        wk_blame blame = {.since = INT64_MAX, .thread = thread};
        wk_claim claim = {0};
        wk_status status = attempt(&wanted, &claim, &blame);
        if (status == WK_OK && !claim.is_revoked) break;
        if (status == WK_OK) continue;
        wanted.steps_aside = false;
        if (status != WK_INTERRUPTED && !can_blame(&claim)) { /* it is to fail again, alone */
            wk_revoke_claims(false);
            continue;
        }
        if (takes_second_chance(status, &has_had_second_chance)) continue;
        if (wanted.update && blame.thread == thread) blame_update(wanted.update, &blame);
        if (blame.culprit || blame.since < INT64_MAX) wk_drop_work(&blame);
        goes_on = status == WK_BAD_VALUE || (status == WK_NO_MEMORY && blame.since < INT64_MAX);
        if (blame.thread != thread) wk_tell_of_failure(&blame);
        if (blame.thread != thread && goes_on) continue;
        if (!first_failed || blame.since < first_failed) {
            first_failed = blame.since;
            *error = blame.error;
        }
        if (status == WK_NO_MEMORY)
            wanted = (goal){.until = blame.since - 1, .is_for_one_thread = wanted.is_for_one_thread};
    }
    return first_failed ? error->error.status : WK_OK;
}

/* Records a copy of a ready value that is split, or lies in another order than its storage. */
static bool record_flat_copy(wk_storage *storage) {
    wk_value *value = storage->value;
    if (!value || value->record) return true;
    if (value->sharding == WK_REPLICATED && wk_map_equal(&value->shape, &value->layout, &storage->placement))
        return true;
    wk_map identity = wk_map_row_major(&value->shape);
    wk_value *copy = wk_record_view(value, &value->shape, &identity);
    bool is_set = copy && wk_storage_write(storage, copy, &storage->placement);
    wk_value_release(copy);
    return is_set;
}

static wk_status run_round(const goal *wanted, wk_trace_error *error) {
    bool pending = false;
    for (int i = 0; i < wanted->storage_count; i++) {
        wk_storage *storage = wk_storage_awaited(wanted->storages[i]);
        if (!storage->value) continue;
        if (wk_value_check(storage->value, error) != WK_OK) return WK_BAD_VALUE;
        if (wanted->flat && !record_flat_copy(storage)) return wk_trace_no_memory(error);
        pending |= storage->value->record != NULL;
    }
    if (!pending) return WK_OK;
    WK_TRY(reach(*wanted, error));
    for (int i = 0; i < wanted->storage_count; i++) /* another thread's call may have failed */
        if (wanted->storages[i]->value) WK_TRY(wk_value_check(wanted->storages[i]->value, error));
    return WK_OK;
}

wk_status wk_run_storages(wk_storage *const *storages, int count, bool flat, wk_trace_error *error) {
    goal wanted = {.storages = storages, .storage_count = count, .flat = flat};
    WK_TRY(wk_hear_of_failure(error));
    wk_status status = run_round(&wanted, error);
    /* Storages that share a pending value may place it differently, and only one of them gets its wish. */
    if (status == WK_OK && flat) status = run_round(&wanted, error);
    for (int i = 0; status == WK_OK && i < count; i++)
        status = wk_value_restore(storages[i]->value, false, error);
    return status;
}

/* The second barrier runs what another thread has written meanwhile, and hears of a failure that one has met.
 */
wk_status wk_run_storages_aside(wk_storage *const *storages, int count, bool flat, wk_trace_error *error) {
    goal wanted = {.storages = storages, .storage_count = count, .flat = flat, .steps_aside = true};
    WK_TRY(wk_hear_of_failure(error));
    wk_status status = run_round(&wanted, error);
    if (status != WK_OK && !(status == WK_BAD_VALUE && error->occasion == WK_MET_AT_USE)) return status;
    return wk_run_storages(storages, count, flat, error);
}

wk_status wk_run_until(int64_t serial, wk_trace_error *error) {
    return reach((goal){.until = serial}, error);
}

wk_status wk_run_aside_until(int64_t serial, wk_trace_error *error) {
    WK_TRY(reach((goal){.until = serial, .steps_aside = true}, error));
    return wk_hear_of_failure(error);
}

wk_status wk_run_own_aside(wk_trace_error *error) {
    WK_TRY(wk_hear_of_failure(error));
    if (!wk_the_trace.first) return WK_OK;
    WK_TRY(reach((goal){.until = INT64_MAX, .is_for_one_thread = true, .steps_aside = true}, error));
    return wk_hear_of_failure(error);
}

/* Whether another thread has recorded since this one began what it has pending. Half of a step of that
 * thread's would make each program a new one. */
static bool records_in_company(void) {
    int64_t thread = wk_trace_thread();
    const wk_record *record = wk_the_trace.first;
    while (record && (record->thread != thread || record->is_parked)) record = record->later;
    while (record && record->thread == thread) record = record->later;
    return record != NULL;
}

wk_status wk_trace_sync(int64_t update, wk_trace_error *error) {
    wk_trace_enter();
    wk_status status = wk_hear_of_failure(error);
    goal wanted = {.until = wk_the_trace.serial,
                   .update = update,
                   .is_for_one_thread = update && records_in_company(),
                   .steps_aside = true};
    if (status == WK_OK) status = reach(wanted, error);
    if (status == WK_OK) status = wk_hear_of_failure(error);
    wk_trace_leave();
    return status;
}

wk_status wk_trace_compute(const wk_address *addresses, int count, bool flat, wk_trace_error *error) {
    if (count == 0) return WK_OK;
    wk_storage **storages = wk_alloc(sizeof(wk_storage *) * (size_t)count);
    if (!storages) return wk_trace_no_memory(error);
    wk_trace_enter();
    wk_status status = WK_OK;
    for (int i = 0; i < count; i++) {
        storages[i] = wk_storage_at(addresses[i], error);
        if (!storages[i]) status = WK_BAD_ARGUMENT;
        if (storages[i] && wk_storage_may_be_split(storages[i])) flat = false; /* a loan gathers a copy */
    }
    if (status == WK_OK) status = wk_run_storages_aside(storages, count, flat, error);
    wk_trace_leave();
    wk_free(storages);
    return status;
}
