/* For measuring how well work would spread over more cores than there are. */
#ifndef WK_BASE_TEAM_REHEARSAL_H
#define WK_BASE_TEAM_REHEARSAL_H

#include <stdbool.h>
#include <stdint.h>

/* Each job or stage adds the team's clock, its tasks, and its place from 1 among stages, or 0. Then each
 * share adds its tasks, how long it took, the bytes that it streamed, and the three fields of each of its
 * waits. Numbers without room are only counted. */
typedef struct {
    int64_t *times;
    int64_t count, capacity;
} wk_rehearsal;

/* Until it is called with NULL, this thread's teams are the thread alone, which takes each share in turn. */
void wk_rehearse(wk_rehearsal *rehearsal);
/* This thread's clock, which stands still during a rehearsed job. */
int64_t wk_team_nanoseconds(void);

/* By how much a real job with one task for each thread outlasts a task. Each task reads a cache line that the
 * leader has just written, and one that another worker has. If the jobs are `stages`, each waits for
 * all of the one before, and the leader writes nothing. */
int64_t wk_measure_hand_over(int threads, bool stages);

#endif
