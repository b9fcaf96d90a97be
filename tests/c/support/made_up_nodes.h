/* Two NUMA nodes on any machine: the present core, and all cores. wk_numa_read_nodes(NULL) ends that. */
#ifndef WK_TESTS_MADE_UP_NODES_H
#define WK_TESTS_MADE_UP_NODES_H

#include "base/numa.h"
#include "check.h"
#include <sched.h>
#include <sys/stat.h>
#include <unistd.h>

static inline void make_up_nodes(void) {
    char folder[] = "/tmp/wick-nodes-XXXXXX", paths[2][2][64];
    CHECK(mkdtemp(folder), "no folder");
    for (int node = 0; node < 2; node++) {
        (void)snprintf(paths[node][0], sizeof paths[0][0], "%s/node%d", folder, node);
        (void)snprintf(paths[node][1], sizeof paths[0][0], "%s/node%d/cpulist", folder, node);
        mkdir(paths[node][0], S_IRWXU);
        FILE *file = fopen(paths[node][1], "w");
        CHECK(file && fprintf(file, node ? "0,%d-1023\n" : "%d\n", node ? 1 : sched_getcpu()) > 0 &&
                  fclose(file) == 0,
              "no file");
    }
    wk_numa_read_nodes(folder);
    for (int i = 4; i-- > 0;) (void)remove(paths[i / 2][i % 2]);
    rmdir(folder);
}

#endif
