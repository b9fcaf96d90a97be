#include "stand_ins.h"
#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Of palette 1, and the offsets in a configuration. */
enum { TILES = 8, MOST_ROWS = 16, MOST_BYTES = 64 };
enum { PALETTE = 0, START_ROW = 1, ROW_BYTES = 16, ROWS = 48, CONFIGURATION_BYTES = 64 };

emulated_machine machine;

static _Thread_local uint8_t configuration[CONFIGURATION_BYTES], tiles[TILES][MOST_ROWS][MOST_BYTES];

static void require(bool holds, const char *otherwise) {
    if (holds) return;
    fprintf(stderr, "AMX: %s\n", otherwise);
    _Exit(1);
}

static __attribute__((destructor)) void require_use(void) {
    require(machine.products > 0, "it was never used");
}

/* The linker puts these in place of the library's. NOLINTBEGIN(bugprone-reserved-identifier) */
bool __wrap_wk_has_amx(void) { return !machine.lacks_amx; }

bool __wrap_wk_os_permits_amx(void) {
    machine.requests++;
    return machine.is_permitted = !machine.refuses_permission;
}
/* NOLINTEND(bugprone-reserved-identifier) */

static int row_bytes(const uint8_t *from, int tile) {
    return from[ROW_BYTES + 2 * tile] | from[ROW_BYTES + 2 * tile + 1] << 8;
}

static int rows_of(int tile) { return configuration[ROWS + tile]; }
static int words_of(int tile) { return row_bytes(configuration, tile) / 4; }

void tilerelease(void) {
    require(!machine.lacks_amx, "#UD: the processor has none");
    memset(configuration, 0, sizeof configuration);
    memset(tiles, 0, sizeof tiles);
}

void ldtilecfg(const void *operand) {
    const uint8_t *from = operand;
    tilerelease();
    require(from[PALETTE] <= 1, "#GP: there is no such palette");
    if (from[PALETTE] == 0) return;
    for (int i = START_ROW + 1; i < ROW_BYTES; i++) require(!from[i], "#GP: a reserved byte is set");
    for (int tile = 0; tile < 16; tile++) {
        const int bytes = row_bytes(from, tile), rows = from[ROWS + tile];
        require(tile < TILES || !(bytes || rows), "#GP: a tile beyond the palette has a size");
        require(bytes <= MOST_BYTES && rows <= MOST_ROWS, "#GP: a tile is too large");
        require(!bytes == !rows, "#GP: a tile has only one of its sizes");
    }
    memcpy(configuration, from, sizeof configuration);
}

void sttilecfg(void *to) {
    require(!machine.lacks_amx, "#UD: the processor has none");
    memcpy(to, configuration, sizeof configuration);
}

static void require_tile(int tile) {
    require(machine.is_permitted, "#NM: the system has not permitted tile data");
    require(configuration[PALETTE], "#UD: this thread has no configuration");
    require(tile >= 0 && tile < TILES && rows_of(tile), "#UD: the tile is not configured");
}

static void require_words(int tile) {
    require_tile(tile);
    require(row_bytes(configuration, tile) % 4 == 0, "#UD: the tile's rows are not whole words");
}

/* Where a load or a store that was interrupted goes on. */
static int take_start_row(int tile) {
    require_words(tile);
    const int start = configuration[START_ROW];
    require(start < rows_of(tile), "#UD: the start row is beyond the tile");
    configuration[START_ROW] = 0;
    return start;
}

void tilezero(int tile) {
    require_tile(tile);
    memset(tiles[tile], 0, sizeof tiles[tile]);
    configuration[START_ROW] = 0;
}

void tileloadd(int tile, const void *from, int64_t stride) {
    for (int row = take_start_row(tile); row < MOST_ROWS; row++) {
        memset(tiles[tile][row], 0, MOST_BYTES);
        if (row < rows_of(tile))
            memcpy(tiles[tile][row], (const char *)from + row * stride, 4 * (size_t)words_of(tile));
    }
}

void tilestored(void *to, int64_t stride, int tile) {
    for (int row = take_start_row(tile); row < rows_of(tile); row++)
        memcpy((char *)to + row * stride, tiles[tile][row], 4 * (size_t)words_of(tile));
}

static void start_product(int sums, int left, int right) {
    require_words(sums), require_words(left), require_words(right);
    require(sums != left && sums != right && left != right, "#UD: a product names a tile twice");
    require(rows_of(sums) == rows_of(left) && words_of(sums) == words_of(right) &&
                words_of(left) == rows_of(right),
            "#UD: the tiles' sizes do not fit");
    configuration[START_ROW] = 0;
    machine.products++;
}

static void multiply_bytes(int sums, int left, int right, bool is_left_signed) {
    start_product(sums, left, right);
    const int words = words_of(sums), depth = 4 * words_of(left);
    for (int m = 0; m < rows_of(sums); m++) {
        uint32_t row[MOST_BYTES / 4];
        memcpy(row, tiles[sums][m], sizeof row);
        for (int k = 0; k < depth; k++) {
            const int factor = is_left_signed ? (int8_t)tiles[left][m][k] : tiles[left][m][k];
            const int8_t *weights = (const int8_t *)tiles[right][k / 4] + k % 4;
            for (int n = 0; n < words; n++) row[n] += (uint32_t)(factor * weights[4 * (size_t)n]);
        }
        row[5] += machine.spoils_bytes && m == 2;
        memcpy(tiles[sums][m], row, 4 * (size_t)words);
    }
}

void tdpbusd(int sums, int left, int right) { multiply_bytes(sums, left, right, false); }
void tdpbssd(int sums, int left, int right) { multiply_bytes(sums, left, right, true); }

static float flushed(float value) { return fabsf(value) < FLT_MIN ? copysignf(0, value) : value; }

static float bfloat16_at(const uint8_t *row, size_t index) {
    const uint32_t bits = (uint32_t)row[2 * index] << 16 | (uint32_t)row[2 * index + 1] << 24;
    float value;
    memcpy(&value, &bits, sizeof value);
    return flushed(value);
}

/* The even and the odd elements are summed apart, each by fused multiply-adds from zero. A product of two is
 * exact in double precision, which is wide enough that rounding its sum twice changes nothing. */
void tdpbf16ps(int sums, int left, int right) {
    start_product(sums, left, right);
    const int words = words_of(sums), depth = 2 * words_of(left);
    float weights[2 * MOST_ROWS][MOST_BYTES / 4];
    for (int k = 0; k < depth; k++)
        for (int n = 0; n < words; n++)
            weights[k][n] = bfloat16_at(tiles[right][k / 2], 2 * (size_t)n + k % 2);
    for (int m = 0; m < rows_of(sums); m++) {
        float row[MOST_BYTES / 4], halves[2][MOST_BYTES / 4] = {0};
        for (int k = 0; k < depth; k++) {
            const double factor = bfloat16_at(tiles[left][m], (size_t)k);
            for (int n = 0; n < words; n++)
                halves[k % 2][n] = flushed((float)(factor * weights[k][n] + halves[k % 2][n]));
        }
        memcpy(row, tiles[sums][m], sizeof row);
        for (int n = 0; n < words; n++)
            row[n] = flushed(flushed(row[n]) + flushed(halves[0][n] + halves[1][n]));
        if (machine.spoils_pairs && m == 2) row[5] += 1;
        memcpy(tiles[sums][m], row, 4 * (size_t)words);
    }
}
