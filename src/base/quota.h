/* How many threads the process can keep busy. A container may see all of its host's cores and be allowed only
 * the time of a few; with more threads than that, all of them are stopped for the rest of each period. */
#ifndef WK_BASE_QUOTA_H
#define WK_BASE_QUOTA_H

/* The cores of the affinity mask, or the quota if that is less. */
int wk_default_thread_count(void);

/* The least CPU quota of the process's control group and its ancestors, in cores and rounded up; INT_MAX if
 * there is none. `root` comes before /proc and /sys, and is "" outside tests. */
int wk_cpu_quota(const char *root);

#endif
