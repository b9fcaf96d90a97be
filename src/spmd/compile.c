/* The way from a graph of whole values to a partitioned program. Each local device gets a graph of its own,
 * so that its shards have their exact sizes and its slices are plain views. Subprograms that come out the
 * same share one program. */
#include "base/counters.h"
#include "base/error.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "base/os.h"
#include "compiler/assemble.h"
#include "passes/passes.h"
#include "runtime/debug.h"
#include "spmd/partitioned.h"
#include "spmd/partitioner/passes.h"
#include "spmd/partitioner/rules.h"
#include <string.h>

typedef struct {
    const wk_graph *graph;
    const wk_spmd_request *request;
    const wk_settings *settings;
    wk_partitioned *program;
    wk_problem problem;
    const wk_graph *prelude;
    wk_port *outputs;
    wk_arena scratch; /* for one device at a time */
    int64_t pipeline_ns;
} compilation;

static wk_sharding given_for_input(const wk_spmd_request *request, int input) {
    return request->inputs ? request->inputs[input] : WK_REPLICATED;
}

static wk_sharding given_for_output(const wk_graph *graph, const wk_spmd_request *request, int number) {
    const wk_graph_output *output = &graph->outputs[number];
    if (output->placement == WK_INTO_INPUT) return given_for_input(request, output->input);
    wk_sharding given = request->outputs ? request->outputs[number] : WK_REPLICATED;
    const wk_node *node = &graph->nodes[output->value];
    return given == WK_ANY_SHARDING && node->op == WK_OP_shard ? (wk_sharding)node->attributes[0] : given;
}

static wk_status check_request(const wk_graph *graph, const wk_spmd_request *request, wk_error *error) {
    wk_devices devices = request->devices;
    bool runs_all = devices.first == 0 && devices.local_count == devices.count;
    bool runs_one = devices.local_count == 1 && devices.first >= 0 && devices.first < devices.count;
    if (devices.count < 1 || devices.count > WK_MAX_DEVICES || !(runs_all || runs_one))
        return wk_fail(error, WK_BAD_ARGUMENT,
                       "a process runs all of the %d devices or one, not %d from %d on", devices.count,
                       devices.local_count, devices.first);
    for (int i = 0; i < graph->input_count; i++)
        WK_TRY(wk_sharding_check(given_for_input(request, i), &graph->nodes[graph->inputs[i]].shape,
                                 devices.count, error));
    for (const wk_node *node = graph->nodes; node < graph->nodes + graph->node_count; node++)
        if (node->op == WK_OP_shard)
            WK_TRY(wk_sharding_check((wk_sharding)node->attributes[0], &node->shape, devices.count, error));
    for (int i = 0; i < graph->output_count; i++) {
        wk_sharding given = given_for_output(graph, request, i);
        if (given != WK_ANY_SHARDING)
            WK_TRY(
                wk_sharding_check(given, &graph->nodes[graph->outputs[i].value].shape, devices.count, error));
    }
    return WK_OK;
}

/* The first sharding orders the grid. It is one with the fewest replicas, as that says most about its mesh,
 * and among those the largest value's. */
typedef struct {
    wk_sharding *shardings;
    int count;
    int64_t first_size;
} census;

static void note_sharding(census *self, wk_sharding sharding, const wk_node *node) {
    if (sharding == WK_REPLICATED || sharding == WK_ANY_SHARDING) return;
    self->shardings[self->count++] = sharding;
    int fewer = wk_sharding_tiling(self->shardings[0])->replicas - wk_sharding_tiling(sharding)->replicas;
    if (fewer < 0 || (fewer == 0 && wk_shape_count(&node->shape) <= self->first_size)) return;
    self->first_size = wk_shape_count(&node->shape);
    self->shardings[self->count - 1] = self->shardings[0];
    self->shardings[0] = sharding;
}

static wk_grid choose_grid(const wk_problem *problem, wk_arena *arena) {
    const wk_graph *graph = problem->graph;
    census all = {WK_NEW(arena, wk_sharding, graph->node_count + graph->output_count), 0, 0};
    for (int i = 0; i < graph->input_count; i++)
        note_sharding(&all, problem->inputs[i], &graph->nodes[graph->inputs[i]]);
    for (const wk_node *node = graph->nodes; node < graph->nodes + graph->node_count; node++)
        if (node->op == WK_OP_shard) note_sharding(&all, (wk_sharding)node->attributes[0], node);
    for (int i = 0; i < graph->output_count; i++)
        note_sharding(&all, problem->outputs[i], &graph->nodes[graph->outputs[i].value]);
    return wk_grid_for(all.shardings, all.count);
}

