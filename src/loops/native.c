/* Decides which nodes become machine code, and writes each run of them as a routine. Routines read and write
 * arrays where they lie, and exchange all other values with the interpreter's steps through places.
 *
 * A routine has up to four float32 extremes along rows, and any number of reductions down columns. Sums of
 * rows, transposed and strided arrays, and gathers of other than 32-bit elements stay with the interpreter.
 */
#include "loops/tiled.h"

/* Shorter rows are joined into one, with the interpreter's help. */
#define SHORTEST_ROW 16
#define LONG_ROW 256
#define MOST_RECOMPUTED_COST 4

static bool is_transfer(const wk_tile_node *node) {
    return node->step.kind == WK_STEP_LOAD || node->step.kind == WK_STEP_STORE;
}

static bool is_fold(const wk_tile_node *node) { return node->step.kind >= WK_STEP_REDUCE; }

/* Whether a routine can reach the node's array or totals. A fold must see the rows that the interpreter's
 * sees. */
static bool reaches(const wk_tiling *tiling, const wk_tile_node *node, bool by_rows) {
    wk_tile tile = tiling->tile;
    if (is_fold(node)) {
        unsigned folded = tiling->folded,
                 thick = (tile.rows > 1 ? WK_ROWS : 0) | (tile.layers > 1 ? WK_LAYERS : 0);
        if (by_rows) return !(folded & WK_COLUMNS && folded & thick);
        return (folded & thick) == (folded & WK_COLUMNS ? thick : 0);
    }
    int64_t stride = tiling->space->strides[node->step.access][0];
    if (wk_phase_is_scalar(node->phase)) return true;
    if (!by_rows) return wk_space_is_dense(tiling->space, node->step.access, tile);
    /* A routine stores whole rows, even where a caller's layout gives their elements one place. */
    return stride == 1 || (stride == 0 && node->step.kind == WK_STEP_LOAD);
}

/* The interpreter folds arrays that need no copy as fast, and keeps a column's totals in registers. */
static bool is_interpreters_fold(const wk_tiling *tiling, const wk_tile_body *body,
                                 const wk_tile_node *node) {
    if (is_fold(node) && wk_accumulates_rows(tiling, node->op)) return true;
    for (int i = 0; i < node->operand_count; i++) {
        const wk_tile_step *operand = &body->nodes[node->step.operands[i]].step;
        if (operand->kind != WK_STEP_LOAD || !wk_space_is_dense(tiling->space, operand->access, tiling->tile))
            return false;
    }
    return is_fold(node);
}

static bool goes_by_rows(const wk_tiling *tiling, const wk_tile_body *body) {
    if (tiling->tile.columns < SHORTEST_ROW) return false;
    for (const wk_tile_node *node = body->nodes; node < body->nodes + body->node_count; node++) {
        if ((is_transfer(node) || (is_fold(node) && !is_interpreters_fold(tiling, body, node))) &&
            reaches(tiling, node, true) && !reaches(tiling, node, false))
            return true;
    }
    return false;
}

static wk_statement statement_of(int op, int type, int result) {
    return (wk_statement){(int16_t)op, (int16_t)type, (int16_t)result, WK_NONE, WK_FIXED, {0}};
}

static wk_statement moving(wk_op op, int size) {
    static const int types[] = {[1] = WK_U8, [2] = WK_I16, [4] = WK_I32, [8] = WK_I64};
    return statement_of(op, types[size], types[size]);
}

static wk_statement computing(const wk_tile_node *node) {
    if (node->step.kind == WK_STEP_COPY) return moving(WK_OP_copy, node->step.size);
    if (node->step.kind == WK_STEP_GATHER) return moving(WK_OP_gather, node->step.size);
    return statement_of(node->op, node->type, node->result_type);
}

static bool has_code(const wk_tiling *tiling, const wk_tile_node *node) {
    wk_step_kind kind = node->step.kind;
    if (node->phase != WK_PHASE_TILE || kind == WK_STEP_IOTA || kind == WK_STEP_REQUIRE) return false;
    wk_statement statement = computing(node);
    return tiling->generator->has(&statement);
}

static const bool *find_needed(const wk_tile_body *body, wk_arena *arena) {
    bool *needed = WK_NEW(arena, bool, body->node_count);
    for (int id = body->node_count; id-- > 0;) {
        const wk_tile_node *node = &body->nodes[id];
        needed[id] |= !wk_node_has_value(node);
        for (int i = 0; needed[id] && i < node->operand_count; i++) needed[node->step.operands[i]] = true;
    }
    return needed;
}

/* One cheap op on a row that repeats costs a routine less than reading a tile of its results. */
static void recompute_cheap_planes(const wk_tiling *tiling, wk_tile_body *body, const bool *needed) {
    wk_tile_node *only = NULL;
    for (wk_tile_node *node = body->nodes; node < body->nodes + body->node_count; node++) {
        if (!needed[node - body->nodes] || node->phase != WK_PHASE_PLANE) continue;
        if (node->step.kind == WK_STEP_LOAD && reaches(tiling, node, true)) continue;
        if (only || node->step.kind != WK_STEP_POINTWISE || node->cost > MOST_RECOMPUTED_COST) return;
        only = node;
    }
    if (!only) return;
    only->phase = WK_PHASE_TILE;
    if (!has_code(tiling, only)) only->phase = WK_PHASE_PLANE;
}

