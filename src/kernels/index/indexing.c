/* Gather and scatter. Both walk the elements in runs along the innermost dimension; where the index is
 * constant along it and both sides are dense, a run is one copy or one vector sum.
 *
 * A scatter has the result of going in row-major order. It first finds the range that each share of its
 * elements reaches, so a bad position fails it before any write; a limit that keeps each run to its own row
 * spares it that pass. Shares whose ranges are apart run in parallel. Otherwise, if runs have at least 32
 * elements, each thread owns a stretch of the table or some of its columns. Else one thread does all. */
#include "kernels/index/indexing.h"
#include "base/dtype.h"
#include "base/numbers.h"
#include <math.h>
#include <stdatomic.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))

enum { TASK_BYTES = 32768, MOST_PARTS = 32 };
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
    int64_t tasks, share; /* elements for each */
    uint64_t last_index;  /* that a scatter takes; any, once they are surveyed */
    atomic_bool has_strayed, mixes_columns;
    struct {
        int64_t lowest, highest;
    } reached[MOST_PARTS]; /* the positions that each share of a scatter writes to */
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
    nest loops = {
        .rank = 1, .dimensions = {{.size = 1}}, .count = 1, .table_offset = indexing->table_map.offset};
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

/* As in a lookup of embeddings or of a graph's nodes. Shares are then whole rows, and have loops of their
 * own. */
static bool is_list_of_rows(const nest *loops) { return loops->rank == 2 && runs_are_rows(loops); }

typedef struct {
    int64_t count, length;
    offsets at, strides;
} row_list;

static row_list rows_of(const nest *loops, int64_t first_element, int64_t elements) {
    const int64_t length = loops->dimensions[0].size;
    return (row_list){wk_min(elements, loops->count - first_element) / length, length,
                      cursor_at(loops, first_element).at, loops->dimensions[1].strides};
}

#define FOR_EACH_ROW(rows)                                                                                   \
    for (; (rows).count > 0; (rows).count--, (rows).at.table += (rows).strides.table,                        \
                             (rows).at.value += (rows).strides.value,                                        \
                             (rows).at.index += (rows).strides.index)

/* Calls `visit` for each run of one share of the elements. */
INLINE void for_each_run(transfer *job, int64_t task, void (*visit)(transfer *, int64_t, offsets, int64_t)) {
    const nest *loops = &job->loops;
    cursor place = cursor_at(loops, task * job->share);
    for (int64_t left = wk_min(job->share, loops->count - task * job->share); left > 0;
         next_run(&place, loops)) {
        int64_t count = wk_min(left, loops->dimensions[0].size - place.coordinates[0]);
        visit(job, task, place.at, count);
        left -= count;
    }
}

/* Unsigned, so that any index gives some position, and one comparison tells whether it is valid. */
INLINE uint64_t position_of(int64_t start, int64_t shift) { return (uint64_t)start + (uint64_t)shift; }

INLINE bool gather_strided(size_t size, const transfer *job, offsets at, offsets strides, int64_t count) {
    const uint64_t limit = (uint64_t)job->indexing->table_count;
    const char *table = job->table;
    const int64_t *index = job->index + at.index;
    char *values = job->values + at.value * (int64_t)size;
    _Pragma("GCC unroll 4") for (int64_t i = 0; i < count; i++) {
        uint64_t position = position_of(at.table + i * strides.table, index[i * strides.index]);
        if (position >= limit) return false;
        memcpy(values + i * strides.value * (int64_t)size, table + position * size, size);
    }
    return true;
}

INLINE bool gather_elements(size_t size, const transfer *job, offsets at, int64_t count) {
    const offsets strides = job->loops.dimensions[0].strides, along_rows = {.value = 1, .index = 1};
    return memcmp(&strides, &along_rows, sizeof strides) == 0
               ? gather_strided(size, job, at, along_rows, count)
               : gather_strided(size, job, at, strides, count);
}

INLINE bool gather_row(size_t size, const transfer *job, offsets at, int64_t count) {
    uint64_t start = position_of(at.table, job->index[at.index]),
             limit = (uint64_t)job->indexing->table_count;
    if (start >= limit || start + (uint64_t)count > limit) return false;
    memcpy(job->values + at.value * (int64_t)size, job->table + start * size, (size_t)count * size);
    return true;
}

