/* Recurrent layers. */
#include "kernels/family.h"
#include "kernels/recurrent/recurrent.h"

/* The operands. A GRU's bias stands where an LSTM's cell does. */
enum { INPUTS, WEIGHT, HIDDEN, BIAS, CELL = BIAS, PROJECTION, SIZES, SAVED };
enum { KIND, IS_REVERSED, ATTRIBUTE_COUNT };

_Static_assert(WK_OP_lstm_projected - WK_OP_rnn_tanh == WK_PROJECTED_LSTM_CELL, "an op for each cell");

static bool accepts(wk_op op) { return op >= WK_OP_recurrence && op <= WK_OP_lstm_projected; }

/* The others are each one case of these two. */
static bool is_general(const wk_node *node) { return node->op <= WK_OP_recurrence_grad; }

/* From operands that have the right ranks. It has no strides. */
static wk_recurrence sizes_of(const wk_node *node, const wk_node *const *operands) {
    const wk_shape *inputs = &operands[INPUTS]->shape, *weight = &operands[WEIGHT]->shape;
    const wk_cell cell = (wk_cell)(is_general(node) ? node->attributes[KIND] : node->op - WK_OP_rnn_tanh);
    const int64_t units = weight->sizes[0] / wk_gate_count(cell), batch = operands[HIDDEN]->shape.sizes[0];
    const bool is_ragged = inputs->rank == 2;
    return (wk_recurrence){.cell = cell,
                           .is_gradient = node->op == WK_OP_recurrence_grad,
                           .is_reversed = is_general(node) && node->attributes[IS_REVERSED],
                           .is_ragged = is_ragged,
                           .steps = is_ragged ? operands[SIZES]->shape.sizes[0] : inputs->sizes[0],
                           .batch = batch,
                           .rows = inputs->sizes[0] * (is_ragged ? 1 : inputs->sizes[1]),
                           .units = units,
                           .width = cell == WK_PROJECTED_LSTM_CELL ? weight->sizes[1] : units};
}

static wk_shape rows_of(const wk_recurrence *layer, int64_t columns) {
    return layer->is_ragged ? (wk_shape){2, {layer->rows, columns}}
                            : (wk_shape){3, {layer->steps, layer->batch, columns}};
}

static int64_t state_columns(const wk_recurrence *layer) {
    return layer->width + wk_is_lstm(layer->cell) * layer->units;
}

/* An operand that the layer does not read has no dimensions. */
static wk_shape operand_shape(const wk_recurrence *layer, int operand) {
    const int64_t gates = wk_gate_count(layer->cell) * layer->units;
    switch (operand) {
    case INPUTS: return rows_of(layer, layer->is_gradient ? layer->width : gates);
    case WEIGHT: return (wk_shape){2, {gates, layer->width}};
    case HIDDEN: return (wk_shape){2, {layer->batch, layer->width}};
    case CELL:
        if (wk_is_lstm(layer->cell)) return (wk_shape){2, {layer->batch, layer->units}};
        return (wk_shape){layer->cell == WK_GRU_CELL && !layer->is_gradient, {gates}};
    case PROJECTION:
        return (wk_shape){2 * (layer->cell == WK_PROJECTED_LSTM_CELL), {layer->width, layer->units}};
    case SIZES: return (wk_shape){layer->is_ragged, {layer->steps}};
    default: return rows_of(layer, wk_saved_columns(layer));
    }
}

static wk_status infer_result(const wk_typing *typing, const wk_recurrence *layer) {
    const int64_t gates = wk_gate_count(layer->cell) * layer->units;
    wk_shape *shape = &typing->node->shape;
    if (typing->result == 0)
        *shape = rows_of(layer, layer->is_gradient ? gates : layer->width);
    else if (typing->result == 1)
        *shape =
            (wk_shape){2, {layer->batch, is_general(typing->node) ? state_columns(layer) : layer->units}};
    else if (!layer->is_gradient)
        *shape = rows_of(layer, wk_saved_columns(layer));
    else if (layer->cell == WK_GRU_CELL || layer->cell == WK_PROJECTED_LSTM_CELL)
        *shape = rows_of(layer, wk_recalled_columns(layer));
    else
        return wk_fail(typing->error, WK_BAD_ARGUMENT, "%s: this cell has no third result", typing->name);
    return WK_OK;
}

