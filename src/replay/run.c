/* Running a plan on storages. All that can fail comes before the first change. The program runs outside the
 * lock, with a reference to each value that it only reads, and a claim on each storage that it writes to. */
#include "base/counters.h"
#include "base/memory.h"
#include "replay/plan.h"
#include "runtime/pool.h"
#include "trace/batch.h"
#include <string.h>

typedef struct {
    wk_storage *storage;
    int64_t offset;
    wk_value *held; /* a reference to the contents of one that is only read */
    wk_value *next; /* what a storage that is overwritten whole is to get */
} binding;

typedef struct {
    const wk_plan *plan;
    binding *bindings; /* by span */
    wk_argument *arguments;
    int64_t *words;     /* by input */
    wk_value **weights; /* by input: the value whose handle it brings, or NULL */
    void **blocks;
    wk_generator generator; /* as the run found it */
    wk_status status;
    wk_trace_error *error;
} run;

static bool is_whole(const wk_span *span, const binding *bound) {
    return bound->storage->bytes == span->bytes;
}

static bool needs_contents(const wk_span *span, const binding *bound) {
    return span->is_read || (span->is_written && !is_whole(span, bound));
}

/* The tape saw them apart. A body may also have asked whether two tensors are one. */
static bool meets_earlier(const run *self, int index) {
    const wk_span *spans = self->plan->spans;
    const binding *bound = &self->bindings[index];
    for (int i = 0; i < index; i++) {
        const binding *other = &self->bindings[i];
        if (other->storage != bound->storage || spans[i].is_result) continue;
        bool overlaps = other->offset < bound->offset + spans[index].bytes &&
                        bound->offset < other->offset + spans[i].bytes;
        if (other->offset == bound->offset || (overlaps && (spans[i].is_written || spans[index].is_written)))
            return true;
    }
    return false;
}

static bool find_storages(const run *self, const wk_address *tensors) {
    const wk_plan *plan = self->plan;
    for (const wk_neighbour *each = plan->neighbours; each < plan->neighbours + plan->neighbour_count; each++)
        if (tensors[each->tensor] - tensors[each->first] != each->distance) return false;
    int64_t sweep = ++wk_the_trace.sweep;
    for (int i = 0; i < plan->span_count; i++) {
        const wk_span *span = &plan->spans[i];
        wk_trace_error unused;
        wk_storage *storage = wk_storage_at(tensors[span->tensor], &unused);
        binding *bound = &self->bindings[i];
        *bound = (binding){storage, wk_address_offset(tensors[span->tensor]), NULL, NULL};
        if (!storage || bound->offset + span->bytes > storage->bytes || wk_storage_may_be_split(storage) ||
            storage->precision != span->precision)
            return false;
        if (span->is_result) continue;
        if (storage->sweep == sweep && meets_earlier(self, i)) return false;
        storage->sweep = sweep;
    }
    return true;
}

static bool is_flat(const wk_storage *storage) {
    const wk_value *value = storage->value;
    return value && !value->record && !value->failed &&
           wk_map_equal(&value->shape, &value->layout, &storage->placement);
}

/* Gives the storages contents that the program can take. Those that have failed are left for the body to
 * meet. */
static wk_status prepare_storages(const run *self, bool *is_ready, wk_trace_error *error) {
    *is_ready = false;
    for (int i = 0; i < self->plan->span_count; i++) {
        const wk_span *span = &self->plan->spans[i];
        wk_storage *storage = self->bindings[i].storage;
        if (!needs_contents(span, &self->bindings[i])) continue;
        if (storage->value && storage->value->failed) return WK_OK;
        bool writes = span->is_written;
        if (!is_flat(storage) || (writes && (storage->value->references > 1 || storage->value->stand_in)))
            WK_TRY(wk_storage_make_flat(storage, writes, error));
    }
    *is_ready = true;
    return WK_OK;
}

static char *memory_of(const binding *bound) {
    return (char *)bound->storage->value->memory.data + bound->offset;
}

