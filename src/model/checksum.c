#include "model/checksum.h"
#include "base/team.h"
#include <stdatomic.h>
#include <string.h>

/* Enough lanes to keep the multiplier busy, and pieces that threads can share. */
enum { LANES = 8, BLOCK_BYTES = 8 * LANES, PIECE_BYTES = 1 << 20 };

static uint64_t mix(uint64_t hash, uint64_t word) {
    hash = (hash ^ word) * 0x9e3779b97f4a7c15u;
    return hash ^ (hash >> 29);
}

typedef struct {
    const char *file;
    size_t start, end;
    _Atomic uint64_t sum;
} range;

static inline void mix_block(uint64_t lanes[LANES], const char *block) {
#pragma GCC unroll 8
    for (size_t lane = 0; lane < LANES; lane++) {
        uint64_t word;
        memcpy(&word, block + 8 * lane, 8);
        lanes[lane] = mix(lanes[lane], word);
    }
}

static void add_piece(void *context, int64_t index, int worker) {
    (void)worker;
    range *self = context;
    size_t next = self->start + (size_t)index * PIECE_BYTES;
    size_t end = self->end - next < PIECE_BYTES ? self->end : next + PIECE_BYTES;
    uint64_t lanes[LANES] = {0}, hash = end;
    for (; end - next >= BLOCK_BYTES; next += BLOCK_BYTES) mix_block(lanes, self->file + next);
    char last[BLOCK_BYTES] = {0};
    mix_block(lanes, memcpy(last, self->file + next, end - next));
    for (int lane = 0; lane < LANES; lane++) hash = mix(hash, lanes[lane]);
    self->sum += hash;
}

static void add_ranges(wk_team *team, void *context) {
    for (range *self = context, *end = self + 2; self < end; self++)
        wk_parallel(team, (int64_t)((self->end - self->start + PIECE_BYTES - 1) / PIECE_BYTES), add_piece,
                    self);
}

uint64_t wk_checksum(const void *file, size_t bytes, size_t place, int threads) {
    range ranges[] = {{file, 0, place, 0}, {file, place + 8, bytes, 0}};
    wk_with_team(bytes > 2 * (size_t)PIECE_BYTES ? threads : 1, add_ranges, ranges);
    return ranges[0].sum + ranges[1].sum;
}