void wk_tile_choose_native(const wk_tiling *tiling, wk_tile_body *body) {
    bool by_rows = goes_by_rows(tiling, body), gains = by_rows;
    const bool *needed = find_needed(body, tiling->arena);
    int row_totals = 0;
    if (by_rows) recompute_cheap_planes(tiling, body, needed);
    for (wk_tile_node *node = body->nodes; node < body->nodes + body->node_count; node++) {
        /* A routine repeats a plane faster than the C library's copy does. */
        gains |= node->step.kind == WK_STEP_LOAD && node->phase == WK_PHASE_PLANE;
        if (is_transfer(node)) continue;
        node->is_native = has_code(tiling, node) && !is_interpreters_fold(tiling, body, node) &&
                          (!is_fold(node) || reaches(tiling, node, by_rows));
        if (node->is_native && is_fold(node) && tiling->folded & WK_COLUMNS)
            node->is_native = ++row_totals <= WK_MOST_ROW_TOTALS;
        gains |= node->is_native && needed[node - body->nodes];
    }
    for (wk_tile_node *node = body->nodes; gains && node < body->nodes + body->node_count; node++)
        if (is_transfer(node)) node->is_native = reaches(tiling, node, by_rows);
    body->by_rows = by_rows;
}

typedef struct {
    const wk_tiling *tiling;
    const wk_tile_body *body;
    const int *places;
    int *values; /* for each node: its statement, counted from 1 */
    wk_statement *statements;
    wk_tile_port *ports;
    wk_routine_source source;
} writer;

static int add(writer *w, wk_statement statement) {
    w->statements[w->source.statement_count] = statement;
    return w->source.statement_count++;
}

static int add_with_port(writer *w, wk_statement statement, wk_motion motion, wk_tile_port port) {
    port.is_fixed = motion == WK_FIXED;
    statement.motion = (int16_t)motion;
    statement.port = (int16_t)w->source.port_count;
    w->ports[w->source.port_count++] = port;
    return add(w, statement);
}

static int16_t value_of(writer *w, int id) {
    const wk_tile_node *node = &w->body->nodes[id];
    if (w->values[id]) return (int16_t)(w->values[id] - 1);
    wk_motion motion = wk_phase_is_scalar(node->phase) ? WK_FIXED : WK_BY_COLUMN;
    wk_tile_port port = {WK_PORT_PLACE, w->places[id], node->step.size, false};
    if (node->step.kind == WK_STEP_LOAD && node->is_native) {
        port = (wk_tile_port){WK_PORT_ACCESS, node->step.access, node->step.size, false};
        if (motion == WK_BY_COLUMN && !(node->varies & WK_COLUMNS)) motion = WK_BY_ROW;
    }
    w->values[id] = 1 + add_with_port(w, moving(WK_OP_input, port.size), motion, port);
    return (int16_t)(w->values[id] - 1);
}

static void add_store(writer *w, int id, wk_tile_port port) {
    wk_statement store = moving(WK_OP_update, port.size);
    store.operands[0] = value_of(w, id);
    add_with_port(w, store, WK_BY_COLUMN, port);
}

static void add_fold(writer *w, wk_statement statement, int reduction) {
    add_with_port(
        w, statement, w->tiling->folded & WK_COLUMNS ? WK_BY_ROW : WK_BY_COLUMN,
        (wk_tile_port){WK_PORT_TOTALS, reduction, w->body->reductions[reduction].total_size, false});
}

static bool is_infinity(const wk_tile_node *node) {
    return node->step.kind == WK_STEP_CONSTANT && node->step.immediate == 0x7f800000;
}

static void add_node(writer *w, int id) {
    const wk_tile_node *node = &w->body->nodes[id];
    const wk_tile_step *step = &node->step;
    wk_tile_port array = {WK_PORT_ACCESS, step->access, step->size, false};
    if (step->kind == WK_STEP_STORE) {
        add_store(w, step->operands[0], array);
        return;
    }
    wk_statement statement = computing(node);
    bool is_relu =
        node->op == WK_OP_clamp && node->type == WK_F32 && is_infinity(&w->body->nodes[step->operands[2]]);
    if (is_relu) statement.op = WK_OP_at_least;
    for (int i = 0; i < node->operand_count - is_relu; i++)
        statement.operands[i] = value_of(w, step->operands[i]);
    if (step->kind == WK_STEP_SUM_AND_DOT) {
        statement.op = WK_OP_dot;
        add_fold(w, statement, step->reductions[1]);
        statement.op = WK_OP_sum;
        statement.operands[1] = 0;
    }
    if (is_fold(node)) {
        add_fold(w, statement, step->reductions[0]);
        return;
    }
    w->values[id] =
        1 + (step->kind == WK_STEP_GATHER ? add_with_port(w, statement, WK_FIXED, array) : add(w, statement));
    if (w->places[id] != WK_NONE)
        add_store(w, id, (wk_tile_port){WK_PORT_PLACE, w->places[id], step->size, false});
}

wk_tile_routine *wk_tile_write_routine(const wk_tiling *tiling, const wk_tile_body *body, const int *places,
                                       const int *ids, int count) {
    enum { MOST_FOR_A_NODE = 5 };
    wk_arena *arena = tiling->arena;
    writer w = {tiling,
                body,
                places,
                WK_NEW(arena, int, body->node_count),
                WK_NEW(arena, wk_statement, MOST_FOR_A_NODE * count),
                WK_NEW(arena, wk_tile_port, MOST_FOR_A_NODE * count),
                {.isa = tiling->isa}};
    for (int i = 0; i < count; i++) add_node(&w, ids[i]);
    w.source.statements = w.statements;
    w.source.has_long_rows = !body->by_rows || tiling->tile.columns >= LONG_ROW;
    return WK_KEEP(arena, wk_tile_routine, {w.source, w.ports, body->by_rows, NULL});
}
