/* What a program's last run found in the store. With the same weights the next finds the same, unless the
 * store has dropped a value. A run leaves the store's entries cold, so looking again would cost each of them
 * several waits for memory. */
#ifndef WK_RUNTIME_LOOKUPS_H
#define WK_RUNTIME_LOOKUPS_H

#include "runtime/store.h"

typedef struct {
    bool are_valid; /* its user sets this, if all that it has found lasts as long as the inputs' handles */
    uint64_t drops;
    wk_argument inputs[]; /* followed by its user's bytes */
} wk_lookups;

/* Takes what lies in `*kept`, which starts as NULL and ends with wk_free, and gives it these inputs. It is
 * new while another thread has that. NULL if there is no memory. */
wk_lookups *wk_lookups_take(void **kept, const wk_argument *inputs, int count, size_t further_bytes);
void wk_lookups_keep(void **kept, wk_lookups *lookups);

#endif
