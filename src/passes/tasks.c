/* Writes each task in the loop IR. */
#include "base/numbers.h"
#include "passes/rewrite.h"
#include "passes/schedule.h"

/* What a gather needs beside itself. */
enum { GATHER_INSTRUCTIONS = 10 };

typedef struct {
    const wk_schedule *schedule;
    const wk_membership *members;
    wk_arena *arena;
    int *results; /* by node: the instruction that computes it in its loop, or a kernel's task */
    wk_task *task;
    /* Room for the longest loop so far. Each is written here, and then copied at its true size. */
    int room;
    wk_instruction *instructions;
    wk_access *accesses;
    wk_reference *references;
} builder;

static int add_instruction(builder *self, wk_instruction instruction) {
    self->instructions[self->task->loop.instruction_count] = instruction;
    return self->task->loop.instruction_count++;
}

static int add_access(builder *self, wk_dtype dtype, wk_reference reference) {
    wk_task *task = self->task;
    wk_access *access = &task->accesses[task->reference_count];
    *access = (wk_access){.dtype = dtype, .overwrites = WK_NO_ACCESS};
    for (int d = 0; d < task->loop.shape.rank; d++)
        access->strides[d] = task->loop.shape.sizes[d] == 1 ? 0 : reference.map.strides[d];
    task->references[task->reference_count] = reference;
    task->loop.access_count++;
    return task->reference_count++;
}

/* Fusion only forms tasks whose maps compose. */
static void expect_composed(const builder *self, bool composed) {
    if (!composed)
        wk_arena_escape(self->arena, &(wk_error){WK_INTERNAL, "a fused loop has no affine map to a value"});
}

/* Takes a map to positions in `value` on to its memory. */
static wk_map to_memory(const builder *self, wk_map map, wk_id value) {
    const wk_schedule *schedule = self->schedule;
    expect_composed(self, wk_map_compose(&self->task->loop.shape, &map, &schedule->graph->nodes[value].shape,
                                         &schedule->layouts[value], &map));
    return map;
}

static int load(builder *self, wk_id root, const wk_map *map) {
    const wk_task *task = self->task;
    const wk_node *node = &self->schedule->graph->nodes[root];
    wk_instruction wanted = {.op = WK_OP_input, .dtype = node->dtype, .access = WK_NO_ACCESS};
    if (node->op == WK_OP_constant || node->op == WK_OP_iota) {
        wanted.op = node->op;
        wanted.immediate = node->op == WK_OP_iota ? map->offset : node->attributes[1];
        root = WK_NO_VALUE;
    }
    for (int i = 0; i < task->loop.instruction_count; i++) {
        const wk_instruction *other = &self->instructions[i];
        if (other->op != wanted.op || other->dtype != wanted.dtype || other->immediate != wanted.immediate)
            continue;
        if (wanted.op == WK_OP_constant ||
            (task->references[other->access].value == root &&
             wk_map_equal(&task->loop.shape, &task->references[other->access].map, map)))
            return i;
    }
    if (wanted.op != WK_OP_constant)
        wanted.access = add_access(self, node->dtype, (wk_reference){root, *map, false});
    return add_instruction(self, wanted);
}

static int operand_instruction(builder *self, wk_id id, int i) {
    const wk_graph *graph = self->schedule->graph;
    const wk_node *node = &graph->nodes[id];
    wk_id root = wk_root(graph, node->operands[i]);
    if (self->members[root].task == self->members[id].task) return self->results[root];
    wk_map map;
    expect_composed(self,
                    wk_operand_map(graph, node, i, &self->task->loop.shape, &self->members[id].map, &map));
    map = to_memory(self, map, node->operands[i]);
    return load(self, root, &map);
}

/* From the loop's space to the positions of the node's result that it writes. */
static wk_map written_positions(const builder *self, wk_id id) {
    const wk_node *node = &self->schedule->graph->nodes[id];
    if (node->op == WK_OP_update) return wk_node_map(node);
    if (wk_node_class(node) == WK_REDUCTION) return wk_map_broadcast(&self->task->loop.shape, &node->shape);
    return self->members[id].map;
}

static int add_write(builder *self, wk_id id) {
    const wk_node *node = &self->schedule->graph->nodes[id];
    wk_map map = to_memory(self, written_positions(self, id), id);
    /* The parts of a concatenation all write to the last one's value. */
    return add_access(self, node->dtype,
                      (wk_reference){node->op == WK_OP_update ? self->task->node : id, map, true});
}

