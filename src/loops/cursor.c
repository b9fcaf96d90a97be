/* Runs a plan's steps on one tile. */
#include "loops/cursor.h"
#include <string.h>

/* Layers this small are moved across, a row of each at a time. */
#define TINY_LAYER 64

static const wk_tile one_granule = {1, 1, WK_GRANULE};
static const wk_tile_pitch no_pitch = {0, 0, 0};

static wk_tile_pitch dense_pitch(wk_tile tile) {
    return (wk_tile_pitch){tile.rows * tile.columns, tile.columns, 1};
}
static char *address_of(const wk_cursor *c, int access) {
    return (char *)c->addresses[access] + (int64_t)c->offsets[access];
}
static char *totals_of(const wk_tiled_loop *loop, char *totals, int reduction) {
    return totals + (size_t)reduction * loop->totals_bytes;
}

static inline void move_tile(wk_move *move, int size, char *to, wk_tile_pitch to_pitch, const char *from,
                             wk_tile_pitch from_pitch, wk_tile tile) {
    if (tile.layers > tile.rows && tile.rows * tile.columns < TINY_LAYER) {
        tile = (wk_tile){tile.rows, tile.layers, tile.columns};
        to_pitch = (wk_tile_pitch){to_pitch.row, to_pitch.layer, to_pitch.column};
        from_pitch = (wk_tile_pitch){from_pitch.row, from_pitch.layer, from_pitch.column};
    }
    for (int64_t layer = 0; layer < tile.layers; layer++)
        move(to + layer * to_pitch.layer * size, (wk_pitch){to_pitch.row, to_pitch.column},
             from + layer * from_pitch.layer * size, (wk_pitch){from_pitch.row, from_pitch.column},
             (wk_extent){tile.rows, tile.columns});
}

static void iota(const wk_cursor *c, const wk_tile_step *step, wk_tile tile) {
    wk_tile_pitch pitch = c->loop->pitches[step->access];
    uint64_t *result = (uint64_t *)c->places[step->result],
             first = step->immediate + c->offsets[step->access];
    for (int64_t layer = 0; layer < tile.layers; layer++, first += (uint64_t)pitch.layer)
        wk_generators(c->loop->isa)
            ->iota(result + layer * tile.rows * tile.columns, first, (wk_pitch){pitch.row, pitch.column},
                   (wk_extent){tile.rows, tile.columns});
}

static int64_t reported_value(const char *element, wk_dtype dtype) {
    int64_t wide;
    if (wk_dtype_size(dtype) == sizeof wide) return memcpy(&wide, element, sizeof wide), wide;
    union {
        int32_t integer;
        float real;
    } narrow;
    memcpy(&narrow, element, sizeof narrow);
    if (dtype != WK_F32) return dtype == WK_BOOL ? -narrow.integer : narrow.integer;
    double real = narrow.real;
    memcpy(&wide, &real, sizeof wide);
    return wide;
}

/* Keeps the lowest instruction that fails and its first element, however the tiles are shared out. */
static void require(wk_cursor *c, const wk_tile_step *step, int64_t count) {
    if (step->check.instruction >= c->fault.instruction) return;
    const char *masks = c->places[step->operands[1]],
               *refused = memchr(masks, 0, sizeof(int32_t) * (size_t)count);
    if (!refused) return;
    int64_t index = step->scalars & 1 ? 0 : (refused - masks) / (int64_t)sizeof(int32_t);
    int size = wk_dtype_size(step->check.dtype) == 8 ? 8 : 4;
    c->fault.instruction = step->check.instruction;
    c->fault.value = reported_value(c->places[step->operands[0]] + index * size, step->check.dtype);
}

/* The tile as a matrix of which only the rows or only the columns are folded. */
static wk_extent folded_matrix(wk_tile tile, unsigned folded) {
    bool columns = folded & WK_COLUMNS, rows = folded & WK_ROWS, layers = folded & WK_LAYERS;
    if (columns != rows) return (wk_extent){tile.layers * tile.rows, tile.columns};
    return rows != layers ? (wk_extent){tile.layers, tile.rows * tile.columns}
                          : (wk_extent){1, wk_tile_count(tile)};
}

