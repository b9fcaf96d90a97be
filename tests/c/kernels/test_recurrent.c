/* Recurrent layers against plain loops in double precision, and the contract of kernel.h. */
#include "check.h"
#include "kernels/recurrent/recurrent.h"
#include "runtime/program.h"
#include "shape_rules.h"
#include <math.h>

typedef struct {
    wk_recurrence layer;
    wk_recurrence_arrays arrays;
    bool packs;
} problem;

static double sigmoid(double x) { return 1 / (1 + exp(-x)); }

/* One unit's output. `x` and `r` are its gates, and `state` is a GRU's hidden state or an LSTM's cell. */
static double expected_unit(wk_cell cell, const double *x, const double *r, double *state) {
    if (cell == WK_TANH_CELL) return tanh(x[0] + r[0]);
    if (cell == WK_RELU_CELL) return fmax(x[0] + r[0], 0);
    if (cell == WK_GRU_CELL) {
        double candidate = tanh(x[2] + sigmoid(x[0] + r[0]) * r[2]), keep = sigmoid(x[1] + r[1]);
        return (1 - keep) * candidate + keep * *state;
    }
    *state = sigmoid(x[1] + r[1]) * *state + sigmoid(x[0] + r[0]) * tanh(x[2] + r[2]);
    return sigmoid(x[3] + r[3]) * tanh(*state);
}

enum { MOST_UNITS = 600, MOST_STEPS = 7 };

static void expected_step(const problem *test, const float *inputs, double scale, double *hidden,
                          double *cell) {
    const wk_recurrence *layer = &test->layer;
    const wk_recurrence_arrays *arrays = &test->arrays;
    double outputs[MOST_UNITS] = {0};
    for (int64_t unit = 0; unit < layer->units; unit++) {
        double x[4] = {0}, r[4] = {0};
        for (int64_t gate = 0; gate < wk_gate_count(layer->cell); gate++) {
            const int64_t row = gate * layer->units + unit;
            x[gate] = scale * inputs[row];
            r[gate] = layer->cell == WK_GRU_CELL ? arrays->bias[row] : 0;
            for (int64_t k = 0; k < layer->width; k++)
                r[gate] +=
                    hidden[k] * arrays->weight[row * layer->weight_strides[0] + k * layer->weight_strides[1]];
        }
        outputs[unit] =
            expected_unit(layer->cell, x, r, wk_is_lstm(layer->cell) ? &cell[unit] : &hidden[unit]);
    }
    for (int64_t k = 0; k < layer->width; k++) {
        hidden[k] = layer->cell == WK_PROJECTED_LSTM_CELL ? 0 : outputs[k];
        for (int64_t unit = 0; layer->cell == WK_PROJECTED_LSTM_CELL && unit < layer->units; unit++)
            hidden[k] += outputs[unit] * arrays->projection[k * layer->units + unit];
    }
}

static int64_t step_size(const problem *test, int64_t step) {
    return test->layer.is_ragged ? test->arrays.sizes[step] : test->layer.batch;
}

static int64_t row_number(const problem *test, int64_t step, int64_t sequence) {
    while (step-- > 0) sequence += step_size(test, step);
    return sequence;
}

static const float *inputs_of(const problem *test, int64_t step, int64_t sequence) {
    const int64_t *strides = test->layer.input_strides;
    if (test->layer.is_ragged) return test->arrays.inputs + row_number(test, step, sequence) * strides[1];
    return test->arrays.inputs + step * strides[0] + sequence * strides[1];
}

/* Checks one sequence's results. Gives their dot product with what `gradient` takes for their gradients, when
 * the inputs and the first states are `scale` times as large. */
static double check_sequence(const problem *test, const problem *gradient, int64_t sequence, double scale) {
    const wk_recurrence *layer = &test->layer;
    const wk_recurrence_arrays *arrays = &test->arrays;
    double hidden[MOST_UNITS] = {0}, cell[MOST_UNITS] = {0}, dot = 0;
    for (int64_t k = 0; k < layer->width; k++)
        hidden[k] = scale * arrays->hidden[sequence * layer->width + k];
    for (int64_t k = 0; k < layer->units; k++) cell[k] = scale * arrays->cell[sequence * layer->units + k];
    for (int64_t turn = 0; turn < layer->steps; turn++) {
        const int64_t step = layer->is_reversed ? layer->steps - 1 - turn : turn;
        if (sequence >= step_size(test, step)) continue;
        expected_step(test, inputs_of(test, step, sequence), scale, hidden, cell);
        const float *actual = arrays->outputs + row_number(test, step, sequence) * layer->width;
        for (int64_t k = 0; k < layer->width; k++) {
            CHECK(fabs(actual[k] - hidden[k]) < 1e-5, "cell %d, step %d: %g is not %g", layer->cell,
                  (int)step, actual[k], hidden[k]);
            dot += hidden[k] * inputs_of(gradient, step, sequence)[k];
        }
    }
    for (int64_t k = 0; k < layer->width; k++) {
        CHECK(fabs(arrays->last_hidden[sequence * layer->last_stride + k] - hidden[k]) < 1e-5,
              "the last state");
        dot += hidden[k] * gradient->arrays.hidden[sequence * layer->width + k];
    }
    for (int64_t k = 0; wk_is_lstm(layer->cell) && k < layer->units; k++) {
        CHECK(fabs(arrays->last_cell[sequence * layer->last_stride + k] - cell[k]) < 1e-5, "the last cell");
        dot += cell[k] * gradient->arrays.cell[sequence * layer->units + k];
    }
    return dot;
}

