/* Values that follow each other in place share a buffer. A buffer that ends as an output is that output's
 * memory from the start, and an input's memory once the input is dead and no check can fail. */
#include "base/numbers.h"
#include "ir/slices.h"
#include "passes/rewrite.h"
#include "passes/schedule.h"

enum { NOT_AN_OUTPUT = -1 };

typedef struct {
    wk_schedule *schedule;
    const wk_graph *graph;
    wk_arena *arena;
    bool in_place;
    int *last_use;    /* by node: the last task that needs it; past the end for an output */
    int *destination; /* by node: the output that it becomes, through in-place updates or as it is */
    int last_check;
} assigner;

size_t wk_layout_bytes(const wk_node *node, const wk_map *layout) {
    if (wk_shape_count(&node->shape) == 0) return 0;
    int64_t lowest, highest;
    wk_map_range(&node->shape, layout, &lowest, &highest);
    return (size_t)(highest - lowest + 1) * (size_t)wk_dtype_size(node->dtype);
}

static void find_last_uses(assigner *self) {
    const wk_schedule *schedule = self->schedule;
    for (wk_id id = 0; id < self->graph->node_count; id++) self->last_use[id] = self->destination[id] = -1;
    for (int t = 0; t < schedule->task_count; t++) {
        const wk_task *task = &schedule->tasks[t];
        for (int i = 0; i < task->reference_count; i++)
            if (task->references[i].value != WK_NO_VALUE) self->last_use[task->references[i].value] = t;
        if (task->base != WK_NO_VALUE) self->last_use[task->base] = t;
        if (self->graph->nodes[task->node].op == WK_OP_require) self->last_check = t;
    }
    for (int i = 0; i < self->graph->output_count; i++) {
        wk_id root = wk_root(self->graph, self->graph->outputs[i].value);
        self->last_use[root] = schedule->task_count;
        if (wk_node_class(&self->graph->nodes[root]) != WK_SOURCE) self->destination[root] = i;
    }
}

/* The range of the positions, without the dimensions that step by whole periods. */
static void range_in_period(wk_shape space, const wk_map *map, int64_t period, int64_t *lowest,
                            int64_t *highest) {
    for (int d = 0; period && d < space.rank; d++)
        if (map->strides[d] % period == 0) space.sizes[d] = 1;
    wk_map_range(&space, map, lowest, highest);
}

/* As wholes if the period is 0; else within each period, as different columns of a matrix are. */
static bool are_apart_in(int64_t period, const wk_shape *space, const wk_map *a, const wk_map *b) {
    int64_t a_lowest, a_highest, b_lowest, b_highest;
    range_in_period(*space, a, period, &a_lowest, &a_highest);
    range_in_period(*space, b, period, &b_lowest, &b_highest);
    if (!period) return a_highest < b_lowest || b_highest < a_lowest;
    const int64_t distance = ((b_lowest - a_lowest) % period + period) % period;
    return a_highest - a_lowest < distance && distance + (b_highest - b_lowest) < period;
}

static bool are_apart(const wk_shape *space, const wk_map *a, const wk_map *b) {
    for (int d = 0; d < space->rank; d++)
        if (space->sizes[d] > 1 && are_apart_in(wk_abs(b->strides[d]), space, a, b)) return true;
    return are_apart_in(0, space, a, b);
}

static bool is_table(const wk_task *task, int access) {
    for (int i = 0; task->gathers && i < task->loop.instruction_count; i++)
        if (task->loop.instructions[i].op == WK_OP_gather && task->loop.instructions[i].access == access)
            return true;
    return false;
}

/* The residual of a float32 product with one slice, whose kernel reads each element of that just before it
 * first writes the result's; else NULL. */
static const wk_reference *residual_in_step(const assigner *self, const wk_task *task) {
    const wk_node *node = &self->graph->nodes[task->node];
    if (node->op != WK_OP_matmul || !(node->epilogue & WK_WITH_RESIDUAL) || task->group ||
        node->precision != WK_FULL_PRECISION)
        return NULL;
    const wk_node *weight = &self->graph->nodes[task->references[1].value];
    const wk_shape *first = &self->graph->nodes[node->operands[0]].shape;
    const wk_reference *residual = &task->references[wk_epilogue_operand(node, WK_WITH_RESIDUAL)];
    const bool is_whole =
        wk_shape_count(&self->graph->nodes[residual->value].shape) == wk_shape_count(&node->shape);
    return weight->dtype == WK_F32 && first->sizes[first->rank - 1] <= WK_LONGEST_SLICE && is_whole &&
                   wk_map_equal(&node->shape, &residual->map, &task->references[node->operand_count].map)
               ? residual
               : NULL;
}

