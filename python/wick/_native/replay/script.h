/* What the files behind wick.replay share. Every function needs the GIL. */
#ifndef WK_NATIVE_REPLAY_SCRIPT_H
#define WK_NATIVE_REPLAY_SCRIPT_H

#include "../device.h"
#include "replay/replay.h"

/* The words of a script, with the meanings that script.def gives them. */
enum {
#define WORD(name) WK_SCRIPT_##name,
#include "script.def"
#undef WORD
};

/* One run of a script. */
typedef struct {
    const int64_t *next;
    PyObject *const *constants;
    PyObject **registers;  /* references, or NULL */
    wk_address *addresses; /* by register */
} wk_script_run;

/* Takes the next word, which is a register or ~constant, and gives a borrowed reference. */
static inline PyObject *wk_script_operand(wk_script_run *run) {
    int64_t word = *run->next++;
    return word < 0 ? run->constants[~word] : run->registers[word];
}

/* patterns.c */

/* Takes the next pattern. NULL stands for what is absent. False may come with an exception. */
bool wk_pattern_matches(wk_script_run *run, PyObject *object);
/* The value that a CPU tensor of one float gets if 1 is added that many times. False with an exception. */
bool wk_count_on(PyObject *tensor, int64_t additions, bool stores, double *value);
extern PyMethodDef wk_py_pattern_functions[];

/* tape.c */

/* The plan in a capsule; NULL with an exception for any other object. */
const wk_plan *wk_py_plan(PyObject *capsule);
int wk_py_add_tape(PyObject *module);

#endif
