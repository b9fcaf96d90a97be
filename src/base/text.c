#include "base/text.h"
#include "base/memory.h"
#include <stdarg.h>
#include <stdio.h>

void wk_text_add(wk_text *text, const char *format, ...) {
    while (!text->truncated) {
        size_t room = text->capacity - text->length;
        va_list arguments;
        va_start(arguments, format);
        size_t needed = (size_t)vsnprintf(room ? text->data + text->length : NULL, room, format, arguments);
        va_end(arguments);
        if (needed < room) {
            text->length += needed;
            return;
        }
        size_t capacity = 2 * (text->length + needed) + 256;
        char *data = wk_resize(text->data, capacity);
        text->truncated = !data;
        if (data) *text = (wk_text){data, text->length, capacity, false};
    }
}
