/* The driver's modules and launches. With MOCK_CUDA_PTX=DIR, each module's text is written to DIR/<hash>.ptx.
 *
 * The reference promises neither that loading and unloading are safe during a capture, nor that unloading
 * waits for a module's launches, so neither holds here. */
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "ptx.h"

enum { INFO_LOG = 3, INFO_LOG_SIZE, ERROR_LOG, ERROR_LOG_SIZE };

static int save_text(const char *text) {
    const char *folder = getenv("MOCK_CUDA_PTX");
    if (!folder || !*folder) return SUCCESS;
    unsigned long long hash = 14695981039346656037u; /* FNV-1a */
    for (const char *c = text; *c; c++) hash = (hash ^ (unsigned char)*c) * 1099511628211u;
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%016llx.ptx", folder, hash);
    mkdir(folder, 0777);
    FILE *file = fopen(path, "wx");
    if (!file && errno == EEXIST) return SUCCESS;
    bool written = file && fputs(text, file) >= 0;
    if ((file && fclose(file)) || !written) return fail(INVALID_VALUE, "cannot write %s", path);
    return SUCCESS;
}

/* The size goes in, and the length that was used comes out, in the place of a pointer. */
static void write_log(unsigned count, const int *options, void **values, int option, const char *text) {
    char *buffer = NULL;
    for (unsigned i = 0; i < count; i++)
        if (options[i] == option) buffer = values[i];
    for (unsigned i = 0; i < count; i++) {
        unsigned size = (uintptr_t)values[i];
        if (options[i] != option + 1 || !buffer || !size) continue;
        snprintf(buffer, size, "%s", text);
        values[i] = (void *)strlen(buffer);
    }
}

/* The records of the module and its kernels stay, since queues and graphs may still name them. */
static void unload(module *m) {
    for (kernel *k = m->kernels; k; k = k->next) {
        remove_handle(k, FUNCTION);
        free(k->code);
        free(k->constants);
    }
    for (int i = 0; i < m->array_count; i++) release(m->arrays[i]);
    free(m->arrays);
    remove_handle(m, MODULE);
    m->unloaded = true;
}

EXPORT int cuModuleLoadDataEx(module **out, const char *text, unsigned count, int *options, void **values) {
    ENTER(CONTEXT | UNSAFE);
    if (!out || !text || (count && (!options || !values))) return fail(INVALID_VALUE, "a null argument");
    module *m = zeroed(sizeof *m);
    m->owner = current_context();
    int status = parse_module(text, m);
    if (!status) status = save_text(text);
    write_log(count, options, values, INFO_LOG, "");
    write_log(count, options, values, ERROR_LOG, status ? last_failure : "");
    if (status) {
        unload(m);
        return status;
    }
    for (kernel *k = m->kernels; k; k = k->next, counts.kernels++) add_handle(k, FUNCTION);
    add_handle(*out = m, MODULE);
    counts.modules++;
    return SUCCESS;
}

static int check_owner(const module *m) {
    return m->owner == current_context() ? SUCCESS : fail(INVALID_HANDLE, "the module is another context's");
}

EXPORT int cuModuleUnload(module *m) {
    ENTER(CONTEXT | UNSAFE | RELEASES);
    TRY(check_handle(m, MODULE));
    TRY(check_owner(m));
    unload(m);
    counts.unloads++;
    return SUCCESS;
}

EXPORT int cuModuleGetFunction(kernel **out, module *m, const char *name) {
    ENTER(CONTEXT);
    TRY(check_handle(m, MODULE));
    TRY(check_owner(m));
    for (*out = m->kernels; *out; *out = (*out)->next)
        if (!strcmp((*out)->name, name)) return SUCCESS;
    return fail(NOT_FOUND, "the module has no kernel %s", name);
}

static int run_launch(work *self, context *owner) {
    const launch *job = (const launch *)self;
    if (!job->kernel->module->unloaded) return execute(job, owner);
    return fail(LAUNCH_FAILED, "kernel %s: its module was unloaded before it ran", job->kernel->name);
}

EXPORT int cuLaunchKernel(const kernel *k, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                          unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                          stream *handle, void **parameters, void **extra) {
    ENTER(CONTEXT);
    stream *queue;
    TRY(check_handle(k, FUNCTION));
    TRY(check_owner(k->module));
    TRY(find_stream(handle, &queue));
    if (!grid_x || grid_x > INT32_MAX || !grid_y || grid_y > 65535 || !grid_z)
        return fail(INVALID_VALUE, "kernel %s: a grid of (%u, %u, %u)", k->name, grid_x, grid_y, grid_z);
    if (!block_x || !block_y || !block_z || block_x > MAX_THREADS || block_x > k->max_threads)
        return fail(INVALID_VALUE, "kernel %s: a block of (%u, %u, %u), with .maxntid %d", k->name, block_x,
                    block_y, block_z, (int)k->max_threads);
    if (grid_z > 1 || block_y > 1 || block_z > 1 || shared_bytes || extra)
        return fail(NOT_SUPPORTED,
                    "the mock has no third grid axis, second block axis, dynamic shared memory "
                    "or `extra`");
    if (k->bytes[PARAM] && !parameters) return fail(INVALID_VALUE, "kernel %s: no parameters", k->name);

    launch *job = new_work(sizeof *job + k->bytes[PARAM], run_launch);
    *job = (launch){job->head, k, {grid_x, grid_y}, block_x};
    for (int i = 0; i < k->variable_count && k->variables[i].space == PARAM; i++)
        memcpy(job->parameters + k->variables[i].offset, parameters[i], k->variables[i].size);
    TRY(submit(queue, &job->head));
    counts.launches++;
    counts.last_stream = handle;
    return SUCCESS;
}