/* What is kept under a value's handle was derived from just that value. */
static bool is_weight(const wk_span *span, const wk_value *value, const wk_port *port) {
    return !span->is_written && value->dtype == port->dtype && wk_shape_equal(&value->shape, &port->shape) &&
           wk_map_equal(&value->shape, &value->layout, &port->layout);
}

/* Gives memory to each input that the program will not find in a pack. */
static wk_status find_weights(const run *self, const wk_batch *batch, const wk_signature *signature) {
    const wk_plan *plan = self->plan;
    for (int i = 0; i < plan->feed_count; i++) {
        const wk_feed *feed = &plan->feeds[i];
        if (feed->kind != WK_FEED_SPAN) continue;
        wk_value *value = self->bindings[feed->index].storage->value;
        if (is_weight(&plan->spans[feed->index], value, &signature->inputs[i]))
            self->weights[i] = value;
        else if (value->stand_in)
            WK_TRY(wk_value_restore(value, false, self->error));
    }
    return wk_batch_restore_inputs(batch, plan->program, self->error);
}

static int64_t offset_after(const run *self, int64_t distance) {
    return (int64_t)((uint64_t)self->generator.offset + (uint64_t)distance);
}

static wk_argument argument_for(const run *self, int input, const int64_t *numbers) {
    const wk_feed *feed = &self->plan->feeds[input];
    int64_t *word = &self->words[input];
    wk_value *weight = self->weights[input];
    switch (feed->kind) {
    case WK_FEED_CONSTANT: return (wk_argument){feed->constant->memory.data, NULL};
    case WK_FEED_VARIABLE: *word = numbers[feed->index]; break;
    case WK_FEED_SEED: *word = self->generator.seed; break;
    case WK_FEED_OFFSET: *word = offset_after(self, feed->index); break;
    case WK_FEED_SPAN:
        return weight ? (wk_argument){weight->memory.data, &weight->handle}
                      : (wk_argument){memory_of(&self->bindings[feed->index]), NULL};
    }
    return (wk_argument){word, NULL};
}

static bool take_memory(const run *self, const wk_signature *signature) {
    for (int i = 0; i < signature->output_count; i++) {
        const wk_port *port = &signature->outputs[i];
        if (port->input >= 0) continue;
        self->blocks[i] = wk_pool_take(port->bytes);
        if (!self->blocks[i]) return false;
        int target = self->plan->targets[i];
        binding *bound = &self->bindings[target < 0 ? 0 : target];
        if (target < 0 || !is_whole(&self->plan->spans[target], bound)) continue;
        bound->next = wk_value_new(port->dtype, &port->shape);
        if (!bound->next) return false;
    }
    return true;
}

static void hand_out(const run *self, int output, const wk_port *port) {
    const binding *bound = &self->bindings[self->plan->targets[output]];
    if (bound->next) {
        wk_value_give_memory(bound->next, (wk_memory){.data = self->blocks[output], .bytes = port->bytes},
                             &port->layout);
        bound->next->is_result = bound->next->is_placed = true;
        wk_storage_set(bound->storage, bound->next, &port->layout);
        self->blocks[output] = NULL;
        return;
    }
    wk_value_will_change(bound->storage->value);
    if (port->input < 0) memcpy(memory_of(bound), self->blocks[output], port->bytes);
}

/* A result may reuse the storage of a tensor that the step wrote to and then dropped, so results come last.
 */
static void hand_out_all(const run *self, const wk_signature *signature) {
    for (int results = 0; results < 2; results++)
        for (int i = 0; i < signature->output_count; i++)
            if (self->plan->targets[i] >= 0 && self->plan->spans[self->plan->targets[i]].is_result == results)
                hand_out(self, i, &signature->outputs[i]);
}

static void hold_storages(const run *self, wk_claim *claim) {
    const wk_plan *plan = self->plan;
    for (int i = 0; i < plan->span_count; i++) {
        binding *bound = &self->bindings[i];
        if (plan->spans[i].is_written) {
            bound->storage->claim = claim;
        } else if (plan->spans[i].is_read) {
            bound->held = wk_value_retain(bound->storage->value);
            bound->held->uses = 1;
        }
    }
}

