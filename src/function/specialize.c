/* Joining a segment's calls into one graph for one set of sizes, and compiling it. */
#include "base/counters.h"
#include "base/error.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "base/os.h"
#include "function/segment.h"
#include "passes/passes.h"
#include "spmd/process.h"
#include <string.h>

typedef struct {
    const wk_segment_arguments *given;
    const wk_segment *segment;
    wk_variant *variant;
    wk_assembly assembly;
    wk_segment_term *terms, **operands;
    int64_t start; /* of the work, moved on by the time that the host takes, which it counts itself */
    wk_error *error;
} builder;

static wk_status no_memory(const builder *self) {
    return wk_fail(self->error, WK_NO_MEMORY, "out of memory while building a graph");
}

static wk_status graph_failed(const builder *self) {
    const wk_error *error = &self->assembly.graph->error;
    return wk_fail(self->error, error->status, "%s", error->message);
}

static void find_host_strides(const wk_parameter *parameter, const wk_shape *shape, int64_t *strides) {
    const wk_list *layout = &parameter->layout;
    uint64_t step = 1; /* wraps if the list repeats an axis */
    for (int i = 0; i < layout->count && i < shape->rank; i++) {
        bool lists_axes = parameter->flags & WK_LISTS_AXES;
        strides[lists_axes ? layout->items[i] : i] = lists_axes ? (int64_t)step : layout->items[i];
        if (lists_axes) step *= (uint64_t)wk_max(shape->sizes[layout->items[i]], 1);
    }
}

static wk_status declare(builder *self, int index) {
    const wk_parameter *parameter = &self->segment->parameters[index];
    const wk_host_value *value = &self->given->values[index];
    wk_graph *graph = self->assembly.graph;
    wk_segment_term *term = &self->terms[index];
    wk_shape shape = {.rank = value->rank};
    for (int axis = 0; axis < value->rank; axis++) {
        shape.sizes[axis] = value->sizes[axis];
        term->strides[axis] = value->strides[axis];
    }
    term->id = wk_graph_add_input(graph, value->dtype, &shape, term->strides);
    if (term->id == WK_NO_VALUE) return graph_failed(self);
    if (parameter->flags & WK_IS_FROZEN) graph->nodes[term->id].promise = WK_FROZEN;
    if (value->is_number)
        *term = (wk_segment_term){parameter->flags & WK_IS_SIZE ? WK_NO_VALUE : term->id, true,
                                  .dtype = value->dtype, .number = value->number};
    else
        find_host_strides(parameter, &shape, term->strides);
    return WK_OK;
}

static wk_status apply_known(builder *self, const wk_lowerings *lowerings, const wk_terms *terms) {
    wk_status status = WK_BAD_SHAPE;
    for (int i = 0; i < WK_MOST_LOWERINGS && status == WK_BAD_SHAPE; i++) {
        wk_os_lock(WK_LOCK_PROGRAMS);
        wk_symbolic_graph *symbolic = lowerings->graphs[i];
        if (symbolic) wk_symbolic_retain(symbolic);
        wk_os_unlock(WK_LOCK_PROGRAMS);
        if (!symbolic) break;
        status = wk_symbolic_apply(symbolic, &self->assembly, terms);
        wk_symbolic_release(symbolic);
    }
    return status;
}

/* Takes the reference. */
static void keep(wk_lowerings *lowerings, wk_symbolic_graph *symbolic) {
    wk_os_lock(WK_LOCK_PROGRAMS);
    wk_symbolic_graph *oldest = lowerings->graphs[WK_MOST_LOWERINGS - 1];
    for (int i = WK_MOST_LOWERINGS - 1; i > 0; i--) lowerings->graphs[i] = lowerings->graphs[i - 1];
    lowerings->graphs[0] = symbolic;
    wk_os_unlock(WK_LOCK_PROGRAMS);
    wk_symbolic_release(oldest);
}

static wk_status add_call(builder *self, int index, wk_segment_term *results) {
    const wk_segment *segment = self->segment;
    const wk_segment_call *call = &segment->calls[index];
    for (int i = 0; i < call->operands.count; i++) self->operands[i] = &self->terms[call->operands.items[i]];
    const wk_terms terms = {self->operands, results, call->operands.count, call->result_count};
    self->assembly.graph->source = call->source;
    wk_status status = apply_known(self, &segment->lowerings[call->kind], &terms);
    for (int attempt = 0; status == WK_BAD_SHAPE; attempt++) {
        wk_symbolic_graph *symbolic = NULL;
        int64_t before = wk_os_nanoseconds();
        if (!segment->host->lower(segment->lowerer, index, attempt, self->assembly.graph, &terms, &symbolic,
                                  &self->variant->callee))
            return WK_HOST_FAILED;
        self->start += wk_os_nanoseconds() - before;
        if (!symbolic) return WK_OK;
        status = wk_symbolic_apply(symbolic, &self->assembly, &terms);
        if (status == WK_OK)
            keep(&segment->lowerings[call->kind], symbolic);
        else
            wk_symbolic_release(symbolic);
    }
    return status == WK_OK ? WK_OK : no_memory(self);
}

