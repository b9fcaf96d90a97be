/* libFuzzer's entry to the loader of models; `make fuzz-model` builds and runs it. */
#include "compiler/cache.h"
#include "model_bytes.h"
#include "random_model.h"

size_t LLVMFuzzerMutate(uint8_t *bytes, size_t size, size_t most);

enum { MOST_BYTES = 1 << 16, MOST_GUARDED_BYTES = 1 << 28 };

static size_t decode(wk_bytes code, int64_t *words) {
    size_t count = 0;
    uint64_t bits = 0;
    for (size_t i = 0, shift = 0; i < code.size && count < MOST_WORDS / 2; i++) {
        bits |= (uint64_t)(code.data[i] & 127) << shift % 64;
        shift += 7;
        if (code.data[i] >= 128) continue;
        words[count++] = (int64_t)(bits >> 1 ^ -(bits & 1));
        bits = shift = 0;
    }
    return count;
}

static size_t change_words(int64_t *words, size_t count) {
    size_t at = below(count), other = below(count), length = 1 + below(wk_min(count - wk_max(at, other), 12));
    uint64_t word = (uint64_t)words[at], power = (uint64_t)1 << below(64);
    switch (below(10)) {
    case 0: word = below(12) - 2; break;
    case 1: word = below(80); break;
    case 2: word = (below(2) ? power : -power) - below(2); break;
    case 3: word = (uint64_t)words[other]; break;
    case 4: /* A size stands in several places, which must change together. */
        word = below(3) ? below(70) : power - below(2);
        for (size_t i = at + 1, end = wk_min(count, at + below(300)); i < end; i++)
            if (words[i] == words[at]) words[i] = (int64_t)word;
        break;
    case 5: memmove(words + at, words + other, sizeof *words * length); return count;
    case 6: /* A list gains or loses an item, and the count before it follows. */
        length = below(2) ? 1 : length;
        bool grows = below(2);
        size_t counter = at - below(wk_min(at + 1, 9)), from = grows ? at : at + length;
        words[counter] = (int64_t)((uint64_t)words[counter] + (grows ? 1 : -(uint64_t)1));
        memmove(words + (grows ? at + length : at), words + from, sizeof *words * (count - from));
        return grows ? count + length : count - length;
    default: word += below(2) ? 1 + below(2) : -(uint64_t)1;
    }
    words[at] = (int64_t)word;
    return count;
}

/* Copies the header up to the code's size, with one op's name in place of another's. */
static size_t rename_op(const uint8_t *header, size_t size, uint8_t *copy) {
    const char *name = wk_ops[below(WK_OP_COUNT)].name;
    for (int attempt = below(4) ? 0 : 40; attempt > 0; attempt--) {
        char text[40] = {0};
        const char *old = wk_ops[below(WK_OP_COUNT)].name;
        size_t length = 8 + (size_t)(text[0] = (char)strlen(old)), at = 0;
        memcpy(text + 8, old, length - 8);
        while (at + length <= size && memcmp(header + at, text, length) != 0) at++;
        if (at + length > size) continue;
        memcpy(copy, header, at + 8);
        size_t added = copy[at] = (uint8_t)strlen(name);
        memcpy(copy + at + 8, name, added);
        memcpy(copy + at + 8 + added, header + at + length, size - at - length);
        return size - length + 8 + added;
    }
    memcpy(copy, header, size);
    return size;
}

/* Most changes of bytes break the container, or the count of words. These keep the file's size modulo its
 * alignment, so that the tensors stay where the header says. */
size_t LLVMFuzzerCustomMutator(uint8_t *bytes, size_t size, size_t most, unsigned seed) {
    static int64_t words[MOST_WORDS];
    static uint8_t file[2 * MOST_BYTES + 10 * MOST_WORDS];
    wk_container parts;
    random_state = seed;
    if (!below(4) && most >= MOST_BYTES) return write_random_model(bytes);
    if (!below(8) || size > MOST_BYTES || !find_parts((wk_bytes){bytes, size}, &parts))
        return LLVMFuzzerMutate(bytes, size, most);
    size_t count = decode(parts.code, words), before = (size_t)(parts.code.data - bytes),
           after = size - before - parts.code.size;
    if (count) count = change_words(words, count);
    size_t start = rename_op(bytes, before - 8, file) + 8, length = encode(words, count, 0, file + start);
    length = encode(words, count, (size - start - length - after) % WK_ALIGNMENT, file + start);
    if (start + length + after > most) return size;
    memcpy(file + start - 8, &(uint64_t){length}, 8);
    memcpy(file + start + length, bytes + size - after, after);
    memcpy(bytes, file, start + length + after);
    return start + length + after;
}

/* The sanitizer does not see what generated code touches, so some runs have guard pages instead. */
static bool has_guard_pages;

// NOLINTBEGIN(bugprone-reserved-identifier)
__typeof__(wk_pool_take) __real_wk_pool_take, __wrap_wk_pool_take;
__typeof__(wk_pool_give) __real_wk_pool_give, __wrap_wk_pool_give;

void *__wrap_wk_pool_take(size_t bytes) {
    if (!has_guard_pages || bytes > MOST_GUARDED_BYTES) return __real_wk_pool_take(bytes);
    return guarded_malloc((size_t)wk_round_up((int64_t)bytes, WK_ALIGNMENT));
}

void __wrap_wk_pool_give(void *block, size_t bytes) {
    if (has_guard_pages && bytes <= MOST_GUARDED_BYTES)
        guarded_free(block);
    else
        __real_wk_pool_give(block, bytes);
}
// NOLINTEND(bugprone-reserved-identifier)

/* The file's hash chooses how it runs, and whether its checksum stays wrong. */
int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    random_state = size < 8 ? 0 : wk_checksum(bytes, size, 0, 1);
    unsigned char *file = memcpy(malloc(size), bytes, size);
    if (below(64)) mend_checksum(file, size);
    wk_isa isa = (wk_isa)below(WK_ISA_COUNT);
    (void)wk_settings_override(wk_isa_supported(isa) ? wk_isa_name(isa) : NULL, NULL, NULL);
    manner.threads = below(4) ? 1 : 3;
    manner.second_size = 1 + (int)below(40);
    manner.is_wild = !below(3);
    has_guard_pages = !below(3);
    (void)load_and_run(file, size, &(wk_error){0});
    (void)wk_cache_reset(0);
    free(file);
    return 0;
}
