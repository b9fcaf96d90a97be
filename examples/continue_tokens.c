/* Continues some token ids with a language model that `wick export` has saved:
 *
 *   continue_tokens chat.wick 504 6376 314 */
#include "wick.h"
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

static int print_token(void *context, int64_t token) {
    (void)context;
    return printf("%" PRId64 "\n", token) < 0 || fflush(stdout) != 0;
}

static int continue_prompt(const char *path, const int64_t *prompt, int length) {
    wk_model *model;
    wk_session *session = NULL;
    wk_error error;
    /* NULL takes the model's settings. To change some, pass a copy of *wk_model_generation(model). */
    int has_failed = wk_model_open(path, 0, &model, &error) || wk_session_new(model, &session, &error) ||
                     wk_session_generate(session, NULL, prompt, length, print_token, NULL, &error);
    if (has_failed) fprintf(stderr, "%s: %s\n", path, error.message);
    wk_session_free(session);
    wk_model_close(model);
    return has_failed;
}

int main(int count, char **words) {
    if (count < 3) return fprintf(stderr, "usage: %s MODEL.wick TOKEN...\n", words[0]), 2;
    int length = count - 2;
    int64_t *prompt = calloc((size_t)length, sizeof *prompt);
    if (!prompt) return perror(words[0]), 1;
    int status = 0;
    for (int i = 0; i < length && !status; i++) {
        char *word = words[2 + i], *end;
        errno = 0;
        prompt[i] = strtoll(word, &end, 10);
        if (errno || end == word || *end) fprintf(stderr, "'%s' is no token id\n", word), status = 2;
    }
    if (!status) status = continue_prompt(words[1], prompt, length);
    free(prompt);
    return status;
}
