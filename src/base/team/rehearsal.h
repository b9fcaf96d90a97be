/* For measuring how well work would spread over more cores than there are. */
#ifndef WK_BASE_TEAM_REHEARSAL_H
#define WK_BASE_TEAM_REHEARSAL_H

#include <stdint.h>

/* Each job adds the team's clock, and then how long each worker's share took. Times without room are only
 * counted. */
typedef struct {
    int64_t *times;
    int64_t count, capacity;
} wk_rehearsal;

/* Until it is called with NULL, this thread's teams are the thread alone, which takes each share in turn. */
void wk_rehearse(wk_rehearsal *rehearsal);
/* This thread's clock, which stands still during a rehearsed job. */
int64_t wk_team_nanoseconds(void);

/* By how much a real job with one task for each thread outlasts a task. Each task reads a cache line that the
 * leader has just written, and one that another worker has. */
int64_t wk_measure_hand_over(int threads);

#endif
