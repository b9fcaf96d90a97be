/* Gather and scatter. Both walk the elements in runs along the innermost dimension; where the index is
 * constant along it and both sides are dense, a run is one copy or one vector sum. */
#include "kernels/indexing.h"
#include "base/dtype.h"
#include "base/numbers.h"
#include <string.h>

#define INLINE static inline __attribute__((always_inline))

enum { TASK_BYTES = 32768 };
/* Shorter rows cost more to find than to write, so threads that each look at all of them gain nothing. */
enum { SHORTEST_SHARED_ROW = 32 };

/* One number for each of the three arrays, in elements. */
typedef struct {
    int64_t table, value, index;
} offsets;

typedef struct {
    int64_t size;
    offsets strides;
} dimension;

/* A loop nest, innermost dimension first, of at least one dimension. */
typedef struct {
    int rank;
    dimension dimensions[WK_MAX_RANK];
    int64_t count, table_offset;
} nest;

typedef struct {
    int64_t coordinates[WK_MAX_RANK];
    offsets at;
} cursor;

typedef struct {
    const wk_indexing *indexing;
    nest loops;
    char *table, *values;
    const int64_t *index;
    int64_t tasks;
} transfer;

static bool continues(const dimension *inner, const dimension *outer) {
    return outer->strides.table == inner->strides.table * inner->size &&
           outer->strides.value == inner->strides.value * inner->size &&
           outer->strides.index == inner->strides.index * inner->size;
}

static void add_outer_dimension(nest *loops, dimension outer) {
    dimension *inner = &loops->dimensions[loops->rank - 1];
    loops->count *= outer.size;
    if (outer.size == 1) return;
    if (inner->size == 1)
        *inner = outer;
    else if (continues(inner, &outer))
        inner->size *= outer.size;
    else
        loops->dimensions[loops->rank++] = outer;
}

static nest single_element(const wk_indexing *indexing) {
    return (nest){
        .rank = 1, .dimensions = {{.size = 1}}, .count = 1, .table_offset = indexing->table_map.offset};
}

/* Visits the elements in row-major order or, where their order is free, as the values lie in memory. */
static nest plan_loops(const wk_indexing *indexing, bool in_any_order) {
    dimension sorted[WK_MAX_RANK];
    int rank = indexing->shape.rank;
    for (int done = 0; done < rank; done++) {
        int d = rank - 1 - done, slot = done;
        dimension next = {
            indexing->shape.sizes[d],
            {indexing->table_map.strides[d], indexing->value_strides[d], indexing->index_strides[d]}};
        for (; in_any_order && slot > 0 && sorted[slot - 1].strides.value > next.strides.value; slot--)
            sorted[slot] = sorted[slot - 1];
        sorted[slot] = next;
    }
    nest loops = single_element(indexing);
    for (int d = 0; d < rank; d++) add_outer_dimension(&loops, sorted[d]);
    return loops;
}

INLINE void move(cursor *place, const nest *loops, int d, int64_t steps) {
    const offsets *strides = &loops->dimensions[d].strides;
    place->coordinates[d] += steps;
    place->at.table += steps * strides->table;
    place->at.value += steps * strides->value;
    place->at.index += steps * strides->index;
}

static cursor cursor_at(const nest *loops, int64_t element) {
    cursor place = {.at.table = loops->table_offset};
    for (int d = 0; element > 0; element /= loops->dimensions[d++].size)
        move(&place, loops, d, element % loops->dimensions[d].size);
    return place;
}

INLINE void next_run(cursor *place, const nest *loops) {
    move(place, loops, 0, -place->coordinates[0]);
    for (int d = 1; d < loops->rank; d++) {
        if (place->coordinates[d] + 1 < loops->dimensions[d].size) {
            move(place, loops, d, 1);
            return;
        }
        move(place, loops, d, -place->coordinates[d]);
    }
}

static bool runs_are_rows(const nest *loops) {
    const offsets *strides = &loops->dimensions[0].strides;
    return strides->index == 0 && strides->table == 1 && strides->value == 1;
}

/* No table is this large, and below it no sum that the bounds check forms can overflow. */
static bool is_reasonable(int64_t extent) {
    return extent > -(INT64_C(1) << 58) && extent < INT64_C(1) << 58;
}

bool wk_indexing_in_bounds(const wk_indexing *indexing, const int64_t *index) {
    /* A dimension along which the index is constant only narrows the range that its first element may
     * lie in. */
    int64_t lowest = 0, highest = indexing->table_count - 1;
    nest loops = single_element(indexing);
    if (!is_reasonable(loops.table_offset)) return false;
    for (int d = indexing->shape.rank; d-- > 0;) {
        int64_t size = indexing->shape.sizes[d], stride = indexing->table_map.strides[d], extent;
        if (__builtin_mul_overflow(size - 1, stride, &extent) || !is_reasonable(extent)) return false;
        if (indexing->index_strides[d] != 0)
            add_outer_dimension(&loops, (dimension){size, {stride, 0, indexing->index_strides[d]}});
        else if (extent < 0)
            lowest -= extent;
        else
            highest -= extent;
    }
    const dimension inner = loops.dimensions[0];
    cursor place = cursor_at(&loops, 0);
    for (int64_t done = 0; done < loops.count; done += inner.size, next_run(&place, &loops)) {
        for (int64_t i = 0; i < inner.size; i++) {
            int64_t shift = index[place.at.index + i * inner.strides.index];
            int64_t position = place.at.table + i * inner.strides.table;
            if (shift < lowest - position || shift > highest - position) return false;
        }
    }
    return true;
}

