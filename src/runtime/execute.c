/* Running a program. All memory that a run needs is taken before its first step; packing is optional. */
#include "base/counters.h"
#include "base/error.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "base/os.h"
#include "runtime/lookups.h"
#include "runtime/observe.h"
#include "runtime/pool.h"
#include "runtime/step.h"
#include <inttypes.h>
#include <string.h>

static void find_scratch(const wk_program *program, const wk_run_state *self, const wk_step *step,
                         wk_workspace *workspace) {
    const wk_scratch *scratch = &step->work.scratch;
    workspace->shared = self->arena + step->shared_offset;
    workspace->workers =
        step->has_own_workers ? workspace->shared + scratch->shared : self->arena + program->temporary_bytes;
    workspace->worker_stride = step->has_own_workers ? scratch->per_worker : program->worker_bytes;
}

/* The addresses of the stored packs follow the scratch, and then a step's. */
static size_t scratch_end(const wk_program *program) {
    return program->temporary_bytes + program->worker_bytes * (size_t)program->target.threads;
}

static size_t rooms_start(const wk_program *program) {
    const int64_t addresses = (int64_t)sizeof(void *) * (program->stored_count + program->most_places);
    return scratch_end(program) + (size_t)wk_round_up(addresses, WK_ALIGNMENT);
}

size_t wk_run_bytes(const wk_program *program) { return rooms_start(program) + program->room_bytes; }

uint64_t wk_next_run(void) {
    static _Atomic uint64_t runs;
    return ++runs;
}

typedef struct {
    const wk_program *program;
    wk_run_state *run;
    wk_team *team;
    void **packs;
    bool runs_stages;
    bool has_packs;  /* from the last run */
    bool packs_last; /* those so far need nothing more of later runs */
    /* The steps that wait to be handed to the team together. */
    const wk_stage *pending;
    int pending_count;
} stepper;

static void *address_of(const stepper *self, wk_place place) {
    switch (place.region) {
    case WK_IN_INPUT: return (char *)self->run->inputs[place.port].data + place.offset;
    case WK_IN_OUTPUT: return (char *)self->run->outputs[place.port] + place.offset;
    case WK_IN_STORE: return self->packs[place.port];
    case WK_IN_PROGRAM: return (void *)(intptr_t)place.offset; /* NOLINT(performance-no-int-to-ptr) */
    default: return self->run->arena + place.offset;
    }
}

/* Of the weight that the step offers to the store, if it does. */
static wk_handle *handle_of(const stepper *self, const wk_step *step) {
    return step->stored ? self->run->inputs[*step->stored->derivation.inputs].handle : NULL;
}

static float *importance_for(const stepper *self, const wk_step *step) {
    const wk_handle *weight = handle_of(self, step);
    const int axis = weight && step->stored->shape.rank == 4 ? 1 : 2; /* a convolution's, or a matrix's */
    return weight && weight->channels == step->stored->shape.sizes[axis] ? weight->importance : NULL;
}

static inline wk_step_call bind_step(const stepper *self, const wk_step *step, void **addresses) {
    for (int i = 0; i < step->place_count; i++) addresses[i] = address_of(self, step->places[i]);
    wk_step_call call = {addresses, {.target = self->program->target, .team = self->team}, 0};
    find_scratch(self->program, self->run, step, &call.workspace);
    return call;
}

static inline bool do_work(const stepper *self, const wk_step *step) {
    void **addresses = self->packs + self->program->stored_count;
    wk_step_call call = bind_step(self, step, addresses);
    if (step->kind == WK_PACKS) addresses[2] = importance_for(self, step);
    if (step->work.run(step->work.plan, &call)) return true;
    self->run->fault = (wk_fault){step->origin, step->tag, call.refused};
    return false;
}

static bool is_interrupted(const wk_run_state *run) {
    return run->interrupts && *run->interrupts != run->interrupts_seen;
}

