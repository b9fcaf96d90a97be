/* A treap: a search tree by address, and a heap by a hash of the address, which keeps it shallow. */
#include "runtime/extents.h"
#include "base/numbers.h"
#include <stdbool.h>

struct wk_extent {
    wk_extent *below, *above;
    size_t bytes, largest; /* `largest` is among this and its subtrees */
};

static size_t largest(const wk_extent *tree) { return tree ? tree->largest : 0; }

static wk_extent *updated(wk_extent *tree) {
    tree->largest = (size_t)wk_max((int64_t)tree->bytes,
                                   wk_max((int64_t)largest(tree->below), (int64_t)largest(tree->above)));
    return tree;
}

static uint64_t priority(const wk_extent *extent) { return wk_hash(wk_hash(0, (uintptr_t)extent), 0); }

/* All of `low` lies below all of `high`. */
static wk_extent *join(wk_extent *low, wk_extent *high) {
    if (!low || !high) return low ? low : high;
    if (priority(low) > priority(high)) {
        low->above = join(low->above, high);
        return updated(low);
    }
    high->below = join(low, high->below);
    return updated(high);
}

static wk_extent *inserted(wk_extent *tree, wk_extent *added) {
    if (!tree) return added;
    bool is_below = (uintptr_t)added < (uintptr_t)tree;
    wk_extent **side = is_below ? &tree->below : &tree->above;
    *side = inserted(*side, added);
    if (*side != added || priority(added) <= priority(tree)) return updated(tree);
    wk_extent **inner = is_below ? &added->above : &added->below;
    *side = *inner;
    *inner = updated(tree);
    return updated(added);
}

static wk_extent *without(wk_extent *tree, const wk_extent *removed) {
    if (tree == removed) return join(tree->below, tree->above);
    wk_extent **side = (uintptr_t)removed < (uintptr_t)tree ? &tree->below : &tree->above;
    *side = without(*side, removed);
    return updated(tree);
}

static char *start_of(wk_extent *extent) { return (char *)(extent + 1) - extent->bytes; }

static void insert(wk_extent **set, wk_extent *added, size_t bytes) {
    *added = (wk_extent){.bytes = bytes, .largest = bytes};
    *set = inserted(*set, added);
}

void wk_extents_add(wk_extent **set, void *start, size_t bytes) {
    wk_extent *before = NULL, *after = NULL, *added = (wk_extent *)((char *)start + bytes) - 1;
    for (wk_extent *tree = *set; tree;) {
        bool is_before = (uintptr_t)tree < (uintptr_t)start;
        *(is_before ? &before : &after) = tree;
        tree = is_before ? tree->above : tree->below;
    }
    if (after && (char *)start + bytes == start_of(after)) {
        *set = without(*set, added = after);
        bytes += after->bytes;
    }
    if (before && before + 1 == start) {
        *set = without(*set, before);
        bytes += before->bytes;
    }
    insert(set, added, bytes);
}

void *wk_extents_cut(wk_extent **set, size_t bytes) {
    wk_extent *found = *set;
    if (!found || found->largest < bytes) return NULL;
    while (largest(found->below) >= bytes || found->bytes < bytes)
        found = largest(found->below) >= bytes ? found->below : found->above;
    *set = without(*set, found);
    char *block = start_of(found);
    if (found->bytes > bytes) insert(set, found, found->bytes - bytes);
    return block;
}

void wk_extents_release(wk_extent **set, void (*release)(void *start, size_t bytes)) {
    wk_extent *tree = *set;
    if (!tree) return;
    *set = NULL;
    wk_extents_release(&tree->below, release);
    wk_extents_release(&tree->above, release);
    release(start_of(tree), tree->bytes);
}
