/* Gather, scatter and their bounds check against loops over single elements. */
#include "base/dtype.h"
#include "check.h"
#include "kernels/index/indexing.h"

typedef struct {
    wk_indexing indexing;
    int64_t count, index_count;
    int64_t *index;
    char *table, *values;
} problem;

typedef struct {
    int64_t position, value;
} place;

static place place_of(const problem *test, int64_t element) {
    const wk_indexing *indexing = &test->indexing;
    int64_t position = indexing->table_map.offset, value = 0, index = 0;
    for (int d = indexing->shape.rank; d-- > 0; element /= indexing->shape.sizes[d]) {
        int64_t coordinate = element % indexing->shape.sizes[d];
        position += coordinate * indexing->table_map.strides[d];
        value += coordinate * indexing->value_strides[d];
        index += coordinate * indexing->index_strides[d];
    }
    return (place){position + test->index[index], value};
}

static char *random_elements(wk_dtype dtype, int64_t count) {
    if (dtype == WK_F32) return (char *)random_floats(count);
    int64_t bytes = count * wk_dtype_size(dtype);
    char *elements = malloc((size_t)bytes);
    CHECK(elements, "out of memory");
    for (int64_t i = 0; i < bytes; i++) elements[i] = (char)(random_word() & (dtype == WK_BOOL ? 1 : 0xff));
    for (int64_t i = 0; dtype == WK_F64 && i < count; i++)
        ((double *)elements)[i] = (double)random_word() / 3e18;
    return elements;
}

static char *copy_of(const char *bytes, int64_t count) {
    char *copy = malloc((size_t)count);
    CHECK(copy, "out of memory");
    return memcpy(copy, bytes, (size_t)count);
}

#define COMBINE(Type, Wrapping)                                                                              \
    do {                                                                                                     \
        if (combination == WK_ADD_TO) *(Wrapping *)entry += *(const Wrapping *)value;                        \
        if (combination == WK_MULTIPLY_BY) *(Wrapping *)entry *= *(const Wrapping *)value;                   \
        if ((combination == WK_KEEP_LARGER && *(const Type *)value > *(Type *)entry) ||                      \
            (combination == WK_KEEP_SMALLER && *(const Type *)value < *(Type *)entry))                       \
            *(Type *)entry = *(const Type *)value;                                                           \
    } while (0)

static void combine(wk_combination combination, wk_dtype dtype, void *entry, const void *value) {
    if (dtype == WK_BOOL) *(bool *)entry = *(bool *)entry || *(const bool *)value;
    if (dtype == WK_I32) COMBINE(int32_t, uint32_t);
    if (dtype == WK_I64) COMBINE(int64_t, uint64_t);
    if (dtype == WK_F32) COMBINE(float, float);
    if (dtype == WK_F64) COMBINE(double, double);
}

static void check_transfers(const wk_workspace *workspace, void *context) {
    const problem *test = context;
    const wk_indexing *indexing = &test->indexing;
    int64_t size = wk_dtype_size(indexing->dtype), table_bytes = indexing->table_count * size;
    char *gathered = copy_of(test->values, test->count * size);
    char *scattered = copy_of(test->table, table_bytes), *expected = copy_of(test->table, table_bytes);
    CHECK(wk_gather(indexing, test->table, test->index, gathered, workspace) &&
              wk_scatter(indexing, scattered, test->index, test->values, workspace),
          "valid positions are refused");
    for (int64_t element = 0; element < test->count; element++) {
        place at = place_of(test, element);
        CHECK(memcmp(gathered + at.value * size, test->table + at.position * size, (size_t)size) == 0,
              "gathered element %ld", (long)element);
        if (indexing->combination != WK_REPLACE)
            combine(indexing->combination, indexing->dtype, expected + at.position * size,
                    test->values + at.value * size);
        else
            memcpy(expected + at.position * size, test->values + at.value * size, (size_t)size);
    }
    CHECK(memcmp(scattered, expected, (size_t)table_bytes) == 0, "scatter into %s",
          wk_shape_text(&indexing->shape).text);
    free(gathered);
    free(scattered);
    free(expected);
}

static bool refuses(const wk_indexing *indexing, const problem *test) {
    const wk_workspace workspace = {.target = {WK_PORTABLE, 1}};
    int64_t size = wk_dtype_size(indexing->dtype), table_bytes = test->indexing.table_count * size;
    char *values = copy_of(test->values, test->count * size), *table = copy_of(test->table, table_bytes);
    bool refused = !wk_gather(indexing, table, test->index, values, &workspace) &&
                   !wk_scatter(indexing, table, test->index, test->values, &workspace);
    CHECK(memcmp(table, test->table, (size_t)table_bytes) == 0, "a scatter that fails has written");
    free(values);
    free(table);
    return refused;
}

