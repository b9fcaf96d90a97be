/* What the C tests share: a check that ends the test, seeded numbers, and a workspace for a kernel. */
#ifndef WK_TESTS_CHECK_H
#define WK_TESTS_CHECK_H

#include "base/memory.h"
#include "base/numbers.h"
#include "base/team.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition, ...)                                                                                \
    do {                                                                                                     \
        if (!(condition)) {                                                                                  \
            fprintf(stderr, "%s:%d: failed: %s\n  ", __FILE__, __LINE__, #condition);                        \
            fprintf(stderr, __VA_ARGS__);                                                                    \
            fprintf(stderr, "\n");                                                                           \
            exit(1);                                                                                         \
        }                                                                                                    \
    } while (0)

#include "guard_pages.h"

#define FOR_EACH_ISA(isa)                                                                                    \
    for (wk_isa isa = 0; (isa) < WK_ISA_COUNT; (isa)++)                                                      \
        if (wk_isa_supported(isa))

static inline uint64_t random_word(void) {
    static uint64_t count;
    return wk_hash(wk_hash(0x5eed, ++count), 1);
}

/* From `low` to `high`, both included. */
static inline int64_t random_between(int64_t low, int64_t high) {
    return low + (int64_t)(random_word() % (uint64_t)(high - low + 1));
}

/* Exactly `count` floats in [-1, 1), so that a guard page or a sanitizer sees any access past them. Release
 * with free. */
static inline float *random_floats(int64_t count) {
    float *values = malloc(sizeof(float) * (size_t)count);
    CHECK(values, "out of memory");
    for (int64_t i = 0; i < count; i++) values[i] = (float)(random_word() >> 40) / (1 << 23) - 1;
    return values;
}

typedef struct {
    wk_workspace workspace;
    void (*body)(const wk_workspace *, void *);
    void *context;
} workspace_call;

static inline void enter_workspace(wk_team *team, void *context) {
    workspace_call *call = context;
    call->workspace.team = team;
    call->body(&call->workspace, call->context);
}

/* Calls `body` with a team, and with scratch that is full of NaNs. */
static inline void with_workspace(wk_target target, wk_scratch scratch,
                                  void (*body)(const wk_workspace *, void *), void *context) {
    size_t stride = (size_t)wk_round_up((int64_t)scratch.per_worker, WK_ALIGNMENT);
    char *shared = aligned_alloc(WK_ALIGNMENT, (size_t)wk_round_up((int64_t)scratch.shared, WK_ALIGNMENT)),
         *workers = aligned_alloc(WK_ALIGNMENT, stride * target.threads);
    CHECK(shared && workers, "out of memory");
    memset(shared, 0xff, scratch.shared);
    memset(workers, 0xff, stride * target.threads);
    workspace_call call = {{target, NULL, shared, workers, stride}, body, context};
    wk_with_team(target.threads, enter_workspace, &call);
    free(shared);
    free(workers);
}

#endif
