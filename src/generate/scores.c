#include "generate/scores.h"
#include "base/numbers.h"
#include <math.h>
#include <stddef.h>

/* Ranking. The heap has its worst entry first. */

static bool is_worse(wk_ranked a, wk_ranked b) {
    return a.score < b.score || (a.score == b.score && a.index > b.index);
}

static void sift_down(wk_ranked *heap, int64_t count, int64_t at, wk_ranked entry) {
    for (int64_t child; (child = 2 * at + 1) < count; at = child) {
        child += child + 1 < count && is_worse(heap[child + 1], heap[child]);
        if (!is_worse(heap[child], entry)) break;
        heap[at] = heap[child];
    }
    heap[at] = entry;
}

void wk_find_largest(const float *scores, int64_t count, int64_t wanted, wk_ranked *largest) {
    for (int64_t i = wanted; i-- > 0;) sift_down(largest, wanted, i, (wk_ranked){scores[i], i});
    for (int64_t i = wanted; i < count; i++)
        if (scores[i] > largest[0].score) sift_down(largest, wanted, 0, (wk_ranked){scores[i], i});
    while (--wanted > 0) {
        wk_ranked last = largest[wanted];
        largest[wanted] = largest[0];
        sift_down(largest, wanted, 0, last);
    }
}

enum { BLOCK = 64 };

/* In a form that compilers vectorize. */
static bool block_exceeds(const float *scores, float peak) {
    int exceeds = 0;
    for (int i = 0; i < BLOCK; i++) exceeds |= !(scores[i] <= peak);
    return exceeds;
}

int64_t wk_argmax(const float *scores, int64_t count) {
    int64_t best = 0;
    float peak = -INFINITY;
    for (int64_t i = 0; i < count; i++) {
        while (i % BLOCK == 0 && i + BLOCK < count && !block_exceeds(scores + i, peak)) i += BLOCK;
        if (scores[i] <= peak) continue;
        if (isnan(scores[i])) return i;
        peak = scores[best = i];
    }
    return best;
}

/* Most of a vocabulary is suppressed, or far too unlikely for a float to tell. */
static float weight_of(float score, float peak) { return score - peak < -87 ? 0 : expf(score - peak); }

double wk_total_weight(const float *scores, int64_t count, float peak) {
    double total = 0;
    for (int64_t i = 0; i < count; i++) total += weight_of(scores[i], peak);
    return total;
}

/* Drawing */

/* SplitMix64 (Steele, Lea and Flood, 2014). */
double wk_uniform(uint64_t *state) {
    uint64_t bits = *state += 0x9e3779b97f4a7c15u;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9u;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111ebu;
    return ((double)((bits ^ bits >> 31) >> 12) + 0.5) * 0x1p-52;
}

int64_t wk_draw(float *scores, int64_t count, uint64_t *state) {
    float peak = scores[wk_argmax(scores, count)];
    if (!isfinite(peak)) return -1;
    double total = 0, sum = 0;
    for (int64_t i = 0; i < count; i++) total += scores[i] = weight_of(scores[i], peak);
    double mark = wk_uniform(state) * total;
    int64_t index = 0;
    while ((sum += scores[index]) < mark) index++;
    return index;
}

/* Processors */

static void set_score(float *scores, int64_t vocabulary, int64_t token, float score) {
    if (token >= 0 && token < vocabulary) scores[token] = score;
}

static void keep_only(float *scores, int64_t vocabulary, const wk_ranked *kept, int64_t count) {
    for (int64_t i = 0; i < vocabulary; i++) scores[i] = -INFINITY;
    for (int64_t i = 0; i < count; i++) scores[kept[i].index] = kept[i].score;
}

static void keep_from(float *scores, int64_t vocabulary, float least) {
    for (int64_t i = 0; i < vocabulary; i++) scores[i] = scores[i] < least ? -INFINITY : scores[i];
}

