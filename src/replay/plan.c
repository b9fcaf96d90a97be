/* Making a tape's program. Its calls are recorded once more, on storages whose values have no memory and
 * stand for a run's inputs, and those records are compiled as a barrier's would be. */
#include "replay/plan.h"
#include "base/memory.h"
#include "runtime/pool.h"
#include "trace/batch.h"
#include <string.h>

/* Equal numbers share one value. */
typedef struct known_number {
    struct known_number *next;
    wk_feed_kind kind;
    wk_dtype dtype;
    int64_t word;
    wk_value *value;
} known_number;

/* A storage that stands for a region, or for the copy of a read. */
typedef struct {
    wk_storage *storage;
    int span;              /* that it is an output to, or -1 */
    const wk_value *input; /* whose memory that output may take */
} stand_in;

typedef struct {
    const wk_tape *tape;
    const wk_wiring *wiring;
    wk_plan *plan;
    wk_arena arena;
    stand_in *stand_ins; /* by region, and then the copies */
    wk_feed *feeds;      /* by an input's `scalar` */
    known_number *numbers;
    int stand_in_count, feed_count;
    wk_trace_error *error;
} builder;

static int add_span(builder *self, wk_span span) {
    self->plan->spans[self->plan->span_count] = span;
    return self->plan->span_count++;
}

static wk_value *new_input(builder *self, wk_dtype dtype, const wk_shape *shape, const wk_map *layout,
                           wk_feed feed) {
    wk_value *value = wk_value_new(dtype, shape);
    if (!value) return NULL;
    value->layout = *layout;
    value->scalar = self->feed_count;
    self->feeds[self->feed_count++] = feed;
    return value;
}

/* The input has the window's shape where it can, so that most calls read it as it is. */
static bool give_input(builder *self, stand_in *place, wk_window window, wk_feed feed) {
    window.address = wk_slot_address(place->storage->slot);
    if (!wk_window_covers(&window, place->storage))
        window = (wk_window){
            window.address, window.dtype, {1, {place->storage->bytes / wk_dtype_size(window.dtype)}}, {1}};
    wk_map layout = wk_window_map(&window);
    wk_value *value = new_input(self, window.dtype, &window.shape, &layout, feed);
    if (!value) return false;
    wk_storage_set(place->storage, value, &layout);
    place->input = feed.kind == WK_FEED_SPAN && place->span == feed.index ? value : NULL;
    wk_value_release(value);
    return true;
}

static bool add_given(builder *self, const wk_region *region, stand_in *place) {
    const wk_given_tensor *tensors = self->tape->tensors + region->first;
    wk_plan *plan = self->plan;
    for (int i = 1; i < region->count; i++)
        plan->neighbours[plan->neighbour_count++] =
            (wk_neighbour){tensors[i].tensor, tensors->tensor, tensors[i].start - tensors->start};
    int span = add_span(
        self, (wk_span){tensors->tensor, region->bytes, region->precision, .is_written = region->is_written});
    if (region->is_written) place->span = span;
    if (region->dtype < 0) return true;
    wk_window window = tensors->window;
    if ((int)window.dtype != region->dtype) window = (wk_window){.dtype = (wk_dtype)region->dtype};
    return give_input(self, place, window, (wk_feed){WK_FEED_SPAN, span, NULL});
}

static stand_in *add_stand_in(builder *self, int64_t bytes, int result) {
    stand_in *place = &self->stand_ins[self->stand_in_count];
    *place = (stand_in){wk_storage_add(bytes), -1, NULL};
    if (!place->storage) return NULL;
    self->stand_in_count++;
    if (result >= 0)
        place->span = add_span(self, (wk_span){result, bytes, .is_result = true, .is_written = true});
    return place;
}

static bool add_region(builder *self, int index) {
    const wk_region *region = &self->tape->regions[index];
    stand_in *place = add_stand_in(self, region->bytes, self->wiring->results[index]);
    if (!place) return false;
    place->storage->precision = region->precision;
    if (region->kind == WK_REGION_GIVEN) return add_given(self, region, place);
    if (region->kind == WK_REGION_FRESH) return true;
    int source = self->wiring->sources[index];
    wk_feed feed = {WK_FEED_CONSTANT, 0, region->contents};
    if (source >= 0)
        feed = (wk_feed){WK_FEED_SPAN, add_span(self, (wk_span){.tensor = source, .bytes = region->bytes}),
                         NULL};
    return give_input(self, place, region->upload, feed);
}

/* Records a graph with the one output. */
static wk_value *record_graph(wk_graph *graph, wk_id output, wk_value *const *operands) {
    if (output == WK_NO_VALUE || wk_graph_add_output(graph, &(wk_graph_output){.value = output}) != WK_OK)
        return NULL;
    wk_fragment *fragment = wk_fragment_new(graph);
    wk_value *result = NULL;
    if (fragment && !wk_record_fragment(fragment, operands, &result)) result = NULL;
    wk_fragment_release(fragment);
    return result;
}

