/* Choosing the grid, and going between shardings and splits. An axis is as large as the shardings allow, so
 * the partitioner's work does not grow with the number of devices.
 *
 * A sharding whose mesh does not fit the grid costs one permute. A cut that no sharding can express is
 * gathered where its value leaves the program, as at a barrier between the forward and backward passes. */
#include "base/numbers.h"
#include "spmd/partitioner/split.h"

/* Makes `weight` that of an axis, by dividing the axis that it falls in. False if it does not fit there. */
static bool add_bound(wk_grid *grid, int weight) {
    if (weight == grid->order->count) return true;
    int axis = 0;
    while (grid->weights[axis] > weight) axis++;
    int end = grid->weights[axis] * grid->sizes[axis];
    if (grid->weights[axis] == weight) return true;
    if (end % weight || weight % grid->weights[axis]) return false;
    for (int later = grid->axis_count++; later > axis; later--) {
        grid->weights[later] = grid->weights[later - 1];
        grid->sizes[later] = grid->sizes[later - 1];
    }
    grid->weights[axis] = weight;
    grid->sizes[axis] = end / weight;
    grid->sizes[axis + 1] = weight / grid->weights[axis + 1];
    return true;
}

static bool make_room(wk_grid *grid, const wk_digits *digits) {
    wk_grid finer = *grid;
    if (digits->order != grid->order) return false;
    for (const wk_digit *digit = digits->digits; digit < digits->digits + digits->count; digit++)
        if (!add_bound(&finer, digit->weight) || !add_bound(&finer, digit->weight * digit->size))
            return false;
    *grid = finer;
    return true;
}

static void divide_into_primes(wk_grid *grid) {
    for (int axis = 0; axis < grid->axis_count; axis++) {
        int prime = 2;
        while (grid->sizes[axis] % prime) prime++;
        add_bound(grid, grid->weights[axis] * grid->sizes[axis] / prime);
    }
}

wk_grid wk_grid_for(const wk_sharding *shardings, int count) {
    if (count == 0) return (wk_grid){0};
    const wk_lineup *order = wk_sharding_digits(shardings[0])->order;
    wk_grid grid = {order, 1, {1}, {order->count}};
    bool all_fit = true;
    for (int i = 0; i < count; i++) all_fit &= make_room(&grid, wk_sharding_digits(shardings[i]));
    /* Primes can make any number of tiles. */
    if (!all_fit) divide_into_primes(&grid);
    return grid;
}

wk_device wk_grid_device(const wk_grid *grid, int number) {
    wk_device device = {grid, number, {0}};
    for (int axis = 0; axis < grid->axis_count; axis++)
        device.coordinates[axis] = grid->order->places[number] / grid->weights[axis] % grid->sizes[axis];
    return device;
}

int wk_grid_number(const wk_grid *grid, const int *coordinates) {
    int place = 0;
    for (int axis = 0; axis < grid->axis_count; axis++) place += coordinates[axis] * grid->weights[axis];
    return grid->order->devices[place];
}

int wk_grid_parts(const wk_grid *grid, unsigned axes) {
    int parts = 1;
    for (int axis = 0; axis < grid->axis_count; axis++)
        if (axes >> axis & 1) parts *= grid->sizes[axis];
    return parts;
}

/* The axes that make up a digit: its own if the sharding is spelled on this grid, else any that are free. */
static unsigned axes_for(const wk_grid *grid, wk_digit digit, bool is_own, unsigned taken) {
    unsigned axes = 0;
    for (int axis = 0, left = digit.size; axis < grid->axis_count; axis++) {
        int weight = grid->weights[axis];
        bool serves = is_own ? weight >= digit.weight && weight < digit.weight * digit.size
                             : !(taken >> axis & 1) && left % grid->sizes[axis] == 0;
        if (!serves) continue;
        axes |= 1u << axis;
        left /= grid->sizes[axis];
    }
    return axes;
}

