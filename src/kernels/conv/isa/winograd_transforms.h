/* Winograd's F(4,3) along one axis: four results of a three-tap correlation from six products.
 *
 *     results = winograd_output(winograd_input(six values) * winograd_weight(three taps))
 *
 * The interpolation points are 0, NEAR, -NEAR, FAR, -FAR and infinity. Points near 1/phi and phi have a
 * fraction of the usual 1 and 2's error; these are dyadic, so the input's and weight's coefficients are
 * exact. The output transform does all the dividing. */
#ifndef WK_KERNELS_ISA_WINOGRAD_TRANSFORMS_H
#define WK_KERNELS_ISA_WINOGRAD_TRANSFORMS_H

#include "kernels/vec/vec.h"

#define WINOGRAD_NEAR 0.625
#define WINOGRAD_FAR 1.5

WK_INLINE vec add_scaled(vec sum, double factor, vec value) {
    return vec_fma(vec_splat((float)factor), value, sum);
}
WK_INLINE vec scaled(double factor, vec value) { return vec_splat((float)factor) * value; }

WK_INLINE void winograd_input(const vec in[6], vec out[6]) {
    const double a = WINOGRAD_NEAR, b = WINOGRAD_FAR, aa = a * a, bb = b * b;
    vec near_even = add_scaled(in[4], -bb, in[2]), near_odd = add_scaled(in[3], -bb, in[1]);
    vec far_even = add_scaled(in[4], -aa, in[2]), far_odd = add_scaled(in[3], -aa, in[1]);
    out[0] = add_scaled(near_even, -aa, add_scaled(in[2], -bb, in[0]));
    out[1] = add_scaled(near_even, a, near_odd);
    out[2] = add_scaled(near_even, -a, near_odd);
    out[3] = add_scaled(far_even, b, far_odd);
    out[4] = add_scaled(far_even, -b, far_odd);
    out[5] = add_scaled(add_scaled(in[5], -bb, in[3]), -aa, near_odd);
}

WK_INLINE void winograd_weight(const vec in[3], vec out[6]) {
    const double a = WINOGRAD_NEAR, b = WINOGRAD_FAR;
    vec near = add_scaled(in[0], a * a, in[2]), far = add_scaled(in[0], b * b, in[2]);
    out[0] = in[0];
    out[1] = add_scaled(near, a, in[1]);
    out[2] = add_scaled(near, -a, in[1]);
    out[3] = add_scaled(far, b, in[1]);
    out[4] = add_scaled(far, -b, in[1]);
    out[5] = in[2];
}

WK_INLINE void winograd_output(const vec in[6], vec out[4]) {
    const double a = WINOGRAD_NEAR, b = WINOGRAD_FAR, aa = a * a, bb = b * b;
    const double near = 1 / (2 * aa * (aa - bb)), far = 1 / (2 * bb * (bb - aa));
    vec near_even = in[1] + in[2], near_odd = in[1] - in[2], far_even = in[3] + in[4],
        far_odd = in[3] - in[4];
    out[0] = add_scaled(add_scaled(scaled(far, far_even), near, near_even), 1 / (aa * bb), in[0]);
    out[1] = add_scaled(scaled(far * b, far_odd), near * a, near_odd);
    out[2] = add_scaled(scaled(far * bb, far_even), near * aa, near_even);
    out[3] = add_scaled(add_scaled(in[5], near * aa * a, near_odd), far * bb * b, far_odd);
}

#endif
