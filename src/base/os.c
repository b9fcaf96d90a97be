#define _GNU_SOURCE /* NOLINT(bugprone-reserved-identifier) */
#include "base/os.h"
#include "base/numbers.h"
#include <dlfcn.h>
#include <errno.h>
#include <execinfo.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <malloc.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static pthread_mutex_t locks[WK_LOCK_COUNT];
static int fork_depth;

int64_t wk_os_nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

int wk_os_core_count(void) {
    cpu_set_t cores;
    if (sched_getaffinity(0, sizeof cores, &cores) == 0) return CPU_COUNT(&cores);
    long online = sysconf(_SC_NPROCESSORS_ONLN);
    return online > 0 ? (int)online : 1;
}

size_t wk_os_page_size(void) { return (size_t)getpagesize(); }

void *wk_os_map(size_t bytes) {
    void *pages = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) return NULL;
    madvise(pages, bytes - wk_os_page_size(), MADV_HUGEPAGE);
    return pages;
}

void wk_os_prefer_huge_pages(void *block, size_t bytes) {
    const uintptr_t huge = (uintptr_t)2 << 20;
    uintptr_t start = ((uintptr_t)block + huge - 1) / huge * huge,
              end = ((uintptr_t)block + bytes) / huge * huge;
    if (start < end) madvise((void *)start, end - start, MADV_HUGEPAGE);
}

void wk_os_unmap(void *pages, size_t bytes) { munmap(pages, bytes); }

int wk_os_map_file(const char *path, const void **pages, size_t *bytes) {
    /* Opening a pipe would wait for its writer. */
    int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (file < 0) return errno;
    struct stat facts;
    int code = fstat(file, &facts) != 0 ? errno
               : S_ISDIR(facts.st_mode) ? EISDIR
               : S_ISREG(facts.st_mode) ? 0
                                        : ENODEV;
    *bytes = code ? 0 : (size_t)facts.st_size;
    *pages = *bytes ? mmap(NULL, *bytes, PROT_READ, MAP_PRIVATE, file, 0) : NULL;
    if (*pages == MAP_FAILED) code = errno;
    close(file);
    return code;
}

void wk_os_drop_file_pages(const void *start, size_t bytes) {
    size_t page = wk_os_page_size(), skipped = -(uintptr_t)start % page;
    if (bytes >= skipped + page)
        madvise((char *)start + skipped, (bytes - skipped) / page * page, MADV_DONTNEED);
}

void wk_os_trim_heap(void) {
#ifdef __GLIBC__
    malloc_trim(0);
#endif
}

void *wk_os_map_code(const void *code, size_t bytes) {
    char *pages = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) return NULL;
    memcpy(pages, code, bytes);
    __builtin___clear_cache(pages, pages + bytes);
    if (mprotect(pages, bytes, PROT_READ | PROT_EXEC) == 0) return pages;
    munmap(pages, bytes);
    return NULL;
}

bool wk_os_start_thread(void *(*main)(void *), void *argument) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    bool started = pthread_create(&thread, NULL, main, argument) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (started) pthread_detach(thread);
    return started;
}

void wk_os_yield(void) { sched_yield(); }

void wk_os_wait(atomic_uint *word, unsigned value) {
    syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, value, NULL, NULL, 0);
}

void wk_os_wake_all(atomic_uint *word) {
    syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

void wk_os_lock(wk_lock lock) { pthread_mutex_lock(&locks[lock]); }
void wk_os_unlock(wk_lock lock) { pthread_mutex_unlock(&locks[lock]); }

static void lock_all(void) {
    for (int i = 0; i < WK_LOCK_COUNT; i++) pthread_mutex_lock(&locks[i]);
}

static void unlock_all(void) {
    for (int i = 0; i < WK_LOCK_COUNT; i++) pthread_mutex_unlock(&locks[i]);
}

static void enter_child(void) {
    fork_depth++;
    unlock_all();
}

/* The ninth field of /proc/self/stat holds the kernel's flags. The second is a name, which may hold anything.
 */
static bool was_forked_without_exec(void) {
    enum { FORKED_WITHOUT_EXEC = 0x40 };
    char text[256] = {0};
    FILE *file = fopen("/proc/self/stat", "re");
    if (!file) return false;
    const char *field = fread(text, 1, sizeof text - 1, file) ? strrchr(text, ')') : NULL;
    fclose(file);
    for (int number = 2; field && number < 9; number++) field = strchr(field + 1, ' ');
    return field && strtoul(field, NULL, 10) & FORKED_WITHOUT_EXEC;
}

__attribute__((constructor)) static void set_up(void) {
    fork_depth = was_forked_without_exec();
    for (int i = 0; i < WK_LOCK_COUNT; i++) pthread_mutex_init(&locks[i], NULL);
    pthread_atfork(lock_all, unlock_all, enter_child);
}

int wk_os_fork_depth(void) { return fork_depth; }

wk_openmp_parallel *wk_os_openmp(void) {
#ifdef __SANITIZE_THREAD__
    return NULL; /* ThreadSanitizer cannot see libgomp's synchronisation. */
#else
    static _Atomic(wk_openmp_parallel *) found;
    if (fork_depth > 0) return NULL; /* libgomp would wait for threads that the child doesn't have. */
    if (!found) found = (wk_openmp_parallel *)dlsym(RTLD_DEFAULT, "GOMP_parallel");
    return found;
#endif
}

uint64_t wk_os_hash_callers(void) {
    void *callers[6];
    uint64_t hash = 0;
    for (int left = backtrace(callers, WK_COUNT_OF(callers)); left-- > 0;)
        hash = wk_hash(hash, (uintptr_t)callers[left]);
    return hash;
}

bool wk_os_reports_bfloat16(void) {
#if defined(__aarch64__) && defined(HWCAP2_BF16)
    return getauxval(AT_HWCAP2) & HWCAP2_BF16;
#else
    return false;
#endif
}

bool wk_os_reports_byte_dot(void) {
#if defined(__aarch64__) && defined(HWCAP_ASIMDDP)
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
    return false;
#endif
}

bool wk_os_reports_byte_matrix(void) {
#if defined(__aarch64__) && defined(HWCAP2_I8MM)
    return getauxval(AT_HWCAP2) & HWCAP2_I8MM;
#else
    return false;
#endif
}

bool wk_os_permits_amx(void) {
#if defined(__x86_64__)
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 }; /* Headers before Linux 5.16 lack them. */
    return syscall(SYS_arch_prctl, (long)REQUEST_PERMISSION, (long)TILE_DATA) == 0;
#else
    return false;
#endif
}

int64_t wk_os_level2_bytes(void) {
#ifdef _SC_LEVEL2_CACHE_SIZE
    return sysconf(_SC_LEVEL2_CACHE_SIZE);
#else
    return 0;
#endif
}
