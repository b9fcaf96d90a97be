/* Opens a saved model and runs it, with Wick or with ONNX Runtime. Later runs count for memory alone.
 * Usage: first_result wick|LIBONNXRUNTIME MODEL THREADS BYTES [DTYPE RANK SIZE... FILE]...
 * Prints a line of JSON, and then the result, which has BYTES. */
#include "base/os.h"
#include "model/model.h"
#include "runtime/pool.h"
#include <dlfcn.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_ARRAYS = 8, RUNS = 3 };

typedef struct {
    const char *model;
    int threads, input_count;
    wk_array inputs[MOST_ARRAYS];
    size_t input_bytes[MOST_ARRAYS], result_bytes, weight_bytes, arena_bytes;
    int64_t first_end; /* nanoseconds */
} job;

static void fail_with(const char *message) {
    if (!message) return;
    fprintf(stderr, "first_result: %s\n", message);
    exit(1);
}

static void *run_wick(job *self) {
    wk_model *model;
    wk_array output = {0};
    wk_error error;
    if (wk_model_open(self->model, self->threads, &model, &error) != WK_OK) fail_with(error.message);
    const wk_function_info *info = wk_model_function(model, 0);
    if (!info || info->input_count != self->input_count || info->output_count != 1)
        fail_with("the model takes other inputs, or does not give one result");
    for (int run = 0; run < RUNS; run++) {
        wk_array_free(&output);
        if (wk_model_run(model, NULL, 0, self->inputs, &output, &error) != WK_OK) fail_with(error.message);
        if (run == 0) self->first_end = wk_os_nanoseconds();
    }
    self->weight_bytes = model->weight_bytes;
    /* What a run gives back is its arena. The result is an activation too. */
    self->arena_bytes = wk_pool_most_bytes_in_use() - wk_pool_bytes_in_use() + self->result_bytes;
    return output.data;
}

/* ONNX Runtime's package has its library and no header. Its API is a table of functions that only grows at
 * the end, and these are the places in it. Each function returns NULL or an error. */
enum {
    ERROR_MESSAGE = 2,
    CREATE_ENVIRONMENT = 3,
    CREATE_SESSION = 7,
    RUN = 9,
    CREATE_OPTIONS = 10,
    SET_THREADS = 24,
    INPUT_NAME = 36,
    OUTPUT_NAME = 37,
    CREATE_TENSOR = 49,
    TENSOR_DATA = 51,
    CREATE_MEMORY_INFO = 69,
    DEFAULT_ALLOCATOR = 78,
};
enum { API_VERSION = 1, LOG_ERRORS = 3, ONNX_FLOAT = 1, ONNX_INT64 = 7 };

typedef void (*api_function)(void);
static const api_function *api;

static void check(void *status) {
    if (status) fail_with(((const char *(*)(void *))api[ERROR_MESSAGE])(status));
}

#define CALL(function, types, ...) check(((void *(*)types)api[function])(__VA_ARGS__))

static void *run_onnx_runtime(const char *path, job *self) {
    void *library = dlopen(path, RTLD_LAZY), *entry = library ? dlsym(library, "OrtGetApiBase") : NULL;
    if (!entry) fail_with(dlerror());
    const api_function *(*base)(void);
    memcpy((void *)&base, (void *)&entry, sizeof base);
    api = ((const api_function *(*)(uint32_t))base()[0])(API_VERSION);

    void *environment, *options, *session, *allocator, *memory, *inputs[MOST_ARRAYS], *output = NULL, *data;
    char *input_names[MOST_ARRAYS], *output_name;
    CALL(CREATE_ENVIRONMENT, (int, const char *, void **), LOG_ERRORS, "", &environment);
    CALL(CREATE_OPTIONS, (void **), &options);
    CALL(SET_THREADS, (void *, int), options, self->threads);
    CALL(CREATE_SESSION, (void *, const char *, void *, void **), environment, self->model, options,
         &session);
    CALL(DEFAULT_ALLOCATOR, (void **), &allocator);
    CALL(CREATE_MEMORY_INFO, (int, int, void **), 0, 0, &memory);
    for (int i = 0; i < self->input_count; i++) {
        const wk_array *input = &self->inputs[i];
        CALL(INPUT_NAME, (void *, size_t, void *, char **), session, (size_t)i, allocator, &input_names[i]);
        CALL(CREATE_TENSOR, (void *, void *, size_t, const int64_t *, size_t, int, void **), memory,
             input->data, self->input_bytes[i], input->sizes, (size_t)input->rank,
             input->dtype == WK_I64 ? ONNX_INT64 : ONNX_FLOAT, &inputs[i]);
    }
    CALL(OUTPUT_NAME, (void *, size_t, void *, char **), session, 0, allocator, &output_name);
    for (int run = 0; run < RUNS; run++) {
        CALL(RUN, (void *, void *, char **, void **, size_t, char **, size_t, void **), session, NULL,
             input_names, inputs, (size_t)self->input_count, &output_name, 1, &output);
        if (run == 0) self->first_end = wk_os_nanoseconds();
    }
    CALL(TENSOR_DATA, (void *, void **), output, &data);
    return data;
}

/* getrusage would count the parent's memory too. */
static long long memory_bytes(const char *field) {
    char text[4096] = {0};
    FILE *status = fopen("/proc/self/status", "r");
    const char *line = status && fread(text, 1, sizeof text - 1, status) ? strstr(text, field) : NULL;
    if (status) fclose(status);
    return line ? 1024 * strtoll(strchr(line, ':') + 1, NULL, 10) : 0;
}

static const char *next_word(char ***words) {
    if (!**words) fail_with("an argument is missing");
    return *(*words)++;
}

static int next_number(char ***words) { return (int)strtol(next_word(words), NULL, 10); }

int main(int argc, char **argv) {
    char **words = argv + (argc > 0);
    const char *runtime = next_word(&words);
    job self = {.model = next_word(&words)};
    self.threads = next_number(&words);
    self.result_bytes = (size_t)next_number(&words);
    for (; *words && self.input_count < MOST_ARRAYS; self.input_count++) {
        wk_array *input = &self.inputs[self.input_count];
        input->dtype = strcmp(next_word(&words), "int64") == 0 ? WK_I64 : WK_F32;
        input->rank = next_number(&words);
        for (int axis = 0; axis < input->rank && axis < WK_MAX_RANK; axis++)
            input->sizes[axis] = next_number(&words);
        if (wk_os_map_file(next_word(&words), (const void **)&input->data,
                           &self.input_bytes[self.input_count]))
            fail_with("an input's file cannot be opened");
        for (size_t byte = 0; byte < self.input_bytes[self.input_count]; byte += wk_os_page_size())
            (void)((const volatile char *)input->data)[byte];
    }
    const long long before = memory_bytes("VmRSS:");
    const void *result = strcmp(runtime, "wick") == 0 ? run_wick(&self) : run_onnx_runtime(runtime, &self);
    printf("{\"end_ns\": %" PRId64 ", \"before\": %lld, \"peak\": %lld, \"weights\": %zu, \"arena\": %zu}\n",
           self.first_end, before, memory_bytes("VmHWM:"), self.weight_bytes, self.arena_bytes);
    return fwrite(result, 1, self.result_bytes, stdout) != self.result_bytes;
}
