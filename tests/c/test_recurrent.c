/* Recurrent layers against plain loops in double precision, and the contract of kernel.h. */
#include "check.h"
#include "ir/graph.h"
#include "kernels/recurrent/recurrent.h"
#include "runtime/program.h"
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

enum { MOST_UNITS = 600 };

static void expected_step(const problem *test, const float *inputs, double *hidden, double *cell) {
    const wk_recurrence *layer = &test->layer;
    const wk_recurrence_arrays *arrays = &test->arrays;
    double outputs[MOST_UNITS] = {0};
    for (int64_t unit = 0; unit < layer->units; unit++) {
        double x[4] = {0}, r[4] = {0};
        for (int64_t gate = 0; gate < wk_gate_count(layer->cell); gate++) {
            const int64_t row = gate * layer->units + unit;
            x[gate] = inputs[row];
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

static void check_values(const problem *test) {
    const wk_recurrence *layer = &test->layer;
    const wk_recurrence_arrays *arrays = &test->arrays;
    for (int64_t row = 0; row < layer->batch; row++) {
        double hidden[MOST_UNITS] = {0}, cell[MOST_UNITS] = {0};
        for (int64_t k = 0; k < layer->width; k++) hidden[k] = arrays->hidden[row * layer->width + k];
        for (int64_t k = 0; k < layer->units; k++) cell[k] = arrays->cell[row * layer->units + k];
        for (int64_t step = 0; step < layer->steps; step++) {
            expected_step(test,
                          arrays->inputs + step * layer->input_strides[0] + row * layer->input_strides[1],
                          hidden, cell);
            const float *actual = arrays->outputs + (step * layer->batch + row) * layer->width;
            for (int64_t k = 0; k < layer->width; k++)
                CHECK(fabs(actual[k] - hidden[k]) < 1e-5, "cell %d, step %d: %g is not %g", layer->cell,
                      (int)step, actual[k], hidden[k]);
        }
        for (int64_t k = 0; wk_is_lstm(layer->cell) && k < layer->units; k++)
            CHECK(fabs(arrays->last_cell[row * layer->units + k] - cell[k]) < 1e-5, "the last cell differs");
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

/* The bits do not depend on threads, packing, or which results are wanted. */
static void check_bits(wk_isa isa, const problem *test) {
    const int64_t outputs = test->layer.steps * test->layer.batch * test->layer.width;
    const int64_t cells = test->layer.batch * test->layer.units;
    for (int variant = 0; variant < 3; variant++) {
        problem other = *test;
        other.packs = variant != 1;
        other.arrays.outputs = variant == 2 && wk_is_lstm(test->layer.cell) ? NULL : random_floats(outputs);
        other.arrays.last_cell = variant == 0 || !wk_is_lstm(test->layer.cell) ? NULL : random_floats(cells);
        run_on((wk_target){isa, (int[]){1, 3, 2}[variant]}, &other);
        CHECK(!other.arrays.outputs ||
                  !memcmp(other.arrays.outputs, test->arrays.outputs, 4 * (size_t)outputs),
              "the outputs of variant %d differ", variant);
        CHECK(!other.arrays.last_cell ||
                  !memcmp(other.arrays.last_cell, test->arrays.last_cell, 4 * (size_t)cells),
              "the last cell of variant %d differs", variant);
        free(other.arrays.outputs);
        free(other.arrays.last_cell);
    }
}

static void check_layer(wk_isa isa, wk_cell cell, int64_t steps, int64_t batch, int64_t units) {
    const int64_t width = cell == WK_PROJECTED_LSTM_CELL ? random_between(1, units + 3) : units;
    const int64_t columns = wk_gate_count(cell) * units;
    problem test = {.layer = {cell, steps, batch, units, width, {batch * columns, columns}, {width, 1}}};
    float *all[] = {random_floats(steps * batch * columns), random_weights(columns, width),
                    random_floats(batch * width),           random_floats(columns),
                    random_floats(batch * units),           random_weights(width, units),
                    random_floats(steps * batch * width),   random_floats(batch * units)};
    test.arrays =
        (wk_recurrence_arrays){all[0], all[1], NULL, all[2], all[3], all[4], all[5], all[6], all[7]};
    if (random_between(0, 1)) { /* batch first, and reversed */
        test.layer.input_strides[0] = -columns, test.layer.input_strides[1] = steps * columns;
        test.arrays.inputs += (steps - 1) * columns;
    }
    if (random_between(0, 3) == 0) test.layer.weight_strides[0] = 1, test.layer.weight_strides[1] = columns;
    run_on((wk_target){isa, 1}, &test);
    check_values(&test);
    check_bits(isa, &test);
    for (int i = 0; i < WK_COUNT_OF(all); i++) free(all[i]);
}

static wk_id add_layer(wk_graph *graph, wk_op op, const wk_shape *shapes, wk_dtype dtype, int attributes) {
    wk_id operands[5];
    for (int i = 0; i < wk_ops[op].operand_count; i++)
        operands[i] = wk_graph_add_constant(graph, dtype, &shapes[i], 1);
    return wk_graph_add(graph, op, wk_ops[op].operand_count, operands, attributes, (int64_t[]){0});
}

/* Any other rank, size, dtype or attribute than a valid node's is refused, but for the number of steps. */
static void check_shape_rule(wk_cell cell) {
    const wk_op op = (wk_op)(WK_OP_rnn_tanh + cell);
    const int64_t columns = 5 * wk_gate_count(cell), width = cell == WK_PROJECTED_LSTM_CELL ? 3 : 5;
    wk_shape shapes[] = {
        {3, {7, 2, columns}}, {2, {columns, width}}, {2, {2, width}}, {2, {2, 5}}, {2, {3, 5}}};
    if (cell == WK_GRU_CELL) shapes[3] = (wk_shape){1, {columns}};
    wk_arena arena = {0};
    wk_graph *graph = wk_graph_in(&arena);
    wk_id valid = add_layer(graph, op, shapes, WK_F32, 0);
    CHECK(valid != WK_NO_VALUE, "%s", graph->error.message);
    CHECK(wk_shape_equal(&graph->nodes[valid].shape, &(wk_shape){3, {7, 2, width}}), "the result's shape");
    CHECK(add_layer(graph, op, shapes, WK_F64, 0) == WK_NO_VALUE, "float64 is taken");
    CHECK(add_layer(graph, op, shapes, WK_F32, 1) == WK_NO_VALUE, "an attribute is taken");
    for (int i = 0; i < wk_ops[op].operand_count; i++) {
        const wk_shape own = shapes[i];
        for (int change = 0; change < 2 * own.rank + 2; change++, shapes[i] = own) {
            if (change < 2 * own.rank)
                shapes[i].sizes[change / 2] = change % 2 ? own.sizes[change / 2] + 1 : 0;
            else
                shapes[i].sizes[own.rank] = 1, shapes[i].rank += change % 2 ? 1 : -1;
            bool is_taken = add_layer(graph, op, shapes, WK_F32, 0) != WK_NO_VALUE;
            CHECK(is_taken == (i == 0 && change == 1), "%s: operand %d as %s", wk_ops[op].name, i,
                  wk_shape_text(&shapes[i]).text);
        }
    }
    wk_arena_free(&arena);
}

int main(void) {
    for (wk_cell cell = WK_TANH_CELL; cell <= WK_PROJECTED_LSTM_CELL; cell++) {
        check_shape_rule(cell);
        FOR_EACH_ISA(isa) {
            for (int i = 0; i < 12; i++)
                check_layer(isa, cell, random_between(1, 7), random_between(1, 14), random_between(1, 70));
            check_layer(isa, cell, 2 + cell, 2, 530);  /* two slices, and threads share the units */
            check_layer(isa, cell, 6 - cell, 200, 40); /* threads share the rows */
        }
    }
    return 0;
}
