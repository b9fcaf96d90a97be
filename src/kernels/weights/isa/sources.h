/* The other operand of a product with a quantized weight, rounded to 8 bits a run at a time. */
#ifndef WK_KERNELS_WEIGHTS_SOURCES_H
#define WK_KERNELS_WEIGHTS_SOURCES_H

#include "kernels/weights/isa/strips.h"

/* Each value, times its spread, is about scale * integer. An integer is at most 127 in size, and the sum of
 * the first or the second two of a quad at most 128. So x86 can add their products with any bytes in 16 bits.
 */
typedef struct {
    int32_t quads[QUADS];
    float scale; /* in a row's first run, NaN if the row is not finite */
    /* Takes the weights' zero out of the scaled sum: for the run, or for each half that has a scale. */
    float offsets[2];
    float sum; /* of the values; in a row's first run, if there are centres, the whole row times those */
} source_run;

#define wk_round_source WK_PER_ISA(wk_round_source)

/* Writes a run at every `pitch`. `zero` is the weights' integer for 0, as they are multiplied. */
void wk_round_source(source_run *to, int64_t pitch, const float *row, wk_weight_type type, int zero,
                     const char *weight);

#endif
