/* Running a partitioned program. All memory is taken first, in one block. Devices in one process take each
 * step together, each on its own group of threads, and a collective happens where it is waited for.
 *
 * With more devices than threads, they take turns. A replicated argument is one array, updated once. With
 * several NUMA nodes, neighbouring devices share one, which holds their threads, shards and temporaries. */
#include "spmd/run.h"
#include "base/counters.h"
#include "base/error.h"
#include "base/memory.h"
#include "base/numa.h"
#include "base/numbers.h"
#include "runtime/pool.h"

/* For a device's own verdict and the copy that it sends, where the others' arrive from elsewhere. */
enum { SPARE_VERDICTS = 2 };

/* A subprogram's arguments follow the device's arena. */
static size_t arguments_offset(const wk_device_plan *plan) {
    return (size_t)wk_round_up((int64_t)plan->bytes, WK_ALIGNMENT);
}

void wk_run_subprogram(const wk_partitioned_run *run, int local, wk_team *team) {
    const wk_device_plan *plan = &run->program->plans[local];
    const wk_subprogram *subprogram = &plan->subprograms[run->step];
    wk_verdict *verdict = &run->own_verdicts[local];
    if (!subprogram->program || verdict->step != INT64_MAX) return;
    char *arena = run->arenas + run->pitch * (size_t)local;
    wk_argument *inputs = (wk_argument *)(arena + arguments_offset(plan));
    void **outputs = (void **)(inputs + plan->most_inputs);
    const wk_signature *signature = &subprogram->program->signature;
    for (int i = 0; i < signature->input_count; i++) {
        wk_place place = subprogram->inputs[i];
        inputs[i] = (wk_argument){wk_address_of(run, local, place),
                                  place.region == WK_IN_INPUT ? run->inputs[place.port].handle : NULL};
    }
    for (int i = 0; i < signature->output_count; i++)
        outputs[i] =
            signature->outputs[i].input < 0 ? wk_address_of(run, local, subprogram->outputs[i]) : NULL;
    wk_run_state state = {
        .inputs = inputs, .outputs = outputs, .arena = arena + subprogram->run_offset, .number = run->number};
    if (!wk_run_steps(subprogram->program, &state, team))
        *verdict = (wk_verdict){run->step, subprogram->origins[state.fault.node], state.fault.value};
}

/* Neighbouring devices share a node. One that would span several is left to the system. */
static int node_of(const wk_partitioned *program, int local) {
    int nodes = wk_numa_node_count(), devices = program->devices.local_count;
    return nodes > 1 && devices >= nodes ? local * nodes / devices : WK_ANY_NODE;
}

static void bring_memory_near(const wk_partitioned_run *run, int local, int node) {
    const wk_signature *signature = &run->program->program.signature;
    wk_numa_move(run->arenas + run->pitch * (size_t)local, run->pitch, node);
    for (int i = 0; i < signature->input_count; i++) {
        size_t pitch = signature->inputs[i].bytes / (size_t)run->program->devices.local_count;
        if (signature->inputs[i].sharding != WK_REPLICATED)
            wk_numa_move((char *)run->inputs[i].data + pitch * (size_t)local, pitch, node);
    }
}

static void take_step(wk_team *team, void *context, int local) {
    const wk_partitioned_run *run = context;
    const wk_action *step = &run->program->steps[run->step];
    if (step->kind == WK_WAIT)
        wk_move_blocks(run, step->bucket, local, team);
    else
        wk_run_subprogram(run, local, team);
}

static const wk_verdict *earlier(const wk_verdict *a, const wk_verdict *b) {
    return b->step < a->step || (b->step == a->step && b->node < a->node) ? b : a;
}

const wk_verdict *wk_first_verdict(const wk_partitioned_run *run) {
    const wk_verdict *first = run->verdicts;
    for (int device = 1; device < run->program->devices.count; device++)
        first = earlier(first, &run->verdicts[device]);
    first = earlier(first, run->own_verdicts);
    return first->step == INT64_MAX ? NULL : first;
}

static bool has_work(const wk_partitioned *program, int step) {
    for (int local = 0; local < program->devices.local_count; local++)
        if (program->plans[local].subprograms[step].program) return true;
    return program->steps[step].kind == WK_WAIT;
}

static int group_node(void *context, int local) {
    return node_of(((const wk_partitioned_run *)context)->program, local);
}

