#include "cuda/kernel.h"

static void *grown(const wk_cuda_loop *loop, const void *items, size_t size, int count) {
    return wk_arena_copy(loop->arena, items, size * (size_t)count, size * (size_t)loop->capacity);
}

int wk_cuda_add(wk_cuda_loop *loop, wk_instruction instruction) {
    if (loop->instruction_count == loop->capacity) {
        loop->capacity = 2 * loop->capacity + 16;
        loop->instructions = grown(loop, loop->instructions, sizeof instruction, loop->instruction_count);
        loop->accesses = grown(loop, loop->accesses, sizeof *loop->accesses, loop->access_count);
        loop->places = grown(loop, loop->places, sizeof *loop->places, loop->access_count);
    }
    instruction.access = WK_NO_ACCESS;
    loop->instructions[loop->instruction_count] = instruction;
    return loop->instruction_count++;
}

int wk_cuda_add_access(wk_cuda_loop *loop, wk_instruction instruction, const int64_t *strides,
                       wk_cuda_place place) {
    const int added = wk_cuda_add(loop, instruction), access = loop->access_count++;
    loop->instructions[added].access = access;
    loop->places[access] = place;
    loop->accesses[access] = (wk_access){.dtype = instruction.dtype, .overwrites = WK_NO_ACCESS};
    for (int d = 0; strides && d < loop->shape.rank; d++)
        if (loop->shape.sizes[d] > 1) loop->accesses[access].strides[d] = strides[d];
    return added;
}

unsigned wk_cuda_moves_along(const wk_cuda_loop *loop, int access) {
    unsigned mask = 0;
    for (int d = 0; d < loop->shape.rank; d++)
        mask |= (unsigned)(loop->accesses[access].strides[d] != 0) << d;
    return mask;
}

wk_cuda_place wk_cuda_place_of(const wk_cuda_layout *layout, const wk_reference *reference) {
    if (reference->value == WK_NO_VALUE) return (wk_cuda_place){0};
    const wk_buffer *buffer = layout->schedule->buffers[reference->value];
    const int size = wk_dtype_size(layout->schedule->graph->nodes[reference->value].dtype);
    wk_cuda_place place = {WK_AMONG_TEMPORARIES, 0, (int64_t)buffer->offset + reference->map.offset * size,
                           true};
    if (buffer->region == WK_IN_OUTPUT) place.region = WK_IN_GPU_OUTPUT, place.port = buffer->port;
    if (buffer->region != WK_IN_INPUT) return place;
    const wk_cuda_input kind = layout->inputs[buffer->port];
    return (wk_cuda_place){kind == WK_ON_HOST ? WK_IN_HOST_INPUT : WK_IN_GPU_INPUT, buffer->port,
                           place.offset, kind == WK_ALIGNED_ON_GPU};
}
