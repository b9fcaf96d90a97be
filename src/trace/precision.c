/* Reduced precision on the device. A storage is marked as a weight, and a call that reads one is recorded as
 * a variant of its fragment. So what a product may do is settled then, wherever the trace is cut later.
 *
 * A quantized weight keeps the orientation that its first product gives it, so that gradients read its bytes
 * too. A storage's last axis is the one whose elements are neighbours. */
#include "base/memory.h"
#include "passes/passes.h"
#include "trace/state.h"
#include <string.h>

static bool has_ever_marked;

/* Packs that were made for another precision, or from other samples, would only take memory. */
static wk_status mark(wk_storage *storage, const wk_weight_marks *marks, wk_trace_error *error) {
    wk_value *value = storage->value;
    const bool is_new = (storage->precision & WK_MARKED_PRECISION) != marks->precision || marks->channels ||
                        (value && value->handle.channels);
    if (value && !value->record && is_new && value->references == value->holders) {
        WK_TRY(wk_value_restore(value, true, error));
        float *importance = marks->channels ? wk_alloc(sizeof(float) * (size_t)marks->channels) : NULL;
        if (marks->channels && !importance) return wk_trace_no_memory(error);
        if (importance) memcpy(importance, marks->importance, sizeof(float) * (size_t)marks->channels);
        wk_value_forget_packs(value);
        wk_free(value->handle.importance);
        value->handle.importance = importance, value->handle.channels = marks->channels;
    }
    if (value) value->may_be_rounded = marks->may_be_rounded;
    if (is_new) storage->precision = marks->precision;
    has_ever_marked = true;
    return WK_OK;
}

wk_status wk_trace_set_precision(wk_address address, const wk_weight_marks *marks, wk_trace_error *error) {
    wk_trace_enter();
    WK_TELL_WITNESS(other, "a weight's precision is set");
    wk_storage *storage = wk_storage_at(address, error);
    wk_status status = storage ? mark(storage, marks, error) : error->error.status;
    wk_trace_leave();
    return status;
}

wk_status wk_trace_get_precision(wk_address address, wk_weight_marks *marks, wk_trace_error *error) {
    wk_trace_enter();
    const wk_storage *storage = wk_storage_at(address, error);
    const wk_value *value = storage ? storage->value : NULL;
    if (storage)
        *marks = (wk_weight_marks){storage->precision & WK_MARKED_PRECISION, value && value->may_be_rounded,
                                   NULL, value ? value->handle.channels : 0};
    wk_trace_leave();
    return storage ? WK_OK : error->error.status;
}

/* Turns a storage's orientation into its window's, or back. */
static int through(const wk_window *window, int orientation) {
    return window->strides[window->shape.rank - 1] == 1 ? orientation : orientation ^ WK_ORIENTATION;
}

static int mark_of(const wk_call *call, int index) {
    wk_trace_error unused; /* an empty window has no storage */
    const wk_window *window =
        call->operands[index].kind == WK_FROM_WINDOW ? call->operands[index].window : NULL;
    wk_storage *storage = window ? wk_storage_at(window->address, &unused) : NULL;
    const int precision = storage ? (int)storage->precision & WK_MARKED_PRECISION : WK_FULL_PRECISION;
    if ((precision != WK_INT8_WEIGHT && precision != WK_INT4_WEIGHT) || window->shape.rank < 2)
        return precision;
    if (!(storage->precision & WK_ORIENTATION)) {
        const wk_graph *graph = call->fragment->graph;
        const int orientation = wk_orientation_of(graph, graph->inputs[index]);
        if (!orientation) return precision;
        storage->precision |= through(window, orientation);
    }
    return precision | through(window, (int)storage->precision & WK_ORIENTATION);
}

static bool serves(const wk_fragment *variant, const wk_call *call) {
    for (int i = 0; i < variant->graph->input_count; i++)
        if (mark_of(call, i) != (variant->weights ? variant->weights[i] : WK_FULL_PRECISION)) return false;
    return true;
}

static wk_fragment *new_variant(const wk_call *call) {
    wk_fragment *variant = wk_fragment_new(call->fragment->graph);
    if (!variant) return NULL;
    wk_graph *graph = variant->graph;
    uint8_t *weights = WK_NEW(&variant->arena, uint8_t, graph->input_count + graph->node_count);
    if (!weights) {
        wk_fragment_release(variant);
        return NULL;
    }
    for (int i = 0; i < graph->input_count; i++) weights[i] = (uint8_t)mark_of(call, i);
    wk_reduce_precision(graph, weights, WK_FULL_PRECISION, weights + graph->input_count);
    variant->weights = weights;
    variant->name = call->fragment->name;
    return variant;
}

wk_fragment *wk_fragment_for(const wk_call *call) {
    wk_fragment *variant = call->fragment;
    while (has_ever_marked && variant && !serves(variant, call)) {
        if (!variant->next_variant) variant->next_variant = new_variant(call);
        variant = variant->next_variant;
    }
    return variant;
}
