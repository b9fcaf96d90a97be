/* Turns a schedule into a program's steps, and plans the memory of a run. */
#include "base/memory.h"
#include "base/numbers.h"
#include "jit/jit.h"
#include "passes/rewrite.h"
#include "runtime/debug.h"
#include "runtime/step.h"
#include <string.h>

/* A place, while its buffer has no offset yet. */
typedef struct {
    const wk_buffer *buffer;
    int64_t offset;
} pending_place;

typedef struct {
    wk_program *program;
    const wk_schedule *schedule;
    wk_arena *arena;
    pending_place **places; /* by step */
    wk_buffer *scratch;     /* by step */
    bool labels;
} assembler;

static wk_step *add_step(assembler *self, int t, int place_count) {
    wk_program *program = self->program;
    int index = program->step_count++;
    self->places[index] = WK_NEW(self->arena, pending_place, place_count);
    self->scratch[index] = (wk_buffer){.first = t, .last = t};
    program->steps[index].task = t;
    program->steps[index].place_count = place_count;
    program->steps[index].places = WK_NEW(&program->arena, wk_place, place_count);
    return &program->steps[index];
}

/* Copies the elements of `value` between two buffers that both hold it in its own layout. */
static void add_copy(assembler *self, int t, wk_id value, const wk_buffer *from, const wk_buffer *to) {
    const wk_node *node = &self->schedule->graph->nodes[value];
    wk_access access = {.dtype = node->dtype, .overwrites = WK_NO_ACCESS};
    memcpy(access.strides, self->schedule->layouts[value].strides, sizeof access.strides);
    wk_instruction instructions[] = {{.op = WK_OP_input, .dtype = node->dtype, .access = 0},
                                     {.op = WK_OP_update, .dtype = node->dtype, .access = 1}};
    wk_loop loop = {node->shape, 0, 2, 2, (wk_access[]){access, access}, instructions};
    wk_step *step = add_step(self, t, 2);
    pending_place *places = self->places[step - self->program->steps];
    step->is_copy = true;
    places[0].buffer = from;
    places[1].buffer = to;
    wk_prepare_loop(step, &loop, self->program->target, &self->program->arena);
    self->program->is_parallel |= wk_loop_is_parallel(step->loop);
    if (self->labels) step->label = "copy, as the write cannot be in place";
}

static const char *label(const assembler *self, const wk_task *first, const wk_task *last) {
    enum { MOST = 400 };
    char *line = WK_NEW(&self->program->arena, char, MOST + 1);
    wk_text text = {0};
    for (const wk_task *task = first; task <= last; task++) {
        if (task > first) wk_text_add(&text, "; ");
        wk_print_task(&text, self->schedule, task);
    }
    if (text.data) strncpy(line, text.data, MOST);
    wk_free(text.data);
    return line;
}

/* Waking a team costs more than a kernel of this size takes. */
static bool is_small(const wk_graph *graph, const wk_node *node) {
    int64_t elements = wk_has_base(node) ? 0 : wk_shape_count(&node->shape);
    for (int i = wk_has_base(node) || node->op == WK_OP_gather; i < node->operand_count; i++)
        elements += wk_shape_count(&graph->nodes[node->operands[i]].shape);
    if (node->op != WK_OP_matmul) return elements < 8192;
    const wk_shape *left = &graph->nodes[node->operands[0]].shape;
    return elements < 32768 && wk_shape_count(&node->shape) * left->sizes[left->rank - 1] <= 1 << 18;
}

static void find_places(const wk_schedule *schedule, const wk_task *task, pending_place *places) {
    for (int i = 0; i < task->reference_count; i++) {
        const wk_reference *reference = &task->references[i];
        if (reference->value == WK_NO_VALUE) continue;
        int64_t offset =
            reference->map.offset * wk_dtype_size(schedule->graph->nodes[reference->value].dtype);
        places[i] = (pending_place){schedule->buffers[reference->value], offset};
    }
}

static void add_band(assembler *self, const wk_band *band) {
    const wk_task *first = &self->schedule->tasks[band->first], *last = &self->schedule->tasks[band->last];
    int place_count = 0;
    for (const wk_task *task = first; task <= last; task++) place_count += task->reference_count;
    wk_step *step = add_step(self, band->first, place_count);
    pending_place *places = self->places[step - self->program->steps];
    for (const wk_task *task = first; task <= last; places += task++->reference_count)
        find_places(self->schedule, task, places);
    if (self->labels) step->label = label(self, first, last);
    wk_prepare_band(step, first, self->program->target.isa, &self->program->arena);
    self->program->is_parallel = true;
}

