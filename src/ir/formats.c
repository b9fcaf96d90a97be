#include "ir/formats.h"
#include "ir/graph.h"

/* A sum of more bytes' products could overflow. */
enum { DEEPEST_PANEL = 65536 };

wk_format wk_choose_format(wk_precision precision, int64_t columns, int64_t channels, bool is_table) {
    /* Smaller weights gain nothing, and those that choose among a few things bear errors worst. So do the
     * small tables of positions and of types, which every word meets. */
    if (channels < WK_RUN || columns < (is_table ? 2 * channels : 32)) return WK_FORMAT_COUNT;
    if (precision == WK_INT8_WEIGHT) return WK_FORMAT_int8;
    if (precision == WK_INT8_OPERANDS && channels <= DEEPEST_PANEL) return WK_FORMAT_w8a8;
    if (precision != WK_INT4_WEIGHT) return WK_FORMAT_COUNT;
    /* For each byte, errors cost most in a vocabulary, and next where many channels go into fewer. */
    return columns > 10 * channels ? WK_FORMAT_int6 : columns < channels ? WK_FORMAT_int5 : WK_FORMAT_int4;
}

wk_weight_type wk_filter_type(const int64_t sizes[4]) {
    return (wk_weight_type){WK_FORMAT_w8a8, sizes[0],
                            sizes[2] * wk_round_up(sizes[3] * sizes[1], WK_PANEL_STEP)};
}

static bool is_depthwise(const int64_t sizes[4], const int64_t *geometry) {
    return sizes[0] > 1 && sizes[0] == geometry[WK_CONV_GROUPS] && sizes[1] == 1;
}

static bool has_depthwise_kernel(const int64_t sizes[4], const int64_t *geometry) {
    for (int axis = 0; axis < 2; axis++)
        if (geometry[WK_CONV_STRIDE + axis] != 1 || geometry[WK_CONV_DILATION + axis] != 1) return false;
    return sizes[2] * sizes[3] > 1 && sizes[0] % WK_STRIP_COLUMNS == 0;
}

/* Groups start panels, unless they are depthwise, and dilated taps start steps. The source is copied with its
 * padding, unless the window is one pixel. */
bool wk_filter_has_type(const int64_t sizes[4], const int64_t *geometry) {
    const int64_t groups = geometry[WK_CONV_GROUPS], most_padding = sizes[2] * sizes[3] > 1 ? 64 : 0;
    return (is_depthwise(sizes, geometry) ? has_depthwise_kernel(sizes, geometry)
                                          : groups == 1 || sizes[0] / groups % WK_STRIP_COLUMNS == 0) &&
           (geometry[WK_CONV_DILATION + 1] == 1 || sizes[1] % WK_PANEL_STEP == 0) &&
           wk_max(geometry[WK_CONV_PADDING], geometry[WK_CONV_PADDING + 1]) <= most_padding &&
           wk_filter_type(sizes).channels <= DEEPEST_PANEL;
}

/* A norm follows, which magnifies what rounding does to an image's smooth parts. The layer is a small part of
 * its model's work. */
static bool embeds_patches(const int64_t sizes[4], const int64_t *geometry) {
    return sizes[1] <= 4 && geometry[WK_CONV_STRIDE] >= sizes[2] && geometry[WK_CONV_STRIDE + 1] >= sizes[3];
}

/* From the weight's shape alone, so that an image's result does not depend on how many come with it. In a
 * small layer, quantizing the source takes longer than the products do. */
bool wk_filter_gains(const int64_t sizes[4], const int64_t *geometry) {
    const int64_t groups = geometry[WK_CONV_GROUPS], taps = sizes[2] * sizes[3];
    /* Up to 7x7 a depthwise layer gains little or nothing, and loses more digits than most. */
    if (is_depthwise(sizes, geometry))
        return taps >= 64 && sizes[3] >= 7 && wk_filter_has_type(sizes, geometry);
    /* A shallow pointwise layer is busy storing its results, and gains least. It can also lose most: early in
     * a network, a few channels with large means outweigh the others. */
    if (embeds_patches(sizes, geometry) || (taps == 1 && sizes[1] <= 64)) return false;
    return sizes[1] * taps >= 32 && sizes[0] / groups >= (groups == 1 && taps > 1 ? 16 : 32) &&
           wk_filter_has_type(sizes, geometry);
}
