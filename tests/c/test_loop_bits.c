/* Results that are fixed to the bit: 16-bit floats, Philox, and sums that float32 alone would lose. */
#include "loop_builder.h"
#include "loop_reference.h"

#define HALVES 65536

static const int64_t dense[] = {1}, same[] = {0};
static loop_builder builder;

static void cast_array(wk_isa isa, wk_dtype from, void *source, wk_dtype to, void *result, int64_t count) {
    start_loop(&builder, (wk_shape){1, {count}}, 0);
    add_store(&builder, add_op(&builder, WK_OP_cast, to, add_load(&builder, from, source, dense), 0, 0),
              result, dense);
    run_loop(&builder, (wk_target){isa, 1});
    for (int64_t i = 0; i < count; i++) {
        scalar value = read_element(from, source, i);
        CHECK(same_scalar(to, read_element(to, result, i), fit(to, value)), "%a from %s to %s on %s",
              value.real, wk_dtype_name(from), wk_dtype_name(to), wk_isa_name(isa));
    }
}

/* Every value widens exactly. Every tie between two neighbours, and the floats beside it, round rightly. */
static void check_halves(wk_isa isa, wk_dtype dtype) {
    static uint16_t halves[3 * HALVES];
    static float widened[HALVES], ties[3 * HALVES];
    for (int i = 0; i < HALVES; i++) halves[i] = (uint16_t)i;
    cast_array(isa, dtype, halves, WK_F32, widened, HALVES);
    for (int i = 0; i < HALVES; i++) {
        bool is_top = i + 1 == HALVES || isinf(widened[i + 1]);
        double gap = is_top ? (double)widened[i] - widened[i - 1] : (double)widened[i + 1] - widened[i];
        ties[3 * i] = (float)(widened[i] + gap / 2);
        ties[3 * i + 1] = nextafterf(ties[3 * i], 0);
        ties[3 * i + 2] = nextafterf(ties[3 * i], 2 * ties[3 * i]);
    }
    cast_array(isa, WK_F32, ties, dtype, halves, 3 * HALVES);
}

/* The known answers of the Random123 library: counter, key, then the block. */
static void check_philox_reference(void) {
    static const uint32_t answers[][10] = {
        {0, 0, 0, 0, 0, 0, 0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8},
        {~0u, ~0u, ~0u, ~0u, ~0u, ~0u, 0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd},
        {0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344, 0xa4093822, 0x299f31d0, 0xd16cfe09, 0x94fdcceb,
         0x5001e420, 0x24126ea1},
    };
    for (int i = 0; i < WK_COUNT_OF(answers); i++) {
        uint32_t words[4];
        memcpy(words, answers[i], sizeof words);
        reference_philox_block(words, answers[i][4], answers[i][5]);
        CHECK(memcmp(words, &answers[i][6], sizeof words) == 0, "answer %d", i);
    }
}

static void check_philox(wk_isa isa, uint64_t seed, uint64_t first, int64_t step, int64_t count) {
    int32_t *words = malloc(sizeof *words * (size_t)count);
    start_loop(&builder, (wk_shape){1, {count}}, 0);
    int access = add_access(&builder, WK_I64, NULL, &step);
    int counter =
        add_instruction(&builder, (wk_instruction){WK_OP_iota, WK_I64, {0}, access, (int64_t)first});
    add_store(&builder,
              add_op(&builder, WK_OP_philox, WK_I32, add_load(&builder, WK_I64, &seed, same), counter, 0),
              words, dense);
    run_loop(&builder, (wk_target){isa, 1});
    for (int64_t i = 0; i < count; i++)
        CHECK(words[i] == reference_philox(seed, first + (uint64_t)(i * step)), "word %lld after %llx on %s",
              (long long)i, (unsigned long long)first, wk_isa_name(isa));
    free(words);
}

static void check_philox_streams(wk_isa isa) {
    static const uint64_t firsts[] = {0, 1, 2, 3, (1ull << 34) - 50, INT64_MAX - 50, UINT64_MAX - 50};
    for (int i = 0; i < WK_COUNT_OF(firsts); i++) {
        for (int64_t count = 1; count < 6000; count = 3 * count + 1) {
            check_philox(isa, i ? random_word() : 0, firsts[i], 1, count);
            check_philox(isa, random_word(), firsts[i], random_between(-3, 7), count);
        }
    }
}

/* Batch norm's statistics, of values whose squares float32 cannot add up; the mask is over {2, 1500, 40}. */
static void check_statistics(wk_target target, unsigned reduced) {
    enum { COUNT = 2 * 1500 * 40 };
    static float values[COUNT];
    static double sums[COUNT], squares[COUNT], expected[2][COUNT];
    wk_shape shape = {3, {2, 1500, 40}}, kept = shape;
    for (int d = 0; d < 3; d++) kept.sizes[d] = reduced >> d & 1 ? 1 : shape.sizes[d];
    wk_map in = wk_map_row_major(&shape), out = wk_map_broadcast(&shape, &kept);
    memset(expected, 0, sizeof expected);
    for (int i = 0; i < COUNT; i++) {
        values[i] = (float)random_between(9000, 9999);
        int64_t at = i / 60000 * out.strides[0] + i / 40 % 1500 * out.strides[1] + i % 40 * out.strides[2];
        expected[0][at] += values[i];
        expected[1][at] += (double)values[i] * values[i];
    }
    start_loop(&builder, shape, reduced);
    int x = add_load(&builder, WK_F32, values, in.strides);
    add_write(&builder, WK_OP_sum, WK_F64, x, 0, sums, out.strides);
    add_write(&builder, WK_OP_dot, WK_F64, x, x, squares, out.strides);
    CHECK(run_loop(&builder, target).parallel, "mask %u stayed on one thread", reduced);
    for (int64_t i = 0, count = wk_shape_count(&kept); i < count; i++)
        CHECK(sums[i] == expected[0][i] && squares[i] == expected[1][i], "mask %u on %s", reduced,
              wk_isa_name(target.isa));
}

int main(void) {
    check_philox_reference();
    FOR_EACH_ISA(isa) {
        check_halves(isa, WK_F16);
        check_halves(isa, WK_BF16);
        check_philox_streams(isa);
        for (unsigned reduced = 0; reduced < 8; reduced++) check_statistics((wk_target){isa, 2}, reduced);
    }
    return 0;
}
