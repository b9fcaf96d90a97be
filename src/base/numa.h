/* Machines whose memory is nearer to some cores than to others. Nodes are those on which the process may run,
 * numbered from 0. All of this only affects speed, so nothing reports a failure. */
#ifndef WK_BASE_NUMA_H
#define WK_BASE_NUMA_H

#include <stddef.h>

enum { WK_ANY_NODE = -1 };

int wk_numa_node_count(void);
/* How many nodes a team of so many threads is spread over: all of them, unless it is small beside one. */
int wk_numa_nodes_for(int threads);
/* The one that this thread runs on just now. */
int wk_numa_current_node(void);
/* Calls `body` with this thread kept on the node's cores. */
void wk_numa_run_on(int node, void (*body)(void *context), void *context);
/* Moves the whole pages of a block to the node, unless the first is there already. */
void wk_numa_move(void *block, size_t bytes, int node);

/* For tests: reads the nodes anew, from a folder that is laid out like /sys/devices/system/node. NULL goes
 * back to that. No other thread may be in this module. */
void wk_numa_read_nodes(const char *folder);

#endif
