/* Making a function from its description. */
#include "base/error.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "function/segment.h"
#include <string.h>

typedef struct {
    wk_function *function;
    const wk_description *description;
    const int64_t *words;
    size_t next;
} reader;

static _Noreturn void refuse(const reader *self) {
    wk_error error;
    wk_fail(&error, WK_BAD_ARGUMENT, "a function's description is invalid before word %zu", self->next);
    wk_arena_escape(&self->function->arena, &error);
}

static int checked(const reader *self, int64_t word, int64_t low, int64_t end) {
    if (word < low || word >= end) refuse(self);
    return (int)word;
}

static const int64_t *read_words(reader *self, size_t count) {
    if (count > self->description->word_count - self->next) refuse(self);
    self->next += count;
    return self->words + self->next - count;
}

static int read_int(reader *self, int64_t low, int64_t end) {
    return checked(self, *read_words(self, 1), low, end);
}

/* Of things that each take a word at least, so that memory grows no faster than the description. */
static int read_count(reader *self) {
    return read_int(self, 0, wk_min((int64_t)(self->description->word_count - self->next), WK_MAX_NODES));
}

static wk_list read_list(reader *self, int64_t low, int64_t end) {
    wk_list list = {read_count(self), NULL};
    list.items = read_words(self, (size_t)list.count);
    for (int i = 0; i < list.count; i++) (void)checked(self, list.items[i], low, end);
    return list;
}

static void *read_object(reader *self, bool is_optional) {
    int index = read_int(self, -is_optional, self->function->object_count);
    return index < 0 ? NULL : self->function->objects[index];
}

static void read_parameter(reader *self, wk_parameter *parameter) {
    parameter->flags = (unsigned)read_int(self, 0, 2 * WK_LISTS_STRIDES);
    parameter->precision = (uint8_t)read_int(self, 0, WK_ORIENTATION);
    (void)checked(self, parameter->precision & WK_MARKED_PRECISION, 0, WK_INT8_OPERANDS + 1);
    parameter->layout = read_list(self, 0, parameter->flags & WK_LISTS_AXES ? WK_MAX_RANK : INT64_MAX);
}

static void read_calls(reader *self, wk_segment *segment, int kind_count) {
    segment->call_count = read_count(self);
    segment->calls = WK_NEW(&self->function->arena, wk_segment_call, segment->call_count);
    segment->term_count = segment->parameter_count;
    for (wk_segment_call *call = segment->calls; call < segment->calls + segment->call_count; call++) {
        call->kind = read_int(self, 0, kind_count);
        call->source = read_int(self, 0, INT32_MAX);
        call->result_count = read_int(self, 0, WK_MAX_NODES - segment->term_count);
        call->operands = read_list(self, 0, segment->term_count);
        segment->term_count += call->result_count;
        segment->most_operands = (int)wk_max(segment->most_operands, call->operands.count);
    }
}

static void read_segment(reader *self, wk_function_step *step) {
    static _Atomic int64_t serials;
    wk_arena *arena = &self->function->arena;
    wk_segment *segment = step->segment = WK_NEW(arena, wk_segment, 1);
    segment->host = self->function->host;
    segment->serial = serials++;
    segment->parameter_count = step->reads.count;
    segment->result_count = checked(self, step->result_count, 0, WK_MAX_NODES);
    segment->lowerer = read_object(self, false);
    segment->copier = read_object(self, false);
    segment->observer = read_object(self, true);
    segment->weights = read_object(self, true);
    segment->delegate = read_object(self, true);
    segment->precision = (wk_precision)read_int(self, 0, WK_INT8_OPERANDS + 1);
    int kind_count = read_count(self);
    segment->parameters = WK_NEW(arena, wk_parameter, segment->parameter_count);
    for (int i = 0; i < segment->parameter_count; i++) {
        read_parameter(self, &segment->parameters[i]);
        segment->parameters[i].is_lasting = self->function->has_lasting_objects && step->reads.items[i] < 0;
    }
    read_calls(self, segment, kind_count);
    segment->lowerings = WK_NEW(arena, wk_lowerings, checked(self, kind_count, 0, segment->call_count + 1));
    segment->kind_count = kind_count;
    segment->results = read_words(self, 2 * (size_t)segment->result_count);
    for (int i = 0; i < 2 * segment->result_count; i += 2)
        (void)checked(self, segment->results[i], 0, segment->term_count);
    segment->writes.count = read_count(self);
    segment->writes.items = self->words + self->next;
    for (int i = 0; i < segment->writes.count; i++) {
        wk_parameter *written = &segment->parameters[read_int(self, 0, segment->parameter_count)];
        if (written->flags & WK_IS_FROZEN) refuse(self);
        written->is_written = true;
        (void)read_int(self, 0, segment->term_count);
    }
}

