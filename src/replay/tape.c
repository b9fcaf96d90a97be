/* Noting what one thread does on the device. */
#include "base/memo.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "replay/replay.h"
#include "spmd/process.h"
#include "trace/state.h"
#include <math.h>
#include <stdlib.h>
#include <string.h>

/* A read that is longer is not worth comparing at each run. */
enum { LONGEST_KEPT_READ = 64 << 10 };
/* As many as the device lets one program have. */
enum { MOST_ENTRIES = 65536 };

/* The region of a storage that was made meanwhile. Slots are reused, so the serial must match. */
typedef struct {
    int64_t serial;
    int region;
} slot;

typedef struct {
    wk_witness witness;
    wk_tape tape;
    wk_arena arena;
    slot *slots;
    int slot_count, region_capacity, entry_capacity, number_capacity;
    int64_t start_serial;
    wk_generator start;
} recorder;

static const char no_memory[] = "memory ran out while it was traced";

static recorder *recorder_of(wk_tape *tape) { return (recorder *)((char *)tape - offsetof(recorder, tape)); }

static void refuse(wk_witness *witness, const char *problem) {
    wk_tape *tape = &((recorder *)witness)->tape;
    if (!tape->problem) tape->problem = problem;
}

static bool refused(recorder *self, const char *problem) {
    refuse(&self->witness, problem);
    return false;
}

/* Makes sure that `*items` has the item with that index. New ones are zero. */
static bool reach(recorder *self, void *items, int *capacity, int index, size_t size) {
    if (index < *capacity) return true;
    int grown_capacity = 2 * index + 64;
    char *grown = wk_resize(*(void **)items, size * (size_t)grown_capacity);
    if (!grown) return refused(self, no_memory);
    memset(grown + size * (size_t)*capacity, 0, size * (size_t)(grown_capacity - *capacity));
    *(void **)items = grown;
    *capacity = grown_capacity;
    return true;
}

/* Its number, or -1. */
static int add_region(recorder *self, wk_region_kind kind, int64_t bytes, const wk_storage *storage) {
    wk_tape *tape = &self->tape;
    if (!reach(self, (void *)&tape->regions, &self->region_capacity, tape->region_count, sizeof(wk_region)))
        return -1;
    tape->regions[tape->region_count] =
        (wk_region){.kind = kind, .bytes = bytes, .dtype = -1, .precision = storage->precision};
    return tape->region_count++;
}

/* Each tensor's `end` is the furthest of its own and the earlier ones'. */
static bool joins_previous(const wk_tape *tape, int index) {
    return index > 0 && index < tape->tensor_count &&
           tape->tensors[index].start < tape->tensors[index - 1].end;
}

static int find_given(recorder *self, const wk_window *window, const wk_storage *storage) {
    wk_tape *tape = &self->tape;
    int first = 0;
    for (int end = tape->tensor_count; first < end;) {
        int middle = (first + end) / 2;
        if (tape->tensors[middle].end <= window->address) {
            first = middle + 1;
        } else {
            end = middle;
        }
    }
    if (first == tape->tensor_count || tape->tensors[first].start > window->address) return -1;
    if (tape->tensors[first].region >= 0) return tape->tensors[first].region;
    int last = first;
    while (joins_previous(tape, first)) first--;
    while (joins_previous(tape, last + 1)) last++;
    int region = add_region(self, WK_REGION_GIVEN,
                            (int64_t)(tape->tensors[last].end - tape->tensors[first].start), storage);
    if (region < 0) return -1;
    tape->regions[region].first = first;
    tape->regions[region].count = last - first + 1;
    for (int i = first; i <= last; i++) tape->tensors[i].region = region;
    return region;
}

