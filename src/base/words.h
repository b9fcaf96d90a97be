/* Reading a setting that is a list of words, or a switch. */
#ifndef WK_BASE_WORDS_H
#define WK_BASE_WORDS_H

#include "wick.h"
#include <stdbool.h>

/* Sets bit i of `mask` for each `words[i]` in `list`, which has commas or spaces between its words and may be
 * NULL. Any other word is an error that names the setting and the valid ones. */
wk_status wk_read_words(const char *setting, const char *list, const char *const *words, int count,
                        unsigned *mask, wk_error *error);

/* A switch is an environment variable that is 1 unless it is set to 0. Any other value is an error. */
wk_status wk_check_switch(const char *setting, wk_error *error);
bool wk_is_switched_off(const char *setting);

#endif
