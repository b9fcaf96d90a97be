/* The part of a graph that depends on frozen inputs alone. It runs only for the values that the store lacks.
 */
#ifndef WK_COMPILER_PRELUDE_H
#define WK_COMPILER_PRELUDE_H

#include "runtime/step.h"

/* Has the program take its last inputs, which wk_fold_frozen added, from the store. They leave its signature.
 * The escapes of both its arena and `arena` are set. */
void wk_attach_prelude(wk_program *program, const wk_graph *prelude, const wk_settings *settings,
                       wk_arena *arena);

#endif
