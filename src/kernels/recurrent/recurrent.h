/* One direction of a recurrent layer, or its gradient, over all steps. ops.def has the arithmetic, and
 * kernel.h the contract. */
#ifndef WK_KERNELS_RECURRENT_H
#define WK_KERNELS_RECURRENT_H

#include "kernels/kernel.h"

/* As `recurrence` numbers them, which is also the order of their own ops. */
typedef enum { WK_TANH_CELL, WK_RELU_CELL, WK_GRU_CELL, WK_LSTM_CELL, WK_PROJECTED_LSTM_CELL } wk_cell;

static inline bool wk_is_lstm(wk_cell cell) { return cell >= WK_LSTM_CELL; }
static inline int64_t wk_gate_count(wk_cell cell) {
    return wk_is_lstm(cell) ? 4 : cell == WK_GRU_CELL ? 3 : 1;
}

/* A row is one step of one sequence. */
typedef struct {
    wk_cell cell;
    bool is_gradient, is_reversed;
    bool is_ragged; /* the steps' sizes say how many sequences each has */
    int64_t steps, batch, rows;
    int64_t units, width; /* of a gate, and of the hidden state: they differ only with a projection */
    /* Anything, zero and negative included. Ragged inputs have only the second, from row to row. */
    int64_t input_strides[2], weight_strides[2];
    int64_t last_stride; /* between the sequences of the last states */
} wk_recurrence;

static inline int64_t wk_saved_columns(const wk_recurrence *layer) {
    static const int64_t parts[] = {1, 1, 4, 5, 6};
    return layer->width + parts[layer->cell] * layer->units;
}

/* Of the gradient's third result. */
static inline int64_t wk_recalled_columns(const wk_recurrence *layer) {
    return layer->cell == WK_GRU_CELL ? 3 * layer->units : layer->width;
}

/* Those without strides above are dense, and a result that is not wanted is NULL. The gradient runs the other
 * way: it takes the gradients of the outputs and last states as `inputs`, `hidden` and `cell`, and gives
 * those of the inputs and first states as `outputs`, `last_hidden` and `last_cell`. */
typedef struct {
    const float *inputs;            /* [steps][batch][gates * units] */
    const float *weight, *packed;   /* [gates * units][width]; and as `pack` left it, or NULL */
    const float *hidden;            /* [batch][width] */
    const float *bias;              /* a GRU's: [gates * units] */
    const float *cell;              /* an LSTM's: [batch][units] */
    const float *projection;        /* [width][units] */
    const int64_t *sizes;           /* [steps], if ragged */
    float *outputs;                 /* [rows][width] */
    float *last_hidden, *last_cell; /* as `hidden` and `cell` */
    float *saved;                   /* [rows][wk_saved_columns]: written, or by the gradient read */
    float *recalled;                /* the gradient's third result */
} wk_recurrence_arrays;

typedef struct {
    wk_kernel_needs (*needs)(const wk_recurrence *layer, int threads);
    void (*pack)(const wk_recurrence *layer, const float *weight, float *packed, wk_team *team);
    void (*run)(const wk_recurrence *layer, const wk_recurrence_arrays *arrays,
                const wk_workspace *workspace);
} wk_recurrence_kernel;

WK_DECLARE_PER_ISA(wk_recurrence_kernel, wk_recurrences)

#endif