/* A stage's start is a chain of loads that the last run has left cold. */
static void prefetch_plans(const wk_program *program, const wk_stage *stage) {
    enum { PLAN_LINES = 8, PLACE_LINES = 3, STEP_LINES = 3 };
    if (!stage[1].tasks) return;
    const wk_step *next = &program->steps[stage[1].index], *later = &program->steps[stage[2].index];
    for (size_t line = 0; line < PLAN_LINES; line++) {
        const size_t offset = line * WK_ALIGNMENT;
        __builtin_prefetch((const char *)next->work.plan + offset);
        if (line < PLACE_LINES) __builtin_prefetch((const char *)next->places + offset);
        if (line < STEP_LINES) __builtin_prefetch((const char *)later + offset);
    }
}

/* On any worker. One that waits for a stage which was left out sees the interrupt too. */
static void run_stage(void *context, int64_t index, int worker) {
    const stepper *self = context;
    const wk_step *step = &self->program->steps[index];
    if (index < self->program->harmless_steps && is_interrupted(self->run)) return;
    prefetch_plans(self->program, step->stage);
    void *addresses[WK_MOST_STAGE_PLACES];
    wk_step_call call = bind_step(self, step, addresses);
    if (step->stage->tasks == 1)
        call.workspace.team = NULL, call.workspace.workers = wk_worker_scratch(&call.workspace, worker);
    step->work.run(step->work.plan, &call);
}

/* False if they were interrupted. */
static bool run_pending(stepper *self) {
    const int count = self->pending_count;
    if (!count) return true;
    self->pending_count = 0;
    if (count == 1) return do_work(self, &self->program->steps[self->pending->index]);
    wk_parallel_stages(self->team, self->pending, count, run_stage, self);
    return !(self->run->was_interrupted =
                 self->pending->index < self->program->harmless_steps && is_interrupted(self->run));
}

/* A mapped weight can move only once it has been read, and a decoder's first runs read the prompt. */
enum { PLACING_RUNS = 4 };

/* Counts the run, if it is among the first of a program, a weight or a pack. Only the leader places. */
static void place_if_new(stepper *self, atomic_int *runs) {
    if (!wk_spans_nodes(self->team) || *runs >= PLACING_RUNS) return;
    ++*runs;
    run_pending(self);
    self->runs_stages = self->packs_last = false;
    wk_allow_placing(self->team, true);
}

static wk_kept *find_pack(const stepper *self, const wk_step *step) {
    const wk_run_state *run = self->run;
    return wk_store_find_pack(&step->stored->derivation, run->inputs, run->number, step->stored->timing,
                              step->stored->stands_in);
}

static void fill_pack(const stepper *self, const wk_step *step, wk_kept *kept) {
    self->packs[step->places[1].port] = kept->data;
    do_work(self, step);
    wk_store_filled(kept, &step->stored->derivation, self->run->inputs);
    wk_count(WK_COUNTER_weight_packs, 1);
}

/* The handle of the weight that the step packs, if that lies in a mapped file. */
static const wk_handle *mapped_weight(const stepper *self, const wk_step *step) {
    const wk_handle *handle = handle_of(self, step);
    return handle && handle->mapped_bytes ? handle : NULL;
}

/* A weight is in memory twice while it is packed. So all mapped weights from this step on leave memory first,
 * with what the compile has freed, and are then packed from the largest to the smallest, which keeps the peak
 * at the packs' total. */
static void pack_mapped_weights(const stepper *self, const wk_step *first, wk_kept *claimed) {
    const wk_step *end = self->program->steps + self->program->step_count;
    for (const wk_step *step = first; step < end; step++) {
        const wk_handle *weight = mapped_weight(self, step);
        if (weight) wk_os_drop_file_pages(weight->mapping, weight->mapped_bytes);
    }
    wk_os_trim_heap();
    fill_pack(self, first, claimed);
    for (int magnitude = 63; magnitude >= 0; magnitude--)
        for (const wk_step *step = first + 1; step < end; step++) {
            if (!mapped_weight(self, step) || step->stored->derivation.bytes >> magnitude != 1) continue;
            wk_kept *kept = find_pack(self, step);
            if (kept && !kept->is_filled) fill_pack(self, step, kept);
        }
}

