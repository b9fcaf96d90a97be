#include "generate/pages.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "kernels/lines.h"
#include "model/host.h"
#include "runtime/pool.h"
#include <string.h>

/* A line before each page counts the rows that have it. */
static int64_t *references_of(char *page) { return (int64_t *)(page - WK_LINE_BYTES); }

static size_t page_bytes(const wk_layer *layer) {
    return (size_t)layer->format.heads * layer->format.head_bytes + 2 * WK_LINE_BYTES;
}

static void drop(const wk_layer *layer, char **page) {
    if (*page && --*references_of(*page) == 0) wk_pool_give(references_of(*page), page_bytes(layer));
    *page = NULL;
}

static int64_t pages_for(int64_t length) { return wk_ceil_div(length, WK_PAGE_KEYS); }

static void drop_pages(const wk_layer *layer, int64_t first, int64_t end) {
    for (int64_t i = first * layer->rows; i < end * layer->rows; i++) drop(layer, &layer->pages[i]);
}

void wk_layer_clear(wk_layer *layer) {
    drop_pages(layer, 0, layer->capacity);
    wk_free((void *)layer->pages);
    *layer = (wk_layer){0};
}

static int64_t first_seen_after(const wk_layer *layer, int64_t length) {
    return layer->window ? wk_max(0, length - layer->window + 1) : 0;
}

bool wk_layer_can_return(const wk_layer *layer, int64_t length) {
    return first_seen_after(layer, length) >= layer->first_held;
}

void wk_layer_truncate(wk_layer *layer, int64_t length) {
    if (length >= layer->length) return;
    drop_pages(layer, pages_for(length), layer->capacity);
    layer->length = length;
    layer->first_seen = wk_min(layer->first_seen, first_seen_after(layer, length));
}

bool wk_layer_reorder(wk_layer *layer, const int64_t *sources, int64_t rows) {
    if (!layer->pages) return true;
    char **pages = (char **)wk_alloc_array((size_t)(layer->capacity * rows), sizeof *pages);
    if (!pages) return false;
    for (int64_t i = 0; i < layer->capacity * rows; i++)
        if ((pages[i] = layer->pages[i / rows * layer->rows + sources[i % rows]])) ++*references_of(pages[i]);
    drop_pages(layer, 0, layer->capacity);
    wk_free((void *)layer->pages);
    layer->pages = pages;
    layer->rows = rows;
    return true;
}

/* Writing and reading */

static wk_dtype dtype_of(const wk_page_format *format, int64_t plane) {
    return plane < WK_KEY_SCALES ? format->dtype : WK_F32;
}

static bool is_dense(const wk_object *array, wk_dtype dtype, wk_shape shape) {
    return wk_is_dense_array(array) && array->dtype == dtype && wk_shape_equal(&array->shape, &shape) &&
           wk_array_bytes(array);
}

static bool fit(wk_layer *layer, wk_object *const *planes, int count) {
    if (count < WK_KEY_SCALES || planes[WK_KEYS]->kind != WK_AN_ARRAY) return false;
    const int64_t *sizes = planes[WK_KEYS]->shape.sizes;
    wk_page_format format = {planes[WK_KEYS]->dtype, .heads = sizes[2]};
    bool is_float = wk_dtype_is_float(format.dtype) && format.dtype != WK_F64;
    if (format.dtype == WK_I8 ? count != WK_PLANES : !is_float || count != WK_KEY_SCALES) return false;
    for (int i = 0; i < count; i++) {
        format.widths[i] = i < WK_KEY_SCALES ? planes[i]->shape.sizes[3] : 1;
        if (!is_dense(planes[i], dtype_of(&format, i),
                      (wk_shape){4, {sizes[0], sizes[1], sizes[2], format.widths[i]}}))
            return false;
        format.offsets[i] = format.head_bytes;
        format.head_bytes += (size_t)(WK_PAGE_KEYS * format.widths[i] * wk_dtype_size(planes[i]->dtype));
    }
    if (!layer->pages) layer->format = format, layer->rows = sizes[0];
    return layer->rows == sizes[0] && layer->format.dtype == format.dtype &&
           layer->format.heads == format.heads &&
           memcmp(layer->format.widths, format.widths, sizeof format.widths) == 0;
}