static int add_op(builder *self, wk_op op, wk_dtype dtype, int x, int y) {
    return add_instruction(self, (wk_instruction){op, dtype, {x, y}, WK_NO_ACCESS, 0});
}

static int add_integer(builder *self, int64_t value) {
    return add_instruction(self, (wk_instruction){WK_OP_constant, WK_I64, {0}, WK_NO_ACCESS, value});
}

/* The gather of checked positions. Its table is row-major. */
static wk_instruction gather_instruction(builder *self, wk_id id) {
    const wk_graph *graph = self->schedule->graph;
    const wk_node *node = &graph->nodes[id];
    wk_id table = node->operands[0];
    int64_t last = wk_shape_count(&graph->nodes[table].shape) - 1;
    wk_map map = wk_node_map(node);
    expect_composed(
        self, wk_map_compose(&self->task->loop.shape, &self->members[id].map, &node->shape, &map, &map));
    int steps = add_access(self, WK_I64, (wk_reference){WK_NO_VALUE, map, false});
    int unshifted = add_instruction(self, (wk_instruction){WK_OP_iota, WK_I64, {0}, steps, map.offset});
    int position = add_op(self, WK_OP_add, WK_I64, unshifted, operand_instruction(self, id, 1));
    int from_first = add_op(self, WK_OP_le, WK_BOOL, add_integer(self, 0), position);
    int to_last = add_op(self, WK_OP_le, WK_BOOL, position, add_integer(self, last));
    int inside = add_op(self, WK_OP_and, WK_BOOL, from_first, to_last),
        narrow = add_op(self, WK_OP_cast, WK_I32, position, 0);
    int checked = add_op(self, WK_OP_require, WK_I32, narrow, inside);
    wk_reference whole = {wk_root(graph, table), {.offset = self->schedule->layouts[table].offset}, false};
    self->task->gathers = true;
    return (wk_instruction){WK_OP_gather, node->dtype, {checked}, add_access(self, node->dtype, whole), last};
}

static void add_member(builder *self, wk_id id) {
    const wk_node *node = &self->schedule->graph->nodes[id];
    wk_instruction instruction = {.op = node->op, .dtype = node->dtype, .access = WK_NO_ACCESS};
    int skipped = wk_has_base(node);
    if (node->op == WK_OP_gather) instruction = gather_instruction(self, id);
    for (int i = skipped; node->op != WK_OP_gather && i < node->operand_count; i++)
        instruction.operands[i - skipped] = operand_instruction(self, id, i);
    if (wk_node_class(node) == WK_REDUCTION) self->task->loop.reduced = (unsigned)node->attributes[0];
    if (wk_node_class(node) == WK_POINTWISE || node->op == WK_OP_gather) {
        self->results[id] =
            node->op == WK_OP_copy ? instruction.operands[0] : add_instruction(self, instruction);
        if (!self->members[id].stored) return;
        instruction =
            (wk_instruction){.op = WK_OP_update, .dtype = node->dtype, .operands = {self->results[id]}};
    }
    instruction.access = add_write(self, id);
    add_instruction(self, instruction);
}

static void *copy_of(const builder *self, const void *items, size_t size, int count) {
    return wk_arena_copy(self->arena, items, size * (size_t)count, size * (size_t)count);
}

static void build_loop(builder *self, wk_id first, const wk_id *next_member) {
    const wk_graph *graph = self->schedule->graph;
    wk_task *task = self->task;
    int members = 0, operands = 0;
    for (wk_id id = first; id != WK_NO_VALUE; id = next_member[id])
        members++, operands +=
                   graph->nodes[id].op == WK_OP_gather ? GATHER_INSTRUCTIONS : graph->nodes[id].operand_count;
    if (operands + 2 * members > self->room) {
        self->room = (int)wk_max(operands + 2 * members, 2 * (int64_t)self->room);
        self->instructions = WK_NEW(self->arena, wk_instruction, self->room);
        self->accesses = WK_NEW(self->arena, wk_access, self->room);
        self->references = WK_NEW(self->arena, wk_reference, self->room);
    }
    task->accesses = self->accesses;
    task->references = self->references;
    task->is_loop = true;
    task->loop = (wk_loop){.shape = wk_node_space(graph, &graph->nodes[task->node])};
    for (wk_id id = first; id != WK_NO_VALUE; id = next_member[id]) add_member(self, id);
    task->loop.instructions =
        copy_of(self, self->instructions, sizeof(wk_instruction), task->loop.instruction_count);
    task->loop.accesses = task->accesses =
        copy_of(self, self->accesses, sizeof(wk_access), task->reference_count);
    task->references = copy_of(self, self->references, sizeof(wk_reference), task->reference_count);
}

