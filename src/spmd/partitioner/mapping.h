/* Carrying cuts through the affine map of a view, update, gather or scatter. */
#ifndef WK_SPMD_MAPPING_H
#define WK_SPMD_MAPPING_H

#include "spmd/partitioner/split.h"

/* Takes the elements of `shape` to row-major positions in `table`, all of which exist. */
typedef struct {
    wk_shape shape, table;
    wk_map map;
    bool is_proven; /* else an index may lie beyond the last dimension, and is then out of bounds */
} wk_mapping;

/* Given a cut of the table into `parts`, finds the cut of the elements that leaves each on the device that
 * has its position, if there is one; and the reverse. */
bool wk_cut_to_elements(const wk_mapping *mapping, wk_cut cut, int parts, wk_cut *result);
bool wk_cut_to_table(const wk_mapping *mapping, wk_cut cut, int parts, wk_cut *result);

/* The map between a device's shards. Each axis cuts both sides as above, or neither, or only a dimension of
 * the elements whose stride is 0. */
wk_map wk_local_map(const wk_device *device, const wk_mapping *mapping, const wk_split *elements,
                    const wk_split *table);

/* The node's own mapping. That of a gather or scatter gets a last dimension, along which its index moves;
 * false if neither the graph nor the table's bounds say how far, or there is no room for it. */
bool wk_node_mapping(const wk_graph *graph, const wk_node *node, wk_mapping *mapping);

#endif
