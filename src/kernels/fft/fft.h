/* Discrete Fourier transforms of any length, in f32 and f64.
 *
 * Each lane of a vector holds a line of its own, so the butterflies shuffle nothing. Where there are too few
 * lines for that, or a vector's worth would leave the cache, a line is folded into a matrix whose columns,
 * and then whose rows, fill the lanes. A length with a large prime factor becomes a convolution of a smooth
 * length (Bluestein's algorithm), and a real line of even length a complex one of half of that. */
#ifndef WK_KERNELS_FFT_H
#define WK_KERNELS_FFT_H

#include "base/arena.h"
#include "base/shape.h"
#include "base/team.h"

enum { WK_LONGEST_FFT = 1 << 26, WK_LARGEST_RADIX = 61, WK_MOST_FFT_PASSES = 32 };

/* In the order of their ops in ops.def. */
typedef enum { WK_FFT_COMPLEX, WK_FFT_FROM_REAL, WK_FFT_TO_REAL } wk_fft_kind;

/* A transform whose length has no prime factor above WK_LARGEST_RADIX. Here and below, a table holds real and
 * imaginary parts in turn, in the transform's dtype, and w is the root of unity for its direction. */
typedef struct {
    int64_t length;
    bool is_inverse;
    uint8_t radices[WK_MOST_FFT_PASSES]; /* ends with 0 */
    const void *roots;                   /* w^k */
} wk_fft_passes;

/* In reals: to the next lane's line, to a line's next point, and from a real part to its imaginary part. */
typedef struct {
    int64_t lane, point, part;
} wk_fft_strides;

typedef struct {
    /* What the caller fills in. `length` is that of the real side, if there is one. `lines` counts the lines,
     * and the maps give the start of each. The `lane` strides are the planner's. */
    wk_dtype dtype;
    wk_fft_kind kind;
    bool is_inverse;
    int64_t length;
    wk_shape lines;
    wk_map operand_lines, result_lines;
    wk_fft_strides operand, result;

    int64_t width;          /* of one more dimension of lines, which the lanes run along */
    int64_t points, padded; /* of the complex transform, and of the smooth one that computes it */
    bool is_folded;
    wk_fft_passes columns, rows; /* unless it is folded, `columns` is the whole */
    const void *twiddles;        /* between the two: the matrix of real parts, then that of imaginary ones */
    const void *halving;         /* for a real line of even length */
    const void *chirp, *filter;  /* for a convolution */
    /* A unit is a vector of lines, or one that is folded. */
    int64_t units_across;
    wk_scratch scratch;
} wk_fft;

void wk_fft_plan(wk_fft *fft, wk_isa isa, wk_arena *arena);

/* The part that is built per instruction set and dtype. */
typedef struct {
    int lanes;
    /* Of `width` lines: at most `lanes`, or 1 if they are folded. */
    void (*transform)(const wk_fft *fft, const void *operand, void *result, int width, void *scratch);
} wk_fft_kernels;

WK_DECLARE_PER_ISA(wk_fft_kernels, wk_fft_f32)
WK_DECLARE_PER_ISA(wk_fft_kernels, wk_fft_f64)

static inline const wk_fft_kernels *wk_fft_kernels_for(wk_dtype dtype, wk_isa isa) {
    return dtype == WK_F32 ? wk_fft_f32(isa) : wk_fft_f64(isa);
}

#endif
