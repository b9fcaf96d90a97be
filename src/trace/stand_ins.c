/* A weight is in memory once. While programs read a value only through a pack that holds all of it, the value
 * gives up its own memory, and gets it back from the pack when anything else needs it.
 *
 * Unpacking is slow, so a weight that runs also read as it lies, as decoding does, is not packed, and one
 * that has been unpacked waits longer each time. */
#include "base/memory.h"
#include "ir/formats.h"
#include "runtime/pool.h"
#include "runtime/step.h"
#include "trace/batch.h"
#include <stddef.h>
#include <string.h>

struct wk_stand_in {
    wk_program *program; /* a reference, for the step's sake */
    const wk_step *step;
    void *pack; /* lasts until the value's handle is cleared */
};

static bool has_freed_memory; /* in the run under way */

static void move_to(wk_value *value, wk_memory memory) {
    value->handle.moved_by += (uintptr_t)memory.data - (uintptr_t)value->memory.data;
    value->memory = memory;
}

void wk_value_forget_packs(wk_value *value) {
    wk_handle_clear(&value->handle);
    if (!value->stand_in) return;
    wk_program_free(value->stand_in->program);
    wk_free(value->stand_in);
    value->stand_in = NULL;
}

/* The first stand-in stays, so that a value which it has rounded is never rounded again. */
static void give_way(wk_handle *handle, const wk_program *program, const wk_step *step, void *pack) {
    wk_value *value = (wk_value *)((char *)handle - offsetof(wk_value, handle));
    if (!value->stand_in) {
        if (!(value->stand_in = wk_alloc(sizeof *value->stand_in))) return;
        *value->stand_in = (struct wk_stand_in){(wk_program *)program, step, pack};
        wk_program_retain(value->stand_in->program);
        has_freed_memory = true;
    }
    wk_memory_release(value->memory);
    move_to(value, (wk_memory){.bytes = value->memory.bytes});
}

static bool rounds(const wk_step *step) { return step->stored->stands_in == WK_STANDS_IN_ROUNDED; }

/* A pack that only moves elements shows where it puts each when it packs their numbers. */
static wk_status unpack(const wk_value *value, uint32_t *elements, wk_error *error) {
    const struct wk_stand_in *from = value->stand_in;
    const size_t count = value->memory.bytes / sizeof *elements, bytes = from->step->stored->derivation.bytes;
    uint32_t *numbers = wk_pool_take(bytes);
    if (!numbers) return wk_fail(error, WK_NO_MEMORY, "out of memory while unpacking a weight");
    for (size_t i = 0; i < count; i++) elements[i] = (uint32_t)i + 1;
    memset(numbers, 0, bytes);
    wk_step_call call = {(void *[]){elements, numbers, NULL}, {.target = from->program->target}, 0};
    from->step->work.run(from->step->work.plan, &call);
    for (size_t i = 0; i < bytes / sizeof *numbers; i++)
        if (numbers[i]) elements[numbers[i] - 1] = ((const uint32_t *)from->pack)[i];
    wk_pool_give(numbers, bytes);
    return WK_OK;
}

static wk_status dequantize(const wk_value *value, void *elements, wk_error *error) {
    const wk_stored_pack *pack = value->stand_in->step->stored;
    const int64_t *sizes = pack->shape.sizes;
    int64_t batch = sizes[0], type[] = {pack->format, sizes[1], sizes[2]};
    wk_map map = wk_map_row_major(&pack->shape);
    if (pack->shape.rank == 4) {
        const int64_t depth = wk_filter_type(sizes).channels;
        batch = 1, type[1] = sizes[0], type[2] = depth;
        map = (wk_map){.strides = {depth, 1, depth / sizes[2], sizes[1]}};
    }
    const int64_t bytes = wk_weight_bytes(wk_weight_type_from(type));
    wk_graph *graph = wk_graph_new();
    if (!graph) return wk_fail(error, WK_NO_MEMORY, "out of memory while unpacking a weight");
    const wk_id operands[] = {
        wk_graph_add(graph, WK_OP_iota, 0, NULL, 1, &(int64_t){batch * type[1]}),
        wk_graph_add_input(graph, WK_U8, &(wk_shape){2, {batch, bytes}}, (int64_t[]){bytes, 1})};
    wk_id floats = wk_graph_add(graph, WK_OP_dequantize, 2, operands, WK_WEIGHT_ATTRIBUTES, type);
    floats = wk_graph_add(graph, WK_OP_cast, 1, &floats, 1, &(int64_t){value->dtype});
    floats = wk_graph_add_view(graph, floats, &pack->shape, &map);
    /* The graph is sound, so only memory can have failed. */
    wk_status status =
        wk_graph_add_output(graph, &(wk_graph_output){floats, WK_GIVEN_LAYOUT, -1, pack->layout});
    if (status != WK_OK) status = wk_fail(error, WK_NO_MEMORY, "out of memory while unpacking a weight");
    wk_settings settings;
    wk_program *program = NULL;
    if (status == WK_OK) status = wk_settings_current(wk_trace_pause_host(), &settings, error);
    if (status == WK_OK) status = wk_program_get(graph, &settings, &program, error);
    if (status == WK_OK)
        status = wk_program_execute(program, &(wk_argument){.data = value->stand_in->pack}, &elements, NULL,
                                    error);
    wk_program_free(program);
    wk_graph_free(graph);
    return status;
}

