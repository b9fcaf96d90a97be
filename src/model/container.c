#include "model/container.h"
#include <inttypes.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

enum { GGUF_VERSION = 3, GGUF_RANK = 4, DEFAULT_ALIGNMENT = 32, LEAST_ALIGNMENT = 64 };
enum { U8 = 0, U32 = 4, STRING = 8, ARRAY = 9, U64 = 10, VALUE_TYPES = 13 };
/* Far beyond any model. They bound what a file can make the loader allocate. */
enum { MOST_ITEMS = 1 << 22, MOST_HEADER_BYTES = 1 << 26 };

typedef struct {
    wk_bytes file;
    size_t next;
    wk_arena *arena;
} cursor;

void wk_refuse_file(wk_arena *arena, const char *format, ...) {
    wk_error error = {.status = WK_BAD_FILE};
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(error.message, sizeof error.message, format, arguments);
    va_end(arguments);
    wk_arena_escape(arena, &error);
}

static wk_bytes take(cursor *self, uint64_t count, size_t item_size) {
    if (count > (self->file.size - self->next) / item_size)
        wk_refuse_file(self->arena,
                       "the file is truncated or corrupted: its header goes on past its %zu bytes",
                       self->file.size);
    wk_bytes taken = {self->file.data + self->next, (size_t)count * item_size};
    if ((self->next += taken.size) > MOST_HEADER_BYTES)
        wk_refuse_file(self->arena, "the file's header is larger than the limit of %d MiB",
                       MOST_HEADER_BYTES >> 20);
    return taken;
}

static uint64_t read_number(cursor *self, size_t size) {
    uint64_t number = 0;
    memcpy(&number, take(self, 1, size).data, size);
    return number;
}

static wk_bytes read_string(cursor *self) { return take(self, read_number(self, 8), 1); }

/* Of things that each take eight bytes at least. */
static int read_count(cursor *self, const char *what) {
    uint64_t count = read_number(self, 8);
    if (count > MOST_ITEMS)
        wk_refuse_file(self->arena, "the file claims %" PRIu64 " %s, and the limit is %d", count, what,
                       MOST_ITEMS);
    (void)take(&(cursor){self->file, self->next, self->arena}, count, 8);
    return (int)count;
}

static bool spells(wk_bytes text, const char *word) {
    return text.size == strlen(word) && memcmp(text.data, word, text.size) == 0;
}

static void skip_value(cursor *self, uint64_t type) {
    static const unsigned char sizes[VALUE_TYPES] = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};
    uint64_t count = 1;
    if (type == ARRAY) {
        type = read_number(self, 4);
        count = read_number(self, 8);
    }
    if (type >= VALUE_TYPES || type == ARRAY)
        wk_refuse_file(self->arena, "the file is corrupted: its metadata has the type %" PRIu64, type);
    if (type != STRING) (void)take(self, count, sizes[type]);
    while (type == STRING && count-- > 0) (void)read_string(self);
}

/* As Unicode's table of well-formed sequences has it. */
static bool is_utf8(wk_bytes text) {
    for (const unsigned char *next = text.data, *end = next + text.size; next < end;) {
        int first = *next++, more = (first >= 0xc2) + (first >= 0xe0) + (first >= 0xf0);
        int low = first == 0xe0 ? 0xa0 : first == 0xf0 ? 0x90 : 0x80;
        int high = first == 0xed ? 0x9f : first == 0xf4 ? 0x8f : 0xbf;
        if ((first >= 0x80 && !more) || first > 0xf4 || more > end - next) return false;
        for (; more > 0; more--, next++, low = 0x80, high = 0xbf)
            if (*next < low || *next > high) return false;
    }
    return true;
}

static void read_strings(cursor *self, wk_container *container) {
    container->string_count = read_count(self, "strings");
    container->strings = WK_NEW(self->arena, const char *, container->string_count);
    for (int i = 0; i < container->string_count; i++) {
        wk_bytes text = read_string(self);
        if (!is_utf8(text)) wk_refuse_file(self->arena, "the file is corrupted: string %d is not UTF-8", i);
        container->strings[i] = memcpy(WK_NEW(self->arena, char, text.size + 1), text.data, text.size);
    }
}

