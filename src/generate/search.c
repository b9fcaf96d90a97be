/* Greedy search and sampling. A token is always chosen from the model's own scores, and a proposal only
 * decides whether the scores after it can be used, so proposals change neither tokens nor distributions. */
#include "generate/search.h"
#include "base/error.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "model/host.h"
#include <string.h>

wk_status wk_search_process(const wk_search *search, const wk_sequences *sequences, float *scores,
                            int64_t vocabulary, wk_ranked *room) {
    for (int64_t i = 0; i < search->processor_count; i++) {
        const wk_processor *processor = &search->processors[i];
        if (sequences->length < processor->first || sequences->length >= processor->end) continue;
        if (processor->kind == WK_HOSTED &&
            !search->process(search->context, processor->count, sequences, scores, vocabulary))
            return WK_HOST_FAILED;
        for (int64_t row = 0; row < sequences->rows; row++)
            wk_process(processor, sequences, row, scores + row * vocabulary, vocabulary, room);
    }
    return WK_OK;
}

wk_status wk_search_check(const wk_search *search, const wk_sequences *sequences, bool *has_stopped) {
    for (int64_t row = 0; row < sequences->rows; row++) {
        has_stopped[row] |= sequences->length >= search->most_length;
        for (int64_t i = 0; i < search->stop_count; i++)
            has_stopped[row] |=
                wk_token_at(sequences, row, sequences->length - 1)->id == search->stop_tokens[i];
    }
    return !search->check || search->check(search->context, sequences, has_stopped) ? WK_OK : WK_HOST_FAILED;
}

wk_status wk_search_cannot_draw(wk_error *error) {
    return wk_fail(error, WK_BAD_VALUE,
                   "no token can be drawn: the scores hold a NaN or an infinity, or suppress every token");
}

/* Proposals */

/* The index after the latest earlier place that ends as the row does, for as long a match as may be; or 0. */
static int64_t find_match(const wk_sequences *sequences, int64_t row, int64_t longest) {
    int64_t best = 0, best_length = 0;
    for (int64_t end = sequences->length - 1; end > 0 && best_length < longest; end--) {
        int64_t length = 0;
        while (length < wk_min(longest, end) &&
               wk_token_at(sequences, row, end - 1 - length)->id ==
                   wk_token_at(sequences, row, sequences->length - 1 - length)->id)
            length++;
        if (length > best_length) best = end, best_length = length;
    }
    return best;
}

static wk_status look_up(const wk_search *search, wk_sequences *sequences, int64_t count, wk_error *error) {
    int64_t length = sequences->length;
    for (int64_t row = 0; row < sequences->rows; row++)
        if (!find_match(sequences, row, search->match_length)) return WK_OK;
    for (int64_t i = 0; i < count; i++) WK_TRY(wk_sequences_extend(sequences, error));
    wk_sequences before = *sequences;
    before.length = length;
    for (int64_t row = 0; row < sequences->rows; row++) {
        int64_t source = find_match(&before, row, search->match_length);
        for (int64_t i = 0; i < count; i++)
            wk_token_at(sequences, row, length + i)->id = wk_token_at(sequences, row, source + i)->id;
    }
    return WK_OK;
}

static wk_status ask_assistant(const wk_search *search, wk_sequences *sequences, int64_t count,
                               wk_error *error) {
    for (bool is_confident = true; is_confident && count > 0; count--) {
        wk_object *logits;
        WK_TRY(wk_session_score(search->assistant, sequences, 1, &logits, error));
        wk_status status = wk_sequences_extend(sequences, error);
        int64_t vocabulary = logits->shape.sizes[2];
        for (int64_t row = 0; status == WK_OK && row < sequences->rows; row++) {
            const float *scores = (const float *)logits->data + row * vocabulary;
            int64_t id = wk_token_at(sequences, row, sequences->length - 1)->id =
                wk_argmax(scores, vocabulary);
            if (search->confidence > 0)
                is_confident &= search->confidence * wk_total_weight(scores, vocabulary, scores[id]) <= 1;
        }
        wk_object_release(logits);
        WK_TRY(status);
    }
    return WK_OK;
}

