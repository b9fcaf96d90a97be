/* How the partitioner describes a value on many devices. All shardings of one graph are laid on one grid of
 * devices, and each axis of that grid either cuts a dimension of the value or leaves it whole.
 *
 * This says more than a wk_sharding can. A cut need not be its dimension's slowest, so a tensor of
 * [batch, heads] that is split by heads stays split when it is reshaped to [batch * heads]. */
#ifndef WK_SPMD_SPLIT_H
#define WK_SPMD_SPLIT_H

#include "spmd/digits.h"

/* A device's coordinate on an axis is its place in the order / weight % size. The weights fall. */
typedef struct {
    const wk_lineup *order; /* NULL if nothing is sharded */
    int axis_count;
    int weights[WK_MAX_AXES], sizes[WK_MAX_AXES];
} wk_grid;

typedef struct {
    const wk_grid *grid;
    int number;
    int coordinates[WK_MAX_AXES];
} wk_device;

/* Index i of the dimension is on the devices whose coordinate is i / block % the axis's size. All zero leaves
 * the value whole. A cut is ragged if block times that size, its period, does not divide the dimension. */
typedef struct {
    int dimension;
    int64_t block;
} wk_cut;

/* Of two cuts of one dimension, the period of one divides the block of the other. */
typedef struct {
    wk_cut cuts[WK_MAX_AXES];
} wk_split;

static inline bool wk_cut_equal(wk_cut a, wk_cut b) {
    return a.block == b.block && a.dimension == b.dimension;
}

/* grid.c */

/* A grid on which as many of the shardings as possible can be spelled, the first one for sure. */
wk_grid wk_grid_for(const wk_sharding *shardings, int count);
wk_device wk_grid_device(const wk_grid *grid, int number);
int wk_grid_number(const wk_grid *grid, const int *coordinates);
/* How many devices differ only along these axes, given as a mask. */
int wk_grid_parts(const wk_grid *grid, unsigned axes);

/* Returns false if the sharding belongs to another grid; `split` then has the same tiles on other devices. */
bool wk_split_of_sharding(const wk_grid *grid, wk_sharding sharding, const wk_shape *shape, wk_split *split);
/* Drops the cuts that no sharding can spell, and spells the rest. */
wk_digits wk_split_to_digits(const wk_grid *grid, const wk_shape *shape, wk_split *split);

/* split.c */

/* A mask of the axes that cut. */
unsigned wk_split_axes(const wk_grid *grid, const wk_split *split);
bool wk_split_equal(const wk_grid *grid, const wk_split *a, const wk_split *b);
/* Whether `axis` could make this cut beside those of the other axes. */
bool wk_split_admits(const wk_grid *grid, const wk_split *split, int axis, wk_cut cut);
/* Lists the axes that cut a dimension by falling block, and returns their number. */
int wk_split_order(const wk_grid *grid, const wk_split *split, int dimension, int *axes);
bool wk_split_leaves_a_shard_empty(const wk_grid *grid, const wk_split *split, const wk_shape *shape);
/* The shape, grown until no cut is ragged. */
wk_shape wk_split_padded(const wk_grid *grid, const wk_split *split, const wk_shape *shape);

/* A shard holds its elements in the order that they have in the whole. */
wk_shape wk_local_shape(const wk_device *device, const wk_split *split, const wk_shape *shape);
/* How many of the indices below `index` are the device's: for one of its own, the index in the shard. */
int64_t wk_local_index(const wk_device *device, const wk_split *split, int dimension, int64_t index);
int64_t wk_whole_index(const wk_device *device, const wk_split *split, int dimension, int64_t local_index);

#endif
