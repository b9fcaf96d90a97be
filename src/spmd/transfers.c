/* Who takes part in a collective, and what it costs. */
#include "spmd/partitioned.h"
#include <stdlib.h>
#include <string.h>

const char *const wk_collective_names[WK_COLLECTIVE_COUNT] = {
#define WK_COLLECTIVE(name) #name,
    WK_COLLECTIVES(WK_COLLECTIVE)
#undef WK_COLLECTIVE
};

static int compare_devices(const void *a, const void *b) { return *(const int *)a - *(const int *)b; }

static void sort_members(wk_group *group, wk_arena *arena) {
    int count = group->count, rising = 1;
    while (rising < count && group->members[rising - 1] < group->members[rising]) rising++;
    group->ascending = group->members;
    if (rising == count) return;
    int *ascending = WK_NEW(arena, int, 3 * count), *blocks = ascending + count, *ranks = blocks + count;
    memcpy(ascending, group->members, sizeof(int) * (size_t)count);
    qsort(ascending, (size_t)count, sizeof(int), compare_devices);
    for (int i = 0; i < count; i++) {
        const int *found =
            bsearch(&group->members[i], ascending, (size_t)count, sizeof(int), compare_devices);
        ranks[i] = (int)(found - ascending);
        blocks[ranks[i]] = i;
    }
    group->ascending = ascending;
    group->blocks = blocks;
    group->ranks = ranks;
}

static int member_at(const wk_device *device, unsigned axes, int place) {
    const wk_grid *grid = device->grid;
    wk_device member = *device;
    for (int axis = grid->axis_count; axis-- > 0;) {
        if (!(axes >> axis & 1)) continue;
        member.coordinates[axis] = place % grid->sizes[axis];
        place /= grid->sizes[axis];
    }
    return wk_grid_number(grid, member.coordinates);
}

static int place_of(const wk_device *device, unsigned axes) {
    int place = 0;
    for (int axis = 0; axis < device->grid->axis_count; axis++)
        if (axes >> axis & 1) place = place * device->grid->sizes[axis] + device->coordinates[axis];
    return place;
}

static const wk_group *group_along(const wk_device *device, unsigned axes, const wk_group **groups,
                                   wk_arena *arena) {
    const wk_group **list = &groups[member_at(device, axes, 0)];
    for (const wk_group *known = *list; known; known = known->next)
        if (known->axes == axes) return known;
    int count = wk_grid_parts(device->grid, axes), *members = WK_NEW(arena, int, count);
    wk_group *group = WK_KEEP(arena, wk_group, {*list, axes, count, .members = members});
    for (int i = 0; i < count; i++) members[i] = member_at(device, axes, i);
    sort_members(group, arena);
    return *list = group;
}

wk_transfer wk_transfer_of(const wk_timetable *table, int bucket, const wk_device *device,
                           const wk_group **groups, wk_arena *lasting) {
    const wk_node *first = &table->graph->nodes[table->buckets[bucket].first];
    unsigned axes = (unsigned)first->attributes[WK_EXCHANGE_AXES];
    return (wk_transfer){.kind = (wk_collective_kind)first->attributes[WK_EXCHANGE_KIND],
                         .dtype = first->dtype,
                         .count = table->buckets[bucket].count,
                         .exchange_count = table->buckets[bucket].exchange_count,
                         .group = group_along(device, axes, groups, lasting),
                         .own = place_of(device, axes),
                         .source = (int)first->attributes[WK_EXCHANGE_SOURCE],
                         .destination = (int)first->attributes[WK_EXCHANGE_DESTINATION]};
}

size_t wk_block_bytes(const wk_transfer *transfer) {
    return (size_t)(transfer->count * wk_dtype_size(transfer->dtype));
}

int64_t wk_bytes_sent(const wk_transfer *transfer, int device) {
    int64_t block = (int64_t)wk_block_bytes(transfer), members = transfer->group->count;
    if (transfer->kind == WK_permute) return transfer->destination == device ? 0 : block;
    return transfer->kind == WK_all_reduce ? 2 * block * (members - 1) / members : block * (members - 1);
}
