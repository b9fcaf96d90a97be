/* Appends values, constants and code to a draft. */
#include "jit/section.h"
#include <string.h>

enum { MOST_CONSTANTS = 128, FIRST_VALUES = 32, FIRST_CODE_BYTES = 4096 };

static _Noreturn void give_up(const wk_draft *draft) {
    wk_arena_escape(draft->arena, &(wk_error){WK_NO_MEMORY, "the routine is too large"});
}

int wk_vector_sources(wk_machine_op op) {
#define SOURCES(name, sources, commutes) [WK_V_##name] = (sources),
    static const int counts[WK_VECTOR_OP_END] = {WK_VECTOR_OPS(SOURCES)};
    return counts[op];
}

int wk_vector_add(wk_draft *draft, wk_vector value) {
    wk_section *section = draft->current;
    if (section->count == section->capacity) {
        section->capacity = 2 * section->capacity + FIRST_VALUES;
        section->values = wk_arena_copy(draft->arena, section->values, sizeof value * (size_t)section->count,
                                        sizeof value * (size_t)section->capacity);
    }
    section->values[section->count] = value;
    return section->count++;
}

int wk_vector_op(wk_draft *draft, wk_machine_op op, int a, int b, int c) {
    return wk_vector_add(draft, (wk_vector){op, {a, b, c}, .fixed = WK_UNUSED});
}

int wk_vector_shift(wk_draft *draft, wk_machine_op op, int value, int count) {
    return wk_vector_add(draft, (wk_vector){op, {value}, count, .fixed = WK_UNUSED});
}

int wk_vector_pattern(wk_draft *draft, uint64_t pattern) {
    if (!draft->pool) draft->pool = WK_NEW(draft->arena, uint64_t, MOST_CONSTANTS);
    int index = 0;
    while (index < draft->pool_count && draft->pool[index] != pattern) index++;
    if (index == MOST_CONSTANTS) give_up(draft);
    draft->pool_count += index == draft->pool_count;
    draft->pool[index] = pattern;
    wk_home home = {WK_IN_POOL, .offset = index * draft->encoder->vector_bytes};
    return wk_vector_add(draft, (wk_vector){.home = home, .fixed = WK_UNUSED});
}

int wk_vector_bits(wk_draft *draft, uint32_t bits) {
    return wk_vector_pattern(draft, (uint64_t)bits << 32 | bits);
}

int wk_vector_real(wk_draft *draft, float number) {
    uint32_t bits;
    memcpy(&bits, &number, sizeof bits);
    return wk_vector_bits(draft, bits);
}

int wk_frame_reserve(wk_draft *draft, int vectors) {
    int offset = draft->frame_end;
    draft->frame_end += vectors * draft->encoder->vector_bytes;
    if (draft->frame_end > (int)sizeof(wk_frame)) give_up(draft);
    return offset;
}

int wk_emit(wk_draft *draft, wk_machine_instruction instruction) {
    int start = draft->code_bytes;
    if (start + WK_LONGEST_CODE > draft->code_capacity) {
        draft->code_capacity = 2 * draft->code_capacity + FIRST_CODE_BYTES;
        draft->code = wk_arena_copy(draft->arena, draft->code, (size_t)start, (size_t)draft->code_capacity);
    }
    draft->code_bytes = (int)(draft->encoder->encode(draft->code + start, &instruction) - draft->code);
    return start;
}

int wk_port_offset(int port) { return (int)offsetof(wk_frame, ports) + port * (int)sizeof(wk_routine_port); }

wk_memory_operand wk_emit_address(wk_draft *draft, wk_home home) {
    wk_memory_operand address = {home.region == WK_IN_POOL ? WK_POOL : WK_FRAME, WK_UNUSED, 1, home.offset};
    if (home.region < WK_AT_PORT) return address;
    address.base = draft->pointers[home.port];
    if (address.base == WK_TEMPORARY)
        wk_emit(draft,
                (wk_machine_instruction){WK_G_LOAD, WK_TEMPORARY,
                                         .address = {WK_FRAME, WK_UNUSED, 1, wk_port_offset(home.port)}});
    if (home.region == WK_AT_COLUMN) address.index = WK_COLUMN, address.scale = home.size;
    return address;
}