INLINE void copy_elements_of(int size, bool gathers, const transfer *job, offsets at, int64_t count) {
    const offsets strides = job->loops.dimensions[0].strides;
    char *table = job->table, *values = job->values;
    const int64_t *index = job->index;
    for (; count > 0;
         count--, at.table += strides.table, at.value += strides.value, at.index += strides.index) {
        char *entry = table + (at.table + index[at.index]) * size, *value = values + at.value * size;
        memcpy(gathers ? value : entry, gathers ? entry : value, (size_t)size);
    }
}

INLINE void copy_elements(bool gathers, const transfer *job, offsets at, int64_t count) {
    switch (wk_dtype_size(job->indexing->dtype)) {
    case 1: copy_elements_of(1, gathers, job, at, count); break;
    case 2: copy_elements_of(2, gathers, job, at, count); break;
    case 4: copy_elements_of(4, gathers, job, at, count); break;
    default: copy_elements_of(8, gathers, job, at, count);
    }
}

static void gather_share(void *context, int64_t task, int worker) {
    (void)worker;
    const transfer *job = context;
    const nest *loops = &job->loops;
    int64_t size = wk_dtype_size(job->indexing->dtype), share = TASK_BYTES / size;
    cursor place = cursor_at(loops, task * share);
    for (int64_t left = wk_min(share, loops->count - task * share); left > 0; next_run(&place, loops)) {
        int64_t count = wk_min(left, loops->dimensions[0].size - place.coordinates[0]);
        if (runs_are_rows(loops))
            memcpy(job->values + place.at.value * size,
                   job->table + (place.at.table + job->index[place.at.index]) * size, (size_t)(count * size));
        else
            copy_elements(true, job, place.at, count);
        left -= count;
    }
}

void wk_gather(const wk_indexing *indexing, const void *table, const int64_t *index, void *values,
               const wk_workspace *workspace) {
    transfer job = {indexing, plan_loops(indexing, true), (char *)table, values, index, 0};
    job.tasks = wk_ceil_div(job.loops.count, TASK_BYTES / wk_dtype_size(indexing->dtype));
    wk_parallel(workspace->team, job.tasks, gather_share, &job);
}

static void add_elements(const transfer *job, offsets at, int64_t count) {
    const offsets strides = job->loops.dimensions[0].strides;
    const wk_dtype dtype = job->indexing->dtype;
    void *table = job->table;
    const void *values = job->values;
    for (; count > 0;
         count--, at.table += strides.table, at.value += strides.value, at.index += strides.index) {
        int64_t position = at.table + job->index[at.index];
        if (dtype == WK_F32)
            ((float *)table)[position] += ((const float *)values)[at.value];
        else if (dtype == WK_F64)
            ((double *)table)[position] += ((const double *)values)[at.value];
        else if (dtype == WK_I64)
            ((uint64_t *)table)[position] += ((const uint64_t *)values)[at.value];
        else if (dtype == WK_I32)
            ((uint32_t *)table)[position] += ((const uint32_t *)values)[at.value];
        else
            ((uint8_t *)table)[position] |= ((const uint8_t *)values)[at.value];
    }
}

/* Memory sets the pace, so the vectors that every machine has are wide enough. */
static void add_floats(float *sums, const float *values, int64_t count) {
    typedef float quad __attribute__((vector_size(16), aligned(4), may_alias));
    int64_t i = 0;
    for (; i + 4 <= count; i += 4) *(quad *)(sums + i) += *(const quad *)(values + i);
    for (; i < count; i++) sums[i] += values[i];
}

/* Writes the part of a row that falls between table positions `low` and `high`. */
static void scatter_row(const transfer *job, offsets at, int64_t low, int64_t high) {
    int64_t start = at.table + job->index[at.index], size = wk_dtype_size(job->indexing->dtype);
    int64_t skipped = wk_max(low - start, 0);
    int64_t count = wk_min(job->loops.dimensions[0].size, high - start) - skipped;
    if (count <= 0) return;
    at.table += skipped;
    at.value += skipped;
    void *entries = job->table + (start + skipped) * size;
    const void *values = job->values + at.value * size;
    if (!job->indexing->accumulates)
        memcpy(entries, values, (size_t)(count * size));
    else if (job->indexing->dtype == WK_F32)
        add_floats(entries, values, count);
    else
        add_elements(job, at, count);
}

/* Each task owns a stretch of the table and goes through all the runs, so every entry receives its
 * values in row-major order. Only rows are ever shared out. */
static void scatter_share(void *context, int64_t task, int worker) {
    (void)worker;
    const transfer *job = context;
    const nest *loops = &job->loops;
    int64_t stretch = wk_ceil_div(job->indexing->table_count, job->tasks), count = loops->dimensions[0].size;
    cursor place = cursor_at(loops, 0);
    for (int64_t done = 0; done < loops->count; done += count, next_run(&place, loops)) {
        if (runs_are_rows(loops))
            scatter_row(job, place.at, task * stretch, (task + 1) * stretch);
        else if (job->indexing->accumulates)
            add_elements(job, place.at, count);
        else
            copy_elements(false, job, place.at, count);
    }
}

void wk_scatter(const wk_indexing *indexing, void *table, const int64_t *index, const void *values,
                const wk_workspace *workspace) {
    transfer job = {indexing, plan_loops(indexing, false), table, (char *)values, index, 1};
    if (runs_are_rows(&job.loops) && job.loops.dimensions[0].size >= SHORTEST_SHARED_ROW)
        job.tasks = wk_min(workspace->target.threads,
                           wk_ceil_div(job.loops.count, TASK_BYTES / wk_dtype_size(indexing->dtype)));
    wk_parallel(workspace->team, job.tasks, scatter_share, &job);
}