INLINE void gather_run(transfer *job, int64_t task, offsets at, int64_t count) {
    (void)task;
    size_t size = (size_t)wk_dtype_size(job->indexing->dtype);
    bool is_valid = runs_are_rows(&job->loops) ? gather_row(size, job, at, count)
                    : size == 4                ? gather_elements(4, job, at, count)
                    : size == 8                ? gather_elements(8, job, at, count)
                    : size == 2                ? gather_elements(2, job, at, count)
                                               : gather_elements(1, job, at, count);
    if (!is_valid) job->has_strayed = true;
}

static bool gather_rows(const transfer *job, row_list rows) {
    const int64_t size = wk_dtype_size(job->indexing->dtype), *index = job->index;
    const uint64_t limit = (uint64_t)job->indexing->table_count;
    const char *table = job->table;
    char *values = job->values;
    FOR_EACH_ROW(rows) {
        uint64_t start = position_of(rows.at.table, index[rows.at.index]);
        if (start >= limit || start + (uint64_t)rows.length > limit) return false;
        memcpy(values + rows.at.value * size, table + (int64_t)start * size, (size_t)(rows.length * size));
    }
    return true;
}

static void gather_share(void *context, int64_t task, int worker) {
    (void)worker;
    transfer *job = context;
    if (!is_list_of_rows(&job->loops))
        for_each_run(job, task, gather_run);
    else if (!gather_rows(job, rows_of(&job->loops, task * job->share, job->share)))
        job->has_strayed = true;
}

bool wk_gather(const wk_indexing *indexing, const void *table, const int64_t *index, void *values,
               const wk_workspace *workspace) {
    transfer job = {indexing,      plan_loops(indexing, true),
                    (char *)table, values,
                    index,         .share = TASK_BYTES / wk_dtype_size(indexing->dtype)};
    if (is_list_of_rows(&job.loops)) job.share = wk_round_up(job.share, job.loops.dimensions[0].size);
    wk_parallel(workspace->team, wk_ceil_div(job.loops.count, job.share), gather_share, &job);
    return !job.has_strayed;
}

/* Past the array this fetches in vain, and harms nothing. */
INLINE void prefetch(const void *array, size_t size, int64_t index) {
    __builtin_prefetch((const void *)((uintptr_t)array + size * (size_t)index));
}

/* Whether all lie from 0 up to `limit`. */
static bool are_below(const int64_t *index, int64_t count, int64_t limit) {
    typedef uint64_t pair __attribute__((vector_size(16), aligned(8), may_alias));
    enum { CHAINS = 4, AHEAD = 256 };
    const uint64_t last = (uint64_t)limit - 1;
    pair chains[CHAINS] = {0};
    int64_t i = 0;
    for (; i + 2 * CHAINS <= count; i += 2 * CHAINS) {
        const pair *next = (const pair *)(index + i);
        prefetch(index, sizeof *index, i + AHEAD);
        _Pragma("GCC unroll 4") for (int j = 0; j < CHAINS; j++) chains[j] |= next[j] | (last - next[j]);
    }
    const pair all = chains[0] | chains[1] | chains[2] | chains[3];
    uint64_t signs = all[0] | all[1];
    for (; i < count; i++) signs |= (uint64_t)index[i] | (last - (uint64_t)index[i]);
    return signs >> 63 == 0;
}

INLINE void survey_run(transfer *job, int64_t task, offsets at, int64_t count) {
    const offsets strides = job->loops.dimensions[0].strides;
    const int64_t *index = job->index + at.index;
    int64_t lowest = job->reached[task].lowest, highest = job->reached[task].highest;
    /* Along the last axis, a run mostly keeps to its own row of the table, which is quicker to tell. */
    const int64_t row = job->loops.rank > 1 ? job->loops.dimensions[1].strides.table : 0;
    if (strides.table == 0 && strides.index == 1 && row > 0 && at.table >= 0 &&
        at.table + row <= job->indexing->table_count && are_below(index, count, row)) {
        lowest = wk_min(lowest, at.table), highest = wk_max(highest, at.table + row - 1);
        count = 0;
    }
    /* Under one index, the run's ends are enough. Two positions a step halve the chains of comparisons. */
    for (int64_t i = 0, j = count - 1; i <= j && (i == 0 || strides.index); i++, j--) {
        int64_t first = (int64_t)position_of(at.table + i * strides.table, index[i * strides.index]);
        int64_t last = (int64_t)position_of(at.table + j * strides.table, index[j * strides.index]);
        lowest = wk_min(lowest, wk_min(first, last));
        highest = wk_max(highest, wk_max(first, last));
    }
    job->reached[task].lowest = lowest;
    job->reached[task].highest = highest;
}