static wk_reference whole_of(const wk_schedule *schedule, wk_id value, bool writes) {
    return (wk_reference){wk_root(schedule->graph, value), schedule->layouts[value], writes};
}

/* Further results are entered when their nodes come. */
static void build_kernel(builder *self) {
    const wk_schedule *schedule = self->schedule;
    const wk_node *nodes = schedule->graph->nodes, *node = &nodes[self->task->node];
    int count = node->operand_count + wk_result_count(node->op);
    wk_reference *references = WK_NEW(self->arena, wk_reference, count + 1);
    for (int i = 0; i < count; i++) references[i].value = WK_NO_VALUE;
    for (int i = 0; i < node->operand_count; i++) {
        wk_id value = node->operands[i];
        if (nodes[value].op == WK_OP_pack) {
            references[count++].value = value;
            value = nodes[value].operands[0];
        }
        references[i] = whole_of(schedule, value, false);
        /* A base is read through the result, and a constant is no array. */
        if ((i == 0 && wk_has_base(node)) || nodes[references[i].value].op == WK_OP_constant)
            references[i].value = WK_NO_VALUE;
    }
    if (self->members[self->task->node].stored)
        references[node->operand_count] = whole_of(schedule, self->task->node, true);
    self->task->references = references;
    self->task->reference_count = count;
    self->results[self->task->node] = schedule->task_count - 1;
}

const wk_family *wk_task_family(const wk_schedule *schedule, int t) {
    return schedule->tasks[t].is_loop ? NULL : wk_family_of(schedule->backend, wk_task_node(schedule, t)->op);
}

wk_kernel wk_task_kernel(const wk_schedule *schedule, int t) {
    const wk_node *node = wk_task_node(schedule, t);
    wk_kernel kernel = wk_kernel_of(schedule->graph, node, schedule->layouts);
    kernel.avoids_winograd = schedule->avoids_winograd;
    for (int i = node->operand_count; i < node->operand_count + wk_result_count(node->op); i++) {
        const wk_reference *result = &schedule->tasks[t].references[i];
        kernel.arrays[i] = result->writes ? &schedule->graph->nodes[result->value] : NULL;
        kernel.layouts[i] = result->map;
    }
    return kernel;
}

void wk_build_tasks(wk_schedule *schedule, const wk_membership *members, wk_arena *arena) {
    int count = schedule->graph->node_count, tasks = 0;
    wk_id *first_member = WK_NEW(arena, wk_id, count), *next_member = WK_NEW(arena, wk_id, count);
    for (wk_id id = count; id-- > 0;) {
        wk_id task = members[id].task;
        if (task == WK_NO_VALUE) continue;
        tasks += task == id;
        next_member[id] = task == id ? WK_NO_VALUE : first_member[task];
        first_member[task] = id;
    }
    schedule->tasks = WK_NEW(arena, wk_task, tasks);
    builder self = {schedule, members, arena, .results = WK_NEW(arena, int, count)};
    for (wk_id id = 0; id < count; id++) {
        const wk_node *node = &schedule->graph->nodes[id];
        if (node->op == WK_OP_result) {
            wk_task *kernel = &schedule->tasks[self.results[node->operands[0]]];
            kernel->references[schedule->graph->nodes[kernel->node].operand_count + node->attributes[0]] =
                whole_of(schedule, id, true);
        }
        if (members[id].task != id) continue;
        self.task = &schedule->tasks[schedule->task_count++];
        self.task->node = id;
        wk_id base = id;
        while (members[base].task == id && wk_has_base(&schedule->graph->nodes[base]))
            base = wk_root(schedule->graph, schedule->graph->nodes[base].operands[0]);
        self.task->base = base == id ? WK_NO_VALUE : base;
        if (wk_node_class(node) == WK_KERNEL)
            build_kernel(&self);
        else
            build_loop(&self, first_member[id], next_member);
    }
}
