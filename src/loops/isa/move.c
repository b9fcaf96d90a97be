/* Copies between tiles of any strides. Elements are moved as bits. */
#include "base/numbers.h"
#include "kernels/vec/vec_wide.h"
#include "loops/isa/elementwise.h"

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

/* The part of a transfer of 32-bit elements from `row` and `column` on. */
static void move_rest(transfer t, int64_t row, int64_t column) {
    if (row == t.extent.rows || column == t.extent.columns) return;
    t.to += (row * t.to_pitch.row + column * t.to_pitch.column) * (int64_t)sizeof(float);
    t.from += (row * t.from_pitch.row + column * t.from_pitch.column) * (int64_t)sizeof(float);
    t.extent = (wk_extent){t.extent.rows - row, t.extent.columns - column};
    move_elements(t, sizeof(float));
}

/* How much of `size` whole blocks cover. The last may overlap the one before, unless it would add little. */
static int64_t covered(int64_t size) { return size % LANES > LANES / 4 ? size : size - size % LANES; }

static void transpose_blocks(transfer t) {
    int64_t rows = covered(t.extent.rows), columns = covered(t.extent.columns);
    int64_t to_step = t.to_pitch.row, from_step = t.from_pitch.column;
    /* The side with the longer steps is walked along its runs: its cache lines compete for few sets. */
    bool follows_source = wk_abs(from_step) >= wk_abs(to_step);
    int64_t outers = follows_source ? columns : rows, inners = follows_source ? rows : columns;
    for (int64_t next_outer = 0; next_outer < outers; next_outer += LANES) {
        int64_t outer = wk_min(next_outer, outers - LANES);
        for (int64_t next_inner = 0; next_inner < inners; next_inner += LANES) {
            int64_t inner = wk_min(next_inner, inners - LANES);
            int64_t row = follows_source ? inner : outer, column = follows_source ? outer : inner;
            transpose_block((float *)t.to + row * to_step + column, to_step,
                            (const float *)t.from + column * from_step + row, from_step);
        }
    }
    move_rest(t, 0, columns);
    t.extent.columns = columns;
    move_rest(t, rows, 0);
}

/* From a few planes to pixels of as many channels, and back. With that number known, the compiler finds the
 * shuffles. Both return how many pixels they moved. */
WK_INLINE int64_t interleave(U32 *to, const U32 *from, int64_t plane, int64_t pixels, int channels) {
    int64_t start = 0;
    for (; start + WK_GRANULE <= pixels; start += WK_GRANULE) {
        WK_INDEPENDENT for (int i = 0; i < WK_GRANULE; i++) {
            WK_UNROLL for (int c = 0; c < channels; c++) to[(start + i) * channels + c] =
                from[c * plane + start + i];
        }
    }
    return start;
}

WK_INLINE int64_t separate(U32 *to, const U32 *from, int64_t plane, int64_t pixels, int channels) {
    int64_t start = 0;
    for (; start + WK_GRANULE <= pixels; start += WK_GRANULE) {
        WK_INDEPENDENT for (int i = 0; i < WK_GRANULE; i++) {
            WK_UNROLL for (int c = 0; c < channels; c++) to[c * plane + start + i] =
                from[(start + i) * channels + c];
        }
    }
    return start;
}

WK_INLINE bool move_channels(transfer t, int channels) {
    U32 *to = (U32 *)t.to;
    const U32 *from = (const U32 *)t.from;
    if (t.extent.columns == channels && t.to_pitch.row == channels)
        move_rest(t, interleave(to, from, t.from_pitch.column, t.extent.rows, channels), 0);
    else if (t.extent.rows == channels && t.from_pitch.column == channels)
        move_rest(t, 0, separate(to, from, t.to_pitch.row, t.extent.columns, channels));
    else
        return false;
    return true;
}

/* 32-bit elements, contiguous down the columns of the source and along the rows of the destination. */
static void transpose(transfer t) {
    if (t.extent.rows >= LANES && t.extent.columns >= LANES)
        transpose_blocks(t);
    else if (!move_channels(t, 3) && !move_channels(t, 2) && !move_channels(t, 4))
        move_rest(t, 0, 0);
}

/* A transposition of other sizes, a strip of columns at a time: no more runs are open than a cache has ways.
 */
WK_INLINE void transpose_strips(transfer t, int size) {
    enum { STRIP = 8 };
    if (wk_abs(t.to_pitch.row) > wk_abs(t.from_pitch.column)) t = turned(t);
    const int64_t to_step = t.to_pitch.column * size, from_step = t.from_pitch.column * size;
    for (; t.extent.columns >= STRIP;
         t.extent.columns -= STRIP, t.to += STRIP * to_step, t.from += STRIP * from_step) {
        for (int64_t row = 0; row < t.extent.rows; row++) {
            char *to = t.to + row * t.to_pitch.row * size;
            const char *from = t.from + row * t.from_pitch.row * size;
            WK_UNROLL for (int i = 0; i < STRIP; i++)
                memcpy(to + i * to_step, from + i * from_step, (size_t)size);
        }
    }
    move_elements(t, size);
}

/* With constant steps the compiler reverses whole vectors. */
#define REVERSE(Type)                                                                                        \
    for (int64_t row = 0; row < t.extent.rows; row++) {                                                      \
        typedef Type element;                                                                                \
        element *to = (element *)t.to + row * t.to_pitch.row;                                                \
        const element *from = (const element *)t.from + row * t.from_pitch.row;                              \
        for (int64_t next = 0; next < t.extent.columns; next += WK_GRANULE) {                                \
            int64_t start = wk_min(next, t.extent.columns - WK_GRANULE);                                     \
            WK_INDEPENDENT for (int64_t i = 0; i < WK_GRANULE; i++) to[start + i] = from[-start - i];        \
        }                                                                                                    \
    }

WK_INLINE void reverse_runs(transfer t, int size) {
    if (size == 1) REVERSE(U8)
    if (size == 2) REVERSE(U16)
    if (size == 4) REVERSE(U32)
    if (size == 8) REVERSE(U64)
}

WK_INLINE void move(transfer t, int size) {
    if (t.extent.rows > 1 && (t.extent.columns == 1 || (t.to_pitch.column != 1 && t.to_pitch.row == 1)))
        t = turned(t);
    bool writes_runs = t.to_pitch.column == 1 && t.extent.columns * size >= VECTOR_BYTES;
    if (writes_runs && (t.from_pitch.column == 0 || t.from_pitch.column == 1))
        move_runs(t, size);
    else if (writes_runs && t.from_pitch.column == -1 && t.extent.columns >= WK_GRANULE)
        reverse_runs(t, size);
    else if (t.to_pitch.column != 1 || t.from_pitch.row != 1 || t.from_pitch.column == 1)
        move_elements(t, size);
    else if (size == 4)
        transpose(t);
    else
        transpose_strips(t, size);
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
