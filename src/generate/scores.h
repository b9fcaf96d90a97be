/* From one row's logits to its next token: the processors of Transformers that are common, and drawing. */
#ifndef WK_GENERATE_SCORES_H
#define WK_GENERATE_SCORES_H

#include "generate/sequences.h"

/* These numbers stand in files. */
typedef enum {
    WK_SUPPRESS,  /* the tokens */
    WK_FORCE,     /* the tokens get 0, and the others are suppressed */
    WK_PENALIZE,  /* repetitions, by `value`; `tokens` is empty, or has each row's first index that counts */
    WK_NO_REPEAT, /* of `count` tokens in a row */
    WK_TEMPERATURE, /* divides by `value` */
    WK_TOP_K,       /* keeps `count` tokens, and those that tie with the last */
    WK_TOP_P,       /* keeps the likeliest up to a mass of `value`, and `count` at least */
    WK_MIN_P,       /* keeps those that are `value` times as likely as the best, and `count` at least */
    WK_NORMALIZE,   /* to logarithms of probabilities */
    WK_HOSTED,      /* the search's `process` takes all rows, and `count` */
} wk_processor_kind;

typedef struct {
    wk_processor_kind kind;
    int64_t first, end; /* it applies while the length is in this range */
    int64_t count;
    double value;
    const int64_t *tokens;
    int64_t token_count;
} wk_processor;

typedef struct {
    float score;
    int64_t index;
} wk_ranked;

/* Not for WK_HOSTED. `room` has a place for each token of the vocabulary. */
void wk_process(const wk_processor *processor, const wk_sequences *sequences, int64_t row, float *scores,
                int64_t vocabulary, wk_ranked *room);

/* The `wanted` largest scores, from the largest down. Of equal ones the earlier comes first. */
void wk_find_largest(const float *scores, int64_t count, int64_t wanted, wk_ranked *largest);
/* The first NaN, or else the first of the largest. */
int64_t wk_argmax(const float *scores, int64_t count);
/* The sum of exp(score - peak). */
double wk_total_weight(const float *scores, int64_t count, float peak);

/* In (0, 1). Moves the state on. */
double wk_uniform(uint64_t *state);
/* An index, drawn from the scores' softmax; -1 if there is none, as with a NaN. Overwrites the scores. */
int64_t wk_draw(float *scores, int64_t count, uint64_t *state);

#endif
