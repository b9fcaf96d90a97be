/* The texts of the errors that `require` nodes raise. Those of lowering last as long as the process, so that
 * equal graphs have equal tags and share a program. A loaded model has its own, by its file's numbers. */
#ifndef WK_FUNCTION_FAULTS_H
#define WK_FUNCTION_FAULTS_H

#include "wick.h"
#include <stdbool.h>

/* A tag is a text's number, plus this many times a size. So a text serves every size. */
#define WK_FAULT_TEXTS ((int64_t)1 << 20)

typedef struct {
    const char *kind;    /* such as "IndexError" */
    const char *message; /* with "{}" for the element that was refused, and "{size}" for the size */
    bool is_real;        /* the element is a float */
} wk_fault_text;

/* The number of an equal text, or of a copy of this one; -1 when out of memory or of numbers. */
int64_t wk_fault_number(const wk_fault_text *text);

const wk_fault_text *wk_fault_text_of(int64_t tag);

/* Writes the message for a check that failed on the element `word`, and gives its kind. */
const char *wk_fault_describe(const wk_fault_text *text, int64_t tag, int64_t word, wk_error *error);

#endif
