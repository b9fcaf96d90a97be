/* Chooses a transform's algorithm and its lanes, and fills its tables, which are computed in f64. */
#include "base/dtype.h"
#include "base/numbers.h"
#include "kernels/fft/fft.h"
#include <math.h>

/* In points. A shorter line is no matrix worth the name; two vectors of longer ones overflow the cache. */
enum { SHORTEST_FOLDED = 128, LONGEST_UNFOLDED = 4096 };

typedef struct {
    double re, im;
} number;

/* exp(-2 pi i k / n), or its conjugate. Whole quarter turns are exact. */
static number root(int64_t k, int64_t n, bool is_inverse) {
    const double quarter_turn = 1.57079632679489661923;
    int64_t quarters = (4 * k + n / 2) / n;
    double angle = quarter_turn * (double)(4 * k - quarters * n) / (double)n;
    number w = {cos(angle), sin(angle)};
    for (int64_t i = 0; i < quarters % 4; i++) w = (number){-w.im, w.re};
    return (number){w.re, is_inverse ? w.im : -w.im};
}

static void *new_table(const wk_fft *fft, int64_t count, wk_arena *arena) {
    return wk_arena_alloc(arena, 2 * (size_t)count * (size_t)wk_dtype_size(fft->dtype));
}

static void put_parts(const wk_fft *fft, void *table, int64_t re, int64_t im, number value) {
    if (fft->dtype == WK_F32)
        ((float *)table)[re] = (float)value.re, ((float *)table)[im] = (float)value.im;
    else
        ((double *)table)[re] = value.re, ((double *)table)[im] = value.im;
}

static void put(const wk_fft *fft, void *table, int64_t index, number value) {
    put_parts(fft, table, 2 * index, 2 * index + 1, value);
}

static bool has_no_factor_above(int64_t n, int largest) {
    for (int factor = 2; factor <= largest && n > 1; factor++)
        while (n % factor == 0) n /= factor;
    return n == 1;
}

static int next_radix(int64_t n) {
    int radix = n % 8 == 0 && n % 32 != 16 ? 8 : n % 4 == 0 ? 4 : 2;
    while (n % radix) radix++;
    return radix;
}

static wk_fft_passes plan_passes(const wk_fft *fft, int64_t length, wk_arena *arena) {
    void *roots = new_table(fft, length, arena);
    wk_fft_passes passes = {length, fft->is_inverse, {0}, roots};
    for (int64_t k = 0; k < length; k++) put(fft, roots, k, root(k, length, fft->is_inverse));
    for (uint8_t *radix = passes.radices; length > 1; length /= *radix++)
        *radix = (uint8_t)next_radix(length);
    return passes;
}

static void plan_matrix(wk_fft *fft, int lanes, wk_arena *arena) {
    int64_t height = (int64_t)sqrt((double)fft->padded);
    while (fft->padded % height) height--;
    const int64_t width = fft->padded / height;
    fft->columns = plan_passes(fft, height, arena);
    fft->rows = plan_passes(fft, width, arena);
    void *twiddles = new_table(fft, fft->padded + lanes, arena); /* the last vector reads past the end */
    for (int64_t i = 0; i < fft->padded; i++)
        put_parts(fft, twiddles, i, fft->padded + i,
                  root(i / width * (i % width), fft->padded, fft->is_inverse));
    fft->twiddles = twiddles;
}

static void plan_halving(wk_fft *fft, wk_arena *arena) {
    void *halving = new_table(fft, fft->points / 2 + 1, arena);
    const double turn = fft->is_inverse ? 1 : -0.5; /* times i */
    for (int64_t k = 0; 2 * k <= fft->points; k++) {
        number w = root(k, fft->length, fft->is_inverse);
        put(fft, halving, k, (number){-turn * w.im, turn * w.re});
    }
    fft->halving = halving;
}

/* The plain algorithm in f64, as the filter's errors would add to those of every transform. `roots` are those
 * of the length n * step, which has no prime factor above 5. */
static void transform_exactly(const number *from, number *to, int64_t n, int64_t step, const number *roots) {
    if (n == 1) {
        *to = *from;
        return;
    }
    const int64_t radix = n % 2 == 0 ? 2 : n % 3 == 0 ? 3 : 5, rest = n / radix;
    for (int64_t j = 0; j < radix; j++)
        transform_exactly(from + j * step, to + j * rest, rest, step * radix, roots);
    for (int64_t k = 0; k < rest; k++) {
        number sums[5] = {0};
        for (int64_t q = 0; q < radix; q++) {
            for (int64_t j = 0; j < radix; j++) {
                number x = to[j * rest + k], w = roots[j * (q * rest + k) % n * step];
                sums[q].re += x.re * w.re - x.im * w.im;
                sums[q].im += x.re * w.im + x.im * w.re;
            }
        }
        for (int64_t q = 0; q < radix; q++) to[q * rest + k] = sums[q];
    }
}

