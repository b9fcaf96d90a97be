/* Puts each block that a test allocates right against a page that nothing may touch, so that any kernel or
 * loop that reads or writes past an array crashes its test. That covers masked loads and generated code,
 * which no sanitizer sees. Two blocks in three end at their guard; the third starts at it. */
#ifndef WK_TESTS_GUARD_PAGES_H
#define WK_TESTS_GUARD_PAGES_H

#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

/* A block's pages lie between two guards, and the page before those holds the length of them all. */
static inline void *guarded_block(size_t bytes, int at_start) {
    size_t page = (size_t)getpagesize(), inner = (bytes + page - 1) / page * page, whole = inner + 3 * page;
    char *pages = mmap(NULL, whole, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED || mprotect(pages + page, page, PROT_NONE) ||
        mprotect(pages + whole - page, page, PROT_NONE))
        abort();
    *(size_t *)pages = whole;
    return pages + 2 * page + (at_start ? 0 : inner - bytes);
}

static inline void *guarded_malloc(size_t bytes) {
    static _Atomic uint64_t count;
    return guarded_block(bytes, (++count * 0x9e3779b97f4a7c15u >> 32) % 3 == 0);
}

static inline void guarded_free(void *block) {
    size_t page = (size_t)getpagesize();
    if (!block) return;
    char *pages = (char *)block - (uintptr_t)block % page - 2 * page;
    munmap(pages, *(size_t *)pages);
}

/* AddressSanitizer watches both ends of its own blocks, and finds leaks. */
#if !defined(__SANITIZE_ADDRESS__) && !defined(WK_WITHOUT_GUARD_PAGES)
#define malloc(bytes) guarded_malloc(bytes)
#define calloc(count, size) guarded_malloc((size_t)(count) * (size))
#define aligned_alloc(alignment, bytes) guarded_malloc(bytes)
#define free(block) guarded_free(block)
#endif

#endif
