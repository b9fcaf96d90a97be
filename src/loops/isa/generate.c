/* Values made from counters: iota, and random words. */
#include "kernels/math/vec_philox.h"
#include "loops/primitives.h"

WK_INLINE qvec qvec_load(const void *from) {
    qvec value;
    memcpy(&value, from, sizeof value);
    return value;
}

/* Also false if they wrap, since block numbers would not. */
static bool are_consecutive(const uint64_t *counters, int64_t count) {
    qvec expected = lane_numbers() + counters[0], differences = {0};
    int64_t i = 0;
    for (; i + WIDE_LANES <= count; i += WIDE_LANES, expected += WIDE_LANES)
        differences |= qvec_load(counters + i) ^ expected;
    uint64_t difference = counters[count - 1] < counters[0];
    for (; i < count; i++) difference |= counters[i] ^ (counters[0] + (uint64_t)i);
    WK_UNROLL for (int lane = 0; lane < WIDE_LANES; lane++) difference |= differences[lane];
    return !difference;
}

/* How many counters count up from the first. */
static int64_t run_length(const uint64_t *counters, int64_t count) {
    int64_t length = 1;
    while (length < count && counters[length] && counters[length] == counters[0] + (uint64_t)length) length++;
    return length;
}

/* A tile of a transposed tensor has a run of counters for each of its rows. Returns whether that was so. */
static bool draw_by_runs(uint32_t *result, uint64_t seed, const uint64_t *counters, int64_t count) {
    enum { SHORTEST_RUN = 16 };
    const int64_t length = are_consecutive(counters, count) ? count : run_length(counters, count);
    if (length < count && (length < SHORTEST_RUN || count % length)) return false;
    for (int64_t i = length; i < count; i += length)
        if (!are_consecutive(counters + i, length)) return false;
    for (int64_t i = 0; i < count; i += length) philox_run(result + i, seed, counters[i], length);
    return true;
}

static void philox(void *result, const void *const operands[3], unsigned scalars, int64_t count) {
    const uint64_t *seeds = operands[0], *counters = operands[1];
    if (scalars == 1 && draw_by_runs(result, seeds[0], counters, count)) return;
    for (int64_t i = 0; i < count; i += WIDE_LANES) {
        qvec counter = qvec_load(counters + (i & wk_index_mask(scalars, 1)));
        uint32_t words[4 * WIDE_LANES];
        blocks state = numbered_blocks(counter >> 2);
        philox_blocks(&state, 1, qvec_load(seeds + (i & wk_index_mask(scalars, 0))));
        store_blocks(words, state);
        WK_UNROLL for (int lane = 0; lane < WIDE_LANES; lane++)((uint32_t *)result)[i + lane] =
            words[4 * lane + (counter[lane] & 3)];
    }
}

static void iota(void *result, uint64_t first, wk_pitch pitch, wk_extent extent) {
    uint64_t *to = result, step = (uint64_t)pitch.column;
    qvec ramp = lane_numbers() * step;
    for (int64_t row = 0; row < extent.rows; row++, to += extent.columns, first += (uint64_t)pitch.row) {
        int64_t i = 0;
        for (qvec values = ramp + first; i + WIDE_LANES <= extent.columns;
             i += WIDE_LANES, values += step * WIDE_LANES)
            memcpy(to + i, &values, sizeof values);
        for (; i < extent.columns; i++) to[i] = first + (uint64_t)i * step;
    }
}

const wk_generator_table WK_PER_ISA(wk_generators) = {philox, iota};