static wk_value *new_constant(builder *self, const wk_number_on_tape *number) {
    wk_graph *graph = wk_graph_in(&self->arena);
    if (!graph) return NULL;
    int64_t bits = number->bits;
    if (number->dtype == WK_F32) {
        float single;
        memcpy(&single, &number->bits, sizeof single);
        memcpy(&bits, &(double){single}, sizeof bits);
    }
    return record_graph(
        graph, wk_graph_add_filling(graph, WK_OP_constant, number->dtype, &(wk_shape){0}, bits), NULL);
}

static wk_value *new_memory(wk_dtype dtype, const wk_shape *shape, const void *data, size_t bytes) {
    wk_value *value = wk_value_new(dtype, shape);
    void *block = value ? wk_pool_take(bytes) : NULL;
    if (block) {
        wk_map layout = wk_map_row_major(shape);
        wk_value_give_memory(value, (wk_memory){.data = memcpy(block, data, bytes), .bytes = bytes}, &layout);
        return value;
    }
    wk_value_release(value);
    return NULL;
}

/* An input with contents of its own, which the builder keeps. */
static wk_value *new_constant_input(builder *self, wk_dtype dtype, const wk_shape *shape, const void *data,
                                    size_t bytes) {
    known_number *kept = WK_NEW(&self->arena, known_number, 1);
    wk_value *contents = kept ? new_memory(dtype, shape, data, bytes) : NULL;
    if (!contents) return NULL;
    *kept = (known_number){self->numbers, WK_FEED_SPAN, .value = contents};
    self->numbers = kept;
    return new_input(self, dtype, shape, &contents->layout, (wk_feed){WK_FEED_CONSTANT, 0, contents});
}

static wk_value *new_number(builder *self, const wk_number_on_tape *number, wk_feed feed) {
    const wk_shape none = {0};
    if (feed.kind != WK_FEED_CONSTANT) return new_input(self, number->dtype, &none, &(wk_map){0}, feed);
    if (number->dtype == WK_BOOL || number->dtype == WK_I64 || number->dtype >= WK_F32)
        return new_constant(self, number);
    return new_constant_input(self, number->dtype, &none, &number->bits,
                              (size_t)wk_dtype_size(number->dtype));
}

/* The builder keeps the value. */
static wk_value *number_at(builder *self, int index) {
    const wk_number_on_tape *number = &self->tape->numbers[index];
    wk_feed feed = {number->kind == WK_FROM_SEED     ? WK_FEED_SEED
                    : number->kind == WK_FROM_OFFSET ? WK_FEED_OFFSET
                                                     : WK_FEED_CONSTANT,
                    number->bits, NULL};
    if (self->wiring->variables[index] >= 0)
        feed = (wk_feed){WK_FEED_VARIABLE, self->wiring->variables[index], NULL};
    for (const known_number *known = self->numbers; known; known = known->next)
        if (known->kind == feed.kind && known->word == feed.index && known->dtype == number->dtype)
            return known->value;
    known_number *added = WK_NEW(&self->arena, known_number, 1);
    wk_value *value = added ? new_number(self, number, feed) : NULL;
    if (!value) return NULL;
    *added = (known_number){self->numbers, feed.kind, number->dtype, feed.index, value};
    self->numbers = added;
    return value;
}

static wk_window window_at(const builder *self, const wk_place_on_tape *place) {
    wk_window window = place->window;
    if (place->region >= 0) window.address += wk_slot_address(self->stand_ins[place->region].storage->slot);
    return window;
}

static wk_status add_call(builder *self, const wk_entry *entry) {
    int count = entry->fragment->graph->input_count;
    wk_window *windows = WK_NEW(&self->arena, wk_window, count + entry->write_count);
    wk_operand *operands = WK_NEW(&self->arena, wk_operand, count);
    wk_write *writes = WK_NEW(&self->arena, wk_write, entry->write_count);
    if (!windows || !operands || !writes) return wk_trace_no_memory(self->error);
    for (int i = 0; i < count + entry->write_count; i++) {
        const wk_place_on_tape *place = &entry->places[i];
        windows[i] = window_at(self, place);
        if (i >= count) {
            writes[i - count] = (wk_write){place->output, &windows[i]};
        } else if (place->number < 0) {
            operands[i] = (wk_operand){.kind = WK_FROM_WINDOW, .window = &windows[i]};
        } else {
            operands[i] = (wk_operand){.kind = WK_FROM_VALUE, .value = number_at(self, place->number)};
            if (!operands[i].value) return wk_trace_no_memory(self->error);
        }
    }
    return wk_record_call(&(wk_call){.fragment = entry->fragment,
                                     .operands = operands,
                                     .writes = writes,
                                     .write_count = entry->write_count},
                          self->error);
}

