/* A loaded model: functions whose host is plain C, and the objects that they work on. */
#ifndef WK_MODEL_MODEL_H
#define WK_MODEL_MODEL_H

#include "function/faults.h"
#include "function/function.h"
#include "model/container.h"

/* The numbers of these two enums stand in files. A callback does not: it comes as an argument. */
typedef enum {
    WK_AN_ARRAY,
    WK_A_NUMBER,
    WK_A_BUILTIN,
    WK_A_FUNCTION,
    WK_A_LOWERER,
    WK_A_CALLBACK
} wk_object_kind;
typedef enum {
    WK_NOTHING,
    WK_ITEM,
    WK_SEED,
    WK_COND,
    WK_WHILE_LOOP,
    WK_SCAN,
    WK_CALL,
    WK_GROUPED,
    WK_BUILTIN_COUNT
} wk_builtin;

/* All the symbolic graphs of one kind of call. */
typedef struct {
    int count;
    wk_symbolic_graph **graphs;
} wk_stored_kind;

typedef struct {
    const wk_stored_kind *kind;
    const char *failure; /* what it means if none of them serves the call */
} wk_stored_call;

typedef struct wk_object {
    wk_object_kind kind;
    bool is_counted; /* else it lasts as long as its model, its state or its run */
    atomic_int references;
    union {
        struct {
            wk_dtype dtype;
            wk_number number;
            wk_shape shape;
            wk_map layout;
            void *data;
            size_t pool_bytes; /* of a counted array */
            wk_handle *handle; /* of a weight */
            bool is_state;
        };
        wk_builtin builtin;
        struct {
            wk_function *function;
            int depth; /* of the functions inside it */
        };
        struct {
            const wk_stored_call *calls;
            int call_count;
        };
        struct {
            bool (*callback)(void *context, struct wk_object *const *arguments, int count,
                             struct wk_object **results, int result_count);
            void *context;
        };
    };
} wk_object;

/* A function that callers see. Its inputs are some states, and then the caller's arrays. */
typedef struct {
    wk_function_info info;
    const char *structure; /* of its Python arguments and results, as JSON */
    wk_function *function;
    const int *states;
    int state_count;
} wk_entry;

/* What a decoder's step takes after its cache; docs/internals/format.md describes them. */
enum { WK_STEP_IDS, WK_STEP_MASK, WK_STEP_POSITIONS, WK_STEP_PAST, WK_STEP_KEPT, WK_STEP_ARRAYS };

/* The functions that src/generate runs, with a cache as their first argument. */
typedef struct {
    wk_function *step;  /* NULL if the model cannot generate */
    wk_function *start; /* NULL, or it fills the cache for cross-attention */
    int layer_count;
    int64_t key_multiple, most_keys; /* of the length of the ids and the mask */
} wk_decoder;

typedef struct {
    const char *name, *text;
} wk_named_text;

struct wk_model {
    wk_arena arena;
    wk_bytes file;
    bool is_mapped;
    bool is_live; /* made in this process, so that its checks have the process's texts */
    int threads, version;
    size_t weight_bytes;
    wk_entry *entries;
    wk_decoder decoder;
    wk_generation generation;
    wk_named_text *texts;
    wk_object *initial_states;
    const char **state_names;
    wk_fault_text *faults; /* by the numbers in its checks' tags */
    int entry_count, state_count, fault_count, text_count;
};

/* load.c: for bytes that are aligned to 64, and outlast the model. */
wk_status wk_model_from_bytes(wk_bytes file, bool is_mapped, int threads, wk_model **model, wk_error *error);

/* builtins.c */
extern wk_object wk_builtins[WK_BUILTIN_COUNT];

/* host.c */

extern const wk_function_host wk_model_host;

wk_object wk_dense_array(wk_dtype dtype, const wk_shape *shape, void *data);
size_t wk_array_bytes(const wk_object *array);
bool wk_is_dense_array(const wk_object *object);

/* wk_function_call. After a check has failed, `kind` names the exception that Python would raise. */
wk_status wk_call_stored(const wk_model *model, int thread_count, wk_function *function,
                         wk_object *const *inputs, wk_object **outputs, const char **kind, wk_error *error);

/* run.c: wk_model_run, which also gives that kind. */
wk_status wk_model_call(const wk_model *model, wk_state *state, int function, const wk_array *inputs,
                        wk_array *outputs, const char **kind, wk_error *error);

#endif
