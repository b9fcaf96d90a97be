/* Decoding a model file's code, as docs/internals/format.md describes it. Nothing in the file is trusted. */
#include "base/error.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "base/os.h"
#include "base/quota.h"
#include "base/team.h"
#include "model/checksum.h"
#include "model/model.h"
#include <string.h>

/* Of functions inside functions, each of which takes some of the stack. */
enum { MOST_DEPTH = 16 };
/* A byte of code can name a long string again, or many values. Real files use a small part of this. */
enum { ALLOWANCE_PER_BYTE = 16 };

typedef struct {
    wk_model *model;
    wk_arena *arena, scratch;
    wk_container container;
    size_t next;
    /* What this process calls the file's ops and instructions. */
    int *ops, *instructions;
    wk_object *tensors, *functions;
    int *state_numbers; /* by tensor, or -1 */
    int op_count, instruction_count, function_count;
    int64_t allowance; /* of slots, and of the bytes of names */
} loader;

static _Noreturn void refuse(const loader *self, const char *what) {
    wk_refuse_file(self->arena, "the file is invalid at byte %zu of its code: %s", self->next, what);
}

static void check(const loader *self, wk_status status, const wk_error *error) {
    if (status == WK_NO_MEMORY) wk_arena_escape(self->arena, error);
    if (status != WK_OK) refuse(self, error->message);
}

static int64_t read_word(loader *self) {
    uint64_t bits = 0;
    for (int shift = 0; shift < 64 && self->next < self->container.code.size; shift += 7) {
        uint64_t byte = self->container.code.data[self->next++];
        bits |= (byte & 127) << shift;
        if (byte < 128) return (int64_t)(bits >> 1 ^ -(bits & 1));
    }
    refuse(self, "a number does not end");
}

static int read_below(loader *self, int64_t end) {
    int64_t word = read_word(self);
    if (word < 0 || word >= end) refuse(self, "a number is out of range");
    return (int)word;
}

/* Of things that each take that many bytes at least. */
static int read_count(loader *self, size_t least) {
    return read_below(self, (int64_t)((self->container.code.size - self->next) / least + 1));
}

static const char *read_string(loader *self) {
    return self->container.strings[read_below(self, self->container.string_count)];
}

/* A string that callers get, and may well copy. */
static const char *read_name(loader *self) {
    const char *name = read_string(self);
    if ((self->allowance -= (int64_t)strlen(name)) < 0) refuse(self, "its names repeat too often");
    return name;
}

static wk_dtype read_dtype(loader *self) { return (wk_dtype)read_below(self, WK_DTYPE_COUNT); }

static void read_tables(loader *self) {
    self->ops = WK_NEW(&self->scratch, int, self->op_count = read_count(self, 1));
    for (int i = 0; i < self->op_count; i++) {
        const char *name = read_string(self);
        wk_op op = wk_op_named(name);
        if (op == WK_OP_COUNT || !wk_op_is_stored(op))
            wk_refuse_file(self->arena, "the file uses the op '%.40s', which this Wick lacks; upgrade it",
                           name);
        self->ops[i] = (int)op;
    }
    self->instructions = WK_NEW(&self->scratch, int, self->instruction_count = read_count(self, 1));
    for (int *found = self->instructions; found < self->instructions + self->instruction_count; found++) {
        const char *name = read_string(self);
        while (*found < WK_TAPE_COUNT && strcmp(wk_tape_names[*found], name) != 0) ++*found;
        if (*found == WK_TAPE_COUNT)
            wk_refuse_file(self->arena,
                           "the file uses the instruction '%.40s', which this Wick lacks; upgrade it", name);
    }
    wk_model *model = self->model;
    model->faults = WK_NEW(self->arena, wk_fault_text, model->fault_count = read_count(self, 3));
    for (wk_fault_text *text = model->faults; text < model->faults + model->fault_count; text++) {
        text->kind = read_string(self);
        text->message = read_string(self);
        text->is_real = read_below(self, 2);
    }
}

static void clear_handle(void *handle) { wk_handle_clear(handle); }

/* Reading a page of a file maps its neighbours too, up to a huge page, so they leave memory with it. */
static void set_mapping(wk_handle *handle, wk_bytes file, wk_bytes tensor) {
    const int64_t reach = 2 << 20, offset = tensor.data - file.data;
    const int64_t start = offset / reach * reach;
    const int64_t end = wk_min((int64_t)file.size, wk_round_up(offset + (int64_t)tensor.size, reach));
    *handle = (wk_handle){.mapping = file.data + start, .mapped_bytes = (size_t)(end - start)};
}

