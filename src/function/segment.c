/* One call of a segment: reading its arguments, and running the variant for them. */
#include "function/segment.h"
#include "base/error.h"
#include "function/spans.h"
#include "spmd/process.h"

/* The parts of a call's memory. Extras follow the parameters, and copies of written tensors the results. */
typedef struct {
    wk_host_value *values;
    wk_argument *inputs;
    wk_span *spans;
    void **extras, **tensors, **outputs;
    int64_t *key;
} workspace;

static void *take(uintptr_t *next, size_t count, size_t size) {
    *next += count * size;
    return (void *)(*next - count * size); // NOLINT(performance-no-int-to-ptr)
}

/* Gives the end. */
static uintptr_t lay_out(const wk_segment *segment, uintptr_t next, workspace *parts) {
    size_t parameters = (size_t)segment->parameter_count, extras = (size_t)wk_segment_most_extras(segment);
    size_t outputs = (size_t)segment->result_count + (size_t)segment->writes.count;
    parts->values = take(&next, parameters, sizeof *parts->values);
    parts->inputs = take(&next, parameters + extras, sizeof *parts->inputs);
    parts->spans = take(&next, parameters, sizeof *parts->spans);
    parts->extras = (void **)take(&next, extras, sizeof(void *));
    parts->tensors = (void **)take(&next, outputs, sizeof(void *));
    parts->outputs = (void **)take(&next, outputs, sizeof(void *));
    parts->key = take(&next, wk_variant_key_words(segment), sizeof *parts->key);
    return next;
}

size_t wk_segment_room(const wk_segment *segment) { return lay_out(segment, 0, &(workspace){0}); }

static bool writes_in_place(const wk_segment *segment, const workspace *parts) {
    if (segment->writes.count == 0 || segment->delegate) return true;
    size_t count = 0;
    for (int i = 0; i < segment->parameter_count; i++) {
        const wk_host_value *value = &parts->values[i];
        if (value->is_number) continue;
        parts->spans[count] = wk_span_of(value->argument.data, wk_dtype_size(value->dtype), value->rank,
                                         value->sizes, value->strides);
        parts->spans[count++].is_written = segment->parameters[i].is_written;
    }
    return !wk_spans_conflict(parts->spans, count);
}

/* The functions below leave what they have made, also on failure, in places that were NULL. */

static bool make_extras(const wk_segment *segment, const wk_variant *variant, const workspace *parts) {
    for (int i = 0; i < variant->extra_count; i++) {
        wk_host_value value;
        if (!segment->host->call(variant->extras[i], NULL, 0, &parts->extras[i], -1) ||
            !segment->host->read(&parts->extras[i], false, NULL, &value))
            return false;
        parts->inputs[segment->parameter_count + i] = value.argument;
    }
    return true;
}

static bool make_outputs(const wk_segment *segment, const wk_variant *variant, const workspace *parts) {
    const wk_signature *ports = wk_program_signature(variant->cached.program);
    for (int i = 0, result = 0; i < ports->output_count && ports->outputs[i].input < 0; i++, result++) {
        while (result < segment->result_count && variant->results[result].is_number) result++;
        bool is_seen = result < segment->result_count && !segment->results[2 * (size_t)result + 1];
        parts->tensors[i] = segment->host->new_tensor(
            &ports->outputs[i], is_seen ? variant->results[result].strides : NULL, &parts->outputs[i]);
        if (!parts->tensors[i]) return false;
    }
    return true;
}

static wk_status run_program(const wk_segment_arguments *given, const wk_variant *variant,
                             const workspace *parts, wk_fault *fault, wk_error *error) {
    const wk_segment *segment = given->segment;
    const wk_function_host *host = segment->host;
    for (int i = 0; i < segment->parameter_count; i++) {
        wk_host_value *value = &parts->values[i];
        parts->inputs[i] = value->is_number ? (wk_argument){.data = &value->number} : value->argument;
    }
    if (!make_extras(segment, variant, parts) || !make_outputs(segment, variant, parts))
        return WK_HOST_FAILED;
    void *paused = host->pause();
    wk_status status =
        wk_process_execute(variant->cached.program, 0, parts->inputs, parts->outputs, fault, error);
    host->resume(paused);
    for (int i = 0; status == WK_OK && !given->writes_in_place && i < segment->writes.count; i++) {
        void *pair[] = {given->arguments[segment->writes.items[2 * (size_t)i]],
                        parts->tensors[variant->tensor_count + i]};
        if (!host->call(segment->copier, pair, 2, NULL, 0)) status = WK_HOST_FAILED;
    }
    return status;
}

static void release_all(const wk_function_host *host, void **objects, int count) {
    for (int i = 0; i < count; i++)
        if (objects[i]) host->release(objects[i]);
}

static wk_status run_variant(const wk_segment_arguments *given, const wk_variant *variant,
                             const workspace *parts, void **results, wk_fault *fault, wk_error *error) {
    const wk_segment *segment = given->segment;
    const wk_function_host *host = segment->host;
    int tensor_count = variant->tensor_count + segment->writes.count;
    for (int i = 0; i < tensor_count; i++) parts->tensors[i] = NULL;
    for (int i = 0; i < variant->extra_count; i++) parts->extras[i] = NULL;
    wk_status status = variant->cached.program ? run_program(given, variant, parts, fault, error) : WK_OK;
    if (variant->callee && !host->call(variant->callee, given->arguments, segment->parameter_count,
                                       parts->tensors, variant->tensor_count))
        status = WK_HOST_FAILED;
    for (int i = 0, tensor = 0; status == WK_OK && i < segment->result_count; i++) {
        const wk_segment_term *result = &variant->results[i];
        results[i] =
            result->is_number ? host->new_number(result->dtype, result->number) : parts->tensors[tensor];
        if (!result->is_number) parts->tensors[tensor++] = NULL;
        if (!results[i]) status = WK_HOST_FAILED;
    }
    release_all(host, parts->tensors, tensor_count);
    release_all(host, parts->extras, variant->extra_count);
    return status;
}

wk_status wk_segment_run(wk_segment *segment, void **arguments, void **results, void *room, wk_fault *fault,
                         wk_error *error) {
    const wk_function_host *host = segment->host;
    workspace parts;
    (void)lay_out(segment, (uintptr_t)room, &parts);
    int count = 0;
    for (const wk_parameter *next = segment->parameters; count < segment->parameter_count; count++, next++)
        if (!host->read(&arguments[count], next->is_written,
                        next->flags & WK_IS_FROZEN ? segment->weights : NULL, &parts.values[count]))
            break;
    wk_segment_arguments given = {segment, arguments, parts.values,
                                  count == segment->parameter_count ? host->threads() : -1, false};
    wk_status status = WK_HOST_FAILED;
    if (given.threads >= 0) {
        wk_variant *variant;
        given.writes_in_place = writes_in_place(segment, &parts);
        status = wk_variant_get(&given, parts.key, &variant, error);
        if (status == WK_OK) {
            status = run_variant(&given, variant, &parts, results, fault, error);
            wk_cached_release(&variant->cached);
        }
    }
    for (int i = 0; i < count; i++)
        if (parts.values[i].keeper) host->release(parts.values[i].keeper);
    return status;
}
