/* Beam search. Each step ranks a prompt's continuations. Those among the best that stop become hypotheses,
 * and the best that do not are the next beams. */
#include "base/error.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "generate/search.h"
#include "model/host.h"
#include <math.h>
#include <string.h>

/* Added to the score of what is ruled out, as Transformers does. */
#define RULED_OUT (-1e9f)

typedef struct {
    const wk_search *search;
    const wk_beam_settings *settings;
    wk_sequences *beams, candidates;
    wk_hypothesis *best;
    int64_t prompt_count, prompt_length;
    uint64_t random;
    wk_arena arena;
    bool *is_settled;          /* by prompt: no beam can become one of its best */
    float *beam_scores;        /* by row */
    int64_t *chosen, *sources; /* by row: its candidate, and the row that this continued */
    float *candidate_scores;   /* by candidate, as are the next three */
    int64_t *parents, *ids;
    bool *has_stopped;
    wk_sequences trail; /* a token's id is the row that the beam in its place continued at that step */
    wk_ranked *ranked;
    wk_error *error;
} searcher;

/* Drawing without replacement takes the largest after Gumbel noise (Kool et al., 2019). */
static wk_status draw_candidates(searcher *self, const float *scores, int64_t count) {
    int64_t wanted = self->settings->candidates;
    if (!isfinite(scores[wk_argmax(scores, count)])) return wk_search_cannot_draw(self->error);
    float *keys = wk_alloc_aligned(sizeof *keys * (size_t)count);
    if (!keys) return wk_generation_lacks_memory(self->error);
    for (int64_t i = 0; i < count; i++)
        keys[i] =
            scores[i] == -INFINITY ? scores[i] : scores[i] - (float)log(-log(wk_uniform(&self->random)));
    wk_ranked *drawn = self->ranked + wanted;
    wk_find_largest(keys, count, wanted, drawn);
    for (int64_t i = 0; i < wanted; i++) keys[i] = scores[drawn[i].index];
    wk_find_largest(keys, wanted, wanted, self->ranked);
    for (int64_t i = 0; i < wanted; i++) self->ranked[i].index = drawn[self->ranked[i].index].index;
    wk_free(keys);
    return WK_OK;
}

static wk_status find_candidates(searcher *self, float *scores, int64_t vocabulary) {
    int64_t width = self->search->copies, wanted = self->settings->candidates;
    if (wanted > width * vocabulary)
        return wk_fail(self->error, WK_BAD_ARGUMENT, "the vocabulary is too small for beam search");
    wk_ranked *room = wk_alloc_aligned(sizeof *room * (size_t)vocabulary);
    wk_status status = room ? wk_search_process(self->search, self->beams, scores, vocabulary, room)
                            : wk_generation_lacks_memory(self->error);
    wk_free(room);
    WK_TRY(status);
    for (int64_t row = 0; row < self->beams->rows; row++)
        for (int64_t i = 0; i < vocabulary; i++) scores[row * vocabulary + i] += self->beam_scores[row];
    for (int64_t prompt = 0; prompt < self->prompt_count; prompt++, scores += width * vocabulary) {
        if (self->search->samples)
            WK_TRY(draw_candidates(self, scores, width * vocabulary));
        else
            wk_find_largest(scores, width * vocabulary, wanted, self->ranked);
        for (int64_t i = 0, candidate = prompt * wanted; i < wanted; i++, candidate++) {
            self->candidate_scores[candidate] = self->ranked[i].score;
            self->parents[candidate] = prompt * width + self->ranked[i].index / vocabulary;
            self->ids[candidate] = self->ranked[i].index % vocabulary;
        }
    }
    return WK_OK;
}

static wk_status check_candidates(searcher *self) {
    wk_sequences *candidates = &self->candidates;
    int64_t count = self->prompt_count * self->settings->candidates;
    WK_TRY(wk_sequences_gather(candidates, self->beams, self->parents, count, self->error));
    WK_TRY(wk_sequences_extend(candidates, self->error));
    for (int64_t i = 0; i < count; i++) {
        wk_token_at(candidates, i, candidates->length - 1)->id = self->ids[i];
        self->has_stopped[i] = false;
    }
    return wk_search_check(self->search, candidates, self->has_stopped);
}

static float per_token(const searcher *self, float score, int64_t length) {
    return score / (float)pow((double)length, self->settings->length_penalty);
}

static bool is_full(const searcher *self, int64_t prompt) {
    return self->best[(prompt + 1) * self->search->copies - 1].is_finished;
}

static wk_status finish(searcher *self, int64_t prompt, int64_t candidate) {
    int64_t length = self->candidates.length - self->prompt_length, place = self->search->copies - 1;
    wk_hypothesis *best = self->best + prompt * self->search->copies;
    wk_hypothesis new = {per_token(self, self->candidate_scores[candidate], length), true, length, NULL};
    if (!(new.score > best[place].score)) return WK_OK;
    new.steps = wk_alloc_array(2 * (size_t)length, sizeof *new.steps);
    if (!new.steps) return wk_generation_lacks_memory(self->error);
    for (int64_t step = length - 1, row = self->parents[candidate]; step >= 0; step--) {
        new.steps[2 * step] = wk_token_at(&self->candidates, candidate, self->prompt_length + step)->id;
        new.steps[2 * step + 1] = row;
        if (step) row = wk_token_at(&self->trail, row, step - 1)->id;
    }
    wk_free(best[place].steps);
    for (; place > 0 && new.score > best[place - 1].score; place--) best[place] = best[place - 1];
    best[place] = new;
    return WK_OK;
}