static void run_program(void *context) {
    run *self = context;
    self->status =
        wk_program_execute(self->plan->program, self->arguments, self->blocks, NULL, &self->error->error);
}

static void finish_run(void *context) {
    const run *self = context;
    const wk_plan *plan = self->plan;
    if (self->status == WK_OK) hand_out_all(self, wk_program_signature(plan->program));
    for (int i = 0; i < plan->span_count; i++)
        if (plan->spans[i].is_written) self->bindings[i].storage->claim = NULL;
}

/* Sets the run's status. */
static void execute(run *self, const int64_t *numbers) {
    const wk_plan *plan = self->plan;
    const wk_signature *signature = wk_program_signature(plan->program);
    wk_claim claim = {0};
    wk_batch batch = {.inputs = self->weights, .input_count = plan->feed_count};
    self->status = find_weights(self, &batch, signature);
    if (self->status == WK_OK && !take_memory(self, signature)) self->status = WK_NO_MEMORY;
    if (self->status == WK_OK) {
        for (int i = 0; i < plan->feed_count; i++) self->arguments[i] = argument_for(self, i, numbers);
        hold_storages(self, &claim);
        bool may_free_inputs = wk_batch_offer_inputs(&batch, plan->program);
        wk_work_aside(may_free_inputs || wk_trace_is_watched() ? NULL : &claim, run_program, finish_run,
                      self);
        if (may_free_inputs) wk_batch_settle_inputs(&batch);
    }
    for (int i = 0; i < plan->span_count; i++) {
        if (self->bindings[i].held) wk_value_release(self->bindings[i].held);
        if (self->bindings[i].next) wk_value_release(self->bindings[i].next);
    }
    for (int i = 0; i < plan->target_count; i++)
        if (self->blocks[i]) wk_pool_give(self->blocks[i], signature->outputs[i].bytes);
}

static wk_status run_inside(run *self, const wk_address *tensors, const int64_t *numbers, bool *has_run) {
    const wk_plan *plan = self->plan;
    if (wk_trace_pause_host() != plan->threads || wk_settings_epoch() != plan->epoch) return WK_OK;
    WK_TRY(wk_run_own_aside(self->error)); /* A failure of earlier work could not undo this run's writes. */
    bool is_ready = find_storages(self, tensors);
    if (is_ready) WK_TRY(prepare_storages(self, &is_ready, self->error));
    if (!is_ready) return WK_OK;
    wk_generator *generator = &wk_the_trace.generator;
    self->generator = *generator;
    const int64_t end = generator->offset = offset_after(self, plan->random_count);
    if (plan->program) execute(self, numbers);
    *has_run = self->status == WK_OK;
    wk_count(WK_COUNTER_replays, *has_run);
    /* Another thread may have drawn meanwhile. */
    if (!*has_run && generator->seed == self->generator.seed && generator->offset == end)
        *generator = self->generator;
    return self->status == WK_INTERRUPTED ? WK_INTERRUPTED : WK_OK;
}

wk_status wk_plan_run(const wk_plan *plan, const wk_address *tensors, const int64_t *numbers, bool *has_run,
                      wk_trace_error *error) {
    *has_run = false;
    run self = {.plan = plan, .error = error};
    self.bindings =
        wk_alloc(sizeof(binding) * (size_t)(plan->span_count + 1) +
                 (sizeof(wk_argument) + sizeof(int64_t) + sizeof(wk_value *)) * (size_t)plan->feed_count +
                 sizeof(void *) * (size_t)plan->target_count);
    if (!self.bindings) return WK_OK;
    self.arguments = (wk_argument *)(self.bindings + plan->span_count + 1);
    self.words = (int64_t *)(self.arguments + plan->feed_count);
    self.weights = (wk_value **)(self.words + plan->feed_count);
    self.blocks = (void **)(self.weights + plan->feed_count);
    wk_trace_enter();
    wk_status status = run_inside(&self, tensors, numbers, has_run);
    wk_trace_leave();
    wk_free(self.bindings);
    return status;
}
