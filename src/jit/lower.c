/* Writes a routine's sections: how each port is read, written or folded into. */
#include "jit/section.h"
#include "loops/primitives.h"
#include <math.h>

#define OP(name, a, b) wk_vector_op(d, WK_V_##name, a, b, 0)
#define TAIL_LANES ((int)offsetof(wk_frame, tail_lanes))

static bool is_reduction(int op) { return op < WK_OP_COUNT && wk_ops[op].class == WK_REDUCTION; }
static bool is_extreme(int op) { return op == WK_OP_amax || op == WK_OP_amin; }
static bool at_tail(const wk_draft *d) { return d->current == &d->sections[WK_AT_TAIL]; }

/* Of the port's elements. */
static int size_of(const wk_statement *s) {
    return is_reduction(s->op) && !is_extreme(s->op) ? (int)sizeof(double) : wk_type_size(s->type);
}

static int parts_of(const wk_statement *s) { return size_of(s) == 8 ? 2 : 1; }

bool wk_can_lower(const wk_statement *s) {
    if (s->op == WK_OP_input || s->op == WK_OP_update) return true;
    if (s->op == WK_OP_gather) return wk_type_size(s->result) == 4;
    return is_reduction(s->op) ? s->op != WK_OP_prod && s->type == WK_F32 : wk_has_pointwise(s);
}

static int in_memory(wk_draft *d, wk_home home) {
    return wk_vector_add(d, (wk_vector){.home = home, .fixed = WK_UNUSED});
}

static int move_memory(wk_draft *d, wk_machine_op op, int source, wk_home home) {
    return wk_vector_add(d, (wk_vector){op, {source}, .home = home, .fixed = WK_UNUSED});
}

static wk_home first_element(const wk_statement *s) { return (wk_home){WK_AT_PORT, s->port, size_of(s), 0}; }

/* A load or store of one part of the port's current vector. */
static wk_vector transfer(wk_draft *d, const wk_statement *s, wk_machine_op op, int part) {
    wk_vector value = {op, .immediate = TAIL_LANES, .home = {WK_AT_COLUMN, s->port, size_of(s), 0},
                       .fixed = WK_UNUSED};
    if (at_tail(d) && d->stand_ins[s->port].region)
        value.home = d->stand_ins[s->port];
    else if (at_tail(d))
        value.lanes = part ? WK_HIGH_TAIL_LANES : WK_TAIL_LANES;
    value.home.offset += part * d->encoder->vector_bytes;
    return value;
}

static wk_elements load(wk_draft *d, const wk_statement *s) {
    wk_elements loaded = {{0}};
    for (int part = 0; part < parts_of(s); part++) {
        wk_vector value = transfer(d, s, WK_V_LOAD, part);
        loaded.parts[part] = s->motion != WK_BY_COLUMN         ? in_memory(d, d->stand_ins[s->port])
                             : size_of(s) >= 4 && !value.lanes ? in_memory(d, value.home)
                                                               : wk_vector_add(d, value);
    }
    return loaded;
}

static void store(wk_draft *d, const wk_statement *s, wk_elements stored) {
    for (int part = 0; part < parts_of(s); part++) {
        wk_vector value = transfer(d, s, WK_V_STORE, part);
        value.sources[0] = stored.parts[part];
        wk_vector_add(d, value);
    }
}

static void spread_scalar(wk_draft *d, const wk_statement *s) {
    d->current = &d->sections[s->motion == WK_FIXED ? WK_AT_ENTRY : WK_AT_ROW];
    int value = move_memory(d, WK_V_BROADCAST, 0, first_element(s));
    if (size_of(s) < 4) value = wk_vector_shift(d, WK_V_SHIFT_RIGHT, value, 32 - 8 * size_of(s));
    d->stand_ins[s->port] = (wk_home){WK_IN_FRAME, .size = 4, .offset = wk_frame_reserve(d, 1)};
    move_memory(d, WK_V_STORE, value, d->stand_ins[s->port]);
}

static int identity(wk_draft *d, int op) {
    return wk_vector_real(d, op == WK_OP_amax ? -INFINITY : INFINITY);
}

static int in_register(wk_draft *d, int fixed) { return wk_vector_add(d, (wk_vector){.fixed = fixed}); }

static int into(wk_draft *d, int fixed, int value) {
    d->current->values[value].fixed = fixed;
    return value;
}

/* Each op updates a fixed total by itself, so that the copies of an unrolled section can take turns. */
static int extreme(wk_draft *d, int op, int x, int total, int fixed) {
    total = into(d, fixed, op == WK_OP_amax ? OP(GREATER, x, total) : OP(LESSER, x, total));
    return into(d, fixed, OP(OR, total, OP(NE, x, x)));
}

/* A sum and a dot often widen the same terms. */
static int widened(wk_draft *d, int x, int part) {
    wk_machine_op op = part ? WK_V_D_FROM_HIGH : WK_V_D_FROM_LOW;
    for (int id = d->current->count; id-- > x;)
        if (d->current->values[id].op == op && d->current->values[id].sources[0] == x) return id;
    return wk_vector_op(d, op, x, 0, 0);
}

static wk_elements fold_columns(wk_draft *d, const wk_statement *s, wk_elements totals, int x, int y) {
    if (is_extreme(s->op)) return (wk_elements){{extreme(d, s->op, x, totals.parts[0], WK_UNUSED)}};
    for (int part = 0; part < 2; part++) {
        int term = widened(d, x, part), *total = &totals.parts[part];
        *total = s->op == WK_OP_sum ? OP(D_ADD, *total, term)
                                    : wk_vector_op(d, WK_V_D_FMA, term, widened(d, y, part), *total);
    }
    return totals;
}