/* Only a pack that needs work comes between stages. */
static void find_or_pack(stepper *self, const wk_step *step) {
    wk_kept *kept = find_pack(self, step);
    if (kept ? !kept->is_filled : step->stored->has_room) run_pending(self);
    if (kept) place_if_new(self, &kept->handle.placing_runs);
    wk_place result = step->places[1];
    const bool has_room = step->stored->has_room;
    self->packs[result.port] = kept       ? kept->data
                               : has_room ? self->run->arena + rooms_start(self->program) + result.offset
                                          : NULL;
    if (!kept) {
        self->packs_last = false;
        if (has_room) do_work(self, step);
        return;
    }
    if (!kept->is_filled) (mapped_weight(self, step) ? pack_mapped_weights : fill_pack)(self, step, kept);
    /* At once, so that the next pack can take the weight's pages. */
    wk_handle *weight = handle_of(self, step);
    if (weight->give_way) weight->give_way(weight, self->program, step, kept->data);
    /* The device counts such lookups, to decide when a weight gives way. */
    if (step->stored->timing == WK_PACK_WHEN_ASKED_AGAIN) self->packs_last = false;
}

/* A pack would not take such a weight's place, but come on top. Of a mapped table, only what is read takes
 * memory. */
static void note_plain_reads(stepper *self) {
    for (int i = 0; i < self->program->input_use_count; i++) {
        const wk_input_use *use = &self->program->input_uses[i];
        wk_handle *handle = use->is_read && !use->is_small ? self->run->inputs[i].handle : NULL;
        if (handle && handle->asks && (use->is_multiplied || !handle->mapped_bytes)) handle->asks = 0;
        if (handle && use->is_multiplied) place_if_new(self, &handle->placing_runs);
    }
}

static bool may_give_way(const wk_program *program, const wk_run_state *run) {
    for (int i = 0; i < program->input_use_count; i++)
        if (program->input_uses[i].only_pack && run->inputs[i].handle && run->inputs[i].handle->give_way)
            return true;
    return false;
}

static inline bool run_step(void *context, int index) {
    stepper *self = context;
    const wk_step *step = &self->program->steps[index];
    const int harmless = self->program->harmless_steps;
    const bool joins = step->stage && self->runs_stages;
    if ((index == harmless || !(joins || step->stored)) && !run_pending(self)) return false;
    if (index <= harmless && is_interrupted(self->run)) {
        self->run->was_interrupted = true;
        return false;
    }
    if (!step->stored && !joins) return do_work(self, step);
    if (step->stored && !self->has_packs) find_or_pack(self, step);
    if (joins && !self->pending_count++) self->pending = step->stage;
    return !self->run->was_interrupted;
}

/* An observer sees each step end before the next begins. */
static bool run_steps(const wk_program *program, wk_run_state *run, wk_team *team, atomic_int *first_runs) {
    const bool is_observed = wk_is_observed(program);
    stepper self = {program, run, team, (void **)(run->arena + scratch_end(program)),
                    .runs_stages = !is_observed && wk_team_threads(team) == program->target.threads};
    const size_t pack_bytes = sizeof *self.packs * (size_t)program->stored_count;
    wk_lookups *found = program->pack_lookups ? wk_lookups_take(program->pack_lookups, run->inputs,
                                                                program->input_use_count, pack_bytes)
                                              : NULL;
    void *last_packs = found ? found->inputs + program->input_use_count : NULL;
    self.packs_last = true;
    self.has_packs = found && found->are_valid && !may_give_way(program, run);
    if (self.has_packs) memcpy((void *)self.packs, last_packs, pack_bytes);
    if (first_runs) place_if_new(&self, first_runs);
    note_plain_reads(&self);
    bool succeeded = !is_observed || wk_run_observed(program, run_step, &self);
    for (int i = 0; succeeded && !is_observed && i < program->step_count; i++) succeeded = run_step(&self, i);
    succeeded = succeeded && run_pending(&self);
    wk_allow_placing(team, false);
    if (found && !self.has_packs && (found->are_valid = succeeded && self.packs_last))
        memcpy(last_packs, (void *)self.packs, pack_bytes);
    if (found) wk_lookups_keep(program->pack_lookups, found);
    return succeeded;
}

