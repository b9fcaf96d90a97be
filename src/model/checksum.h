/* The checksum of a model file. docs/internals/format.md defines it, so it never changes. */
#ifndef WK_MODEL_CHECKSUM_H
#define WK_MODEL_CHECKSUM_H

#include <stddef.h>
#include <stdint.h>

/* Of all bytes but the eight at `place`, which hold it. */
uint64_t wk_checksum(const void *file, size_t bytes, size_t place, int threads);

#endif
