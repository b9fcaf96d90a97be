#include "base/error.h"
#include "spmd/spmd.h"
#include <stdlib.h>

wk_status wk_device_count(int *count, wk_error *error) {
    *count = 1;
    for (const char *const *name = (const char *const[]){"WICK_NUM_DEVICES", "CPU_NUM_DEVICES", NULL}; *name;
         name++) {
        const char *text = getenv(*name);
        if (!text || !*text) continue;
        char *end;
        long number = strtol(text, &end, 10);
        if (*end || number < 1 || number > WK_MAX_DEVICES)
            return wk_fail(error, WK_BAD_ARGUMENT, "%s must be a number from 1 to %d, not '%s'", *name,
                           WK_MAX_DEVICES, text);
        *count = (int)number;
        break;
    }
    return WK_OK;
}
