/* Finding a segment's variant for a call, in the cache of programs.
 *
 * A key holds the settings, the tensors' shapes and strides, and the numbers that are sizes. Which of the
 * other numbers shape a program is known only after lowering, so a segment remembers the patterns of fixed
 * numbers that it has met, and a key goes on with one of those and its numbers. The rare variants that differ
 * only in their numbers' bounds take the few places that a last word tells apart. */
#include "base/error.h"
#include "base/memory.h"
#include "base/os.h"
#include "function/segment.h"
#include <string.h>

enum { PLACES = 4 };

typedef struct wk_pattern {
    struct wk_pattern *next;
    bool is_fixed[]; /* by parameter */
} pattern;

/* The cache drops a variant on any thread, where the host's objects cannot be released. */
static wk_variant *_Atomic retired;

static void retire(wk_cached *cached) {
    wk_variant *variant = (wk_variant *)cached;
    if (!variant->callee && !variant->extras) {
        wk_free(variant);
        return;
    }
    variant->next_retired = retired;
    while (!atomic_compare_exchange_weak(&retired, &variant->next_retired, variant)) {
    }
}

static void free_retired(void) {
    for (wk_variant *next = atomic_exchange(&retired, NULL); next;) {
        wk_variant *variant = next;
        next = next->next_retired;
        if (variant->callee) variant->host->release(variant->callee);
        for (int i = 0; i < variant->extra_count; i++) variant->host->release(variant->extras[i]);
        wk_free((void *)variant->extras);
        wk_free(variant);
    }
}

void wk_segment_forget_variants(wk_segment *segment) {
    if (segment->last) wk_cached_release(&segment->last->cached);
    for (pattern *next = segment->patterns; next;) {
        pattern *forgotten = next;
        next = next->next;
        wk_free(forgotten);
    }
    free_retired();
}

size_t wk_variant_key_words(const wk_segment *segment) {
    return 6 + (size_t)segment->parameter_count * (2 + 2 * WK_MAX_RANK);
}

/* Gives the key's length. */
static int spell(const wk_segment_arguments *given, int64_t *words) {
    int64_t *next = words;
    *next++ = WK_CACHES_VARIANT;
    *next++ = given->segment->serial;
    *next++ = wk_settings_epoch();
    *next++ = 2 * (int64_t)given->threads + given->writes_in_place;
    for (int i = 0; i < given->segment->parameter_count; i++) {
        if (given->segment->parameters[i].is_lasting) continue;
        const wk_host_value *value = &given->values[i];
        *next++ = value->is_number << 16 | value->dtype << 8 | (unsigned)value->rank;
        if (given->segment->parameters[i].flags & WK_IS_SIZE) *next++ = value->number.integer;
        for (int axis = 0; axis < value->rank; axis++) {
            *next++ = value->sizes[axis];
            if (value->sizes[axis] > 1) *next++ = value->strides[axis];
        }
    }
    return (int)(next - words);
}

/* The whole key, which only borrows the words. Its last one is the place, 0. */
static void complete(wk_key *key, const wk_segment_arguments *given, const pattern *fixed, int64_t *words,
                     int length) {
    words[length++] = (int64_t)fixed;
    for (int i = 0; i < given->segment->parameter_count; i++)
        if (fixed->is_fixed[i]) words[length++] = given->values[i].number.integer;
    words[length++] = 0;
    key->words = words;
    key->count = length;
    key->incomplete = false;
}

static bool admits(const wk_variant *variant, const wk_segment_arguments *given) {
    for (int i = 0; i < given->segment->parameter_count; i++) {
        const wk_host_value *value = &given->values[i];
        if (!value->is_number) continue;
        const wk_number_range *limits = &variant->limits[i];
        double number = value->dtype == WK_F64 ? value->number.real : (double)value->number.integer;
        /* Bits are compared, so that NaN matches itself and -0.0 does not match 0.0. */
        if (limits->is_fixed ? value->number.integer != limits->fixed.integer
                             : limits->is_bounded && !(limits->low <= number && number <= limits->high))
            return false;
    }
    return true;
}