static void add_task(assembler *self, int t) {
    const wk_schedule *schedule = self->schedule;
    const wk_task *task = &schedule->tasks[t];
    const wk_node *node = &schedule->graph->nodes[task->node];
    if (task->copies_base)
        add_copy(self, t, task->node, schedule->buffers[task->base], schedule->buffers[task->node]);
    wk_step *step = add_step(self, t, task->reference_count);
    find_places(schedule, task, self->places[step - self->program->steps]);
    step->node = *node;
    step->node.attributes = NULL;
    step->node.formula = NULL;
    if (node->formula)
        step->formula = wk_formula_plan_of(node->formula, self->program->target.isa,
                                           wk_jit(self->program->target.isa), &self->program->arena);
    step->tag = node->op == WK_OP_require ? node->attributes[0] : -1;
    step->companions = task->companions;
    if (self->labels) step->label = label(self, task, task + task->companions);
    if (task->is_loop)
        wk_prepare_loop(step, &task->loop, self->program->target, &self->program->arena);
    else
        wk_prepare_kernel(step, schedule, task, self->program->target);
    self->program->is_parallel |=
        task->is_loop ? wk_loop_is_parallel(step->loop) : !is_small(schedule->graph, node);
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
    wk_scratch *scratch = &step->needs.scratch;
    scratch->shared = (size_t)wk_round_up((int64_t)scratch->shared, WK_ALIGNMENT);
    scratch->per_worker = (size_t)wk_round_up((int64_t)scratch->per_worker, WK_ALIGNMENT);
    step->has_own_workers = scratch->per_worker > LARGEST_CACHED;
    if (step->has_own_workers) return scratch->shared + scratch->per_worker * (size_t)program->target.threads;
    if (scratch->per_worker > program->worker_bytes) program->worker_bytes = scratch->per_worker;
    return scratch->shared;
}

/* A bundle's first step provides for all. */
static void pool_needs(wk_program *program, wk_step *step) {
    wk_scratch *scratch = &step->needs.scratch;
    int places = step->place_count;
    for (wk_step *other = step + 1; other <= step + step->companions; other++) {
        *scratch = wk_scratch_max(*scratch, other->needs.scratch);
        other->needs.scratch = (wk_scratch){0};
        places += other->place_count;
    }
    program->most_places = (int)wk_max(program->most_places, places);
}

/* The steps that multiply a few rows by one form of one input. */
typedef struct weight_uses {
    struct weight_uses *next; /* of the same input */
    wk_step *first;
    int64_t offset;
    int count;
    wk_buffer buffer; /* of the run's pack, if there are enough uses */
} weight_uses;

/* By step, or NULL. A product with more rows packs as it goes, at little cost. */
static weight_uses **find_weight_uses(assembler *self) {
    enum { MOST_ROWS = 32 };
    wk_program *program = self->program;
    weight_uses **by_step = WK_NEW(self->arena, weight_uses *, program->step_count),
                **by_input = WK_NEW(self->arena, weight_uses *, program->signature.input_count);
    for (int i = 0, call = 0; i < program->step_count; i++) {
        wk_step *step = &program->steps[i];
        if (i > call + program->steps[call].companions) call = i;
        if (!step->pack || step->node.op != WK_OP_matmul || step->gemm.m > MOST_ROWS) continue;
        const pending_place weight = self->places[i][1];
        weight_uses **link = &by_input[weight.buffer->port];
        while (*link && ((*link)->offset != weight.offset || (*link)->first->pack_key != step->pack_key))
            link = &(*link)->next;
        if (!*link) {
            *link = WK_NEW(self->arena, weight_uses, 1);
            **link = (weight_uses){
                .first = step, .offset = weight.offset, .buffer.first = program->steps[call].task};
        }
        by_step[i] = *link;
        by_step[i]->count++;
        by_step[i]->buffer.last = program->steps[call + program->steps[call].companions].task;
    }
    return by_step;
}