static void read_tensor(loader *self, int index) {
    wk_model *model = self->model;
    const wk_bytes bytes = self->container.tensors[index];
    const char *name = read_name(self);
    wk_dtype dtype = read_dtype(self);
    wk_shape shape = {.rank = read_below(self, WK_MAX_RANK + 1)};
    int64_t count = 1;
    for (int axis = 0; axis < shape.rank; axis++) {
        shape.sizes[axis] = read_word(self);
        if (shape.sizes[axis] < 0 || __builtin_mul_overflow(count, wk_max(shape.sizes[axis], 1), &count) ||
            count >> 48)
            refuse(self, "a tensor's shape is invalid");
    }
    wk_object *tensor = &self->tensors[index];
    *tensor = wk_dense_array(dtype, &shape, (void *)bytes.data);
    if (wk_array_bytes(tensor) != bytes.size) refuse(self, "a tensor's shape does not fit its bytes");
    for (size_t i = 0; dtype == WK_BOOL && i < bytes.size; i++)
        if (bytes.data[i] > 1) refuse(self, "a bool is neither 0 nor 1");
    self->state_numbers[index] = read_below(self, 2) ? model->state_count++ : -1;
    if (self->state_numbers[index] >= 0) {
        model->state_names[model->state_count - 1] = name;
        model->initial_states[model->state_count - 1] = *tensor;
        return;
    }
    model->weight_bytes += bytes.size;
    tensor->handle = WK_NEW(self->arena, wk_handle, 1);
    if (model->is_mapped) set_mapping(tensor->handle, model->file, bytes);
    *wk_arena_own(self->arena, clear_handle) = tensor->handle;
}

static void read_node(loader *self, wk_graph *graph) {
    wk_op op = (wk_op)self->ops[read_below(self, self->op_count)];
    wk_id operands[WK_MAX_OPERANDS];
    int64_t attributes[WK_MAX_ATTRIBUTES];
    int operand_count = read_below(self, WK_MAX_OPERANDS + 1);
    for (int i = 0; i < operand_count; i++) operands[i] = read_below(self, graph->node_count);
    int attribute_count = read_below(self, WK_MAX_ATTRIBUTES + 1);
    for (int i = 0; i < attribute_count; i++) attributes[i] = read_word(self);
    if (wk_graph_add(graph, op, operand_count, operands, attribute_count, attributes) == WK_NO_VALUE)
        check(self, graph->error.status, &graph->error);
}

static void release_symbolic(void *symbolic) { wk_symbolic_release(symbolic); }
static void free_graph(void *graph) { wk_graph_free(graph); }
static void free_function(void *function) { wk_function_free(function); }

static wk_symbolic_graph *read_symbolic(loader *self) {
    void **example = wk_arena_own(&self->scratch, free_graph),
         **owned = wk_arena_own(self->arena, release_symbolic);
    wk_graph *graph = *example = wk_graph_new();
    int length = read_count(self, 4);
    wk_tape_instruction *tape = graph ? wk_arena_alloc(graph->arena, sizeof *tape * (size_t)length) : NULL;
    if (!tape) wk_arena_escape(self->arena, &(wk_error){WK_NO_MEMORY, "out of memory while loading a model"});
    for (wk_tape_instruction *next = tape; next < tape + length; next++) {
        next->op = self->instructions[read_below(self, self->instruction_count)];
        next->a = read_word(self);
        next->b = read_word(self);
        next->c = read_word(self);
    }
    for (int count = read_count(self, 3); count > 0; count--) read_node(self, graph);
    for (const wk_tape_instruction *next = tape; next < tape + length; next++)
        if (next->op == WK_TAPE_extra && (uint64_t)next->a < (uint64_t)graph->node_count &&
            graph->nodes[next->a].shape.rank)
            refuse(self, "a seed is more than one number");
    const wk_extras seed = {{&wk_builtins[WK_SEED]}, 1, wk_model_host.retain, wk_model_host.release};
    wk_error error;
    check(self, wk_symbolic_new(graph, tape, length, &seed, (wk_symbolic_graph **)owned, &error), &error);
    wk_graph_free(graph);
    *example = NULL;
    return *owned;
}

