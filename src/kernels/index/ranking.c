#include "kernels/index/ranking.h"
#include <stdbool.h>

enum { SHORT_FOR_RADIX = 48, SHORT_FOR_QUICKSORT = 16, SHORT_FOR_SELECTION = 3, BLOCK = 32, DIGITS = 256 };

static inline void exchange(wk_ranked *a, wk_ranked *b) {
    wk_ranked kept = *a;
    *a = *b;
    *b = kept;
}

static void sort_by_insertion(wk_ranked *items, int64_t count) {
    for (int64_t i = 1; i < count; i++) {
        wk_ranked item = items[i];
        int64_t hole = i;
        for (; hole > 0 && item.key < items[hole - 1].key; hole--) items[hole] = items[hole - 1];
        items[hole] = item;
    }
}

/* Counts each item's predecessors, which takes no branch that depends on the keys. */
static void sort_by_counting(const wk_ranked *items, wk_ranked *sorted, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        int64_t rank = 0;
        for (int64_t j = 0; j < i; j++) rank += items[j].key <= items[i].key;
        for (int64_t j = i + 1; j < count; j++) rank += items[j].key < items[i].key;
        sorted[rank] = items[i];
    }
}

static void sort_by_digit(const wk_ranked *items, wk_ranked *sorted, int64_t count, uint64_t least,
                          int shift) {
    int64_t starts[DIGITS] = {0}, total = 0;
    for (int64_t i = 0; i < count; i++) starts[(items[i].key - least) >> shift & (DIGITS - 1)]++;
    for (int digit = 0; digit < DIGITS; digit++) {
        total += starts[digit];
        starts[digit] = total - starts[digit];
    }
    for (int64_t i = 0; i < count; i++)
        sorted[starts[(items[i].key - least) >> shift & (DIGITS - 1)]++] = items[i];
}

wk_ranked *wk_sort_stably(wk_ranked *items, wk_ranked *spare, int64_t count) {
    if (count <= SHORT_FOR_RADIX) {
        sort_by_counting(items, spare, count);
        return spare;
    }
    uint64_t least = UINT64_MAX, varying = 0;
    for (int64_t i = 0; i < count; i++) least = items[i].key < least ? items[i].key : least;
    for (int64_t i = 0; i < count; i++) varying |= items[i].key - least;
    while (varying) {
        int shift = __builtin_ctzll(varying);
        sort_by_digit(items, spare, count, least, shift);
        varying &= ~((uint64_t)(DIGITS - 1) << shift);
        wk_ranked *sorted = spare;
        spare = items;
        items = sorted;
    }
    return items;
}

/* Moves the hole at `top` down to a leaf, and then up again to where `item` belongs. */
static void refill(wk_ranked *heap, int64_t size, int64_t top, wk_ranked item) {
    int64_t hole = top;
    for (int64_t child = 2 * hole + 1; child < size; hole = child, child = 2 * hole + 1) {
        child += child + 1 < size && heap[child + 1].key >= heap[child].key;
        heap[hole] = heap[child];
    }
    for (; hole > top && heap[(hole - 1) / 2].key < item.key; hole = (hole - 1) / 2)
        heap[hole] = heap[(hole - 1) / 2];
    heap[hole] = item;
}

static void exchange_with_top(wk_ranked *heap, int64_t size, wk_ranked *outsider) {
    wk_ranked item = *outsider;
    *outsider = heap[0];
    refill(heap, size, 0, item);
}

void wk_heap_make(wk_ranked *heap, int64_t size) {
    for (int64_t parent = size / 2; parent-- > 0;) refill(heap, size, parent, heap[parent]);
}

void wk_heap_offer(wk_ranked *heap, int64_t size, wk_ranked *candidates, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        if (candidates[i].key < heap[0].key) exchange_with_top(heap, size, &candidates[i]);
}

void wk_heap_sort(wk_ranked *heap, int64_t size) {
    while (--size > 0) exchange_with_top(heap, size, &heap[size]);
}

static wk_ranked *middle_of(wk_ranked *a, wk_ranked *b, wk_ranked *c) {
    if (a->key < b->key) return b->key < c->key ? b : a->key < c->key ? c : a;
    return a->key < c->key ? a : b->key < c->key ? c : b;
}

