/* Recording one call of a fragment. */
#include "base/counters.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "trace/inspect.h"
#include "trace/state.h"

static bool copy_graph(wk_fragment *fragment, const wk_graph *source) {
    wk_graph *graph = fragment->graph = wk_graph_in(&fragment->arena);
    wk_id *inputs = WK_NEW(&fragment->arena, wk_id, source->input_count + source->output_count);
    if (!graph || !inputs) return false;
    /* Fragments are kept by the thousand, and arrays that grow would take up to four times the memory. */
    graph->nodes = WK_NEW(&fragment->arena, wk_node, graph->node_capacity = source->node_count);
    graph->outputs = WK_NEW(&fragment->arena, wk_graph_output, graph->output_capacity = source->output_count);
    if (!graph->nodes || !graph->outputs) return false;
    wk_id *outputs = inputs + source->input_count;
    for (int i = 0; i < source->input_count; i++) {
        const wk_node *node = &source->nodes[source->inputs[i]];
        inputs[i] =
            wk_graph_add_input(graph, node->dtype, &node->shape, wk_map_row_major(&node->shape).strides);
        if (inputs[i] == WK_NO_VALUE) return false;
    }
    if (wk_graph_inline(graph, source, inputs, outputs) != WK_OK) return false;
    for (int i = 0; i < source->output_count; i++)
        if (wk_graph_add_output(graph, &(wk_graph_output){.value = outputs[i]}) != WK_OK) return false;
    return true;
}

wk_fragment *wk_fragment_new(const wk_graph *graph) {
    static atomic_int_least64_t serial;
    wk_fragment *fragment = wk_alloc(sizeof *fragment);
    if (!fragment) return NULL;
    atomic_init(&fragment->references, 1);
    fragment->serial = atomic_fetch_add(&serial, 1);
    if (copy_graph(fragment, graph) && wk_fragment_find_checks(fragment)) return fragment;
    wk_fragment_release(fragment);
    return NULL;
}

size_t wk_fragment_bytes(const wk_fragment *fragment) {
    return sizeof *fragment + wk_arena_bytes(&fragment->arena);
}

void wk_fragment_release(wk_fragment *fragment) {
    if (!fragment || atomic_fetch_sub(&fragment->references, 1) > 1) return;
    wk_fragment_release(fragment->next_variant);
    wk_arena_free(&fragment->arena);
    wk_free(fragment);
}

static wk_status check_window(const wk_fragment *fragment, wk_id id, const wk_window *window,
                              wk_trace_error *error) {
    const wk_node *node = &fragment->graph->nodes[id];
    if (node->dtype == window->dtype && wk_shape_equal(&node->shape, &window->shape)) return WK_OK;
    return wk_fail(&error->error, WK_BAD_SHAPE, "expected %s%s, but got %s%s", wk_dtype_name(node->dtype),
                   wk_shape_text(&node->shape).text, wk_dtype_name(window->dtype),
                   wk_shape_text(&window->shape).text);
}

static wk_status read_operand(const wk_call *call, int index, wk_value **value, wk_trace_error *error) {
    const wk_operand *operand = &call->operands[index];
    const wk_graph *graph = call->fragment->graph;
    if (operand->kind == WK_FROM_WINDOW) {
        wk_status status = check_window(call->fragment, graph->inputs[index], operand->window, error);
        return status == WK_OK ? wk_window_read(operand->window, value, error) : status;
    }
    if (operand->kind == WK_FROM_VALUE) {
        *value = wk_value_retain(operand->value);
        return WK_OK;
    }
    const wk_node *node = &graph->nodes[graph->inputs[index]];
    if (node->shape.rank != 0)
        return wk_fail(&error->error, WK_BAD_SHAPE, "expected a tensor of shape %s, but got a number",
                       wk_shape_text(&node->shape).text);
    wk_value *number = *value = wk_value_new(node->dtype, &node->shape);
    if (!number) return wk_trace_no_memory(error);
    number->scalar = operand->kind == WK_FROM_SEED     ? wk_the_trace.generator.seed
                     : operand->kind == WK_FROM_OFFSET ? wk_the_trace.generator.offset
                                                       : operand->scalar;
    if (operand->kind == WK_FROM_SEED) number->holder = WK_HELD_BY_GENERATOR;
    number->memory = (wk_memory){.data = &number->scalar, .bytes = (size_t)wk_dtype_size(node->dtype)};
    return WK_OK;
}

/* The number of the input that an output merely copies, or -1. Values never change, so a copy can share. */
static int copied_input(const wk_graph *graph, int output) {
    wk_id id = graph->outputs[output].value;
    while (graph->nodes[id].op == WK_OP_copy) id = graph->nodes[id].operands[0];
    return graph->nodes[id].op == WK_OP_input ? id : -1; /* copy_graph puts the inputs first */
}

static wk_status make_writes(const wk_call *call, wk_value *const *operands, wk_value *const *outputs,
                             wk_trace_error *error) {
    const wk_graph *graph = call->fragment->graph;
    for (int i = 0; i < call->write_count; i++) {
        const wk_write *write = &call->writes[i];
        wk_id id = graph->outputs[write->output].value;
        int copied = copied_input(graph, write->output);
        /* Python ends `x[i] += y` by copying x[i] onto itself. */
        bool onto_itself = copied >= 0 && call->operands[copied].kind == WK_FROM_WINDOW &&
                           wk_windows_equal(call->operands[copied].window, write->window);
        wk_status status = check_window(call->fragment, id, write->window, error);
        if (status == WK_OK && !onto_itself && graph->nodes[id].op != WK_OP_undefined)
            status =
                wk_window_write(write->window, copied < 0 ? outputs[write->output] : operands[copied], error);
        if (status != WK_OK) return status;
    }
    return WK_OK;
}

