/* Attention over keys and values that lie in pages, as a decoder's cache keeps them. The bits do not depend
 * on the threads. */
#ifndef WK_KERNELS_ATTENTION_PAGED_H
#define WK_KERNELS_ATTENTION_PAGED_H

#include "kernels/attention/attention.h"

enum { WK_PAGE_KEYS = 64 };

/* What a page has for each head: keys as [depth, WK_PAGE_KEYS], values as [WK_PAGE_KEYS, value depth], and
 * with 8 bits a float32 scale for each key and for each value. */
enum { WK_KEYS, WK_VALUES, WK_KEY_SCALES, WK_VALUE_SCALES, WK_PLANES };

/* A page starts on a cache line, and one more line may be read after its end. */
typedef struct {
    wk_dtype dtype; /* f32, f16, bf16 or i8 */
    int64_t heads, widths[WK_PLANES];
    size_t offsets[WK_PLANES], head_bytes;
} wk_page_format;

typedef struct {
    const wk_page_format *format;
    char *const *pages; /* [page, batch] */
    int64_t batch, heads, queries;
    int64_t first_key, keys; /* no query sees a key outside these bounds */
    float scale;
    wk_mask_kind mask_kind;  /* where a showing mask is false, the weight is zero */
    int64_t mask_strides[3]; /* over batch, head and query; rows are dense */
    const void *mask;
    const float *query; /* [batch, queries, heads, depth] */
    float *output;      /* [batch, queries, heads, value depth]; zeros for a query that sees no key */
} wk_paged_attention;

typedef struct {
    wk_scratch (*scratch)(const wk_paged_attention *problem);
    void (*run)(const wk_paged_attention *problem, const wk_workspace *workspace);
} wk_paged_attention_kernel;

WK_DECLARE_PER_ISA(wk_paged_attention_kernel, wk_attention_paged)

#endif
