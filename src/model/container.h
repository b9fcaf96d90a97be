/* The GGUF container of a model file: its metadata, and where its tensors lie. */
#ifndef WK_MODEL_CONTAINER_H
#define WK_MODEL_CONTAINER_H

#include "base/arena.h"

/* The newest version of the format, which is what `wick.export` writes. */
#define WK_FORMAT_VERSION 2

typedef struct {
    const unsigned char *data;
    size_t size;
} wk_bytes;

typedef struct {
    int version;
    size_t checksum_place, header_bytes;
    wk_bytes code;
    const char **strings;
    wk_bytes *tensors;
    int string_count, tensor_count;
} wk_container;

/* Takes the arena's escape, which must be set, for a file that it refuses. Does not check the checksum. */
void wk_read_container(wk_bytes file, wk_container *container, wk_arena *arena);

_Noreturn void wk_refuse_file(wk_arena *arena, const char *format, ...) __attribute__((format(printf, 2, 3)));

#endif