static wk_object *read_lowerer(loader *self) {
    int kind_count = read_count(self, 1);
    wk_stored_kind *kinds = WK_NEW(self->arena, wk_stored_kind, kind_count);
    for (wk_stored_kind *kind = kinds; kind < kinds + kind_count; kind++) {
        kind->graphs = WK_NEW(self->arena, wk_symbolic_graph *, kind->count = read_count(self, 2));
        for (int i = 0; i < kind->count; i++) kind->graphs[i] = read_symbolic(self);
    }
    int call_count = read_count(self, 2);
    wk_stored_call *calls = WK_NEW(self->arena, wk_stored_call, call_count);
    for (int i = 0; i < call_count; i++) {
        calls[i].kind = &kinds[read_below(self, kind_count)];
        calls[i].failure = read_string(self);
    }
    wk_object *lowerer = WK_NEW(self->arena, wk_object, 1);
    *lowerer = (wk_object){.kind = WK_A_LOWERER, .calls = calls, .call_count = call_count};
    return lowerer;
}

static wk_object *read_object(loader *self) {
    wk_object_kind kind = (wk_object_kind)read_below(self, WK_A_LOWERER + 1);
    if (kind == WK_A_BUILTIN) return &wk_builtins[read_below(self, WK_BUILTIN_COUNT)];
    if (kind == WK_A_FUNCTION) return &self->functions[read_below(self, self->function_count)];
    if (kind == WK_A_LOWERER) return read_lowerer(self);
    if (kind == WK_AN_ARRAY) return &self->tensors[read_below(self, self->container.tensor_count)];
    wk_object *number = WK_NEW(self->arena, wk_object, 1);
    number->kind = WK_A_NUMBER;
    number->dtype = read_dtype(self);
    number->number.integer = number->dtype == WK_BOOL ? read_below(self, 2) : read_word(self);
    if (number->dtype != WK_BOOL && number->dtype != WK_I64 && number->dtype != WK_F64)
        refuse(self, "a number's type is invalid");
    return number;
}

static void read_function(loader *self) {
    wk_object *result = &self->functions[self->function_count];
    *result = (wk_object){.kind = WK_A_FUNCTION};
    int object_count = read_count(self, 2);
    void **objects = WK_NEW(&self->scratch, void *, object_count);
    for (int i = 0; i < object_count; i++) {
        const wk_object *object = objects[i] = read_object(self);
        if (object->kind == WK_A_FUNCTION) result->depth = (int)wk_max(result->depth, object->depth + 1);
    }
    if (result->depth > MOST_DEPTH) refuse(self, "control flow is nested too deeply");
    int word_count = read_count(self, 1);
    int64_t *words = WK_NEW(&self->scratch, int64_t, word_count);
    for (int i = 0; i < word_count; i++) words[i] = read_word(self);
    void **owned = wk_arena_own(self->arena, free_function);
    wk_error error;
    check(self,
          wk_function_new(
              &wk_model_host,
              &(wk_description){words, (size_t)word_count, objects, object_count, &self->allowance, true},
              &result->function, &error),
          &error);
    *owned = result->function;
    self->function_count++;
}

static const wk_array_info *read_ports(loader *self, int *count) {
    wk_array_info *ports = WK_NEW(self->arena, wk_array_info, *count = read_count(self, 3));
    for (wk_array_info *port = ports; port < ports + *count; port++) {
        port->name = read_name(self);
        port->dtype = read_dtype(self);
        port->rank = read_below(self, WK_MAX_RANK + 1);
        for (wk_size_info *size = port->sizes; size < port->sizes + port->rank; size++) {
            size->name = read_name(self);
            size->least = read_word(self);
            size->most = read_word(self);
            if (size->least < 0 || size->most < size->least) refuse(self, "a size's range is empty");
        }
    }
    return ports;
}

static void read_entry(loader *self, wk_entry *entry) {
    entry->info.name = read_name(self);
    entry->structure = read_name(self);
    entry->function = self->functions[read_below(self, self->function_count)].function;
    int *states = WK_NEW(self->arena, int, entry->state_count = read_count(self, 1));
    for (int i = 0; i < entry->state_count; i++)
        if ((states[i] = self->state_numbers[read_below(self, self->container.tensor_count)]) < 0)
            refuse(self, "a weight is used as state");
    entry->states = states;
    entry->info.inputs = read_ports(self, &entry->info.input_count);
    entry->info.outputs = read_ports(self, &entry->info.output_count);
    if (wk_function_input_count(entry->function) != entry->state_count + entry->info.input_count ||
        wk_function_output_count(entry->function) != entry->info.output_count)
        refuse(self, "a function does not fit its description");
}

