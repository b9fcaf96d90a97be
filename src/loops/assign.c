/* From nodes to steps: joins native nodes into routines, and keeps each value in as few places as it can. */
#include "base/memory.h"
#include "base/numbers.h"
#include "loops/tiled.h"

#define LARGEST_ELEMENT 8
/* The most native nodes that a load moves ahead of: it holds a slot longer, but spares a routine. */
#define LONGEST_HOIST 64

typedef struct {
    bool live;        /* an effect depends on it */
    bool interpreted; /* a step other than a routine reads it */
    bool silent;      /* it needs no step: a constant, or an access that is used where it lies */
    bool stored;      /* it needs a place; otherwise it lives in registers alone */
    bool pinned;      /* its place is never reused */
    int last_use;     /* the last node that reads it */
    int routine;      /* where in the order its routine starts, or WK_NONE */
    int next_free;    /* the node whose slot follows this one's in a free list */
} node_state;

typedef struct {
    const wk_tiling *tiling;
    const wk_tile_body *body;
    node_state *states;
    int *places;             /* for each node */
    int *order, order_count; /* the nodes that take a step, by phase */
    int first_free[LARGEST_ELEMENT + 1];
    wk_tile_code code;
    wk_binding *bindings;
    size_t *slots;
    wk_tile_step *steps;
    int step_count;
} assigner;

static void find_live_nodes(assigner *a) {
    for (int id = a->body->node_count; id-- > 0;) {
        const wk_tile_node *node = &a->body->nodes[id];
        node_state *state = &a->states[id];
        a->places[id] = state->routine = WK_NONE;
        state->live |= !wk_node_has_value(node);
        for (int i = 0; state->live && i < node->operand_count; i++) {
            node_state *operand = &a->states[node->step.operands[i]];
            operand->live = true;
            operand->interpreted |= !node->is_native;
            operand->last_use = (int)wk_max(operand->last_use, id);
        }
    }
}

static size_t reserve(assigner *a, int64_t elements, int size) {
    size_t offset = a->code.slot_bytes;
    a->code.slot_bytes += (size_t)wk_round_up(wk_round_up(elements, WK_GRANULE) * size, WK_ALIGNMENT);
    return offset;
}

static void bind(assigner *a, int value, int access, bool written) {
    int size = a->body->nodes[value].step.size;
    a->bindings[a->code.binding_count++] =
        (wk_binding){access, size, written, reserve(a, wk_tile_count(a->tiling->tile), size)};
    a->places[value] = access;
    a->states[value].stored = a->states[value].pinned = true;
}

/* Whether a store's value can be computed right into the array. */
static bool can_write_early(const assigner *a, const wk_tile_step *store) {
    int value = store->operands[0], old = a->tiling->loop->accesses[store->access].overwrites;
    if (a->body->nodes[value].phase != WK_PHASE_TILE || a->places[value] != WK_NONE) return false;
    if (old == WK_NO_ACCESS || a->body->loads[old] == WK_NONE) return true;
    /* Without operands it may move ahead of the old values' last reader. */
    return a->body->nodes[value].operand_count && a->states[a->body->loads[old]].last_use <= value;
}

static void bind_dense_accesses(assigner *a) {
    for (int id = 0; id < a->body->node_count; id++) {
        const wk_tile_step *step = &a->body->nodes[id].step;
        bool writes = step->kind == WK_STEP_STORE;
        if (!a->states[id].live || !(writes || step->kind == WK_STEP_LOAD)) continue;
        int value = writes ? step->operands[0] : id;
        if (a->body->nodes[value].is_native && !a->states[value].interpreted) {
            a->states[id].silent = !writes;
            continue;
        }
        if (!wk_space_is_dense(a->tiling->space, step->access, a->tiling->tile)) continue;
        if (writes && !can_write_early(a, step)) continue;
        bind(a, value, step->access, writes);
        a->states[id].silent = true;
    }
}

/* Elements are little-endian, so a narrower one is the start of the immediate. */
static void place_constants(assigner *a) {
    char **constants = WK_NEW(a->tiling->arena, char *, a->body->node_count);
    for (int id = 0; id < a->body->node_count; id++) {
        const wk_tile_node *node = &a->body->nodes[id];
        node_state *state = &a->states[id];
        if (!state->live || node->step.kind != WK_STEP_CONSTANT) continue;
        char *granule = WK_NEW(a->tiling->arena, char, (WK_GRANULE * node->step.size));
        wk_moves(a->tiling->isa)
            ->of_size[node->step.size](granule, (wk_pitch){0, 1}, &node->step.immediate, (wk_pitch){0, 0},
                                       (wk_extent){1, WK_GRANULE});
        a->places[id] = a->tiling->loop->access_count + a->code.constant_count;
        state->silent = true;
        constants[a->code.constant_count++] = granule;
    }
    a->code.constants = constants;
}

/* A load is a step only for the interpreter's sake. */
static bool is_in_routine(const wk_tile_node *node) {
    return node->is_native && node->step.kind != WK_STEP_LOAD;
}

/* Appends a step. One without operands goes ahead of the routine before it, which can then go on. */
static void append_in_order(assigner *a, int id) {
    const wk_tile_node *nodes = a->body->nodes;
    int position = a->order_count++;
    for (int moved = 0; position > 0 && !nodes[id].operand_count; position--, moved++) {
        const wk_tile_node *previous = &nodes[a->order[position - 1]];
        if (moved == LONGEST_HOIST || !is_in_routine(previous) || previous->phase != nodes[id].phase) break;
        a->order[position] = a->order[position - 1];
    }
    a->order[position] = id;
}

