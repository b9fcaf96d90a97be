#include "ir/formats.h"

wk_format wk_choose_format(wk_precision precision, int64_t columns, int64_t channels, bool is_table) {
    /* Smaller weights gain nothing, and those that choose among a few things bear errors worst. So do the
     * small tables of positions and of types, which every word meets. */
    if (channels < WK_RUN || columns < (is_table ? 2 * channels : 32)) return WK_FORMAT_COUNT;
    if (precision == WK_INT8_WEIGHT) return WK_FORMAT_int8;
    if (precision != WK_INT4_WEIGHT) return WK_FORMAT_COUNT;
    /* For each byte, errors cost most in a vocabulary, and next where many channels go into fewer. */
    return columns > 10 * channels ? WK_FORMAT_int6 : columns < channels ? WK_FORMAT_int5 : WK_FORMAT_int4;
}
