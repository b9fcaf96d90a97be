/* Smooth transforms of a vector of lines, by Stockham's passes, which need no reordering. The file that
 * includes this defines `real`, `reals` (a vector of WIDTH of them) and their `multiply_add`. */
#include "kernels/fft/fft.h"

typedef struct {
    real re, im;
} number;

/* One point of each line. */
typedef struct {
    reals re, im;
} numbers;

WK_INLINE reals splat(real value) { return value - (reals){0}; }
WK_INLINE numbers plus(numbers a, numbers b) { return (numbers){a.re + b.re, a.im + b.im}; }
WK_INLINE numbers minus(numbers a, numbers b) { return (numbers){a.re - b.re, a.im - b.im}; }
/* a + i b, and a - i b. */
WK_INLINE numbers plus_turned(numbers a, numbers b) { return (numbers){a.re - b.im, a.im + b.re}; }
WK_INLINE numbers minus_turned(numbers a, numbers b) { return (numbers){a.re + b.im, a.im - b.re}; }

WK_INLINE numbers product(numbers a, reals re, reals im) {
    return (numbers){multiply_add(a.re, re, -(a.im * im)), multiply_add(a.re, im, a.im * re)};
}

WK_INLINE numbers plus_multiple(numbers a, numbers b, real factor) {
    return (numbers){multiply_add(b.re, splat(factor), a.re), multiply_add(b.im, splat(factor), a.im)};
}

/* The even radices transform forwards. An inverse is the same with the results after the first reversed. */

WK_INLINE void butterfly_4(numbers a, numbers b, numbers c, numbers d, numbers *y) {
    const numbers even = plus(a, c), odd = plus(b, d), first = minus(a, c), second = minus(b, d);
    y[0] = plus(even, odd), y[1] = minus_turned(first, second);
    y[2] = minus(even, odd), y[3] = plus_turned(first, second);
}

WK_INLINE void butterfly_8(const numbers *x, int64_t step, numbers *y) {
    const real half_root = (real)0.70710678118654752440;
    numbers even[4], odd[4];
    butterfly_4(x[0], x[2 * step], x[4 * step], x[6 * step], even);
    butterfly_4(x[step], x[3 * step], x[5 * step], x[7 * step], odd);
    const numbers first = minus_turned(odd[1], odd[1]), third = plus_turned(odd[3], odd[3]);
    y[0] = plus(even[0], odd[0]), y[4] = minus(even[0], odd[0]);
    y[1] = plus_multiple(even[1], first, half_root), y[5] = plus_multiple(even[1], first, -half_root);
    y[2] = minus_turned(even[2], odd[2]), y[6] = plus_turned(even[2], odd[2]);
    y[3] = plus_multiple(even[3], third, -half_root), y[7] = plus_multiple(even[3], third, half_root);
}

/* Results k and radix - k share their products. `roots` are those of the radix. */
WK_INLINE void butterfly_odd(int radix, const numbers *x, int64_t step, const number *roots, numbers *y) {
    numbers sums[WK_LARGEST_RADIX / 2 + 1], differences[WK_LARGEST_RADIX / 2 + 1];
    y[0] = x[0];
    _Pragma("GCC unroll 3") for (int j = 1; 2 * j < radix; j++) {
        sums[j] = plus(x[j * step], x[(radix - j) * step]);
        differences[j] = minus(x[j * step], x[(radix - j) * step]);
        y[0] = plus(y[0], sums[j]);
    }
    _Pragma("GCC unroll 3") for (int k = 1; 2 * k < radix; k++) {
        numbers even = x[0], odd = {{0}, {0}};
        int power = 0;
        _Pragma("GCC unroll 3") for (int j = 1; 2 * j < radix; j++) {
            power += power + k < radix ? k : k - radix;
            even = plus_multiple(even, sums[j], roots[power].re);
            odd = plus_multiple(odd, differences[j], roots[power].im);
        }
        y[k] = plus_turned(even, odd), y[radix - k] = minus_turned(even, odd);
    }
}

/* `done` is the product of the earlier radices. */
WK_INLINE void pass(int radix, const wk_fft_passes *passes, int64_t done, const numbers *restrict from,
                    numbers *restrict to) {
    const number *roots = passes->roots;
    const int64_t step = passes->length / radix;
    number own[WK_LARGEST_RADIX];
    int places[WK_LARGEST_RADIX];
    _Pragma("GCC unroll 8") for (int j = 0; j < radix; j++) {
        own[j] = roots[j * step];
        places[j] = radix % 2 == 0 && passes->is_inverse ? radix - j : j;
    }
    for (int64_t first = 0; first < step; first += done) {
        for (int64_t i = 0; i < done; i++) {
            const numbers *x = from + first + i;
            numbers y[WK_LARGEST_RADIX], *results = to + first * radix + i;
            if (radix == 2)
                y[0] = plus(x[0], x[step]), y[1] = minus(x[0], x[step]);
            else if (radix == 4)
                butterfly_4(x[0], x[step], x[2 * step], x[3 * step], y);
            else if (radix == 8)
                butterfly_8(x, step, y);
            else
                butterfly_odd(radix, x, step, own, y);
            results[0] = y[0];
            _Pragma("GCC unroll 8") for (int j = 1; j < radix; j++) {
                const number w = roots[first * places[j]];
                results[places[j] * done] = first ? product(y[j], splat(w.re), splat(w.im)) : y[j];
            }
        }
    }
}

/* Gives the one of its two buffers that then holds the result. */
static numbers *run_passes(const wk_fft_passes *passes, numbers *lines, numbers *spare) {
    int64_t done = 1;
    for (const uint8_t *radix = passes->radices; *radix; done *= *radix++) {
        switch (*radix) {
        case 2: pass(2, passes, done, lines, spare); break;
        case 3: pass(3, passes, done, lines, spare); break;
        case 4: pass(4, passes, done, lines, spare); break;
        case 5: pass(5, passes, done, lines, spare); break;
        case 7: pass(7, passes, done, lines, spare); break;
        case 8: pass(8, passes, done, lines, spare); break;
        default: pass(*radix | 1, passes, done, lines, spare); /* tells the compiler that it is odd */
        }
        numbers *result = spare;
        spare = lines, lines = result;
    }
    return lines;
}
