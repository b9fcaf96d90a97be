#include "spmd/partitioner/split.h"
#include "base/numbers.h"

unsigned wk_split_axes(const wk_grid *grid, const wk_split *split) {
    unsigned axes = 0;
    for (int axis = 0; axis < grid->axis_count; axis++)
        axes |= (unsigned)(split->cuts[axis].block != 0) << axis;
    return axes;
}

bool wk_split_equal(const wk_grid *grid, const wk_split *a, const wk_split *b) {
    for (int axis = 0; axis < grid->axis_count; axis++)
        if (!wk_cut_equal(a->cuts[axis], b->cuts[axis])) return false;
    return true;
}

bool wk_split_admits(const wk_grid *grid, const wk_split *split, int axis, wk_cut cut) {
    for (int other = 0; cut.block && other < grid->axis_count; other++) {
        wk_cut made = split->cuts[other];
        if (other == axis || !made.block || made.dimension != cut.dimension) continue;
        if (made.block % (cut.block * grid->sizes[axis]) && cut.block % (made.block * grid->sizes[other]))
            return false;
    }
    return true;
}

int wk_split_order(const wk_grid *grid, const wk_split *split, int dimension, int *axes) {
    int count = 0;
    for (int axis = 0; axis < grid->axis_count; axis++) {
        wk_cut cut = split->cuts[axis];
        if (!cut.block || cut.dimension != dimension) continue;
        int place = count++;
        for (; place > 0 && split->cuts[axes[place - 1]].block < cut.block; place--)
            axes[place] = axes[place - 1];
        axes[place] = axis;
    }
    return count;
}

bool wk_split_leaves_a_shard_empty(const wk_grid *grid, const wk_split *split, const wk_shape *shape) {
    int64_t last_starts[WK_MAX_RANK] = {0};
    for (int axis = 0; axis < grid->axis_count; axis++) {
        wk_cut cut = split->cuts[axis];
        last_starts[cut.dimension] += cut.block * (grid->sizes[axis] - 1);
        if (cut.block && last_starts[cut.dimension] >= shape->sizes[cut.dimension]) return true;
    }
    return false;
}

wk_shape wk_split_padded(const wk_grid *grid, const wk_split *split, const wk_shape *shape) {
    wk_shape padded = *shape;
    for (int axis = 0; axis < grid->axis_count; axis++) {
        wk_cut cut = split->cuts[axis];
        int64_t *size = &padded.sizes[cut.dimension];
        if (cut.block) *size = wk_round_up(*size, cut.block * grid->sizes[axis]);
    }
    return padded;
}

int64_t wk_local_index(const wk_device *device, const wk_split *split, int dimension, int64_t index) {
    int axes[WK_MAX_AXES], count = wk_split_order(device->grid, split, dimension, axes);
    for (int i = 0; i < count; i++) {
        int64_t block = split->cuts[axes[i]].block, period = block * device->grid->sizes[axes[i]];
        int64_t into_block = index % period - device->coordinates[axes[i]] * block;
        index = index / period * block + wk_min(wk_max(into_block, 0), block);
    }
    return index;
}

int64_t wk_whole_index(const wk_device *device, const wk_split *split, int dimension, int64_t local_index) {
    int axes[WK_MAX_AXES];
    int64_t index = local_index;
    for (int i = wk_split_order(device->grid, split, dimension, axes); i-- > 0;) {
        int64_t block = split->cuts[axes[i]].block;
        index = (index / block * device->grid->sizes[axes[i]] + device->coordinates[axes[i]]) * block +
                index % block;
    }
    return index;
}

wk_shape wk_local_shape(const wk_device *device, const wk_split *split, const wk_shape *shape) {
    wk_shape local = *shape;
    for (int d = 0; d < shape->rank; d++) local.sizes[d] = wk_local_index(device, split, d, shape->sizes[d]);
    return local;
}