/* A token that comes several times is penalized once, so all old scores are read first. */
static void penalize(float penalty, const wk_sequences *sequences, int64_t row, int64_t first, float *scores,
                     int64_t vocabulary, wk_ranked *room) {
    for (int pass = 0; pass < 2; pass++)
        for (int64_t i = wk_max(first, 0); i < sequences->length; i++) {
            int64_t id = wk_token_at(sequences, row, i)->id;
            if (id < 0 || id >= vocabulary) continue;
            if (pass == 0) room[id].score = scores[id];
            if (pass == 1)
                scores[id] = room[id].score < 0 ? room[id].score * penalty : room[id].score / penalty;
        }
}

static void ban_repeats(int64_t size, const wk_sequences *sequences, int64_t row, float *scores,
                        int64_t vocabulary) {
    for (int64_t last = size - 1; last < sequences->length; last++) {
        int64_t back = 1;
        while (back < size && wk_token_at(sequences, row, last - back)->id ==
                                  wk_token_at(sequences, row, sequences->length - back)->id)
            back++;
        if (back == size) set_score(scores, vocabulary, wk_token_at(sequences, row, last)->id, -INFINITY);
    }
}

/* Ranks a few tokens, and more only while their mass falls short. */
static void keep_nucleus(double mass, int64_t least, float *scores, int64_t vocabulary, wk_ranked *room) {
    float peak = scores[wk_argmax(scores, vocabulary)];
    if (!isfinite(peak)) return;
    double wanted = mass * wk_total_weight(scores, vocabulary, peak);
    for (int64_t ranked = wk_max(64, least);; ranked *= 8) {
        ranked = wk_min(ranked, vocabulary);
        wk_find_largest(scores, vocabulary, ranked, room);
        int64_t kept = 0;
        for (double sum = 0; kept < ranked && (sum < wanted || kept < least); kept++)
            sum += weight_of(room[kept].score, peak);
        if (kept < ranked || ranked == vocabulary) {
            keep_only(scores, vocabulary, room, kept);
            return;
        }
    }
}

static void normalize(float *scores, int64_t vocabulary) {
    float peak = scores[wk_argmax(scores, vocabulary)];
    float logarithm = (float)log(wk_total_weight(scores, vocabulary, peak));
    for (int64_t i = 0; i < vocabulary; i++) scores[i] = scores[i] - peak - logarithm;
}

void wk_process(const wk_processor *processor, const wk_sequences *sequences, int64_t row, float *scores,
                int64_t vocabulary, wk_ranked *room) {
    int64_t count = wk_max(1, processor->count), least = wk_min(count, vocabulary);
    float value = (float)processor->value;
    switch (processor->kind) {
    case WK_FORCE:
    case WK_SUPPRESS:
        if (processor->kind == WK_FORCE) keep_only(scores, vocabulary, NULL, 0);
        for (int64_t i = 0; i < processor->token_count; i++)
            set_score(scores, vocabulary, processor->tokens[i], processor->kind == WK_FORCE ? 0 : -INFINITY);
        break;
    case WK_PENALIZE:
        penalize(value, sequences, row, row < processor->token_count ? processor->tokens[row] : 0, scores,
                 vocabulary, room);
        break;
    case WK_NO_REPEAT: ban_repeats(count, sequences, row, scores, vocabulary); break;
    case WK_TEMPERATURE:
        for (int64_t i = 0; i < vocabulary; i++) scores[i] /= value;
        break;
    case WK_TOP_K:
        wk_find_largest(scores, vocabulary, least, room);
        keep_from(scores, vocabulary, room[least - 1].score);
        break;
    case WK_TOP_P: keep_nucleus(processor->value, least, scores, vocabulary, room); break;
    case WK_MIN_P:
        wk_find_largest(scores, vocabulary, least, room);
        keep_from(scores, vocabulary, room[0].score + logf(value));
        for (int64_t i = 0; i < least; i++) scores[room[i].index] = room[i].score;
        break;
    case WK_NORMALIZE: normalize(scores, vocabulary); break;
    case WK_HOSTED: break;
    }
}
