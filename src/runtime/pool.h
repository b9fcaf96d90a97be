/* Memory for tensors and temporaries. Large freed blocks are kept for reuse, because fresh pages cost a fault
 * each; what is kept never raises the process's peak by much. */
#ifndef WK_RUNTIME_POOL_H
#define WK_RUNTIME_POOL_H

#include <stddef.h>

/* Uninitialised memory aligned to 64 bytes, also for 0 bytes; NULL if there is none. */
void *wk_pool_take(size_t bytes);
/* `bytes` is what was asked for. */
void wk_pool_give(void *block, size_t bytes);
/* Returns the kept blocks to the system. */
void wk_pool_trim(void);
/* Bytes taken and not given back. */
size_t wk_pool_bytes_in_use(void);
/* The most that this has been in the process. Of takes that coincide, one may be missed. */
size_t wk_pool_most_bytes_in_use(void);

#endif