bool wk_run_steps(const wk_program *program, wk_run_state *run, wk_team *team) {
    return run_steps(program, run, team, NULL);
}

typedef struct {
    wk_program *program;
    wk_run_state run;
    bool succeeded;
} job;

static void run_job(wk_team *team, void *context) {
    job *self = context;
    self->succeeded = run_steps(self->program, &self->run, team, &self->program->first_runs);
}

/* A small program allocates nothing. The sanitizer, though, should know the bounds of every arena. */
#ifdef __SANITIZE_ADDRESS__
enum { MOST_ON_STACK = 0 };
#else
enum { MOST_ON_STACK = 32 << 10 };
#endif

static _Thread_local const atomic_uint *heeded_interrupts;
static _Thread_local unsigned interrupts_seen;

void wk_heed_interrupts(const atomic_uint *count) {
    heeded_interrupts = count;
    if (count) interrupts_seen = *count;
}

static wk_status run_alone(wk_program *program, const wk_argument *inputs, void *const *outputs,
                           wk_fault *fault, wk_error *error) {
    size_t bytes = wk_run_bytes(program);
    _Alignas(WK_ALIGNMENT) char small[MOST_ON_STACK + 1];
    char *arena = bytes < sizeof small ? small : wk_pool_take(bytes);
    if (!arena)
        return wk_fail(error, WK_NO_MEMORY, "out of memory: a program needs %zu bytes of temporaries", bytes);
    job self = {
        program, {.inputs = inputs, .outputs = outputs, .arena = arena, .number = wk_next_run()}, false};
    self.run.interrupts = heeded_interrupts;
    if (self.run.interrupts) self.run.interrupts_seen = interrupts_seen;
    wk_with_team(program->is_parallel ? program->target.threads : 1, run_job, &self);
    if (arena != small) wk_pool_give(arena, bytes);
    if (self.run.was_interrupted) return wk_fail(error, WK_INTERRUPTED, "the run was interrupted");
    *fault = self.run.fault;
    return self.succeeded ? WK_OK : WK_BAD_VALUE;
}

wk_status wk_execute_body(wk_program *program, const wk_argument *inputs, void *const *outputs,
                          wk_fault *fault, wk_error *error) {
    int64_t start = wk_os_nanoseconds();
    wk_fault found = {0};
    wk_status status = (program->run_subprograms ? program->run_subprograms
                                                 : run_alone)(program, inputs, outputs, &found, error);
    wk_count(WK_COUNTER_executions, status != WK_NO_MEMORY && status != WK_INTERRUPTED);
    wk_count(WK_COUNTER_execute_ns, wk_os_nanoseconds() - start);
    if (status != WK_BAD_VALUE) return status;
    if (fault) *fault = found;
    if (found.tag < 0) return wk_fail(error, WK_BAD_VALUE, "an index is out of bounds at %%%d", found.node);
    return wk_fail(error, WK_BAD_VALUE, "the check at %%%d refused the value %" PRId64, found.node,
                   found.value);
}

wk_status wk_program_execute(wk_program *program, const wk_argument *inputs, void *const *outputs,
                             wk_fault *fault, wk_error *error) {
    return (program->prelude ? program->execute_with_prelude : wk_execute_body)(program, inputs, outputs,
                                                                                fault, error);
}