/* Gives the alignment. Keys that it does not know are left to other programs. */
static uint64_t read_metadata(cursor *self, int count, wk_container *container) {
    uint64_t alignment = DEFAULT_ALIGNMENT;
    while (count-- > 0) {
        wk_bytes key = read_string(self);
        uint64_t type = read_number(self, 4);
        cursor value = *self;
        skip_value(self, type);
        uint64_t item_type = type == ARRAY ? read_number(&value, 4) : VALUE_TYPES;
        if (spells(key, "wick.version") && type == U32) {
            uint64_t version = read_number(&value, 4);
            if (version > WK_FORMAT_VERSION)
                wk_refuse_file(self->arena,
                               "the file has version %" PRIu64
                               " of the format, and this Wick reads up to version %d; upgrade it",
                               version, WK_FORMAT_VERSION);
            container->version = (int)version;
        }
        if (spells(key, "general.alignment") && type == U32) alignment = read_number(&value, 4);
        if (spells(key, "wick.checksum") && type == U64) container->checksum_place = value.next;
        if (spells(key, "wick.code") && item_type == U8) container->code = read_string(&value);
        if (spells(key, "wick.strings") && item_type == STRING && !container->strings)
            read_strings(&value, container);
    }
    if (!container->version)
        wk_refuse_file(self->arena, "the file is in the GGUF format, but holds no Wick model");
    if (!container->checksum_place || !container->code.data || !container->strings ||
        alignment < LEAST_ALIGNMENT || alignment & (alignment - 1))
        wk_refuse_file(self->arena, "the file is corrupted: its metadata is incomplete");
    return alignment;
}

/* By GGML's numbers for F32, F16, I8, I16, I32, I64, F64 and BF16. */
static uint64_t element_size(uint64_t type) {
    static const unsigned char sizes[] = {4, 2, [24] = 1, 2, 4, 8, 8, [30] = 2};
    return type < sizeof sizes ? sizes[type] : 0;
}

/* Gives the end of the last tensor, from the start of the first. Each lies right behind the one before. */
static uint64_t read_tensor_sizes(cursor *self, uint64_t alignment, wk_container *container) {
    uint64_t end = 0;
    for (int i = 0; i < container->tensor_count; i++) {
        (void)read_string(self);
        uint64_t rank = read_number(self, 4), bytes = 1;
        bool is_valid = rank <= GGUF_RANK;
        while (is_valid && rank-- > 0)
            is_valid = !__builtin_mul_overflow(bytes, read_number(self, 8), &bytes);
        uint64_t size = element_size(read_number(self, 4)), offset = read_number(self, 8);
        if (!is_valid || !size || bytes > (uint64_t)1 << 56 || offset != end || end > (uint64_t)1 << 60)
            wk_refuse_file(self->arena, "the file is corrupted: the description of tensor %d is invalid", i);
        container->tensors[i].size = bytes * size;
        end += (bytes * size + alignment - 1) & -alignment;
    }
    return end;
}

static bool starts_with(wk_bytes file, const char *start) {
    return file.size >= strlen(start) && memcmp(file.data, start, strlen(start)) == 0;
}

static const char *other_kind(wk_bytes file) {
    if (starts_with(file, "version https://git-lfs"))
        return "it is a Git LFS pointer; `git lfs pull` fetches the model";
    if (starts_with(file, "PK\3\4"))
        return "it is a zip archive, as PyTorch's .pt and .pt2 files are; `wick export` makes a model";
    return "it does not start with GGUF; `wick export` makes a model";
}

void wk_read_container(wk_bytes file, wk_container *container, wk_arena *arena) {
    cursor self = {file, 0, arena};
    *container = (wk_container){0};
    if (file.size == 0) wk_refuse_file(arena, "the file is empty");
    if (memcmp(file.data, "GGUF", file.size < 4 ? file.size : 4) != 0)
        wk_refuse_file(arena, "the file is no Wick model: %s", other_kind(file));
    uint64_t version = read_number(&self, 8) >> 32;
    if (version != GGUF_VERSION)
        wk_refuse_file(arena,
                       "the file has version %" PRIu64 " of the GGUF container, and Wick reads version %d",
                       version, GGUF_VERSION);
    container->tensor_count = read_count(&self, "tensors");
    container->tensors = WK_NEW(arena, wk_bytes, container->tensor_count);
    uint64_t alignment = read_metadata(&self, read_count(&self, "keys"), container);
    uint64_t size = read_tensor_sizes(&self, alignment, container),
             start = (self.next + alignment - 1) & -alignment;
    container->header_bytes = self.next;
    if (start + size != file.size)
        wk_refuse_file(arena, "the file %s: it has %zu bytes, and its header says %" PRIu64,
                       start + size > file.size ? "is truncated" : "is too long", file.size, start + size);
    for (int i = 0; i < container->tensor_count; i++) {
        container->tensors[i].data = file.data + start;
        start += (container->tensors[i].size + alignment - 1) & -alignment;
    }
}