/* Whether task `t` may write `value` to the memory of `old`: nobody needs `old` later, and the task reads no
 * element of it but the one it is writing. */
static bool can_overwrite(const assigner *self, int t, wk_id value, wk_id old) {
    const wk_task *task = &self->schedule->tasks[t];
    const wk_reference *references = task->references, *end = references + task->reference_count;
    if (!self->in_place || self->last_use[old] > t) return false;
    bool reduces = wk_node_class(&self->graph->nodes[value]) == WK_REDUCTION;
    for (const wk_reference *read = references; read < end; read++) {
        if (read->value != old || read == residual_in_step(self, task)) continue;
        if (!task->is_loop || reduces || is_table(task, (int)(read - references))) return false;
        for (const wk_reference *write = references; write < end; write++)
            if (write->value == value && !wk_map_equal(&task->loop.shape, &read->map, &write->map) &&
                !are_apart(&task->loop.shape, &read->map, &write->map))
                return false;
    }
    return true;
}

/* The value in whose memory task `t` can go on, or WK_NO_VALUE: the base of an update or scatter, or a
 * product's residual. It is no input. */
static wk_id continued_value(const assigner *self, int t) {
    const wk_task *task = &self->schedule->tasks[t];
    const wk_reference *residual = residual_in_step(self, task);
    const int port = self->destination[task->node];
    const bool ends_in_input = port != NOT_AN_OUTPUT && self->graph->outputs[port].placement == WK_INTO_INPUT;
    const wk_id old = residual && !ends_in_input ? residual->value : task->base;
    return old != WK_NO_VALUE && wk_node_class(&self->graph->nodes[old]) != WK_SOURCE &&
                   can_overwrite(self, t, task->node, old)
               ? old
               : WK_NO_VALUE;
}

/* The buffer of the input that the value is bound for, if it can have it already. */
static wk_buffer *input_buffer(const assigner *self, int t, int write, const wk_graph_output *output) {
    const wk_task *task = &self->schedule->tasks[t];
    wk_id input = self->graph->inputs[output->input], value = task->references[write].value;
    bool copies_over_it = value == task->node && task->base != WK_NO_VALUE && task->base != input;
    if (t <= self->last_check || (copies_over_it && self->last_use[input] >= t)) return NULL;
    return can_overwrite(self, t, value, input) ? self->schedule->buffers[input] : NULL;
}

/* A temporary that dies in this loop and lies as the value will. Its lines are in the cache already. */
static wk_buffer *dying_buffer(const assigner *self, int t, int write, size_t bytes) {
    const wk_task *task = &self->schedule->tasks[t];
    wk_id value = task->references[write].value;
    if (wk_node_class(&self->graph->nodes[value]) != WK_POINTWISE) return NULL;
    for (int i = 0; i < task->reference_count; i++) {
        const wk_reference *read = &task->references[i];
        if (read->writes || read->value == WK_NO_VALUE || read->value == task->base) continue;
        wk_buffer *buffer = self->schedule->buffers[read->value];
        if (buffer->region == WK_IN_ARENA && buffer->last == t && buffer->bytes == bytes &&
            wk_dtype_size(task->accesses[i].dtype) == wk_dtype_size(task->accesses[write].dtype) &&
            wk_map_equal(&task->loop.shape, &read->map, &task->references[write].map) &&
            can_overwrite(self, t, value, read->value))
            return buffer;
    }
    return NULL;
}

static wk_buffer *new_buffer(const assigner *self, wk_buffer contents) {
    wk_buffer *buffer = WK_KEEP(self->arena, wk_buffer, contents);
    if (contents.region == WK_IN_ARENA || contents.bytes)
        self->schedule->temporaries[self->schedule->temporary_count++] = buffer;
    return buffer;
}

/* A large temporary that has waited long for this loop, as a gradient waits for its clipping, lies in the
 * output from the start. */
static wk_buffer *output_buffer(const assigner *self, int t, int write, int port, size_t bytes) {
    enum { SMALLEST_MOVED = 64 << 10, SHORTEST_WAIT = 8 };
    const wk_id value = self->schedule->tasks[t].references[write].value;
    wk_buffer *buffer = bytes >= SMALLEST_MOVED ? dying_buffer(self, t, write, bytes) : NULL;
    if (!buffer || t - buffer->first < SHORTEST_WAIT ||
        !wk_map_is_dense(&self->graph->nodes[value].shape, &self->schedule->layouts[value]))
        return new_buffer(self, (wk_buffer){.region = WK_IN_OUTPUT, .port = port, .first = t});
    buffer->region = WK_IN_OUTPUT;
    buffer->port = port;
    return buffer;
}

