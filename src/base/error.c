#include "base/error.h"
#include <stdarg.h>
#include <stdio.h>

wk_status wk_fail(wk_error *error, wk_status status, const char *format, ...) {
    if (!error) return status;
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
    error->status = status;
    return status;
}
