/* Each axis goes its cheapest way: whole to cut is a slice, cut to whole an all-gather, cut to cut an
 * all-to-all, partial to whole an all-reduce and partial to cut a reduce-scatter. Axes that trade their cuts
 * need only a permute. Whatever shrinks the shard comes first.
 *
 * Those collectives have a block for each member. Where a small value leaves most members nothing, the blocks
 * would be mostly padding, and the value is made whole by an all-reduce instead. */
#include "spmd/partitioner/exchange.h"
#include "passes/rewrite.h"
#include <string.h>

wk_id wk_add_padding(wk_graph *graph, wk_id value, wk_id filling) {
    wk_map corner = wk_map_row_major(&graph->nodes[filling].shape);
    return wk_graph_add_update(graph, filling, value, &corner);
}

static wk_id padded(wk_graph *graph, wk_id value, const wk_shape *shape) {
    return wk_add_padding(graph, value, wk_graph_add_constant(graph, graph->nodes[value].dtype, shape, 0));
}

/* The low corner of `value`, read as having the shape `whole`. */
static wk_id trimmed(wk_graph *graph, wk_id value, const wk_shape *whole, const wk_shape *shape) {
    wk_map corner = wk_map_row_major(whole);
    return wk_graph_add_view(graph, value, shape, &corner);
}

static wk_id add_exchange(wk_graph *graph, wk_id sent, const wk_shape *arriving, const int64_t *attributes) {
    wk_node node = {.op = WK_OP_shard,
                    .dtype = graph->nodes[sent].dtype,
                    .shape = *arriving,
                    .operand_count = 1,
                    .attribute_count = WK_EXCHANGE_ATTRIBUTES,
                    .operands = {sent},
                    .attributes = attributes};
    return wk_graph_import(graph, &node, NULL);
}

/* The block of a cut in a shard, where the finer cuts in `split` have thinned it. */
static int64_t local_block(const wk_grid *grid, const wk_split *split, wk_cut cut) {
    int64_t block = cut.block;
    for (int axis = 0; axis < grid->axis_count; axis++) {
        wk_cut other = split->cuts[axis];
        if (other.block && other.dimension == cut.dimension && other.block < cut.block)
            block /= grid->sizes[axis];
    }
    return block;
}

/* How many neighbours in row-major order a cut keeps together in a shard of this shape. */
static int64_t run_length(const wk_grid *grid, const wk_split *split, wk_cut cut, const wk_shape *shape) {
    return local_block(grid, split, cut) * wk_map_row_major(shape).strides[cut.dimension];
}

/* Pads the part so that no cut of its own or of `to` is ragged, and stores the shape that it then has. */
static wk_id evened(const wk_local *local, const wk_part *part, const wk_split *to, wk_shape *shape) {
    const wk_grid *grid = local->device->grid;
    wk_shape whole = wk_split_padded(grid, &part->split, &part->shape);
    whole = wk_split_padded(grid, to, &whole);
    *shape = wk_local_shape(local->device, &part->split, &whole);
    return wk_shape_equal(&whole, &part->shape) ? part->id : padded(local->graph, part->id, shape);
}

/* Whether a buffer with 1/`share` of the padded value would be many times as large as the value. */
static bool is_mostly_padding(const wk_grid *grid, const wk_part *part, const wk_split *to, int share) {
    enum { MOST_PADDING = 16 };
    wk_shape whole = wk_split_padded(grid, &part->split, &part->shape);
    whole = wk_split_padded(grid, to, &whole);
    return wk_shape_count(&whole) / share / MOST_PADDING > wk_shape_count(&part->shape);
}

/* Whether one more cut leaves each device a single box of its shard in `split`. */
static bool cuts_boxes(const wk_grid *grid, const wk_shape *shape, const wk_split *split, int axis,
                       wk_cut cut) {
    const wk_device first = {grid, 0, {0}}; /* has the largest shard */
    return wk_local_index(&first, split, cut.dimension, shape->sizes[cut.dimension]) <=
           local_block(grid, split, cut) * grid->sizes[axis];
}

