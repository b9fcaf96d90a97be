#include "kernels/math/transcendental.h"
#include <math.h>
#include <stdbool.h>

#define PI 3.141592653589793
#define NEGLIGIBLE 0x1p-54

/* For positive q: some terms as they are, and the rest by Euler and Maclaurin. */
static double zeta_of_positive(double s, double q) {
    /* (2k)! / B(2k), for Bernoulli's numbers. */
    static const double divisors[] = {12,          -720,
                                      30240,       -1209600,
                                      47900160,    -1307674368000.0 / 691,
                                      74724249600, -10670622842880000.0 / 3617};
    double sum = 0, term = pow(q, -s);
    for (int k = 0; k < 4 || q < 12 + s; k++) {
        sum += term;
        term = pow(++q, -s);
        if (!(term > sum * NEGLIGIBLE) && q < 12 + s) return sum + term;
    }
    sum += pow(q, 1 - s) / (s - 1) + term / 2;
    term *= s / q;
    for (int k = 0; k < (int)(sizeof divisors / sizeof *divisors); k++) {
        sum += term / divisors[k];
        term *= (s + 2 * k + 1) / q * (s + 2 * k + 2) / q;
    }
    return sum;
}

double wk_zeta(double s, double q) {
    if (s <= 1) return s == 1 ? INFINITY : NAN;
    if (!(q <= 0)) return s < INFINITY || q <= 1 ? zeta_of_positive(s, q) : NAN;
    if (q == floor(q)) return INFINITY;
    if (s != floor(s)) return NAN;
    double fraction = q - floor(q), sign = fmod(s, 2) == 1 ? -1 : 1;
    double below_zero = zeta_of_positive(s, ceil(q) - q) - zeta_of_positive(s, 1 - q);
    return zeta_of_positive(s, fraction) + sign * below_zero;
}

/* x / a - 1 - log(x / a), which is how far x lies out in the gamma distribution's tail. */
static double deviance(double a, double x) {
    double excess = (x - a) / a;
    return excess - (fabs(excess) < 0.5 ? log1p(excess) : log(x / a));
}

/* x^a exp(-x) / gamma(a). For a large a, Stirling's series keeps the large terms from cancelling. */
static double gamma_weight(double a, double x) {
    if (a < 32) return exp(a * log(x) - x) / tgamma(a);
    double square = 1 / (a * a), correction = (1.0 / 12 - square * (1.0 / 360 - square / 1260)) / a;
    return sqrt(a / (2 * PI)) * exp(-a * deviance(a, x) - correction);
}

static double lower_by_series(double a, double x) {
    double term = 1, sum = 1;
    for (int k = 1; term > sum * NEGLIGIBLE; k++) {
        term *= x / (a + k);
        sum += term;
    }
    return sum * gamma_weight(a, x) / a;
}

/* For a tiny a and x below about 1, where the lower function is so near 1 that its complement has no digits.
 */
static double upper_of_small_shape(double a, double x) {
    /* Taylor's series of log(gamma(1 + a)): Euler's constant, and then zeta(k) / k. */
    static const double coefficients[] = {0.5772156649015329, 0.8224670334241132, 0.4006856343865314,
                                          0.2705808084277845, 0.2073855510286740};
    double exponent = a * log(x), power = 1, term = 1, sum = 0;
    for (int k = 0; k < (int)(sizeof coefficients / sizeof *coefficients); k++) {
        power *= -a;
        exponent -= coefficients[k] * power;
    }
    for (int k = 1; fabs(term) > NEGLIGIBLE; k++) {
        term *= -x / k;
        sum += term / (a + k);
    }
    return -expm1(exponent) - a * exp(exponent) * sum;
}

/* Legendre's continued fraction, by Lentz's method. */
static double upper_by_fraction(double a, double x) {
    double addend = x + 1 - a, numerators = INFINITY, denominators = 1 / addend, fraction = denominators;
    for (int k = 1; k < 1000; k++) {
        double factor = k * (a - k);
        addend += 2;
        denominators = 1 / (addend + factor * denominators);
        numerators = addend + factor / numerators;
        fraction *= numerators * denominators;
        if (fabs(numerators * denominators - 1) < 8 * NEGLIGIBLE) break;
    }
    return fraction * gamma_weight(a, x);
}

