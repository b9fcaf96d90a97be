/* Finds data races within a launch, in whatever order its threads ran. Each byte remembers who read it and
 * who wrote it. Only a barrier orders two threads; a shuffle or an atomic does not.
 *
 * Plain stores of one value may overlap, atomics may overlap, and a volatile load may overlap anything.
 * The four bytes of a word share one record until a narrower access splits it. Races between launches are not
 * looked for: streams.c shows a missing wait by running work late. */
#include <string.h>

#include "ptx.h"

/* Whether nothing orders the access stamped `other` before that of the running thread, `self`. */
static inline bool concurrent(const stamps *now, uint32_t self, uint32_t other) {
    return other && (other < now->block || (other >= now->stretch && other != self));
}

/* One stamp that is concurrent with whatever either of these is. A range's last stamp is no thread's. */
static inline uint32_t merged(const stamps *now, uint32_t self, uint32_t other) {
    return !concurrent(now, self, other) ? self : other < now->block ? other : now->stretch + now->threads;
}

static inline const char *record(const stamps *now, uint32_t self, const instruction *in, history *past,
                                 bool on_host, bool changes) {
    static const char stale[] = "the launch both writes this address and reads it with .nc";
    bool after_write = !on_host && concurrent(now, self, past->written);
    if (in->op == LOAD) {
        if (in->space == SHARED && !past->written) return "shared memory was never written";
        if (in->mode == NON_COHERENT && past->written) return stale;
        if (after_write) return "a race: a read of what another thread writes";
        past->non_coherent |= in->mode == NON_COHERENT;
        past->read = merged(now, self, past->read);
        return NULL;
    }
    bool atomic = in->op == ATOMIC;
    if (past->non_coherent) return stale;
    if (!on_host && concurrent(now, self, past->read)) return "a race: a write of what another thread reads";
    if (after_write && atomic != past->atomic) return "a race: an atomic and a plain write";
    if (after_write && changes) return "a race: two threads write different values";
    past->atomic = atomic;
    past->written = merged(now, self, past->written);
    return NULL;
}

const char *record_access(const stamps *now, int thread, const instruction *in, const region *memory,
                          size_t offset, size_t size, const char *stored) {
    if (in->op == LOAD && in->mode == VOLATILE) return NULL;
    /* Byte b of word w has record b * words + w, so that the records of whole words are dense. */
    size_t words = (memory->size + 3) / 4;
    for (size_t at = offset, step; at < offset + size; at += step) {
        history *word = &memory->history[at / 4];
        if (word->launch != now->launch) *word = (history){.launch = now->launch};
        if (size < 4 && !word->split) {
            word->split = true;
            for (int byte = 1; byte < 4; byte++) word[byte * words] = *word;
        }
        step = word->split ? 1 : 4;
        bool changes = stored && (word->split ? stored[at - offset] != memory->bytes[at]
                                              : memcmp(stored + at - offset, memory->bytes + at, 4) != 0);
        const char *problem =
            record(now, now->stretch + thread, in, word + at % 4 * words, memory->on_host, changes);
        if (problem) return problem;
    }
    return NULL;
}
