/* Writing one device's share of a node's work. */
#ifndef WK_SPMD_LOCALIZE_H
#define WK_SPMD_LOCALIZE_H

#include "spmd/partitioner/exchange.h"
#include "spmd/partitioner/rules.h"

/* `operands` are the local values, split as `choice` says. The result is partial only where it is to be
 * summed. A `constant` or `undefined` node takes whatever split the choice gives its result. */
wk_part wk_localize(const wk_local *local, const wk_graph *graph, wk_id id, const wk_choice *choice,
                    const wk_id *operands);

#endif
