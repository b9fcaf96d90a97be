/* Each group is an ordinary GEMM, planned when its size is known. The scratch must be declared before that,
 * so long groups are cut into pieces, and the scratch suits a piece of any length. The weight of an empty
 * group is never read. */
#include "kernels/gemm/grouped.h"
#include "base/numbers.h"
#include "kernels/lines.h"
#include <string.h>

enum { LONGEST_PIECE = 512 };

static int64_t cut_size(const wk_grouped_gemm *grouped) {
    return grouped->cuts_channels ? grouped->whole.k : grouped->whole.m;
}

static wk_gemm piece_of(const wk_grouped_gemm *grouped, int64_t length) {
    wk_gemm piece = grouped->whole;
    *(grouped->cuts_channels ? &piece.k : &piece.m) = length;
    return piece;
}

/* The sum over pieces of the channels alternates between the result and a matrix at the scratch's start. */
static size_t spare_bytes(const wk_grouped_gemm *grouped) {
    const wk_gemm *whole = &grouped->whole;
    const bool adds_pieces = grouped->cuts_channels && whole->k > LONGEST_PIECE;
    return adds_pieces ? sizeof(float) * (size_t)wk_round_up(whole->m * whole->n, WK_LINE_FLOATS) : 0;
}

wk_scratch wk_grouped_gemm_scratch(const wk_grouped_gemm *grouped, wk_target target) {
    wk_scratch most = {0};
    for (int64_t length = wk_min(cut_size(grouped), LONGEST_PIECE); length > 0; length--) {
        const wk_gemm piece = piece_of(grouped, length);
        most = wk_scratch_max(most, wk_gemm_needs(&piece, target).scratch);
    }
    most.shared += spare_bytes(grouped);
    return most;
}

/* Products that wait to be handed to the threads together. */
typedef struct {
    wk_workspace workspace;
    int count;
    wk_gemm gemms[WK_MOST_PRODUCTS];
    wk_kernel_operands operands[WK_MOST_PRODUCTS];
} queue;

static void flush(queue *waiting) {
    if (waiting->count) wk_gemm_run(waiting->count, waiting->gemms, waiting->operands, &waiting->workspace);
    waiting->count = 0;
}

static void add(queue *waiting, wk_gemm gemm, wk_kernel_operands operands) {
    waiting->gemms[waiting->count] = gemm;
    waiting->operands[waiting->count] = operands;
    if (++waiting->count == WK_MOST_PRODUCTS) flush(waiting);
}

static const float *shifted(const void *array, bool is_half, int64_t elements) {
    return (const float *)((const char *)array + elements * (is_half ? 2 : 4));
}

void wk_grouped_gemm_run(const wk_grouped_gemm *grouped, const void *a, const void *b, const int32_t *ends,
                         float *result, const wk_workspace *workspace) {
    const wk_gemm *whole = &grouped->whole;
    const bool cuts_channels = grouped->cuts_channels;
    const int64_t size = cut_size(grouped), matrix = whole->m * whole->n;
    queue waiting = {.workspace = *workspace};
    if (spare_bytes(grouped)) waiting.workspace.shared += spare_bytes(grouped);
    int64_t furthest = 0;
    for (int64_t group = 0, first = 0, end; group < grouped->groups; group++, first = end) {
        end = ends[group] < 0 ? wk_max(ends[group] + size, 0) : wk_min(ends[group], size);
        const int64_t pieces = end > first ? wk_ceil_div(end - first, LONGEST_PIECE) : 0;
        if (cuts_channels && pieces == 0) memset(result + group * matrix, 0, sizeof(float) * (size_t)matrix);
        if (end < first) flush(&waiting); /* The next group takes some rows again. */
        furthest = wk_max(furthest, end);
        const float *sum = NULL;
        for (int64_t piece = 0, start = first, stop; piece < pieces; piece++, start = stop) {
            stop = first + (end - first) * (piece + 1) / pieces;
            wk_kernel_operands operands = {
                shifted(a, whole->half_a, start * whole->a_strides[1 + cuts_channels]),
                shifted(b, whole->half,
                        cuts_channels ? start * whole->b_strides[1] : group * whole->b_strides[0]),
                .result = !cuts_channels         ? result + start * whole->n
                          : (pieces - piece) % 2 ? result + group * matrix
                                                 : (float *)workspace->shared,
                .epilogue.residual = sum};
            add(&waiting, piece_of(grouped, stop - start), operands);
            if (cuts_channels && pieces > 1) flush(&waiting), sum = operands.result;
        }
    }
    flush(&waiting);
    if (!cuts_channels)
        memset(result + furthest * whole->n, 0, sizeof(float) * (size_t)((size - furthest) * whole->n));
}
