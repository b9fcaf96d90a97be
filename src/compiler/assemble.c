/* Turns a schedule into a program's steps, and plans the memory of a run. */
#include "compiler/assemble.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "jit/jit.h"
#include "loops/formula.h"
#include "passes/rewrite.h"
#include "runtime/debug.h"
#include <string.h>

typedef struct {
    wk_program *program;
    const wk_schedule *schedule;
    wk_arena *arena;
    wk_relocation *relocations;
    bool *is_packed; /* by node */
    bool labels;
    wk_loop_planner loops;
} assembler;

static wk_step *add_step(assembler *self, int first, int last, int place_count) {
    wk_program *program = self->program;
    int index = program->step_count++;
    program->steps[index] = (wk_step){.place_count = place_count,
                                      .places = WK_NEW(&program->arena, wk_place, place_count),
                                      .first_task = first,
                                      .last_task = last};
    program->most_places = (int)wk_max(program->most_places, place_count);
    return &program->steps[index];
}

static void point_at(assembler *self, wk_place *place, const wk_buffer *buffer, int64_t offset) {
    if (!buffer || buffer->region == WK_IN_GROUP) return;
    *place = (wk_place){buffer->region, buffer->port, offset};
    wk_relocate_later(&self->relocations, &place->offset, buffer, self->arena);
}

static void point_at_reference(assembler *self, wk_place *place, const wk_reference *reference) {
    int size = wk_dtype_size(self->schedule->graph->nodes[reference->value].dtype);
    point_at(self, place, self->schedule->buffers[reference->value], reference->map.offset * size);
}

/* Copies the elements of `value` between two buffers that both hold it in its own layout. */
static void add_copy(assembler *self, int t, wk_id value, const wk_buffer *from, const wk_buffer *to) {
    const wk_node *node = &self->schedule->graph->nodes[value];
    wk_access *accesses = WK_NEW(self->arena, wk_access, 2);
    wk_instruction *instructions = WK_NEW(self->arena, wk_instruction, 2);
    for (int i = 0; i < 2; i++) {
        accesses[i] = (wk_access){.dtype = node->dtype, .overwrites = WK_NO_ACCESS};
        memcpy(accesses[i].strides, self->schedule->layouts[value].strides, sizeof accesses[i].strides);
        instructions[i] =
            (wk_instruction){.op = i ? WK_OP_update : WK_OP_input, .dtype = node->dtype, .access = i};
    }
    wk_loop loop = {node->shape, 0, 2, 2, accesses, instructions};
    wk_step *step = add_step(self, t, t, 2);
    step->kind = WK_COPIES;
    step->name = "copy";
    point_at(self, &step->places[0], from, 0);
    point_at(self, &step->places[1], to, 0);
    step->work = wk_prepare_loop(&self->loops, &loop);
    if (self->labels) step->label = "copy, as the write cannot be in place";
}

enum { FEWEST_REPLACED = 1024 }; /* elements of an input that is worth saving */

/* Whether the view has each of the input's elements, and the input is worth saving. */
static bool covers(const wk_node *input, wk_shape shape, const wk_map *layout) {
    enum { MOST = 1 << 30 };
    for (int d = 0; d < shape.rank; d++)
        if (!layout->strides[d]) shape.sizes[d] = 1;
    const wk_map own = wk_node_map(input);
    const int64_t count = wk_shape_count(&shape);
    return count == wk_shape_count(&input->shape) && count >= FEWEST_REPLACED && count <= MOST &&
           !layout->offset && wk_map_is_dense(&shape, layout) && wk_map_is_dense(&input->shape, &own);
}

static const wk_stored_pack *offer_to_store(const assembler *self, wk_id pack, wk_id input,
                                            bool is_lossless) {
    const wk_schedule *schedule = self->schedule;
    const wk_node *node = &schedule->graph->nodes[pack];
    const wk_map *layout = &schedule->layouts[pack];
    uint64_t key = wk_hash((uint64_t)node->attributes[WK_PACK_FORMAT], (uint64_t)layout->offset);
    for (int d = 0; d < node->shape.rank; d++)
        key = wk_hash(wk_hash(key, (uint64_t)node->shape.sizes[d]), (uint64_t)layout->strides[d]);
    key = wk_hash(wk_hash(key, node->dtype), (uint64_t)node->attributes[WK_PACK_BYTES]);
    const int *port = WK_KEEP(&self->program->arena, int, schedule->buffers[input]->port);
    const wk_node *whole = &schedule->graph->nodes[input];
    const bool is_quantized = node->attributes[WK_PACK_NEED] == WK_PACK_REQUIRED;
    wk_stored_pack *offer = WK_KEEP(&self->program->arena, wk_stored_pack,
                                    {.derivation = {key, (size_t)node->attributes[WK_PACK_BYTES], 1, port},
                                     .timing = is_quantized                  ? WK_PACK_AT_ONCE
                                               : whole->promise == WK_FROZEN ? WK_PACK_SOON
                                                                             : WK_PACK_WHEN_ASKED_AGAIN,
                                     .format = node->attributes[WK_PACK_FORMAT],
                                     .shape = node->shape,
                                     .layout = *layout,
                                     .has_room = node->attributes[WK_PACK_NEED] != WK_PACK_OPTIONAL});
    if ((is_quantized || is_lossless) && covers(whole, node->shape, layout))
        offer->stands_in = is_quantized ? WK_STANDS_IN_ROUNDED : WK_STANDS_IN;
    return offer;
}

