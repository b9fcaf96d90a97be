/* The public calls that generate tokens. */
#ifndef WK_MODEL_GENERATION_H
#define WK_MODEL_GENERATION_H

#include "wick.h"

/* Generating tokens, with a file that `wick export` has made of a language model */

/* With all but `most_new_tokens` zero, each token is the likeliest. */
typedef struct {
    int64_t most_new_tokens;  /* the model's longest context ends a text too */
    int64_t least_new_tokens; /* until then, the stop tokens are suppressed */
    double temperature;       /* above 0, tokens are drawn, with the next four */
    uint64_t seed;
    int64_t top_k;
    double top_p, min_p;
    double repetition_penalty;
    int64_t no_repeat_length; /* no run of this many tokens comes twice */
    int64_t lookup_tokens;    /* guesses that many from the earlier text, which changes only the speed */
    const int64_t *stop_tokens, *suppressed_tokens;
    int stop_count, suppressed_count;
} wk_generation;

/* The settings that the model came with, or NULL if it cannot generate. They last as long as the model. */
const wk_generation *wk_model_generation(const wk_model *model);
/* The "tokenizer", as JSON for Hugging Face's `tokenizers`; the "chat_template", in Jinja; or the
 * "special_tokens" that this names, as JSON. NULL if the file has none. Nothing has checked them. */
const char *wk_model_text(const wk_model *model, const char *name);

/* The keys and values of the tokens that it has last seen. A prompt that starts with some of those, as a
 * conversation's next turn does, costs only the rest. It serves one thread at a time, and may be freed after
 * its model is closed. */
typedef struct wk_session wk_session;

wk_status wk_session_new(const wk_model *model, wk_session **session, wk_error *error);
void wk_session_free(wk_session *session);

/* Continues the prompt, and hands each new token to `receive`, a stop token included. That returns 0 to go
 * on. NULL stands for the model's own settings. */
wk_status wk_session_generate(wk_session *session, const wk_generation *settings, const int64_t *prompt,
                      int64_t length, int (*receive)(void *context, int64_t token), void *context,
                      wk_error *error);

#endif
