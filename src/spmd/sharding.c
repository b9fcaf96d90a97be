/* The table of shardings. Entries never change or die, so only adding one takes the lock. */
#include "base/error.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "base/os.h"
#include "spmd/digits.h"
#include <inttypes.h>
#include <string.h>

enum { PAGE_ENTRIES = 256, MOST_PAGES = 4096, OWN_PAGES_FROM = 64 << 10, MEMORY_PAGE = 4096 };

typedef struct {
    wk_tile_assignment tiling;
    wk_digits digits;
    uint64_t hash;
    int numbers[]; /* what the tiling points to */
} entry;

static entry **pages[MOST_PAGES];
static atomic_int entry_end = WK_REPLICATED + 1;
static const wk_lineup *orders;

static const entry *entry_of(wk_sharding sharding) {
    if (sharding <= WK_REPLICATED || sharding >= entry_end) return NULL;
    return pages[sharding / PAGE_ENTRIES][sharding % PAGE_ENTRIES];
}

static wk_status no_memory(wk_error *error) {
    return wk_fail(error, WK_NO_MEMORY, "out of memory while making a sharding");
}

static void fill_tiling(entry *self) {
    const wk_digits *digits = &self->digits;
    int count = digits->order->count, *tile_of = self->numbers, *devices = tile_of + count;
    wk_shape tiles = {.rank = digits->rank};
    for (int d = 0; d < tiles.rank; d++) tiles.sizes[d] = 1;
    for (int i = 0; i < digits->count; i++)
        tiles.sizes[digits->digits[i].dimension] *= digits->digits[i].size;
    int tile_count = (int)wk_shape_count(&tiles), replicas = count / tile_count, *filled = devices + count;
    for (int d = 0; d < tiles.rank; d++) self->hash = wk_hash(self->hash, (uint64_t)tiles.sizes[d]);
    for (int device = 0; device < count; device++) {
        int tile = 0, place = digits->order->places[device];
        for (const wk_digit *digit = digits->digits; digit < digits->digits + digits->count; digit++)
            tile = tile * digit->size + place / digit->weight % digit->size;
        tile_of[device] = tile;
        devices[tile * replicas + filled[tile]++] = device;
        self->hash = wk_hash(self->hash, (uint64_t)tile);
    }
    self->tiling = (wk_tile_assignment){tiles, count, replicas, devices, tile_of};
}

static bool same_tiling(const wk_tile_assignment *a, const wk_tile_assignment *b) {
    return a->device_count == b->device_count && wk_shape_equal(&a->tiles, &b->tiles) &&
           memcmp(a->tile_of, b->tile_of, sizeof(int) * (size_t)a->device_count) == 0;
}

/* WK_REPLICATED if there is no room. */
static wk_sharding find_or_add(entry *wanted) {
    wk_sharding end = entry_end;
    for (wk_sharding at = WK_REPLICATED + 1; at < end; at++)
        if (entry_of(at)->hash == wanted->hash && same_tiling(&entry_of(at)->tiling, &wanted->tiling))
            return at;
    if (end == PAGE_ENTRIES * MOST_PAGES) return WK_REPLICATED;
    entry ***page = &pages[end / PAGE_ENTRIES];
    if (!*page) *page = (entry **)wk_alloc(sizeof(entry *) * PAGE_ENTRIES);
    if (!*page) return WK_REPLICATED;
    (*page)[end % PAGE_ENTRIES] = wanted;
    return entry_end++;
}

/* Joins neighbours that are one digit, so that they set the partitioner no needless bounds. */
static wk_digits joined(const wk_digits *digits) {
    wk_digits result = {digits->order, digits->rank, 0, {{0}}};
    for (const wk_digit *digit = digits->digits; digit < digits->digits + digits->count; digit++) {
        wk_digit *last = result.count ? &result.digits[result.count - 1] : NULL;
        if (last && last->dimension == digit->dimension && last->weight == digit->weight * digit->size)
            *last = (wk_digit){digit->dimension, digit->weight, last->size * digit->size};
        else
            result.digits[result.count++] = *digit;
    }
    return result;
}