static void fold(const wk_cursor *c, const wk_tile_step *step) {
    const wk_tiled_loop *loop = c->loop;
    bool along_rows = loop->folded & WK_COLUMNS;
    wk_extent extent = folded_matrix(c->tile, loop->folded);
    void *totals = totals_of(loop, c->totals, step->reductions[0]);
    const void *first = c->places[step->operands[0]], *second = c->places[step->operands[1]];
    if (step->kind == WK_STEP_SUM_AND_DOT) {
        const wk_fold_table *table = wk_reductions(loop->isa);
        void *dots = totals_of(loop, c->totals, step->reductions[1]);
        (along_rows ? table->pair_each_row : table->pair_each_column)(totals, dots, first, second, extent);
    } else {
        const wk_folds *folds = &loop->reductions[step->reductions[0]].folds;
        (along_rows ? folds->each_row : folds->each_column)(totals, first, second, extent);
    }
}

static void gather(const wk_cursor *c, const wk_tile_step *step, int64_t count) {
    const char *table = c->addresses[step->access], *positions = c->places[step->operands[0]];
    uint32_t position, last;
    memcpy(&last, c->places[step->operands[1]], sizeof last);
    for (int64_t i = 0; i < count; i++) {
        memcpy(&position, positions + i * (int64_t)sizeof position, sizeof position);
        const char *element = table + (size_t)(position < last ? position : last) * (size_t)step->size;
        if (step->size == sizeof(float))
            memcpy(c->places[step->result] + i * step->size, element, sizeof(float));
        else
            memcpy(c->places[step->result] + i * step->size, element, (size_t)step->size);
    }
}

static wk_routine_port find_port(const wk_cursor *c, const wk_tile_port *port, int64_t layer) {
    const wk_tiled_loop *loop = c->loop;
    wk_tile_pitch pitch = dense_pitch(c->tile);
    char *address;
    if (port->kind == WK_PORT_ACCESS) {
        address = address_of(c, port->index);
        pitch = loop->pitches[port->index];
    } else if (port->kind == WK_PORT_TOTALS) {
        address = totals_of(loop, c->totals, port->index);
        pitch = dense_pitch(wk_tile_reduce(c->tile, loop->folded));
        if (loop->folded & WK_ROWS) pitch.row = 0;
        if (loop->folded & WK_LAYERS) pitch.layer = 0;
    } else {
        address = c->places[port->index];
    }
    if (port->is_fixed) pitch = no_pitch;
    return (wk_routine_port){address + layer * pitch.layer * port->size, pitch.row * port->size};
}

static void run_routine(const wk_cursor *c, const wk_tile_routine *routine) {
    wk_frame frame;
    for (int64_t layer = 0; layer < (routine->by_rows ? c->tile.layers : 1); layer++) {
        frame.rows = routine->by_rows ? c->tile.rows : 1;
        frame.columns = routine->by_rows ? c->tile.columns : wk_tile_count(c->tile);
        for (int i = 0; i < routine->source.port_count; i++)
            frame.ports[i] = find_port(c, &routine->ports[i], layer);
        c->loop->generator->run(routine->code, &frame);
    }
}

static void move_step(const wk_cursor *c, const wk_tile_step *step, const wk_tile *tile, bool scalar) {
    const wk_tile_pitch dense = dense_pitch(*tile), *to_pitch = &dense,
                        *from_pitch = step->scalars ? &no_pitch : &dense;
    char *to, *from;
    if (step->kind == WK_STEP_LOAD)
        from = address_of(c, step->access), from_pitch = scalar ? &no_pitch : &c->loop->pitches[step->access];
    else
        from = c->places[step->operands[0]];
    if (step->kind == WK_STEP_STORE)
        to = address_of(c, step->access), to_pitch = &c->loop->pitches[step->access];
    else
        to = c->places[step->result];
    move_tile(step->move, step->size, to, *to_pitch, from, *from_pitch, *tile);
}

/* The tile comes by address. A load that is wider than the store before it waits until all of the last step's
 * stores have reached the cache. */
static void run_step(wk_cursor *c, const wk_tile_step *step, const wk_tile *tile, bool scalar) {
    char *const *places = c->places;
    switch (step->kind) {
    case WK_STEP_ROUTINE: run_routine(c, step->routine); break;
    case WK_STEP_GATHER: gather(c, step, wk_tile_count(*tile)); break;
    case WK_STEP_POINTWISE: {
        const void *operands[3] = {places[step->operands[0]], places[step->operands[1]],
                                   places[step->operands[2]]};
        step->pointwise(places[step->result], operands, step->scalars, wk_tile_count(*tile));
        break;
    }
    case WK_STEP_LOAD:
    case WK_STEP_STORE:
    case WK_STEP_COPY: move_step(c, step, tile, scalar); break;
    case WK_STEP_IOTA: iota(c, step, *tile); break;
    case WK_STEP_REQUIRE: require(c, step, wk_tile_count(*tile)); break;
    case WK_STEP_REDUCE:
    case WK_STEP_SUM_AND_DOT: fold(c, step); break;
    case WK_STEP_CONSTANT: break;
    }
}

