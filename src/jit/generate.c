/* Puts a routine's sections into loops: over the rows, and in each over runs of several vectors, single
 * vectors and the tail.
 *
 * No routine touches a byte beyond a row: the tail is masked where the instruction set can, and otherwise
 * copied through the stack. */
#include "base/numbers.h"
#include "jit/section.h"

/* Interleaved vectors hide the latency of a chain of ops. These many are worth a few spills, */
#define FEWEST_COPIES 4
/* and these many fill the widest processors. */
#define MOST_COPIES 12
/* Longer code would fall out of the cache of decoded instructions. */
#define MOST_UNROLLED_OPS 1536

static wk_memory_operand in_frame(size_t offset) {
    return (wk_memory_operand){WK_FRAME, WK_UNUSED, 1, (int)offset};
}

static void general(wk_draft *d, wk_machine_op op, int reg, wk_memory_operand address) {
    wk_emit(d, (wk_machine_instruction){op, reg, {reg}, .address = address});
}

static void increase(wk_draft *d, int reg, int amount) {
    wk_emit(d, (wk_machine_instruction){WK_G_INCREASE, reg, .immediate = amount});
}

static void repeat_unless_below(wk_draft *d, int reg, int bound, int top) {
    wk_emit(d, (wk_machine_instruction){WK_G_UNLESS_BELOW, .sources = {reg},
                                        .address.offset = top - d->code_bytes, .immediate = bound});
}

/* A jump ahead, whose target is not known yet. */
typedef struct {
    wk_machine_instruction instruction;
    int start;
} skip;

static skip skip_if_fewer_left(wk_draft *d, int columns) {
    wk_machine_instruction jump = {WK_G_IF_BELOW, .sources = {WK_LEFT}, .immediate = columns};
    return (skip){jump, wk_emit(d, jump)};
}

static void land(wk_draft *d, skip jump) {
    jump.instruction.address.offset = d->code_bytes - jump.start;
    d->encoder->encode(d->code + jump.start, &jump.instruction);
}

static void emit_vectors(wk_draft *d, int copies) {
    int columns = copies * wk_draft_lanes(d);
    skip past = skip_if_fewer_left(d, columns);
    int top = d->code_bytes;
    wk_emit_section(d, &d->sections[WK_AT_VECTOR], copies);
    increase(d, WK_COLUMN, columns);
    increase(d, WK_LEFT, -columns);
    repeat_unless_below(d, WK_LEFT, columns, top);
    land(d, past);
}

static bool has_tail_copy(const wk_draft *d, const wk_statement *s, bool reads) {
    return s->port != WK_UNUSED && s->motion == WK_BY_COLUMN && d->stand_ins[s->port].region &&
           s->op != (reads ? WK_OP_update : WK_OP_input);
}

/* Where no mask can keep a load or store inside the row, it goes through the frame. This copies the tails of
 * all such ports, an element at a time from the last, and so ends at the column where it found the tail. */
static void copy_tails(wk_draft *d, bool reads) {
    int top = WK_UNUSED;
    for (const wk_statement *s = d->source->statements;
         s < d->source->statements + d->source->statement_count; s++) {
        if (!has_tail_copy(d, s, reads)) continue;
        if (top == WK_UNUSED) {
            general(d, WK_G_LOAD, WK_COLUMN, in_frame(offsetof(wk_frame, columns)));
            general(d, WK_G_LOAD, WK_LEFT, in_frame(offsetof(wk_frame, tail)));
            top = d->code_bytes;
            increase(d, WK_COLUMN, -1);
            increase(d, WK_LEFT, -1);
        }
        wk_home stand_in = d->stand_ins[s->port];
        wk_memory_operand own = wk_emit_address(d, (wk_home){WK_AT_COLUMN, s->port, stand_in.size, 0}),
                          copy = {WK_FRAME, WK_LEFT, stand_in.size, stand_in.offset};
        int reg = d->fixed_registers;
        wk_emit(d, (wk_machine_instruction){WK_V_BROADCAST, reg, .address = reads ? own : copy,
                                            .size = stand_in.size});
        wk_emit(d, (wk_machine_instruction){WK_V_STORE_FIRST, .sources = {reg}, reads ? copy : own,
                                            .size = stand_in.size});
    }
    if (top != WK_UNUSED) repeat_unless_below(d, WK_LEFT, 1, top);
}

