/* Recurrent layers. */
#include "kernels/family.h"
#include "kernels/recurrent/recurrent.h"

/* The operands. A GRU's bias stands where an LSTM's cell does. */
enum { INPUTS, WEIGHT, HIDDEN, BIAS, CELL = BIAS, PROJECTION };

_Static_assert(WK_OP_lstm_projected - WK_OP_rnn_tanh == WK_PROJECTED_LSTM_CELL, "an op for each cell");

static bool accepts(wk_op op) { return op >= WK_OP_rnn_tanh && op <= WK_OP_lstm_projected; }

static wk_cell cell_of(const wk_node *node) { return (wk_cell)(node->op - WK_OP_rnn_tanh); }

static wk_status expect_shape(const wk_typing *typing, int operand, const char *what, wk_shape shape) {
    const wk_shape *given = &typing->operands[operand]->shape;
    if (wk_shape_equal(given, &shape)) return WK_OK;
    return wk_fail(typing->error, WK_BAD_SHAPE, "%s: the %s is %s, not %s", typing->name, what,
                   wk_shape_text(given).text, wk_shape_text(&shape).text);
}

static wk_status infer(const wk_typing *typing) {
    WK_TRY(wk_unify_dtypes(typing, 0, 0));
    WK_TRY(wk_expect_attributes(typing, 0));
    const wk_cell cell = cell_of(typing->node);
    const wk_shape *inputs = &typing->operands[INPUTS]->shape, *hidden = &typing->operands[HIDDEN]->shape;
    if (inputs->rank != 3 || hidden->rank != 2 || !wk_shape_count(inputs) || !wk_shape_count(hidden))
        return wk_mismatch(typing, inputs, hidden, "must have 3 and 2 dimensions, and elements");
    const int64_t batch = inputs->sizes[1], columns = inputs->sizes[2], units = columns / wk_gate_count(cell);
    if (columns % wk_gate_count(cell))
        return wk_fail(typing->error, WK_BAD_SHAPE, "%s: the rows of %s do not divide into %d gates",
                       typing->name, wk_shape_text(inputs).text, (int)wk_gate_count(cell));
    const int64_t width = cell == WK_PROJECTED_LSTM_CELL ? hidden->sizes[1] : units;
    const wk_shape of_cell = {2, {batch, units}};
    WK_TRY(expect_shape(typing, HIDDEN, "hidden state", (wk_shape){2, {batch, width}}));
    WK_TRY(expect_shape(typing, WEIGHT, "weight", (wk_shape){2, {columns, width}}));
    if (cell == WK_GRU_CELL) WK_TRY(expect_shape(typing, BIAS, "bias", (wk_shape){1, {columns}}));
    if (wk_is_lstm(cell)) WK_TRY(expect_shape(typing, CELL, "cell", of_cell));
    if (cell == WK_PROJECTED_LSTM_CELL)
        WK_TRY(expect_shape(typing, PROJECTION, "projection", (wk_shape){2, {width, units}}));
    typing->node->shape = typing->result ? of_cell : (wk_shape){3, {inputs->sizes[0], batch, width}};
    return WK_OK;
}

/* The weight is read as it lies, and so are inputs with dense rows: batch first, or reversed. */
static void choose_layouts(wk_kernel *kernel, wk_layout_choice *choice) {
    (void)choice;
    for (int i = 0; i < kernel->node->operand_count; i++)
        if (i != WEIGHT && (i != INPUTS || kernel->layouts[i].strides[2] != 1))
            kernel->layouts[i] = wk_map_row_major(&kernel->arrays[i]->shape);
}