/* The items of one block that lie on the wrong side of a pivot. */
typedef struct {
    wk_ranked *items[BLOCK];
    int next, count;
} strays;

/* Makes the first exchanges of Hoare's partition, finding them a block at a time without branches. Leaves
 * `*low` and `*high` where the plain method would go on. */
static void partition_blocks(wk_ranked **low, wk_ranked **high, uint64_t pivot) {
    strays left, right;
    left.next = left.count = right.next = right.count = 0;
    wk_ranked *first = *low, *last = *high;
    while (last - first >= 2 * BLOCK) {
        if (left.next == left.count) {
            left.next = left.count = 0;
            for (int i = 0; i < BLOCK; i++)
                left.items[left.count] = first, left.count += first++->key >= pivot;
        }
        if (right.next == right.count) {
            right.next = right.count = 0;
            for (int i = 0; i < BLOCK; i++)
                right.items[right.count] = --last, right.count += last->key <= pivot;
        }
        while (left.next < left.count && right.next < right.count)
            exchange(left.items[left.next++], right.items[right.next++]);
    }
    *low = left.next < left.count ? left.items[left.next] : first;
    *high = right.next < right.count ? right.items[right.next] + 1 : last;
}

/* Splits more than three items around the median of three of them. Returns the first part's length. */
static int64_t partition(wk_ranked *items, int64_t count) {
    exchange(items, middle_of(items + 1, items + count / 2, items + count - 1));
    const uint64_t pivot = items[0].key;
    wk_ranked *low = items + 1, *high = items + count;
    partition_blocks(&low, &high, pivot);
    for (;; exchange(low++, high)) {
        while (low->key < pivot) low++;
        for (high--; pivot < high->key;) high--;
        if (low >= high) return low - items;
    }
}

/* After this many partitions the pivots have been bad, and a heap takes over. */
static int patience_for(int64_t count) { return 2 * (63 - __builtin_clzll((uint64_t)count | 1)); }

static void sort_within(wk_ranked *items, int64_t count, int patience) {
    while (count > SHORT_FOR_QUICKSORT) {
        if (patience-- == 0) {
            wk_heap_make(items, count);
            wk_heap_sort(items, count);
            return;
        }
        int64_t cut = partition(items, count);
        sort_within(items + cut, count - cut, patience);
        count = cut;
    }
    sort_by_insertion(items, count);
}

void wk_sort_quickly(wk_ranked *items, int64_t count) { sort_within(items, count, patience_for(count)); }

void wk_select_rank(wk_ranked *items, int64_t count, int64_t rank) {
    for (int patience = patience_for(count); count > SHORT_FOR_SELECTION; patience--) {
        if (patience == 0) {
            wk_heap_make(items, rank + 1);
            wk_heap_offer(items, rank + 1, items + rank + 1, count - rank - 1);
            exchange(items, items + rank);
            return;
        }
        int64_t cut = partition(items, count);
        if (cut <= rank)
            items += cut, count -= cut, rank -= cut;
        else
            count = cut;
    }
    sort_by_insertion(items, count);
}

static inline void order_pair(wk_ranked *lesser, wk_ranked *greater) {
    if (lesser->key > greater->key) exchange(lesser, greater);
}

void wk_quickselect(wk_ranked *items, int64_t count, int64_t rank) {
    wk_ranked *first = items, *end = items + count, *const wanted = items + rank;
    while (end - first > 2) {
        /* The median of three goes first, and the other two bound the scans. */
        exchange(first + (end - first - 1) / 2, first + 1);
        order_pair(first + 1, end - 1);
        order_pair(first, end - 1);
        order_pair(first + 1, first);
        const uint64_t pivot = first->key;
        wk_ranked *low = first + 2, *high = end - 1;
        partition_blocks(&low, &high, pivot);
        for (;; exchange(low++, high)) {
            while (low->key < pivot) low++;
            for (high--; pivot < high->key;) high--;
            if (high < low) break;
        }
        exchange(first, high);
        if (high <= wanted) first = low;
        if (high >= wanted) end = high;
    }
    if (end - first == 2) order_pair(first, first + 1);
}
