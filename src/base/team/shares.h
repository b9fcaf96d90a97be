/* How finely kernels cut their work. */
#ifndef WK_BASE_TEAM_SHARES_H
#define WK_BASE_TEAM_SHARES_H

#include "base/numbers.h"

/* Up to this many threads, a kernel avoids repeating or exchanging work. With more, the longest share counts.
 */
enum { WK_FEW_THREADS = 4 };

/* How many tasks the work is worth, if `least` of it repays a hand-over. One hand-over serves all threads, so
 * tasks may then be smaller rather than leave threads idle. */
static inline int64_t wk_tasks_worth(int64_t work, int64_t least, int64_t threads) {
    const int64_t tasks = work / least;
    return tasks < 2 || tasks >= threads ? tasks : wk_min(threads, 8 * work / least);
}

#endif