static void run_together(wk_team *team, void *context) {
    wk_partitioned_run *run = context;
    const wk_partitioned *program = run->program;
    wk_groups devices = {program->devices.local_count, program->threads_each, run->groups, group_node};
    for (run->step = 0; run->step < program->step_count; run->step++) {
        if (!has_work(program, run->step)) continue;
        if (run->step == program->shared_commit)
            wk_run_subprogram(run, 0, team);
        else
            wk_parallel_groups(team, &devices, take_step, run);
        if (run->step <= program->last_check && wk_first_verdict(run)) return;
    }
}

static void run_in_process(wk_partitioned_run *run) {
    const wk_partitioned *program = run->program;
    for (int local = 0; local < program->devices.local_count; local++)
        if (node_of(program, local) != WK_ANY_NODE) bring_memory_near(run, local, node_of(program, local));
    wk_with_team(program->program.target.threads, run_together, run);
}

/* Lays the run's memory out from `block` on, and returns its size. */
static size_t lay_out(wk_partitioned_run *run, char *block) {
    const wk_partitioned *program = run->program;
    for (const wk_device_plan *plan = program->plans; plan < program->plans + program->devices.local_count;
         plan++) {
        size_t bytes = arguments_offset(plan) + sizeof(wk_argument) * (size_t)plan->most_inputs +
                       sizeof(void *) * (size_t)plan->most_outputs;
        run->pitch = (size_t)wk_max((int64_t)run->pitch, wk_round_up((int64_t)bytes, WK_ALIGNMENT));
    }
    size_t groups;
    if (__builtin_mul_overflow(run->pitch, (size_t)program->devices.local_count, &groups) ||
        groups > SIZE_MAX / 4)
        return SIZE_MAX / 4;
    size_t verdicts = groups + wk_groups_bytes(program->devices.local_count, program->threads_each);
    size_t pending = verdicts + sizeof(wk_verdict) * (size_t)(program->devices.count + SPARE_VERDICTS);
    if (block) {
        run->arenas = block;
        run->groups = block + groups;
        run->verdicts = (wk_verdict *)(block + verdicts);
        run->pending = (void **)(block + pending);
    }
    return pending + sizeof(void *) * (size_t)program->bucket_count;
}

static wk_status report(const wk_partitioned_run *run, wk_fault *fault) {
    const wk_partitioned *program = run->program;
    const wk_verdict *verdict = wk_first_verdict(run);
    if (verdict) {
        *fault = (wk_fault){(wk_id)verdict->node, -1, verdict->value};
        for (int i = 0; i < program->check_count; i++)
            if (program->checks[i].node == verdict->node) fault->tag = program->checks[i].tag;
        return WK_BAD_VALUE;
    }
    for (int kind = 0; kind < WK_COLLECTIVE_COUNT; kind++) {
        wk_count(WK_COUNTER_collectives, program->plans[0].cost.collectives[kind]);
        wk_count(WK_COUNTER_collective_bytes, program->plans[0].cost.bytes[kind]);
    }
    return WK_OK;
}

wk_status wk_run_partitioned(wk_program *whole, const wk_argument *inputs, void *const *outputs,
                             wk_fault *fault, wk_error *error) {
    const wk_partitioned *program = (const wk_partitioned *)whole;
    bool is_remote = program->devices.local_count < program->devices.count, is_in_use = false;
    if (is_remote && !program->transport)
        return wk_fail(error, WK_BAD_ARGUMENT,
                       "the program is for %d devices, and has no way to reach the others",
                       program->devices.count);
    wk_partitioned_run run = {
        .program = program, .inputs = inputs, .outputs = outputs, .number = wk_next_run()};
    size_t bytes = lay_out(&run, NULL);
    char *block = wk_pool_take(bytes);
    if (!block)
        return wk_fail(error, WK_NO_MEMORY, "out of memory: a program needs %zu bytes of temporaries", bytes);
    lay_out(&run, block);
    run.own_verdicts = run.verdicts + (is_remote ? program->devices.count : 0);
    for (int i = 0; i < program->devices.count + SPARE_VERDICTS; i++)
        run.verdicts[i] = (wk_verdict){INT64_MAX, 0, 0};
    wk_status status = WK_OK;
    if (is_remote)
        status = wk_run_with_transport(&run, &is_in_use, error);
    else
        run_in_process(&run);
    if (status == WK_OK) status = report(&run, fault);
    if (!is_in_use) wk_pool_give(block, bytes);
    return status;
}