static double dot_of(const float *a, const float *b, int64_t count) {
    double dot = 0;
    for (int64_t i = 0; i < count; i++) dot += (double)a[i] * b[i];
    return dot;
}

/* The gradient, in the direction of the inputs and first states themselves, against a difference quotient. */
static void check_values(const problem *test, const problem *gradient) {
    const wk_recurrence *layer = &test->layer;
    const int64_t columns = wk_gate_count(layer->cell) * layer->units;
    for (int64_t sequence = 0; sequence < layer->batch; sequence++) {
        const int64_t last = sequence * layer->last_stride;
        const double expected = 1e8 * (check_sequence(test, gradient, sequence, 1 + 1e-8) -
                                       check_sequence(test, gradient, sequence, 1));
        double actual = dot_of(gradient->arrays.last_hidden + last,
                               test->arrays.hidden + sequence * layer->width, layer->width);
        actual += dot_of(gradient->arrays.last_cell + last, test->arrays.cell + sequence * layer->units,
                         wk_is_lstm(layer->cell) * layer->units);
        for (int64_t step = 0; step < layer->steps && sequence < step_size(test, step); step++)
            actual += dot_of(gradient->arrays.outputs + row_number(test, step, sequence) * columns,
                             inputs_of(test, step, sequence), columns);
        CHECK(fabs(actual - expected) < 1e-4, "cell %d: the slope is %g, not %g", layer->cell, actual,
              expected);
    }
}

static void run(const wk_workspace *workspace, void *context) {
    problem *test = context;
    const wk_recurrence_kernel *kernel = wk_recurrences(workspace->target.isa);
    float *packed = test->packs ? malloc(kernel->needs(&test->layer, 1).packed_bytes) : NULL;
    if (packed) kernel->pack(&test->layer, test->arrays.weight, packed, workspace->team);
    test->arrays.packed = packed;
    kernel->run(&test->layer, &test->arrays, workspace);
    free(packed);
}

static void run_on(wk_target target, problem *test) {
    with_workspace(target, wk_recurrences(target.isa)->needs(&test->layer, target.threads).scratch, run,
                   test);
}

/* Scaled as a layer's are at the start, so that errors do not grow from step to step. */
static float *random_weights(int64_t rows, int64_t columns) {
    float *weights = random_floats(rows * columns);
    for (int64_t i = 0; i < rows * columns; i++) weights[i] /= sqrtf((float)columns);
    return weights;
}

static int64_t output_count(const wk_recurrence *layer) {
    return layer->rows * (layer->is_gradient ? wk_gate_count(layer->cell) * layer->units : layer->width);
}

static void add_results(problem *test, bool has_outputs, bool has_last) {
    const wk_recurrence *layer = &test->layer;
    test->arrays.outputs = has_outputs ? random_floats(output_count(layer)) : NULL;
    test->arrays.last_hidden = has_last ? random_floats(layer->batch * layer->last_stride) : NULL;
    test->arrays.last_cell = has_last ? test->arrays.last_hidden + layer->width : NULL;
}

static void free_results(const problem *test) {
    free(test->arrays.outputs);
    free(test->arrays.last_hidden);
}

/* The bits do not depend on threads, packing, or which results are wanted. */
static void check_bits(wk_isa isa, const problem *test) {
    const size_t outputs = 4 * (size_t)output_count(&test->layer);
    const size_t states = 4 * (size_t)(test->layer.batch * test->layer.last_stride);
    for (int variant = 0; variant < 3; variant++) {
        problem other = *test;
        other.packs = variant != 1;
        other.arrays.recalled = NULL;
        if (!test->layer.is_gradient) other.arrays.saved = NULL;
        add_results(&other, variant != 2, variant != 0);
        run_on((wk_target){isa, (int[]){1, 3, 2}[variant]}, &other);
        CHECK(!other.arrays.outputs || !memcmp(other.arrays.outputs, test->arrays.outputs, outputs),
              "the outputs of variant %d differ", variant);
        CHECK(!other.arrays.last_hidden ||
                  !memcmp(other.arrays.last_hidden, test->arrays.last_hidden, states),
              "the last states of variant %d differ", variant);
        free_results(&other);
    }
}

