/* A check that the tests of several switches share. */
#ifndef WK_TESTS_SETTINGS_CHECK_H
#define WK_TESTS_SETTINGS_CHECK_H

#include "check.h"
#include "runtime/program.h"

static inline void check_mistyped_switch(const char *name) {
    wk_settings settings;
    wk_error error;
    char expected[sizeof error.message];
    snprintf(expected, sizeof expected, "%s: 'off' is neither 0 nor 1", name);
    setenv(name, "off", 1);
    CHECK(wk_settings_current(1, &settings, &error) == WK_BAD_ARGUMENT, "%s=off was taken", name);
    CHECK(strcmp(error.message, expected) == 0, "%s", error.message);
    unsetenv(name);
}

#endif