wk_status wk_value_restore(wk_value *value, bool keeps_packs, wk_trace_error *error) {
    if (!value || !value->stand_in || value->memory.data) return WK_OK;
    const bool is_rounded = rounds(value->stand_in->step);
    wk_memory memory = {.data = wk_pool_take(value->memory.bytes), .bytes = value->memory.bytes};
    if (!memory.data) return wk_trace_no_memory(error);
    wk_trace_pause_host();
    wk_revoke_claims(false); /* Their programs may be reading the pack. */
    wk_status status = is_rounded ? dequantize(value, memory.data, &error->error)
                                  : unpack(value, memory.data, &error->error);
    if (status != WK_OK) {
        wk_memory_release(memory);
        return status;
    }
    move_to(value, memory);
    if (!keeps_packs && !is_rounded) wk_value_forget_packs(value);
    return WK_OK;
}

/* Only the batch and storages may refer to the value: a loan has its address. */
static bool can_give_way(const wk_value *value, const wk_step *pack) {
    if (!value || !value->memory.data || value->references != value->holders + value->uses) return false;
    if (rounds(pack)) return value->may_be_rounded && value->holders == 1;
    return value->handle.asks > value->handle.patience; /* else this run will not have the pack */
}

/* Unpacking is slow, so a weight that has needed it waits ever longer for its next pack. */
static int more_patience(const wk_value *value) {
    return (int)wk_min(4 * value->handle.patience + 2, 1 << 20);
}

/* An optimizer's step would otherwise unpack each weight that accumulating gradients has packed. */
void wk_value_inherit_patience(wk_value *value, const wk_value *old) {
    value->handle.patience = old->stand_in ? more_patience(old) : old->handle.patience;
}

wk_status wk_batch_restore_inputs(const wk_batch *batch, const wk_program *program, wk_trace_error *error) {
    for (int i = 0; i < batch->input_count; i++) {
        wk_value *value = batch->inputs[i];
        const wk_input_use use =
            program->input_uses ? program->input_uses[i] : (wk_input_use){.is_read = true};
        if (value && value->stand_in && !value->memory.data &&
            !(use.only_pack &&
              wk_store_has(&use.only_pack->stored->derivation, &(wk_argument){NULL, &value->handle}))) {
            WK_TRY(wk_value_restore(value, !use.is_read, error));
            if (use.is_read) value->handle.patience = more_patience(value);
        }
    }
    return WK_OK;
}

bool wk_batch_offer_inputs(const wk_batch *batch, const wk_program *program) {
    bool has_any = false;
    /* Another thread's batch has its own count of the values' uses. */
    if (!program->input_uses || (batch->claim && batch->claim->had_company)) return false;
    for (int i = 0; i < batch->input_count; i++) {
        const wk_step *pack = program->input_uses[i].only_pack;
        if (!pack || !pack->stored->stands_in || !can_give_way(batch->inputs[i], pack)) continue;
        batch->inputs[i]->handle.give_way = give_way;
        has_any = true;
    }
    return has_any;
}

void wk_batch_settle_inputs(const wk_batch *batch) {
    for (int i = 0; i < batch->input_count; i++)
        if (batch->inputs[i]) batch->inputs[i]->handle.give_way = NULL;
    /* Packs have taken most of it over, unless they are quantized. */
    if (has_freed_memory) wk_pool_trim();
    has_freed_memory = false;
}
