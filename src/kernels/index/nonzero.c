/* A word of the mask without a hit is skipped; the others take no branch that depends on the mask. */
#include "kernels/index/along.h"
#include <string.h>

void wk_find_hits(const wk_along *along, const uint8_t *mask, int64_t *positions) {
    enum { WORD = sizeof(uint64_t) };
    const int64_t length = along->length, wanted = along->result_length;
    int64_t i = 0, found = 0;
    for (; i + WORD <= length && found + WORD <= wanted; i += WORD) {
        uint64_t word;
        memcpy(&word, mask + i, WORD);
        if (!word) continue;
        _Pragma("GCC unroll 8") for (int j = 0; j < WORD; j++) {
            positions[found] = i + j;
            found += mask[i + j] != 0;
        }
    }
    for (; i < length && found < wanted; i++)
        if (mask[i]) positions[found++] = i;
    while (found < wanted) positions[found++] = -1;
}