static void check_layer(wk_isa isa, wk_cell cell, int64_t steps, int64_t batch, int64_t units) {
    const int64_t width = cell == WK_PROJECTED_LSTM_CELL ? random_between(1, units + 3) : units;
    const int64_t columns = wk_gate_count(cell) * units;
    problem test = {.layer = {cell,
                              false,
                              random_between(0, 1),
                              random_between(0, 1),
                              steps,
                              batch,
                              0,
                              units,
                              width,
                              {batch * columns, columns},
                              {width, 1},
                              width + wk_is_lstm(cell) * units}};
    int64_t sizes[MOST_STEPS] = {batch};
    for (int step = 1; step < steps; step++)
        sizes[step] = random_between(sizes[step - 1] / 2 + 1, sizes[step - 1]);
    test.arrays.sizes = sizes;
    const int64_t rows = test.layer.rows = row_number(&test, steps, 0);
    float *all[] = {random_floats(rows * columns),
                    random_weights(columns, width),
                    random_floats(batch * width),
                    random_floats(columns),
                    random_floats(batch * units),
                    random_weights(width, units),
                    random_floats(rows * wk_saved_columns(&test.layer)),
                    random_floats(rows * width),
                    random_floats(batch * width),
                    random_floats(batch * units),
                    random_floats(rows * wk_recalled_columns(&test.layer))};
    if (random_between(0, 2) == 0) memset(all[2], 0, sizeof(float) * (size_t)(batch * width));
    test.arrays =
        (wk_recurrence_arrays){all[0], all[1], NULL, all[2], all[3], all[4], all[5], sizes, .saved = all[6]};
    if (!test.layer.is_ragged && random_between(0, 1)) { /* batch first, and flipped */
        test.layer.input_strides[0] = -columns, test.layer.input_strides[1] = steps * columns;
        test.arrays.inputs += (steps - 1) * columns;
    }
    if (random_between(0, 3) == 0) test.layer.weight_strides[0] = 1, test.layer.weight_strides[1] = columns;
    problem gradient = test;
    gradient.layer.is_gradient = true;
    gradient.layer.input_strides[0] = batch * width, gradient.layer.input_strides[1] = width;
    gradient.arrays.inputs = all[7], gradient.arrays.hidden = all[8], gradient.arrays.cell = all[9];
    gradient.arrays.recalled = all[10];
    for (int i = 0; i < 2; i++) {
        problem *each = i ? &gradient : &test;
        add_results(each, true, true);
        run_on((wk_target){isa, 1}, each);
        check_bits(isa, each);
    }
    check_values(&test, &gradient);
    free_results(&test);
    free_results(&gradient);
    for (int i = 0; i < WK_COUNT_OF(all); i++) free(all[i]);
}

static void check_shape_rules(wk_cell cell) {
    const int64_t columns = 5 * wk_gate_count(cell), width = cell == WK_PROJECTED_LSTM_CELL ? 3 : 5;
    const int64_t saved = wk_saved_columns(&(wk_recurrence){cell, .units = 5, .width = width});
    const wk_shape bias = {cell == WK_GRU_CELL, {columns}},
                   state = wk_is_lstm(cell) ? (wk_shape){2, {2, 5}} : bias;
    valid_node node = {
        (wk_op)(WK_OP_rnn_tanh + cell),
        {{3, {7, 2, columns}}, {2, {columns, width}}, {2, {2, width}}, state, {2 * (width == 3), {3, 5}}},
        .dtypes = {[5] = WK_I64},
        .result = {3, {7, 2, width}},
        .free_axes = {1}};
    check_shape_rule(&node);
    node.op = WK_OP_recurrence;
    node.attribute_count = 2, node.attributes[0] = cell, node.ends[0] = WK_PROJECTED_LSTM_CELL + 1,
    node.ends[1] = 2;
    check_shape_rule(&node);
    node.op = WK_OP_recurrence_grad;
    node.shapes[0] = (wk_shape){2, {7, width}}, node.shapes[3].rank *= wk_is_lstm(cell);
    node.shapes[5] = (wk_shape){1, {7}}, node.shapes[6] = (wk_shape){2, {7, saved}};
    node.result = (wk_shape){2, {7, columns}};
    node.free_axes[0] = 0;
    node.free_axes[2] = !wk_is_lstm(cell); /* the batch, which only a cell repeats */
    check_shape_rule(&node);
}

int main(void) {
    for (wk_cell cell = WK_TANH_CELL; cell <= WK_PROJECTED_LSTM_CELL; cell++) {
        check_shape_rules(cell);
        FOR_EACH_ISA(isa) {
            for (int i = 0; i < 12; i++)
                check_layer(isa, cell, random_between(1, MOST_STEPS), random_between(1, 14),
                            random_between(1, 70));
            check_layer(isa, cell, 2 + cell, 2, 530);  /* two slices, and threads share the units */
            check_layer(isa, cell, 6 - cell, 200, 40); /* threads share the rows */
        }
    }
    return 0;
}
