/* Reads back the text of ir/print.h. A line is a node, a term of the formula of the node above, or an output:
 *
 *     %0: f32[2,3] = input @[3,1]
 *     %1: f32[2,1] = sum %0 over [1]
 *     output %1 @[1,1]
 *
 * Text that is written by hand may be shorter. A name is any word, and means its latest definition. A type
 * that follows from the operands may be left out, and so may a map that is row-major, other than a write's.
 * A comment runs from # to the end of its line. */
#ifndef WK_IR_PARSE_H
#define WK_IR_PARSE_H

#include "ir/graph.h"

/* Fills an empty graph. The error names the line. */
wk_status wk_parse_graph(const char *text, wk_graph *graph, wk_error *error);

#endif
