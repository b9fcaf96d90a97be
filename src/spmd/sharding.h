/* How a value is split over devices, which are numbered from 0. Every function is safe from several threads.
 *
 * Each dimension is cut into equal tiles of ceil(size / tiles) elements; the last ones may be short or empty.
 * A shard holds exactly its tile, without padding. Every tile is on the same number of devices. */
#ifndef WK_SPMD_SHARDING_H
#define WK_SPMD_SHARDING_H

#include "runtime/program.h"

#define WK_MAX_DEVICES 65536
/* Enough for WK_MAX_DEVICES in axes of two. */
#define WK_MAX_AXES 16

/* A number that stands for a sharding until the process ends. Two shardings that put the same tiles on the
 * same devices have the same number, whatever meshes they came from, so it can go into a key. */
typedef int32_t wk_sharding;

enum {
    WK_REPLICATED = 0,    /* of any rank, on any number of devices */
    WK_ANY_SHARDING = -1, /* for an output: the compiler chooses */
};

typedef struct {
    int axis_count;
    const int64_t *sizes;
    const int *devices; /* row-major; each of 0 .. the product of `sizes` - 1, once */
} wk_mesh;

/* The mesh axes that split each dimension, the slowest first. Those that none names replicate. */
typedef struct {
    int rank;
    int axis_counts[WK_MAX_RANK];
    int axes[WK_MAX_RANK][WK_MAX_AXES];
} wk_spec;

/* A bad mesh or spec gets an error that names the mistake. */
wk_status wk_sharding_get(const wk_mesh *mesh, const wk_spec *spec, wk_sharding *sharding, wk_error *error);

typedef struct {
    wk_shape tiles; /* how many along each dimension */
    int device_count, replicas;
    const int *devices; /* [tile, in row-major order][replica]; each tile's replicas ascend */
    const int *tile_of; /* by device */
} wk_tile_assignment;

/* Lasts until the process ends. NULL for WK_REPLICATED, and for a number that is no sharding. */
const wk_tile_assignment *wk_sharding_tiling(wk_sharding sharding);

/* Whether a value of this shape can have the sharding on that many devices. */
wk_status wk_sharding_check(wk_sharding sharding, const wk_shape *shape, int device_count, wk_error *error);

/* The shape of a device's shard. Stores the index of its first element in `starts`, unless that is NULL. */
wk_shape wk_shard_shape(wk_sharding sharding, const wk_shape *shape, int device, int64_t *starts);

/* This process runs the devices from `first` on: either all of them, or one. */
typedef struct {
    int count, first, local_count;
} wk_devices;

/* A sharded value is one block of memory in a process: the shards of its local devices, this many bytes
 * apart. A replicated value is one array, which all local devices read. */
size_t wk_shard_pitch(wk_sharding sharding, wk_dtype dtype, const wk_shape *shape);

/* How a device's shard lies in memory: without gaps, and with its dimensions ordered as those of
 * `whole->layout` are. For a replicated value this is `whole`. */
wk_port wk_shard_port(const wk_port *whole, int device);

/* Appends `shard`: the same value, which has this sharding from here on. */
wk_id wk_graph_add_shard(wk_graph *graph, wk_id value, wk_sharding sharding);

#endif