static wk_status advance_prompt(searcher *self, int64_t prompt) {
    int64_t width = self->search->copies, count = self->settings->candidates, first = prompt * count;
    wk_early_stopping stopping = self->settings->early_stopping;
    bool is_closed = self->is_settled[prompt] || (stopping == WK_STOPS_AT_ONCE && is_full(self, prompt));
    for (int64_t i = first; i < first + count; i++) {
        if (!self->has_stopped[i]) continue;
        if (i < first + width && !is_closed) WK_TRY(finish(self, prompt, i));
        self->candidate_scores[i] += RULED_OUT;
    }
    wk_find_largest(self->candidate_scores + first, count, width, self->ranked);
    for (int64_t i = 0, row = prompt * width; i < width; i++, row++) {
        self->beam_scores[row] = self->ranked[i].score;
        self->chosen[row] = first + self->ranked[i].index;
        self->sources[row] = self->parents[self->chosen[row]];
    }
    bool gains_by_length = stopping == WK_STOPS_IF_HOPELESS && self->settings->length_penalty > 0;
    int64_t length = gains_by_length ? self->search->most_length : self->candidates.length;
    float hope = per_token(self, self->ranked[0].score, length - self->prompt_length);
    self->is_settled[prompt] |= !(hope > self->best[(prompt + 1) * width - 1].score);
    return WK_OK;
}

static bool goes_on(const searcher *self) {
    bool are_full = self->settings->early_stopping == WK_STOPS_AT_ONCE;
    for (int64_t prompt = 0; prompt < self->prompt_count; prompt++) are_full &= is_full(self, prompt);
    return !are_full && memchr(self->is_settled, false, (size_t)self->prompt_count) &&
           memchr(self->has_stopped, false, (size_t)self->candidates.rows);
}

static wk_status advance(searcher *self, wk_session *session) {
    int64_t rows = self->beams->rows;
    wk_object *logits;
    WK_TRY(wk_session_score(session, self->beams, 1, &logits, self->error));
    wk_status status = find_candidates(self, logits->data, logits->shape.sizes[2]);
    wk_object_release(logits);
    WK_TRY(status);
    WK_TRY(check_candidates(self));
    for (int64_t prompt = 0; prompt < self->prompt_count; prompt++) WK_TRY(advance_prompt(self, prompt));
    WK_TRY(wk_sequences_extend(&self->trail, self->error));
    for (int64_t row = 0; row < rows; row++)
        wk_token_at(&self->trail, row, self->trail.length - 1)->id = self->sources[row];
    WK_TRY(wk_sequences_gather(self->beams, &self->candidates, self->chosen, rows, self->error));
    return wk_session_reorder(session, self->sources, rows, self->error);
}

static void start(wk_arena *arena, void *context) {
    searcher *self = context;
    int64_t rows = self->beams->rows, candidates = self->prompt_count * self->settings->candidates;
    self->is_settled = WK_NEW(arena, bool, self->prompt_count);
    self->beam_scores = WK_NEW(arena, float, rows);
    self->chosen = WK_NEW(arena, int64_t, rows);
    self->sources = WK_NEW(arena, int64_t, rows);
    self->candidate_scores = WK_NEW(arena, float, candidates);
    self->parents = WK_NEW(arena, int64_t, candidates);
    self->ids = WK_NEW(arena, int64_t, candidates);
    self->has_stopped = WK_NEW(arena, bool, candidates);
    self->ranked = WK_NEW(arena, wk_ranked, 2 * self->settings->candidates);
    for (int64_t row = 0; row < rows; row++) {
        self->best[row].score = RULED_OUT;
        /* A prompt's beams start alike, so only the first may be continued. */
        self->beam_scores[row] = row % self->search->copies ? RULED_OUT : 0;
    }
}

wk_status wk_search_beams(wk_session *session, const wk_search *search, const wk_beam_settings *settings,
                          wk_sequences *sequences, wk_hypothesis *best, wk_error *error) {
    searcher self = {search,
                     settings,
                     sequences,
                     .best = best,
                     .prompt_count = sequences->rows / search->copies,
                     .prompt_length = sequences->length,
                     .random = search->seed,
                     .trail = {.rows = sequences->rows},
                     .error = error};
    wk_status status = wk_arena_try(&self.arena, start, &self, error);
    if (status == WK_OK && !session->held.length)
        status = wk_session_share(session, sequences, search->copies, error);
    while (status == WK_OK && (status = advance(&self, session)) == WK_OK && goes_on(&self)) {
    }
    wk_sequences_free(&self.candidates);
    wk_sequences_free(&self.trail);
    wk_arena_free(&self.arena);
    return status;
}