/* A storage with contents that the tape has not seen is another thread's work. */
static int find_fresh(recorder *self, const wk_storage *storage) {
    if (!reach(self, (void *)&self->slots, &self->slot_count, (int)storage->slot, sizeof(slot))) return -1;
    slot *found = &self->slots[storage->slot];
    if (found->serial != storage->serial)
        *found = (slot){storage->serial,
                        storage->value ? -1 : add_region(self, WK_REGION_FRESH, storage->bytes, storage)};
    return found->region;
}

static bool locate(recorder *self, const wk_window *window, wk_place_on_tape *place) {
    *place = (wk_place_on_tape){.region = -1, .number = -1, .window = *window};
    place->window.address = 0;
    if (wk_shape_count(&window->shape) == 0) return true;
    wk_trace_error unused; /* the call itself reports a bad window */
    const wk_storage *storage = wk_storage_under(window, &unused);
    if (!storage || wk_storage_may_be_split(storage)) return false;
    bool is_given = storage->serial < self->start_serial;
    place->region = is_given ? find_given(self, window, storage) : find_fresh(self, storage);
    if (place->region < 0) return false;
    const wk_region *region = &self->tape.regions[place->region];
    wk_address start = is_given ? self->tape.tensors[region->first].start : wk_slot_address(storage->slot);
    place->window.address = window->address - start;
    return wk_window_end(window) - start <= (wk_address)region->bytes;
}

static bool note_window(recorder *self, const wk_window *window, wk_place_on_tape *place, wk_key *key) {
    if (!locate(self, window, place))
        return refused(self,
                       "a tensor is used that is sharded, or that neither the arguments nor the names in "
                       "the code lead to");
    wk_key_append(key, (const int64_t[]){place->region, (int64_t)place->window.address, window->dtype}, 3);
    for (int d = 0; d < window->shape.rank; d++) {
        wk_key_add(key, window->shape.sizes[d]);
        wk_key_add(key, window->shape.sizes[d] > 1 ? window->strides[d] : 0);
    }
    if (place->region < 0) return true;
    wk_region *region = &self->tape.regions[place->region];
    if (region->dtype < 0) {
        region->dtype = (int)window->dtype;
        wk_key_append(key, (const int64_t[]){region->kind, region->bytes, region->precision}, 3);
        if (region->count > 0) wk_key_add(key, self->tape.tensors[region->first].tensor);
    }
    return region->dtype == (int)window->dtype || refused(self, "a storage is used as two dtypes");
}

static double real_of(wk_dtype dtype, int64_t bits) {
    union {
        int64_t integer;
        double real;
        float single;
        bool truth;
    } element = {bits};
    switch (dtype) {
    case WK_BOOL: return element.truth;
    case WK_I64: return (double)element.integer;
    case WK_F32: return element.single;
    case WK_F64: return element.real;
    default: return NAN;
    }
}

static int64_t distance_from_start(const recorder *self, int64_t offset) {
    return (int64_t)((uint64_t)offset - (uint64_t)self->start.offset);
}

static bool note_number(recorder *self, const wk_operand *operand, wk_dtype dtype, wk_place_on_tape *place,
                        wk_key *key) {
    wk_tape *tape = &self->tape;
    if (!reach(self, (void *)&tape->numbers, &self->number_capacity, tape->number_count,
               sizeof *tape->numbers))
        return false;
    *place = (wk_place_on_tape){.region = -1, .number = tape->number_count};
    wk_number_on_tape *number = &tape->numbers[tape->number_count++];
    *number = (wk_number_on_tape){tape->entry_count, operand->kind, dtype, 0, NAN, -INFINITY, INFINITY};
    if (operand->kind == WK_FROM_OFFSET) number->bits = tape->random_count;
    if (operand->kind == WK_FROM_SCALAR) {
        number->bits = operand->scalar;
        number->unrounded = operand->unrounded ? *operand->unrounded : real_of(dtype, operand->scalar);
    }
    if (operand->limits) number->low = operand->limits[0], number->high = operand->limits[1];
    wk_key_add(key, ~(int64_t)operand->kind);
    return true;
}

