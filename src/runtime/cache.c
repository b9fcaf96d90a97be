/* The program cache: graphs that are the same, node for node, share one program. */
#include "base/error.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "base/os.h"
#include "runtime/compile.h"
#include <string.h>

enum { CAPACITY = 512 };

/* A graph and its settings, spelled out as words. */
typedef struct {
    int64_t *words; /* NULL while only counting */
    size_t count;
    uint64_t hash;
} key;

typedef struct {
    key key;
    wk_program *program;
    uint64_t last_use;
    size_t bytes;
} entry;

static entry entries[CAPACITY];
static uint64_t use_count;
static size_t total_bytes;

static void put(key *self, int64_t word) {
    if (self->words) self->words[self->count] = word;
    self->count++;
    self->hash = wk_hash(self->hash, (uint64_t)word);
}

static key spell(const wk_graph *graph, const wk_settings *settings, int64_t *words) {
    key self = {.words = words};
    put(&self, settings->target.isa);
    put(&self, settings->target.threads);
    put(&self, settings->disabled_passes);
    put(&self, graph->node_count);
    for (wk_id id = 0; id < graph->node_count; id++) {
        const wk_node *node = &graph->nodes[id];
        put(&self, (int64_t)node->op << 32 | node->attribute_count);
        for (int i = 0; i < node->operand_count; i++) put(&self, node->operands[i]);
        for (int i = 0; i < node->attribute_count; i++) put(&self, node->attributes[i]);
    }
    for (int i = 0; i < graph->output_count; i++) {
        const wk_graph_output *output = &graph->outputs[i];
        put(&self, (int64_t)output->placement << 32 | output->value);
        if (output->placement == WK_INTO_INPUT) put(&self, output->input);
        for (int d = 0; output->placement == WK_GIVEN_LAYOUT && d < graph->nodes[output->value].shape.rank;
             d++)
            put(&self, output->layout.strides[d]);
    }
    return self;
}

static wk_program *find(const key *wanted) {
    wk_program *program = NULL;
    wk_os_lock(WK_LOCK_PROGRAMS);
    for (entry *at = entries; !program && at < entries + CAPACITY; at++) {
        if (at->key.hash != wanted->hash || at->key.count != wanted->count ||
            memcmp(at->key.words, wanted->words, wanted->count * sizeof(int64_t)) != 0)
            continue;
        at->last_use = ++use_count;
        program = at->program;
        wk_program_retain(program);
    }
    wk_os_unlock(WK_LOCK_PROGRAMS);
    return program;
}

static void replace(entry *slot, entry with) {
    wk_free(slot->key.words);
    wk_program_free(slot->program);
    total_bytes += with.bytes - slot->bytes;
    *slot = with;
}

/* An empty slot is older than any program. */
static entry *oldest(bool may_be_empty) {
    entry *found = NULL;
    for (entry *at = entries; at < entries + CAPACITY; at++)
        if ((may_be_empty || at->program) && (!found || at->last_use < found->last_use)) found = at;
    return found;
}

static void insert(key owned, wk_program *program) {
    wk_program_retain(program);
    wk_os_lock(WK_LOCK_PROGRAMS);
    while (total_bytes > WK_PROGRAM_CACHE_BYTES) replace(oldest(false), (entry){0});
    size_t bytes = wk_program_bytes(program) + owned.count * sizeof *owned.words;
    replace(oldest(true), (entry){owned, program, ++use_count, bytes});
    wk_os_unlock(WK_LOCK_PROGRAMS);
}

wk_status wk_program_get(const wk_graph *graph, const wk_settings *settings, wk_program **program,
                         wk_error *error) {
    *program = NULL;
    int64_t *words = wk_alloc(spell(graph, settings, NULL).count * sizeof *words);
    if (!words) return wk_fail(error, WK_NO_MEMORY, "out of memory while compiling");
    key wanted = spell(graph, settings, words);
    *program = find(&wanted);
    bool is_new = !*program;
    wk_status status = is_new ? wk_program_compile(graph, settings, program, error) : WK_OK;
    if (is_new && status == WK_OK)
        insert(wanted, *program);
    else
        wk_free(words);
    return status;
}

void wk_program_cache_clear(void) {
    wk_os_lock(WK_LOCK_PROGRAMS);
    for (int i = 0; i < CAPACITY; i++) replace(&entries[i], (entry){0});
    wk_os_unlock(WK_LOCK_PROGRAMS);
}