static void order_by_phase(assigner *a) {
    for (wk_phase phase = 0; phase < WK_PHASE_COUNT; phase++) {
        for (int id = 0; id < a->body->node_count; id++) {
            const wk_tile_node *node = &a->body->nodes[id];
            if (!a->states[id].live || node->phase != phase) continue;
            if (phase == WK_PHASE_TILE) a->code.cost += node->cost;
            if (!a->states[id].silent) append_in_order(a, id);
        }
    }
}

/* Decides which operands come from registers, and so which values need a place and until when. */
static void find_routines(assigner *a) {
    for (int position = 0; position < a->order_count; position++) {
        int id = a->order[position], previous = position ? a->order[position - 1] : WK_NONE;
        const wk_tile_node *nodes = a->body->nodes, *node = &nodes[id];
        node_state *state = &a->states[id];
        if (is_in_routine(node))
            state->routine = previous != WK_NONE && is_in_routine(&nodes[previous])
                                 ? a->states[previous].routine
                                 : position;
        for (int i = 0; i < node->operand_count; i++) {
            int value = node->step.operands[i];
            if (is_in_routine(node) && nodes[value].is_native &&
                (!is_in_routine(&nodes[value]) || a->states[value].routine == state->routine))
                continue;
            a->states[value].stored = true;
            a->states[value].last_use = id;
            a->states[value].pinned |= nodes[value].phase != node->phase || wk_phase_is_scalar(node->phase);
        }
    }
}

static void release_operands(assigner *a, int id) {
    const wk_tile_node *node = &a->body->nodes[id];
    for (int i = 0; i < node->operand_count; i++) {
        int value = node->step.operands[i], *first_free = &a->first_free[a->body->nodes[value].step.size];
        node_state *state = &a->states[value];
        if (!state->stored || state->pinned || state->last_use != id) continue;
        state->last_use = WK_NONE;
        state->next_free = *first_free;
        *first_free = value;
    }
}

/* A plane may take a slot that its own phase has freed; no step that runs more often comes before it. */
static void take_slot(assigner *a, int id) {
    const wk_tile_node *node = &a->body->nodes[id];
    node_state *state = &a->states[id];
    if (!state->stored || a->places[id] != WK_NONE) return;
    int *first_free = &a->first_free[node->step.size];
    if (*first_free != WK_NONE) {
        a->places[id] = a->places[*first_free];
        *first_free = a->states[*first_free].next_free;
        return;
    }
    bool scalar = wk_phase_is_scalar(node->phase);
    a->code.footprint += scalar ? 0 : node->step.size;
    a->places[id] = a->tiling->loop->access_count + a->code.constant_count + a->code.slot_count;
    a->slots[a->code.slot_count++] = reserve(a, scalar ? 1 : wk_tile_count(a->tiling->tile), node->step.size);
}

static void emit_step(assigner *a, int id) {
    const wk_tile_node *node = &a->body->nodes[id];
    wk_tile_step step = node->step;
    step.result = a->places[id];
    for (int i = 0; i < 3; i++)
        step.operands[i] = i < node->operand_count ? a->places[step.operands[i]] : step.operands[0];
    a->code.checks |= step.kind == WK_STEP_REQUIRE;
    a->steps[a->step_count++] = step;
}

/* Waits for the routine's last node, since all must have their places. */
static void emit_routine(assigner *a, int position) {
    int start = a->states[a->order[position]].routine;
    if (position + 1 < a->order_count && a->states[a->order[position + 1]].routine == start) return;
    a->steps[a->step_count++] = (wk_tile_step){
        WK_STEP_ROUTINE, .routine = wk_tile_write_routine(a->tiling, a->body, a->places, a->order + start,
                                                          position + 1 - start)};
}

static void emit(assigner *a) {
    for (int position = 0; position < a->order_count; position++) {
        int id = a->order[position];
        const wk_tile_node *node = &a->body->nodes[id];
        release_operands(a, id);
        take_slot(a, id);
        if (is_in_routine(node))
            emit_routine(a, position);
        else
            emit_step(a, id);
        for (int phase = (int)node->phase; phase < WK_PHASE_COUNT; phase++)
            a->code.phase_starts[phase + 1] = a->step_count;
    }
}

wk_tile_code wk_tile_assign(const wk_tiling *tiling, const wk_tile_body *body) {
    wk_arena *arena = tiling->arena;
    int count = body->node_count;
    assigner a = {.tiling = tiling, .body = body};
    a.states = WK_NEW(arena, node_state, count);
    a.places = WK_NEW(arena, int, count);
    a.order = WK_NEW(arena, int, count);
    a.code.bindings = a.bindings = WK_NEW(arena, wk_binding, tiling->loop->access_count);
    for (int size = 0; size <= LARGEST_ELEMENT; size++) a.first_free[size] = WK_NONE;

    find_live_nodes(&a);
    bind_dense_accesses(&a);
    place_constants(&a);
    order_by_phase(&a);
    find_routines(&a);

    a.code.slots = a.slots = WK_NEW(arena, size_t, a.order_count);
    a.code.steps = a.steps = WK_NEW(arena, wk_tile_step, a.order_count);
    emit(&a);
    return a.code;
}
