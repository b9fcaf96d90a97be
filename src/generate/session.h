/* A model's decoder with a cache. Asked for the logits of some sequences, it computes only the tokens after
 * those that they have in common with the last. That serves the next token, a conversation's next turn, and
 * the return from a proposal that was refused. */
#ifndef WK_GENERATE_SESSION_H
#define WK_GENERATE_SESSION_H

#include "generate/pages.h"
#include "generate/sequences.h"

/* What a decoder asks of its cache; docs/internals/format.md has the arguments. These numbers stand in files.
 */
typedef enum { WK_APPEND, WK_READ, WK_ATTEND } wk_cache_request;

/* The encoder's result and its mask, for a decoder that has a `start`. */
enum { WK_CONTEXT_ARRAYS = 2 };

struct wk_session {
    const wk_model *model;
    int threads, layer_count;
    atomic_bool is_busy;
    const char *fault_kind; /* as wk_call_stored gives it */
    /* Their rows may be a multiple of the sequences', of which each then stands for that many. */
    wk_object context[WK_CONTEXT_ARRAYS];
    bool has_started;
    wk_sequences held; /* the tokens in the cache */
    wk_layer layers[]; /* of self-attention, and then as many of cross-attention */
};

/* Empties the cache. */
void wk_session_clear(wk_session *session);
/* Gives the logits that follow each of the last `kept` tokens, as a dense f32 array [rows, kept, vocabulary].
 */
wk_status wk_session_score(wk_session *session, const wk_sequences *sequences, int64_t kept,
                           wk_object **logits, wk_error *error);
/* Row i of the cache becomes what row `sources[i]` was. */
wk_status wk_session_reorder(wk_session *session, const int64_t *sources, int64_t rows, wk_error *error);
/* For sequences in which each prompt comes `copies` times in a row: reads it once for all of them. */
wk_status wk_session_share(wk_session *session, const wk_sequences *sequences, int64_t copies,
                           wk_error *error);

#endif