/* The table is exactly as large as the positions need. */
static void check_bounds(problem *test) {
    wk_indexing *indexing = &test->indexing;
    wk_indexing shorter = *indexing, shifted = *indexing;
    shorter.table_count--;
    shifted.table_map.offset--;
    CHECK(refuses(&shorter, test), "a position past the end is accepted");
    CHECK(refuses(&shifted, test), "position -1 is accepted");
    int64_t *entry = &test->index[random_between(0, test->index_count - 1)], valid = *entry;
    for (int i = 0; i < 2; i++) {
        *entry = i ? INT64_MAX : INT64_MIN;
        CHECK(refuses(indexing, test), "an index that overflows is accepted");
    }
    *entry = valid;
}

static void fit_table(problem *test) {
    int64_t lowest = INT64_MAX, highest = INT64_MIN;
    for (int64_t element = 0; element < test->count; element++) {
        lowest = wk_min(lowest, place_of(test, element).position);
        highest = wk_max(highest, place_of(test, element).position);
    }
    test->indexing.table_map.offset -= lowest;
    test->indexing.table_count = highest - lowest + 1;
}

/* With `rows`, the index is constant along the last dimension and both arrays are dense along it. */
static void check_indexing(wk_shape shape, bool rows, int threads) {
    wk_dtype dtype = random_between(0, 2) ? (wk_dtype)random_between(0, WK_DTYPE_COUNT - 1) : WK_F32;
    wk_combination last = dtype == WK_BOOL            ? WK_ADD_TO
                          : wk_dtype_size(dtype) >= 4 ? WK_KEEP_SMALLER
                                                      : WK_REPLACE;
    problem test = {{.dtype = dtype, .shape = shape, .combination = random_between(0, last)}, 1, 1, 0, 0, 0};
    bool column_major = !rows && random_between(0, 2) == 0;
    for (int i = 0; i < shape.rank; i++) {
        int d = column_major ? i : shape.rank - 1 - i;
        bool is_row = rows && i == 0;
        test.indexing.table_map.strides[d] =
            is_row || random_between(0, 1) ? test.count : random_between(-3, 3);
        test.indexing.value_strides[d] = test.count;
        test.count *= shape.sizes[d];
        if (is_row || random_between(0, 2) == 0) continue;
        test.indexing.index_strides[d] = test.index_count;
        test.index_count *= shape.sizes[d];
    }
    test.index = malloc(sizeof(int64_t) * (size_t)test.index_count);
    CHECK(test.index, "out of memory");
    for (int64_t i = 0; i < test.index_count; i++) test.index[i] = random_between(-100, 100);
    fit_table(&test);
    test.table = random_elements(dtype, test.indexing.table_count);
    test.values = random_elements(dtype, test.count);
    check_bounds(&test);
    with_workspace((wk_target){WK_PORTABLE, threads}, (wk_scratch){0}, check_transfers, &test);
    free(test.index);
    free(test.table);
    free(test.values);
}

/* An index for each element of a matrix, along one axis. One that `strays` is a little off: it leaves its
 * row, or its column. */
static void check_along(int axis, bool strays, wk_dtype dtype, wk_combination combination) {
    const int64_t rows = random_between(200, 300), columns = random_between(90, 140), count = rows * columns;
    problem test = {{dtype,
                     {2, {rows, columns}},
                     {0, {axis ? columns : 0, !axis}},
                     {columns, 1},
                     {columns, 1},
                     count,
                     combination,
                     axis && !strays ? columns : 0},
                    count,
                    count,
                    malloc(sizeof(int64_t) * (size_t)count),
                    random_elements(dtype, count),
                    random_elements(dtype, count)};
    CHECK(test.index, "out of memory");
    for (int64_t i = 0; i < count; i++)
        test.index[i] = axis ? random_between(0, columns - 1) : columns * random_between(1, 3);
    for (int64_t i = 0; strays && i < count - 2 * columns; i += 7)
        test.index[i] += axis ? columns : random_between(-40, 40);
    with_workspace((wk_target){WK_PORTABLE, 3}, (wk_scratch){0}, check_transfers, &test);
    test.index[count - 1] = count;
    CHECK(!wk_scatter(&test.indexing, test.table, test.index, test.values,
                      &(wk_workspace){.target = {WK_PORTABLE, 1}}),
          "a position past the end is accepted");
    free(test.index);
    free(test.table);
    free(test.values);
}

int main(void) {
    for (int i = 0; i < 24; i++)
        check_along(i % 2, i / 2 % 2, i / 4 % 2 ? WK_F32 : WK_I64,
                    (wk_combination[]){WK_REPLACE, WK_ADD_TO, WK_KEEP_LARGER}[i / 8]);
    for (int i = 0; i < 600; i++) {
        wk_shape shape = {.rank = (int)random_between(0, 4)};
        for (int d = 0; d < shape.rank; d++) shape.sizes[d] = random_between(1, 6);
        check_indexing(shape, i % 2, 1);
    }
    for (int i = 0; i < 20; i++)
        check_indexing((wk_shape){3, {3, random_between(60, 120), random_between(60, 120)}}, i % 4, 3);
    return 0;
}
