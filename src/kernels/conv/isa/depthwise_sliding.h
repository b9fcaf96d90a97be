/* What the kernels for one tile of a depthwise convolution share; depthwise_tiles.h has the layouts.
 *
 * For the usual kernel widths and strides, a tile's pixels and one row of taps stay in registers while the
 * source's pixels slide past, so each is loaded once a row. Borders cost nothing: rows outside the image
 * are left out of a loop, and columns are branched around. */
#ifndef WK_KERNELS_ISA_DEPTHWISE_SLIDING_H
#define WK_KERNELS_ISA_DEPTHWISE_SLIDING_H

#include "kernels/conv/depthwise_tiles.h"
#include "kernels/gemm/isa/microkernel.h"
#include "kernels/vec/finish.h"

enum { TILE = WK_DEPTHWISE_TILE, WIDEST = 7, BLOCK_LINES = TILE * LANES / WK_LINE_FLOATS };

/* X(kernel width, horizontal stride) for each geometry that slides. */
#define SLIDING_GEOMETRIES(X) X(3, 1) X(3, 2) X(5, 1) X(5, 2) X(7, 1) X(7, 2)

typedef struct {
    const wk_depthwise *plan;
    const wk_kernel_operands *operands;
    const float *source; /* the image that the windows slide over */
    float *sums;         /* of the weight's gradient */
    wk_walk rows;
    int64_t source_width;
    int64_t column;                    /* of the tile's first pixel */
    int64_t element;                   /* where that pixel starts in its array */
    int first, end;                    /* the pixels that lie in the image */
    uintptr_t source_ahead, own_ahead; /* what to prefetch of the source, and of the tile's own array */
    int64_t source_lines;              /* to prefetch with each block; 0 if the images are cached */
} tile;

typedef void tile_function(const tile *at);

/* These tables have an entry for each sliding geometry, and a last one for all others. */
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
 * most half a window on either side; that spares most of the branches. */
typedef struct {
    int width, stride;
    bool transposed, wide;
} form;

/* How many source columns a transposed window reaches back. */
WK_INLINE int reach(form shape) { return (shape.width - 1) / shape.stride; }

WK_INLINE int span_length(form shape, int pixels) {
    return shape.transposed ? reach(shape) + (pixels - 1) / shape.stride + 1
                            : (pixels - 1) * shape.stride + shape.width;
}

WK_INLINE span span_of(const tile *at, form shape) {
    int64_t padding = at->plan->horizontal.padding;
    int64_t origin = shape.transposed ? (at->column + padding) / shape.stride - reach(shape)
                                      : at->column * shape.stride - padding;
    int64_t first = wk_max(-origin, 0), pixel = at->rows.position * at->source_width + origin + first;
    return (span){at->source + pixel * at->plan->channels, first,
                  wk_min(span_length(shape, at->end), at->source_width - origin)};
}

WK_INLINE bool is_wide(const tile *at, form shape, span columns) {
    return at->end >= TILE - 1 && columns.first <= shape.width / 2 &&
           columns.end >= span_length(shape, TILE - 1) - shape.width / 2;
}

WK_INLINE bool is_before(int j, span columns, form shape) {
    return j < (shape.wide ? shape.width / 2 : shape.width - 1) && j < columns.first;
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