static int widest_run(const wk_draft *d) {
    const wk_section *body = &d->sections[WK_AT_VECTOR];
    int ops = 1;
    for (int i = 0; i < body->count; i++) ops += body->values[i].op != WK_V_NONE;
    int fitting = (d->registers - d->fixed_registers - 2) / wk_section_pressure(d, body);
    int64_t copies = wk_min(wk_max(fitting, fitting > 1 ? FEWEST_COPIES : 2),
                            d->source->has_long_rows ? MOST_COPIES : FEWEST_COPIES);
    copies = wk_min(copies, wk_max(1, MOST_UNROLLED_OPS / ops));
    return (int)(copies > FEWEST_COPIES ? copies - copies % FEWEST_COPIES : copies == 3 ? 2 : copies);
}

static void emit_row(wk_draft *d) {
    wk_emit_section(d, &d->sections[WK_AT_ROW], 1);
    general(d, WK_G_CLEAR, WK_COLUMN, in_frame(0));
    general(d, WK_G_LOAD, WK_LEFT, in_frame(offsetof(wk_frame, columns)));
    int copies = widest_run(d);
    if (copies > FEWEST_COPIES) emit_vectors(d, copies);
    if (copies > 1) emit_vectors(d, (int)wk_min(copies, FEWEST_COPIES));
    emit_vectors(d, 1);
    skip past = skip_if_fewer_left(d, 1);
    copy_tails(d, true);
    wk_emit_section(d, &d->sections[WK_AT_TAIL], 1);
    copy_tails(d, false);
    land(d, past);
    wk_emit_section(d, &d->sections[WK_AT_ROW_END], 1);
}

static void advance_row(wk_draft *d, int port) {
    wk_memory_operand address = in_frame((size_t)wk_port_offset(port)), pitch = address;
    pitch.offset += (int)offsetof(wk_routine_port, pitch);
    int pointer = d->pointers[port];
    if (pointer == WK_TEMPORARY) general(d, WK_G_LOAD, pointer, address);
    general(d, WK_G_LOAD, WK_LEFT, pitch);
    wk_emit(d, (wk_machine_instruction){WK_G_ADD, pointer, .sources = {WK_LEFT}});
    if (pointer == WK_TEMPORARY) general(d, WK_G_STORE, pointer, address);
}

/* The ports that each vector touches get registers, as far as those last. */
static void load_pointers(wk_draft *d) {
    d->pointers = WK_NEW(d->arena, int, d->source->port_count);
    int taken = 0;
    for (const wk_statement *s = d->source->statements;
         s < d->source->statements + d->source->statement_count; s++) {
        if (s->port == WK_UNUSED) continue;
        bool is_busy = (s->motion == WK_BY_COLUMN || s->op == WK_OP_gather) && taken < d->encoder->pointers;
        d->pointers[s->port] = is_busy ? WK_FIRST_POINTER + taken++ : WK_TEMPORARY;
        if (is_busy) general(d, WK_G_LOAD, d->pointers[s->port], in_frame((size_t)wk_port_offset(s->port)));
    }
}

/* Bochs, on which the AVX-512 code is tested, refuses a gather whose indices are in a later register. */
static int usable_registers(const wk_draft *d) {
    enum { MOST_WITH_A_GATHER = 16 };
    for (int i = 0; i < d->source->statement_count; i++)
        if (d->source->statements[i].op == WK_OP_gather)
            return (int)wk_min(d->encoder->registers, MOST_WITH_A_GATHER);
    return d->encoder->registers;
}

void wk_generate(wk_draft *d) {
    const wk_memory_operand rows = in_frame(offsetof(wk_frame, rows));
    d->frame_end = (int)offsetof(wk_frame, vectors);
    d->registers = usable_registers(d);
    wk_lower(d);
    general(d, WK_G_ENTER, 0, in_frame(0));
    general(d, WK_G_SET_MASKS, 0, in_frame(offsetof(wk_frame, tail_bits)));
    load_pointers(d);
    wk_emit_section(d, &d->sections[WK_AT_ENTRY], 1);
    int top = d->code_bytes;
    emit_row(d);
    for (const wk_statement *s = d->source->statements;
         s < d->source->statements + d->source->statement_count; s++)
        if (s->port != WK_UNUSED && s->motion != WK_FIXED) advance_row(d, s->port);
    general(d, WK_G_LOAD, WK_LEFT, rows);
    increase(d, WK_LEFT, -1);
    general(d, WK_G_STORE, WK_LEFT, rows);
    repeat_unless_below(d, WK_LEFT, 1, top);
    general(d, WK_G_LEAVE, 0, in_frame(0));
}
