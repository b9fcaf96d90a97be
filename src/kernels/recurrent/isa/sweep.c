#include "kernels/recurrent/isa/sweep.h"
#include "kernels/recurrent/isa/cells.h"

/* Runs `call`, in which `at` stands for each vector of `columns` in turn. */
#define FOR_LANES(columns, part_pitch, call)                                                                 \
    do {                                                                                                     \
        unit_lanes at = {(columns).first, part_pitch, LANES};                                                \
        for (; at.first + LANES <= (columns).end; at.first += LANES) (call);                                 \
        at.lanes = (int)((columns).end - at.first);                                                          \
        if (at.lanes) (call);                                                                                \
    } while (0)

static void copy_columns(float *to, const float *from, range columns) {
    FOR_LANES(columns, 0, store_part(to, 0, at, load_part(from, 0, at)));
}

static void copy_rows(matrix to, matrix from, range rows, int64_t columns) {
    for (int64_t row = rows.first; to.first && row < rows.end; row++)
        copy_columns(row_of(to, row), row_of(from, row), (range){0, columns});
}

/* NULL for an array that is not wanted. */
static float *row_in(float *array, int64_t row, int64_t columns) {
    return array ? array + row * columns : NULL;
}

static const float *inputs_of(const sweep *self, int64_t step, int64_t sequence) {
    const int64_t *strides = self->layer->input_strides;
    if (self->layer->is_ragged) return self->arrays->inputs + (self->starts[step] + sequence) * strides[1];
    return self->arrays->inputs + step * strides[0] + sequence * strides[1];
}

void wk_start_sweep(const sweep *self) {
    const wk_recurrence *layer = self->layer;
    const wk_recurrence_arrays *arrays = self->arrays;
    self->starts[0] = 0;
    for (int64_t step = 0, size = layer->batch; step < layer->steps; step++) {
        if (layer->is_ragged) size = wk_min(size, wk_max(arrays->sizes[step], 0));
        size = wk_min(size, layer->rows - self->starts[step]);
        self->starts[step + 1] = self->starts[step] + size;
    }
    const range all = {0, layer->batch};
    const matrix hidden = {(float *)arrays->hidden, layer->width};
    copy_rows(layer->is_gradient ? self->later : self->states[0], hidden, all, layer->width);
    /* In reverse, a sequence may join in any turn. */
    if (layer->is_ragged && !layer->is_gradient) copy_rows(self->states[1], hidden, all, layer->width);
    if (wk_is_lstm(layer->cell))
        copy_rows(self->cell, (matrix){(float *)arrays->cell, layer->units}, all, layer->units);
    if (layer->cell == WK_GRU_CELL && layer->is_gradient)
        memset(self->cell.first, 0, sizeof(float) * (size_t)(layer->batch * self->cell.stride));
}

static void store_hidden(const sweep *self, int64_t turn, range sequences, range columns) {
    const wk_recurrence_arrays *arrays = self->arrays;
    const int64_t start = self->starts[step_of(self->layer, turn)], saved = wk_saved_columns(self->layer);
    for (int64_t sequence = sequences.first; sequence < sequences.end; sequence++) {
        const int64_t row = start + sequence;
        if (arrays->outputs)
            copy_columns(arrays->outputs + row * self->layer->width,
                         row_of(self->states[(turn + 1) % 2], sequence), columns);
        if (arrays->saved)
            copy_columns(arrays->saved + row * saved, row_of(self->states[turn % 2], sequence), columns);
    }
}

WK_INLINE void apply_cells(wk_cell kind, const sweep *self, int64_t turn, range sequences, range units) {
    const wk_recurrence *layer = self->layer;
    const int64_t step = step_of(layer, turn), pitch = layer->units;
    const matrix outputs = kind == WK_PROJECTED_LSTM_CELL ? self->emitted : self->states[(turn + 1) % 2];
    for (int64_t sequence = sequences.first; sequence < sequences.end; sequence++) {
        float *saved = row_in(self->arrays->saved, self->starts[step] + sequence, wk_saved_columns(layer));
        const cell_row row = {.inputs = inputs_of(self, step, sequence),
                              .recalled = row_of(self->sums, sequence),
                              .bias = self->arrays->bias,
                              .hidden = row_of(self->states[turn % 2], sequence),
                              .cell = row_of(self->cell, sequence),
                              .output = row_of(outputs, sequence),
                              .saved = saved ? saved + layer->width : NULL,
                              .gates = saved ? saved + layer->width : row_of(self->sums, sequence)};
        WK_UNROLL for (int gate = 0; gate < first_pass_gates(kind); gate++)
            FOR_LANES(units, pitch, open_gate(kind, &row, gate, at));
        FOR_LANES(units, pitch, apply_cell(kind, &row, at));
    }
}

WK_INLINE void apply_gradients(wk_cell kind, const sweep *self, int64_t turn, range sequences, range units) {
    const wk_recurrence *layer = self->layer;
    const wk_recurrence_arrays *arrays = self->arrays;
    const int64_t step = step_of(layer, turn), pitch = layer->units, columns = wk_gate_count(kind) * pitch;
    for (int64_t sequence = sequences.first; sequence < sequences.end; sequence++) {
        const int64_t number = self->starts[step] + sequence;
        const float *saved = arrays->saved + number * wk_saved_columns(layer);
        const gradient_row row = {
            .saved = saved + layer->width,
            .hidden = saved,
            .output = inputs_of(self, step, sequence),
            .later = row_of(kind == WK_PROJECTED_LSTM_CELL ? self->sums : self->later, sequence),
            .cell = row_of(self->cell, sequence),
            .recalled = row_of(self->states[(turn + 1) % 2], sequence),
            .inputs = row_in(arrays->outputs, number, columns)};
        FOR_LANES(units, pitch, apply_gradient(kind, &row, at));
        for (int64_t gate = 0; kind == WK_GRU_CELL && arrays->recalled && gate < columns; gate += pitch)
            copy_columns(arrays->recalled + number * columns + gate, row.recalled + gate, units);
    }
}

