#include "ir/ops.h"
#include "jit/section.h"
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MOST_NAMED = 16 };

void wk_name_code(const void *code, size_t bytes, const wk_routine_source *source) {
    const char *topics = getenv("WICK_DEBUG");
    if (!topics || !strstr(topics, "perf")) return;
    char path[64];
    (void)snprintf(path, sizeof path, "/tmp/perf-%d.map", (int)getpid());
    int file = open(path, O_WRONLY | O_CREAT | O_APPEND | O_NOFOLLOW | O_CLOEXEC, 0600);
    if (file < 0) return;
    (void)dprintf(file, "%zx %zx wick::loop", (size_t)code, bytes);
    for (int i = 0, named = 0; i < source->statement_count && named < MOST_NAMED; i++) {
        wk_op op = (wk_op)source->statements[i].op;
        if (op != WK_OP_input && op != WK_OP_update && op < WK_OP_COUNT)
            named += dprintf(file, "_%s", wk_ops[op].name) > 0;
    }
    (void)dprintf(file, "\n");
    close(file);
}