static void plan_convolution(wk_fft *fft, wk_arena *arena) {
    const int64_t n = fft->points, padded = fft->padded;
    void *chirp = new_table(fft, n, arena), *filter = new_table(fft, padded, arena);
    wk_arena temporary = {0};
    number *taps = WK_NEW(&temporary, number, 3 * padded);
    if (!taps) wk_arena_escape(arena, &(wk_error){WK_NO_MEMORY, "fft: no memory for the tables"});
    number *roots = taps + padded, *spectrum = roots + padded;
    for (int64_t k = 0; k < n; k++) {
        number w = root(k * k % (2 * n), 2 * n, fft->is_inverse);
        put(fft, chirp, k, w);
        taps[k] = taps[(padded - k) % padded] = (number){w.re / (double)padded, -w.im / (double)padded};
    }
    for (int64_t k = 0; k < padded; k++) roots[k] = root(k, padded, fft->is_inverse);
    transform_exactly(taps, spectrum, padded, 1, roots);
    for (int64_t k = 0; k < padded; k++) put(fft, filter, k, spectrum[k]);
    wk_arena_free(&temporary);
    fft->chirp = chirp, fft->filter = filter;
}

static void remove_dimension(wk_fft *fft, int removed) {
    for (int d = removed; d + 1 < fft->lines.rank; d++) {
        fft->lines.sizes[d] = fft->lines.sizes[d + 1];
        fft->operand_lines.strides[d] = fft->operand_lines.strides[d + 1];
        fft->result_lines.strides[d] = fft->result_lines.strides[d + 1];
    }
    fft->lines.rank--;
}

/* Joins two dimensions of lines that count as one on both sides, if there are such. */
static bool join_dimensions(wk_fft *fft) {
    int64_t *sizes = fft->lines.sizes, *from = fft->operand_lines.strides, *to = fft->result_lines.strides;
    for (int inner = 0; inner < fft->lines.rank; inner++) {
        for (int outer = 0; outer < fft->lines.rank; outer++) {
            if (outer == inner || from[outer] != from[inner] * sizes[inner] ||
                to[outer] != to[inner] * sizes[inner])
                continue;
            sizes[inner] *= sizes[outer];
            remove_dimension(fft, outer);
            return true;
        }
    }
    return false;
}

/* Whether whole vectors can be moved, along the lanes or along the points. */
static bool moves_by_vectors(const wk_fft_strides *side, int64_t lane) {
    const int64_t neighbour = side->part == 1 ? 2 : 1;
    return lane == neighbour || side->point == neighbour;
}

static void choose_lanes(wk_fft *fft, int lanes) {
    while (join_dimensions(fft)) continue;
    int best = -1;
    double best_use = 0;
    for (int d = 0; d < fft->lines.rank; d++) {
        const int64_t size = fft->lines.sizes[d];
        int cost = 3 - moves_by_vectors(&fft->operand, fft->operand_lines.strides[d]) -
                   moves_by_vectors(&fft->result, fft->result_lines.strides[d]);
        double use = (double)size / (double)wk_round_up(size, lanes) / cost;
        if (use >= best_use) best = d, best_use = use;
    }
    fft->width = 1;
    if (best < 0) return;
    fft->width = fft->lines.sizes[best];
    fft->operand.lane = fft->operand_lines.strides[best];
    fft->result.lane = fft->result_lines.strides[best];
    remove_dimension(fft, best);
}

void wk_fft_plan(wk_fft *fft, wk_isa isa, wk_arena *arena) {
    const int lanes = wk_fft_kernels_for(fft->dtype, isa)->lanes;
    const bool is_halved = fft->kind != WK_FFT_COMPLEX && fft->length % 2 == 0;
    fft->points = fft->padded = is_halved ? fft->length / 2 : fft->length;
    if (is_halved) plan_halving(fft, arena);
    if (!has_no_factor_above(fft->points, WK_LARGEST_RADIX)) {
        fft->padded = wk_round_up(2 * fft->points - 1, 8);
        while (!has_no_factor_above(fft->padded, 5)) fft->padded += 8;
        plan_convolution(fft, arena);
    }
    /* The algorithm follows the shape alone, so that no layout changes a bit. */
    const bool has_few_lines = wk_shape_count(&fft->lines) * 4 <= lanes;
    fft->is_folded = fft->padded > LONGEST_UNFOLDED || (has_few_lines && fft->padded >= SHORTEST_FOLDED);
    choose_lanes(fft, lanes);
    fft->units_across = fft->is_folded ? fft->width : wk_ceil_div(fft->width, lanes);
    if (fft->is_folded)
        plan_matrix(fft, lanes, arena);
    else
        fft->columns = plan_passes(fft, fft->padded, arena);
    /* Two vectors of lines; or two of rows, and two lines. A real transform's line has one point more. */
    int64_t points = fft->is_folded ? fft->rows.length * lanes + fft->padded + 1 : (fft->padded + 1) * lanes;
    fft->scratch.per_worker = 4 * (size_t)points * (size_t)wk_dtype_size(fft->dtype);
}