static void survey_share(void *context, int64_t task, int worker) {
    (void)worker;
    transfer *job = context;
    int64_t lowest = INT64_MAX, highest = INT64_MIN;
    const bool is_list = is_list_of_rows(&job->loops);
    row_list rows = is_list ? rows_of(&job->loops, task * job->share, job->share) : (row_list){0};
    FOR_EACH_ROW(rows) {
        int64_t first = (int64_t)position_of(rows.at.table, job->index[rows.at.index]);
        lowest = wk_min(lowest, first);
        highest = wk_max(highest, wk_max(first, (int64_t)position_of(first, rows.length - 1)));
    }
    job->reached[task].lowest = lowest;
    job->reached[task].highest = highest;
    if (!is_list) for_each_run(job, task, survey_run);
}

/* Sets each `entry` of a run to `expression` of itself and its `value`. */
#define COMBINE(Type, expression)                                                                            \
    do {                                                                                                     \
        typedef Type element __attribute__((may_alias));                                                     \
        element *table = (element *)job->table;                                                              \
        const element *values = (const element *)job->values + at.value;                                     \
        for (int64_t i = 0; i < count; i++) {                                                                \
            const int64_t shift = index[i * strides.index];                                                  \
            if ((uint64_t)shift > last) return false;                                                        \
            element *place = table + (at.table + i * strides.table + shift);                                 \
            Type entry = *place, value = values[i * strides.value];                                          \
            (void)entry;                                                                                     \
            *place = (Type)(expression);                                                                     \
        }                                                                                                    \
    } while (0)

/* A NaN passes through a sum, which leaves the comparison to compile without a branch. */
#define COMBINE_NUMBERS(Type, Wrapping, is_nan)                                                              \
    switch (job->indexing->combination) {                                                                    \
    case WK_ADD_TO: COMBINE(Wrapping, entry + value); break;                                                 \
    case WK_MULTIPLY_BY: COMBINE(Wrapping, (entry * value)); break;                                          \
    case WK_KEEP_LARGER: COMBINE(Type, (is_nan) ? value + entry : value > entry ? value : entry); break;     \
    default: COMBINE(Type, (is_nan) ? value + entry : value < entry ? value : entry);                        \
    }

/* Into one row of the table. Several places are read first, as a core may wait to tell loads from earlier
 * stores. No prefetcher follows such writes, so they fetch the next row themselves. */
INLINE bool scatter_floats(const transfer *job, offsets at, int64_t count, bool adds) {
    enum { BLOCK = 8 };
    float *row = (float *)job->table + at.table;
    const float *values = (const float *)job->values + at.value;
    const int64_t *index = job->index + at.index, next_row = job->loops.dimensions[1].strides.table;
    const uint64_t last = job->last_index;
    int64_t i = 0;
    for (; i + BLOCK <= count; i += BLOCK) {
        int64_t places[BLOCK];
        float terms[BLOCK];
        prefetch(row, sizeof *row, next_row + i);
        _Pragma("GCC unroll 8") for (int j = 0; j < BLOCK; j++) {
            places[j] = index[i + j], terms[j] = values[i + j];
            if ((uint64_t)places[j] > last) return false;
        }
        _Pragma("GCC unroll 8") for (int j = 0; j < BLOCK; j++) row[places[j]] =
            adds ? row[places[j]] + terms[j] : terms[j];
    }
    for (; i < count && (uint64_t)index[i] <= last; i++)
        row[index[i]] = adds ? row[index[i]] + values[i] : values[i];
    return i == count;
}

/* False at an index past the last. */
static bool scatter_elements(const transfer *job, offsets at, int64_t count) {
    const offsets strides = job->loops.dimensions[0].strides;
    const int64_t *index = job->index + at.index;
    const uint64_t last = job->last_index;
    const bool is_row_of_floats =
        job->indexing->dtype == WK_F32 && strides.table == 0 && strides.value == 1 && strides.index == 1;
    if (job->indexing->combination == WK_REPLACE) {
        if (is_row_of_floats) return scatter_floats(job, at, count, false);
        switch (wk_dtype_size(job->indexing->dtype)) {
        case 1: COMBINE(uint8_t, value); break;
        case 2: COMBINE(uint16_t, value); break;
        case 4: COMBINE(uint32_t, value); break;
        default: COMBINE(uint64_t, value);
        }
        return true;
    }
    if (is_row_of_floats && job->indexing->combination == WK_ADD_TO)
        return scatter_floats(job, at, count, true);
    switch (job->indexing->dtype) {
    case WK_F32: COMBINE_NUMBERS(float, float, isnan(value)) break;
    case WK_F64: COMBINE_NUMBERS(double, double, isnan(value)) break;
    case WK_I32: COMBINE_NUMBERS(int32_t, uint32_t, false) break;
    case WK_I64: COMBINE_NUMBERS(int64_t, uint64_t, false) break;
    default: COMBINE(uint8_t, entry | value);
    }
    return true;
}

