#include "base/words.h"
#include "base/error.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "base/text.h"
#include <stdlib.h>
#include <string.h>

static wk_status refuse(const char *setting, const char *word, size_t length, const char *const *words,
                        int count, wk_error *error) {
    enum { MOST_QUOTED = 32 };
    wk_text valid = {0};
    for (int i = 0; i < count; i++) wk_text_add(&valid, "%s%s", i ? ", " : "", words[i]);
    wk_fail(error, WK_BAD_ARGUMENT, "%s: '%.*s' is none of %s", setting,
            (int)wk_min((int64_t)length, MOST_QUOTED), word, valid.data ? valid.data : "its values");
    wk_free(valid.data);
    return WK_BAD_ARGUMENT;
}

wk_status wk_read_words(const char *setting, const char *list, const char *const *words, int count,
                        unsigned *mask, wk_error *error) {
    static const char separators[] = ", \t\r\n";
    *mask = 0;
    if (!list) return WK_OK;
    for (list += strspn(list, separators); *list; list += strspn(list, separators)) {
        size_t length = strcspn(list, separators);
        int i = 0;
        while (i < count && (strlen(words[i]) != length || strncmp(list, words[i], length) != 0)) i++;
        if (i == count) return refuse(setting, list, length, words, count, error);
        *mask |= 1u << i;
        list += length;
    }
    return WK_OK;
}

wk_status wk_check_switch(const char *setting, wk_error *error) {
    const char *value = getenv(setting);
    if (!value || !*value || strcmp(value, "0") == 0 || strcmp(value, "1") == 0) return WK_OK;
    return wk_fail(error, WK_BAD_ARGUMENT, "%s: '%s' is neither 0 nor 1", setting, value);
}

bool wk_is_switched_off(const char *setting) {
    const char *value = getenv(setting);
    return value && strcmp(value, "0") == 0;
}