static wk_list read_reads(reader *self) {
    wk_list reads = read_list(self, -self->function->object_count, self->function->slot_count);
    self->function->most_reads = (int)wk_max(self->function->most_reads, reads.count);
    return reads;
}

static void find_last_steps(wk_function *function) {
    int *last = function->last_steps = WK_NEW(&function->arena, int, function->slot_count);
    for (int s = 0, filled = function->input_count; s <= function->step_count; s++) {
        wk_list reads = s < function->step_count ? function->steps[s].reads : function->outputs;
        for (int i = 0; i < reads.count; i++)
            if (reads.items[i] >= 0) last[reads.items[i]] = s;
        for (int i = 0; s < function->step_count && i < wk_abs(function->steps[s].result_count); i++)
            last[filled++] = s;
    }
}

static void read_function(wk_arena *arena, void *context) {
    reader *self = context;
    wk_function *function = self->function;
    const wk_description *description = self->description;
    int64_t *words = WK_NEW(arena, int64_t, description->word_count);
    self->words = memcpy(words, description->words, sizeof *words * description->word_count);
    function->objects = WK_NEW(arena, void *, description->object_count);
    for (; function->object_count < description->object_count; function->object_count++)
        function->host->retain(function->objects[function->object_count] =
                                   description->objects[function->object_count]);

    function->slot_count = function->input_count = read_int(self, 0, WK_MAX_NODES);
    int step_count = read_count(self);
    function->steps = WK_NEW(arena, wk_function_step, step_count);
    while (function->step_count < step_count) {
        wk_function_step *step = &function->steps[function->step_count++];
        step->reads = read_reads(self);
        step->result_count = read_int(self, -1, WK_MAX_NODES - function->slot_count);
        step->callee = read_object(self, true);
        if (!step->callee) read_segment(self, step);
        size_t room = step->segment ? wk_segment_room(step->segment) : 0;
        if (room > function->segment_room) function->segment_room = room;
        function->slot_count += (int)wk_abs(step->result_count);
    }
    function->outputs = read_reads(self);
    if (self->next != description->word_count) refuse(self);
    if (description->slots_left && (*description->slots_left -= function->slot_count) < 0) refuse(self);
    find_last_steps(function);
}

wk_status wk_function_new(const wk_function_host *host, const wk_description *description,
                          wk_function **function, wk_error *error) {
    reader self = {.function = *function = wk_alloc(sizeof **function), .description = description};
    if (!*function) return wk_fail(error, WK_NO_MEMORY, "out of memory while making a function");
    self.function->host = host;
    self.function->has_lasting_objects = description->has_lasting_objects;
    wk_status status = wk_arena_try(&self.function->arena, read_function, &self, error);
    if (status == WK_OK) return WK_OK;
    wk_function_free(self.function);
    *function = NULL;
    return status;
}

void wk_function_free(wk_function *function) {
    if (!function) return;
    for (int s = 0; s < function->step_count; s++) {
        wk_segment *segment = function->steps[s].segment;
        if (!segment) continue;
        wk_segment_forget_variants(segment);
        for (int kind = 0; kind < segment->kind_count; kind++)
            for (int i = 0; i < WK_MOST_LOWERINGS; i++)
                wk_symbolic_release(segment->lowerings[kind].graphs[i]);
    }
    for (int i = 0; i < function->object_count; i++) function->host->release(function->objects[i]);
    wk_free(function->spare);
    wk_arena_free(&function->arena);
    wk_free(function);
}
