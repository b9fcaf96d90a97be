/* Lists, as tiles of pointers, the source pixels that a range of results reads; no window is ever copied.
 *
 * Results are counted in cells of y.result_step by x.result_step pixels. The pixels at one place in their
 * cells (a phase) all use the same taps, so a strided input gradient multiplies by no inserted zero. */
#ifndef WK_KERNELS_ISA_WINDOWS_H
#define WK_KERNELS_ISA_WINDOWS_H

#include "kernels/gemm/isa/tiles.h"
#include "kernels/gemm/product.h"

static inline int64_t axis_cells(const wk_product_axis *axis) {
    return wk_ceil_div(axis->result_size, axis->result_step);
}

static inline int64_t product_cells(const wk_product *product) {
    return product->images * axis_cells(&product->y) * axis_cells(&product->x);
}

static inline int64_t product_phases(const wk_product *product) {
    return wk_min(product->y.result_step, product->y.result_size) *
           wk_min(product->x.result_step, product->x.result_size);
}

/* Whether a band is a part of one line of results, rather than some whole lines. */
static inline bool has_long_lines(const wk_product *product) { return product->x.result_size >= 512; }

/* How many equal ranges the cells fall into, such that each band lies within one. */
static inline int64_t product_sheets(const wk_product *product) {
    if (!product->few_channels) return 1;
    return product->images * (has_long_lines(product) ? product->y.result_size : 1);
}

typedef struct {
    pixel_tile *tiles;
    int64_t count;
    bool is_padded;    /* false only if no tap reads the zeros */
    int64_t idle_taps; /* of all tiles */
    tile_tap *spare;   /* room for one more tile's taps */
} tile_list;

#define wk_window_bytes WK_PER_ISA(wk_window_bytes)
#define wk_list_windows WK_PER_ISA(wk_list_windows)

/* The scratch that listing up to `cells` cells takes: a whole number of cache lines. */
int64_t wk_window_bytes(const wk_product *product, int64_t cells);

/* `zeros` stands in for padding, and is as long as a source pixel. The cells must lie in one sheet. */
tile_list wk_list_windows(const wk_product *product, const float *source, const float *zeros, int64_t first,
                          int64_t cells, char *scratch);

#endif
