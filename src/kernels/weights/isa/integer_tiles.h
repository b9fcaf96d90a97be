/* The sums of some rows of a rounded source over some strips of a quantized weight. A run's products are
 * summed exactly, as integers, and the runs' sums are scaled and added in order. */
#ifndef WK_KERNELS_WEIGHTS_INTEGER_TILES_H
#define WK_KERNELS_WEIGHTS_INTEGER_TILES_H

#include "kernels/weights/isa/sources.h"

enum {
    /* Of a tile, which holds each sum as an integer. One that need not unpack has registers for more. */
    PACKED_ROWS = STRIP_VECTORS == 1 ? 8 : 4,
    MOST_ROWS = STRIP_VECTORS == 1 ? 12
    : STRIP_VECTORS == 2           ? 5
                                   : 4,
    MOST_SUMS = MOST_ROWS * STRIP_VECTORS,
/* Strips that a single row reads side by side, since memory delivers more to several streams. */
#ifdef WK_BUILD_PORTABLE
    STREAMS = 1,
#else
    STREAMS = STRIP_VECTORS == 1 ? 4 : 3,
#endif
    AHEAD_BYTES = 1024, /* in each stream */
};

/* A run of a strip with a byte for each weight, and floats for its scale and its second scale or minimum. */
typedef struct {
    uvec quads[QUADS][STRIP_VECTORS];
    vec scales[2][STRIP_VECTORS];
} unpacked_run;

typedef struct {
    const source_run *source; /* [run][row] */
    int64_t runs, pitch;
    bool has_dot;
    const char *strip;
    const unpacked_run *unpacked; /* NULL, or the same strip */
    int64_t apart;                /* for one row: 0, or the bytes between its STREAMS strips */
    intptr_t ahead;               /* for several: what to fetch, which moves by `pace` for each line read */
    int64_t pace;
    vec *sums; /* [row or strip][vector], without the factor of a format that is scaled by column */
} integer_tile;

typedef struct {
    /* Multiplies as many of the rows as one tile holds, and returns their number. */
    int (*multiply)(int64_t rows, integer_tile *tile);
    void (*unpack)(const char *strip, int64_t runs, unpacked_run *to);
} tile_kernel;

#define wk_integer_tiles WK_PER_ISA(wk_integer_tiles)
extern const tile_kernel wk_integer_tiles[WK_FORMAT_COUNT];

/* Whether unpacking saves its tiles any work. */
static inline bool is_packed(wk_format format) { return wk_formats[format].bits < 8; }

#endif
