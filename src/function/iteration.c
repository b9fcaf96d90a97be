#include "function/iteration.h"
#include <stddef.h>

static void replace(const wk_iteration *self, void **old, void **replacements, int count) {
    for (int i = 0; i < count; i++) {
        self->host->release(old[i]);
        old[i] = replacements[i];
        replacements[i] = NULL;
    }
}

/* Runs the body once, and stacks its outputs from `first_stacked` on. */
static bool advance(const wk_iteration *self, int first_stacked, int64_t rows, int64_t row) {
    const wk_iteration_host *host = self->host;
    if (!host->call(self->body, self->inputs, self->input_count, self->spare, self->output_count))
        return false;
    for (int i = first_stacked; i < self->output_count; i++)
        if (!host->stack(&self->results[i], rows, row, self->spare[i])) return false;
    replace(self, self->inputs, self->spare, self->carried);
    for (int i = self->carried; i < self->output_count; i++)
        replace(self, &self->spare[i], &(void *){NULL}, 1);
    return true;
}

bool wk_repeat(const wk_iteration *self, void *condition, bool stacks) {
    for (int64_t turn = 0;; turn++) {
        bool goes_on;
        if (!self->host->call(condition, self->inputs, self->input_count, self->spare, 1) ||
            !self->host->is_true(*self->spare, &goes_on))
            return false;
        replace(self, self->spare, &(void *){NULL}, 1);
        if (!goes_on) break;
        if (!advance(self, stacks ? 0 : self->carried, -1, turn)) return false;
    }
    if (!stacks) replace(self, self->results, self->inputs, self->carried);
    return true;
}

bool wk_scan_rows(const wk_iteration *self, void *const *arrays, int array_count, int64_t rows) {
    void **places = self->inputs + self->carried;
    for (int64_t row = 0; row < rows; row++) {
        for (int i = 0; i < array_count; i++) {
            replace(self, &places[i], &(void *){self->host->row(arrays[i], row)}, 1);
            if (!places[i]) return false;
        }
        if (!advance(self, self->carried, rows, row)) return false;
    }
    replace(self, self->results, self->inputs, self->carried);
    return true;
}