/* The pack that task `t` reads, unless it has none or an earlier step has made it. */
static void add_pack(assembler *self, int t, int first_of_group) {
    const wk_schedule *schedule = self->schedule;
    wk_id pack = wk_task_pack(schedule, t);
    if (pack == WK_NO_VALUE || self->is_packed[pack]) return;
    self->is_packed[pack] = true;
    const wk_reference *weight = &schedule->tasks[t].references[1];
    wk_kernel reader = wk_task_kernel(schedule, t);
    wk_step *step = add_step(self, first_of_group, first_of_group, 2);
    point_at_reference(self, &step->places[0], weight);
    point_at(self, &step->places[1], schedule->buffers[pack], 0);
    step->kind = WK_PACKS;
    const wk_family *family = wk_task_family(schedule, t);
    step->work = family->prepare_pack(&reader, &self->program->arena);
    if (step->places[1].region != WK_IN_STORE) return;
    step->stored = offer_to_store(self, pack, weight->value,
                                  family->packs_losslessly && family->packs_losslessly(&reader));
}

static wk_work prepare_kernels(const assembler *self, int first, int count) {
    wk_program *program = self->program;
    const wk_family *family = wk_task_family(self->schedule, first);
    wk_kernel kernels[WK_MOST_KERNELS_A_STEP];
    wk_activation formulas[WK_MOST_KERNELS_A_STEP];
    for (int i = 0; i < count; i++) {
        kernels[i] = wk_task_kernel(self->schedule, first + i);
        program->is_parallel = program->is_parallel || family->cost(&kernels[i]).repays_threads;
        if (!kernels[i].node->formula) continue;
        formulas[i] = wk_plan_formula(kernels[i].node->formula, program->target.isa,
                                      wk_jit(program->target.isa), &program->arena);
        kernels[i].formula = &formulas[i];
    }
    return family->prepare(kernels, count, program->target, &program->arena);
}

/* A kernel reads a constant operand, such as the bound of a clamp, from the program. */
static wk_place place_of_constant(const assembler *self, const wk_node *kernel, int i) {
    const wk_graph *graph = self->schedule->graph;
    const wk_node *root =
        i < kernel->operand_count ? &graph->nodes[wk_root(graph, kernel->operands[i])] : NULL;
    if (!root || root->op != WK_OP_constant || root->dtype != WK_F32) return (wk_place){0};
    float *number = WK_KEEP(&self->program->arena, float, (float)wk_node_number(root));
    return (wk_place){WK_IN_PROGRAM, 0, (intptr_t)number};
}

/* One task, or a group. */
static void add_tasks(assembler *self, int first, int last) {
    const wk_schedule *schedule = self->schedule;
    const wk_task *tasks = schedule->tasks, *task = &tasks[first];
    const wk_node *node = wk_task_node(schedule, first);
    int count = 0;
    for (int t = first; t <= last; t++) {
        if (tasks[t].copies_base)
            add_copy(self, t, tasks[t].node, schedule->buffers[tasks[t].base],
                     schedule->buffers[tasks[t].node]);
        add_pack(self, t, first);
        count += tasks[t].reference_count;
    }
    wk_step *step = add_step(self, first, last, count);
    for (int t = first, place = 0; t <= last; t++) {
        for (int i = 0; i < tasks[t].reference_count; i++, place++) {
            if (tasks[t].references[i].value != WK_NO_VALUE)
                point_at_reference(self, &step->places[place], &tasks[t].references[i]);
            else if (!task->is_loop)
                step->places[place] = place_of_constant(self, wk_task_node(schedule, t), i);
        }
    }
    step->work = !task->is_loop          ? prepare_kernels(self, first, last - first + 1)
                 : !task->group          ? wk_prepare_loop(&self->loops, &task->loop)
                 : task->group->is_tiled ? wk_prepare_row_tiles(&self->loops, schedule, task->group)
                                         : wk_prepare_joined_loops(&self->loops, schedule, task->group);
    step->name = task->is_loop ? "loop" : wk_ops[node->op].name;
    step->origin = node->origin;
    step->tag = node->op == WK_OP_require ? node->attributes[0] : -1;
    if (self->labels) step->label = wk_label(self->program, schedule, task, &tasks[last]);
}

