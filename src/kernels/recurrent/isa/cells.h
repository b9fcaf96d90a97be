/* What each kind of cell makes of its gates. */
#ifndef WK_KERNELS_ISA_CELLS_H
#define WK_KERNELS_ISA_CELLS_H

#include "kernels/math/vec_math.h"
#include "kernels/recurrent/recurrent.h"

/* One step of one sequence. In the first three, a gate lies `units` after the one before. */
typedef struct {
    const float *inputs, *recalled, *bias;
    const float *state; /* a GRU's hidden state, or an LSTM's cell */
    float *new_cell, *output;
    int64_t units;
} cell_row;

WK_INLINE vec load_units(const float *from, int lanes) {
    return lanes == LANES ? vec_load(from) : vec_load_first(from, lanes);
}

WK_INLINE void store_units(float *to, vec value, int lanes) {
    if (lanes == LANES)
        vec_store(to, value);
    else
        vec_store_first(to, value, lanes);
}

WK_INLINE vec gate_sum(const cell_row *row, int gate, int64_t unit, int lanes) {
    int64_t at = gate * row->units + unit;
    return load_units(row->inputs + at, lanes) + load_units(row->recalled + at, lanes);
}

WK_INLINE vec gru_output(const cell_row *row, int64_t unit, int lanes) {
    vec inputs[3], recalled[3];
    WK_UNROLL for (int gate = 0; gate < 3; gate++) {
        int64_t at = gate * row->units + unit;
        inputs[gate] = load_units(row->inputs + at, lanes);
        recalled[gate] = load_units(row->recalled + at, lanes) + load_units(row->bias + at, lanes);
    }
    vec reset = vec_sigmoid(inputs[0] + recalled[0]), keep = vec_sigmoid(inputs[1] + recalled[1]);
    vec candidate = vec_tanh(inputs[2] + reset * recalled[2]);
    return candidate + keep * (load_units(row->state + unit, lanes) - candidate);
}

WK_INLINE vec lstm_output(const cell_row *row, int64_t unit, int lanes) {
    vec admit = vec_sigmoid(gate_sum(row, 0, unit, lanes)), keep = vec_sigmoid(gate_sum(row, 1, unit, lanes));
    vec candidate = vec_tanh(gate_sum(row, 2, unit, lanes)),
        emit = vec_sigmoid(gate_sum(row, 3, unit, lanes));
    vec cell = keep * load_units(row->state + unit, lanes) + admit * candidate;
    store_units(row->new_cell + unit, cell, lanes);
    return emit * vec_tanh(cell);
}

WK_INLINE void apply_cell_to(wk_cell cell, const cell_row *row, int64_t unit, int lanes) {
    vec output;
    switch (cell) {
    case WK_TANH_CELL: output = vec_tanh(gate_sum(row, 0, unit, lanes)); break;
    case WK_RELU_CELL: output = vec_greater(vec_zero(), gate_sum(row, 0, unit, lanes)); break;
    case WK_GRU_CELL: output = gru_output(row, unit, lanes); break;
    default: output = lstm_output(row, unit, lanes); break;
    }
    store_units(row->output + unit, output, lanes);
}

static inline void apply_cell(wk_cell cell, cell_row row, int64_t unit, int64_t end) {
    for (; unit + LANES <= end; unit += LANES) apply_cell_to(cell, &row, unit, LANES);
    if (unit < end) apply_cell_to(cell, &row, unit, (int)(end - unit));
}

#endif
