/* A string that grows. */
#ifndef WK_BASE_TEXT_H
#define WK_BASE_TEXT_H

#include <stdbool.h>
#include <stddef.h>

/* All zero is empty. The owner releases `data` with wk_free. */
typedef struct {
    char *data; /* ends in a NUL; NULL until something is added */
    size_t length, capacity;
    bool truncated; /* memory ran out */
} wk_text;

void wk_text_add(wk_text *text, const char *format, ...) __attribute__((format(printf, 2, 3)));

#endif