static wk_buffer *choose_buffer(const assigner *self, int t, int write) {
    const wk_task *task = &self->schedule->tasks[t];
    wk_id value = task->references[write].value;
    const wk_id continued = value == task->node ? continued_value(self, t) : WK_NO_VALUE;
    if (continued != WK_NO_VALUE) return self->schedule->buffers[continued];
    size_t bytes = wk_layout_bytes(&self->graph->nodes[value], &self->schedule->layouts[value]);
    int port = self->destination[value];
    if (port != NOT_AN_OUTPUT && self->graph->outputs[port].placement != WK_INTO_INPUT)
        return output_buffer(self, t, write, port, bytes);
    wk_buffer *reused = port != NOT_AN_OUTPUT ? input_buffer(self, t, write, &self->graph->outputs[port])
                                              : dying_buffer(self, t, write, bytes);
    return reused ? reused : new_buffer(self, (wk_buffer){.region = WK_IN_ARENA, .first = t, .bytes = bytes});
}

/* A pack is made just before its first reader. */
static void assign_pack(const assigner *self, int t, wk_id pack) {
    const wk_node *node = &self->graph->nodes[pack];
    wk_buffer buffer = {.first = t, .last = self->last_use[pack], .is_pack = true};
    if (node->attributes[WK_PACK_NEED]) buffer.bytes = (size_t)node->attributes[WK_PACK_BYTES];
    if (self->graph->nodes[wk_root(self->graph, node->operands[0])].promise)
        buffer.region = WK_IN_STORE, buffer.port = self->schedule->stored_count++;
    self->schedule->buffers[pack] = new_buffer(self, buffer);
}

static void assign_task(const assigner *self, int t) {
    wk_task *task = &self->schedule->tasks[t];
    wk_buffer **buffers = self->schedule->buffers;
    for (int write = 0; write < task->reference_count; write++) {
        const wk_reference *written = &task->references[write];
        if (!written->writes) continue;
        if (!buffers[written->value]) buffers[written->value] = choose_buffer(self, t, write);
        wk_buffer *buffer = buffers[written->value];
        buffer->last = self->last_use[written->value];
        for (int i = 0; task->is_loop && i < task->reference_count; i++) {
            const wk_reference *read = &task->references[i];
            if (!read->writes && read->value != WK_NO_VALUE && buffers[read->value] == buffer &&
                wk_map_equal(&task->loop.shape, &read->map, &written->map))
                task->accesses[write].overwrites = i;
        }
    }
    wk_id base = task->base, pack = wk_task_pack(self->schedule, t);
    if (pack != WK_NO_VALUE && !buffers[pack]) assign_pack(self, t, pack);
    task->copies_base = base != WK_NO_VALUE && buffers[base] && buffers[base] != buffers[task->node];
}

void wk_unlist_outputs(wk_schedule *schedule) {
    int count = 0;
    for (int i = 0; i < schedule->temporary_count; i++)
        if (schedule->temporaries[i]->region != WK_IN_OUTPUT)
            schedule->temporaries[count++] = schedule->temporaries[i];
    schedule->temporary_count = count;
}

void wk_assign_buffers(wk_schedule *schedule, bool in_place, wk_arena *arena) {
    const wk_graph *graph = schedule->graph;
    int count = graph->node_count;
    assigner self = {schedule, graph, arena, in_place, WK_NEW(arena, int, count), WK_NEW(arena, int, count),
                     -1};
    schedule->buffers = WK_NEW(arena, wk_buffer *, count);
    schedule->temporaries = WK_NEW(arena, wk_buffer *, count);
    find_last_uses(&self);
    for (int t = schedule->task_count; t-- > 0;) {
        const wk_id continued = continued_value(&self, t);
        if (continued != WK_NO_VALUE) self.destination[continued] = self.destination[schedule->tasks[t].node];
    }
    for (int i = 0; i < graph->input_count; i++)
        schedule->buffers[graph->inputs[i]] =
            new_buffer(&self, (wk_buffer){.region = WK_IN_INPUT, .port = i});
    for (int t = 0; t < schedule->task_count; t++) assign_task(&self, t);
    wk_unlist_outputs(schedule);
}