static wk_id apply(wk_graph *graph, wk_op op, wk_id first, wk_id second, const int64_t *attribute) {
    if (graph->error.status != WK_OK) return WK_NO_VALUE;
    return wk_graph_add(graph, op, second == WK_NO_VALUE ? 1 : 2, (const wk_id[]){first, second},
                        attribute != NULL, attribute);
}

/* Requires that two inputs are the same, down to the signs of zeros. NaN never is. */
static wk_id add_comparison(wk_graph *graph, wk_dtype dtype, const wk_shape *shape) {
    const int64_t wide = dtype == WK_F16 || dtype == WK_BF16 ? WK_F32
                         : dtype > WK_BOOL && dtype < WK_I32 ? WK_I32
                                                             : dtype;
    wk_id sides[2], signs[2];
    for (int i = 0; i < 2; i++)
        sides[i] = wk_graph_add_input(graph, dtype, shape, wk_map_row_major(shape).strides);
    for (int i = 0; wide != dtype && i < 2; i++)
        sides[i] = apply(graph, WK_OP_cast, sides[i], WK_NO_VALUE, &wide);
    wk_id is_same = apply(graph, WK_OP_eq, sides[0], sides[1], NULL);
    if (wk_dtype_is_float(dtype)) {
        wk_id one = wk_graph_add_constant(graph, (wk_dtype)wide, &(wk_shape){0}, 1);
        for (int i = 0; i < 2; i++) signs[i] = apply(graph, WK_OP_copysign, one, sides[i], NULL);
        is_same = apply(graph, WK_OP_and, is_same, apply(graph, WK_OP_eq, signs[0], signs[1], NULL), NULL);
    }
    return apply(graph, WK_OP_require, sides[0], is_same, &(int64_t){0});
}

static bool add_guard(builder *self, const wk_entry *entry, wk_value *read) {
    wk_graph *graph = wk_graph_in(&self->arena);
    wk_value *expected =
        graph ? new_constant_input(self, read->dtype, &read->shape, entry->contents, entry->bytes) : NULL;
    if (!expected) return false;
    wk_value *checked =
        record_graph(graph, add_comparison(graph, read->dtype, &read->shape), (wk_value *[]){read, expected});
    if (checked) checked->record->may_fail = true;
    wk_value_release(checked);
    wk_value_release(expected);
    return checked != NULL;
}

static bool add_copy(builder *self, const wk_entry *entry, wk_value *read, int result) {
    stand_in *place = add_stand_in(self, (int64_t)entry->bytes, result);
    wk_map layout = wk_map_row_major(&read->shape);
    if (place) wk_storage_set(place->storage, read, &layout);
    return place != NULL;
}

static wk_status add_read(builder *self, const wk_entry *entry, int result) {
    if (result < 0 && !entry->contents)
        return wk_fail(&self->error->error, WK_BAD_ARGUMENT, "a read is too long to compare");
    wk_window window = window_at(self, entry->places);
    wk_value *read;
    WK_TRY(wk_window_read(&window, &read, self->error));
    bool is_added = result < 0 ? add_guard(self, entry, read) : add_copy(self, entry, read, result);
    wk_value_release(read);
    return is_added ? WK_OK : wk_trace_no_memory(self->error);
}

/* Gives the storage a pending value of its own, which lies in the order of addresses, and overwrites no input
 * but the storage's. */
static bool make_output(const stand_in *place) {
    wk_storage *storage = place->storage;
    wk_value *value = storage->value;
    if (!value || !value->record || value->wanted_layout) {
        wk_shape bytes = {1, {storage->bytes}};
        wk_map identity = wk_map_row_major(value ? &value->shape : &bytes);
        wk_value *own =
            value ? wk_record_view(value, &value->shape, &identity) : wk_record_zeros(WK_U8, &bytes);
        if (!own) return false;
        wk_storage_set(storage, own, value ? &storage->placement : &identity);
        wk_value_release(value = own);
    }
    value->wanted_layout = &storage->placement;
    const wk_value *origin = value;
    while (origin->previous) origin = origin->previous;
    if (origin != place->input) value->previous = NULL;
    return true;
}

static wk_status record_tape(builder *self) {
    const wk_tape *tape = self->tape;
    for (int i = 0; i < tape->region_count; i++)
        if (!add_region(self, i)) return wk_trace_no_memory(self->error);
    for (int i = 0; i < tape->entry_count; i++) {
        const wk_entry *entry = &tape->entries[i];
        if (entry->kind == WK_ENTRY_CALL) WK_TRY(add_call(self, entry));
        if (entry->kind == WK_ENTRY_READ) WK_TRY(add_read(self, entry, self->wiring->copies[i]));
    }
    for (stand_in *place = self->stand_ins; place < self->stand_ins + self->stand_in_count; place++) {
        if (place->span < 0) wk_storage_set(place->storage, NULL, &place->storage->placement);
        if (place->span >= 0 && !make_output(place)) return wk_trace_no_memory(self->error);
    }
    return WK_OK;
}

