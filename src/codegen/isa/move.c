/* Copies between tiles of any strides. Elements are moved as bits. */
#include "base/numbers.h"
#include "codegen/primitives.h"
#include "kernels/vec_wide.h"

#define VECTOR_BYTES ((int64_t)sizeof(vec))
/* From here on the C library's copy repays its call. */
#define LONG_COPY 1024

typedef struct {
    char *to;
    const char *from;
    wk_pitch to_pitch, from_pitch;
    wk_extent extent;
} transfer;

/* Both need at least one vector; the last vector overlaps the one before. */
WK_INLINE void copy_run(char *to, const char *from, int64_t bytes) {
    if (bytes >= LONG_COPY) {
        memcpy(to, from, (size_t)bytes);
        return;
    }
    for (int64_t i = 0; i < bytes - VECTOR_BYTES; i += VECTOR_BYTES) memcpy(to + i, from + i, sizeof(vec));
    memcpy(to + bytes - VECTOR_BYTES, from + bytes - VECTOR_BYTES, sizeof(vec));
}

WK_INLINE void fill_run(char *to, const char *element, int size, int64_t bytes) {
    uint64_t word = 0;
    memcpy(&word, element, (size_t)size);
    uint32_t repeated = (uint32_t)word * (size == 1 ? 0x01010101u : size == 2 ? 0x00010001u : 1);
    uvec pattern = size == 8 ? (uvec)((qvec){0} + word) : (uvec){0} + repeated;
    for (int64_t i = 0; i < bytes - VECTOR_BYTES; i += VECTOR_BYTES) memcpy(to + i, &pattern, sizeof pattern);
    memcpy(to + bytes - VECTOR_BYTES, &pattern, sizeof pattern);
}

WK_INLINE transfer turned(transfer t) {
    return (transfer){t.to,
                      t.from,
                      {t.to_pitch.column, t.to_pitch.row},
                      {t.from_pitch.column, t.from_pitch.row},
                      {t.extent.columns, t.extent.rows}};
}

WK_INLINE void move_elements(transfer t, int size) {
    if (t.extent.columns < wk_min(t.extent.rows, 8)) t = turned(t);
    for (int64_t row = 0; row < t.extent.rows; row++) {
        char *to = t.to + row * t.to_pitch.row * size;
        const char *from = t.from + row * t.from_pitch.row * size;
        _Pragma("GCC unroll 4") for (int64_t i = 0; i < t.extent.columns; i++)
            memcpy(to + i * t.to_pitch.column * size, from + i * t.from_pitch.column * size, (size_t)size);
    }
}

WK_INLINE void move_runs(transfer t, int size) {
    int64_t bytes = t.extent.columns * size;
    for (int64_t row = 0; row < t.extent.rows; row++) {
        char *to = t.to + row * t.to_pitch.row * size;
        const char *from = t.from + row * t.from_pitch.row * size;
        if (t.from_pitch.column)
            copy_run(to, from, bytes);
        else
            fill_run(to, from, size, bytes);
    }
}

WK_INLINE void transpose_block(float *to, int64_t to_step, const float *from, int64_t from_step) {
    vec block[LANES];
    WK_UNROLL for (int i = 0; i < LANES; i++) block[i] = vec_load(from + i * from_step);
    vec_transpose(block);
    WK_UNROLL for (int i = 0; i < LANES; i++) vec_store(to + i * to_step, block[i]);
}

/* The source is contiguous down the columns and the destination along the rows, and both have a whole block.
 * The last block of a row or column overlaps the one before. */
static void transpose(const transfer *t) {
    int64_t rows = t->extent.rows, columns = t->extent.columns, to_step = t->to_pitch.row,
            from_step = t->from_pitch.column;
    for (int64_t next_column = 0; next_column < columns; next_column += LANES) {
        int64_t column = wk_min(next_column, columns - LANES);
        for (int64_t next_row = 0; next_row < rows; next_row += LANES) {
            int64_t row = wk_min(next_row, rows - LANES);
            transpose_block((float *)t->to + row * to_step + column, to_step,
                            (const float *)t->from + column * from_step + row, from_step);
        }
    }
}

WK_INLINE void move(transfer t, int size) {
    if (t.extent.rows > 1 && (t.extent.columns == 1 || (t.to_pitch.column != 1 && t.to_pitch.row == 1)))
        t = turned(t);
    bool writes_runs = t.to_pitch.column == 1 && t.extent.columns * size >= VECTOR_BYTES;
    if (writes_runs && (t.from_pitch.column == 0 || t.from_pitch.column == 1))
        move_runs(t, size);
    else if (writes_runs && size == 4 && t.from_pitch.row == 1 && t.extent.rows >= LANES)
        transpose(&t);
    else
        move_elements(t, size);
}

#define MOVE(size)                                                                                           \
    static void move_##size(void *to, wk_pitch to_pitch, const void *from, wk_pitch from_pitch,              \
                            wk_extent extent) {                                                              \
        move((transfer){to, from, to_pitch, from_pitch, extent}, size);                                      \
    }

MOVE(1)
MOVE(2)
MOVE(4)
MOVE(8)

const wk_move_table WK_PER_ISA(wk_moves) = {{[1] = move_1, [2] = move_2, [4] = move_4, [8] = move_8}};
