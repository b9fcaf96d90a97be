#include "generate/sequences.h"
#include "base/error.h"
#include "base/memory.h"

wk_status wk_generation_lacks_memory(wk_error *error) {
    wk_fail(error, WK_NO_MEMORY, "out of memory while generating");
    return WK_NO_MEMORY;
}

void wk_sequences_free(wk_sequences *self) {
    wk_free(self->tokens);
    *self = (wk_sequences){0};
}

wk_status wk_sequences_reserve(wk_sequences *self, int64_t length, wk_error *error) {
    int64_t count;
    if (__builtin_mul_overflow(length, self->rows, &count) || count >> 48)
        return wk_generation_lacks_memory(error);
    if (count <= self->capacity) return WK_OK;
    wk_token *tokens = wk_resize(self->tokens, 2 * sizeof *tokens * (size_t)count);
    if (!tokens) return wk_generation_lacks_memory(error);
    self->tokens = tokens;
    self->capacity = 2 * count;
    return WK_OK;
}

wk_status wk_sequences_extend(wk_sequences *self, wk_error *error) {
    WK_TRY(wk_sequences_reserve(self, self->length + 1, error));
    for (int64_t row = 0; row < self->rows; row++) {
        int64_t position = self->length ? wk_token_at(self, row, self->length - 1)->position + 1 : 0;
        *wk_token_at(self, row, self->length) = (wk_token){0, position, true};
    }
    self->length++;
    return WK_OK;
}

wk_status wk_sequences_gather(wk_sequences *to, const wk_sequences *from, const int64_t *sources,
                              int64_t rows, wk_error *error) {
    to->rows = rows;
    to->length = 0;
    WK_TRY(wk_sequences_reserve(to, from->length, error));
    for (; to->length < from->length; to->length++)
        for (int64_t row = 0; row < rows; row++)
            *wk_token_at(to, row, to->length) = *wk_token_at(from, sources[row], to->length);
    return WK_OK;
}