static double read_real(loader *self) { return (wk_number){.integer = read_word(self)}.real; }

static const int64_t *read_tokens(loader *self, int *count) {
    int64_t *tokens = WK_NEW(self->arena, int64_t, *count = read_count(self, 1));
    for (int i = 0; i < *count; i++) tokens[i] = read_word(self);
    return tokens;
}

/* wk_session_generate checks the settings, as it does a caller's. */
static void read_generation(loader *self) {
    wk_model *model = self->model;
    wk_decoder *decoder = &model->decoder;
    decoder->step = self->functions[read_below(self, self->function_count)].function;
    decoder->layer_count = read_below(self, wk_min((int64_t)self->container.code.size, WK_MAX_NODES));
    decoder->key_multiple = read_below(self, 1 << 12);
    decoder->most_keys = read_below(self, INT32_MAX);
    if (wk_function_input_count(decoder->step) != 1 + WK_STEP_ARRAYS ||
        wk_function_output_count(decoder->step) != 1 || !decoder->key_multiple)
        refuse(self, "its decoder does not fit its description");
    wk_generation *settings = &model->generation;
    settings->most_new_tokens = read_word(self);
    settings->least_new_tokens = read_word(self);
    settings->temperature = read_real(self);
    settings->top_k = read_word(self);
    settings->top_p = read_real(self);
    settings->min_p = read_real(self);
    settings->repetition_penalty = read_real(self);
    settings->no_repeat_length = read_word(self);
    settings->lookup_tokens = read_word(self);
    settings->stop_tokens = read_tokens(self, &settings->stop_count);
    settings->suppressed_tokens = read_tokens(self, &settings->suppressed_count);
    model->texts = WK_NEW(self->arena, wk_named_text, model->text_count = read_count(self, 2));
    for (wk_named_text *each = model->texts; each < model->texts + model->text_count; each++) {
        each->name = read_string(self);
        each->text = read_string(self);
    }
}

static void load(wk_arena *arena, void *context) {
    loader *self = context;
    wk_model *model = self->model;
    self->scratch.escape = arena->escape;
    self->scratch.error = arena->error;
    wk_read_container(model->file, &self->container, arena);
    uint64_t stored;
    memcpy(&stored, model->file.data + self->container.checksum_place, sizeof stored);
    if (stored !=
        wk_checksum(model->file.data, model->file.size, self->container.checksum_place, model->threads))
        wk_refuse_file(arena, "the file is corrupted: its checksum does not match its contents");
    /* Runs may need little of it, as with a table of embeddings. */
    if (model->is_mapped) wk_os_drop_file_pages(model->file.data, model->file.size);
    model->version = self->container.version;
    self->allowance = ALLOWANCE_PER_BYTE * (int64_t)self->container.header_bytes;
    read_tables(self);

    int tensor_count = self->container.tensor_count;
    self->tensors = WK_NEW(arena, wk_object, tensor_count);
    self->state_numbers = WK_NEW(&self->scratch, int, tensor_count);
    model->initial_states = WK_NEW(arena, wk_object, tensor_count);
    model->state_names = WK_NEW(arena, const char *, tensor_count);
    for (int i = 0; i < tensor_count; i++) read_tensor(self, i);
    int function_count = read_count(self, 5);
    self->functions = WK_NEW(arena, wk_object, function_count);
    while (self->function_count < function_count) read_function(self);
    model->entries = WK_NEW(arena, wk_entry, model->entry_count = read_count(self, 6));
    for (int i = 0; i < model->entry_count; i++) read_entry(self, &model->entries[i]);
    if (model->version > 1 && self->next != self->container.code.size) read_generation(self);
    if (self->next != self->container.code.size) refuse(self, "more follows its end");
}

wk_status wk_model_from_bytes(wk_bytes file, bool is_mapped, int threads, wk_model **model, wk_error *error) {
    loader self = {.model = *model = wk_alloc(sizeof **model)};
    if (!*model) return wk_fail(error, WK_NO_MEMORY, "out of memory while loading a model");
    **model =
        (wk_model){.file = file,
                   .is_mapped = is_mapped,
                   .threads = (int)wk_min(threads ? threads : wk_default_thread_count(), WK_MAX_THREADS)};
    self.arena = &self.model->arena;
    wk_status status = wk_arena_try(self.arena, load, &self, error);
    wk_arena_free(&self.scratch);
    if (status == WK_OK) return WK_OK;
    wk_arena_free(self.arena);
    wk_free(self.model);
    *model = NULL;
    return status;
}