static void add_late_copies(assembler *self) {
    const wk_schedule *schedule = self->schedule;
    const wk_graph *graph = schedule->graph;
    for (const wk_graph_output *output = graph->outputs; output < graph->outputs + graph->output_count;
         output++) {
        const wk_buffer *buffer = schedule->buffers[wk_root(graph, output->value)];
        if (output->placement == WK_INTO_INPUT && buffer && buffer->region == WK_IN_ARENA)
            add_copy(self, schedule->task_count, output->value, buffer,
                     schedule->buffers[graph->inputs[output->input]]);
    }
}

/* The bytes of scratch that the step takes among the temporaries. Workers' scratch that a core's cache can
 * hold has one place for all steps instead, so that it stays there. */
static size_t planned_scratch(wk_program *program, wk_step *step) {
    enum { LARGEST_CACHED = 1 << 20 };
    wk_scratch *scratch = &step->work.scratch;
    scratch->shared = (size_t)wk_round_up((int64_t)scratch->shared, WK_ALIGNMENT);
    scratch->per_worker = (size_t)wk_round_up((int64_t)scratch->per_worker, WK_ALIGNMENT);
    step->has_own_workers = scratch->per_worker > LARGEST_CACHED;
    if (step->has_own_workers) return scratch->shared + scratch->per_worker * (size_t)program->target.threads;
    if (scratch->per_worker > program->worker_bytes) program->worker_bytes = scratch->per_worker;
    return scratch->shared;
}

static void place_everything(assembler *self, bool reuses_memory) {
    wk_program *program = self->program;
    const int temporaries = self->schedule->temporary_count;
    int count = 0, room_count = 0;
    wk_buffer **buffers = WK_NEW(self->arena, wk_buffer *, temporaries + program->step_count),
              **rooms = WK_NEW(self->arena, wk_buffer *, temporaries),
              *scratch = WK_NEW(self->arena, wk_buffer, program->step_count);
    for (int i = 0; i < temporaries; i++) {
        wk_buffer *buffer = self->schedule->temporaries[i];
        *(buffer->region == WK_IN_STORE ? &rooms[room_count++] : &buffers[count++]) = buffer;
    }
    program->room_bytes = wk_plan_memory(rooms, room_count, reuses_memory, self->arena);
    for (int i = 0; i < program->step_count; i++) {
        wk_step *step = &program->steps[i];
        step->own_scratch = planned_scratch(program, step);
        scratch[i] =
            (wk_buffer){.first = step->first_task, .last = step->first_task, .bytes = step->own_scratch};
        if (scratch[i].bytes) buffers[count++] = &scratch[i];
    }
    program->temporary_bytes = wk_plan_memory(buffers, count, reuses_memory, self->arena);
    wk_apply_relocations(self->relocations);
    for (int i = 0; i < program->step_count; i++) program->steps[i].shared_offset = scratch[i].offset;
}

static wk_port describe(const wk_node *node, wk_map layout, int input) {
    return (wk_port){node->dtype, node->shape, layout, wk_layout_bytes(node, &layout), input, 0};
}

wk_signature wk_signature_of(const wk_graph *graph, const wk_map *layouts, wk_arena *arena) {
    wk_port *inputs = WK_NEW(arena, wk_port, graph->input_count),
            *outputs = WK_NEW(arena, wk_port, graph->output_count);
    for (int i = 0; i < graph->input_count; i++)
        inputs[i] =
            describe(&graph->nodes[graph->inputs[i]], wk_node_map(&graph->nodes[graph->inputs[i]]), -1);
    for (int i = 0; i < graph->output_count; i++) {
        const wk_graph_output *output = &graph->outputs[i];
        const wk_node *node = &graph->nodes[output->value];
        wk_map row_major = wk_map_row_major(&node->shape),
               own = layouts ? wk_map_dense_like(&node->shape, &layouts[output->value]) : row_major;
        if (output->placement == WK_INTO_INPUT)
            outputs[i] = describe(node, inputs[output->input].layout, output->input);
        else if (output->placement == WK_GIVEN_LAYOUT)
            outputs[i] = describe(node, output->layout, -1);
        else
            outputs[i] = describe(node, wk_map_equal(&node->shape, &own, &row_major) ? row_major : own, -1);
    }
    return (wk_signature){graph->input_count, graph->output_count, inputs, outputs};
}