/* The whole gradient of a projected output. */
static void add_outputs(const sweep *self, int64_t turn, range sequences, range columns) {
    const int64_t step = step_of(self->layer, turn);
    for (int64_t sequence = sequences.first; sequence < sequences.end; sequence++) {
        const float *output = inputs_of(self, step, sequence), *later = row_of(self->later, sequence);
        float *sum = row_of(self->emitted, sequence);
        float *kept = row_in(self->arrays->recalled, self->starts[step] + sequence, self->layer->width);
        FOR_LANES(columns, 0, store_part(sum, 0, at, load_part(later, 0, at) + load_part(output, 0, at)));
        if (kept) copy_columns(kept, sum, columns);
    }
}

WK_INLINE void finish_as(wk_cell kind, const sweep *self, int64_t turn, stage which, range sequences,
                         range columns) {
    const bool is_last = kind != WK_PROJECTED_LSTM_CELL || which == PROJECTION;
    if (!self->layer->is_gradient) {
        if (which == RECALL) apply_cells(kind, self, turn, sequences, columns);
        if (is_last) store_hidden(self, turn, sequences, columns);
    } else if (is_last) {
        apply_gradients(kind, self, turn, sequences, columns);
    } else {
        add_outputs(self, turn, sequences, columns);
    }
}

void wk_finish_stage(const sweep *self, int64_t turn, stage which, range sequences, range columns) {
    sequences.end = wk_min(sequences.end, turn_size(self, turn));
    if (sequences.end <= sequences.first) return;
    switch (self->layer->cell) {
    case WK_TANH_CELL: finish_as(WK_TANH_CELL, self, turn, which, sequences, columns); break;
    case WK_RELU_CELL: finish_as(WK_RELU_CELL, self, turn, which, sequences, columns); break;
    case WK_GRU_CELL: finish_as(WK_GRU_CELL, self, turn, which, sequences, columns); break;
    case WK_LSTM_CELL: finish_as(WK_LSTM_CELL, self, turn, which, sequences, columns); break;
    default: finish_as(WK_PROJECTED_LSTM_CELL, self, turn, which, sequences, columns); break;
    }
}

static prefetcher rows_of(const float *array, int64_t first, int64_t count, int64_t columns) {
    return array ? prefetch_runs((intptr_t)(array + first * columns), 1, count * columns, 0)
                 : (prefetcher){0};
}

prefetcher wk_turn_prefetcher(const sweep *self, int64_t turn, range sequences, int64_t stream) {
    const wk_recurrence *layer = self->layer;
    const int64_t count = wk_min(sequences.end, turn_size(self, turn)) - sequences.first;
    if (count <= 0) return (prefetcher){0};
    const int64_t step = step_of(layer, turn), first = self->starts[step] + sequences.first;
    const int64_t gates = wk_gate_count(layer->cell) * layer->units;
    if (stream == 0) return rows_of(self->arrays->saved, first, count, wk_saved_columns(layer));
    /* The array that has all gates comes before the narrow one. */
    if ((stream == 1) == layer->is_gradient)
        return rows_of(self->arrays->outputs, first, count, layer->is_gradient ? gates : layer->width);
    return prefetch_runs((intptr_t)inputs_of(self, step, sequences.first), count,
                         layer->is_gradient ? layer->width : gates, layer->input_strides[1]);
}

void wk_prefetch_inputs(const sweep *self, int64_t turn, range sequences, range units) {
    const wk_recurrence *layer = self->layer;
    for (int64_t sequence = sequences.first; sequence < sequences.end; sequence++) {
        const float *gate = inputs_of(self, step_of(layer, turn), sequence);
        for (int64_t left = wk_gate_count(layer->cell); left > 0; left--, gate += layer->units)
            for (int64_t unit = units.first; unit < units.end; unit += WK_LINE_FLOATS)
                prefetch_address((intptr_t)(gate + unit));
    }
}

void wk_end_sweep(const sweep *self) {
    const wk_recurrence *layer = self->layer;
    const range all = {0, layer->batch};
    const matrix hidden = {self->arrays->last_hidden, layer->last_stride};
    if (wk_is_lstm(layer->cell))
        copy_rows((matrix){self->arrays->last_cell, layer->last_stride}, self->cell, all, layer->units);
    if (!layer->is_gradient) {
        for (int64_t turn = 0; turn <= layer->steps; turn++) {
            const range ended = {turn_size(self, turn), turn ? turn_size(self, turn - 1) : layer->batch};
            copy_rows(hidden, self->states[turn % 2], ended, layer->width);
        }
        return;
    }
    for (int64_t sequence = 0; layer->cell == WK_GRU_CELL && sequence < layer->batch; sequence++) {
        float *later = row_of(self->later, sequence), *passed = row_of(self->cell, sequence);
        FOR_LANES(((range){0, layer->width}), 0,
                  store_part(later, 0, at, load_part(later, 0, at) + load_part(passed, 0, at)));
    }
    copy_rows(hidden, self->later, all, layer->width);
}