static void pose_problem(compilation *self, wk_arena *arena) {
    const wk_graph *graph = self->graph;
    wk_sharding *outputs = WK_NEW(arena, wk_sharding, graph->output_count);
    for (int i = 0; i < graph->output_count; i++) outputs[i] = given_for_output(graph, self->request, i);
    graph = wk_drop_dead(wk_remove_degenerate(graph, arena), arena);
    if (!(self->settings->disabled_passes >> WK_PASS_SIMPLIFY & 1)) graph = wk_simplify(graph, arena);
    /* A prelude runs on one device, so it takes whole inputs. */
    if (!self->request->inputs) graph = wk_fold_frozen(graph, &self->prelude, arena);
    wk_sharding *inputs = WK_NEW(arena, wk_sharding, graph->input_count);
    for (int i = 0; i < graph->input_count; i++) inputs[i] = given_for_input(self->request, i);
    self->problem = (wk_problem){.graph = graph, .inputs = inputs, .outputs = outputs};
    self->problem.grid = choose_grid(&self->problem, arena);
    self->problem.wishes = wk_propagate(&self->problem, arena);
}

static void shard_ports(const compilation *self, wk_port *ports, int count, const wk_sharding *shardings) {
    for (wk_port *port = ports; port < ports + count; port++) {
        port->sharding = *shardings++;
        if (port->sharding == WK_REPLICATED) continue;
        port->bytes = wk_shard_pitch(port->sharding, port->dtype, &port->shape) *
                      (size_t)self->request->devices.local_count;
    }
}

static void describe_ports(compilation *self) {
    wk_program *whole = &self->program->program;
    whole->signature = wk_signature_of(self->problem.graph, NULL, &whole->arena);
    self->outputs = (wk_port *)whole->signature.outputs;
    shard_ports(self, (wk_port *)whole->signature.inputs, whole->signature.input_count, self->problem.inputs);
    shard_ports(self, self->outputs, whole->signature.output_count, self->problem.outputs);
}

static wk_timetable order_steps(const compilation *self, const wk_graph *local, wk_arena *arena) {
    wk_devices devices = self->program->devices;
    wk_writing *writings = WK_NEW(arena, wk_writing, local->output_count);
    for (int i = 0; i < local->output_count; i++)
        writings[i] = devices.local_count < devices.count         ? WK_AT_THE_END
                      : self->problem.outputs[i] == WK_REPLICATED ? WK_SHARED
                                                                  : WK_AFTER_CHECKS;
    return wk_order_steps(local, &self->problem.grid, writings, arena);
}

static void keep_steps(wk_partitioned *program, const wk_timetable *table) {
    wk_action *steps = WK_NEW(&program->program.arena, wk_action, table->step_count);
    program->steps = memcpy(steps, table->steps, sizeof *steps * (size_t)table->step_count);
    program->step_count = table->step_count;
    program->bucket_count = table->bucket_count;
    program->last_check = table->last_check;
    program->commit = table->commit;
    program->shared_commit = table->shared_commit;
}

static void add_up_cost(const wk_partitioned *program, wk_device_plan *plan, const wk_graph *graph,
                        int device) {
    for (wk_id id = 0; id < graph->node_count; id++)
        plan->cost.multiplies += wk_multiplies(graph, &graph->nodes[id]);
    for (const wk_transfer *transfer = plan->transfers; transfer < plan->transfers + program->bucket_count;
         transfer++) {
        plan->cost.collectives[transfer->kind]++;
        plan->cost.bytes[transfer->kind] += wk_bytes_sent(transfer, device);
    }
    plan->cost.temporary_bytes = (int64_t)plan->bytes;
}

static void compile_device(compilation *self, int local) {
    wk_arena *arena = &self->scratch;
    wk_partitioned *program = self->program;
    wk_device_plan *plan = &program->plans[local];
    wk_device device = wk_grid_device(&self->problem.grid, program->devices.first + local);
    wk_graph *graph =
        wk_drop_dead(wk_partition(&self->problem, &device, &plan->cost.unpartitioned_ops, arena), arena);
    wk_timetable table = order_steps(self, graph, arena);
    if (local == 0) {
        wk_debug_graph("partition", graph);
        describe_ports(self);
        keep_steps(program, &table);
    }
    self->pipeline_ns += wk_plan_device(program, local, &table, &device, self->problem.graph, self->outputs,
                                        self->settings, arena);
    add_up_cost(program, plan, graph, device.number);
}

static void list_checks(wk_partitioned *program, const wk_graph *graph) {
    int count = 0;
    for (wk_id id = 0; id < graph->node_count; id++) count += graph->nodes[id].op == WK_OP_require;
    program->checks = WK_NEW(&program->program.arena, wk_check, count);
    for (const wk_node *node = graph->nodes; node < graph->nodes + graph->node_count; node++)
        if (node->op == WK_OP_require)
            program->checks[program->check_count++] = (wk_check){node->origin, node->attributes[0]};
}