static bool writes_to_input(const wk_schedule *schedule, const wk_task *task) {
    for (const wk_reference *it = task->references; it < task->references + task->reference_count; it++)
        if (it->writes && schedule->buffers[it->value]->region == WK_IN_INPUT) return true;
    return false;
}

static int count_harmless_steps(const wk_program *program, const wk_schedule *schedule) {
    int t = 0, count = 0;
    while (t < schedule->task_count && !writes_to_input(schedule, &schedule->tasks[t])) t++;
    if (t < schedule->task_count && schedule->tasks[t].group) t = schedule->tasks[t].group->first;
    while (count < program->step_count && program->steps[count].first_task < t) count++;
    return count;
}

static void note_input_uses(const assembler *self) {
    const wk_schedule *schedule = self->schedule;
    const wk_graph *graph = schedule->graph;
    wk_program *program = self->program;
    bool has_promise = false;
    for (int i = 0; i < graph->input_count; i++) has_promise |= graph->nodes[graph->inputs[i]].promise;
    if (!has_promise) return;
    wk_input_use *uses = WK_NEW(&program->arena, wk_input_use, program->input_use_count = graph->input_count);
    int *pack_counts = WK_NEW(self->arena, int, graph->input_count);
    for (const wk_step *step = program->steps; step < program->steps + program->step_count; step++) {
        for (const wk_place *place = step->places; place < step->places + step->place_count; place++) {
            if (place->region != WK_IN_INPUT || step->kind == WK_RUNS_TASKS) continue;
            uses[place->port].is_read |= !step->stored;
            if (step->stored) uses[place->port].only_pack = pack_counts[place->port]++ ? NULL : step;
        }
    }
    for (int t = 0; t < schedule->task_count; t++) {
        const wk_task *task = &schedule->tasks[t];
        const wk_family *family = wk_task_family(schedule, t);
        for (int i = 0; i < task->reference_count; i++) {
            const wk_id value = task->references[i].value;
            const wk_buffer *buffer = value == WK_NO_VALUE ? NULL : schedule->buffers[value];
            const bool is_weight = i == 1 && family && family->packing;
            if (!buffer || buffer->region != WK_IN_INPUT ||
                (is_weight && wk_task_pack(schedule, t) != WK_NO_VALUE))
                continue;
            uses[buffer->port].is_read = true;
            uses[buffer->port].is_multiplied |= is_weight;
        }
    }
    for (int i = 0; i < graph->output_count; i++)
        if (graph->outputs[i].placement == WK_INTO_INPUT) uses[graph->outputs[i].input].is_read = true;
    for (int i = 0; i < graph->input_count; i++) {
        if (uses[i].is_read) uses[i].only_pack = NULL;
        uses[i].is_small = wk_shape_count(&graph->nodes[graph->inputs[i]].shape) < FEWEST_REPLACED;
        if (!graph->nodes[graph->inputs[i]].promise) uses[i] = (wk_input_use){0};
    }
    program->input_uses = uses;
    enum { MOST_QUICK_LOOKUPS = 8 };
    if (program->stored_count > MOST_QUICK_LOOKUPS)
        program->pack_lookups = wk_arena_own(&program->arena, wk_free);
}

void wk_assemble(wk_program *program, const wk_schedule *schedule, bool reuses_memory, wk_arena *arena) {
    int most = 0;
    for (int t = 0; t < schedule->task_count; t++) {
        const wk_task *task = &schedule->tasks[t];
        most += !task->group || task->group->first == t;
        most += task->copies_base + (wk_task_pack(schedule, t) != WK_NO_VALUE);
    }
    for (int i = 0; i < schedule->graph->output_count; i++)
        most += schedule->graph->outputs[i].placement == WK_INTO_INPUT;
    assembler self = {program,
                      schedule,
                      arena,
                      .is_packed = WK_NEW(arena, bool, schedule->graph->node_count),
                      .labels = wk_debugs("times"),
                      .loops = {program, arena, {0}}};
    program->steps = WK_NEW(&program->arena, wk_step, most);
    program->signature = wk_signature_of(schedule->graph, schedule->layouts, &program->arena);
    program->stored_count = schedule->stored_count;
    for (int t = 0, last; t < schedule->task_count; t = last + 1) {
        last = schedule->tasks[t].group ? schedule->tasks[t].group->last : t;
        add_tasks(&self, t, last);
    }
    add_late_copies(&self);
    place_everything(&self, reuses_memory);
    note_input_uses(&self);
    wk_plan_stages(program, schedule, arena);
    program->harmless_steps = count_harmless_steps(program, schedule);
}
