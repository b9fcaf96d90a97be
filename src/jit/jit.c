/* The store of routines, which all programs share, and the way into their code. Each routine has pages of its
 * own, so none that may be running is ever made writable again.
 *
 * The store keeps the latest 16 MiB of code. Older code lives while a program uses it, and at 64 MiB in all,
 * new loops are interpreted. */
#include "jit/jit.h"
#include "base/counters.h"
#include "base/error.h"
#include "base/memo.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "base/os.h"
#include "base/words.h"
#include "jit/section.h"
#include <stdlib.h>
#include <string.h>

struct wk_routine {
    atomic_int references;
    void (*code)(wk_frame *frame, const void *pool);
    size_t code_bytes, bytes;
    int lanes;
    _Alignas(WK_ALIGNMENT) uint64_t pool[];
};

static atomic_size_t all_bytes;

static void release(void *item) {
    wk_routine *routine = item;
    if (--routine->references > 0) return;
    all_bytes -= routine->bytes;
    wk_os_unmap((void *)routine->code, routine->code_bytes);
    wk_free(routine);
}

static wk_memo store = WK_EMPTY_MEMO(WK_CODE_LIMIT / 4, release);

static const wk_encoder *encoder_of(wk_isa isa) {
#if defined(__x86_64__) && defined(WK_EMULATE_AVX512)
    return isa == WK_AVX2 ? &wk_avx2_encoder : NULL;
#elif defined(__x86_64__)
    return isa == WK_AVX512 ? &wk_avx512_encoder : isa == WK_AVX2 ? &wk_avx2_encoder : NULL;
#elif defined(__aarch64__)
    return isa == WK_NEON ? &wk_neon_encoder : NULL;
#else
    return (void)isa, NULL;
#endif
}

static wk_routine *install(const wk_draft *draft) {
    size_t words = (size_t)draft->encoder->vector_bytes / sizeof(uint64_t),
           count = words * (size_t)draft->pool_count;
    size_t own = sizeof(wk_routine) + count * sizeof(uint64_t),
           bytes = own + (size_t)wk_round_up(draft->code_bytes, (int64_t)wk_os_page_size());
    wk_routine *routine = all_bytes + bytes <= WK_CODE_LIMIT ? wk_alloc_aligned(own) : NULL;
    void *code = routine ? wk_os_map_code(draft->code, (size_t)draft->code_bytes) : NULL;
    if (!code) {
        wk_free(routine);
        return NULL;
    }
    atomic_init(&routine->references, 1);
    routine->code = (void (*)(wk_frame *, const void *))code;
    routine->code_bytes = (size_t)draft->code_bytes;
    routine->bytes = bytes;
    routine->lanes = wk_draft_lanes(draft);
    for (size_t i = 0; i < count; i++) routine->pool[i] = draft->pool[i / words];
    all_bytes += bytes;
    wk_name_code(code, routine->code_bytes, draft->source);
    return routine;
}

static void fill_draft(wk_arena *arena, void *draft) {
    ((wk_draft *)draft)->arena = arena;
    wk_generate(draft);
}

/* With one reference, for the caller; or NULL. */
static wk_routine *make(const wk_routine_source *source) {
    int64_t start = wk_os_nanoseconds();
    wk_arena arena = {0};
    wk_draft draft = {.source = source, .encoder = encoder_of(source->isa)};
    wk_routine *routine = wk_arena_try(&arena, fill_draft, &draft, NULL) == WK_OK ? install(&draft) : NULL;
    wk_arena_free(&arena);
    wk_count(WK_COUNTER_jit_routines, routine != NULL);
    wk_count(WK_COUNTER_jit_ns, wk_os_nanoseconds() - start);
    return routine;
}

static const wk_routine *get_routine(const wk_routine_source *source, wk_arena *owner) {
    if (source->port_count > WK_MOST_PORTS || source->statement_count > INT16_MAX ||
        wk_is_switched_off("WICK_JIT"))
        return NULL;
    void **owned = wk_arena_own(owner, release);
    wk_key key;
    wk_key_start(&key);
    wk_key_add(&key, 2 * source->isa + source->has_long_rows);
    for (int i = 0; i < source->statement_count; i++) {
        int64_t words[sizeof(wk_statement) / sizeof(int64_t)];
        memcpy(words, &source->statements[i], sizeof(wk_statement));
        wk_key_append(&key, words, WK_COUNT_OF(words));
    }
    wk_os_lock(WK_LOCK_CODE);
    wk_routine *routine = wk_memo_find(&store, &key);
    if (!routine && (routine = make(source))) {
        routine->references++;
        wk_memo_store(&store, &key, routine, routine->bytes);
    } else if (routine) {
        routine->references++;
    }
    wk_os_unlock(WK_LOCK_CODE);
    wk_key_free(&key);
    return *owned = routine;
}

static void run_routine(const wk_routine *routine, wk_frame *frame) {
    enum { MOST_LANES = WK_COUNT_OF(frame->tail_lanes) };
    static const int32_t window[2 * MOST_LANES] = {-1, -1, -1, -1, -1, -1, -1, -1,
                                                   -1, -1, -1, -1, -1, -1, -1, -1};
    frame->tail = frame->columns & (routine->lanes - 1);
    frame->tail_bits[0] = (uint16_t)((1 << frame->tail) - 1);
    frame->tail_bits[1] = frame->tail_bits[0] >> routine->lanes / 2;
    if (frame->tail) memcpy(frame->tail_lanes, window + MOST_LANES - frame->tail, sizeof frame->tail_lanes);
    routine->code(frame, routine->pool);
}

const wk_code_generator *wk_jit(wk_isa isa) {
    static const wk_code_generator generator = {wk_can_lower, get_routine, run_routine};
    return encoder_of(isa) ? &generator : NULL;
}

size_t wk_code_bytes(void) { return all_bytes; }

void wk_code_store_clear(void) {
    wk_os_lock(WK_LOCK_CODE);
    wk_memo_clear(&store);
    wk_os_unlock(WK_LOCK_CODE);
}
