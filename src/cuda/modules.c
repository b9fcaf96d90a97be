/* The driver takes tens of milliseconds for a kernel, so a text is compiled once for each device. */
#include "base/counters.h"
#include "base/error.h"
#include "base/memo.h"
#include "base/numbers.h"
#include "base/os.h"
#include "cuda/driver.h"
#include "cuda/ops.h"
#include "cuda/program.h"
#include "runtime/debug.h"
#include <stdio.h>
#include <string.h>

enum { JIT_ERROR_LOG = 5, JIT_ERROR_LOG_BYTES = 6 };

static void keep_loaded(void *function) { (void)function; }

/* WK_LOCK_CODE guards it. */
static wk_memo functions = WK_EMPTY_MEMO(SIZE_MAX, keep_loaded);

typedef struct {
    wk_key key;
    uint64_t hash;
    int first_launch;
} new_kernel;

/* The key borrows its words from the arena. */
static void spell(new_kernel *kernel, int device, const char *text, wk_arena *arena) {
    const size_t length = strlen(text), count = length / sizeof(int64_t) + 2;
    int64_t *words = wk_arena_copy(arena, text, length, count * sizeof *words);
    words[count - 1] = device;
    kernel->key = (wk_key){.words = words, .count = (int)count};
    kernel->hash = wk_key_hash(&kernel->key);
}

static wk_status load(const char *text, new_kernel *const *kernels, int count, void **loaded,
                      wk_error *error) {
    char log[160] = "";
    int options[] = {JIT_ERROR_LOG, JIT_ERROR_LOG_BYTES};
    void *module, *values[] = {log, (void *)sizeof log}; /* NOLINT(performance-no-int-to-ptr) */
    const int result = wk_cu.ModuleLoadDataEx(&module, text, WK_COUNT_OF(options), options, values);
    if (result && *log) return wk_fail(error, WK_INTERNAL, "CUDA refused a kernel: %s", log);
    WK_TRY(wk_cuda_status(result, "load a module", error));
    for (int i = 0; i < count; i++) {
        char name[32];
        (void)snprintf(name, sizeof name, "wick_%d", i);
        WK_TRY(wk_cuda_status(wk_cu.ModuleGetFunction(&loaded[i], module, name), "load a kernel", error));
        wk_os_lock(WK_LOCK_CODE);
        const bool is_kept = wk_memo_store(&functions, &kernels[i]->key, loaded[i], 0);
        wk_os_unlock(WK_LOCK_CODE);
        if (!is_kept) return wk_fail(error, WK_NO_MEMORY, "out of memory while caching a kernel");
    }
    wk_count(WK_COUNTER_jit_routines, count);
    return WK_OK;
}

static const char *module_of(const wk_cuda_program *program, const char *const *texts,
                             new_kernel *const *kernels, int count, wk_arena *arena) {
    bool has_many_words = false;
    for (int i = 0; i < count; i++)
        has_many_words |= program->launches[kernels[i]->first_launch].word_count > WK_FEW_PARAMETER_WORDS;
    wk_text *text = wk_text_in(arena);
    wk_text_add(text, ".version %s\n.target sm_75\n.address_size 64\n%s", has_many_words ? "8.1" : "7.8",
                wk_ptx_tables);
    for (int i = 0; i < count; i++)
        wk_text_add(text, ".visible .entry wick_%d%s", i, texts[kernels[i]->first_launch]);
    return wk_text_of(text, arena);
}

void wk_cuda_load(wk_cuda_program *program, const char *const *texts, wk_arena *arena) {
    new_kernel **kernels = WK_NEW(arena, new_kernel *, program->launch_count);
    int *numbers = WK_NEW(arena, int, program->launch_count), count = 0;
    for (int i = 0; i < program->launch_count; i++) {
        new_kernel kernel = {.first_launch = i};
        spell(&kernel, program->device, texts[i], arena);
        wk_os_lock(WK_LOCK_CODE);
        program->launches[i].function = wk_memo_find(&functions, &kernel.key);
        wk_os_unlock(WK_LOCK_CODE);
        if (program->launches[i].function) continue;
        while (numbers[i] < count && (kernels[numbers[i]]->hash != kernel.hash ||
                                      strcmp(texts[kernels[numbers[i]]->first_launch], texts[i]) != 0))
            numbers[i]++;
        if (numbers[i] == count) kernels[count++] = WK_KEEP(arena, new_kernel, kernel);
    }
    if (!count) return;
    const char *module = module_of(program, texts, kernels, count, arena);
    if (wk_debugs("ir")) (void)fprintf(stderr, "wick: PTX\n%s", module);
    void **loaded = WK_NEW(arena, void *, count);
    const int64_t start = wk_os_nanoseconds();
    wk_error error;
    if (wk_cuda_enter(program->device, &error) != WK_OK) wk_arena_escape(arena, &error);
    const wk_status status = load(module, kernels, count, loaded, &error);
    wk_cuda_leave();
    wk_count(WK_COUNTER_jit_ns, wk_os_nanoseconds() - start);
    if (status != WK_OK) wk_arena_escape(arena, &error);
    for (int i = 0; i < program->launch_count; i++)
        if (!program->launches[i].function) program->launches[i].function = loaded[numbers[i]];
}