static bool wire(builder *self, const wk_batch *batch) {
    wk_plan *plan = self->plan;
    plan->feeds = WK_NEW(&plan->arena, wk_feed, batch->input_count);
    plan->targets = WK_NEW(&plan->arena, int, batch->output_count);
    if (!plan->feeds || !plan->targets) return false;
    for (; plan->feed_count < batch->input_count; plan->feed_count++) {
        wk_feed feed = plan->feeds[plan->feed_count] = self->feeds[batch->inputs[plan->feed_count]->scalar];
        if (feed.constant) wk_value_retain(feed.constant);
        if (feed.kind == WK_FEED_SPAN) plan->spans[feed.index].is_read = true;
    }
    for (const stand_in *place = self->stand_ins; place < self->stand_ins + self->stand_in_count; place++)
        if (place->span >= 0) place->storage->value->scalar = place->span;
    for (; plan->target_count < batch->output_count; plan->target_count++) {
        const wk_value *value = batch->outputs[plan->target_count].value;
        plan->targets[plan->target_count] = value && value->wanted_layout ? (int)value->scalar : -1;
    }
    return true;
}

/* The program is found by its graph alone: a barrier's entry might have made some offsets inputs. */
static wk_status compile(builder *self, int64_t since) {
    for (wk_record *record = wk_the_trace.last; record && record->serial > since; record = record->earlier)
        record->needed = true;
    wk_batch batch;
    wk_status status =
        wk_batch_gather(&batch) && wire(self, &batch) ? WK_OK : wk_trace_no_memory(self->error);
    if (status == WK_OK && batch.record_count > 0)
        status = wk_batch_compile(&batch, self->plan->threads, &self->plan->program, &self->error->error);
    wk_batch_free(&batch);
    return status;
}

static void drop_pending_numbers(builder *self) {
    for (known_number *known = self->numbers; known; known = known->next) {
        if (!known->value || !known->value->record) continue;
        wk_value_release(known->value);
        known->value = NULL;
    }
}

static wk_status build(builder *self) {
    int64_t since = wk_the_trace.serial;
    wk_status status = record_tape(self);
    drop_pending_numbers(self); /* or they would be outputs */
    if (status == WK_OK) status = compile(self, since);
    for (const known_number *known = self->numbers; known; known = known->next)
        wk_value_release(known->value);
    for (int i = 0; i < self->stand_in_count; i++) wk_storage_end(self->stand_ins[i].storage);
    /* What is left was kept for its checks. */
    for (wk_record *last; (last = wk_the_trace.last) && last->serial > since;) wk_records_retire(&last, 1);
    return status;
}

wk_status wk_plan_new(const wk_tape *tape, const wk_wiring *wiring, wk_plan **result, wk_trace_error *error) {
    wk_plan *plan = wk_alloc(sizeof *plan);
    if (!plan) return wk_trace_no_memory(error);
    builder self = {.tape = tape, .wiring = wiring, .plan = plan, .error = error};
    int outer_count = 0; /* at least that of the spans */
    for (int i = 0; i < tape->region_count; i++)
        outer_count += (tape->regions[i].kind != WK_REGION_FRESH) + (wiring->results[i] >= 0);
    for (int i = 0; i < tape->entry_count; i++) outer_count += tape->entries[i].kind == WK_ENTRY_READ;
    plan->spans = WK_NEW(&plan->arena, wk_span, outer_count);
    plan->neighbours = WK_NEW(&plan->arena, wk_neighbour, tape->tensor_count);
    plan->random_count = tape->random_count;
    self.stand_ins = WK_NEW(&self.arena, stand_in, tape->region_count + outer_count);
    self.feeds = WK_NEW(&self.arena, wk_feed, outer_count + tape->number_count);
    wk_trace_enter();
    plan->threads = wk_trace_pause_host();
    plan->epoch = wk_settings_epoch();
    wk_status status = plan->spans && plan->neighbours && self.stand_ins && self.feeds
                           ? build(&self)
                           : wk_trace_no_memory(error);
    wk_trace_leave();
    wk_arena_free(&self.arena);
    if (status != WK_OK) wk_plan_free(plan);
    *result = status == WK_OK ? plan : NULL;
    return status;
}

void wk_plan_free(wk_plan *plan) {
    if (!plan) return;
    wk_trace_enter();
    for (int i = 0; i < plan->feed_count; i++) wk_value_release(plan->feeds[i].constant);
    wk_trace_leave();
    if (plan->program) wk_program_free(plan->program);
    wk_arena_free(&plan->arena);
    wk_free(plan);
}