/* The numbers of shardings and tags, and the strides of inputs, may differ between processes. */
static uint64_t hash_node(uint64_t hash, const wk_node *node) {
    hash = wk_hash(hash, node->op);
    for (int i = 0; i < node->operand_count; i++) hash = wk_hash(hash, (uint64_t)node->operands[i]);
    if (node->op == WK_OP_shard) return wk_hash(hash, wk_sharding_hash((wk_sharding)node->attributes[0]));
    int count = node->op == WK_OP_require ? 0
                : node->op == WK_OP_input ? 1 + node->shape.rank
                                          : node->attribute_count;
    for (int i = 0; i < count; i++) hash = wk_hash(hash, (uint64_t)node->attributes[i]);
    return hash;
}

static uint64_t fingerprint(const compilation *self) {
    const wk_graph *graph = self->graph;
    const wk_partitioned *program = self->program;
    uint64_t hash = wk_hash(0, (uint64_t)program->devices.count);
    for (wk_id id = 0; id < graph->node_count; id++) hash = hash_node(hash, &graph->nodes[id]);
    for (int i = 0; i < graph->input_count; i++)
        hash = wk_hash(hash, wk_sharding_hash(self->problem.inputs[i]));
    for (int i = 0; i < graph->output_count; i++)
        hash = wk_hash(hash, wk_sharding_hash(self->problem.outputs[i]) + (uint64_t)graph->outputs[i].value);
    for (const wk_action *step = program->steps; step < program->steps + program->step_count; step++) {
        const wk_transfer *transfer =
            step->kind == WK_START ? &program->plans[0].transfers[step->bucket] : NULL;
        if (transfer)
            hash = wk_hash(wk_hash(hash, transfer->kind << WK_MAX_AXES | transfer->group->axes),
                           (uint64_t)transfer->count);
    }
    return wk_hash(hash, (uint64_t)program->last_check);
}

static void compile(wk_arena *arena, void *context) {
    compilation *self = context;
    wk_partitioned *program = self->program;
    wk_arena *lasting = &program->program.arena;
    lasting->escape = arena->escape;
    lasting->error = arena->error;
    pose_problem(self, arena);
    program->plans = WK_NEW(lasting, wk_device_plan, program->devices.local_count);
    program->groups = WK_NEW(lasting, const wk_group *, program->devices.count);
    for (int local = 0; local < program->devices.local_count; local++) {
        self->scratch = (wk_arena){.escape = arena->escape, .error = arena->error};
        compile_device(self, local);
        wk_arena_free(&self->scratch);
    }
    list_checks(program, self->problem.graph);
    program->everyone = WK_NEW(lasting, int, program->devices.count);
    for (int device = 0; device < program->devices.count; device++) program->everyone[device] = device;
    program->fingerprint = fingerprint(self);
    if (self->prelude) wk_attach_prelude(&program->program, self->prelude, self->settings, arena);
    lasting->escape = NULL;
    lasting->error = NULL;
}

static void free_subprograms(wk_program *whole) {
    wk_partitioned *program = (wk_partitioned *)whole;
    for (int local = 0; program->plans && local < program->devices.local_count; local++)
        for (int step = 0; program->plans[local].subprograms && step < program->step_count; step++)
            wk_program_free(program->plans[local].subprograms[step].program);
}

wk_status wk_spmd_compile(const wk_graph *graph, const wk_spmd_request *request, const wk_settings *settings,
                          wk_program **result, wk_error *error) {
    int64_t start = wk_os_nanoseconds();
    *result = NULL;
    WK_TRY(check_request(graph, request, error));
    wk_partitioned *program = wk_alloc(sizeof *program);
    if (!program) return wk_fail(error, WK_NO_MEMORY, "out of memory while compiling");
    atomic_init(&program->program.references, 1);
    program->program.target = settings->target;
    program->program.run_subprograms = wk_run_partitioned;
    program->program.free_subprograms = free_subprograms;
    program->devices = request->devices;
    program->transport = request->transport;
    program->threads_each = (int)wk_max(settings->target.threads / request->devices.local_count, 1);

    compilation self = {.graph = graph, .request = request, .settings = settings, .program = program};
    wk_arena arena = {0};
    wk_status status = wk_arena_try(&arena, compile, &self, error);
    wk_arena_free(&self.scratch);
    wk_arena_free(&arena);
    int64_t nanoseconds = wk_os_nanoseconds() - start;
    wk_count(WK_COUNTER_compile_ns, nanoseconds);
    if (status != WK_OK) {
        wk_program_free(&program->program);
        return status;
    }
    for (int local = 0; local < program->devices.local_count; local++)
        program->plans[local].cost.partition_ns = nanoseconds - self.pipeline_ns;
    wk_count(WK_COUNTER_compiles, 1);
    wk_count(WK_COUNTER_unpartitioned_ops, program->plans[0].cost.unpartitioned_ops);
    *result = &program->program;
    return WK_OK;
}