/* Gives each row pages of its own for the tokens up to `end`. */
static bool make_room(wk_layer *layer, int64_t end) {
    if (pages_for(end) > layer->capacity) {
        size_t row_bytes = sizeof *layer->pages * (size_t)layer->rows;
        int64_t capacity = 2 * pages_for(end);
        char *table = wk_resize((void *)layer->pages, row_bytes * (size_t)capacity);
        if (!table) return false;
        memset(table + row_bytes * (size_t)layer->capacity, 0,
               row_bytes * (size_t)(capacity - layer->capacity));
        layer->pages = (char **)table;
        layer->capacity = capacity;
    }
    for (int64_t i = layer->length / WK_PAGE_KEYS * layer->rows; i < pages_for(end) * layer->rows; i++) {
        char *old = layer->pages[i];
        if (old && *references_of(old) == 1) continue;
        char *block = wk_pool_take(page_bytes(layer));
        if (!block) return false;
        if (old)
            memcpy(block, references_of(old), page_bytes(layer));
        else
            memset(block, 0, page_bytes(layer));
        drop(layer, &layer->pages[i]);
        layer->pages[i] = block + WK_LINE_BYTES;
        *references_of(layer->pages[i]) = 1;
    }
    return true;
}

static inline void move_elements(char *to, size_t to_step, const char *from, size_t from_step, size_t size,
                                 int64_t count) {
    for (int64_t i = 0; i < count; i++, to += to_step, from += from_step) memcpy(to, from, size);
}

/* Between one head's part of a token, and its place in a page. */
static void move_token(char *page, char *token, size_t size, int64_t width, bool is_key, bool writes) {
    char *to = writes ? page : token, *from = writes ? token : page;
    size_t to_step = writes ? WK_PAGE_KEYS * size : size, from_step = writes ? size : WK_PAGE_KEYS * size;
    if (!is_key)
        memcpy(to, from, size * (size_t)width);
    else if (size == 4) /* With a constant size, each copy is one instruction. */
        move_elements(to, to_step, from, from_step, 4, width);
    else if (size == 2)
        move_elements(to, to_step, from, from_step, 2, width);
    else
        move_elements(to, to_step, from, from_step, 1, width);
}

/* The array's first token is the layer's token `origin`. */
static void move_plane(const wk_layer *layer, int64_t plane, const wk_object *array, int64_t origin,
                       int64_t first, int64_t end, bool writes) {
    const wk_page_format *format = &layer->format;
    size_t size = (size_t)wk_dtype_size(array->dtype), token_bytes = size * (size_t)format->widths[plane];
    for (int64_t row = 0; row < layer->rows; row++)
        for (int64_t head = 0; head < format->heads; head++)
            for (int64_t key = first; key < end; key++) {
                char *page = layer->pages[key / WK_PAGE_KEYS * layer->rows + row] +
                             (size_t)head * format->head_bytes + format->offsets[plane] +
                             (size_t)(key % WK_PAGE_KEYS) * (plane == WK_KEYS ? size : token_bytes);
                int64_t token = (row * array->shape.sizes[1] + key - origin) * format->heads + head;
                move_token(page, (char *)array->data + (size_t)token * token_bytes, size,
                           format->widths[plane], plane == WK_KEYS, writes);
            }
}

bool wk_layer_append(wk_layer *layer, int64_t window, wk_object *const *planes, int count) {
    if (window < 0 || (layer->pages && window != layer->window) || !fit(layer, planes, count))
        return wk_host_refuse("keys and values do not fit their cache");
    int64_t end = layer->length + planes[WK_KEYS]->shape.sizes[1];
    layer->window = window;
    layer->first_seen = first_seen_after(layer, layer->length);
    /* One more page stays, for a return to before tokens that were only proposed. */
    int64_t first_page = layer->first_seen / WK_PAGE_KEYS - 1;
    drop_pages(layer, layer->first_held / WK_PAGE_KEYS, first_page);
    layer->first_held = wk_max(layer->first_held, first_page * WK_PAGE_KEYS);
    if (!make_room(layer, end)) return wk_host_no_memory();
    for (int i = 0; i < count; i++) move_plane(layer, i, planes[i], layer->length, layer->length, end, true);
    layer->length = end;
    return true;
}

