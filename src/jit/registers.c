/* Register allocation for straight-line code. A value is loaded when it is first needed, unless the
 * instruction can read it where it lies. When registers run out, the value whose next use is furthest gives
 * up its own. */
#include "base/numbers.h"
#include "jit/section.h"
#include <limits.h>

#define NEVER INT_MAX
enum { MOST_REGISTERS = 32 };

/* One copy of a value. */
typedef struct {
    wk_home home;
    int reg; /* or WK_UNUSED */
    int next_use;
    bool is_spilled; /* its home is a vector of the frame that it has to itself */
} instance;

/* One copy of an instruction. */
typedef struct {
    const wk_vector *value;
    int result, sources[3]; /* instances */
    int next_uses[3];       /* of the sources, after this */
} turn;

typedef struct {
    wk_draft *draft;
    instance *instances;
    int holders[MOST_REGISTERS]; /* instances, or WK_UNUSED */
    int *free_spills, free_spill_count;
} allocator;

static bool commutes(wk_machine_op op) {
#define COMMUTES(name, sources, commutes) [WK_V_##name] = (commutes),
    static const bool table[WK_VECTOR_OP_END] = {WK_VECTOR_OPS(COMMUTES)};
    return table[op];
}

static bool has_result(wk_machine_op op) {
    return op != WK_V_STORE && op != WK_V_STORE_FIRST && op != WK_V_STORE_HALVES;
}

int wk_section_pressure(const wk_draft *draft, const wk_section *section) {
    bool *live = WK_NEW(draft->arena, bool, section->count);
    int count = 0, most = 1;
    for (int id = section->count; id-- > 0;) {
        const wk_vector *value = &section->values[id];
        count -= live[id];
        for (int i = 0; i < wk_vector_sources(value->op); i++) {
            const wk_vector *source = &section->values[value->sources[i]];
            if (!source->op || source->fixed != WK_UNUSED || live[value->sources[i]]) continue;
            live[value->sources[i]] = true;
            count++;
        }
        most = (int)wk_max(most, count);
    }
    return most;
}

static void move(allocator *self, wk_machine_op op, int reg, wk_home home) {
    wk_memory_operand address = wk_emit_address(self->draft, home);
    wk_emit(self->draft, (wk_machine_instruction){op, reg, {reg}, address, .size = 4});
}

static void evict(allocator *self, instance *victim) {
    if (!victim->home.region) {
        int offset = self->free_spill_count ? self->free_spills[--self->free_spill_count]
                                            : wk_frame_reserve(self->draft, 1);
        victim->home = (wk_home){WK_IN_FRAME, .offset = offset};
        victim->is_spilled = true;
        move(self, WK_V_STORE, victim->reg, victim->home);
    }
    self->holders[victim->reg] = WK_UNUSED;
    victim->reg = WK_UNUSED;
}

/* A free register, or else the one to clear; none in `locked`. A value that has a home goes sooner. */
static int candidate(const allocator *self, unsigned locked, int now) {
    int best = WK_UNUSED, furthest = -1;
    for (int reg = self->draft->fixed_registers; reg < self->draft->registers; reg++) {
        if (locked >> reg & 1) continue;
        if (self->holders[reg] == WK_UNUSED) return reg;
        const instance *holder = &self->instances[self->holders[reg]];
        int distance = (holder->next_use - now) * (holder->home.region ? 4 : 1);
        if (distance > furthest) best = reg, furthest = distance;
    }
    return best;
}

static int occupy(allocator *self, int reg, int id) {
    if (self->holders[reg] != WK_UNUSED) evict(self, &self->instances[self->holders[reg]]);
    self->holders[reg] = id;
    return self->instances[id].reg = reg;
}

static void release(allocator *self, instance *dead) {
    if (dead->reg >= self->draft->fixed_registers) self->holders[dead->reg] = WK_UNUSED;
    if (dead->is_spilled) self->free_spills[self->free_spill_count++] = dead->home.offset;
    dead->reg = WK_UNUSED;
    dead->is_spilled = false;
}

/* Whether a load into a register would save a later one, at the cost of no computed value. */
static bool is_worth_keeping(const allocator *self, unsigned locked, int now, int next_use) {
    if (next_use == NEVER) return false;
    int holder = self->holders[candidate(self, locked, now)];
    return holder == WK_UNUSED ||
           (self->instances[holder].home.region && self->instances[holder].next_use > next_use);
}

/* Gives each source a register, but for one that stays in memory, which it returns. */
static const instance *fetch_sources(allocator *self, const turn *t, int now, unsigned *locked,
                                     int registers[3]) {
    int count = wk_vector_sources(t->value->op);
    unsigned in_memory = self->draft->encoder->freedom(t->value->op).in_memory;
    const instance *left = NULL;
    for (int i = 0; i < count; i++)
        if (self->instances[t->sources[i]].reg != WK_UNUSED)
            *locked |= 1u << self->instances[t->sources[i]].reg;
    for (int i = 0; i < count; i++) {
        instance *source = &self->instances[t->sources[i]];
        if (source->reg == WK_UNUSED && !left && in_memory >> i & 1 &&
            !is_worth_keeping(self, *locked, now, t->next_uses[i])) {
            left = source;
            registers[i] = WK_UNUSED;
            continue;
        }
        if (source->reg == WK_UNUSED)
            move(self, WK_V_LOAD, occupy(self, candidate(self, *locked, now), t->sources[i]), source->home);
        *locked |= 1u << (registers[i] = source->reg);
    }
    return left;
}

