/* The switches that a program is compiled under. */
#include "base/error.h"
#include "base/numbers.h"
#include "base/team.h"
#include "jit/routine.h"
#include "passes/passes.h"
#include "runtime/program.h"
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

enum { NOT_OVERRIDDEN = -1 };

static atomic_int isa_override = NOT_OVERRIDDEN, passes_override = NOT_OVERRIDDEN;
static atomic_uint epoch;

static bool is_word(const char *start, size_t length, const char *word) {
    return strlen(word) == length && strncmp(start, word, length) == 0;
}

/* Reads pass names, or "all", between commas or spaces. */
static wk_status parse_passes(const char *list, unsigned *mask, wk_error *error) {
    static const char separators[] = ", \t\r\n";
    *mask = 0;
    for (list += strspn(list, separators); *list; list += strspn(list, separators)) {
        size_t length = strcspn(list, separators);
        unsigned named = 0;
        for (int pass = 0; pass < WK_PASS_COUNT; pass++)
            if (is_word(list, length, wk_pass_names[pass]) || is_word(list, length, "all"))
                named |= 1u << pass;
        if (!named)
            return wk_fail(error, WK_BAD_ARGUMENT, "WICK_DISABLE_PASSES: there is no pass '%.*s'",
                           (int)length, list);
        *mask |= named;
        list += length;
    }
    return WK_OK;
}

wk_status wk_settings_current(int threads, wk_settings *settings, wk_error *error) {
    int isa = isa_override, passes = passes_override;
    *settings =
        (wk_settings){{(wk_isa)isa, (int)wk_min(wk_max(threads, 1), WK_MAX_THREADS)}, (unsigned)passes};
    if (isa == NOT_OVERRIDDEN) WK_TRY(wk_isa_choose(NULL, &settings->target.isa, error));
    WK_TRY(wk_jit_check_setting(error));
    if (passes != NOT_OVERRIDDEN) return WK_OK;
    const char *list = getenv("WICK_DISABLE_PASSES");
    return parse_passes(list ? list : "", &settings->disabled_passes, error);
}

wk_status wk_settings_override(const char *isa, const char *disabled_passes, wk_error *error) {
    wk_isa chosen = WK_PORTABLE;
    unsigned mask = 0;
    if (isa) WK_TRY(wk_isa_choose(isa, &chosen, error));
    if (disabled_passes) WK_TRY(parse_passes(disabled_passes, &mask, error));
    isa_override = isa ? (int)chosen : NOT_OVERRIDDEN;
    passes_override = disabled_passes ? (int)mask : NOT_OVERRIDDEN;
    epoch++;
    return WK_OK;
}

unsigned wk_settings_epoch(void) { return epoch; }