wk_object *wk_layer_read(const wk_layer *layer, int64_t plane, int64_t length) {
    const wk_page_format *format = &layer->format;
    int64_t count;
    if (plane < 0 || plane >= WK_PLANES || !format->widths[plane] || length < 0 ||
        __builtin_mul_overflow(length, layer->rows * format->heads * format->widths[plane], &count) ||
        count >> 48)
        return wk_host_refuse("a cache lacks what is read"), NULL;
    wk_object form =
        wk_dense_array(dtype_of(format, plane),
                       &(wk_shape){4, {layer->rows, length, format->heads, format->widths[plane]}}, NULL);
    wk_object *array = wk_new_array(form, wk_array_bytes(&form));
    if (!array) return NULL;
    memset(array->data, 0, array->pool_bytes);
    move_plane(layer, plane, array, 0, layer->first_held, wk_min(length, layer->length), false);
    return array;
}

/* Attention */

static bool read_mask(const wk_object *mask, wk_paged_attention *problem) {
    const int64_t sizes[] = {problem->batch, problem->heads, problem->queries};
    if (!wk_is_dense_array(mask) || mask->shape.rank != 4 || mask->shape.sizes[3] < problem->keys ||
        (mask->dtype != WK_BOOL && mask->dtype != WK_F32))
        return false;
    problem->mask = mask->data;
    problem->mask_kind = mask->dtype == WK_BOOL ? WK_SHOWING_MASK : WK_ADDED_MASK;
    for (int axis = 0; axis < 3; axis++) {
        if (mask->shape.sizes[axis] == 1) continue;
        if (mask->shape.sizes[axis] != sizes[axis]) return false;
        problem->mask_strides[axis] = mask->layout.strides[axis];
    }
    return true;
}

typedef struct {
    const wk_paged_attention *problem;
    wk_workspace workspace;
} attention_job;

static void run_job(wk_team *team, void *context) {
    attention_job *job = context;
    job->workspace.team = team;
    wk_attention_paged(job->workspace.target.isa)->run(job->problem, &job->workspace);
}

static bool run_attention(const wk_paged_attention *problem, int threads) {
    wk_settings settings;
    wk_error error;
    if (wk_settings_current(threads, &settings, &error) != WK_OK)
        return wk_host_fail(error.status, error.message);
    wk_scratch scratch = wk_attention_paged(settings.target.isa)->scratch(problem);
    size_t bytes = scratch.shared + scratch.per_worker * (size_t)threads;
    char *memory = wk_pool_take(bytes);
    if (!memory) return wk_host_no_memory();
    attention_job job = {problem,
                         {settings.target, NULL, memory, memory + scratch.shared, scratch.per_worker}};
    wk_with_team(threads, run_job, &job);
    wk_pool_give(memory, bytes);
    return true;
}

wk_object *wk_layer_attend(const wk_layer *layer, const wk_object *query, float scale, const wk_object *mask,
                           int threads) {
    const wk_page_format *format = &layer->format;
    wk_shape shape = {4,
                      {layer->rows, query->shape.sizes[1], query->shape.sizes[2], format->widths[WK_KEYS]}};
    wk_paged_attention problem = {format,         layer->pages,      layer->rows,   shape.sizes[2],
                                  shape.sizes[1], layer->first_seen, layer->length, .scale = scale};
    if (!layer->length || !is_dense(query, WK_F32, shape) || problem.heads % format->heads ||
        (mask && !read_mask(mask, &problem)))
        return wk_host_refuse("a query or its mask does not fit the cache"), NULL;
    shape.sizes[3] = format->widths[WK_VALUES];
    wk_object form = wk_dense_array(WK_F32, &shape, NULL),
              *output = wk_new_array(form, wk_array_bytes(&form));
    if (!output) return NULL;
    problem.query = query->data;
    problem.output = output->data;
    if (run_attention(&problem, threads)) return output;
    wk_object_release(output);
    return NULL;
}
