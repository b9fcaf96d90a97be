/* For Linux's control groups, of both versions, where systemd and container runtimes mount them. */
#include "base/quota.h"
#include "base/numbers.h"
#include "base/os.h"
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { PATH_BYTES = 4096 };

static FILE *open_in(const char *folder, const char *name) {
    char path[PATH_BYTES];
    return snprintf(path, sizeof path, "%s/%s", folder, name) < PATH_BYTES ? fopen(path, "re") : NULL;
}

/* The file's first or second number; 0 for the word "max", or if there is no such file. */
static int64_t read_number(const char *folder, const char *name, bool second) {
    char text[64] = "", *rest;
    FILE *file = open_in(folder, name);
    if (!file) return 0;
    bool is_read = fgets(text, sizeof text, file);
    (void)fclose(file);
    int64_t first = is_read ? strtoll(text, &rest, 10) : 0;
    return second && is_read ? strtoll(rest, NULL, 10) : first;
}

static int64_t quota_in(const char *folder, bool is_unified) {
    int64_t time = read_number(folder, is_unified ? "cpu.max" : "cpu.cfs_quota_us", false);
    int64_t period = read_number(folder, is_unified ? "cpu.max" : "cpu.cfs_period_us", is_unified);
    return time > 0 && period > 0 ? (time - 1) / period + 1 : INT_MAX;
}

/* A container may be told its group's path on the host, and have that group mounted as the top. */
static int64_t quota_along(const char *root, bool is_unified, const char *group) {
    char folder[PATH_BYTES];
    const char *mount = is_unified ? "/sys/fs/cgroup" : "/sys/fs/cgroup/cpu";
    if (snprintf(folder, sizeof folder, "%s%s%s", root, mount, group) >= PATH_BYTES) return INT_MAX;
    int64_t least = quota_in(folder, is_unified);
    for (char *slash; (slash = strrchr(folder + strlen(root) + strlen(mount), '/'));) {
        *slash = 0;
        least = wk_min(least, quota_in(folder, is_unified));
    }
    return least;
}

static bool lists_cpu(const char *controllers) {
    for (const char *at = controllers; (at = strstr(at, "cpu")); at++)
        if ((at == controllers || at[-1] == ',') && (at[3] == ',' || !at[3])) return true;
    return false;
}

/* Each line is "number:controllers:path", with no controllers in version 2. */
int wk_cpu_quota(const char *root) {
    char line[PATH_BYTES];
    int64_t least = INT_MAX;
    FILE *file = open_in(root, "proc/self/cgroup");
    while (file && fgets(line, sizeof line, file)) {
        line[strcspn(line, "\n")] = 0;
        char *controllers = strchr(line, ':'), *group = controllers ? strchr(++controllers, ':') : NULL;
        if (!group) continue;
        *group++ = 0;
        if (!*controllers || lists_cpu(controllers))
            least = wk_min(least, quota_along(root, !*controllers, group));
    }
    if (file) (void)fclose(file);
    return (int)least;
}

int wk_default_thread_count(void) {
    static atomic_int quota;
    if (!quota) quota = wk_cpu_quota("");
    return (int)wk_min(wk_os_core_count(), quota);
}
