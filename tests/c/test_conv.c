#include "conv_check.h"

/* Large enough for Winograd's method. */
static wk_conv random_3x3(void) {
    wk_conv conv = square_conv(random_between(1, 2), 0, random_between(24, 40), random_between(24, 40), 3, 1);
    for (int axis = 0; axis < 2; axis++) {
        conv.in_size[axis] = random_between(6, 13);
        conv.padding[axis] = random_between(0, 2);
        conv.dilation[axis] = random_between(0, 3) ? 1 : 2;
    }
    return conv;
}

int main(void) {
    for (int i = 0; i < 90; i++)
        check_conv(random_conv(i % 3 ? 1 : random_between(2, 4), i % 3 == 1 ? 4 : 20), i % 7 == 0);
    for (int i = 0; i < 10; i++) check_conv(random_3x3(), i % 2);
    /* Groups that fit a vector. */
    for (int i = 0; i < 18; i++) {
        wk_conv conv = random_conv(random_between(2, 9), 1);
        conv.in_channels = conv.out_channels = conv.groups << (1 + i % 4);
        check_conv(conv, i % 5 == 0);
    }
    for (int size = 5; size < 30; size += 18) {
        wk_conv conv = square_conv(1, size, 1400 / size / 8 * 8, 1400 / size / 8 * 8, 3, 1);
        conv.groups = conv.in_channels / 8;
        check_conv(conv, false);
    }
    check_conv(square_conv(2, 37, 3, 16, 7, 2), false);
    check_conv(square_conv(1, 40, 1, 5, 3, 1), false);
    /* Lines so long that a band is a part of one. */
    check_conv((wk_conv){2, 1, 2, 4, .in_size = {2, 2500}, .kernel = {2, 5}, .stride = {1, 2},
                         .padding = {0, 9}, .dilation = {1, 1}},
               false);
    check_conv(square_conv(2, 13, 24, 20, 1, 1), false);
    check_conv(square_conv(1, 5, 530, 140, 1, 2), false);
    check_conv(square_conv(1, 7, 70, 130, 3, 2), false);
    check_conv(square_conv(1, 7, 130, 70, 3, 1), true);
    check_conv(square_conv(1, 46, 16, 24, 3, 1), true);
    return 0;
}
