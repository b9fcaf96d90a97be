/* Copying pending work into a graph that the host can print, or keep and run on other inputs. */
#include "trace/batch.h"
#include "trace/inspect.h"
#include <string.h>

static const char *copy_text(wk_arena *arena, const char *text) {
    size_t bytes = strlen(text) + 1;
    char *copy = WK_NEW(arena, char, bytes);
    return copy ? memcpy(copy, text, bytes) : NULL;
}

bool wk_fragment_set_name(wk_fragment *fragment, const char *name) {
    fragment->name = copy_text(&fragment->arena, name);
    return fragment->name != NULL;
}

static const char *name_of(const wk_record *record) {
    static const char *const names[] = {[WK_RECORD_FRAGMENT] = "",
                                        [WK_RECORD_ZEROS] = "wick::zeros",
                                        [WK_RECORD_VIEW] = "wick::view",
                                        [WK_RECORD_UPDATE] = "wick::update",
                                        [WK_RECORD_SHARD] = "wick::shard"};
    return record->fragment && record->fragment->name ? record->fragment->name : names[record->kind];
}

static bool list_records(wk_capture *capture, const wk_batch *batch, const wk_id *values) {
    const wk_id *outputs = values;
    for (; capture->record_count < batch->record_count; capture->record_count++) {
        const wk_record *record = batch->records[capture->record_count];
        wk_id *ids = WK_NEW(&capture->arena, wk_id, record->operand_count + record->output_count);
        const char *name = copy_text(&capture->arena, name_of(record));
        if (!ids || !name) return false;
        capture->records[capture->record_count] =
            (wk_captured_record){name, record->operand_count, record->output_count, ids};
        for (int i = 0; i < record->operand_count; i++) *ids++ = values[record->operands[i]->number];
        for (int i = 0; i < record->output_count; i++) *ids++ = *outputs++;
    }
    return true;
}

static void keep_input(wk_capture *capture, wk_value *value) {
    capture->inputs[capture->input_count++] = (wk_captured_input){wk_value_retain(value), value->holder};
}

/* A ready value that no record reads is an input of its own. */
static wk_id find_result(wk_capture *capture, wk_graph *graph, const wk_id *values, wk_value *result) {
    if (result->record) return values[result->number];
    for (int i = 0; i < capture->input_count; i++)
        if (capture->inputs[i].value == result) return graph->inputs[i];
    wk_id id = wk_graph_add_input(graph, result->dtype, &result->shape, result->layout.strides);
    if (id != WK_NO_VALUE) keep_input(capture, result);
    return id;
}

static bool add_output(wk_graph *graph, wk_id id) {
    return id != WK_NO_VALUE && wk_graph_add_output(graph, &(wk_graph_output){.value = id}) == WK_OK;
}

static bool build(wk_capture *capture, wk_batch *batch, wk_value *const *results, int count,
                  wk_graph *graph) {
    wk_cached_program fixed_offsets = {.variable = WK_NEW(&batch->arena, bool, batch->offset_count),
                                       .node_ends = WK_NEW(&batch->arena, wk_id, batch->record_count)};
    capture->inputs = WK_NEW(&capture->arena, wk_captured_input, batch->input_count + count);
    capture->records = WK_NEW(&capture->arena, wk_captured_record, batch->record_count);
    if (!fixed_offsets.variable || !fixed_offsets.node_ends || !capture->inputs || !capture->records)
        return false;
    const wk_id *values = wk_batch_add_nodes(batch, graph, &fixed_offsets);
    if (!values || !list_records(capture, batch, values)) return false;
    for (int i = 0; i < batch->input_count; i++) keep_input(capture, batch->inputs[i]);
    for (int i = 0; i < count; i++)
        if (!add_output(graph, find_result(capture, graph, values, results[i]))) return false;
    for (int i = 0; !results && i < batch->output_count; i++)
        if (!add_output(graph, values[batch->outputs[i].number])) return false;
    return true;
}

static wk_status capture_values(wk_capture *capture, wk_value *const *results, int count, wk_graph *graph,
                                wk_trace_error *error) {
    for (int i = 0; i < count; i++)
        if (results[i]->record) results[i]->record->needed = true;
    wk_mark_needed(results ? 0 : INT64_MAX);
    wk_batch batch;
    bool is_built = wk_batch_gather(&batch) && build(capture, &batch, results, count, graph);
    wk_batch_free(&batch);
    return is_built ? WK_OK : wk_trace_no_memory(error);
}

wk_status wk_trace_capture(const wk_window *windows, int count, wk_graph *graph, wk_capture *capture,
                           wk_trace_error *error) {
    *capture = (wk_capture){0};
    wk_value **results = windows ? WK_NEW(&capture->arena, wk_value *, count) : NULL;
    if (windows && !results) return wk_trace_no_memory(error);
    wk_trace_enter();
    wk_revoke_claims(false);
    wk_status status = WK_OK;
    int held = 0;
    while (results && held < count &&
           (status = wk_window_read(&windows[held], &results[held], error)) == WK_OK)
        held++;
    if (status == WK_OK) status = capture_values(capture, results, held, graph, error);
    while (held > 0) wk_value_release(results[--held]);
    wk_trace_leave();
    return status;
}

wk_status wk_capture_read(const wk_captured_input *input, const wk_window *window, wk_trace_error *error) {
    wk_trace_enter();
    wk_status status = wk_window_write(window, input->value, error);
    wk_trace_leave();
    return status;
}

void wk_capture_free(wk_capture *capture) {
    wk_trace_enter();
    for (int i = 0; i < capture->input_count; i++) wk_value_release(capture->inputs[i].value);
    wk_trace_leave();
    wk_arena_free(&capture->arena);
}