typedef struct {
    wk_storage *storage;
    wk_value *value;
    wk_map placement;
} saved_storage;

/* Makes all of the writes or none. */
static wk_status commit_writes(const wk_call *call, wk_value *const *operands, wk_value *const *outputs,
                               wk_trace_error *error) {
    saved_storage few[4];
    saved_storage *saved = call->write_count <= WK_COUNT_OF(few)
                               ? few
                               : wk_alloc_array((size_t)call->write_count, sizeof *saved);
    if (!saved) return wk_trace_no_memory(error);
    int count = 0;
    for (int i = 0; i < call->write_count; i++) {
        const wk_window *window = call->writes[i].window;
        wk_storage *storage =
            wk_shape_count(&window->shape) > 0 ? wk_storage_at(window->address, error) : NULL;
        if (storage && storage->value)
            saved[count++] = (saved_storage){storage, wk_value_retain(storage->value), storage->placement};
    }
    wk_status status = make_writes(call, operands, outputs, error);
    for (saved_storage *old = saved; old < saved + count; old++) {
        /* A write may run a barrier, and what that has undone stays so. */
        bool is_dropped = old->value->failed || (old->value->record && old->value->record->is_parked);
        if (status != WK_OK && !is_dropped) wk_storage_set(old->storage, old->value, &old->placement);
        wk_value_release(old->value);
    }
    if (saved != few) wk_free(saved);
    return status;
}

/* A write that covers a storage gives its value the window's shape. Where that takes only another description
 * of the same memory, the old value gets it first, so that the first such write is like the later ones: in
 * place, and by the same program. A gradient that is the transpose of a product is accumulated so. */
static void reshape_ahead(const wk_window *window) {
    wk_trace_error unused; /* the write itself reports a bad window */
    wk_storage *storage = wk_shape_count(&window->shape) > 0 ? wk_storage_at(window->address, &unused) : NULL;
    wk_value *value = storage ? storage->value : NULL;
    if (!value || value->record || value->failed || value->references > 1 || value->stand_in ||
        value->dtype != window->dtype || wk_storage_may_be_split(storage) ||
        wk_window_is_value(window, storage) || !wk_storage_under(window, &unused) ||
        !wk_window_covers(window, storage))
        return;
    wk_map located, layout;
    if (!wk_window_locate(window, storage, &located) ||
        !wk_map_compose(&window->shape, &located, &value->shape, &value->layout, &layout))
        return;
    wk_value_will_change(value);
    value->shape = window->shape;
    value->layout = layout;
    storage->placement = wk_window_map(window);
}

/* `values` has room for the fragment's operands and outputs. */
static wk_status record_call(const wk_call *call, wk_value **values, wk_trace_error *error) {
    const wk_graph *graph = call->fragment->graph;
    wk_status status = WK_OK;
    int held = 0;
    for (int i = 0; i < call->write_count; i++) reshape_ahead(call->writes[i].window);
    while (held < graph->input_count && (status = read_operand(call, held, &values[held], error)) == WK_OK)
        held++;
    wk_failure failure;
    wk_check_result checked =
        status == WK_OK ? wk_check_operands(call->fragment, values, &failure) : WK_CHECK_WAITS;
    if (checked == WK_CHECK_FAILS) status = wk_fail_on_value(error, &failure, WK_MET_AT_CALL);
    wk_fragment *fragment = wk_fragment_for(call);
    if (status == WK_OK && !(fragment && wk_record_fragment(fragment, values, values + held)))
        status = wk_trace_no_memory(error);
    if (status == WK_OK) {
        wk_the_trace.last->may_fail = checked == WK_CHECK_WAITS;
        status = commit_writes(call, values, values + held, error);
        held += graph->output_count;
        wk_the_trace.generator.offset =
            (int64_t)((uint64_t)wk_the_trace.generator.offset + (uint64_t)call->random_count);
        wk_count(WK_COUNTER_recorded_ops, 1);
    }
    while (held > 0) wk_value_release(values[--held]);
    return status;
}

wk_status wk_record_call(const wk_call *call, wk_trace_error *error) {
    wk_value *few[32] = {0};
    size_t bytes = sizeof(wk_value *) *
                   (size_t)(call->fragment->graph->input_count + call->fragment->graph->output_count);
    wk_value **values = bytes <= sizeof few ? few : wk_alloc(bytes);
    if (!values) return wk_trace_no_memory(error);
    wk_status status = record_call(call, values, error);
    if (values != few) wk_free(values);
    return status;
}

wk_status wk_trace_record(const wk_call *call, wk_trace_error *error) {
    wk_trace_enter();
    wk_status status = wk_hear_of_failure(error);
    if (status == WK_OK) status = wk_cut_if_due(error);
    WK_TELL_WITNESS(call, call);
    if (status == WK_OK) status = wk_record_call(call, error);
    if (status != WK_OK) WK_TELL_WITNESS(other, "an op fails");
    wk_trace_leave();
    return status;
}

wk_generator wk_trace_exchange_generator(const wk_generator *next, int64_t advance) {
    wk_trace_enter();
    WK_TELL_WITNESS(other, "the generator's state is read or set, or an op that falls back draws from it");
    wk_generator *generator = &wk_the_trace.generator, old = *generator;
    if (next) *generator = *next;
    generator->offset = (int64_t)((uint64_t)generator->offset + (uint64_t)advance);
    wk_trace_leave();
    return old;
}

int wk_trace_pending_count(void) {
    wk_trace_enter();
    int count = wk_the_trace.record_count;
    wk_trace_leave();
    return count;
}
