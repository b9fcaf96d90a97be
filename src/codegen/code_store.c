/* Chains depend on no shape, so a process meets few different ones, and their code is kept for good. */
#include "base/os.h"
#include "codegen/jit.h"
#include <string.h>

enum { CAPACITY = 1024 };

static struct {
    void *code;
    size_t count;
} entries[CAPACITY];
static int entry_count;

void *wk_intern_code(const uint8_t *bytes, size_t count) {
    void *code = NULL;
    wk_os_lock(WK_LOCK_CODE);
    for (int i = 0; !code && i < entry_count; i++)
        if (entries[i].count == count && memcmp(entries[i].code, bytes, count) == 0) code = entries[i].code;
    if (!code && entry_count < CAPACITY) {
        code = entries[entry_count].code = wk_os_map_code(bytes, count);
        entries[entry_count].count = count;
        entry_count += code != NULL;
    }
    wk_os_unlock(WK_LOCK_CODE);
    return code;
}
