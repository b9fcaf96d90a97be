/* A cut reads one digit of a position: position / weight % parts. It carries over to a dimension that counts
 * through that digit, if all other dimensions stay below the digit or step over it in whole periods. */
#include "spmd/partitioner/mapping.h"
#include "ir/ranges.h"
#include "passes/rewrite.h"

/* Whether all that moves the position within a period, dimension `own` apart, stays within one of its steps.
 */
static bool others_stay_below(const wk_mapping *mapping, int own, int64_t period) {
    wk_map rest = mapping->map;
    rest.offset %= period;
    for (int d = 0; d < mapping->shape.rank; d++)
        if (d == own || rest.strides[d] % period == 0) rest.strides[d] = 0;
    int64_t lowest, highest;
    wk_map_range(&mapping->shape, &rest, &lowest, &highest);
    return lowest >= 0 && highest < mapping->map.strides[own];
}

bool wk_cut_to_elements(const wk_mapping *mapping, wk_cut cut, int parts, wk_cut *result) {
    int64_t unit = wk_map_row_major(&mapping->table).strides[cut.dimension], weight = cut.block * unit;
    int64_t size = mapping->table.sizes[cut.dimension];
    bool is_ragged = size % (cut.block * parts) != 0;
    int64_t period = is_ragged ? size * unit : weight * parts;
    for (int d = 0; d < mapping->shape.rank; d++) {
        int64_t stride = mapping->map.strides[d], span = mapping->shape.sizes[d] * stride;
        if (mapping->shape.sizes[d] == 1 || stride <= 0 || weight % stride) continue;
        if ((is_ragged ? span != period : span % period != 0) || !others_stay_below(mapping, d, period))
            continue;
        *result = (wk_cut){d, weight / stride};
        return true;
    }
    return false;
}

bool wk_cut_to_table(const wk_mapping *mapping, wk_cut cut, int parts, wk_cut *result) {
    wk_map units = wk_map_row_major(&mapping->table);
    int64_t weight = cut.block * mapping->map.strides[cut.dimension];
    for (int d = 0; weight > 0 && d < mapping->table.rank; d++) {
        if (mapping->table.sizes[d] == 1 || weight % units.strides[d]) continue;
        wk_cut back;
        *result = (wk_cut){d, weight / units.strides[d]};
        if (wk_cut_to_elements(mapping, *result, parts, &back) && wk_cut_equal(back, cut)) return true;
    }
    return false;
}

static int64_t local_position(const wk_device *device, const wk_split *split, const wk_shape *shape,
                              const wk_map *local_units, int64_t position) {
    int64_t local = 0;
    for (int d = shape->rank; d-- > 0; position /= shape->sizes[d])
        local += wk_local_index(device, split, d, position % shape->sizes[d]) * local_units->strides[d];
    return local;
}

/* The local map is affine, so the first element and its neighbours tell all of it. */
wk_map wk_local_map(const wk_device *device, const wk_mapping *mapping, const wk_split *elements,
                    const wk_split *table) {
    if (!wk_split_axes(device->grid, table)) return mapping->map;
    wk_shape shape = wk_local_shape(device, elements, &mapping->shape);
    wk_map local = {0};
    if (wk_shape_count(&shape) == 0) return local;
    wk_shape shard = wk_local_shape(device, table, &mapping->table);
    wk_map units = wk_map_row_major(&shard);
    int64_t first = mapping->map.offset;
    for (int d = 0; d < shape.rank; d++)
        first += wk_whole_index(device, elements, d, 0) * mapping->map.strides[d];
    local.offset = local_position(device, table, &mapping->table, &units, first);
    for (int d = 0; d < shape.rank; d++) {
        if (shape.sizes[d] == 1) continue;
        int64_t step = wk_whole_index(device, elements, d, 1) - wk_whole_index(device, elements, d, 0);
        int64_t next = first + step * mapping->map.strides[d];
        local.strides[d] = local_position(device, table, &mapping->table, &units, next) - local.offset;
    }
    return local;
}

/* Whether each index serves elements at all of the map's positions, as the offset of a moving slice does. */
static bool shifts_all(const wk_mapping *mapping, const wk_shape *index) {
    for (int d = 0; d < index->rank; d++)
        if (index->sizes[d] != 1 && mapping->map.strides[mapping->shape.rank - index->rank + d]) return false;
    return true;
}

bool wk_node_mapping(const wk_graph *graph, const wk_node *node, wk_mapping *mapping) {
    wk_shape *shape = &mapping->shape;
    *shape = wk_has_base(node) ? graph->nodes[node->operands[1]].shape : node->shape;
    mapping->table = graph->nodes[node->operands[0]].shape;
    mapping->map = wk_node_map(node);
    mapping->is_proven = true;
    if (node->op == WK_OP_view || node->op == WK_OP_update) return true;

    wk_id id = node->operands[node->operand_count - 1];
    wk_range index = wk_range_of(graph, id);
    int64_t lowest, highest;
    wk_map_range(shape, &mapping->map, &lowest, &highest);
    int64_t room = wk_shape_count(&mapping->table) - 1 - highest;
    mapping->is_proven =
        lowest >= 0 && index.lowest >= 0 && index.lowest <= index.highest && index.highest <= room;
    if (!mapping->is_proven) {
        if (lowest != 0 || room < 0 || !shifts_all(mapping, &graph->nodes[id].shape)) return false;
        index.highest = room;
    }
    if (shape->rank == WK_MAX_RANK) return false;
    int64_t stride = index.multiple ? index.multiple : 1;
    mapping->map.strides[shape->rank] = stride;
    shape->sizes[shape->rank++] = index.highest / stride + 1;
    return true;
}
