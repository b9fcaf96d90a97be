/* From a schedule to a program's steps. The escapes of all arenas are set. */
#ifndef WK_COMPILER_ASSEMBLE_H
#define WK_COMPILER_ASSEMBLE_H

#include "runtime/step.h"

/* Gives the program its signature and steps. */
void wk_assemble(wk_program *program, const wk_schedule *schedule, bool reuses_memory, wk_arena *arena);

/* These two plan into the program's arena, and note whether it needs its threads. */
wk_work wk_prepare_loop(wk_program *program, const wk_loop *loop);
/* The addresses are those of the group's loops, one after the other. */
wk_work wk_prepare_row_tiles(wk_program *program, const wk_schedule *schedule, const wk_task_group *group,
                             wk_arena *arena);

#endif
