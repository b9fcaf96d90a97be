/* Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011). The key is the seed's low and high word; the counter
 * block is the block number's two words and two zeros. */
#ifndef WK_KERNELS_VEC_PHILOX_H
#define WK_KERNELS_VEC_PHILOX_H

#include "base/numbers.h"
#include "kernels/vec/vec_wide.h"

#define ROUNDS 10
/* Vectors of blocks in flight, to hide the multiplier's latency. */
#define WAYS 3
#define BATCH (WAYS * WIDE_LANES)

WK_INLINE qvec lane_numbers(void) {
    qvec numbers;
    WK_UNROLL for (int i = 0; i < WIDE_LANES; i++) numbers[i] = (uint64_t)i;
    return numbers;
}

/* One block in each lane. A word is the low half of its lane; the high half holds anything. */
typedef struct {
    qvec words[4];
} blocks;

/* Rounds are the outer loop so that the ways share their keys and overlap. */
WK_INLINE void philox_blocks(blocks *states, int ways, qvec seeds) {
    qvec first_key = seeds, second_key = seeds >> 32;
    WK_UNROLL for (int round = 0; round < ROUNDS; round++) {
        WK_UNROLL for (int way = 0; way < ways; way++) {
            const qvec *words = states[way].words;
            qvec first = qvec_multiply(words[0], (qvec){0} + 0xd2511f53),
                 second = qvec_multiply(words[2], (qvec){0} + 0xcd9e8d57);
            states[way] = (blocks){{second >> 32 ^ (words[1] ^ first_key), second,
                                    first >> 32 ^ (words[3] ^ second_key), first}};
        }
        first_key += 0x9e3779b9;
        second_key += 0xbb67ae85;
    }
}

WK_INLINE blocks numbered_blocks(qvec numbers) { return (blocks){{numbers, numbers >> 32}}; }

WK_INLINE void store_blocks(uint32_t *to, blocks state) {
    qvec front = (state.words[0] & UINT32_MAX) | state.words[1] << 32,
         back = (state.words[2] & UINT32_MAX) | state.words[3] << 32;
    qvec low = {0}, high = {0};
    WK_UNROLL for (int i = 0; i < WIDE_LANES; i++) {
        low[i] = (i % 2 ? back : front)[i / 2];
        high[i] = (i % 2 ? back : front)[(WIDE_LANES + i) / 2];
    }
    memcpy(to, &low, sizeof low);
    memcpy(to + LANES, &high, sizeof high);
}

/* Words first .. first + count - 1 of one seed's stream: every word of a block is used. */
static inline void philox_run(uint32_t *result, uint64_t seed, uint64_t first, int64_t count) {
    qvec numbers = lane_numbers() + (first >> 2);
    uint32_t edge[4 * BATCH] = {0};
    for (int64_t start = -(int64_t)(first & 3); start < count; start += 4 * BATCH, numbers += BATCH) {
        int64_t low = wk_max(start, 0), high = wk_min(start + 4 * BATCH, count);
        uint32_t *to = high - low == 4 * BATCH ? result + start : edge;
        blocks states[WAYS];
        WK_UNROLL for (int way = 0; way < WAYS; way++) states[way] =
            numbered_blocks(numbers + (uint64_t)way * WIDE_LANES);
        philox_blocks(states, WAYS, (qvec){0} + seed);
        WK_UNROLL for (int way = 0; way < WAYS; way++) store_blocks(to + way * 4 * WIDE_LANES, states[way]);
        if (to == edge) memcpy(result + low, edge + (low - start), sizeof *result * (size_t)(high - low));
    }
}

#endif