/* The register of a source that dies here if the encoder allows, which spares it a move; else another. */
static int result_register(const allocator *self, const turn *t, int now, unsigned locked,
                           const int registers[3]) {
    unsigned shared = self->draft->encoder->freedom(t->value->op).shared;
    for (int i = wk_vector_sources(t->value->op); i-- > 0;)
        if (shared >> i & 1 && registers[i] >= self->draft->fixed_registers &&
            self->instances[t->sources[i]].next_use == NEVER)
            return registers[i];
    return candidate(self, locked, now);
}

static void exchange_first_two(int values[3]) {
    int first = values[0];
    values[0] = values[1];
    values[1] = first;
}

static void take_turn(allocator *self, turn t, int now) {
    const wk_vector *value = t.value;
    int count = wk_vector_sources(value->op);
    if (commutes(value->op) && self->instances[t.sources[0]].reg == WK_UNUSED &&
        (self->instances[t.sources[1]].reg != WK_UNUSED || t.next_uses[0] > t.next_uses[1]))
        exchange_first_two(t.sources), exchange_first_two(t.next_uses);
    wk_machine_instruction made = {value->op, .immediate = value->immediate, .size = value->home.size,
                                   .lanes = value->lanes};
    unsigned locked = 0;
    const instance *in_memory = fetch_sources(self, &t, now, &locked, made.sources);
    wk_home home = (in_memory ? in_memory : &self->instances[t.result])->home;
    for (int i = 0; i < count; i++) self->instances[t.sources[i]].next_use = t.next_uses[i];
    if (has_result(value->op))
        made.result =
            value->fixed != WK_UNUSED ? value->fixed : result_register(self, &t, now, locked, made.sources);
    /* A spill for the result must not land where a dying source still lies. */
    int holder = has_result(value->op) ? self->holders[made.result] : WK_UNUSED;
    if (holder != WK_UNUSED && self->instances[holder].next_use != NEVER)
        evict(self, &self->instances[holder]);
    for (int i = 0; i < count; i++)
        if (t.next_uses[i] == NEVER) release(self, &self->instances[t.sources[i]]);
    made.address = wk_emit_address(self->draft, home);
    wk_emit(self->draft, made);

    instance *result = &self->instances[t.result];
    result->home.region = WK_NOWHERE;
    if (value->fixed != WK_UNUSED)
        result->reg = value->fixed;
    else if (result->next_use != NEVER)
        occupy(self, made.result, t.result);
}

/* All copies share a value that lies where no column moves it. */
static int instance_of(const wk_section *section, int copies, int id, int copy) {
    const wk_vector *value = &section->values[id];
    return id * copies + (value->op || value->home.region == WK_AT_COLUMN ? copy : 0);
}

/* Returns the number of turns. */
static int unroll(allocator *self, const wk_section *section, int copies, turn *turns) {
    int count = 0;
    for (int id = 0; id < section->count; id++) {
        const wk_vector *value = &section->values[id];
        for (int copy = 0; copy < copies; copy++) {
            instance *made = &self->instances[id * copies + copy];
            *made = (instance){value->home, value->op ? WK_UNUSED : value->fixed, NEVER, false};
            if (made->home.region == WK_AT_COLUMN)
                made->home.offset += copy * wk_draft_lanes(self->draft) * made->home.size;
            if (!value->op) continue;
            turns[count] = (turn){value, .result = id * copies + copy};
            for (int i = 0; i < wk_vector_sources(value->op); i++)
                turns[count].sources[i] = instance_of(section, copies, value->sources[i], copy);
            count++;
        }
    }
    return count;
}

void wk_emit_section(wk_draft *draft, const wk_section *section, int copies) {
    int most = section->count * copies, frame_end = draft->frame_end;
    allocator self = {draft, WK_NEW(draft->arena, instance, most),
                      .free_spills = WK_NEW(draft->arena, int, most)};
    for (int reg = 0; reg < MOST_REGISTERS; reg++) self.holders[reg] = WK_UNUSED;
    turn *turns = WK_NEW(draft->arena, turn, most);
    int count = unroll(&self, section, copies, turns);
    for (int now = count; now-- > 0;) {
        turn *t = &turns[now];
        int sources = wk_vector_sources(t->value->op);
        for (int i = 0; i < sources; i++) t->next_uses[i] = self.instances[t->sources[i]].next_use;
        for (int i = 0; i < sources; i++) self.instances[t->sources[i]].next_use = now;
    }
    for (int now = 0; now < count; now++) take_turn(&self, turns[now], now);
    draft->frame_end = frame_end;
}
