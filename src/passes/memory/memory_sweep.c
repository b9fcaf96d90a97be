/* Goes through the tasks as an allocator would: a buffer takes a hole that fits it well, and leaves one that
 * merges with its neighbours. Holes are listed by size, eight classes to a doubling. */
#include "base/memory.h"
#include "base/numbers.h"
#include "passes/schedule.h"

enum { CLASSES = 8 * 64 };

/* Sizes saturate here, so that an impossible one fails where it is allocated. */
#define LARGEST (SIZE_MAX / 4 + 1)

typedef struct span {
    size_t offset, bytes;
    bool is_hole;
    struct span *below, *above; /* in memory */
    struct span *next, **link;  /* among the holes of its class, or the buffers that end with one task */
} span;

typedef struct {
    wk_arena *arena;
    span *holes[CLASSES], *top;
    uint64_t has_holes[CLASSES / 64]; /* a clear bit means none */
} sweep;

static int class_of(size_t bytes) {
    int power = 63 - __builtin_clzll(bytes);
    return 8 * power + (int)(bytes >> (power - 3) & 7);
}

static void push(span **list, span *item) {
    item->next = *list;
    item->link = list;
    if (*list) (*list)->link = &item->next;
    *list = item;
}

static void add_hole(sweep *self, span *hole) {
    int class = class_of(hole->bytes);
    hole->is_hole = true;
    push(&self->holes[class], hole);
    self->has_holes[class / 64] |= (uint64_t)1 << class % 64;
}

static span *fill(span *hole) {
    *hole->link = hole->next;
    if (hole->next) hole->next->link = hole->link;
    hole->is_hole = false;
    return hole;
}

static span *find_hole(sweep *self, size_t bytes) {
    for (int class = class_of(bytes); class < CLASSES; class++) {
        uint64_t larger = self->has_holes[class / 64] >> class % 64;
        class += larger ? __builtin_ctzll(larger) : 63 - class % 64;
        if (!self->holes[class])
            self->has_holes[class / 64] &= ~((uint64_t)1 << class % 64);
        else if (self->holes[class]->bytes >= bytes)
            return self->holes[class];
    }
    return NULL;
}

static span *add_above(sweep *self, span *below, size_t bytes) {
    span *added = WK_NEW(self->arena, span, 1);
    *added =
        (span){.offset = below->offset + below->bytes, .bytes = bytes, .below = below, .above = below->above};
    if (added->offset > LARGEST) added->offset = LARGEST;
    *(below->above ? &below->above->below : &self->top) = added;
    return below->above = added;
}

static span *take(sweep *self, size_t bytes) {
    span *hole = find_hole(self, bytes);
    if (!hole && !self->top->is_hole) return add_above(self, self->top, bytes);
    span *taken = fill(hole ? hole : self->top);
    size_t spare = taken->bytes > bytes ? taken->bytes - bytes : 0;
    taken->bytes = bytes;
    if (spare) add_hole(self, add_above(self, taken, spare));
    return taken;
}

static void absorb_above(sweep *self, span *lower) {
    const span *upper = lower->above;
    lower->bytes = lower->bytes + upper->bytes < LARGEST ? lower->bytes + upper->bytes : LARGEST;
    lower->above = upper->above;
    *(upper->above ? &upper->above->below : &self->top) = lower;
}

static void give_back(sweep *self, span *freed) {
    if (freed->above && freed->above->is_hole) absorb_above(self, fill(freed->above)->below);
    if (freed->below->is_hole) absorb_above(self, freed = fill(freed->below));
    add_hole(self, freed);
}

size_t wk_plan_by_sweep(wk_buffer *const *buffers, int count, wk_arena *arena) {
    int tasks = 0;
    for (int i = 0; i < count; i++) tasks = (int)wk_max(tasks, buffers[i]->last + 1);
    /* The buffers that start with each task, as lists that count from 1. */
    int *starting = WK_NEW(arena, int, tasks), *next = WK_NEW(arena, int, count);
    for (int i = count; i-- > 0;) {
        next[i] = starting[buffers[i]->first];
        starting[buffers[i]->first] = i + 1;
    }
    span floor = {0}, **ending = WK_NEW(arena, span *, tasks);
    sweep self = {.arena = arena, .top = &floor};
    size_t total = 0;
    for (int t = 0; t < tasks; t++) {
        for (int i = starting[t]; i; i = next[i - 1]) {
            wk_buffer *buffer = buffers[i - 1];
            size_t bytes = buffer->bytes < LARGEST ? buffer->bytes : LARGEST;
            span *taken = take(&self, (size_t)wk_round_up(wk_max((int64_t)bytes, 1), WK_ALIGNMENT));
            buffer->offset = taken->offset;
            push(&ending[buffer->last], taken);
            if (taken->offset + taken->bytes > total) total = taken->offset + taken->bytes;
        }
        while (ending[t]) give_back(&self, fill(ending[t]));
    }
    return total < LARGEST ? total : LARGEST;
}