/* By its nodes, since a call that has left the cache is lowered into another fragment. */
static void add_fragment(wk_key *key, const wk_graph *graph) {
    for (const wk_node *node = graph->nodes; node < graph->nodes + graph->node_count; node++) {
        wk_key_add(key, node->op);
        for (int i = 0; i < node->operand_count; i++) wk_key_add(key, node->operands[i]);
        wk_key_append(key, node->attributes, node->attribute_count);
    }
    for (int i = 0; i < graph->output_count; i++) wk_key_add(key, graph->outputs[i].value);
}

/* The next entry, which `finish` makes part of the tape; or NULL. */
static wk_entry *begin(recorder *self, wk_entry_kind kind, int place_count, wk_key *key) {
    wk_tape *tape = &self->tape;
    if (tape->entry_count == MOST_ENTRIES) refused(self, "it has more than 65,536 ops");
    if (tape->problem ||
        !reach(self, (void *)&tape->entries, &self->entry_capacity, tape->entry_count, sizeof(wk_entry)))
        return NULL;
    wk_entry *entry = &tape->entries[tape->entry_count];
    *entry = (wk_entry){.kind = kind, .places = WK_NEW(&self->arena, wk_place_on_tape, place_count)};
    if (!entry->places) {
        refused(self, no_memory);
        return NULL;
    }
    wk_key_start(key);
    wk_key_add(key, kind);
    return entry;
}

static void finish(recorder *self, wk_entry *entry, wk_key *key) {
    if (key->incomplete) refused(self, no_memory);
    entry->digest = wk_key_hash(key);
    wk_key_free(key);
    self->tape.entry_count++;
}

static bool note_write(recorder *self, const wk_write *write, wk_place_on_tape *place, wk_key *key) {
    if (!note_window(self, write->window, place, key)) return false;
    wk_key_add(key, place->output = write->output);
    if (place->region >= 0) self->tape.regions[place->region].is_written = true;
    return true;
}

static void check_generator(recorder *self) {
    if (wk_the_trace.generator.seed != self->start.seed ||
        distance_from_start(self, wk_the_trace.generator.offset) != self->tape.random_count)
        refused(self, "another thread draws random numbers meanwhile");
}

static void note_call(wk_witness *witness, const wk_call *call) {
    recorder *self = (recorder *)witness;
    const wk_graph *graph = call->fragment->graph;
    wk_key key;
    wk_entry *entry = begin(self, WK_ENTRY_CALL, graph->input_count + call->write_count, &key);
    if (!entry) return;
    entry->fragment = call->fragment;
    atomic_fetch_add(&call->fragment->references, 1);
    entry->write_count = call->write_count;
    add_fragment(&key, graph);
    wk_key_add(&key, call->random_count);
    if (call->random_count > 0) check_generator(self);
    bool is_sound = true;
    wk_place_on_tape *place = entry->places;
    for (int i = 0; is_sound && i < graph->input_count; i++) {
        const wk_operand *operand = &call->operands[i];
        is_sound = operand->kind == WK_FROM_WINDOW
                       ? note_window(self, operand->window, place++, &key)
                       : note_number(self, operand, graph->nodes[graph->inputs[i]].dtype, place++, &key);
    }
    for (int i = 0; is_sound && i < call->write_count; i++)
        is_sound = note_write(self, &call->writes[i], place++, &key);
    self->tape.random_count += call->random_count;
    finish(self, entry, &key);
}

static void note_fill(wk_witness *witness, const wk_window *window, wk_value *value) {
    recorder *self = (recorder *)witness;
    int next_region = self->tape.region_count;
    wk_key key;
    wk_entry *entry = begin(self, WK_ENTRY_UPLOAD, 1, &key);
    if (!entry) return;
    if (note_window(self, window, entry->places, &key)) {
        wk_region *region = &self->tape.regions[entry->places->region];
        entry->contents = value->memory.data;
        entry->bytes = value->memory.bytes;
        if (entry->places->region == next_region && region->kind == WK_REGION_FRESH &&
            region->bytes == (int64_t)entry->bytes) {
            region->kind = WK_REGION_UPLOADED;
            region->contents = wk_value_retain(value);
            region->upload = entry->places->window;
        } else {
            refused(self, "a tensor that is in use is filled from the host");
        }
    }
    finish(self, entry, &key);
}

