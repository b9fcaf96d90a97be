/* Reduces a transform of any kind and length to smooth complex ones. It is included twice: a POINT is a
 * vector of numbers, or one number of a folded line. NAMED picks the functions that go with it. */

WK_INLINE POINT NAMED(times)(POINT a, number w) {
    return (POINT){a.re * w.re - a.im * w.im, a.re * w.im + a.im * w.re};
}

WK_INLINE POINT NAMED(swapped)(POINT a) { return (POINT){a.im, a.re}; }

/* With the parts swapped before and after it, a transform goes the other way. */
static POINT *NAMED(convolve)(const wk_fft *fft, POINT *line, POINT *spare, numbers *room) {
    const number *chirp = fft->chirp, *filter = fft->filter;
    for (int64_t k = 0; k < fft->points; k++) line[k] = NAMED(times)(line[k], chirp[k]);
    memset(line + fft->points, 0, sizeof *line * (size_t)(fft->padded - fft->points));
    POINT *spectrum = NAMED(smooth)(fft, line, spare, room);
    for (int64_t k = 0; k < fft->padded; k++)
        spectrum[k] = NAMED(swapped)(NAMED(times)(spectrum[k], filter[k]));
    line = NAMED(smooth)(fft, spectrum, spectrum == line ? spare : line, room);
    for (int64_t k = 0; k < fft->points; k++) line[k] = NAMED(times)(NAMED(swapped)(line[k]), chirp[k]);
    return line;
}

/* Between half of a real line's spectrum, and the spectrum of its even points plus i times its odd ones. */
static void NAMED(regroup)(const wk_fft *fft, POINT *line) {
    const number *halving = fft->halving;
    const int64_t half = fft->points;
    const real scale = fft->is_inverse ? 1 : (real)0.5;
    const POINT first = line[0];
    if (fft->is_inverse) {
        line[0] = (POINT){first.re + line[half].re, first.re - line[half].re};
    } else {
        line[0] = (POINT){.re = first.re + first.im};
        line[half] = (POINT){.re = first.re - first.im};
    }
    for (int64_t k = 1; 2 * k <= half; k++) {
        const POINT a = line[k], b = line[half - k], even = {(a.re + b.re) * scale, (a.im - b.im) * scale};
        const POINT odd = NAMED(times)((POINT){a.re - b.re, a.im + b.im}, halving[k]);
        line[half - k] = (POINT){even.re - odd.re, odd.im - even.im};
        line[k] = (POINT){even.re + odd.re, even.im + odd.im};
    }
}

static void NAMED(transform_lines)(const wk_fft *fft, lines operand, lines result, POINT *line,
                                   numbers *room) {
    const int64_t length = fft->length, half = length / 2 + 1;
    const int step = fft->halving ? 1 : 2;
    POINT *spare = line + fft->padded + 1;
    if (fft->kind == WK_FFT_FROM_REAL) {
        if (!fft->halving) memset(line, 0, sizeof *line * (size_t)length);
        NAMED(move_reals)(false, operand, length, line, 0, step);
    } else {
        NAMED(move_numbers)(false, operand, fft->kind == WK_FFT_COMPLEX ? length : half, line);
    }
    if (fft->kind == WK_FFT_TO_REAL && fft->halving) {
        NAMED(regroup)(fft, line);
    } else if (fft->kind == WK_FFT_TO_REAL) {
        line[0] = (POINT){.re = line[0].re};
        for (int64_t k = 1; k < half; k++) line[length - k] = (POINT){line[k].re, -line[k].im};
    }

    line = fft->chirp ? NAMED(convolve)(fft, line, spare, room) : NAMED(smooth)(fft, line, spare, room);

    if (fft->kind == WK_FFT_FROM_REAL && fft->halving)
        NAMED(regroup)(fft, line);
    else if (fft->kind == WK_FFT_FROM_REAL)
        line[0] = (POINT){.re = line[0].re};
    if (fft->kind == WK_FFT_TO_REAL)
        NAMED(move_reals)(true, result, length, line, 0, step);
    else
        NAMED(move_numbers)(true, result, fft->kind == WK_FFT_COMPLEX ? length : half, line);
}

#undef POINT
#undef NAMED
