/* Rows of tokens that grow together. */
#ifndef WK_GENERATE_SEQUENCES_H
#define WK_GENERATE_SEQUENCES_H

#include "wick.h"
#include <stdbool.h>

typedef struct {
    int64_t id, position;
    int64_t is_seen; /* 0 for padding */
} wk_token;

/* With `rows` set and the rest zero, they are empty. */
typedef struct {
    int64_t rows, length;
    wk_token *tokens; /* [length, rows] */
    int64_t capacity; /* in tokens */
} wk_sequences;

static inline wk_token *wk_token_at(const wk_sequences *self, int64_t row, int64_t index) {
    return &self->tokens[index * self->rows + row];
}

void wk_sequences_free(wk_sequences *self);
/* Makes room for that length. */
wk_status wk_sequences_reserve(wk_sequences *self, int64_t length, wk_error *error);
/* One more token for each row, at the position after its last. The caller fills in the ids. */
wk_status wk_sequences_extend(wk_sequences *self, wk_error *error);
/* Row i of `to` becomes row `sources[i]` of other sequences. */
wk_status wk_sequences_gather(wk_sequences *to, const wk_sequences *from, const int64_t *sources,
                              int64_t rows, wk_error *error);

wk_status wk_generation_lacks_memory(wk_error *error);

#endif