/* The first terms of Temme's expansion, where the two above would take hundreds of steps. */
static double gamma_of_large_shape(double a, double x, bool is_upper) {
    double eta = copysign(sqrt(2 * deviance(a, x)), x - a), side = is_upper ? 1 : -1;
    double first = fabs(eta) < 1e-3 ? eta / 12 - 1.0 / 3 : a / (x - a) - 1 / eta;
    double rest = (first - 1 / (540 * a)) * exp(-a * eta * eta / 2) / sqrt(2 * PI * a);
    return erfc(side * eta * sqrt(a / 2)) / 2 + side * rest;
}

static double incomplete_gamma(double a, double x, bool is_upper) {
    if (a < 0 || x < 0) return NAN;
    if (a == 0) return x > 0 ? !is_upper : NAN;
    if (x == 0) return is_upper;
    if (isinf(a)) return isinf(x) ? NAN : is_upper;
    if (isinf(x)) return !is_upper;
    if (isnan(a) || isnan(x)) return NAN;
    if (a > 2000 && fabs(x - a) < 0.3 * a) return gamma_of_large_shape(a, x, is_upper);
    bool has_upper = x >= a + 1 && x > a;
    if (is_upper && !has_upper && a < 1e-3) return upper_of_small_shape(a, x);
    double smaller = has_upper ? upper_by_fraction(a, x) : lower_by_series(a, x);
    return has_upper == is_upper ? smaller : 1 - smaller;
}

double wk_lower_gamma(double a, double x) { return incomplete_gamma(a, x, false); }
double wk_upper_gamma(double a, double x) { return incomplete_gamma(a, x, true); }

/* For |x| <= 1. The reflection to positive x exchanges V and W. */
static double chebyshev_by_angles(wk_polynomial_family family, double x, double degree) {
    double angle = acos(fabs(x)), sign = x < 0 && fmod(degree, 2) != 0 ? -1 : 1;
    if (family == WK_CHEBYSHEV_T) return sign * cos(degree * angle);
    if (family == WK_CHEBYSHEV_U)
        return sign * (angle == 0 ? degree + 1 : sin((degree + 1) * angle) / sin(angle));
    if ((family == WK_CHEBYSHEV_V) != (x < 0)) return sign * cos((degree + 0.5) * angle) / cos(angle / 2);
    return sign * (angle == 0 ? 2 * degree + 1 : sin((degree + 0.5) * angle) / sin(angle / 2));
}

static double linear_polynomial(wk_polynomial_family family, double x) {
    switch (family) {
    case WK_CHEBYSHEV_U:
    case WK_HERMITE_H: return 2 * x;
    case WK_CHEBYSHEV_V: return 2 * x - 1;
    case WK_CHEBYSHEV_W: return 2 * x + 1;
    case WK_LAGUERRE: return 1 - x;
    default: return x;
    }
}

/* The polynomial of degree k + 1, from those of degrees k and k - 1. */
static double next_polynomial(wk_polynomial_family family, double x, int k, double present, double previous) {
    switch (family) {
    case WK_HERMITE_H: return 2 * (x * present - k * previous);
    case WK_HERMITE_HE: return x * present - k * previous;
    case WK_LAGUERRE: return ((2 * k + 1 - x) * present - k * previous) / (k + 1);
    case WK_LEGENDRE: return ((2 * k + 1) * x * present - k * previous) / (k + 1);
    default: return 2 * x * present - previous;
    }
}

double wk_orthogonal_polynomial(double x, double degree, double family) {
    if (!(family >= 0 && family < WK_POLYNOMIAL_FAMILY_COUNT)) return NAN;
    wk_polynomial_family kind = (wk_polynomial_family)family;
    /* PyTorch converts the degree to int64, which makes NaN and what is too large negative. */
    if (!(degree >= 1 && degree < 0x1p63)) return degree > -1 && degree < 1;
    if (kind <= WK_CHEBYSHEV_W && degree > 32 && fabs(x) <= 1)
        return chebyshev_by_angles(kind, x, trunc(degree));
    if (degree > 0x1p24) return NAN;
    double previous = 1, present = linear_polynomial(kind, x);
    for (int k = 1; k < (int)degree && !isnan(present); k++) {
        double next = next_polynomial(kind, x, k, present, previous);
        previous = present;
        present = next;
    }
    return present;
}