static void slice(const wk_local *local, wk_part *part, int axis, wk_cut cut) {
    const wk_device *device = local->device;
    wk_split to = part->split;
    to.cuts[axis] = cut;
    int64_t parts = device->grid->sizes[axis], own = device->coordinates[axis];
    wk_shape shape = wk_local_shape(device, &to, &part->shape), even = local->graph->nodes[part->id].shape;
    if (cuts_boxes(device->grid, &part->shape, &part->split, axis, cut)) {
        wk_map box = wk_map_row_major(&even);
        box.offset = wk_shape_count(&shape) ? own * run_length(device->grid, &part->split, cut, &even) : 0;
        part->id = wk_graph_add_view(local->graph, part->id, &shape, &box);
    } else {
        wk_id value = evened(local, part, &to, &even);
        int64_t run = run_length(device->grid, &part->split, cut, &even);
        wk_shape runs = {2, {wk_shape_count(&even) / run / parts, run}};
        value = wk_graph_add_view(local->graph, value, &runs, &(wk_map){own * run, {parts * run, 1}});
        even.sizes[cut.dimension] /= parts;
        part->id = trimmed(local->graph, value, &even, &shape);
    }
    part->split = to;
}

/* Makes the cuts of `to` that cost nothing, the coarsest first, as those are boxes. */
static void slice_where_possible(const wk_local *local, wk_part *part, const wk_split *to) {
    const wk_grid *grid = local->device->grid;
    for (int d = 0; d < part->shape.rank; d++) {
        int axes[WK_MAX_AXES], count = wk_split_order(grid, to, d, axes);
        for (const int *axis = axes; axis < axes + count; axis++)
            if (!part->split.cuts[*axis].block && !(part->partial >> *axis & 1) &&
                wk_split_admits(grid, &part->split, *axis, to->cuts[*axis]))
                slice(local, part, *axis, to->cuts[*axis]);
    }
}

/* [outer, a, b, inner] to [outer, b, a, inner]. */
static wk_id swapped(wk_graph *graph, wk_id value, int64_t outer, int64_t a, int64_t b, int64_t inner) {
    return wk_graph_add_view(graph, value, &(wk_shape){4, {outer, b, a, inner}},
                             &(wk_map){0, {a * b * inner, inner, b * inner, 1}});
}

/* Sorts a shard into one block for each member, by the cuts that `to` makes along `axes`. */
static wk_id dealt(const wk_local *local, wk_id value, wk_shape *shape, wk_split split, const wk_split *to,
                   unsigned axes) {
    const wk_grid *grid = local->device->grid;
    int64_t members = 1;
    for (int axis = 0; axis < grid->axis_count; axis++) {
        if (!(axes >> axis & 1)) continue;
        wk_cut cut = to->cuts[axis];
        int64_t parts = grid->sizes[axis], run = run_length(grid, &split, cut, shape);
        value = swapped(local->graph, value, members, wk_shape_count(shape) / run / parts, parts, run);
        shape->sizes[cut.dimension] /= parts;
        split.cuts[axis] = cut;
        members *= parts;
    }
    /* Keeping the dimensions apart lets the producer write in whatever order it has. */
    wk_shape blocks = {2, {members, wk_shape_count(shape)}};
    if (shape->rank < WK_MAX_RANK) {
        blocks.rank = shape->rank + 1;
        memcpy(blocks.sizes + 1, shape->sizes, sizeof(int64_t) * (size_t)shape->rank);
    }
    return wk_add_reshape(local->graph, value, &blocks);
}

/* The reverse: merges the members' blocks, which `split` cut along `axes`. */
static wk_id merged(const wk_local *local, wk_id value, wk_shape *shape, wk_split split, unsigned axes) {
    const wk_grid *grid = local->device->grid;
    int64_t members = wk_grid_parts(grid, axes);
    for (int axis = grid->axis_count; axis-- > 0;) {
        if (!(axes >> axis & 1)) continue;
        wk_cut cut = split.cuts[axis];
        int64_t parts = grid->sizes[axis], run = run_length(grid, &split, cut, shape);
        members /= parts;
        value = swapped(local->graph, value, members, parts, wk_shape_count(shape) / run, run);
        shape->sizes[cut.dimension] *= parts;
        split.cuts[axis] = (wk_cut){0};
    }
    return value;
}

