/* Softmax and normalization are several loops, since each needs a whole row of the one before. Where those
 * can all be written over the space of the first, they become one kernel, which reads memory once and stores
 * only what outlives it. */
#include "cuda/kernel.h"

enum { MOST_LOOPS = 12, MOST_ACCESSES = 48 };

static int64_t rows_of(const wk_loop *loop) {
    int64_t rows = 1;
    for (int d = 0; d < loop->shape.rank; d++) rows *= loop->reduced >> d & 1 ? 1 : loop->shape.sizes[d];
    return rows;
}

/* The reference's map from the frame's space. The task has an element for each of the frame's, or each row.
 */
static bool map_from(const wk_loop *frame, const wk_task *task, int i, wk_map *map) {
    *map = task->references[i].map;
    if (wk_shape_equal(&frame->shape, &task->loop.shape)) return true;
    wk_shape space = frame->shape;
    const bool is_by_row = wk_shape_count(&task->loop.shape) != wk_shape_count(&space);
    for (int d = 0; is_by_row && d < space.rank; d++)
        if (frame->reduced >> d & 1) space.sizes[d] = 1;
    const wk_map positions = wk_map_broadcast(&frame->shape, &space);
    return wk_map_compose(&frame->shape, &positions, &task->loop.shape, &task->references[i].map, map);
}

static bool is_one_for_each_row(const wk_loop *frame, const wk_map *map) {
    for (int d = 0; d < frame->shape.rank; d++)
        if (frame->shape.sizes[d] > 1 && (map->strides[d] == 0) != (frame->reduced >> d & 1)) return false;
    return true;
}

static bool fits(const wk_schedule *schedule, const wk_loop *frame, int t) {
    const wk_task *task = &schedule->tasks[t];
    if (!task->is_loop || task->gathers || task->base != WK_NO_VALUE ||
        wk_task_node(schedule, t)->op == WK_OP_require)
        return false;
    const int64_t count = wk_shape_count(&task->loop.shape);
    const bool is_whole = count == wk_shape_count(&frame->shape);
    if (task->loop.reduced ? !is_whole || rows_of(&task->loop) != rows_of(frame)
                           : !is_whole && count != rows_of(frame))
        return false;
    for (int i = 0; i < task->loop.instruction_count; i++) {
        const wk_instruction *instruction = &task->loop.instructions[i];
        wk_map map;
        if (instruction->access == WK_NO_ACCESS) continue;
        if (!map_from(frame, task, instruction->access, &map) ||
            (wk_ops[instruction->op].class == WK_REDUCTION && !is_one_for_each_row(frame, &map)))
            return false;
    }
    return true;
}

/* Whether each element that one of them writes is touched by the same threads in the other. */
static bool agree(const wk_schedule *schedule, const wk_loop *frame, const wk_task *a, const wk_task *b) {
    for (int i = 0; i < a->reference_count; i++) {
        for (int j = 0; j < b->reference_count; j++) {
            const wk_reference *x = &a->references[i], *y = &b->references[j];
            if (!(x->writes || y->writes) || x->value == WK_NO_VALUE || y->value == WK_NO_VALUE ||
                schedule->buffers[x->value] != schedule->buffers[y->value])
                continue;
            wk_map first, second;
            if (!map_from(frame, a, i, &first) || !map_from(frame, b, j, &second) ||
                !wk_map_equal(&frame->shape, &first, &second) ||
                wk_dtype_size(a->accesses[i].dtype) != wk_dtype_size(b->accesses[j].dtype))
                return false;
        }
    }
    return true;
}

static bool joins(const wk_schedule *schedule, int first, int t) {
    const wk_task *tasks = schedule->tasks;
    if (t == schedule->task_count || t - first == MOST_LOOPS || !fits(schedule, &tasks[first].loop, t))
        return false;
    int accesses = tasks[t].reference_count;
    for (int earlier = first; earlier < t; accesses += tasks[earlier++].reference_count)
        if (!agree(schedule, &tasks[first].loop, &tasks[earlier], &tasks[t])) return false;
    return accesses <= MOST_ACCESSES;
}