static void note_read(wk_witness *witness, const wk_window *window, const void *data, const wk_map *layout) {
    recorder *self = (recorder *)witness;
    wk_key key;
    wk_entry *entry = begin(self, WK_ENTRY_READ, 1, &key);
    if (!entry) return;
    int64_t size = wk_dtype_size(window->dtype), count = wk_shape_count(&window->shape);
    entry->bytes = (size_t)(size * count);
    char *copy = entry->bytes <= LONGEST_KEPT_READ ? WK_NEW(&self->arena, char, entry->bytes) : NULL;
    for (int64_t i = 0; copy && i < count; i++) {
        int64_t position = 0, rest = i;
        for (int d = window->shape.rank; d-- > 0; rest /= window->shape.sizes[d])
            position += rest % window->shape.sizes[d] * layout->strides[d];
        memcpy(copy + i * size, (const char *)data + position * size, (size_t)size);
    }
    entry->contents = copy;
    note_window(self, window, entry->places, &key);
    finish(self, entry, &key);
}

static int by_address(const void *first, const void *second) {
    const wk_given_tensor *a = first, *b = second;
    return a->start != b->start ? (a->start < b->start ? -1 : 1) : a->tensor - b->tensor;
}

wk_tape *wk_tape_start(const wk_window *tensors, int count) {
    recorder *self = wk_alloc(sizeof *self + sizeof(wk_given_tensor) * (size_t)count);
    if (!self) return NULL;
    self->witness = (wk_witness){note_call, note_fill, note_read, refuse};
    wk_tape *tape = &self->tape;
    tape->tensors = (wk_given_tensor *)(self + 1);
    for (int i = 0; i < count; i++)
        if (wk_shape_count(&tensors[i].shape) > 0)
            tape->tensors[tape->tensor_count++] =
                (wk_given_tensor){tensors[i].address, wk_window_end(&tensors[i]), i, tensors[i], -1};
    qsort(tape->tensors, (size_t)tape->tensor_count, sizeof *tape->tensors, by_address);
    for (int i = 1; i < tape->tensor_count; i++)
        if (tape->tensors[i].end < tape->tensors[i - 1].end) tape->tensors[i].end = tape->tensors[i - 1].end;
    if (wk_process_devices().count > 1) refused(self, "there are several devices");
    wk_trace_enter();
    self->start_serial = ++wk_the_trace.serial;
    self->start = wk_the_trace.generator;
    wk_trace_leave();
    wk_the_witness = &self->witness;
    return tape;
}

bool wk_tape_is_running(void) { return wk_the_witness != NULL; }

void wk_tape_stop(wk_tape *tape) {
    if (wk_the_witness == &recorder_of(tape)->witness) wk_the_witness = NULL;
}

bool wk_tape_locate(wk_tape *tape, const wk_window *window, wk_place_on_tape *place) {
    wk_trace_enter();
    bool is_found = locate(recorder_of(tape), window, place);
    wk_trace_leave();
    return is_found;
}

void wk_tape_free(wk_tape *tape) {
    recorder *self = recorder_of(tape);
    wk_tape_stop(tape);
    wk_trace_enter();
    for (int i = 0; i < tape->region_count; i++) wk_value_release(tape->regions[i].contents);
    wk_trace_leave();
    for (int i = 0; i < tape->entry_count; i++) wk_fragment_release(tape->entries[i].fragment);
    wk_free(tape->regions);
    wk_free(tape->entries);
    wk_free(tape->numbers);
    wk_free(self->slots);
    wk_arena_free(&self->arena);
    wk_free(self);
}