wk_status wk_sharding_of_digits(const wk_digits *digits, wk_sharding *sharding, wk_error *error) {
    *sharding = WK_REPLICATED;
    if (digits->count == 0) return WK_OK;
    entry *wanted = wk_alloc(sizeof *wanted + 3 * sizeof(int) * (size_t)digits->order->count);
    if (!wanted) return no_memory(error);
    wanted->digits = joined(digits);
    fill_tiling(wanted);
    wk_os_lock(WK_LOCK_SHARDINGS);
    *sharding = find_or_add(wanted);
    wk_os_unlock(WK_LOCK_SHARDINGS);
    if (entry_of(*sharding) != wanted) wk_free(wanted);
    return *sharding == WK_REPLICATED ? no_memory(error) : WK_OK;
}

static wk_status find_places(const int *devices, int count, int *places, wk_error *error) {
    memset(places, -1, sizeof(int) * (size_t)count);
    for (int place = 0; place < count; place++) {
        int device = devices[place];
        if (device < 0 || device >= count)
            return wk_fail(error, WK_BAD_ARGUMENT, "a mesh of %d devices has the ids 0 to %d, not %d", count,
                           count - 1, device);
        if (places[device] >= 0)
            return wk_fail(error, WK_BAD_ARGUMENT, "device %d is in the mesh twice", device);
        places[device] = place;
    }
    return WK_OK;
}

static wk_status get_order(const int *devices, int count, const wk_lineup **order, wk_error *error) {
    size_t bytes = sizeof(int) * (size_t)count;
    wk_lineup *wanted = wk_alloc(sizeof *wanted + 2 * bytes);
    if (!wanted) return no_memory(error);
    int *copy = memcpy(wanted + 1, devices, bytes), *places = copy + count;
    wk_status status = find_places(devices, count, places, error);
    *order = NULL;
    if (status == WK_OK) {
        wk_os_lock(WK_LOCK_SHARDINGS);
        *wanted = (wk_lineup){orders, count, copy, places};
        *order = orders;
        while (*order && ((*order)->count != count || memcmp((*order)->devices, devices, bytes) != 0))
            *order = (*order)->next;
        if (!*order) *order = orders = wanted;
        wk_os_unlock(WK_LOCK_SHARDINGS);
    }
    if (*order != wanted) wk_free(wanted);
    return status;
}

static wk_status count_devices(const wk_mesh *mesh, int *count, wk_error *error) {
    *count = 1;
    if (mesh->axis_count < 0 || mesh->axis_count > WK_MAX_AXES)
        return wk_fail(error, WK_BAD_ARGUMENT, "a mesh has at most %d axes, not %d", WK_MAX_AXES,
                       mesh->axis_count);
    for (int axis = 0; axis < mesh->axis_count; axis++) {
        if (mesh->sizes[axis] < 1)
            return wk_fail(error, WK_BAD_ARGUMENT, "mesh axis %d has the size %" PRId64, axis,
                           mesh->sizes[axis]);
        if (mesh->sizes[axis] > WK_MAX_DEVICES / *count)
            return wk_fail(error, WK_BAD_ARGUMENT, "a mesh has at most %d devices", WK_MAX_DEVICES);
        *count *= (int)mesh->sizes[axis];
    }
    return WK_OK;
}

static wk_status read_spec(const wk_mesh *mesh, const wk_spec *spec, wk_digits *digits, wk_error *error) {
    if (spec->rank < 0 || spec->rank > WK_MAX_RANK)
        return wk_fail(error, WK_BAD_SHAPE, "a spec has at most %d dimensions, not %d", WK_MAX_RANK,
                       spec->rank);
    bool used[WK_MAX_AXES] = {0};
    digits->rank = spec->rank;
    for (int d = 0; d < spec->rank; d++) {
        for (int i = 0; i < spec->axis_counts[d] && i < WK_MAX_AXES; i++) {
            int axis = spec->axes[d][i], weight = 1;
            if (axis < 0 || axis >= mesh->axis_count)
                return wk_fail(error, WK_BAD_ARGUMENT, "the spec names axis %d, but the mesh has %d axes",
                               axis, mesh->axis_count);
            if (used[axis]) return wk_fail(error, WK_BAD_ARGUMENT, "the spec names mesh axis %d twice", axis);
            used[axis] = true;
            for (int later = axis + 1; later < mesh->axis_count; later++) weight *= (int)mesh->sizes[later];
            if (mesh->sizes[axis] > 1)
                digits->digits[digits->count++] = (wk_digit){d, weight, (int)mesh->sizes[axis]};
        }
    }
    return WK_OK;
}

