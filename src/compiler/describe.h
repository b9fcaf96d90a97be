/* A program's description, for profiles. */
#ifndef WK_COMPILER_DESCRIBE_H
#define WK_COMPILER_DESCRIBE_H

#include "runtime/step.h"

/* JSON, in the program's arena. "tasks" have a name, a source, flops, and the [value, bytes] that they read
 * and write. "steps" are [first task, last task, is a copy], packs apart. "buffers" are
 * [offset, bytes, first task, last task]. */
const char *wk_describe(wk_program *program, const wk_schedule *schedule);

#endif
