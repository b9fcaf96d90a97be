/* A whole transform, for the types that butterflies.h asks for. */
#include "kernels/fft/isa/butterflies.h"
#include "kernels/fft/isa/moves.h"

static numbers *smooth(const wk_fft *fft, numbers *line, numbers *spare, numbers *room) {
    (void)room;
    return run_passes(&fft->columns, line, spare);
}

/* The line is a row-major matrix. Its columns are transformed and become the rows of `spare`, whose columns
 * are then transformed into the line. */
static number *smooth_folded(const wk_fft *fft, number *line, number *spare, numbers *room) {
    const int64_t height = fft->columns.length, width = fft->rows.length;
    for (int64_t first = 0; first < width; first += WIDTH) {
        const int count = (int)wk_min(WIDTH, width - first);
        move_numbers(false, (lines){&line[first].re, {2, 2 * width, 1}, count}, height, room);
        numbers *columns = run_passes(&fft->columns, room, room + width);
        for (int64_t k = 1; k < height; k++) {
            const real *twiddles = (const real *)fft->twiddles + k * width + first;
            reals re, im;
            memcpy(&re, twiddles, sizeof re);
            memcpy(&im, twiddles + fft->padded, sizeof im);
            columns[k] = product(columns[k], re, im);
        }
        move_numbers(true, (lines){&spare[first * height].re, {2 * height, 2, 1}, count}, height, columns);
    }
    for (int64_t first = 0; first < height; first += WIDTH) {
        lines rows = {&spare[first].re, {2, 2 * height, 1}, (int)wk_min(WIDTH, height - first)};
        move_numbers(false, rows, width, room);
        rows.start = &line[first].re;
        move_numbers(true, rows, width, run_passes(&fft->rows, room, room + width));
    }
    return line;
}

#define POINT numbers
#define NAMED(name) name
#include "kernels/fft/isa/reductions.h"

#define POINT number
#define NAMED(name) name##_folded
#include "kernels/fft/isa/reductions.h" /* NOLINT(readability-duplicate-include) */

static void transform(const wk_fft *fft, const void *operand, void *result, int width, void *scratch) {
    const lines from = {(real *)operand, fft->operand, width}, to = {result, fft->result, width};
    numbers *room = scratch;
    if (fft->is_folded)
        transform_lines_folded(fft, from, to, (number *)(room + 2 * fft->rows.length), room);
    else
        transform_lines(fft, from, to, room, NULL);
}