wk_status wk_sharding_get(const wk_mesh *mesh, const wk_spec *spec, wk_sharding *sharding, wk_error *error) {
    wk_digits digits = {0};
    int count;
    WK_TRY(count_devices(mesh, &count, error));
    WK_TRY(read_spec(mesh, spec, &digits, error));
    WK_TRY(get_order(mesh->devices, count, &digits.order, error));
    return wk_sharding_of_digits(&digits, sharding, error);
}

const wk_tile_assignment *wk_sharding_tiling(wk_sharding sharding) {
    return entry_of(sharding) ? &entry_of(sharding)->tiling : NULL;
}

const wk_digits *wk_sharding_digits(wk_sharding sharding) { return &entry_of(sharding)->digits; }

uint64_t wk_sharding_hash(wk_sharding sharding) { return entry_of(sharding) ? entry_of(sharding)->hash : 0; }

wk_status wk_sharding_check(wk_sharding sharding, const wk_shape *shape, int device_count, wk_error *error) {
    if (sharding == WK_REPLICATED) return WK_OK;
    const wk_tile_assignment *tiling = wk_sharding_tiling(sharding);
    if (!tiling) return wk_fail(error, WK_BAD_ARGUMENT, "%d is no sharding", (int)sharding);
    if (tiling->tiles.rank != shape->rank)
        return wk_fail(error, WK_BAD_SHAPE, "a sharding of %d dimensions does not fit the shape %s",
                       tiling->tiles.rank, wk_shape_text(shape).text);
    if (tiling->device_count != device_count)
        return wk_fail(error, WK_BAD_ARGUMENT, "the mesh has %d devices, but there are %d",
                       tiling->device_count, device_count);
    return WK_OK;
}

static wk_shape tile_shape(const wk_tile_assignment *tiling, const wk_shape *shape, int64_t tile,
                           int64_t *starts) {
    wk_shape part = *shape;
    for (int d = shape->rank; d-- > 0;) {
        int64_t tiles = tiling ? tiling->tiles.sizes[d] : 1, size = wk_ceil_div(shape->sizes[d], tiles);
        int64_t start = wk_min(tile % tiles * size, shape->sizes[d]);
        part.sizes[d] = wk_min(size, shape->sizes[d] - start);
        if (starts) starts[d] = start;
        tile /= tiles;
    }
    return part;
}

wk_shape wk_shard_shape(wk_sharding sharding, const wk_shape *shape, int device, int64_t *starts) {
    const wk_tile_assignment *tiling = wk_sharding_tiling(sharding);
    return tile_shape(tiling, shape, tiling ? tiling->tile_of[device] : 0, starts);
}

/* Large shards lie whole pages apart, so that each can move to its device's memory. */
size_t wk_shard_pitch(wk_sharding sharding, wk_dtype dtype, const wk_shape *shape) {
    wk_shape largest = tile_shape(wk_sharding_tiling(sharding), shape, 0, NULL);
    int64_t bytes = wk_shape_count(&largest) * wk_dtype_size(dtype);
    return (size_t)wk_round_up(bytes, bytes >= OWN_PAGES_FROM ? MEMORY_PAGE : WK_ALIGNMENT);
}

wk_port wk_shard_port(const wk_port *whole, int device) {
    wk_port port = *whole;
    if (whole->sharding == WK_REPLICATED) return port;
    port.shape = wk_shard_shape(whole->sharding, &whole->shape, device, NULL);
    port.layout = wk_map_dense_like(&port.shape, &whole->layout);
    port.bytes = (size_t)(wk_shape_count(&port.shape) * wk_dtype_size(port.dtype));
    port.sharding = WK_REPLICATED;
    return port;
}

wk_id wk_graph_add_shard(wk_graph *graph, wk_id value, wk_sharding sharding) {
    return wk_graph_add(graph, WK_OP_shard, 1, &value, 1, (int64_t[]){sharding});
}