/* These two find cuts of the array of tiles. */
static wk_split cuts_of_digits(const wk_grid *grid, const wk_digits *digits, bool is_own) {
    wk_split split = {0};
    int64_t blocks[WK_MAX_RANK] = {1, 1, 1, 1, 1, 1, 1, 1};
    for (int i = digits->count; i-- > 0;) {
        int d = digits->digits[i].dimension;
        unsigned axes = axes_for(grid, digits->digits[i], is_own, wk_split_axes(grid, &split));
        for (int axis = grid->axis_count; axis-- > 0;) {
            if (!(axes >> axis & 1)) continue;
            split.cuts[axis] = (wk_cut){d, blocks[d]};
            blocks[d] *= grid->sizes[axis];
        }
    }
    return split;
}

/* A sharding that was first spelled on another mesh may be this grid's all the same. It is if each step along
 * an axis moves the tile by the same amount, within one dimension. */
static bool cuts_of_placement(const wk_grid *grid, const wk_tile_assignment *tiling, wk_split *split) {
    const int *devices = grid->order->devices;
    int steps[WK_MAX_AXES];
    wk_map units = wk_map_row_major(&tiling->tiles);
    for (int axis = 0; axis < grid->axis_count; axis++) {
        int step = steps[axis] = tiling->tile_of[devices[grid->weights[axis]]], d = 0;
        if (step == 0) continue;
        while (units.strides[d] > step) d++;
        split->cuts[axis] = (wk_cut){d, step / units.strides[d]};
        if (step % units.strides[d] || tiling->tiles.sizes[d] % (split->cuts[axis].block * grid->sizes[axis]))
            return false;
    }
    for (int place = 0; place < grid->order->count; place++) {
        int tile = 0;
        for (int axis = 0; axis < grid->axis_count; axis++)
            tile += place / grid->weights[axis] % grid->sizes[axis] * steps[axis];
        if (tile != tiling->tile_of[devices[place]]) return false;
    }
    return true;
}

bool wk_split_of_sharding(const wk_grid *grid, wk_sharding sharding, const wk_shape *shape, wk_split *split) {
    *split = (wk_split){0};
    if (sharding == WK_REPLICATED || wk_shape_count(shape) == 0) return true;
    const wk_digits *digits = wk_sharding_digits(sharding);
    const wk_tile_assignment *tiling = wk_sharding_tiling(sharding);
    wk_grid finer = *grid;
    bool is_spelled_here = make_room(&finer, digits) && finer.axis_count == grid->axis_count;
    bool is_found = !is_spelled_here && cuts_of_placement(grid, tiling, split);
    if (!is_found) *split = cuts_of_digits(grid, digits, is_spelled_here);
    for (wk_cut *cut = split->cuts; cut < split->cuts + grid->axis_count; cut++)
        cut->block *= wk_ceil_div(shape->sizes[cut->dimension], tiling->tiles.sizes[cut->dimension]);
    return is_spelled_here || is_found;
}

/* Whether the first `count` of these axes cut the dimension into tiles. */
static bool makes_tiles(const wk_grid *grid, const wk_split *split, int64_t size, const int *axes,
                        int count) {
    int64_t tiles = 1;
    for (int i = 0; i < count; i++) tiles *= grid->sizes[axes[i]];
    int64_t block = wk_ceil_div(size, tiles);
    for (int i = count; i-- > 0; block *= grid->sizes[axes[i]])
        if (split->cuts[axes[i]].block != block) return false;
    return true;
}

wk_digits wk_split_to_digits(const wk_grid *grid, const wk_shape *shape, wk_split *split) {
    wk_digits digits = {grid->order, shape->rank, 0, {{0}}};
    for (int d = 0; d < shape->rank; d++) {
        int axes[WK_MAX_AXES], count = wk_split_order(grid, split, d, axes);
        while (!makes_tiles(grid, split, shape->sizes[d], axes, count))
            split->cuts[axes[--count]] = (wk_cut){0};
        for (int i = 0; i < count; i++)
            digits.digits[digits.count++] = (wk_digit){d, grid->weights[axes[i]], grid->sizes[axes[i]]};
    }
    return digits;
}
