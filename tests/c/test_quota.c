/* CPU quotas, read from folders that are laid out like a container's /proc and /sys. */
#define _GNU_SOURCE /* NOLINT(bugprone-reserved-identifier) */
#include "base/os.h"
#include "base/quota.h"
#include "check.h"
#include <ftw.h>
#include <limits.h>
#include <sys/stat.h>

static void write_file(const char *root, const char *name, const char *text) {
    char path[256];
    (void)snprintf(path, sizeof path, "%s/%s", root, name);
    for (char *slash = path + strlen(root); (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = 0;
        mkdir(path, S_IRWXU);
    }
    FILE *file = fopen(path, "w");
    CHECK(file && fputs(text, file) >= 0 && fclose(file) == 0, "cannot write %s", path);
}

static int remove_entry(const char *path, const struct stat *facts, int kind, struct FTW *place) {
    (void)facts, (void)kind, (void)place;
    return remove(path);
}

/* `files` has pairs of a name under /sys/fs/cgroup and a text. */
static void check_quota(int expected, const char *groups, const char *const *files) {
    char root[] = "/tmp/wick-quota-XXXXXX", name[128];
    CHECK(mkdtemp(root), "no folder");
    write_file(root, "proc/self/cgroup", groups);
    for (; *files; files += 2) {
        (void)snprintf(name, sizeof name, "sys/fs/cgroup/%s", files[0]);
        write_file(root, name, files[1]);
    }
    int found = wk_cpu_quota(root);
    nftw(root, remove_entry, 8, FTW_DEPTH);
    CHECK(found == expected, "%d cores and not %d, in %s", found, expected, groups);
}

#define FILES(...) ((const char *const[]){__VA_ARGS__, NULL})

int main(void) {
    check_quota(INT_MAX, "0::/\n", FILES("cpu.max", "max 100000\n"));
    check_quota(4, "0::/\n", FILES("cpu.max", "400000 100000\n"));
    check_quota(3, "0::/\n", FILES("cpu.max", "250000 100000\n"));
    check_quota(1, "0::/\n", FILES("cpu.max", "1000 100000\n"));
    check_quota(2, "0::/pod/box\n",
                FILES("pod/cpu.max", "100000 50000\n", "pod/box/cpu.max", "800000 100000\n"));
    check_quota(6, "5:memory:/a\n4:cpu,cpuacct:/docker/unseen\n0::/\n",
                FILES("cpu/cpu.cfs_quota_us", "600000\n", "cpu/cpu.cfs_period_us", "100000\n"));
    check_quota(INT_MAX, "4:cpuacct,cpu:/\n",
                FILES("cpu/cpu.cfs_quota_us", "-1\n", "cpu/cpu.cfs_period_us", "100000\n"));
    check_quota(INT_MAX, "3:cpuset:/\n",
                FILES("cpu/cpu.cfs_quota_us", "1\n", "cpu/cpu.cfs_period_us", "1\n"));
    check_quota(INT_MAX, "nonsense\n0::/\n", FILES("cpu.max", ""));
    CHECK(wk_cpu_quota("/no/such/folder") == INT_MAX, "a quota from nowhere");
    CHECK(wk_default_thread_count() >= 1 && wk_default_thread_count() <= wk_os_core_count(),
          "too many threads");
    return 0;
}