/* Memory sets the pace, so the vectors that every machine has are wide enough. */
typedef float quad __attribute__((vector_size(16), aligned(4), may_alias));

/* Returns how many it did. */
static int64_t combine_floats(wk_combination combination, float *entries, const float *values,
                              int64_t count) {
    typedef int32_t flags __attribute__((vector_size(16)));
    quad *entry = (quad *)entries, *const end = entry + count / 4;
    const quad *value = (const quad *)values;
    for (; combination == WK_ADD_TO && entry < end; entry++) *entry += *value++;
    for (; combination == WK_MULTIPLY_BY && entry < end; entry++) *entry *= *value++;
    for (; entry < end; entry++, value++) {
        flags wins =
            ~(*value >= -INFINITY) | (combination == WK_KEEP_LARGER ? *value > *entry : *value < *entry);
        *entry = (quad)((wins & (flags)*value) | (~wins & (flags)*entry));
    }
    return count - count % 4;
}

INLINE void scatter_run(transfer *job, int64_t task, offsets at, int64_t count) {
    (void)task;
    int64_t size = wk_dtype_size(job->indexing->dtype), done = 0;
    if (runs_are_rows(&job->loops)) {
        void *entries = job->table + (at.table + job->index[at.index]) * size;
        const void *values = job->values + at.value * size;
        if (job->indexing->combination == WK_REPLACE)
            memcpy(entries, values, (size_t)((done = count) * size));
        else if (job->indexing->dtype == WK_F32)
            done = combine_floats(job->indexing->combination, entries, values, count);
    }
    if (done < count &&
        !scatter_elements(job, (offsets){at.table + done, at.value + done, at.index}, count - done))
        job->has_strayed = true;
}

static bool adds_rows_of_floats(const transfer *job) {
    return is_list_of_rows(&job->loops) && job->indexing->dtype == WK_F32 &&
           job->indexing->combination == WK_ADD_TO;
}

/* Only to the table's entries from `low` up to `high`. */
static void add_rows(const transfer *job, row_list rows, int64_t low, int64_t high) {
    const int64_t *index = job->index;
    float *table = (float *)job->table;
    const float *values = (const float *)job->values;
    FOR_EACH_ROW(rows) {
        const int64_t start = rows.at.table + index[rows.at.index], end = wk_min(rows.length, high - start);
        float *entries = table + start;
        const float *terms = values + rows.at.value;
        int64_t i = wk_max(low - start, 0);
        for (; i + 16 <= end; i += 16) {
            _Pragma("GCC unroll 4") for (int j = 0; j < 4; j++)((quad *)(entries + i))[j] +=
                ((const quad *)(terms + i))[j];
        }
        for (; i + 4 <= end; i += 4) *(quad *)(entries + i) += *(const quad *)(terms + i);
        for (; i < end; i++) entries[i] += terms[i];
    }
}

static void scatter_share(void *context, int64_t task, int worker) {
    (void)worker;
    transfer *job = context;
    if (adds_rows_of_floats(job))
        add_rows(job, rows_of(&job->loops, task * job->share, job->share), 0, INT64_MAX);
    else
        for_each_run(job, task, scatter_run);
}

/* Each task owns a stretch of the table and goes through all the rows, so every entry receives its values in
 * row-major order. */
static void scatter_stretch(void *context, int64_t task, int worker) {
    (void)worker;
    transfer *job = context;
    const nest *loops = &job->loops;
    int64_t stretch = wk_ceil_div(job->indexing->table_count, job->tasks), length = loops->dimensions[0].size;
    if (adds_rows_of_floats(job)) {
        add_rows(job, rows_of(loops, 0, loops->count), task * stretch, (task + 1) * stretch);
        return;
    }
    cursor place = cursor_at(loops, 0);
    for (int64_t done = 0; done < loops->count; done += length, next_run(&place, loops)) {
        int64_t start = place.at.table + job->index[place.at.index],
                skipped = wk_max(task * stretch - start, 0);
        int64_t count = wk_min(length, (task + 1) * stretch - start) - skipped;
        offsets at = {place.at.table + skipped, place.at.value + skipped, place.at.index};
        if (count > 0) scatter_run(job, task, at, count);
    }
}

