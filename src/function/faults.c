#include "function/faults.h"
#include "base/error.h"
#include "base/memory.h"
#include "base/os.h"
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct entry {
    const struct entry *earlier;
    int64_t number;
    wk_fault_text text;
} entry;

/* An entry never changes, so only adding one takes the lock. */
static const entry *_Atomic latest;

static const entry *add(const wk_fault_text *text) {
    size_t kind_bytes = strlen(text->kind) + 1, message_bytes = strlen(text->message) + 1;
    int64_t number = latest ? latest->number + 1 : 0;
    entry *added = number < WK_FAULT_TEXTS ? wk_alloc(sizeof *added + kind_bytes + message_bytes) : NULL;
    if (!added) return NULL;
    char *kind = memcpy(added + 1, text->kind, kind_bytes);
    *added = (entry){
        latest, number, {kind, memcpy(kind + kind_bytes, text->message, message_bytes), text->is_real}};
    latest = added;
    return added;
}

int64_t wk_fault_number(const wk_fault_text *text) {
    wk_os_lock(WK_LOCK_PROGRAMS);
    const entry *found = latest;
    while (found && (strcmp(found->text.message, text->message) != 0 ||
                     strcmp(found->text.kind, text->kind) != 0 || found->text.is_real != text->is_real))
        found = found->earlier;
    if (!found) found = add(text);
    wk_os_unlock(WK_LOCK_PROGRAMS);
    return found ? found->number : -1;
}

/* With the fewest digits that read back. */
static int print_real(char *text, size_t room, int64_t word) {
    double number;
    memcpy(&number, &word, sizeof number);
    char digits[32];
    for (int count = 15; count <= 17; count++) {
        (void)snprintf(digits, sizeof digits, "%.*g", count, number);
        if (strtod(digits, NULL) == number) break;
    }
    return snprintf(text, room, "%s%s", number != number ? "nan" : digits,
                    strpbrk(digits, ".en") ? "" : ".0");
}

const wk_fault_text *wk_fault_text_of(int64_t tag) {
    static const wk_fault_text unknown = {"RuntimeError", "a compiled program met the invalid value {}",
                                          false};
    const entry *found = latest;
    while (found && found->number != tag % WK_FAULT_TEXTS) found = found->earlier;
    return found ? &found->text : &unknown;
}

const char *wk_fault_describe(const wk_fault_text *text, int64_t tag, int64_t word, wk_error *error) {
    *error = (wk_error){.status = WK_BAD_VALUE};
    size_t length = 0;
    for (const char *next = text->message; *next && length + 1 < sizeof error->message;) {
        bool is_size = strncmp(next, "{size}", 6) == 0, is_element = strncmp(next, "{}", 2) == 0;
        char *end = error->message + length;
        size_t room = sizeof error->message - length;
        if (is_element && text->is_real)
            length += (size_t)print_real(end, room, word);
        else if (is_element || is_size)
            length += (size_t)snprintf(end, room, "%" PRId64, is_size ? tag / WK_FAULT_TEXTS : word);
        else
            error->message[length++] = *next;
        next += is_size ? 6 : is_element ? 2 : 1;
    }
    return text->kind;
}
