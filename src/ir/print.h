/* The graph IR as text, a line a node. ir/parse.h reads it back. */
#ifndef WK_IR_PRINT_H
#define WK_IR_PRINT_H

#include "base/text.h"
#include "ir/graph.h"

/* The text's words for the parts of an epilogue, the precisions, the promises, and a scatter's combinations.
 */
extern const char *const wk_epilogue_names[4], *const wk_precision_names[WK_PRECISION_COUNT],
                                                   *const wk_promise_names[3], *const wk_combination_names[5];

void wk_print_graph(wk_text *text, const wk_graph *graph);
/* One node, without the end of its line and the terms of its formula. */
void wk_print_node(wk_text *text, const wk_graph *graph, wk_id id);

/* The node's op, with its epilogue. */
void wk_print_op(wk_text *text, const wk_node *node);

#endif
