/* How the direct method cuts a product into tasks and blocks. None of it changes a result's bits. */
#ifndef WK_KERNELS_ISA_DIRECT_PLAN_H
#define WK_KERNELS_ISA_DIRECT_PLAN_H

#include "kernels/gemm/isa/windows.h"

/* `total` items in `parts` nearly equal parts that start at multiples of `unit`. */
typedef struct {
    int64_t total, unit, parts;
} division;

typedef struct {
    int64_t first, end;
} range;

static inline int64_t division_units(division whole) { return wk_ceil_div(whole.total, whole.unit); }

static inline int64_t largest_part(division whole) {
    return wk_ceil_div(division_units(whole), whole.parts) * whole.unit;
}

static inline range part_of(division whole, int64_t part) {
    if (whole.parts == 1) return (range){0, whole.total};
    int64_t units = division_units(whole);
    return (range){units * part / whole.parts * whole.unit,
                   wk_min(whole.total, units * (part + 1) / whole.parts * whole.unit)};
}

typedef struct {
    int64_t sheets; /* ranges of cells that no task crosses */
    division groups, cells, columns;
    int64_t slice, block_columns;
    bool by_columns;       /* neighbouring tasks share weights, and not sources */
    bool packs_first;      /* each worker packs the whole weight before its first task */
    int64_t paired_floats; /* shared: the source in pairs, if it has windows */
    /* A worker's scratch holds a list of tiles, zeros for padding, a block or the whole weight, and a copy of
     * the source. */
    int64_t list_bytes, zero_floats, block_floats, copy_stride;
} direct_plan;

static inline int64_t task_count(const direct_plan *plan) {
    return plan->sheets * plan->groups.parts * plan->cells.parts * plan->columns.parts;
}

/* Whether the channels of a source row must be copied, because they lie apart or change their dtype. */
static inline bool copies_source(const wk_product *product) {
    return product->source.channel != 1 || product->half_source ||
           (product->pairs && wk_product_is_pointwise(product));
}

#define wk_plan_direct WK_PER_ISA(wk_plan_direct)
direct_plan wk_plan_direct(const wk_product *product, int threads);

#endif
