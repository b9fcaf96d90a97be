/* Special functions whose number of steps depends on their arguments, one element at a time. Outside their
 * domains they give what PyTorch's do. */
#ifndef WK_KERNELS_TRANSCENDENTAL_H
#define WK_KERNELS_TRANSCENDENTAL_H

/* Hurwitz's: the sum of (q + k)^-s for k from 0 on. */
double wk_zeta(double s, double q);

/* The regularised incomplete gamma functions, which add up to 1. */
double wk_lower_gamma(double a, double x);
double wk_upper_gamma(double a, double x);

typedef enum {
    WK_CHEBYSHEV_T,
    WK_CHEBYSHEV_U,
    WK_CHEBYSHEV_V,
    WK_CHEBYSHEV_W,
    WK_HERMITE_H,
    WK_HERMITE_HE,
    WK_LAGUERRE,
    WK_LEGENDRE,
    WK_POLYNOMIAL_FAMILY_COUNT
} wk_polynomial_family;

/* The degree is truncated, and a negative one gives 0. An unknown family gives NaN, and so does a degree
 * above 2^24 where there is no closed form. */
double wk_orthogonal_polynomial(double x, double degree, double family);

#endif
