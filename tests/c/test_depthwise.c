/* Depthwise convolution and its input's gradient. test_weight_grad.c has the weight's. */
#include "conv_check.h"

int main(void) {
    for (int i = 0; i < 300; i++) check_conv(random_depthwise(i % 3), i % 7 == 0);
    for (int kernel = 3; kernel <= 9; kernel += 2)
        for (int stride = 1; stride <= 2; stride++)
            check_conv(square_depthwise(1, 19, 36, kernel, stride), false);
    /* Round numbers of channels, which are read from a padded copy; the first, a few images at a time. */
    check_conv(square_depthwise(8, 6, 512, 5, 1), false);
    check_conv(square_depthwise(2, 11, 256, 5, 2), false);
    check_conv(square_depthwise(1, 12, 128, 11, 1), false);
    return 0;
}
