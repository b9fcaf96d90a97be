/* Seeded random loops, with their arrays: any shape, strides, dtypes, stores and reductions. */
#ifndef WK_TESTS_RANDOM_LOOP_H
#define WK_TESTS_RANDOM_LOOP_H

#include "loop_builder.h"
#include "loop_reference.h"

typedef struct {
    char *memory, *initial; /* exactly the elements that the access can reach */
    int64_t origin, count;
    scalar *expected;
    double *magnitudes; /* of a reduction's terms, which bound its rounding error */
    bool *written;
} array;

static loop_builder builder;
static array arrays[MOST_INSTRUCTIONS];
static bool overwritten[MOST_INSTRUCTIONS];
static int usual_order[WK_MAX_RANK];
/* Whether loops may hold functions that the reference rounds otherwise. */
static bool allows_inexact;

static inline bool one_in(int count) { return random_between(1, count) == 1; }
static inline const wk_shape *shape(void) { return &builder.loop.shape; }

static inline wk_dtype random_dtype(unsigned allowed) {
    if (allowed >> WK_F32 & 1 && !one_in(3)) return WK_F32;
    for (;;) {
        wk_dtype dtype = (wk_dtype)random_between(0, WK_F64);
        if (allowed >> dtype & 1) return dtype;
    }
}

static inline void shuffle(int *order, int count) {
    for (int i = 0; i < count; i++) {
        int other = (int)random_between(0, i);
        order[i] = order[other];
        order[other] = i;
    }
}

static inline wk_shape random_shape(int64_t most_elements) {
    static const int64_t sizes[] = {1, 2, 3, 7, 8, 9, 16, 24, 49, 64, 65, 196, 272, 1000, 2048, 5001, 40000};
    wk_shape result = {0};
    int64_t count;
    do {
        result.rank = (int)random_between(0, one_in(8) ? WK_MAX_RANK : 4);
        count = 1;
        for (int d = 0; d < result.rank && count <= most_elements; d++)
            count *= result.sizes[d] = sizes[random_between(0, result.rank > 4 ? 4 : WK_COUNT_OF(sizes) - 1)];
    } while (count > most_elements || (most_elements > 10000 && count < most_elements / 3));
    return result;
}

/* Mostly the loop's usual dense layout; at times another order, gaps, or reversed dimensions. */
static inline wk_map random_map(unsigned broadcast, bool may_overlap) {
    int order[WK_MAX_RANK];
    memcpy(order, usual_order, sizeof order);
    if (one_in(5)) shuffle(order, shape()->rank);
    wk_map map = {0};
    bool irregular = one_in(5);
    for (int64_t i = 0, stride = 1; i < shape()->rank; i++) {
        if (broadcast >> order[i] & 1) continue;
        if (irregular && one_in(3)) stride += random_between(may_overlap ? -stride / 2 : 1, 2);
        map.strides[order[i]] = irregular && one_in(3) ? -stride : stride;
        stride *= shape()->sizes[order[i]];
    }
    return map;
}

static inline double random_real(void) {
    static const double special[] = {0.0, -0.0, 1, -1, 0.5, 2.5, NAN, INFINITY, -INFINITY, 3e9, -1e19, 1e-40};
    if (one_in(200)) return special[random_between(0, WK_COUNT_OF(special) - 1)];
    return one_in(4) ? (double)random_between(-3, 3) : (double)random_between(-4000000, 4000000) / 1000003;
}

static inline int64_t random_integer(void) {
    static const int64_t special[] = {INT64_MIN, INT64_MAX, INT32_MIN, INT32_MAX, 31, 32, 63, 64};
    if (one_in(20)) return special[random_between(0, WK_COUNT_OF(special) - 1)];
    return one_in(8) ? (int64_t)random_word() : random_between(-4, 4);
}

static inline void fill(wk_dtype dtype, char *memory, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        if (dtype == WK_F32)
            ((float *)memory)[i] = (float)random_real();
        else if (dtype == WK_F64)
            ((double *)memory)[i] = random_real();
        else {
            int64_t bits = wk_dtype_is_float(dtype) ? (int64_t)random_word()
                                                    : fit(dtype, integer(random_integer())).integer;
            memcpy(memory + i * wk_dtype_size(dtype), &bits, (size_t)wk_dtype_size(dtype));
        }
    }
}

