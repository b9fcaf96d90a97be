#include "generate/session.h"
#include "base/error.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "model/host.h"
#include <inttypes.h>
#include <string.h>

/* A prompt is read in chunks of about this many tokens over all rows, which bounds the temporaries. */
enum { CHUNK_TOKENS = 512 };

wk_status wk_session_new(const wk_model *model, wk_session **session, wk_error *error) {
    if (session) *session = NULL;
    if (!model || !session) return wk_fail(error, WK_BAD_ARGUMENT, "wk_session_new: an argument is NULL");
    if (!model->decoder.step)
        return wk_fail(error, WK_BAD_ARGUMENT,
                       "the model cannot generate; `wick export` makes such a file from a language model");
    *session = wk_alloc(sizeof **session + 2 * sizeof(wk_layer) * (size_t)model->decoder.layer_count);
    if (!*session) return wk_generation_lacks_memory(error);
    (*session)->model = model;
    (*session)->threads = model->threads;
    (*session)->layer_count = 2 * model->decoder.layer_count;
    return WK_OK;
}

void wk_session_clear(wk_session *session) {
    for (int i = 0; i < session->layer_count; i++) wk_layer_clear(&session->layers[i]);
    wk_sequences_free(&session->held);
    session->has_started = false;
}

void wk_session_free(wk_session *session) {
    if (session) wk_session_clear(session);
    wk_free(session);
}

/* Running the decoder */

static bool is_number(const wk_object *object, wk_dtype dtype) {
    return object->kind == WK_A_NUMBER && object->dtype == dtype;
}

static bool serve(void *context, wk_object *const *arguments, int count, wk_object **results,
                  int result_count) {
    wk_session *self = context;
    if (count < 4 || !is_number(arguments[0], WK_I64) || !is_number(arguments[1], WK_I64) ||
        (uint64_t)arguments[1]->number.integer >= (uint64_t)self->layer_count)
        return wk_host_refuse("a request names no layer of the cache");
    int64_t request = arguments[0]->number.integer;
    wk_layer *layer = &self->layers[arguments[1]->number.integer];
    const wk_object *setting = arguments[2], *array = arguments[3];
    if (request == WK_APPEND && result_count == 0 && is_number(setting, WK_I64))
        return wk_layer_append(layer, setting->number.integer, arguments + 3, count - 3);
    if (request == WK_READ && result_count == 1 && is_number(setting, WK_I64) && array->kind == WK_AN_ARRAY &&
        array->shape.rank > 1)
        return (*results = wk_layer_read(layer, setting->number.integer, array->shape.sizes[1]));
    if (request == WK_ATTEND && result_count == 1 && is_number(setting, WK_F64))
        return (*results = wk_layer_attend(layer, array, (float)setting->number.real,
                                           count > 4 ? arguments[4] : NULL, self->threads));
    return wk_host_refuse("a request to the cache is unknown");
}

typedef struct {
    wk_session *session;
    wk_function *function;
    wk_object **inputs, **result;
    wk_error *error;
    wk_status status;
} decoder_call;

static void run_call(void *context) {
    decoder_call *self = context;
    wk_session *session = self->session;
    self->status = wk_call_stored(session->model, session->threads, self->function, self->inputs,
                                  self->result, &session->fault_kind, self->error);
}

/* The function takes the cache, these arrays, and the context if there is one. */
static wk_status call(wk_session *self, wk_function *function, wk_object *arrays, int count,
                      wk_object **result, wk_error *error) {
    wk_object cache = {WK_A_CALLBACK, .callback = serve, .context = self}, context[WK_CONTEXT_ARRAYS];
    wk_object *inputs[1 + WK_STEP_ARRAYS + WK_CONTEXT_ARRAYS] = {&cache}, **next = inputs + 1;
    for (int i = 0; i < count; i++) *next++ = &arrays[i];
    for (int i = 0; self->model->decoder.start && i < WK_CONTEXT_ARRAYS; i++) {
        context[i] = self->context[i];
        context[i].layout.strides[0] *= context[i].shape.sizes[0] / self->held.rows;
        context[i].shape.sizes[0] = self->held.rows;
        *next++ = &context[i];
    }
    decoder_call job = {self, function, inputs, result, error, WK_OK};
    self->fault_kind = NULL;
    wk_hold_team(self->threads, run_call, &job);
    return job.status;
}

static wk_object take_array(int64_t **memory, wk_shape shape) {
    wk_object array = wk_dense_array(WK_I64, &shape, *memory);
    *memory += wk_shape_count(&shape);
    return array;
}

static bool are_logits(const wk_object *logits, int64_t rows, int64_t kept) {
    return wk_is_dense_array(logits) && logits->is_counted && logits->dtype == WK_F32 &&
           logits->shape.rank == 3 && logits->shape.sizes[0] == rows && logits->shape.sizes[1] == kept &&
           logits->shape.sizes[2] > 0;
}

