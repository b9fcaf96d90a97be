/* The steps of a 3x3 convolution by Winograd's F(4x4,3x3); winograd.c schedules them.
 *
 * A patch is 4x4 results and the 6x6 source pixels that they read. Transformed, it has 36 positions, and each
 * position of a batch of patches is one small GEMM with that position of the transformed weight. */
#ifndef WK_KERNELS_ISA_WINOGRAD_STEPS_H
#define WK_KERNELS_ISA_WINOGRAD_STEPS_H

#include "kernels/gemm/isa/panels.h"

enum {
    POSITIONS = 36,
    MOST_PATCHES = 72,
    /* From one position of transformed weights to the next: a slice of a panel, and an odd number of lines.
     */
    WEIGHT_POSITION_FLOATS = 64 * TILE_COLUMNS + WK_LINE_FLOATS,
};

/* With dilation d, an axis falls into d interleaved ones, each cut into patches of its own. */
static inline int64_t axis_patches(const wk_product_axis *axis) {
    int64_t spacing = wk_abs(axis->dilation);
    return spacing * wk_ceil_div(wk_ceil_div(axis->result_size, spacing), 4);
}

/* Along an axis, position 0 serves only a patch's first result and position 5 only its last, so a patch that
 * overhangs the image skips their products. Patches therefore overhang at both ends where they can: this is
 * by how many results at the start. */
static inline int64_t axis_overhang(const wk_product_axis *axis) {
    return (4 * axis_patches(axis) - axis->result_size) / wk_abs(axis->dilation) >= 2;
}

WK_INLINE int position_kind(int position) { return position == 0 ? 0 : position < 5 ? 1 : 2; }

/* Which of a patch's pixels one of its results reads through a tap. */
WK_INLINE int pixel_under_tap(int result, int tap) {
    return (result / 4 + tap / 3) * 6 + result % 4 + tap % 3;
}

static inline weight_block panel_block(const wk_product *product, int64_t slice, int64_t channel,
                                       int64_t column) {
    return (weight_block){0, channel, wk_min(slice, product->channels - channel), column,
                          wk_min(TILE_COLUMNS, product->columns - column)};
}

typedef struct {
    int64_t image, y, x; /* of the first result, which may lie outside */
    /* Its row in the GEMMs of each kind of position: first, inner or last along y, by the same along x. */
    uint8_t slots[3][3];
} patch;

typedef struct {
    int count;
    int rows[3][3]; /* how many patches need each kind of position; they have the lowest slots */
    patch patches[MOST_PATCHES];
} patch_batch;

/* For each patch of a batch, whether the guards have left it to the direct method. */
typedef struct {
    _Alignas(WK_LINE_BYTES) bool is_direct[MOST_PATCHES];
} patch_marks;

typedef struct {
    const wk_product *product;
    const wk_kernel_operands *operands;
    const float *zeros; /* as long as a source pixel */
    int64_t slice;
    /* Transformed sources are [slice][position][slot][channel], weights [position][channel][column] and sums
     * [position][slot][column]. */
    int64_t slot_floats, source_position_floats, sum_position_floats;
} winograd_problem;

#define wk_list_patches WK_PER_ISA(wk_list_patches)
#define wk_weights_suit WK_PER_ISA(wk_weights_suit)
#define wk_patch_suits WK_PER_ISA(wk_patch_suits)
#define wk_transform_sources WK_PER_ISA(wk_transform_sources)
#define wk_transform_weights WK_PER_ISA(wk_transform_weights)
#define wk_multiply_positions WK_PER_ISA(wk_multiply_positions)
#define wk_transform_sums WK_PER_ISA(wk_transform_sums)
#define wk_convolve_marked WK_PER_ISA(wk_convolve_marked)
#define wk_activate_patches WK_PER_ISA(wk_activate_patches)

void wk_list_patches(const wk_product *product, int64_t first, int count, patch_batch *batch);

/* False if a filter in one panel, in BY_CHANNEL order, has a zero, values of one sign or without fractions,
 * or taps that differ widely. */
bool wk_weights_suit(const weight_block *block, const float *panel);

/* Whether the window of each result covers the patch. A result that the image lacks is -1. */
bool wk_patch_suits(const float *const pixels[POSITIONS], int64_t channels, const int64_t results[16]);

/* Transforms patches `first` to `end` of the batch, and sets their marks. */
void wk_transform_sources(const winograd_problem *problem, const patch_batch *batch, int first, int end,
                          float *sources, patch_marks *marks);

/* From one panel, in BY_CHANNEL order, to the six positions of `row`. */
void wk_transform_weights(const weight_block *block, const float *panel, int row, float *weights,
                          prefetcher *ahead);

/* Adds one slice's products to the sums of the six positions of `row`. */
void wk_multiply_positions(const winograd_problem *problem, const patch_batch *batch,
                           const weight_block *block, int row, const float *sources, const float *weights,
                           float *sums, prefetcher *ahead);

/* Stores the unmarked patches' results in the panel at `first`, with all of the epilogue but its activation.
 * Marks those patches whose results are in doubt. */
void wk_transform_sums(const winograd_problem *problem, const patch_batch *batch, int64_t first,
                       const float *sums, patch_marks *marks);

/* Stores the same for the marked patches, by the direct method. `buffer` holds two panels. */
void wk_convolve_marked(const winograd_problem *problem, const patch_batch *batch, int64_t first,
                        const patch_marks *marks, float *buffer);

void wk_activate_patches(const winograd_problem *problem, const patch_batch *batch, int64_t column,
                         int64_t columns);

#endif
