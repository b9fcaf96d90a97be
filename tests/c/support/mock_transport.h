/* Threads that stand in for processes, and a transport between them. It checks what wk_transport promises. */
#ifndef WK_TESTS_MOCK_TRANSPORT_H
#define WK_TESTS_MOCK_TRANSPORT_H

#include "check.h"
#include "spmd/spmd.h"
#include <pthread.h>

enum { MOST_RANKS = 12, MOST_MESSAGES = 1024 };

typedef struct {
    wk_collective collective;
    char *data; /* a copy of what was sent */
} message;

/* Messages from one rank to another are numbered in the order of sending. */
static struct {
    pthread_mutex_t lock;
    pthread_cond_t news;
    message messages[MOST_RANKS][MOST_RANKS][MOST_MESSAGES];
    int sent[MOST_RANKS][MOST_RANKS], expected[MOST_RANKS][MOST_RANKS];
} network;

typedef struct {
    int rank;
    int under_way, most_under_way;
    int calls_until_failure; /* the start or wait that brings this to 0 fails */
} endpoint;

typedef struct {
    wk_collective collective;
    int numbers[MOST_RANKS]; /* of the message from each member */
    char *data;
} receipt;

static inline size_t block_bytes(const wk_collective *collective) {
    return (size_t)(collective->count * wk_dtype_size(collective->dtype));
}

static inline size_t sent_bytes(const wk_collective *collective) {
    bool has_many = collective->kind == WK_reduce_scatter || collective->kind == WK_all_to_all;
    return block_bytes(collective) * (size_t)(has_many ? collective->member_count : 1);
}

static inline char *copy_of_sent(const wk_collective *collective) {
    char *copy = malloc(sent_bytes(collective));
    CHECK(copy, "out of memory");
    return memcpy(copy, collective->send, sent_bytes(collective));
}

static inline wk_status fail_if_due(endpoint *self, wk_error *error) {
    if (--self->calls_until_failure != 0) return WK_OK;
    *error = (wk_error){WK_INTERNAL, "the peer is gone"};
    return WK_INTERNAL;
}

static inline wk_status mock_start(void *context, const wk_collective *collective, void **pending,
                                   wk_error *error) {
    endpoint *self = context;
    if (fail_if_due(self, error) != WK_OK) return WK_INTERNAL;
    bool permutes = collective->kind == WK_permute;
    CHECK(collective->count > 0, "an empty collective");
    CHECK(permutes ? collective->source != self->rank && collective->destination != self->rank
                   : collective->member_count > 1,
          "a collective without others");
    receipt *made = *pending = malloc(sizeof *made);
    CHECK(made, "out of memory");
    *made = (receipt){.collective = *collective, .data = copy_of_sent(collective)};
    pthread_mutex_lock(&network.lock);
    for (int i = 0; i < (permutes ? 1 : collective->member_count); i++) {
        CHECK(i == 0 || collective->members[i - 1] < collective->members[i], "the members do not ascend");
        int to = permutes ? collective->destination : collective->members[i],
            from = permutes ? collective->source : to;
        CHECK(network.sent[self->rank][to] < MOST_MESSAGES, "too many messages");
        network.messages[self->rank][to][network.sent[self->rank][to]++] =
            (message){*collective, copy_of_sent(collective)};
        made->numbers[i] = network.expected[from][self->rank]++;
    }
    pthread_cond_broadcast(&network.news);
    pthread_mutex_unlock(&network.lock);
    self->most_under_way = (int)wk_max(self->most_under_way, ++self->under_way);
    return WK_OK;
}

static inline void add_block(const wk_collective *collective, const char *terms) {
    for (int64_t i = 0; i < collective->count; i++) {
        if (collective->dtype == WK_F32) ((float *)collective->receive)[i] += ((const float *)terms)[i];
        if (collective->dtype == WK_F64) ((double *)collective->receive)[i] += ((const double *)terms)[i];
        if (collective->dtype == WK_I32) ((uint32_t *)collective->receive)[i] += ((const uint32_t *)terms)[i];
        if (collective->dtype == WK_I64) ((uint64_t *)collective->receive)[i] += ((const uint64_t *)terms)[i];
    }
}

static inline void deliver(const endpoint *self, const receipt *made) {
    const wk_collective *own = &made->collective;
    size_t block = block_bytes(own), own_block = 0;
    while (sent_bytes(own) > block && own->members[own_block] != self->rank) own_block++;
    for (int i = 0; i < (own->kind == WK_permute ? 1 : own->member_count); i++) {
        int from = own->kind == WK_permute ? own->source : own->members[i];
        pthread_mutex_lock(&network.lock);
        while (network.sent[from][self->rank] <= made->numbers[i])
            pthread_cond_wait(&network.news, &network.lock);
        pthread_mutex_unlock(&network.lock);
        const message *got = &network.messages[from][self->rank][made->numbers[i]];
        CHECK(got->collective.kind == own->kind && got->collective.count == own->count &&
                  got->collective.dtype == own->dtype,
              "ranks %d and %d disagree on a collective", from, self->rank);
        bool sums = own->kind == WK_all_reduce || own->kind == WK_reduce_scatter;
        if (sums && i > 0)
            add_block(own, got->data + block * own_block);
        else
            memcpy((char *)own->receive + block * (size_t)i, got->data + block * own_block, block);
    }
}

static inline wk_status mock_wait(void *context, void *pending, wk_error *error) {
    endpoint *self = context;
    receipt *made = pending;
    CHECK(memcmp(made->data, made->collective.send, sent_bytes(&made->collective)) == 0,
          "a buffer changed under way");
    wk_status status = fail_if_due(self, error);
    if (status == WK_OK) deliver(self, made);
    self->under_way--;
    free(made->data);
    free(made);
    return status;
}

static inline void open_network(void) {
    pthread_mutex_init(&network.lock, NULL);
    pthread_cond_init(&network.news, NULL);
}

static inline void close_network(void) {
    for (int from = 0; from < MOST_RANKS; from++) {
        for (int to = 0; to < MOST_RANKS; to++) {
            while (network.sent[from][to] > 0)
                free(network.messages[from][to][--network.sent[from][to]].data);
            network.expected[from][to] = 0;
        }
    }
    pthread_cond_destroy(&network.news);
    pthread_mutex_destroy(&network.lock);
}

#endif
