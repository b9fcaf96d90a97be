/* The typing rules of the graph IR. */
#ifndef WK_IR_INFER_H
#define WK_IR_INFER_H

#include "ir/graph.h"

/* Checks the node's operands, which are in `graph`, and its attributes; sets its dtype and shape. */
wk_status wk_infer(const wk_graph *graph, wk_node *node, wk_error *error);

wk_status wk_check_output(const wk_graph *graph, const wk_graph_output *output, wk_error *error);

/* Checks a whole graph, as a pass left it. */
wk_status wk_verify(const wk_graph *graph, wk_error *error);

#endif
