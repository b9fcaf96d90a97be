/* The forms that a GEMM's operands take for integer dot products. Channels are cut into runs of 32, the last
 * one padded, and each run of each row or column has a scale of its own. */
#ifndef WK_KERNELS_ISA_QUANTIZE_H
#define WK_KERNELS_ISA_QUANTIZE_H

#include "kernels/gemm/isa/blocks.h"

enum { RUN = 32, RUN_WORDS = RUN / 4, STRIP_VECTORS = 2, STRIP_COLUMNS = STRIP_VECTORS * LANES };

/* A run of a weight's channels: weight[channel][column] = centre + spread * what is quantized. A channel that
 * varies little from column to column often meets huge inputs, as in GPT-2's last layer. Taking its centre
 * out and its spread over to the input keeps both from costing the rest of the run its digits. For most
 * channels the two are 0 and 1. */
typedef struct {
    float centres[RUN], spreads[RUN];
} channel_run;

/* A run of a source row, times the spreads: each value is about scale * integer, with integers from -127 to
 * 127. */
typedef struct {
    float scale;
    int32_t total; /* of the integers */
    float sum;     /* scale * total */
    float common;  /* in a row's first run: the whole row times the centres, which every column gets */
    /* Four bytes a word, or else two 16-bit integers: the first and the third of those four, and in the next
     * word the second and the fourth. The second form takes twice the words. */
    int32_t words[];
} source_run;

static inline int64_t source_run_bytes(bool as_bytes) {
    return (int64_t)sizeof(source_run) + (as_bytes ? RUN : 2 * RUN);
}

/* A strip of a weight is STRIP_COLUMNS columns, run after run. A run is rows of one word for each column. In
 * the first, a word holds two bfloat16s: a scale in its upper half, and an offset. Each weight is about
 * offset + scale * integer, and those unsigned integers fill the other rows: four channels to a word, a byte
 * each. With 4 bits, the bytes' upper halves hold the next four channels. */
static inline int64_t strip_run_words(int bits) { return (1 + (int64_t)bits) * STRIP_COLUMNS; }

#define wk_survey_run WK_PER_ISA(wk_survey_run)
#define wk_quantize_rows WK_PER_ISA(wk_quantize_rows)
#define wk_quantize_strip WK_PER_ISA(wk_quantize_strip)

/* `from` is up to RUN channels by all columns. */
void wk_survey_run(channel_run *to, const typed_matrix *from);
/* Writes the runs as [row][run]. */
void wk_quantize_rows(char *to, bool as_bytes, const typed_matrix *from, const channel_run *channels);
/* `from` is all channels by up to STRIP_COLUMNS columns. */
void wk_quantize_strip(float *to, int bits, const typed_matrix *from, const channel_run *channels);

#endif
