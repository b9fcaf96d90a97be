/* One direction of a recurrent layer, over all its steps. ops.def has the arithmetic, and kernel.h the
 * contract. */
#ifndef WK_KERNELS_RECURRENT_H
#define WK_KERNELS_RECURRENT_H

#include "kernels/kernel.h"

/* In the order of their ops. */
typedef enum { WK_TANH_CELL, WK_RELU_CELL, WK_GRU_CELL, WK_LSTM_CELL, WK_PROJECTED_LSTM_CELL } wk_cell;

static inline bool wk_is_lstm(wk_cell cell) { return cell >= WK_LSTM_CELL; }
static inline int64_t wk_gate_count(wk_cell cell) {
    return wk_is_lstm(cell) ? 4 : cell == WK_GRU_CELL ? 3 : 1;
}

typedef struct {
    wk_cell cell;
    int64_t steps, batch;
    int64_t units, width; /* of a gate, and of the hidden state: they differ only with a projection */
    int64_t input_strides[2], weight_strides[2]; /* anything, zero and negative included */
} wk_recurrence;

/* Those without strides above are dense. */
typedef struct {
    const float *inputs;          /* [steps][batch][gates * units] */
    const float *weight, *packed; /* [gates * units][width]; and as `pack` left it, or NULL */
    const float *hidden;          /* [batch][width] */
    const float *bias;            /* a GRU's: [gates * units] */
    const float *cell;            /* an LSTM's: [batch][units] */
    const float *projection;      /* [width][units] */
    float *outputs, *last_cell;   /* [steps][batch][width], and as `cell`; NULL if not wanted */
} wk_recurrence_arrays;

typedef struct {
    wk_kernel_needs (*needs)(const wk_recurrence *layer, int threads);
    void (*pack)(const wk_recurrence *layer, const float *weight, float *packed, wk_team *team);
    void (*run)(const wk_recurrence *layer, const wk_recurrence_arrays *arrays,
                const wk_workspace *workspace);
} wk_recurrence_kernel;

WK_DECLARE_PER_ISA(wk_recurrence_kernel, wk_recurrences)

#endif