/* Feeds the tokens up to `end`. */
static wk_status step(wk_session *self, const wk_sequences *sequences, int64_t end, int64_t kept,
                      wk_object **logits, wk_error *error) {
    const wk_decoder *decoder = &self->model->decoder;
    int64_t rows = sequences->rows, past = self->held.length, queries = end - past;
    int64_t keys = wk_min(wk_round_up(end, decoder->key_multiple), decoder->most_keys);
    WK_TRY(wk_sequences_reserve(&self->held, end, error));
    int64_t *memory = wk_alloc_array((size_t)(rows * (2 * keys + queries) + 1 + kept), sizeof *memory);
    if (!memory) return wk_generation_lacks_memory(error);
    const wk_shape shapes[WK_STEP_ARRAYS] = {
        {2, {rows, keys}}, {2, {rows, keys}}, {2, {rows, queries}}, {0}, {1, {kept}}};
    wk_object arrays[WK_STEP_ARRAYS];
    int64_t *next = memory;
    for (int i = 0; i < WK_STEP_ARRAYS; i++) arrays[i] = take_array(&next, shapes[i]);
    for (int64_t row = 0; row < rows; row++) {
        int64_t *ids = (int64_t *)arrays[WK_STEP_IDS].data + (row + 1) * keys - end,
                *mask = (int64_t *)arrays[WK_STEP_MASK].data + row * keys,
                *positions = (int64_t *)arrays[WK_STEP_POSITIONS].data + row * queries;
        for (int64_t i = 0; i < end; i++) {
            const wk_token *token = wk_token_at(sequences, row, i);
            ids[i] = token->id;
            mask[i] = token->is_seen;
            if (i >= past) positions[i - past] = token->position;
        }
    }
    *(int64_t *)arrays[WK_STEP_PAST].data = past;
    for (int64_t i = 0; i < kept; i++) ((int64_t *)arrays[WK_STEP_KEPT].data)[i] = queries - kept + i;
    wk_status status = call(self, decoder->step, arrays, WK_STEP_ARRAYS, logits, error);
    if (status == WK_OK && !are_logits(*logits, rows, kept)) {
        wk_object_release(*logits);
        *logits = NULL;
        status = wk_fail(error, WK_BAD_FILE, "the model is invalid: its decoder gives no logits");
    }
    wk_free(memory);
    WK_TRY(status);
    memcpy(wk_token_at(&self->held, 0, past), wk_token_at(sequences, 0, past),
           sizeof(wk_token) * (size_t)(rows * queries));
    self->held.length = end;
    return WK_OK;
}

/* Keeps what the cache has of the sequences' first `most` tokens. */
static wk_status rewind_to(wk_session *self, const wk_sequences *sequences, int64_t most, wk_error *error) {
    const wk_decoder *decoder = &self->model->decoder;
    int64_t common = 0, end = self->held.rows == sequences->rows ? wk_min(most, self->held.length) : 0;
    size_t bytes = sizeof(wk_token) * (size_t)sequences->rows;
    while (common < end &&
           memcmp(wk_token_at(&self->held, 0, common), wk_token_at(sequences, 0, common), bytes) == 0)
        common++;
    bool can_return = self->has_started && self->held.rows == sequences->rows;
    for (int i = 0; i < decoder->layer_count; i++)
        can_return &= wk_layer_can_return(&self->layers[i], common);
    if (can_return) {
        for (int i = 0; i < decoder->layer_count; i++) wk_layer_truncate(&self->layers[i], common);
        self->held.length = common;
        return WK_OK;
    }
    wk_session_clear(self);
    self->held.rows = sequences->rows;
    if (decoder->start) WK_TRY(call(self, decoder->start, NULL, 0, NULL, error));
    self->has_started = true;
    return WK_OK;
}

wk_status wk_session_score(wk_session *session, const wk_sequences *sequences, int64_t kept,
                           wk_object **logits, wk_error *error) {
    int64_t length = sequences->length, chunk = wk_max(CHUNK_TOKENS / sequences->rows, WK_PAGE_KEYS);
    *logits = NULL;
    if (length > session->model->decoder.most_keys)
        return wk_fail(error, WK_BAD_SHAPE, "the model takes at most %" PRId64 " tokens, not %" PRId64,
                       session->model->decoder.most_keys, length);
    WK_TRY(rewind_to(session, sequences, length - kept, error));
    /* The last chunk may be longer, which saves a pass over the weights for a few tokens. */
    while (session->held.length + chunk + chunk / 4 + kept <= length) {
        WK_TRY(step(session, sequences, session->held.length + chunk, 1, logits, error));
        wk_object_release(*logits);
        *logits = NULL;
    }
    return step(session, sequences, length, kept, logits, error);
}

/* Rows */

wk_status wk_session_reorder(wk_session *session, const int64_t *sources, int64_t rows, wk_error *error) {
    wk_sequences held = {0};
    wk_status status = wk_sequences_gather(&held, &session->held, sources, rows, error);
    wk_sequences_free(&session->held);
    session->held = held;
    for (int i = 0; status == WK_OK && i < session->layer_count; i++)
        if (!wk_layer_reorder(&session->layers[i], sources, rows)) status = wk_generation_lacks_memory(error);
    if (status != WK_OK) wk_session_clear(session);
    return status;
}

static wk_status share(wk_session *self, const wk_sequences *sequences, int64_t copies, int64_t *sources,
                       wk_sequences *prompts, wk_error *error) {
    int64_t count = sequences->rows / copies;
    for (int64_t i = 0; i < count; i++) sources[i] = i * copies;
    WK_TRY(wk_sequences_gather(prompts, sequences, sources, count, error));
    wk_object *logits = NULL;
    WK_TRY(--prompts->length ? wk_session_score(self, prompts, 1, &logits, error)
                             : rewind_to(self, prompts, 0, error));
    wk_object_release(logits);
    for (int64_t row = 0; row < sequences->rows; row++) sources[row] = row / copies;
    return wk_session_reorder(self, sources, sequences->rows, error);
}

wk_status wk_session_share(wk_session *session, const wk_sequences *sequences, int64_t copies,
                           wk_error *error) {
    if (copies < 2) return WK_OK;
    int64_t *sources = wk_alloc_array((size_t)sequences->rows, sizeof *sources);
    wk_sequences prompts = {0};
    wk_status status = sources ? share(session, sequences, copies, sources, &prompts, error)
                               : wk_generation_lacks_memory(error);
    wk_sequences_free(&prompts);
    wk_free(sources);
    return status;
}
