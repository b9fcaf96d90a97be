/* The numbers that vec_math.h shares with the JIT. */
#ifndef WK_KERNELS_MATH_CONSTANTS_H
#define WK_KERNELS_MATH_CONSTANTS_H

#define SIGN_BIT 0x80000000u
#define FRACTION_BITS 0x007fffffu
#define ROOT_OF_HALF_BITS 0x3f3504f3u
/* Adding this rounds a number below 2^22 to an integer, which then stands in the sum's low bits. */
#define ROUNDER 0x1.8p23f
/* The same, with the bias of an exponent: those bits, shifted into its place, make a power of two. */
#define BIASED_ROUNDER (ROUNDER + 127)
#define LOG2_E 1.44269504f
#define LN2 0.6931471805599453
/* ln 2 in two parts; the first is short enough for its product with an exponent to be exact. */
#define LN2_HIGH 0x1.62e4p-1f
#define LN2_LOW 1.42860677e-06f
#define GELU_LINEAR 1.59576912f
#define GELU_CUBIC 0.0713548163f

static const float expm1_terms[] = {0.49999997f, 0.166665465f, 0.0416674353f, 0.00836625881f, 0.00138706458f};
/* exp(-r) for |r| <= ln 2 / 2, and 2^f for |f| <= 1/2. */
static const float decay_terms[] = {
    1, -1, 0.49999994f, -0.166665211f, 0.0416682772f, -0.00836868864f, 0.0013819884f};
static const float exp2_terms[] = {
    1, 0.693147182f, 0.240226477f, 0.0555035993f, 0.00961850677f, 0.00133908086f, 0.000153260073f};
static const float gelu_terms[] = {-1,
                                   -1.15110636f,
                                   -0.459193915f,
                                   -0.0525531061f,
                                   0.00716610672f,
                                   -0.000231808444f,
                                   -0.000139909869f,
                                   2.81142002e-05f,
                                   -1.7629277e-06f};
static const float erf_near_terms[] = {0.128379166f,   -0.376126289f,    0.112836182f,   -0.026855126f,
                                       0.00519073382f, -0.000803076138f, 7.92036808e-05f};
static const float erf_far_terms[] = {-1.84960556f,   -2.63896298f,    -0.843168676f,  -0.0412792973f,
                                      0.00948454533f, -0.00150614721f, 9.69771718e-05f};
static const float log_terms[] = {-0.5f,        0.333333313f,  -0.250008225f, 0.200012505f,  -0.166233167f,
                                  0.142012626f, -0.131601483f, 0.12764892f,   -0.0763854906f};

#endif
