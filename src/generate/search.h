/* The loops that extend sequences, with the results of those of Transformers. */
#ifndef WK_GENERATE_SEARCH_H
#define WK_GENERATE_SEARCH_H

#include "generate/scores.h"
#include "generate/session.h"

typedef struct {
    const wk_processor *processors;
    const int64_t *stop_tokens;
    int64_t processor_count, stop_count;
    int64_t most_length;
    int64_t copies; /* of each prompt, in a row; with beams, their number */
    bool pads;      /* a row that has stopped goes on with `padding` */
    int64_t padding;
    bool samples;
    uint64_t seed;

    /* Up to `proposals` tokens are guessed, and one pass checks them all. The assistant guesses while it is
     * that confident. Without one, the guess is what has followed the last `match_length` tokens or fewer. */
    int64_t proposals, match_length;
    wk_session *assistant;
    double confidence;

    /* Either may be NULL, and false ends the search with WK_HOST_FAILED. `check` sees each new token, and may
     * set more of `has_stopped`, which is by row. */
    bool (*process)(void *context, int64_t number, const wk_sequences *sequences, float *scores,
                    int64_t vocabulary);
    bool (*check)(void *context, const wk_sequences *sequences, bool *has_stopped);
    void *context;
} wk_search;

/* search.c: greedy search or sampling. There is one row and one token at least. */
wk_status wk_extend(wk_session *session, const wk_search *search, wk_sequences *sequences, wk_error *error);

/* What both loops do at each token. `scores` is [rows, vocabulary], and `room` is as for wk_process. */
wk_status wk_search_process(const wk_search *search, const wk_sequences *sequences, float *scores,
                            int64_t vocabulary, wk_ranked *room);
wk_status wk_search_check(const wk_search *search, const wk_sequences *sequences, bool *has_stopped);
wk_status wk_search_cannot_draw(wk_error *error);

/* beams.c */

typedef enum { WK_STOPS_IF_UNLIKELY, WK_STOPS_AT_ONCE, WK_STOPS_IF_HOPELESS } wk_early_stopping;

typedef struct {
    float score;
    bool is_finished;
    int64_t length; /* of the new tokens */
    int64_t *steps; /* for each: its id, and the row that it continued */
} wk_hypothesis;

typedef struct {
    double length_penalty;
    wk_early_stopping early_stopping;
    int64_t candidates; /* for each prompt and step: more than the beams */
} wk_beam_settings;

/* Fills `best`, which is zeroed and has a place for each row, with each prompt's hypotheses from the best
 * down. Their `steps` are for wk_free, also after a failure. The processors must start with WK_NORMALIZE. */
wk_status wk_search_beams(wk_session *session, const wk_search *search, const wk_beam_settings *settings,
                          wk_sequences *sequences, wk_hypothesis *best, wk_error *error);

#endif
