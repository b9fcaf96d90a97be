/* What each kind of cell makes of its gates, and the gradient of that. */
#ifndef WK_KERNELS_ISA_CELLS_H
#define WK_KERNELS_ISA_CELLS_H

#include "kernels/math/vec_math.h"
#include "kernels/recurrent/recurrent.h"

/* Up to a vector of neighbouring units. In an array with several parts, each lies `pitch` after the last. */
typedef struct {
    int64_t first, pitch;
    int lanes;
} unit_lanes;

WK_INLINE vec load_part(const float *row, int part, unit_lanes at) {
    const float *from = row + part * at.pitch + at.first;
    return at.lanes == LANES ? vec_load(from) : vec_load_first(from, at.lanes);
}

WK_INLINE void store_part(float *row, int part, unit_lanes at, vec value) {
    float *to = row + part * at.pitch + at.first;
    if (at.lanes == LANES)
        vec_store(to, value);
    else
        vec_store_first(to, value, at.lanes);
}

/* Nothing for a NULL row. */
WK_INLINE void store_parts(float *row, int count, unit_lanes at, const vec *values) {
    if (!row) return;
    WK_UNROLL for (int part = 0; part < count; part++) store_part(row, part, at, values[part]);
}

/* The parts that a row saves, behind its first hidden state. */
enum { RESET, UPDATE, NEW, RECALLED_NEW };
enum { ADMIT, KEEP, CANDIDATE, EMIT, OLD_CELL, EMITTED };

typedef struct {
    const float *inputs, *recalled, *bias, *hidden;
    float *cell, *output;
    float *saved; /* its parts, or NULL */
    float *gates; /* where the first pass leaves them: `saved`, or else `recalled` */
} cell_row;

WK_INLINE vec gate_sum(const cell_row *row, int gate, unit_lanes at) {
    return load_part(row->inputs, gate, at) + load_part(row->recalled, gate, at);
}

WK_INLINE vec gru_recalled(const cell_row *row, int gate, unit_lanes at) {
    return load_part(row->recalled, gate, at) + load_part(row->bias, gate, at);
}

/* A cell is two long chains of dependent operations. With a pass over the row for each, the processor can
 * overlap those of several vectors. */
WK_INLINE void open_gate(wk_cell kind, const cell_row *row, int gate, unit_lanes at) {
    const vec sum = kind == WK_GRU_CELL ? load_part(row->inputs, gate, at) + gru_recalled(row, gate, at)
                                        : gate_sum(row, gate, at);
    store_part(row->gates, gate, at,
               wk_is_lstm(kind) && gate == CANDIDATE ? vec_tanh(sum) : vec_sigmoid(sum));
}

WK_INLINE int first_pass_gates(wk_cell kind) { return wk_is_lstm(kind) ? 4 : kind == WK_GRU_CELL ? 2 : 0; }

WK_INLINE vec gru_output(const cell_row *row, unit_lanes at) {
    const vec recalled = gru_recalled(row, NEW, at);
    const vec candidate =
        vec_tanh(load_part(row->inputs, NEW, at) + load_part(row->gates, RESET, at) * recalled);
    if (row->saved) {
        store_part(row->saved, NEW, at, candidate);
        store_part(row->saved, RECALLED_NEW, at, recalled);
    }
    return candidate + load_part(row->gates, UPDATE, at) * (load_part(row->hidden, 0, at) - candidate);
}

WK_INLINE vec lstm_output(wk_cell kind, const cell_row *row, unit_lanes at) {
    const vec old = load_part(row->cell, 0, at);
    const vec cell = load_part(row->gates, KEEP, at) * old +
                     load_part(row->gates, ADMIT, at) * load_part(row->gates, CANDIDATE, at);
    const vec output = load_part(row->gates, EMIT, at) * vec_tanh(cell);
    store_part(row->cell, 0, at, cell);
    if (row->saved) store_part(row->saved, OLD_CELL, at, old);
    if (row->saved && kind == WK_PROJECTED_LSTM_CELL) store_part(row->saved, EMITTED, at, output);
    return output;
}

WK_INLINE void apply_cell(wk_cell kind, const cell_row *row, unit_lanes at) {
    vec output;
    if (wk_is_lstm(kind)) {
        output = lstm_output(kind, row, at);
    } else if (kind == WK_GRU_CELL) {
        output = gru_output(row, at);
    } else {
        vec sum = gate_sum(row, 0, at);
        output = kind == WK_TANH_CELL ? vec_tanh(sum) : vec_greater(vec_zero(), sum);
        store_parts(row->saved, 1, at, &output);
    }
    store_part(row->output, 0, at, output);
}

/* All but `saved` and `hidden` are gradients. */
typedef struct {
    const float *saved, *hidden;
    const float *output, *later; /* the two terms of the output's; with a projection, `later` is all of it */
    float *cell;                 /* an LSTM's cell's, or what passes a GRU's gates by */
    float *recalled, *inputs;    /* the second may be NULL */
} gradient_row;

WK_INLINE void gru_gradient(const gradient_row *row, unit_lanes at, vec output) {
    vec reset = load_part(row->saved, RESET, at), update = load_part(row->saved, UPDATE, at);
    vec candidate = load_part(row->saved, NEW, at), gates[3];
    output += load_part(row->cell, 0, at);
    gates[NEW] = output * (1 - update) * (1 - candidate * candidate);
    gates[UPDATE] = output * (load_part(row->hidden, 0, at) - candidate) * (1 - update) * update;
    gates[RESET] = gates[NEW] * load_part(row->saved, RECALLED_NEW, at) * (1 - reset) * reset;
    store_parts(row->inputs, 3, at, gates);
    gates[NEW] *= reset;
    store_parts(row->recalled, 3, at, gates);
    store_part(row->cell, 0, at, output * update);
}

WK_INLINE void lstm_gradient(const gradient_row *row, unit_lanes at, vec output) {
    vec admit = load_part(row->saved, ADMIT, at), keep = load_part(row->saved, KEEP, at);
    vec candidate = load_part(row->saved, CANDIDATE, at), emit = load_part(row->saved, EMIT, at);
    vec old = load_part(row->saved, OLD_CELL, at), squashed = vec_tanh(keep * old + admit * candidate);
    vec cell = output * emit * (1 - squashed * squashed) + load_part(row->cell, 0, at);
    const vec gates[] = {cell * candidate * (1 - admit) * admit, cell * old * (1 - keep) * keep,
                         cell * admit * (1 - candidate * candidate), output * squashed * (1 - emit) * emit};
    store_parts(row->inputs, 4, at, gates);
    store_parts(row->recalled, 4, at, gates);
    store_part(row->cell, 0, at, cell * keep);
}

WK_INLINE void apply_gradient(wk_cell kind, const gradient_row *row, unit_lanes at) {
    vec output = load_part(row->later, 0, at);
    if (kind != WK_PROJECTED_LSTM_CELL) output += load_part(row->output, 0, at);
    if (wk_is_lstm(kind)) {
        lstm_gradient(row, at, output);
    } else if (kind == WK_GRU_CELL) {
        gru_gradient(row, at, output);
    } else {
        vec value = load_part(row->saved, 0, at);
        vec gate = kind == WK_TANH_CELL ? output * (1 - value * value) : vec_keep(~(value <= 0), output);
        store_parts(row->inputs, 1, at, &gate);
        store_parts(row->recalled, 1, at, &gate);
    }
}

#endif
