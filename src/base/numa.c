/* For Linux. */
#define _GNU_SOURCE /* NOLINT(bugprone-reserved-identifier) */
#include "base/numa.h"
#include "base/os.h"
#include <linux/mempolicy.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { MOST_NODES = 64, FEWEST_PAGES_TO_MOVE = 16 };

static struct {
    int number; /* the system's */
    cpu_set_t cores;
} nodes[MOST_NODES];
static int node_count;

/* Reads a list such as "0-3,8-11". */
static void read_cores(const char *path, cpu_set_t *cores) {
    char list[1024] = "";
    CPU_ZERO(cores);
    FILE *file = fopen(path, "re");
    if (!file) return;
    char *at = fgets(list, sizeof list, file);
    (void)fclose(file);
    while (at && *at >= '0' && *at <= '9') {
        long first = strtol(at, &at, 10), last = *at == '-' ? strtol(at + 1, &at, 10) : first;
        for (long core = first; core <= last && core < CPU_SETSIZE; core++) CPU_SET(core, cores);
        at += *at == ',';
    }
}

static void read_nodes(const char *folder) {
    cpu_set_t allowed;
    node_count = 0;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
    for (int number = 0; number < MOST_NODES; number++) {
        char path[512];
        cpu_set_t *cores = &nodes[node_count].cores;
        (void)snprintf(path, sizeof path, "%s/node%d/cpulist", folder ? folder : "/sys/devices/system/node",
                       number);
        read_cores(path, cores);
        CPU_AND(cores, cores, &allowed);
        if (CPU_COUNT(cores)) nodes[node_count++].number = number;
    }
}

static void read_own_nodes(void) { read_nodes(NULL); }

int wk_numa_node_count(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_own_nodes);
    return node_count ? node_count : 1;
}

/* Half of a node's cores may be the second threads of the others. */
int wk_numa_nodes_for(int threads) {
    const int count = wk_numa_node_count();
    return count > 1 && threads >= count && 2 * threads > CPU_COUNT(&nodes[0].cores) ? count : 1;
}

int wk_numa_current_node(void) {
    const int core = sched_getcpu();
    for (int node = 0; core >= 0 && core < CPU_SETSIZE && node < wk_numa_node_count(); node++)
        if (CPU_ISSET(core, &nodes[node].cores)) return node;
    return 0;
}

void wk_numa_read_nodes(const char *folder) {
    wk_numa_node_count();
    read_nodes(folder);
}

/* The thread may be the host's, so it gets its own cores back. */
void wk_numa_run_on(int node, void (*body)(void *context), void *context) {
    cpu_set_t before;
    bool is_bound = node != WK_ANY_NODE && sched_getaffinity(0, sizeof before, &before) == 0 &&
                    sched_setaffinity(0, sizeof before, &nodes[node].cores) == 0;
    body(context);
    if (is_bound) sched_setaffinity(0, sizeof before, &before);
}

void wk_numa_move(void *block, size_t bytes, int node) {
    uintptr_t page = wk_os_page_size();
    uintptr_t start = ((uintptr_t)block + page - 1) / page * page,
              end = ((uintptr_t)block + bytes) / page * page;
    int current;
    if (end < start + FEWEST_PAGES_TO_MOVE * page ||
        syscall(SYS_get_mempolicy, &current, NULL, 0, start, MPOL_F_NODE | MPOL_F_ADDR) != 0 ||
        current == nodes[node].number)
        return;
    unsigned long mask = 1ul << nodes[node].number;
    syscall(SYS_mbind, start, end - start, MPOL_PREFERRED, &mask, MOST_NODES + 1, MPOL_MF_MOVE);
}
