/* Running a function's steps. A steady call allocates only its results. */
#include "base/error.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "function/segment.h"

int wk_function_input_count(const wk_function *function) { return function->input_count; }
int wk_function_output_count(const wk_function *function) { return function->outputs.count; }

static void clear(const wk_function *self, void **slot) {
    void *object = *slot;
    *slot = NULL;
    if (object) self->host->release(object);
}

/* Each with a reference of its own. */
static void gather(const wk_function *self, wk_list reads, void *const *slots, void **objects) {
    for (int i = 0; i < reads.count; i++) {
        int64_t read = reads.items[i];
        objects[i] = read < 0 ? self->objects[~read] : slots[read];
        if (read >= 0 || !self->has_lasting_objects) self->host->retain(objects[i]);
    }
}

/* The slots are followed by room for one step's arguments, and then by a segment's. */
static wk_status run_steps(const wk_function *self, void **slots, wk_fault *fault, wk_error *error) {
    void **arguments = slots + self->slot_count;
    for (int s = 0, filled = self->input_count; s < self->step_count; s++) {
        const wk_function_step *step = &self->steps[s];
        gather(self, step->reads, slots, arguments);
        wk_status status = WK_OK;
        if (step->segment)
            status = wk_segment_run(step->segment, arguments, slots + filled,
                                    (void *)(arguments + self->most_reads), fault, error);
        else if (!self->host->call(step->callee, arguments, step->reads.count, slots + filled,
                                   step->result_count))
            status = WK_HOST_FAILED;
        for (int i = 0; i < step->reads.count; i++) {
            int64_t read = step->reads.items[i];
            if (read >= 0 || !self->has_lasting_objects) clear(self, &arguments[i]);
            if (read >= 0 && self->last_steps[read] == s) clear(self, &slots[read]);
        }
        WK_TRY(status);
        for (int64_t end = filled + wk_abs(step->result_count); filled < end; filled++)
            if (self->last_steps[filled] == s) clear(self, &slots[filled]);
    }
    return WK_OK;
}

wk_status wk_function_call(wk_function *function, void *const *inputs, void **outputs, wk_fault *fault,
                           wk_error *error) {
    fault->tag = -1;
    /* Another thread, or a call further out, may have the spare memory. */
    void **slots = (void **)atomic_exchange(&function->spare, NULL);
    size_t pointers = (size_t)function->slot_count + (size_t)function->most_reads;
    if (!slots) slots = (void **)wk_alloc(pointers * sizeof *slots + function->segment_room);
    if (!slots) {
        for (int i = 0; i < function->input_count; i++) function->host->release(inputs[i]);
        return wk_fail(error, WK_NO_MEMORY, "out of memory while calling a function");
    }
    for (int i = 0; i < function->input_count; i++) slots[i] = inputs[i];
    wk_status status = run_steps(function, slots, fault, error);
    if (status == WK_OK) gather(function, function->outputs, slots, outputs);
    for (int i = 0; i < function->slot_count; i++) clear(function, &slots[i]);
    wk_free(atomic_exchange(&function->spare, (void *)slots));
    return status;
}
