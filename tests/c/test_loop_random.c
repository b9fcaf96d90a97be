/* Seeded random loops against the scalar reference: any shape, strides, dtypes, stores and reductions. */
#include "random_loop.h"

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
            } else if (now->op == WK_OP_gather) {
                int64_t position = values[now->operands[0]].integer;
                values[i] = read_element(now->dtype, arrays[now->access].initial,
                                         position < 0 ? now->immediate : wk_min(position, now->immediate));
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

/* Runs from the arrays' initial contents; `digest` sums up all memory afterwards. */
static loop_outcome run_afresh(wk_target target, uint64_t *digest) {
    reset_arrays();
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
