/* The public calls that generate tokens. */
#include "base/error.h"
#include "base/numbers.h"
#include "generate/search.h"
#include <inttypes.h>
#include <math.h>
#include <string.h>

/* As in Transformers. */
enum { MATCH_LENGTH = 2 };

const wk_generation *wk_model_generation(const wk_model *model) {
    return model && model->decoder.step ? &model->generation : NULL;
}

const char *wk_model_text(const wk_model *model, const char *name) {
    for (int i = 0; model && name && i < model->text_count; i++)
        if (strcmp(model->texts[i].name, name) == 0) return model->texts[i].text;
    return NULL;
}

static const char *find_problem(const wk_generation *self) {
    if (self->most_new_tokens < 1) return "most_new_tokens must be 1 or more";
    if (self->least_new_tokens < 0 || self->top_k < 0 || self->no_repeat_length < 0 ||
        self->lookup_tokens < 0)
        return "a number of tokens is negative";
    if (!(self->temperature >= 0 && isfinite(self->temperature))) return "the temperature must be 0 or more";
    if (!(self->top_p >= 0 && self->top_p <= 1)) return "top_p must be from 0 to 1";
    if (!(self->min_p >= 0 && self->min_p <= 1)) return "min_p must be from 0 to 1";
    if (!(self->repetition_penalty >= 0 && isfinite(self->repetition_penalty)))
        return "the repetition penalty must be 0 or more";
    if ((self->stop_count > 0 && !self->stop_tokens) ||
        (self->suppressed_count > 0 && !self->suppressed_tokens))
        return "a list of tokens is NULL";
    return NULL;
}

typedef struct {
    int (*receive)(void *context, int64_t token);
    void *context;
} receiver;

static bool hand_over(void *context, const wk_sequences *sequences, bool *has_stopped) {
    const receiver *self = context;
    *has_stopped |= self->receive(self->context, wk_token_at(sequences, 0, sequences->length - 1)->id) != 0;
    return true;
}

static int64_t end_if(bool applies) { return applies ? INT64_MAX : 0; }

static wk_status run(wk_session *session, const wk_generation *settings, wk_sequences *sequences,
                     receiver *to, wk_error *error) {
    int64_t length = sequences->length, room = session->model->decoder.most_keys + 1 - length;
    bool samples = settings->temperature > 0;
    /* In the order of Transformers. */
    const wk_processor processors[] = {
        {WK_PENALIZE, 0, end_if(settings->repetition_penalty > 0), .value = settings->repetition_penalty},
        {WK_NO_REPEAT, 0, end_if(settings->no_repeat_length), .count = settings->no_repeat_length},
        {WK_SUPPRESS, 0, length + wk_min(settings->least_new_tokens, room), .tokens = settings->stop_tokens,
         .token_count = settings->stop_count},
        {WK_SUPPRESS, 0, INT64_MAX, .tokens = settings->suppressed_tokens,
         .token_count = settings->suppressed_count},
        {WK_TEMPERATURE, 0, end_if(samples), .value = settings->temperature},
        {WK_TOP_K, 0, end_if(samples && settings->top_k), .count = settings->top_k},
        {WK_TOP_P, 0, end_if(samples && settings->top_p > 0 && settings->top_p < 1),
         .value = settings->top_p},
        {WK_MIN_P, 0, end_if(samples && settings->min_p > 0), .value = settings->min_p},
    };
    const wk_search search = {processors,
                              settings->stop_tokens,
                              WK_COUNT_OF(processors),
                              settings->stop_count,
                              .most_length = length + wk_min(settings->most_new_tokens, room),
                              .samples = samples,
                              .seed = settings->seed,
                              .proposals = settings->lookup_tokens,
                              .match_length = MATCH_LENGTH,
                              .check = hand_over,
                              .context = to};
    return wk_extend(session, &search, sequences, error);
}

wk_status wk_session_generate(wk_session *session, const wk_generation *settings, const int64_t *prompt,
                              int64_t length, int (*receive)(void *context, int64_t token), void *context,
                              wk_error *error) {
    if (!session || !receive)
        return wk_fail(error, WK_BAD_ARGUMENT, "wk_session_generate: an argument is NULL");
    if (!prompt || length < 1) return wk_fail(error, WK_BAD_ARGUMENT, "the prompt has no tokens");
    if (length > session->model->decoder.most_keys)
        return wk_fail(error, WK_BAD_SHAPE, "the prompt has %" PRId64 " tokens, and the model takes %" PRId64,
                       length, session->model->decoder.most_keys);
    if (!settings) settings = &session->model->generation;
    if (find_problem(settings)) return wk_fail(error, WK_BAD_ARGUMENT, "%s", find_problem(settings));
    if (atomic_exchange(&session->is_busy, true))
        return wk_fail(error, WK_BAD_ARGUMENT, "the session is generating already; give each thread its own");
    wk_sequences sequences = {.rows = 1};
    wk_status status = wk_sequences_reserve(&sequences, length, error);
    for (; status == WK_OK && sequences.length < length; sequences.length++)
        sequences.tokens[sequences.length] = (wk_token){prompt[sequences.length], sequences.length, true};
    if (status == WK_OK) status = run(session, settings, &sequences, &(receiver){receive, context}, error);
    wk_sequences_free(&sequences);
    session->is_busy = false;
    return status;
}