static inline void run_phase(wk_cursor *c, wk_phase phase) {
    const wk_tile_code *code = &c->loop->code;
    bool scalar = wk_phase_is_scalar(phase);
    for (int i = code->phase_starts[phase]; i < code->phase_starts[phase + 1]; i++)
        run_step(c, &code->steps[i], scalar ? &one_granule : &c->tile, scalar);
}

void wk_cursor_prepare(wk_cursor *c) {
    const wk_tile_code *code = &c->loop->code;
    char **place = c->places + c->loop->access_count;
    for (int i = 0; i < code->constant_count; i++) *place++ = code->constants[i];
    for (int i = 0; i < code->slot_count; i++) *place++ = c->scratch + c->loop->slots_at + code->slots[i];
    run_phase(c, WK_PHASE_UNIFORM);
}

void wk_cursor_run_tile(wk_cursor *c, bool new_plane) {
    const wk_tile_code *code = &c->loop->code;
    const wk_binding *first = code->bindings, *end = first + code->binding_count;
    size_t count = (size_t)wk_tile_count(c->tile);
    bool ragged = count % WK_GRANULE;
    for (const wk_binding *binding = first; binding < end; binding++) {
        char *array = address_of(c, binding->access),
             *spare = c->scratch + c->loop->slots_at + binding->spare;
        c->places[binding->access] = ragged ? spare : array;
        if (ragged && !binding->written) memcpy(spare, array, count * (size_t)binding->size);
    }
    run_phase(c, WK_PHASE_SCALAR);
    if (new_plane) run_phase(c, WK_PHASE_PLANE);
    run_phase(c, WK_PHASE_TILE);
    for (const wk_binding *binding = first; ragged && binding < end; binding++) {
        if (binding->written)
            memcpy(address_of(c, binding->access), c->places[binding->access], count * (size_t)binding->size);
    }
}

static wk_extent flat_totals(const wk_cursor *c, unsigned mask) {
    return (wk_extent){1, wk_tile_count(wk_tile_reduce(c->tile, mask))};
}

static void clear(const wk_tile_reduction *reduction, char *totals, wk_extent extent) {
    reduction->fill(totals, (wk_pitch){0, 1}, &reduction->identity, (wk_pitch){0, 0}, extent);
}

void wk_cursor_clear_totals(const wk_cursor *c) {
    for (int i = 0; i < c->loop->reduction_count; i++)
        clear(&c->loop->reductions[i], totals_of(c->loop, c->totals, i), flat_totals(c, c->loop->folded));
}

void wk_cursor_merge_totals(const wk_cursor *c, char *others) {
    const wk_tiled_loop *loop = c->loop;
    for (int i = 0; i < loop->reduction_count; i++) {
        const char *other = totals_of(loop, others, i);
        loop->reductions[i].merges.each_column(totals_of(loop, c->totals, i), other, other,
                                               flat_totals(c, loop->folded));
    }
}

void wk_cursor_store_totals(const wk_cursor *c) {
    const wk_tiled_loop *loop = c->loop;
    wk_tile kept = wk_tile_reduce(c->tile, loop->reduced);
    char *rows = totals_of(loop, c->scratch + loop->totals_at, loop->reduction_count),
         *cast = rows + loop->totals_bytes;
    for (int i = 0; i < loop->reduction_count; i++) {
        const wk_tile_reduction *reduction = &loop->reductions[i];
        const char *totals = totals_of(loop, c->totals, i);
        if (loop->folded != loop->reduced) {
            clear(reduction, rows, flat_totals(c, loop->reduced));
            reduction->merges.each_row(rows, totals, totals, (wk_extent){c->tile.rows, c->tile.columns});
            totals = rows;
        }
        if (reduction->finish) reduction->finish(cast, (const void *[3]){totals}, 0, wk_tile_count(kept));
        move_tile(reduction->store, reduction->result_size, address_of(c, reduction->access),
                  loop->pitches[reduction->access], reduction->finish ? cast : totals, dense_pitch(kept),
                  kept);
    }
}
