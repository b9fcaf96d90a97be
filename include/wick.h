/* Wick's C API: open a saved model and run it, as examples/classify_photo.c does; or build a graph, compile
 * it and run it, as examples/c_api.c does.
 *
 * Nothing here aborts. A builder call that fails returns WK_NO_VALUE and stores its error in the graph;
 * later calls pass that on and wk_compile reports it, so one check is enough. */
#ifndef WICK_H
#define WICK_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef enum {
    WK_OK,
    WK_BAD_ARGUMENT,
    WK_BAD_SHAPE,
    WK_BAD_DTYPE,
    WK_BAD_VALUE, /* found while running: an index out of range, for one */
    WK_NO_MEMORY,
    WK_INTERNAL,
    WK_BAD_FILE, /* a model that cannot be opened, or is truncated, corrupted or too new */
} wk_status;

typedef struct {
    wk_status status;
    char message[256];
} wk_error;

typedef enum { WK_BOOL, WK_U8, WK_I8, WK_I16, WK_I32, WK_I64, WK_F16, WK_BF16, WK_F32, WK_F64 } wk_dtype;

/* Saved models, which `wick.export` writes. A `wk_error *` may be NULL. */

#define WK_MAX_RANK 8

/* A dense row-major array. A bool is one byte, 0 or 1. */
typedef struct {
    wk_dtype dtype;
    int rank;
    int64_t sizes[WK_MAX_RANK];
    void *data;
} wk_array;

/* A size that is fixed has `least` equal to `most`, and an empty name. Any other has a name such as "batch",
 * or a formula of such names. */
typedef struct {
    const char *name;
    int64_t least, most;
} wk_size_info;

typedef struct {
    const char *name;
    wk_dtype dtype;
    int rank;
    wk_size_info sizes[WK_MAX_RANK];
} wk_array_info;

typedef struct {
    const char *name;
    int input_count, output_count;
    const wk_array_info *inputs, *outputs;
} wk_function_info;

typedef struct wk_model wk_model;
typedef struct wk_state wk_state;

/* Maps the file and checks all of it. Each run uses `threads` threads, or if 0 as many as the process has
 * cores and CPU quota for. While the model is open, its file may be replaced or deleted, but not written to.
 */
wk_status wk_model_open(const char *path, int threads, wk_model **model, wk_error *error);
/* No run may be under way, and no state of the model's may be used afterwards, other than to free it. */
void wk_model_close(wk_model *model);

int wk_model_function_count(const wk_model *model);
/* NULL if there is no function of that number. It lasts as long as the model. */
const wk_function_info *wk_model_function(const wk_model *model, int function);
/* The number of the function of that name, or -1. */
int wk_model_find(const wk_model *model, const char *name);

/* The arrays that the model's functions update, such as a cache, with the values that they had at export. */
wk_status wk_state_new(const wk_model *model, wk_state **state, wk_error *error);
void wk_state_free(wk_state *state);
/* The name of one of the state's arrays, or NULL past the last. Its data may be read and written between
 * runs. */
const char *wk_state_array(wk_state *state, int index, wk_array *array);

/* Fills `outputs` with new arrays, each for wk_array_free. `state` may be NULL for a function that uses none.
 * A run that fails leaves it as it was. Several threads may run one model at once, each with its own state.
 */
wk_status wk_model_run(const wk_model *model, wk_state *state, int function, const wk_array *inputs,
                       wk_array *outputs, wk_error *error);
void wk_array_free(wk_array *array);

/* Generating tokens, with a file that `wick export` has made of a language model */

/* With all but `most_new_tokens` zero, each token is the likeliest. */
typedef struct {
    int64_t most_new_tokens;  /* the model's longest context ends a text too */
    int64_t least_new_tokens; /* until then, the stop tokens are suppressed */
    double temperature;       /* above 0, tokens are drawn, with the next four */
    uint64_t seed;
    int64_t top_k;
    double top_p, min_p;
    double repetition_penalty;
    int64_t no_repeat_length; /* no run of this many tokens comes twice */
    int64_t lookup_tokens;    /* guesses that many from the earlier text, which changes only the speed */
    const int64_t *stop_tokens, *suppressed_tokens;
    int stop_count, suppressed_count;
} wk_generation;

/* The settings that the model came with, or NULL if it cannot generate. They last as long as the model. */
const wk_generation *wk_model_generation(const wk_model *model);
/* The "tokenizer", as JSON for Hugging Face's `tokenizers`; the "chat_template", in Jinja; or the
 * "special_tokens" that this names, as JSON. NULL if the file has none. Nothing has checked them. */
const char *wk_model_text(const wk_model *model, const char *name);

/* The keys and values of the tokens that it has last seen. A prompt that starts with some of those, as a
 * conversation's next turn does, costs only the rest. It serves one thread at a time, and may be freed after
 * its model is closed. */
typedef struct wk_session wk_session;

wk_status wk_session_new(const wk_model *model, wk_session **session, wk_error *error);
void wk_session_free(wk_session *session);

/* Continues the prompt, and hands each new token to `receive`, a stop token included. That returns 0 to go
 * on. NULL stands for the model's own settings. */
wk_status wk_session_generate(wk_session *session, const wk_generation *settings, const int64_t *prompt,
                              int64_t length, int (*receive)(void *context, int64_t token), void *context,
                              wk_error *error);

/* Graphs */

typedef struct wk_graph wk_graph;
typedef struct wk_program wk_program;

/* Names a value of one graph. */
typedef int32_t wk_id;
#define WK_NO_VALUE ((wk_id)(-1))

/* NULL when out of memory; every call below accepts that graph, and wk_compile reports it. */
wk_graph *wk_graph_new(void);
void wk_graph_free(wk_graph *graph);

/* The next input: a dense row-major array of at most 8 dimensions. */
wk_id wk_input(wk_graph *graph, wk_dtype dtype, int rank, const int64_t *sizes);
/* A value without dimensions. */
wk_id wk_scalar(wk_graph *graph, wk_dtype dtype, double value);
/* An element-wise op by name ("add", "exp", "clamp"), or "matmul". Element-wise operands broadcast. */
wk_id wk_apply(wk_graph *graph, const char *op, int operand_count, const wk_id *operands);
/* "sum", "prod", "amax" or "amin" over one axis, which stays with size 1. */
wk_id wk_reduce(wk_graph *graph, const char *op, wk_id value, int axis);
wk_id wk_reshape(wk_graph *graph, wk_id value, int rank, const int64_t *sizes);
wk_id wk_transpose(wk_graph *graph, wk_id value, int first_axis, int second_axis);
/* `input` is [N, C, H, W] and `weight` is [O, C / groups, KH, KW]; each pair is {height, width}. */
wk_id wk_conv2d(wk_graph *graph, wk_id input, wk_id weight, const int64_t stride[2], const int64_t padding[2],
                const int64_t dilation[2], int64_t groups);
/* Makes `value` the next output: a dense row-major array. */
void wk_output(wk_graph *graph, wk_id value);

/* Compiles for `threads` threads, with 0 as in wk_model_open. The program outlives the graph. */
wk_status wk_compile(const wk_graph *graph, int threads, wk_program **program, wk_error *error);
/* One array for each input and output; an output overlaps no other array. Safe from several threads. */
wk_status wk_run(wk_program *program, const void *const *inputs, void *const *outputs, wk_error *error);
void wk_program_free(wk_program *program);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

#endif
