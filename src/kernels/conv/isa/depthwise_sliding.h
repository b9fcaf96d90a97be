/* What the kernels for one tile of a depthwise convolution share; depthwise_tiles.h has the layouts.
 *
 * For the usual kernel widths and strides, a tile's pixels and one row of taps stay in registers while the
 * source's pixels slide past, so each is loaded once a row. Borders cost nothing: rows outside the image
 * are left out of a loop, and columns are branched around. Other widths slide a few taps at a time. */
#ifndef WK_KERNELS_ISA_DEPTHWISE_SLIDING_H
#define WK_KERNELS_ISA_DEPTHWISE_SLIDING_H

#include "kernels/conv/depthwise_tiles.h"
#include "kernels/gemm/isa/microkernel.h"
#include "kernels/vec/finish.h"

enum { TILE = WK_DEPTHWISE_TILE, WIDEST = 9, BLOCK_LINES = TILE * LANES / WK_LINE_FLOATS };

/* X(kernel width, horizontal stride) for each geometry that slides. */
#define SLIDING_GEOMETRIES(X) X(3, 1) X(3, 2) X(5, 1) X(5, 2) X(7, 1) X(7, 2) X(9, 1)
/* The same with any other width, as 0, which is taken in parts of these widths. */
#define SLIDING_FUNCTIONS(X) SLIDING_GEOMETRIES(X) X(0, 1) X(0, 2)
#define PART_WIDTHS(X) X(4) X(2) X(1)

typedef struct {
    const wk_depthwise *plan;
    const wk_kernel_operands *operands;
    const float *source; /* the image that the windows slide over */
    float *sums;         /* of the weight's gradient */
    wk_walk rows;
    int64_t source_width;
    int64_t pitch, source_pitch; /* from one of the tile's pixels to the next, and from one of the source's */
    int64_t column;              /* of the tile's first pixel */
    int64_t element;             /* where that pixel starts in its array */
    int first, end;              /* the pixels that lie in the image */
    uintptr_t source_ahead, own_ahead; /* what to prefetch of the source, and of the tile's own array */
    int64_t source_lines;              /* to prefetch with each block; 0 if the images are cached */
} tile;

typedef void tile_function(const tile *at);

/* These tables have an entry for each sliding geometry, two for other widths at strides 1 and 2, and a last
 * one for the rest. */
#define wk_depthwise_forward_tiles WK_PER_ISA(wk_depthwise_forward_tiles)
#define wk_depthwise_input_grad_tiles WK_PER_ISA(wk_depthwise_input_grad_tiles)
#define wk_depthwise_weight_grad_tiles WK_PER_ISA(wk_depthwise_weight_grad_tiles)
extern tile_function *const wk_depthwise_forward_tiles[];
extern tile_function *const wk_depthwise_input_grad_tiles[];
extern tile_function *const wk_depthwise_weight_grad_tiles[];

/* The source columns that a tile's windows span: those from `first` to `end` exist. */
typedef struct {
    const float *start; /* column `first` in the first row */
    int64_t first, end;
} span;

WK_INLINE int64_t block_start(int64_t block, int64_t channels) {
    return wk_max(wk_min(block * LANES, channels - LANES), 0);
}

/* Steps a pointer without letting the compiler see how. It would otherwise keep every multiple of the step,
 * more than there are registers for. */
WK_INLINE const float *advance(const float *pointer, int64_t step) {
    pointer += step;
    __asm__("" : "+r"(pointer));
    return pointer;
}

/* The form of a tile that is known when compiling. A `wide` one lacks at most a pixel, and its windows at
 * most half a window on either side; that spares most of the branches. A `partial` one takes only some of a
 * row's taps, and may lack any of its columns. */
typedef struct {
    int width, stride;
    bool transposed, wide, partial;
} form;

/* How many source columns a transposed window reaches back. */
WK_INLINE int reach(form shape) { return (shape.width - 1) / shape.stride; }

WK_INLINE int span_length(form shape, int pixels) {
    return shape.transposed ? reach(shape) + (pixels - 1) / shape.stride + 1
                            : (pixels - 1) * shape.stride + shape.width;
}

/* The columns of the source that a tile can meet, which lie `pitch` apart. */
typedef struct {
    const float *start; /* the first of them, in the first row */
    int64_t count;
    int64_t origin; /* the one that the first pixel meets through the first tap */
} column_set;

WK_INLINE column_set columns_of(const tile *at, int stride, bool transposed) {
    const int64_t padding = at->plan->horizontal.padding, spacing = at->plan->spacing;
    const int64_t origin = transposed ? (at->column + padding) / stride : at->column * stride - padding;
    const float *row = at->source + at->rows.position * at->source_width * at->plan->source_pixel;
    if (spacing == 1) return (column_set){row, at->source_width, origin};
    const int64_t phase = (origin % spacing + spacing) % spacing;
    return (column_set){row + phase * at->plan->source_pixel,
                        wk_steps_below(at->source_width - phase, spacing), (origin - phase) / spacing};
}

/* For the taps from `tap` on, which is a multiple of the stride. */
WK_INLINE span span_of(const tile *at, column_set all, form shape, int64_t tap) {
    const int64_t origin =
        shape.transposed ? all.origin - tap / shape.stride - reach(shape) : all.origin + tap;
    const int64_t first = wk_max(-origin, 0);
    return (span){all.start + (origin + first) * at->source_pitch, first,
                  wk_min(span_length(shape, at->end), all.count - origin)};
}

WK_INLINE bool is_wide(const tile *at, form shape, span columns) {
    return at->end >= TILE - 1 && columns.first <= shape.width / 2 &&
           columns.end >= span_length(shape, TILE - 1) - shape.width / 2;
}

WK_INLINE bool is_before(int j, span columns, form shape) {
    return (shape.partial || j < (shape.wide ? shape.width / 2 : shape.width - 1)) && j < columns.first;
}

WK_INLINE bool is_after(int j, span columns, form shape) {
    return (!shape.wide || j >= span_length(shape, TILE - 1) - shape.width / 2) && j >= columns.end;
}

WK_INLINE void fetch_lines(uintptr_t address) {
    WK_UNROLL for (int line = 0; line < BLOCK_LINES; line++, address += WK_LINE_BYTES) {
        prefetch_address((intptr_t)address);
    }
}

/* Tiles jump between pixels in a way that no hardware prefetcher follows. So each block asks, in the order of
 * memory, for its share of what later tiles need. */
WK_INLINE void fetch_ahead(const tile *at, int64_t block) {
    if (at->source_lines == 0) return;
    fetch_lines(at->own_ahead + (uintptr_t)(block * BLOCK_LINES * WK_LINE_BYTES));
    for (int64_t line = block * at->source_lines; line < (block + 1) * at->source_lines; line += BLOCK_LINES)
        fetch_lines(at->source_ahead + (uintptr_t)(line * WK_LINE_BYTES));
}

#endif
