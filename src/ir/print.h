/* The graph IR as text, a line a node. */
#ifndef WK_IR_PRINT_H
#define WK_IR_PRINT_H

#include "base/text.h"
#include "ir/graph.h"

void wk_print_graph(wk_text *text, const wk_graph *graph);
/* One node, without the end of its line. */
void wk_print_node(wk_text *text, const wk_graph *graph, wk_id id);
/* A map as "@offset+[strides]". */
void wk_print_map(wk_text *text, int rank, const wk_map *map);

/* The node's op, with its epilogue. */
void wk_print_op(wk_text *text, const wk_node *node);

#endif