/* Whether the limit keeps each run to a row of its own, inside the table. */
static bool is_confined(const transfer *job) {
    const nest *loops = &job->loops;
    const dimension *run = &loops->dimensions[0], *rows = run + 1;
    const int64_t limit = job->indexing->index_limit;
    if (limit <= 0 || loops->rank != 2 || run->strides.table != 0 || rows->strides.table < limit)
        return false;
    const int64_t last_start = job->indexing->table_count - limit;
    return loops->table_offset >= 0 && loops->table_offset <= last_start &&
           rows->size - 1 <= (last_start - loops->table_offset) / rows->strides.table;
}

/* Elements in different columns never meet if each is shifted by whole rows. With this reciprocal, a number
 * below 2^32 in magnitude is a multiple of the row's length if the high half of their product is 0. */
static void survey_columns(void *context, int64_t task, int worker) {
    (void)worker;
    transfer *job = context;
    const dimension *run = &job->loops.dimensions[0];
    const uint64_t reciprocal = UINT64_MAX / (uint64_t)run->size + 1;
    uint64_t products = 0;
    cursor place = cursor_at(&job->loops, task * job->share);
    for (int64_t left = wk_min(job->share, job->loops.count - task * job->share); left > 0;
         left -= run->size, next_run(&place, &job->loops))
        _Pragma("GCC unroll 4") for (int64_t i = 0; i < run->size; i++) products |=
            reciprocal * position_of(place.at.table, job->index[place.at.index + i * run->strides.index]);
    if (products >> 32) job->mixes_columns = true;
}

/* Each task goes through all the rows, for its own columns. */
static void scatter_columns(void *context, int64_t task, int worker) {
    (void)worker;
    const transfer *job = context;
    const dimension *run = &job->loops.dimensions[0];
    const int64_t width = wk_round_up(wk_ceil_div(run->size, job->tasks), SHORTEST_SHARED_ROW / 2),
                  first = task * width;
    cursor place = cursor_at(&job->loops, 0);
    for (int64_t done = 0; first < run->size && done < job->loops.count;
         done += run->size, next_run(&place, &job->loops))
        scatter_elements(job,
                         (offsets){place.at.table + first, place.at.value + first * run->strides.value,
                                   place.at.index + first * run->strides.index},
                         wk_min(width, run->size - first));
}

static bool keeps_columns_apart(transfer *job, int64_t shares, wk_team *team) {
    const dimension *run = &job->loops.dimensions[0];
    if (job->tasks == 1 || job->loops.rank == 1 || run->strides.table != 1 ||
        job->indexing->table_count > INT32_MAX || run->size > INT32_MAX)
        return false;
    wk_parallel(team, shares, survey_columns, job);
    return !job->mixes_columns;
}

/* Whole slices of the outermost dimension, as those often write to places of their own. */
static int64_t scatter_share_size(const wk_indexing *indexing, const nest *loops) {
    int64_t slice = loops->count / loops->dimensions[loops->rank - 1].size;
    int64_t least = TASK_BYTES / wk_dtype_size(indexing->dtype);
    return wk_round_up(wk_max(least, wk_ceil_div(loops->count, MOST_PARTS)), slice);
}

bool wk_scatter(const wk_indexing *indexing, void *table, const int64_t *index, const void *values,
                const wk_workspace *workspace) {
    transfer job = {indexing,       plan_loops(indexing, false), table, (char *)values,
                    .index = index, .last_index = UINT64_MAX};
    job.share = scatter_share_size(indexing, &job.loops);
    int64_t shares = wk_ceil_div(job.loops.count, job.share);
    if (is_confined(&job)) {
        job.last_index = (uint64_t)indexing->index_limit - 1;
        wk_parallel(workspace->team, shares, scatter_share, &job);
        return !job.has_strayed;
    }
    wk_parallel(workspace->team, shares, survey_share, &job);
    bool are_apart = true;
    for (int64_t i = 0; i < shares; i++) {
        if (job.reached[i].lowest < 0 || job.reached[i].highest >= indexing->table_count) return false;
        are_apart = are_apart && (i == 0 || job.reached[i - 1].highest < job.reached[i].lowest);
    }
    job.tasks = wk_min(workspace->target.threads, shares);
    const bool shares_runs = !are_apart && job.loops.dimensions[0].size >= SHORTEST_SHARED_ROW;
    if (shares_runs && runs_are_rows(&job.loops))
        wk_parallel(workspace->team, job.tasks, scatter_stretch, &job);
    else if (shares_runs && keeps_columns_apart(&job, shares, workspace->team))
        wk_parallel(workspace->team, job.tasks, scatter_columns, &job);
    else
        wk_parallel(are_apart ? workspace->team : NULL, shares, scatter_share, &job);
    return true;
}
