/* A run of a recurrent layer over its steps. recurrence.c multiplies, and sweep.c does the rest.
 *
 * A turn is a step, counted in the order in which they run. It has one stage, or two with a projection: a
 * product, and then element-wise work on its result.
 *
 *   stage         multiplies                     into     and then
 *   recall        the hidden state               sums     applies the cell
 *   projection    what the cell has emitted      states   stores the output
 *   in the gradient:
 *   recall        the gates of the turn before   later    applies the cell's gradient, or adds the output's
 *   projection    that sum                       sums     applies the cell's gradient
 *
 * The gradient has one more turn, whose recall gives that of the first hidden state. */
#ifndef WK_KERNELS_ISA_SWEEP_H
#define WK_KERNELS_ISA_SWEEP_H

#include "kernels/gemm/isa/direct_plan.h"
#include "kernels/recurrent/recurrent.h"

typedef enum { RECALL, PROJECTION } stage;

/* A row for each sequence. */
typedef struct {
    float *first;
    int64_t stride;
} matrix;

static inline float *row_of(matrix rows, int64_t row) { return rows.first + row * rows.stride; }

typedef struct {
    const wk_recurrence *layer;
    const wk_recurrence_arrays *arrays;
    int64_t *starts;  /* each step's first row, and the end of the last */
    matrix states[2]; /* what the recall multiplies in even and in odd turns */
    matrix sums, emitted, later, cell;
} sweep;

static inline int64_t step_of(const wk_recurrence *layer, int64_t turn) {
    return layer->is_reversed != layer->is_gradient ? layer->steps - 1 - turn : turn;
}

/* How many sequences take part. They are the first. */
static inline int64_t turn_size(const sweep *self, int64_t turn) {
    if (turn < 0 || turn >= self->layer->steps) return 0;
    const int64_t *start = self->starts + step_of(self->layer, turn);
    return start[1] - start[0];
}

#define wk_start_sweep WK_PER_ISA(wk_start_sweep)
#define wk_finish_stage WK_PER_ISA(wk_finish_stage)
#define wk_turn_prefetcher WK_PER_ISA(wk_turn_prefetcher)
#define wk_prefetch_inputs WK_PER_ISA(wk_prefetch_inputs)
#define wk_end_sweep WK_PER_ISA(wk_end_sweep)

void wk_start_sweep(const sweep *self);
void wk_finish_stage(const sweep *self, int64_t turn, stage which, range sequences, range columns);
/* Walks those sequences' rows in one of the arrays that a turn reads or writes, the widest first. */
enum { STREAMS = 3 };
prefetcher wk_turn_prefetcher(const sweep *self, int64_t turn, range sequences, int64_t stream);
/* At once, for a forward turn in which those sequences take part. */
void wk_prefetch_inputs(const sweep *self, int64_t turn, range sequences, range units);
void wk_end_sweep(const sweep *self);

#endif
