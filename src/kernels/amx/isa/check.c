/* The operands are integers that both bytes and bfloat16 hold, and their sums are exact in float32 in any
 * order. The sizes reach all eight tiles, a short step, and sums that go through memory. */
#include "kernels/amx/isa/unit.h"
#ifdef HAS_AMX
#include "kernels/gemm/isa/pairs.h"
#include "kernels/int8/isa/operands.h"

enum { ROWS = AMX_STRIP + 3, COLUMNS = 2 * AMX_STRIP, DEPTH = 72, RUNS = 7 };

typedef struct {
    float left[ROWS][DEPTH], right[DEPTH][COLUMNS], sums[ROWS][COLUMNS];
} example;

static int byte_at(int64_t row, int64_t column) {
    return (int)(wk_hash((uint64_t)row, (uint64_t)column) >> 56);
}

static bool agrees(const example *given, bool of_bytes) {
    float left[ROWS][DEPTH / 2], right[DEPTH / 2][COLUMNS];
    if (of_bytes) {
        for (int k = 0; k < DEPTH; k++) {
            for (int r = 0; r < ROWS; r++) ((uint8_t *)left[r])[k] = (uint8_t)(int)given->left[r][k];
            for (int c = 0; c < COLUMNS; c++)
                ((int8_t *)&right[k / 4][c])[k % 4] = (int8_t)given->right[k][c];
        }
    } else {
        wk_pair_columns(left[0], DEPTH / 2, &(typed_matrix){given->left, WK_F32, ROWS, DEPTH, DEPTH, 1});
        wk_pair_rows(right[0], (const float *)given->right, DEPTH, COLUMNS);
    }
    const void *sources[ROWS];
    for (int r = 0; r < ROWS; r++) sources[r] = left[r];
    amx_unit unit;
    wk_amx_open(&unit, of_bytes);
    unit.rows = ROWS, unit.strip_count = COLUMNS / AMX_STRIP;
    for (int64_t s = 0; s < unit.strip_count; s++)
        unit.strips[s] =
            (amx_strip){(const char *)right + s * AMX_STEP_BYTES, sizeof right[0], AMX_STEP_BYTES};
    for (int run = 0; run < RUNS; run++) wk_amx_add_run(&unit, sources, 0, 0, of_bytes ? DEPTH : 2 * DEPTH);
    wk_amx_end_sums(&unit);
    wk_amx_close(&unit);
    for (int i = 0; i < ROWS * COLUMNS; i++) {
        const float *sum = &unit.sums[i / COLUMNS][i % COLUMNS];
        int32_t integer;
        memcpy(&integer, sum, sizeof integer);
        if ((of_bytes ? (float)integer : *sum) != RUNS * given->sums[i / COLUMNS][i % COLUMNS]) return false;
    }
    return true;
}

bool wk_amx_passes_check(void) {
    example given;
    for (int k = 0; k < DEPTH; k++) {
        for (int r = 0; r < ROWS; r++) given.left[r][k] = (float)(byte_at(r + 1, k) - SOURCE_BIAS);
        for (int c = 0; c < COLUMNS; c++) given.right[k][c] = (float)(byte_at(ROWS + 1 + k, c) - 128);
    }
    wk_multiply_block((product_block){(float *)given.sums, ROWS, COLUMNS, COLUMNS, false},
                      (left_factor){(const float *)given.left, DEPTH, 1},
                      (right_factor){(const float *)given.right, TILE_COLUMNS, COLUMNS}, DEPTH);
    return agrees(&given, true) && agrees(&given, false);
}

#endif
