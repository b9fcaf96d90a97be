/* All that is specific to an operating system; os.c implements it for Linux. */
#ifndef WK_BASE_OS_H
#define WK_BASE_OS_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

int64_t wk_os_nanoseconds(void);
int wk_os_core_count(void);

size_t wk_os_page_size(void);
/* Fresh pages, or NULL. They are huge where the system grants that, but for the last, which may hold a note
 * about the others. */
void *wk_os_map(size_t bytes);
/* Asks for huge pages under memory that is about to be filled: one fault then does the work of hundreds. */
void wk_os_prefer_huge_pages(void *block, size_t bytes);
void wk_os_unmap(void *pages, size_t bytes);
/* Maps a whole file for reading; an empty one gives NULL. Returns 0, or the reason as an errno. */
int wk_os_map_file(const char *path, const void **pages, size_t *bytes);
/* The pages inside this part of a mapped file leave the process's memory, until they are read again. */
void wk_os_drop_file_pages(const void *start, size_t bytes);
/* So do the free pages of the C library's heap. It takes time in proportion to that heap. */
void wk_os_trim_heap(void);

/* An executable copy of machine code, in pages that are never writable and executable at once; or NULL. */
void *wk_os_map_code(const void *code, size_t bytes);

/* Starts a detached thread that takes no signals. */
bool wk_os_start_thread(void *(*main)(void *), void *argument);
void wk_os_yield(void);
/* Sleeps while *word holds `value`; may return early. */
void wk_os_wait(atomic_uint *word, unsigned value);
void wk_os_wake_all(atomic_uint *word);

/* The library's locks on global state. They are held briefly, taken in this order, and are free after a fork.
 */
typedef enum {
    WK_LOCK_PROGRAMS,
    WK_LOCK_STORE,
    WK_LOCK_POOL,
    WK_LOCK_TEAMS,
    WK_LOCK_CODE,
    WK_LOCK_SHARDINGS,
    WK_LOCK_COUNT
} wk_lock;
void wk_os_lock(wk_lock lock);
void wk_os_unlock(wk_lock lock);

/* How many forks lie between this process and the start of its program. All before the library was loaded
 * count as one. */
int wk_os_fork_depth(void);

/* GOMP_parallel, if the host has loaded an OpenMP runtime that can still be used; else NULL. */
typedef void wk_openmp_parallel(void (*body)(void *), void *context, unsigned threads, unsigned flags);
wk_openmp_parallel *wk_os_openmp(void);

/* A hash of the return addresses of the innermost few calls. */
uint64_t wk_os_hash_callers(void);

/* Whether the system says that this ARM processor has the BF16 extension. */
bool wk_os_reports_bfloat16(void);
bool wk_os_reports_byte_dot(void);
bool wk_os_reports_byte_matrix(void);
/* Asks that all of the process's threads may use AMX's tiles. Those make a signal's frame 8 KiB larger: Linux
 * refuses if a thread has an alternate signal stack too small for that, and afterwards refuses such stacks.
 */
bool wk_os_permits_amx(void);
/* Not positive if it is unknown. */
int64_t wk_os_level2_bytes(void);

#endif
