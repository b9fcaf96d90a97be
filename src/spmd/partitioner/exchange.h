/* Moving a value from one split to another, in the graph of one device. */
#ifndef WK_SPMD_EXCHANGE_H
#define WK_SPMD_EXCHANGE_H

#include "spmd/partitioner/split.h"
#include "spmd/spmd.h"

/* In such a graph, `shard` is a collective: its operand is sent, in row-major order, and it is what arrives.
 * Blocks have the same size on all devices, and where there is one for each member they make up the first
 * dimension. These are its attributes. */
enum {
    WK_EXCHANGE_KIND,
    WK_EXCHANGE_AXES, /* a mask; the members differ along these axes, and stand in row-major order */
    WK_EXCHANGE_SOURCE,
    WK_EXCHANGE_DESTINATION,
    WK_EXCHANGE_ATTRIBUTES
};

static inline bool wk_is_exchange(const wk_node *node) { return node->op == WK_OP_shard; }
/* A gather or scatter whose index is known to be in bounds has no origin. */
static inline bool wk_may_fail(const wk_node *node) {
    bool is_indexed = node->op == WK_OP_gather || node->op == WK_OP_scatter;
    return wk_ops[node->op].flags & WK_CHECKS || (is_indexed && node->origin != WK_NO_VALUE);
}
static inline bool wk_sends_to_each(int64_t kind) {
    return kind == WK_reduce_scatter || kind == WK_all_to_all;
}
static inline bool wk_receives_from_each(int64_t kind) {
    return kind == WK_all_gather || kind == WK_all_to_all;
}

typedef struct {
    wk_graph *graph;
    const wk_device *device;
} wk_local;

/* A device's part of a value. */
typedef struct {
    wk_id id;
    wk_shape shape; /* of the whole */
    wk_split split;
    unsigned partial; /* the axes along which the devices' parts are terms of a sum */
} wk_part;

/* The part in another split. It stays partial along the axes in `partial`, which `to` must leave whole. */
wk_part wk_reshard(const wk_local *local, wk_part part, const wk_split *to, unsigned partial);

/* Takes a shard from its device in one sharding to its device in another that has the same tiles. */
wk_id wk_relocate(const wk_local *local, wk_id shard, const wk_shape *shape, wk_sharding from,
                  wk_sharding to);

/* The value, in the low corner of a larger one that is `filling` elsewhere. */
wk_id wk_add_padding(wk_graph *graph, wk_id value, wk_id filling);

#endif
