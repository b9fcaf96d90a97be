/* Seeded random loops against the scalar reference: any shape, strides, dtypes, stores and reductions. */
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

static bool one_in(int count) { return random_between(1, count) == 1; }
static const wk_shape *shape(void) { return &builder.loop.shape; }

static wk_dtype random_dtype(unsigned allowed) {
    if (allowed >> WK_F32 & 1 && !one_in(3)) return WK_F32;
    for (;;) {
        wk_dtype dtype = (wk_dtype)random_between(0, WK_F64);
        if (allowed >> dtype & 1) return dtype;
    }
}

static void shuffle(int *order, int count) {
    for (int i = 0; i < count; i++) {
        int other = (int)random_between(0, i);
        order[i] = order[other];
        order[other] = i;
    }
}

static wk_shape random_shape(int64_t most_elements) {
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
static wk_map random_map(unsigned broadcast, bool may_overlap) {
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

static double random_real(void) {
    static const double special[] = {0.0, -0.0, 1, -1, 0.5, 2.5, NAN, INFINITY, -INFINITY, 3e9, -1e19, 1e-40};
    if (one_in(200)) return special[random_between(0, WK_COUNT_OF(special) - 1)];
    return one_in(4) ? (double)random_between(-3, 3) : (double)random_between(-4000000, 4000000) / 1000003;
}

static int64_t random_integer(void) {
    static const int64_t special[] = {INT64_MIN, INT64_MAX, INT32_MIN, INT32_MAX, 31, 32, 63, 64};
    if (one_in(20)) return special[random_between(0, WK_COUNT_OF(special) - 1)];
    return one_in(8) ? (int64_t)random_word() : random_between(-4, 4);
}

static void fill(wk_dtype dtype, char *memory, int64_t count) {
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
static void *new_array(wk_dtype dtype, const wk_map *map) {
    int64_t lowest, highest;
    wk_map_range(shape(), map, &lowest, &highest);
    size_t bytes = (size_t)((highest - lowest + 1) * wk_dtype_size(dtype));
    array *made = &arrays[builder.loop.access_count];
    *made = (array){malloc(bytes), malloc(bytes), -lowest, .count = highest - lowest + 1};
    fill(dtype, made->initial, made->count);
    return made->memory + made->origin * wk_dtype_size(dtype);
}

static int random_source(wk_dtype dtype) {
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

static bool has_value(const wk_instruction *instruction) {
    return instruction->op != WK_OP_update && wk_ops[instruction->op].class != WK_REDUCTION;
}

/* Favours recent values, so that ops form chains. */
static int random_value(wk_dtype dtype) {
    for (int i = builder.loop.instruction_count; i-- > 0 && !one_in(12);) {
        if (has_value(&builder.instructions[i]) && builder.instructions[i].dtype == dtype && !one_in(3))
            return i;
    }
    return random_source(dtype);
}

/* Inexact functions have their own test. */
static bool is_exact(wk_op op, wk_dtype dtype) {
    if (op == WK_OP_copysign) return false; /* it shows the sign of a NaN, which is unspecified */
    if (op == WK_OP_sqrt || op == WK_OP_rem || !wk_dtype_is_float(dtype)) return true;
    return !(wk_ops[op].flags & (WK_COSTLY | WK_ACTIVATION));
}

static wk_op random_op(wk_op_class class) {
    for (;;) {
        wk_op op = (wk_op)random_between(0, WK_OP_COUNT - 1);
        if (wk_ops[op].class == class) return op;
    }
}

static void add_random_op(void) {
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
static void add_random_pattern(void) {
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

static bool can_overwrite(const wk_instruction *load, wk_dtype dtype) {
    if (load->op != WK_OP_input || overwritten[load->access] ||
        wk_dtype_size(load->dtype) != wk_dtype_size(dtype))
        return false;
    wk_map map = {0};
    memcpy(map.strides, builder.accesses[load->access].strides, sizeof map.strides);
    return wk_map_is_injective(shape(), &map);
}

static void add_random_store(void) {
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

static void add_random_reduction(void) {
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

static void build_random_loop(int64_t most_elements, int most_ops) {
    wk_shape sizes = random_shape(most_elements);
    bool reduces = one_in(2);
    start_loop(&builder, sizes, reduces ? (unsigned)random_word() & ((1u << sizes.rank) - 1) : 0);
    shuffle(usual_order, sizes.rank);
    for (int64_t ops = random_between(0, most_ops); ops >= 0; ops--) {
        if (ops) (one_in(10) ? add_random_pattern : add_random_op)();
        if (!ops || one_in(3)) (reduces && !one_in(3) ? add_random_reduction : add_random_store)();
    }
}

static const array *array_of(int access) {
    int old = builder.accesses[access].overwrites;
    return &arrays[old == WK_NO_ACCESS ? access : old];
}

static void record(wk_isa isa, const wk_instruction *write, int64_t position, const scalar *values) {
    array *result = &arrays[write->access];
    scalar term = values[write->operands[0]];
    if (write->op == WK_OP_dot) term.real *= values[write->operands[1]].real;
    wk_dtype total = wk_dtype_is_float(write->dtype) ? WK_F64 : WK_I64;
    if (total == WK_F64) result->magnitudes[position] += fabs(term.real);
    scalar *expected = &result->expected[position];
    *expected =
        result->written[position] ? reference_op(isa, write->op, total, total, *expected, term, term) : term;
    result->written[position] = true;
}

/* Fills the arrays' expected values, and returns the first `require` to fail, or -1. If that is the one in
 * `fault`, `seen` says whether it refused the reported value. */
static int run_reference(wk_isa isa, const wk_loop_fault *fault, bool *seen) {
    int failed = -1;
    int64_t index[WK_MAX_RANK] = {0};
    static scalar values[MOST_INSTRUCTIONS];
    for (int64_t left = wk_shape_count(shape()); left > 0; left--) {
        for (int i = 0; i < builder.loop.instruction_count; i++) {
            const wk_instruction *now = &builder.instructions[i];
            if (now->op == WK_OP_constant) {
                values[i].integer = now->immediate;
            } else if (now->access == WK_NO_ACCESS) {
                const int *at = now->operands;
                values[i] = reference_op(isa, now->op, builder.instructions[at[0]].dtype, now->dtype,
                                         values[at[0]], values[at[1]], values[at[2]]);
                if (now->op != WK_OP_require || values[at[1]].integer) continue;
                if (failed < 0 || i < failed) failed = i;
                *seen |= i == fault->instruction && same_scalar(now->dtype, values[i], integer(fault->value));
            } else {
                int64_t position = array_of(now->access)->origin;
                for (int d = 0; d < shape()->rank; d++)
                    position += index[d] * builder.accesses[now->access].strides[d];
                if (now->op == WK_OP_iota)
                    values[i].integer = (int64_t)((uint64_t)now->immediate + (uint64_t)position);
                else if (now->op == WK_OP_input)
                    values[i] = read_element(now->dtype, arrays[now->access].initial, position);
                else
                    record(isa, now, position, values);
            }
        }
        for (int d = 0; d < shape()->rank && ++index[d] == shape()->sizes[d]; d++) index[d] = 0;
    }
    return failed;
}

static bool is_close(const wk_instruction *write, scalar actual, scalar expected, double magnitude) {
    if (same_scalar(write->dtype, actual, fit(write->dtype, expected))) return true;
    if (write->op == WK_OP_update || !wk_dtype_is_float(write->dtype)) return false;
    if (write->op == WK_OP_amax || write->op == WK_OP_amin) return actual.real == expected.real;
    double slack = 1e-11 * (write->op == WK_OP_prod ? fabs(expected.real) : magnitude);
    return fit(write->dtype, real(expected.real - slack)).real <= actual.real &&
           actual.real <= fit(write->dtype, real(expected.real + slack)).real;
}

static void check_write(const wk_instruction *write, int number, wk_isa isa) {
    const array *result = &arrays[write->access], *memory = array_of(write->access);
    for (int64_t i = 0; i < memory->count; i++) {
        scalar actual = read_element(write->dtype, memory->memory, i);
        scalar expected =
            result->written[i] ? result->expected[i] : read_element(write->dtype, memory->initial, i);
        CHECK(result->written[i] ? is_close(write, actual, expected, result->magnitudes[i])
                                 : same_scalar(write->dtype, actual, expected),
              "loop %d on %s, %s: %s to %s gave %llx, not %llx, at %lld", number, wk_isa_name(isa),
              wk_shape_text(shape()).text, wk_ops[write->op].name, wk_dtype_name(write->dtype),
              (long long)actual.integer, (long long)expected.integer, (long long)i);
    }
}

static size_t bytes_of(int access) {
    return (size_t)(arrays[access].count * wk_dtype_size(builder.accesses[access].dtype));
}

/* Runs from the arrays' initial contents; `digest` sums up all memory afterwards. */
static loop_outcome run_afresh(wk_target target, uint64_t *digest) {
    for (int i = 0; i < builder.loop.access_count; i++) {
        if (arrays[i].memory) memcpy(arrays[i].memory, arrays[i].initial, bytes_of(i));
    }
    loop_outcome outcome = run_loop(&builder, target);
    *digest =
        outcome.passed ? 0 : wk_hash((uint64_t)outcome.fault.instruction, (uint64_t)outcome.fault.value);
    for (int i = 0; i < builder.loop.access_count; i++) {
        for (size_t at = 0, end = bytes_of(i); at < end; at++)
            *digest = *digest * 33 + (uint8_t)arrays[i].memory[at];
    }
    return outcome;
}

static void prepare_expectations(void) {
    for (int i = 0; i < builder.loop.instruction_count; i++) {
        if (has_value(&builder.instructions[i])) continue;
        array *result = &arrays[builder.instructions[i].access];
        size_t count = (size_t)array_of(builder.instructions[i].access)->count;
        result->expected = calloc(count, sizeof(scalar));
        result->magnitudes = calloc(count, sizeof(double));
        result->written = calloc(count, sizeof(bool));
    }
}

static void release_arrays(void) {
    for (int i = 0; i < builder.loop.access_count; i++) {
        void *blocks[] = {arrays[i].memory, arrays[i].initial, arrays[i].expected, arrays[i].magnitudes,
                          arrays[i].written};
        for (int j = 0; j < WK_COUNT_OF(blocks); j++) free(blocks[j]);
        arrays[i] = (array){0};
        overwritten[i] = false;
    }
}

/* Returns whether the loop ran on several threads. */
static bool check_random_loop(int number, wk_isa isa, int64_t most_elements, int most_ops) {
    build_random_loop(most_elements, most_ops);
    uint64_t digest, alone;
    loop_outcome outcome = run_afresh((wk_target){isa, 3}, &digest);
    prepare_expectations();
    bool seen = false;
    int failed = run_reference(isa, &outcome.fault, &seen);
    CHECK(outcome.passed ? failed < 0 : failed == outcome.fault.instruction && seen,
          "loop %d: require %d fails", number, failed);
    for (int i = 0; i < builder.loop.instruction_count; i++) {
        if (!has_value(&builder.instructions[i])) check_write(&builder.instructions[i], number, isa);
    }
    if (outcome.parallel) {
        run_afresh((wk_target){isa, 1}, &alone);
        CHECK(digest == alone, "loop %d on %s depends on the threads", number, wk_isa_name(isa));
    }
    release_arrays();
    return outcome.parallel;
}

/* An argument multiplies the number of loops. */
int main(int argument_count, char **arguments) {
    int loops = 400 * (argument_count > 1 ? (int)strtol(arguments[1], NULL, 10) : 1);
    FOR_EACH_ISA(isa) {
        int parallel = 0;
        for (int number = 0; number < loops; number++) {
            if (number % 25 == 0)
                parallel += check_random_loop(number, isa, 100000, 4);
            else if (number % 5 == 0)
                check_random_loop(number, isa, 10000, 10);
            else
                CHECK(!check_random_loop(number, isa, 400, number % 25 == 1 ? 250 : 60),
                      "small loop %d used threads", number);
        }
        CHECK(parallel > 0, "no loop used threads");
    }
    return 0;
}