/* NULL leaves the key at a free place, or else at the last. */
static wk_variant *find(const wk_segment_arguments *given, const wk_key *key) {
    for (int64_t *place = &key->words[key->count - 1];; ++*place) {
        wk_variant *variant = (wk_variant *)wk_cache_find(key);
        if (!variant || admits(variant, given)) return variant;
        wk_cached_release(&variant->cached);
        if (*place == PLACES - 1) return NULL;
    }
}

static const pattern *pattern_of(wk_segment *segment, const wk_variant *variant) {
    size_t count = (size_t)segment->parameter_count;
    pattern *added = wk_alloc(sizeof *added + count);
    if (!added) return NULL;
    for (size_t i = 0; i < count; i++) added->is_fixed[i] = variant->limits[i].is_fixed;
    for (const pattern *known = segment->patterns; known; known = known->next) {
        if (memcmp(known->is_fixed, added->is_fixed, count) != 0) continue;
        wk_free(added);
        return known;
    }
    added->next = segment->patterns;
    while (!atomic_compare_exchange_weak(&segment->patterns, &added->next, added)) {
    }
    return added;
}

static wk_status remember(const wk_segment_arguments *given, wk_variant *variant, int64_t *words,
                          size_t bytes, wk_error *error) {
    const pattern *fixed = pattern_of(given->segment, variant);
    if (!fixed) return wk_fail(error, WK_NO_MEMORY, "out of memory while caching a program");
    wk_key key;
    complete(&key, given, fixed, words, variant->key_length);
    wk_variant *twin = find(given, &key);
    if (twin) wk_cached_release(&twin->cached);
    return wk_cache_store(&key, &variant->cached, bytes, error);
}

static wk_status make(const wk_segment_arguments *given, int64_t *words, int length, wk_variant **result,
                      wk_error *error) {
    const wk_segment *segment = given->segment;
    size_t bytes = sizeof(wk_variant) + sizeof(wk_number_range) * (size_t)segment->parameter_count +
                   sizeof(wk_segment_term) * (size_t)segment->result_count + sizeof *words * (size_t)length;
    wk_variant *variant = wk_alloc(bytes);
    if (!variant) return wk_fail(error, WK_NO_MEMORY, "out of memory while caching a program");
    *variant = (wk_variant){
        {1, retire, NULL}, segment->host, .limits = (wk_number_range *)(variant + 1), .key_length = length};
    variant->results = (wk_segment_term *)(variant->limits + segment->parameter_count);
    variant->key = memcpy(variant->results + segment->result_count, words, sizeof *words * (size_t)length);
    wk_status status = wk_specialize(given, variant, error);
    if (status == WK_OK) status = remember(given, variant, words, bytes + variant->callee_bytes, error);
    if (status == WK_OK && variant->cached.program && segment->observer &&
        !segment->host->call(segment->observer, given->arguments, segment->parameter_count, NULL, 0))
        status = WK_HOST_FAILED;
    if (status == WK_OK)
        *result = variant;
    else
        wk_cached_release(&variant->cached);
    free_retired();
    return status;
}

/* Gives a reference to the last variant, which `replacement` replaces unless it is NULL. */
static wk_variant *exchange_last(wk_segment *segment, wk_variant *replacement) {
    wk_os_lock(WK_LOCK_PROGRAMS);
    wk_variant *last = segment->last;
    if (replacement) segment->last = replacement;
    if (segment->last) segment->last->cached.references++;
    wk_os_unlock(WK_LOCK_PROGRAMS);
    return last;
}

wk_status wk_variant_get(const wk_segment_arguments *given, int64_t *words, wk_variant **variant,
                         wk_error *error) {
    int length = spell(given, words);
    wk_variant *last = *variant = exchange_last(given->segment, NULL);
    if (last && last->key_length == length && memcmp(last->key, words, sizeof *words * (size_t)length) == 0 &&
        admits(last, given))
        return WK_OK;
    if (last) wk_cached_release(&last->cached);
    *variant = NULL;
    for (const pattern *fixed = given->segment->patterns; fixed && !*variant; fixed = fixed->next) {
        wk_key key;
        complete(&key, given, fixed, words, length);
        *variant = find(given, &key);
    }
    if (!*variant) WK_TRY(make(given, words, length, variant, error));
    last = exchange_last(given->segment, *variant);
    if (last) wk_cached_release(&last->cached);
    return WK_OK;
}
