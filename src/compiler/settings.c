/* The switches that a program is compiled under. */
#include "base/error.h"
#include "base/numbers.h"
#include "base/team.h"
#include "base/words.h"
#include "passes/passes.h"
#include "runtime/debug.h"
#include "runtime/observe.h"
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

enum { NOT_OVERRIDDEN = -1 };

static atomic_int isa_override = NOT_OVERRIDDEN, passes_override = NOT_OVERRIDDEN;
static atomic_uint epoch;

static wk_status parse_passes(const char *list, unsigned *mask, wk_error *error) {
    /* The other words that the setting takes, and the passes that they stand for. */
    static const struct {
        const char *word;
        unsigned passes;
    } others[] = {{"all", (1u << WK_PASS_COUNT) - 1},
                  {"bundles", 1u << WK_PASS_HORIZONTAL_FUSION},
                  {"cascades", 1u << WK_PASS_DEPTH_FIRST_TILING},
                  {"bands", 1u << WK_PASS_ROW_TILING},
                  {"pieces", 1u << WK_PASS_CONCATENATIONS}};
    const char *words[WK_PASS_COUNT + WK_COUNT_OF(others)];
    memcpy((void *)words, (const void *)wk_pass_names, sizeof wk_pass_names);
    for (int i = 0; i < WK_COUNT_OF(others); i++) words[WK_PASS_COUNT + i] = others[i].word;
    WK_TRY(wk_read_words("WICK_DISABLE_PASSES", list, words, WK_COUNT_OF(words), mask, error));
    for (int i = 0; i < WK_COUNT_OF(others); i++)
        if (*mask >> (WK_PASS_COUNT + i) & 1) *mask |= others[i].passes;
    *mask &= others[0].passes;
    return WK_OK;
}

wk_status wk_settings_current(int threads, wk_settings *settings, wk_error *error) {
    int isa = isa_override, passes = passes_override;
    *settings = (wk_settings){{(wk_isa)isa, (int)wk_min(wk_max(threads, 1), WK_MAX_THREADS)},
                              (unsigned)passes,
                              wk_profile_is_open()};
    if (isa == NOT_OVERRIDDEN) WK_TRY(wk_isa_choose(NULL, &settings->target.isa, error));
    WK_TRY(wk_check_switch("WICK_JIT", error));
    WK_TRY(wk_check_switch("WICK_AMX", error));
    WK_TRY(wk_debug_check_setting(error));
    if (passes != NOT_OVERRIDDEN) return WK_OK;
    const char *list = getenv("WICK_DISABLE_PASSES");
    return parse_passes(list, &settings->disabled_passes, error);
}

wk_status wk_settings_override(const char *isa, const char *disabled_passes, wk_error *error) {
    wk_isa chosen = WK_PORTABLE;
    unsigned mask = 0;
    if (isa) WK_TRY(wk_isa_choose(isa, &chosen, error));
    if (disabled_passes) WK_TRY(parse_passes(disabled_passes, &mask, error));
    isa_override = isa ? (int)chosen : NOT_OVERRIDDEN;
    passes_override = disabled_passes ? (int)mask : NOT_OVERRIDDEN;
    wk_settings_changed();
    return WK_OK;
}

void wk_settings_changed(void) { epoch++; }

unsigned wk_settings_epoch(void) { return epoch; }