static wk_recurrence layer_of(const wk_kernel *kernel) {
    const int64_t *sizes = kernel->arrays[INPUTS]->shape.sizes;
    const int64_t *inputs = kernel->layouts[INPUTS].strides, *weight = kernel->layouts[WEIGHT].strides;
    const wk_cell cell = cell_of(kernel->node);
    return (wk_recurrence){.cell = cell,
                           .steps = sizes[0],
                           .batch = sizes[1],
                           .units = sizes[2] / wk_gate_count(cell),
                           .width = kernel->arrays[HIDDEN]->shape.sizes[1],
                           .input_strides = {inputs[0], inputs[1]},
                           .weight_strides = {weight[0], weight[1]}};
}

static wk_cost cost(const wk_kernel *kernel) {
    const wk_recurrence layer = layer_of(kernel);
    const int64_t matrices = wk_gate_count(layer.cell) + (layer.cell == WK_PROJECTED_LSTM_CELL);
    const double weights = (double)(matrices * layer.units * layer.width);
    return wk_cost_of(kernel, 2 * weights * (double)(layer.steps * layer.batch));
}

typedef struct {
    wk_recurrence layer;
    /* Numbers among the step's addresses, or 0 for an array that it lacks. */
    int outputs, last_cell, packed;
} recurrent_plan;

static bool run(const void *plan, wk_step_call *call) {
    const recurrent_plan *self = plan;
    void *const *at = call->addresses;
    const wk_recurrence_arrays arrays = {
        .inputs = at[INPUTS],
        .weight = at[WEIGHT],
        .packed = self->packed ? at[self->packed] : NULL,
        .hidden = at[HIDDEN],
        .bias = self->layer.cell == WK_GRU_CELL ? at[BIAS] : NULL,
        .cell = wk_is_lstm(self->layer.cell) ? at[CELL] : NULL,
        .projection = self->layer.cell == WK_PROJECTED_LSTM_CELL ? at[PROJECTION] : NULL,
        .outputs = self->outputs ? at[self->outputs] : NULL,
        .last_cell = self->last_cell ? at[self->last_cell] : NULL,
    };
    wk_recurrences(call->workspace.target.isa)->run(&self->layer, &arrays, &call->workspace);
    return true;
}

static wk_kernel_needs needs_of(const wk_kernel *kernel, wk_target target) {
    const wk_recurrence layer = layer_of(kernel);
    return wk_recurrences(target.isa)->needs(&layer, target.threads);
}

static wk_work prepare(const wk_kernel *kernel, int count, wk_target target, wk_arena *arena) {
    (void)count;
    const int first = kernel->node->operand_count, end = first + wk_result_count(kernel->node->op);
    recurrent_plan *plan = WK_NEW(arena, recurrent_plan, 1);
    *plan = (recurrent_plan){layer_of(kernel), .outputs = kernel->arrays[first] ? first : 0,
                             .last_cell = first + 1 < end && kernel->arrays[first + 1] ? first + 1 : 0,
                             .packed = kernel->arrays[WEIGHT]->op == WK_OP_pack ? end : 0};
    return (wk_work){run, plan, needs_of(kernel, target).scratch};
}

/* Never urgent: without a pack, the kernel makes one for its own steps. */
static wk_packing packing(const wk_kernel *kernel, wk_target target) {
    const wk_kernel_needs needs = needs_of(kernel, target);
    return (wk_packing){needs.packed_bytes, needs.packed_format, false};
}

static bool run_pack(const void *plan, wk_step_call *call) {
    const wk_workspace *workspace = &call->workspace;
    wk_recurrences(workspace->target.isa)
        ->pack(plan, call->addresses[0], call->addresses[1], workspace->team);
    return true;
}

static wk_work prepare_pack(const wk_kernel *kernel, wk_arena *arena) {
    wk_recurrence *layer = WK_NEW(arena, wk_recurrence, 1);
    *layer = layer_of(kernel);
    return (wk_work){run_pack, layer, {0}};
}

const wk_family wk_recurrent_family = {.accepts = accepts,
                                       .infer = infer,
                                       .choose_layouts = choose_layouts,
                                       .cost = cost,
                                       .prepare = prepare,
                                       .packing = packing,
                                       .prepare_pack = prepare_pack};