/* The value, but the identity in the lanes beyond a row's end. */
static int within_row(wk_draft *d, int op, int value) {
    if (!at_tail(d)) return value;
    int mask = in_memory(d, (wk_home){WK_IN_FRAME, .offset = TAIL_LANES});
    return wk_vector_op(d, WK_V_SELECT, mask, value, identity(d, op));
}

/* Starts a row's extreme in a register, and ends it as loops/isa/reduce.c does. */
static void frame_row(wk_draft *d, const wk_statement *s, int fixed) {
    d->current = &d->sections[WK_AT_ROW];
    into(d, fixed, OP(MOVE, identity(d, s->op), 0));
    d->current = &d->sections[WK_AT_ROW_END];
    int total = in_register(d, fixed);
    for (int bytes = d->encoder->vector_bytes / 2; bytes >= size_of(s); bytes /= 2) {
        int other = wk_vector_op(d, WK_V_SWAP_4 + __builtin_ctz((unsigned)bytes / 4), total, 0, 0);
        total = extreme(d, s->op, other, total, WK_UNUSED);
    }
    total = extreme(d, s->op, total, move_memory(d, WK_V_BROADCAST, 0, first_element(s)), WK_UNUSED);
    move_memory(d, WK_V_STORE_FIRST, total, first_element(s));
}

static bool is_cast(const wk_statement *s, int from, int to) {
    return s->op == WK_OP_cast && s->type == from && s->result == to;
}

/* Whether the statement's float16 values only pass between memory and float32, so that they can stay wide. */
static bool stays_wide(const wk_draft *d, int value) {
    const wk_statement *all = d->source->statements, *own = &all[value];
    const bool is_load = own->op == WK_OP_input && own->motion == WK_BY_COLUMN && size_of(own) == 2;
    if (!d->encoder->moves_halves || at_tail(d) || !(is_load || is_cast(own, WK_F32, WK_F16))) return false;
    for (const wk_statement *s = own + 1; s < all + d->source->statement_count; s++) {
        const int count = s->op == WK_OP_input      ? 0
                          : s->op == WK_OP_update   ? 1
                          : s->op == WK_OP_at_least ? 2
                                                    : wk_ops[s->op].operand_count;
        for (int i = 0; i < count; i++)
            if (s->operands[i] == value && !(is_load ? is_cast(s, WK_F16, WK_F32) : s->op == WK_OP_update))
                return false;
    }
    return true;
}

static void lower_body(wk_draft *d, wk_section_kind kind, wk_elements *values) {
    d->current = &d->sections[kind];
    for (int i = 0, fixed = 0; i < d->source->statement_count; i++) {
        const wk_statement *s = &d->source->statements[i];
        wk_elements operands[3] = {values[s->operands[0]], values[s->operands[1]], values[s->operands[2]]};
        int x = operands[0].parts[0], y = operands[1].parts[0];
        const bool takes_wide =
            (s->op == WK_OP_cast || s->op == WK_OP_update) && stays_wide(d, s->operands[0]);
        if (s->op == WK_OP_cast && (takes_wide || stays_wide(d, i))) {
            values[i] = operands[0];
        } else if (takes_wide) {
            wk_vector value = transfer(d, s, WK_V_STORE_HALVES, 0);
            value.sources[0] = x;
            wk_vector_add(d, value);
        } else if (stays_wide(d, i)) {
            values[i].parts[0] = wk_vector_add(d, transfer(d, s, WK_V_LOAD_HALVES, 0));
        } else if (s->op == WK_OP_input) {
            values[i] = load(d, s);
        } else if (s->op == WK_OP_update) {
            store(d, s, operands[0]);
        } else if (s->op == WK_OP_gather) {
            values[i].parts[0] = move_memory(d, WK_V_GATHER, OP(I_MIN_UNSIGNED, x, y), first_element(s));
        } else if (!is_reduction(s->op)) {
            values[i] = wk_lower_pointwise(d, s, operands);
        } else if (s->motion == WK_BY_COLUMN) {
            store(d, s, fold_columns(d, s, load(d, s), x, y));
        } else {
            int total = in_register(d, fixed);
            extreme(d, s->op, within_row(d, s->op, x), total, fixed++);
        }
    }
}

void wk_lower(wk_draft *d) {
    d->stand_ins = WK_NEW(d->arena, wk_home, d->source->port_count);
    for (int i = 0; i < d->source->statement_count; i++) {
        const wk_statement *s = &d->source->statements[i];
        if (s->port == WK_UNUSED || s->op == WK_OP_gather) continue;
        if (s->motion == WK_BY_COLUMN) {
            if (!(d->encoder->masked_sizes & (unsigned)size_of(s)))
                d->stand_ins[s->port] =
                    (wk_home){WK_IN_FRAME, s->port, size_of(s), wk_frame_reserve(d, parts_of(s))};
        } else if (s->op == WK_OP_input) {
            spread_scalar(d, s);
        } else {
            frame_row(d, s, d->fixed_registers++);
        }
    }
    wk_elements *values = WK_NEW(d->arena, wk_elements, d->source->statement_count);
    lower_body(d, WK_AT_VECTOR, values);
    lower_body(d, WK_AT_TAIL, values);
}