void wk_cuda_group_rows(wk_schedule *schedule, const wk_cuda_layout *layout) {
    for (int first = 0, last; first < schedule->task_count; first = last + 1) {
        const wk_loop *frame = &schedule->tasks[first].loop;
        last = first;
        if (!frame->reduced || !fits(schedule, frame, first) ||
            rows_of(frame) == wk_shape_count(&frame->shape))
            continue;
        /* A few long rows need more threads than one block each. */
        const wk_cuda_loop alone = wk_cuda_merge(layout, first, first);
        if (wk_cuda_geometry(&alone, true).parts > 1) continue;
        while (joins(schedule, first, last + 1)) last++;
        wk_add_group(schedule, (wk_task_group){.first = first, .last = last, .is_tiled = true},
                     layout->arena);
    }
}

/* An array that is in a register by now. */
typedef struct {
    const wk_reference *reference;
    wk_map map;
    int instruction;
    bool is_overwritten;
} held;

typedef struct {
    const wk_cuda_layout *layout;
    const wk_loop *frame;
    wk_cuda_loop loop;
    held *arrays;
    int array_count;
} merger;

static const wk_buffer *buffer_of(const merger *self, const wk_reference *reference) {
    return self->layout->schedule->buffers[reference->value];
}

static int add_load(merger *self, wk_instruction load, const wk_reference *reference, const wk_map *map) {
    for (const held *it = self->arrays; it < self->arrays + self->array_count; it++)
        if (it->reference->value == reference->value && wk_map_equal(&self->loop.shape, &it->map, map))
            return it->instruction;
    const int added =
        wk_cuda_add_access(&self->loop, load, map->strides, wk_cuda_place_of(self->layout, reference));
    self->arrays[self->array_count++] = (held){reference, *map, added, false};
    return added;
}

static void note_store(merger *self, int instruction, const wk_reference *reference, const wk_map *map) {
    for (held *it = self->arrays; it < self->arrays + self->array_count; it++)
        it->is_overwritten |= it->reference->value != reference->value &&
                              buffer_of(self, it->reference) == buffer_of(self, reference);
    self->arrays[self->array_count++] = (held){reference, *map, instruction, false};
}

static int add_instruction(merger *self, const wk_task *task, wk_instruction instruction) {
    /* Front ends check indices themselves, so a gather's own check would only make the host wait. */
    if (instruction.op == WK_OP_require && task->gathers) return instruction.operands[0];
    if (instruction.access == WK_NO_ACCESS) return wk_cuda_add(&self->loop, instruction);
    const wk_reference *reference = &task->references[instruction.access];
    wk_map map;
    map_from(self->frame, task, instruction.access, &map);
    if (instruction.op == WK_OP_input) return add_load(self, instruction, reference, &map);
    if (!reference->writes)
        return wk_cuda_add_access(&self->loop, instruction, map.strides,
                                  wk_cuda_place_of(self->layout, reference));
    const int value =
        instruction.op == WK_OP_update ? instruction.operands[0] : wk_cuda_add(&self->loop, instruction);
    note_store(self, value, reference, &map);
    return value;
}

wk_cuda_loop wk_cuda_merge(const wk_cuda_layout *layout, int first, int last) {
    const wk_task *tasks = layout->schedule->tasks;
    const wk_loop *frame = &tasks[first].loop;
    int most = 0;
    for (int t = first; t <= last; t++) most += tasks[t].reference_count;
    merger self = {layout,
                   frame,
                   {frame->shape, frame->reduced, .arena = layout->arena},
                   WK_NEW(layout->arena, held, most),
                   0};
    for (const wk_task *task = &tasks[first]; task <= &tasks[last]; task++) {
        int *renamed = WK_NEW(layout->arena, int, task->loop.instruction_count);
        for (int i = 0; i < task->loop.instruction_count; i++) {
            wk_instruction instruction = task->loop.instructions[i];
            for (int j = 0; j < wk_cuda_operand_count(instruction.op); j++)
                instruction.operands[j] = renamed[instruction.operands[j]];
            renamed[i] = add_instruction(&self, task, instruction);
        }
    }
    for (const held *it = self.arrays; it < self.arrays + self.array_count; it++) {
        const wk_buffer *buffer = buffer_of(&self, it->reference);
        const bool dies =
            buffer->region == WK_IN_GROUP || (buffer->region == WK_IN_ARENA && buffer->last <= last);
        if (!it->reference->writes || it->is_overwritten || dies) continue;
        const wk_instruction store = {
            WK_OP_update, self.loop.instructions[it->instruction].dtype, {it->instruction}, 0, 0};
        wk_cuda_add_access(&self.loop, store, it->map.strides, wk_cuda_place_of(layout, it->reference));
    }
    return self.loop;
}