static wk_status infer(const wk_typing *typing) {
    const wk_node *node = typing->node, *const *operands = typing->operands;
    WK_TRY(wk_unify_dtypes(typing, 1u << SIZES, WK_I64));
    WK_TRY(wk_expect_attributes(typing, is_general(node) ? ATTRIBUTE_COUNT : 0));
    if (is_general(node)) {
        WK_TRY(wk_expect_below(typing, "cell", KIND, WK_PROJECTED_LSTM_CELL + 1));
        WK_TRY(wk_expect_below(typing, "direction", IS_REVERSED, 2));
    }
    const wk_shape *inputs = &operands[INPUTS]->shape, *weight = &operands[WEIGHT]->shape;
    const bool is_ragged = inputs->rank == 2 && is_general(node) && operands[SIZES]->shape.rank == 1;
    if ((inputs->rank != 3 && !is_ragged) || weight->rank != 2 || operands[HIDDEN]->shape.rank != 2)
        return wk_mismatch(typing, inputs, weight, "or the hidden state have the wrong rank");
    const wk_recurrence layer = sizes_of(node, operands);
    for (int i = 0; i < node->operand_count; i++) {
        WK_TRY(wk_expect_shape(typing, i, operand_shape(&layer, i)));
        if (!wk_shape_count(&operands[i]->shape))
            return wk_fail(typing->error, WK_BAD_SHAPE, "%s: operand %d is empty", typing->name, i);
    }
    if (layer.rows < layer.batch || layer.rows < layer.steps)
        return wk_fail(typing->error, WK_BAD_SHAPE, "%s: %s has fewer rows than steps or sequences",
                       typing->name, wk_shape_text(inputs).text);
    return infer_result(typing, &layer);
}

/* The weight is read as it lies, and so are inputs with dense rows. */
static void choose_layouts(wk_kernel *kernel, wk_layout_choice *choice) {
    for (int i = 0; i < kernel->node->operand_count; i++) {
        const wk_shape *shape = &kernel->arrays[i]->shape;
        if (shape->rank == 0)
            choice->unread |= 1u << i;
        else if (i != WEIGHT && (i != INPUTS || kernel->layouts[i].strides[shape->rank - 1] != 1))
            kernel->layouts[i] = wk_map_row_major(shape);
    }
}

static wk_recurrence layer_of(const wk_kernel *kernel) {
    wk_recurrence layer = sizes_of(kernel->node, kernel->arrays);
    for (int i = 0; i < 2; i++) {
        layer.input_strides[i] = kernel->layouts[INPUTS].strides[layer.is_ragged ? 0 : i];
        layer.weight_strides[i] = kernel->layouts[WEIGHT].strides[i];
    }
    layer.last_stride = is_general(kernel->node) ? state_columns(&layer) : layer.units;
    return layer;
}

static wk_cost cost(const wk_kernel *kernel) {
    const wk_recurrence layer = layer_of(kernel);
    const int64_t matrices = wk_gate_count(layer.cell) + (layer.cell == WK_PROJECTED_LSTM_CELL);
    const double weights = (double)(matrices * layer.units * layer.width);
    return wk_cost_of(kernel, 2 * weights * (double)layer.rows);
}

typedef struct {
    wk_recurrence layer;
    bool is_general;
    /* Numbers among the step's addresses, or 0 for an array that it lacks. */
    int results[WK_MAX_RESULTS], packed;
} recurrent_plan;

static bool run(const void *plan, wk_step_call *call) {
    const recurrent_plan *self = plan;
    const wk_recurrence *layer = &self->layer;
    void *const *at = call->addresses;
    float *results[WK_MAX_RESULTS];
    for (int i = 0; i < WK_MAX_RESULTS; i++) results[i] = self->results[i] ? at[self->results[i]] : NULL;
    const wk_recurrence_arrays arrays = {
        .inputs = at[INPUTS],
        .weight = at[WEIGHT],
        .packed = self->packed ? at[self->packed] : NULL,
        .hidden = at[HIDDEN],
        .bias = layer->cell == WK_GRU_CELL ? at[BIAS] : NULL,
        .cell = wk_is_lstm(layer->cell) ? at[CELL] : NULL,
        .projection = layer->cell == WK_PROJECTED_LSTM_CELL ? at[PROJECTION] : NULL,
        .sizes = layer->is_ragged ? at[SIZES] : NULL,
        .outputs = results[0],
        .last_hidden = self->is_general ? results[1] : NULL,
        .last_cell = self->is_general && results[1] ? results[1] + layer->width : results[1],
        .saved = layer->is_gradient ? at[SAVED] : results[2],
        .recalled = layer->is_gradient ? results[2] : NULL,
    };
    wk_recurrences(call->workspace.target.isa)->run(layer, &arrays, &call->workspace);
    return true;
}

static wk_kernel_needs needs_of(const wk_kernel *kernel, wk_target target) {
    const wk_recurrence layer = layer_of(kernel);
    return wk_recurrences(target.isa)->needs(&layer, target.threads);
}

static wk_work prepare(const wk_kernel *kernel, int count, wk_target target, wk_arena *arena) {
    (void)count;
    const int first = kernel->node->operand_count, results = wk_result_count(kernel->node->op);
    recurrent_plan *plan = WK_NEW(arena, recurrent_plan, 1);
    *plan = (recurrent_plan){layer_of(kernel), is_general(kernel->node),
                             .packed = kernel->arrays[WEIGHT]->op == WK_OP_pack ? first + results : 0};
    for (int i = 0; i < results; i++) plan->results[i] = kernel->arrays[first + i] ? first + i : 0;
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
                                       .prepare_pack = prepare_pack,
                                       .packs_losslessly = wk_packs_exact_floats};