/* One collective along `axes`, which leaves the part with the split `to`. */
static void exchange(const wk_local *local, wk_part *part, wk_collective_kind kind, unsigned axes,
                     const wk_split *to) {
    if (!axes) return;
    wk_shape block, shape = wk_local_shape(local->device, to, &part->shape);
    wk_id value = evened(local, part, to, &block);
    if (wk_sends_to_each(kind)) value = dealt(local, value, &block, part->split, to, axes);
    wk_shape blocks = {2, {wk_grid_parts(local->device->grid, axes), wk_shape_count(&block)}};
    value = add_exchange(local->graph, value, wk_receives_from_each(kind) ? &blocks : &block,
                         (const int64_t[WK_EXCHANGE_ATTRIBUTES]){kind, axes});
    if (wk_receives_from_each(kind)) value = merged(local, value, &block, part->split, axes);
    part->id = trimmed(local->graph, value, &block, &shape);
    part->split = *to;
    part->partial &= ~axes;
}

static void sum_up(const wk_local *local, wk_part *part, const wk_split *to, unsigned axes) {
    const wk_grid *grid = local->device->grid;
    wk_split scattered = part->split;
    for (int axis = 0; axis < grid->axis_count; axis++)
        if (axes >> axis & 1 && wk_split_admits(grid, &scattered, axis, to->cuts[axis]))
            scattered.cuts[axis] = to->cuts[axis];
    if (is_mostly_padding(grid, part, &scattered, 1)) scattered = part->split;
    exchange(local, part, WK_reduce_scatter, axes & wk_split_axes(grid, &scattered), &scattered);
    exchange(local, part, WK_all_reduce, axes & part->partial, &scattered);
}

static wk_id permuted(wk_graph *graph, wk_id value, const wk_shape *block, const wk_shape *shape, int source,
                      int destination) {
    const int64_t attributes[WK_EXCHANGE_ATTRIBUTES] = {WK_permute, 0, source, destination};
    return trimmed(graph, add_exchange(graph, value, block, attributes), block, shape);
}

/* For each axis, finds one of the same size that now makes the cut which `to` wants of it. */
static bool pair_axes(const wk_grid *grid, const wk_part *part, const wk_split *to, int *partners) {
    unsigned taken = part->partial;
    for (int axis = 0; axis < grid->axis_count; axis++) {
        partners[axis] = axis;
        if (wk_cut_equal(part->split.cuts[axis], to->cuts[axis])) taken |= 1u << axis;
    }
    for (int axis = 0; axis < grid->axis_count; axis++) {
        if (wk_cut_equal(part->split.cuts[axis], to->cuts[axis])) continue;
        int *other = &partners[axis];
        for (*other = 0; *other < grid->axis_count; ++*other)
            if (!(taken >> *other & 1) && grid->sizes[*other] == grid->sizes[axis] &&
                wk_cut_equal(part->split.cuts[*other], to->cuts[axis]))
                break;
        if (*other == grid->axis_count) return false;
        taken |= 1u << *other;
    }
    return true;
}

static void permute_if_enough(const wk_local *local, wk_part *part, const wk_split *to) {
    const wk_device *device = local->device;
    int partners[WK_MAX_AXES], source[WK_MAX_AXES], destination[WK_MAX_AXES];
    if (wk_split_equal(device->grid, &part->split, to) || !pair_axes(device->grid, part, to, partners))
        return;
    for (int axis = 0; axis < device->grid->axis_count; axis++) {
        source[partners[axis]] = device->coordinates[axis];
        destination[axis] = device->coordinates[partners[axis]];
    }
    wk_shape block, shape = wk_local_shape(device, to, &part->shape);
    wk_id value = evened(local, part, to, &block);
    part->id = permuted(local->graph, value, &block, &shape, wk_grid_number(device->grid, source),
                        wk_grid_number(device->grid, destination));
    part->split = *to;
}

/* One all-to-all moves cuts out of some dimensions and into others. Returns whether it found any to move. */
static bool move_cuts(const wk_local *local, wk_part *part, const wk_split *to) {
    const wk_grid *grid = local->device->grid;
    wk_split moved = part->split;
    unsigned axes = 0, left = 0, entered = 0;
    for (int axis = 0; axis < grid->axis_count; axis++) {
        wk_cut old = part->split.cuts[axis], new = to->cuts[axis];
        unsigned leaves = left | 1u << old.dimension, enters = entered | 1u << new.dimension;
        if (!old.block || !new.block || leaves & enters || !wk_split_admits(grid, &moved, axis, new))
            continue;
        moved.cuts[axis] = new;
        axes |= 1u << axis;
        left = leaves;
        entered = enters;
    }
    if (is_mostly_padding(grid, part, &moved, wk_grid_parts(grid, axes))) return false;
    exchange(local, part, WK_all_to_all, axes, &moved);
    return axes != 0;
}

