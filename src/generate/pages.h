/* One layer's keys and values, in pages of WK_PAGE_KEYS tokens. A layer grows by a page at a time, and rows
 * share the pages that they have in common, as beams do. After a failure, which false or NULL stands for, the
 * run on this thread holds the error. */
#ifndef WK_GENERATE_PAGES_H
#define WK_GENERATE_PAGES_H

#include "kernels/attention/paged.h"
#include "model/model.h"

/* All zero is an empty layer. The first tokens decide its format and its rows. */
typedef struct {
    wk_page_format format;
    char **pages; /* [page, row]; NULL for those that a sliding window has left behind */
    int64_t rows, length, capacity;
    int64_t window;     /* a token sees that many, with itself; 0 for all */
    int64_t first_seen; /* by the tokens that came last */
    int64_t first_held;
} wk_layer;

void wk_layer_clear(wk_layer *layer);
/* Whether the layer still has all that a token would see after the first `length`. */
bool wk_layer_can_return(const wk_layer *layer, int64_t length);
void wk_layer_truncate(wk_layer *layer, int64_t length);
/* Row i becomes what row `sources[i]` was. False, with no change and no error held, if memory ran out. */
bool wk_layer_reorder(wk_layer *layer, const int64_t *sources, int64_t rows);

/* The planes are dense arrays [rows, tokens, heads, width]: two, or with 8 bits four. */
bool wk_layer_append(wk_layer *layer, int64_t window, wk_object *const *planes, int count);
/* One such plane for the first `length` tokens, with zeros for those that the layer lacks. */
wk_object *wk_layer_read(const wk_layer *layer, int64_t plane, int64_t length);
/* The query and the result are as in kernels/attention/paged.h. The mask may be NULL. */
wk_object *wk_layer_attend(const wk_layer *layer, const wk_object *query, float scale, const wk_object *mask,
                           int threads);

#endif
