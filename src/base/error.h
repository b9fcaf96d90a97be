/* Reporting a failure to the caller. */
#ifndef WK_BASE_ERROR_H
#define WK_BASE_ERROR_H

#include "wick.h"

/* A run gave way to an interrupt, and changed no input. The C API never returns this. */
#define WK_INTERRUPTED ((wk_status)(WK_BAD_FILE + 1))

/* Fills `error`, which may be NULL, and returns `status`. */
wk_status wk_fail(wk_error *error, wk_status status, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* Returns from the calling function if `call` fails. */
#define WK_TRY(call)                                                                                         \
    do {                                                                                                     \
        wk_status status_ = (call);                                                                          \
        if (status_ != WK_OK) return status_;                                                                \
    } while (0)

#endif