/* The array for the next access. Returns its address. */
static inline void *new_array(wk_dtype dtype, const wk_map *map) {
    int64_t lowest, highest;
    wk_map_range(shape(), map, &lowest, &highest);
    size_t bytes = (size_t)((highest - lowest + 1) * wk_dtype_size(dtype));
    array *made = &arrays[builder.loop.access_count];
    *made = (array){malloc(bytes), malloc(bytes), -lowest, .count = highest - lowest + 1};
    fill(dtype, made->initial, made->count);
    return made->memory + made->origin * wk_dtype_size(dtype);
}

static inline int random_source(wk_dtype dtype) {
    if (one_in(5)) {
        double number = one_in(6) ? INFINITY : random_real(); /* a clamp to infinity has its own link */
        scalar value = fit(dtype, wk_dtype_is_float(dtype) ? real(number) : integer(random_integer()));
        return add_instruction(&builder,
                               (wk_instruction){WK_OP_constant, dtype, {0}, WK_NO_ACCESS, value.integer});
    }
    wk_map map = random_map(one_in(2) ? 0 : (unsigned)random_word(), true);
    if (dtype != WK_I64 || one_in(2)) return add_load(&builder, dtype, new_array(dtype, &map), map.strides);
    int access = add_access(&builder, dtype, NULL, map.strides);
    return add_instruction(&builder, (wk_instruction){WK_OP_iota, dtype, {0}, access, random_integer()});
}

static inline bool has_value(const wk_instruction *instruction) {
    return instruction->op != WK_OP_update && wk_ops[instruction->op].class != WK_REDUCTION;
}

/* Favours recent values, so that ops form chains. */
static inline int random_value(wk_dtype dtype) {
    for (int i = builder.loop.instruction_count; i-- > 0 && !one_in(12);) {
        if (has_value(&builder.instructions[i]) && builder.instructions[i].dtype == dtype && !one_in(3))
            return i;
    }
    return random_source(dtype);
}

/* Inexact functions have their own test. */
static inline bool is_exact(wk_op op, wk_dtype dtype) {
    if (op == WK_OP_copysign) return false; /* it shows the sign of a NaN, which is unspecified */
    if (allows_inexact || op == WK_OP_sqrt || op == WK_OP_rem || !wk_dtype_is_float(dtype)) return true;
    return op != WK_OP_hardswish && !(wk_ops[op].flags & WK_COSTLY);
}

static inline wk_op random_op(wk_op_class class) {
    for (;;) {
        wk_op op = (wk_op)random_between(0, WK_OP_COUNT - 1);
        if (wk_ops[op].class == class) return op;
    }
}

static inline void add_random_op(void) {
    wk_op op = one_in(6) ? WK_OP_cast : one_in(10) ? WK_OP_select : random_op(WK_POINTWISE);
    wk_dtype dtype = op == WK_OP_philox ? WK_I64 : random_dtype(wk_ops[op].dtypes);
    if (!is_exact(op, dtype)) return;
    int operands[3] = {0};
    for (int i = 0; i < wk_ops[op].operand_count; i++)
        operands[i] =
            random_value((op == WK_OP_select && i == 0) || (op == WK_OP_require && i == 1) ? WK_BOOL : dtype);
    if (op == WK_OP_cast) dtype = random_dtype(~0u);
    if (op == WK_OP_philox) dtype = WK_I32;
    add_op(&builder, op, wk_ops[op].flags & WK_COMPARES ? WK_BOOL : dtype, operands[0], operands[1],
           operands[2]);
}

/* Ops that the planner joins, which chance alone would seldom bring together. */
static inline void add_random_pattern(void) {
    int x = random_value(WK_F32),
        a = one_in(4) ? random_value(WK_F32) : add_real(&builder, WK_F32, (double)random_between(-2, 2));
    int b = one_in(4) ? random_value(WK_F32) : add_real(&builder, WK_F32, (double)random_between(-2, 2));
    if (one_in(2)) {
        add_op(&builder, WK_OP_add, WK_F32, add_op(&builder, WK_OP_mul, WK_F32, x, a, 0), b, 0);
        return;
    }
    int tests[2] = {add_op(&builder, WK_OP_le, WK_BOOL, x, a, 0), 0}, first = one_in(2);
    tests[1] = add_op(&builder, WK_OP_le, WK_BOOL, b, one_in(5) ? random_value(WK_F32) : x, 0);
    add_op(&builder, one_in(2) ? WK_OP_or : WK_OP_and, WK_BOOL, tests[first], tests[!first], 0);
}