static wk_status add_outputs(builder *self) {
    const wk_segment *segment = self->segment;
    wk_graph *graph = self->assembly.graph;
    for (int i = 0; i < segment->result_count; i++) {
        const int64_t *result = &segment->results[2 * (size_t)i];
        const wk_segment_term *term =
            memcpy(&self->variant->results[i], &self->terms[result[0]], sizeof *term);
        if (term->is_number) continue;
        bool is_any = result[1] && !segment->delegate;
        wk_graph_output output = {term->id, is_any ? WK_ANY_LAYOUT : WK_GIVEN_LAYOUT, -1, {0}};
        if (!is_any) memcpy(output.layout.strides, term->strides, sizeof term->strides);
        if (wk_graph_add_output(graph, &output) != WK_OK) return graph_failed(self);
        self->variant->tensor_count++;
    }
    bool in_place = self->given->writes_in_place;
    for (int i = 0; i < segment->writes.count; i++) {
        const int64_t *write = &segment->writes.items[2 * (size_t)i];
        wk_graph_output output = {self->terms[write[1]].id,
                                  in_place ? WK_INTO_INPUT : WK_ANY_LAYOUT,
                                  in_place ? (int)write[0] : -1,
                                  {0}};
        if (wk_graph_add_output(graph, &output) != WK_OK) return graph_failed(self);
    }
    return WK_OK;
}

static wk_status reduce_precision(const builder *self) {
    wk_graph *graph = self->assembly.graph;
    uint8_t *weights = WK_NEW(graph->arena, uint8_t, graph->input_count + graph->node_count);
    if (!weights) return no_memory(self);
    for (int i = 0; i < self->segment->parameter_count; i++)
        weights[i] = self->segment->parameters[i].precision;
    wk_reduce_precision(graph, weights, self->segment->precision, weights + graph->input_count);
    return WK_OK;
}

static wk_status finish(builder *self) {
    const wk_segment *segment = self->segment;
    if (segment->delegate) {
        self->variant->callee_bytes = wk_arena_bytes(self->assembly.graph->arena);
        self->variant->callee = segment->host->delegate(segment->delegate, &self->assembly);
        return self->variant->callee ? WK_OK : WK_HOST_FAILED;
    }
    if (self->assembly.graph->output_count == 0) return WK_OK;
    wk_settings settings;
    WK_TRY(wk_settings_current(self->given->threads, &settings, self->error));
    return wk_process_compile(self->assembly.graph, NULL, NULL, &settings, &self->variant->cached.program,
                              self->error);
}

static wk_status build(builder *self) {
    const wk_segment *segment = self->segment;
    wk_variant *variant = self->variant;
    for (int i = 0; i < segment->parameter_count; i++) WK_TRY(declare(self, i));
    wk_segment_term *results = self->terms + segment->parameter_count;
    for (int i = 0; i < segment->call_count && !variant->callee; results += segment->calls[i++].result_count)
        WK_TRY(add_call(self, i, results));
    for (int i = 0; i < segment->parameter_count; i++) {
        const wk_segment_term *term = &self->terms[i];
        if (!term->is_number || term->id == WK_NO_VALUE) continue;
        variant->limits[i] = term->limits;
        variant->limits[i].fixed = term->number;
        /* Nothing says for which other numbers the host would refuse the call too. */
        variant->limits[i].is_fixed |= variant->callee != NULL;
    }
    if (variant->callee) {
        variant->tensor_count = segment->result_count;
        return WK_OK;
    }
    WK_TRY(add_outputs(self));
    WK_TRY(reduce_precision(self));
    wk_count(WK_COUNTER_compile_ns, wk_os_nanoseconds() - self->start);
    return finish(self);
}

wk_status wk_specialize(const wk_segment_arguments *given, wk_variant *variant, wk_error *error) {
    const wk_segment *segment = given->segment;
    wk_arena scratch = {0};
    builder self = {given, segment, variant, .start = wk_os_nanoseconds(), .error = error};
    self.assembly = (wk_assembly){.graph = wk_graph_new(),
                                  .extra_capacity = wk_segment_most_extras(segment),
                                  .shared_extras = {WK_NO_VALUE, WK_NO_VALUE}};
    self.assembly.extras = WK_NEW(&scratch, void *, self.assembly.extra_capacity);
    self.terms = WK_NEW(&scratch, wk_segment_term, segment->term_count);
    self.operands = WK_NEW(&scratch, wk_segment_term *, segment->most_operands);
    wk_status status = self.assembly.graph && self.assembly.extras && self.terms && self.operands
                           ? build(&self)
                           : no_memory(&self);

    size_t bytes = sizeof(void *) * (size_t)self.assembly.extra_count;
    if (status == WK_OK && variant->cached.program && bytes) {
        variant->extras = (void **)wk_alloc(bytes);
        if (variant->extras) memcpy((void *)variant->extras, (void *)self.assembly.extras, bytes);
        variant->extra_count = variant->extras ? self.assembly.extra_count : 0;
        if (!variant->extras) status = no_memory(&self);
    }
    for (int i = variant->extra_count; i < self.assembly.extra_count; i++)
        segment->host->release(self.assembly.extras[i]);
    wk_graph_free(self.assembly.graph);
    wk_arena_free(&scratch);
    return status;
}