/* Undoes the cuts that `kept` lacks and that are boxes. Each device puts its box among terms that change no
 * sum, which for floats is -0. */
static void gather_by_summing(const wk_local *local, wk_part *part, const wk_split *kept) {
    const wk_device *device = local->device;
    const wk_dtype dtype = local->graph->nodes[part->id].dtype;
    const wk_dtype summed = dtype == WK_F64 || dtype == WK_I64 ? dtype
                            : wk_dtype_is_float(dtype)         ? WK_F32
                                                               : WK_I32;
    unsigned axes = 0;
    for (int axis = 0; axis < device->grid->axis_count; axis++) {
        const wk_cut cut = part->split.cuts[axis];
        wk_split to = part->split;
        to.cuts[axis] = (wk_cut){0};
        if (!cut.block || kept->cuts[axis].block || !cuts_boxes(device->grid, &part->shape, &to, axis, cut))
            continue;
        if (!axes && summed != dtype) part->id = wk_add_cast(local->graph, part->id, summed);
        const wk_shape shape = wk_local_shape(device, &to, &part->shape);
        wk_map box = wk_map_row_major(&shape);
        if (wk_shape_count(&local->graph->nodes[part->id].shape))
            box.offset = device->coordinates[axis] * run_length(device->grid, &to, cut, &shape);
        const wk_id nothing = wk_graph_add_constant(local->graph, summed, &shape, -0.0);
        part->id = wk_graph_add_update(local->graph, nothing, part->id, &box);
        part->split = to;
        axes |= 1u << axis;
    }
    const wk_split joined = part->split;
    exchange(local, part, WK_all_reduce, axes, &joined);
    if (axes && summed != dtype) part->id = wk_add_cast(local->graph, part->id, dtype);
}

static void gather_the_rest(const wk_local *local, wk_part *part, const wk_split *to) {
    const wk_grid *grid = local->device->grid;
    wk_split kept = part->split;
    for (int axis = 0; axis < grid->axis_count; axis++)
        if (!wk_cut_equal(kept.cuts[axis], to->cuts[axis])) kept.cuts[axis] = (wk_cut){0};
    if (is_mostly_padding(grid, part, &kept, 1)) gather_by_summing(local, part, &kept);
    exchange(local, part, WK_all_gather, wk_split_axes(grid, &part->split) & ~wk_split_axes(grid, &kept),
             &kept);
}

wk_part wk_reshard(const wk_local *local, wk_part part, const wk_split *to, unsigned partial) {
    if (part.partial == partial && wk_split_equal(local->device->grid, &part.split, to)) return part;
    slice_where_possible(local, &part, to);
    sum_up(local, &part, to, part.partial & ~partial);
    do {
        permute_if_enough(local, &part, to);
    } while (move_cuts(local, &part, to));
    gather_the_rest(local, &part, to);
    slice_where_possible(local, &part, to);
    return part;
}

/* The device that holds the same tile under `other`, and is the same replica of it. */
static int counterpart(const wk_tile_assignment *own, const wk_tile_assignment *other, int device) {
    int at = own->tile_of[device] * own->replicas;
    while (own->devices[at] != device) at++;
    return other->devices[at];
}

wk_id wk_relocate(const wk_local *local, wk_id shard, const wk_shape *shape, wk_sharding from,
                  wk_sharding to) {
    if (from == to) return shard;
    const wk_tile_assignment *old = wk_sharding_tiling(from), *new = wk_sharding_tiling(to);
    int device = local->device->number;
    wk_shape block = wk_shard_shape(from, shape, old->devices[0], NULL),
             arriving = wk_shard_shape(to, shape, device, NULL);
    if (wk_shape_count(&block) * wk_shape_count(&old->tiles) != wk_shape_count(shape))
        shard = padded(local->graph, shard, &block);
    return permuted(local->graph, shard, &block, &arriving, counterpart(new, old, device),
                    counterpart(old, new, device));
}