/* Whether the step opens a run's pack, which then needs its buffer. */
static bool plan_run_pack(wk_step *step, weight_uses *uses) {
    enum { FEWEST_USES = 4 };
    step->has_run_pack = uses && uses->count >= FEWEST_USES;
    if (!step->has_run_pack || step != uses->first) return false;
    step->opens_run_pack = true;
    uses->buffer.bytes = WK_ALIGNMENT + (size_t)wk_round_up((int64_t)step->needs.packed_bytes, WK_ALIGNMENT);
    return true;
}

static void place_everything(assembler *self, bool reuses_memory) {
    wk_program *program = self->program;
    int count = self->schedule->temporary_count;
    wk_buffer **buffers = WK_NEW(self->arena, wk_buffer *, count + 2 * program->step_count);
    weight_uses **uses = find_weight_uses(self);
    memcpy((void *)buffers, (void *)self->schedule->temporaries, sizeof *buffers * (size_t)count);
    for (int i = 0; i < program->step_count; i++) {
        pool_needs(program, &program->steps[i]);
        self->scratch[i].bytes = planned_scratch(program, &program->steps[i]);
        if (self->scratch[i].bytes) buffers[count++] = &self->scratch[i];
        if (plan_run_pack(&program->steps[i], uses[i])) buffers[count++] = &uses[i]->buffer;
    }
    program->temporary_bytes = wk_plan_memory(buffers, count, reuses_memory, self->arena);
    for (int i = 0; i < program->step_count; i++) {
        wk_step *step = &program->steps[i];
        step->shared_offset = self->scratch[i].offset;
        if (uses[i]) step->run_pack_offset = uses[i]->buffer.offset;
        for (int j = 0; j < step->place_count; j++) {
            const wk_buffer *buffer = self->places[i][j].buffer;
            if (buffer)
                step->places[j] = (wk_place){buffer->region, buffer->port,
                                             (int64_t)buffer->offset + self->places[i][j].offset};
        }
    }
}

static wk_port describe(const wk_node *node, wk_map layout, int input) {
    return (wk_port){node->dtype, node->shape, layout, wk_layout_bytes(node, &layout), input, 0};
}

static wk_signature signature_of(const wk_schedule *schedule, wk_arena *arena) {
    const wk_graph *graph = schedule->graph;
    wk_port *inputs = WK_NEW(arena, wk_port, graph->input_count),
            *outputs = WK_NEW(arena, wk_port, graph->output_count);
    for (int i = 0; i < graph->input_count; i++)
        inputs[i] = describe(&graph->nodes[graph->inputs[i]], schedule->layouts[graph->inputs[i]], -1);
    for (int i = 0; i < graph->output_count; i++) {
        const wk_graph_output *output = &graph->outputs[i];
        const wk_node *node = &graph->nodes[output->value];
        wk_map row_major = wk_map_row_major(&node->shape),
               own = wk_map_dense_like(&node->shape, &schedule->layouts[output->value]);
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
    if (t < schedule->task_count && schedule->tasks[t].band) t = schedule->tasks[t].band->first;
    while (count < program->step_count && program->steps[count].task < t) count++;
    return count;
}

void wk_assemble(wk_program *program, const wk_schedule *schedule, bool reuses_memory, wk_arena *arena) {
    int most = schedule->task_count;
    for (int t = 0; t < schedule->task_count; t++) most += schedule->tasks[t].copies_base;
    for (int i = 0; i < schedule->graph->output_count; i++)
        most += schedule->graph->outputs[i].placement == WK_INTO_INPUT;
    assembler self = {program,
                      schedule,
                      arena,
                      WK_NEW(arena, pending_place *, most),
                      WK_NEW(arena, wk_buffer, most),
                      wk_debugs("times")};
    program->steps = WK_NEW(&program->arena, wk_step, most);
    program->signature = signature_of(schedule, &program->arena);
    for (int t = 0; t < schedule->task_count; t++) {
        const wk_band *band = schedule->tasks[t].band;
        if (!band)
            add_task(&self, t);
        else if (t == band->first)
            add_band(&self, band);
    }
    for (wk_step *step = program->steps; step < program->steps + program->step_count; step++)
        if (step->companions && step->node.op == WK_OP_conv)
            wk_prepare_cascade(step, program->target, &program->arena);
    add_late_copies(&self);
    place_everything(&self, reuses_memory);
    program->harmless_steps = count_harmless_steps(program, schedule);
}
