/* Running a program. All memory that a run needs is taken before its first step; packing is optional. */
#include "base/counters.h"
#include "base/error.h"
#include "base/os.h"
#include "runtime/pool.h"
#include "runtime/step.h"
#include <inttypes.h>
#include <stdio.h>

typedef struct {
    const wk_program *program;
    const wk_argument *inputs;
    void *const *outputs;
    char *arena;
    void **addresses;
    int64_t *nanoseconds; /* by step, if times are asked for */
    uint64_t number;
    wk_fault fault;
    bool failed;
} run;

static void *address_of(const run *self, wk_place place) {
    char *base = place.region == WK_IN_ARENA   ? self->arena
                 : place.region == WK_IN_INPUT ? self->inputs[place.port].data
                                               : self->outputs[place.port];
    return base + place.offset;
}

static const float *packed_weight(const run *self, const wk_step *step, const wk_call *call) {
    wk_pack_cache *cache = step->pack ? self->inputs[step->places[1].port].packs : NULL;
    if (!cache) return NULL;
    struct wk_pack *unfilled;
    wk_pack_form form = {call->addresses[1], step->pack_key, step->needs.packed_bytes};
    float *packed = wk_pack_find(cache, form, self->number, &unfilled);
    if (unfilled) {
        step->pack(step, call, packed);
        wk_pack_publish(unfilled);
    }
    return packed;
}

static void find_scratch(const run *self, const wk_step *step, wk_workspace *workspace) {
    const wk_scratch *scratch = &step->needs.scratch;
    workspace->shared = self->arena + step->shared_offset;
    workspace->workers = step->has_own_workers ? workspace->shared + scratch->shared
                                               : self->arena + self->program->temporary_bytes;
    workspace->worker_stride = step->has_own_workers ? scratch->per_worker : self->program->worker_bytes;
}

static void run_steps(wk_team *team, void *context) {
    run *self = context;
    const wk_program *program = self->program;
    wk_call call = {.addresses = self->addresses,
                    .workspace = {.target = program->target, .team = team},
                    .fault = &self->fault};
    for (int i = 0; i < program->step_count && !self->failed; i++) {
        const wk_step *step = &program->steps[i];
        int64_t start = self->nanoseconds ? wk_os_nanoseconds() : 0;
        for (int j = 0; j < step->place_count; j++) self->addresses[j] = address_of(self, step->places[j]);
        find_scratch(self, step, &call.workspace);
        call.packed = packed_weight(self, step, &call);
        self->failed = !step->run(step, &call);
        if (self->nanoseconds) self->nanoseconds[i] = wk_os_nanoseconds() - start;
    }
}

static void print_times(const run *self) {
    const wk_program *program = self->program;
    (void)fprintf(stderr, "wick: ran %d steps with %zu bytes of temporaries\n", program->step_count,
                  program->temporary_bytes);
    for (int i = 0; i < program->step_count; i++)
        (void)fprintf(stderr, "%10.1f us  %s\n", (double)self->nanoseconds[i] / 1e3, program->steps[i].label);
}

wk_status wk_program_execute(wk_program *program, const wk_argument *inputs, void *const *outputs,
                             wk_fault *fault, wk_error *error) {
    static _Atomic uint64_t runs;
    int64_t start = wk_os_nanoseconds();
    bool is_timed = program->step_count && program->steps[0].label;
    size_t scratch_end = program->temporary_bytes + program->worker_bytes * (size_t)program->target.threads;
    size_t addresses_end = scratch_end + sizeof(void *) * (size_t)program->most_places;
    size_t bytes = addresses_end + (is_timed ? sizeof(int64_t) * (size_t)program->step_count : 0);
    char *arena = wk_pool_take(bytes);
    if (!arena)
        return wk_fail(error, WK_NO_MEMORY, "out of memory: a program needs %zu bytes of temporaries", bytes);
    run self = {.program = program,
                .inputs = inputs,
                .outputs = outputs,
                .arena = arena,
                .addresses = (void **)(arena + scratch_end),
                .nanoseconds = is_timed ? (int64_t *)(arena + addresses_end) : NULL,
                .number = ++runs};
    wk_with_team(program->is_parallel ? program->target.threads : 1, run_steps, &self);
    wk_count(WK_COUNTER_executions, 1);
    wk_count(WK_COUNTER_execute_ns, wk_os_nanoseconds() - start);
    if (is_timed && !self.failed) print_times(&self);
    wk_pool_give(arena, bytes);
    if (!self.failed) return WK_OK;
    if (fault) *fault = self.fault;
    if (self.fault.tag < 0)
        return wk_fail(error, WK_BAD_VALUE, "an index is out of bounds at %%%d", self.fault.node);
    return wk_fail(error, WK_BAD_VALUE, "the check at %%%d refused the value %" PRId64, self.fault.node,
                   self.fault.value);
}