/* The loop */

typedef struct {
    const wk_search *search;
    wk_sequences *sequences;
    uint64_t random;
    bool *has_stopped, is_over;
    int64_t vocabulary;
    float *scores;
    wk_ranked *room;
    wk_error *error;
} searcher;

/* Appends the tokens that the scores choose. Says whether they are those that were there as a proposal. */
static wk_status choose(searcher *self, bool *is_proposed) {
    const wk_search *search = self->search;
    wk_sequences *sequences = self->sequences;
    WK_TRY(wk_search_process(search, sequences, self->scores, self->vocabulary, self->room));
    if (*is_proposed)
        sequences->length++;
    else
        WK_TRY(wk_sequences_extend(sequences, self->error));
    for (int64_t row = 0; row < sequences->rows; row++) {
        float *scores = self->scores + row * self->vocabulary;
        bool is_padding = search->pads && self->has_stopped[row];
        int64_t id = is_padding        ? search->padding
                     : search->samples ? wk_draw(scores, self->vocabulary, &self->random)
                                       : wk_argmax(scores, self->vocabulary);
        if (id < 0 && !is_padding) return wk_search_cannot_draw(self->error);
        wk_token *token = wk_token_at(sequences, row, sequences->length - 1);
        *is_proposed &= token->id == id;
        token->id = id;
    }
    WK_TRY(wk_search_check(search, sequences, self->has_stopped));
    self->is_over = !memchr(self->has_stopped, false, (size_t)sequences->rows);
    return WK_OK;
}

/* The sequences end before the proposed tokens, which still lie behind them. */
static wk_status use_logits(searcher *self, const wk_object *logits) {
    int64_t rows = self->sequences->rows, kept = logits->shape.sizes[1], vocabulary = logits->shape.sizes[2];
    if (vocabulary != self->vocabulary) {
        wk_free(self->room);
        self->room =
            wk_alloc_aligned((sizeof *self->room + sizeof(float) * (size_t)rows) * (size_t)vocabulary);
        if (!self->room) return wk_generation_lacks_memory(self->error);
        self->scores = (float *)(self->room + vocabulary);
        self->vocabulary = vocabulary;
    }
    bool is_proposed = true;
    for (int64_t i = 0; is_proposed && !self->is_over; i++) {
        for (int64_t row = 0; row < rows; row++)
            memcpy(self->scores + row * vocabulary,
                   (const float *)logits->data + (row * kept + i) * vocabulary,
                   sizeof(float) * (size_t)vocabulary);
        is_proposed = i + 1 < kept;
        WK_TRY(choose(self, &is_proposed));
    }
    return WK_OK;
}

static wk_status advance(searcher *self, wk_session *session) {
    const wk_search *search = self->search;
    wk_sequences *sequences = self->sequences;
    int64_t length = sequences->length, count = wk_min(search->proposals, search->most_length - length - 1);
    if (count > 0)
        WK_TRY((search->assistant ? ask_assistant : look_up)(search, sequences, count, self->error));
    wk_object *logits;
    WK_TRY(wk_session_score(session, sequences, sequences->length - length + 1, &logits, self->error));
    sequences->length = length;
    wk_status status = use_logits(self, logits);
    wk_object_release(logits);
    return status;
}

wk_status wk_extend(wk_session *session, const wk_search *search, wk_sequences *sequences, wk_error *error) {
    searcher self = {search, sequences, search->seed, wk_alloc((size_t)sequences->rows), .error = error};
    wk_status status = self.has_stopped ? wk_session_share(session, sequences, search->copies, error)
                                        : wk_generation_lacks_memory(error);
    while (status == WK_OK && !self.is_over) status = advance(&self, session);
    wk_free(self.has_stopped);
    wk_free(self.room);
    return status;
}