static inline void add_random_gather(void) {
    int position = random_value(WK_I32);
    wk_dtype dtype = random_dtype(~0u);
    int64_t count = random_between(1, 9);
    array *table = &arrays[builder.loop.access_count];
    size_t bytes = (size_t)(count * wk_dtype_size(dtype));
    *table = (array){malloc(bytes), malloc(bytes), .count = count};
    fill(dtype, table->initial, count);
    int access = add_access(&builder, dtype, table->memory, (int64_t[WK_MAX_RANK]){0});
    add_instruction(&builder, (wk_instruction){WK_OP_gather, dtype, {position}, access, count - 1});
}

static inline bool can_overwrite(const wk_instruction *load, wk_dtype dtype) {
    if (load->op != WK_OP_input || overwritten[load->access] ||
        wk_dtype_size(load->dtype) != wk_dtype_size(dtype))
        return false;
    wk_map map = {0};
    memcpy(map.strides, builder.accesses[load->access].strides, sizeof map.strides);
    return wk_map_is_injective(shape(), &map);
}

static inline void add_random_store(void) {
    int last = builder.loop.instruction_count - 1;
    int value = last >= 0 && has_value(&builder.instructions[last]) && !one_in(4)
                    ? last
                    : random_value(random_dtype(~0u));
    wk_dtype dtype = builder.instructions[value].dtype;
    for (int i = 0; i < builder.loop.instruction_count; i++) {
        if (!can_overwrite(&builder.instructions[i], dtype) || !one_in(3)) continue;
        overwritten[builder.instructions[i].access] = true;
        add_overwrite(&builder, value, i);
        return;
    }
    wk_map map = random_map(0, false);
    add_store(&builder, value, new_array(dtype, &map), map.strides);
}

static inline void add_random_reduction(void) {
    wk_op op = random_op(WK_REDUCTION);
    wk_dtype dtype = random_dtype(wk_ops[op].dtypes);
    int first = random_value(dtype), second = op == WK_OP_dot ? random_value(dtype) : 0;
    if (op == WK_OP_prod && wk_dtype_is_float(dtype)) { /* so that no order overflows */
        int low = add_real(&builder, dtype, 1 - 0x1p-10), high = add_real(&builder, dtype, 1 + 0x1p-10);
        first = add_op(&builder, WK_OP_clamp, dtype, first, low, high);
    }
    if (op != WK_OP_amax && op != WK_OP_amin && one_in(2)) dtype = wk_dtype_is_float(dtype) ? WK_F64 : WK_I64;
    wk_map map = random_map(builder.loop.reduced, false);
    add_write(&builder, op, dtype, first, second, new_array(dtype, &map), map.strides);
}

static inline void build_random_loop(int64_t most_elements, int most_ops) {
    wk_shape sizes = random_shape(most_elements);
    bool reduces = one_in(2);
    start_loop(&builder, sizes, reduces ? (unsigned)random_word() & ((1u << sizes.rank) - 1) : 0);
    shuffle(usual_order, sizes.rank);
    for (int64_t ops = random_between(0, most_ops); ops >= 0; ops--) {
        if (ops) (one_in(10) ? add_random_pattern : one_in(20) ? add_random_gather : add_random_op)();
        if (!ops || one_in(3)) (reduces && !one_in(3) ? add_random_reduction : add_random_store)();
    }
}

static inline const array *array_of(int access) {
    int old = builder.accesses[access].overwrites;
    return &arrays[old == WK_NO_ACCESS ? access : old];
}

static inline size_t bytes_of(int access) {
    return (size_t)(arrays[access].count * wk_dtype_size(builder.accesses[access].dtype));
}

static inline void release_arrays(void) {
    for (int i = 0; i < builder.loop.access_count; i++) {
        void *blocks[] = {arrays[i].memory, arrays[i].initial, arrays[i].expected, arrays[i].magnitudes,
                          arrays[i].written};
        for (int j = 0; j < WK_COUNT_OF(blocks); j++) free(blocks[j]);
        arrays[i] = (array){0};
        overwritten[i] = false;
    }
}

static inline void reset_arrays(void) {
    for (int i = 0; i < builder.loop.access_count; i++) {
        if (arrays[i].memory) memcpy(arrays[i].memory, arrays[i].initial, bytes_of(i));
    }
}

#endif
