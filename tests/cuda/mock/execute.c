/* Runs a launch. Blocks run one after another, and so do a block's warps between barriers, both in a
 * scrambled order. A warp runs an instruction for all of its threads that are at the lowest position, which
 * brings threads together again after a branch. An error jumps back to `execute`. */
#include <limits.h>
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "ptx.h"

#define FOR_LANES(lane, mask)                                                                                \
    for (uint32_t rest = (mask), lane; rest && ((lane) = __builtin_ctz(rest), true); rest &= rest - 1)

/* The watchdog: how many branches one warp may take. */
enum { MAX_BRANCHES = 1 << 26 };

typedef struct {
    lanes *registers;
    uint32_t *written; /* For each register, the lanes that have a value. */
    uint32_t live, at_barrier, at_shuffle;
    int first_thread, branches, position[WARP];
} warp;

typedef struct {
    const launch *job;
    const kernel *kernel;
    context *owner;
    stamps now;
    unsigned block[2];
    region shared;
    allocation *recent;
    warp warps[MAX_THREADS / WARP];
    int warp_count, status;
    jmp_buf failed;
} machine;

static uint64_t seed;
EXPORT void mock_seed(uint64_t value) { seed = value; }

static uint32_t draw(void) {
    seed = seed * 6364136223846793005u + 1442695040888963407u;
    return seed >> 33;
}

/* Stepping by the result, modulo `count`, visits every index once. */
static uint64_t draw_step(uint64_t count) {
    for (;;) {
        uint64_t step = draw() % count + 1, a = step, b = count;
        while (b) {
            uint64_t remainder = a % b;
            a = b;
            b = remainder;
        }
        if (a == 1) return step;
    }
}

static _Noreturn void stop(machine *m, const warp *w, uint32_t culprits, const instruction *in, int status,
                           const char *problem) {
    m->status = fail(status, "kernel %s, line %d, block (%u, %u), thread %d: %s", m->kernel->name, in->line,
                     m->block[0], m->block[1], w->first_thread + __builtin_ctz(culprits), problem);
    longjmp(m->failed, 1);
}

static const uint64_t *read_operand(machine *m, warp *w, uint32_t mask, const instruction *in, int operand) {
    if (operand < 0) return m->kernel->constants[~operand];
    uint32_t unset = mask & ~w->written[operand];
    if (unset) stop(m, w, unset, in, LAUNCH_FAILED, "a register was never written");
    return w->registers[operand];
}

static uint32_t nonzero(const uint64_t *values) {
    uint32_t mask = 0;
    for (int lane = 0; lane < WARP; lane++) mask |= (uint32_t)(values[lane] != 0) << lane;
    return mask;
}

/* Turns `*address` into an offset in the region that holds it. The region has no bytes if there is none. */
static region locate(machine *m, state_space space, uint64_t *address, size_t size) {
    if (space != GLOBAL) {
        uint64_t index = (*address >> WINDOW_BITS) - 1;
        if (index >= (uint64_t)m->kernel->variable_count) return (region){0};
        const variable *v = &m->kernel->variables[index];
        if (v->space != space || *address < v->address || *address + size > v->address + v->size)
            return (region){0};
        *address = *address - v->address + v->offset;
        return space == SHARED ? m->shared : (region){.bytes = (char *)m->job->parameters};
    }
    allocation *a = m->recent;
    if (!a || *address - a->address >= a->size || *address - a->address + size > a->size) {
        a = find_allocation(*address, size);
        if (!a || (a->on_host ? !a->mapped : a->owner != m->owner)) return (region){0};
        if (!a->history)
            a->history = mmap(NULL, history_bytes(a->size), PROT_READ | PROT_WRITE,
                              MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (a->history == MAP_FAILED) abort();
        m->recent = a;
    }
    *address -= a->address;
    return (region){a->bytes, a->size, a->history, a->on_host};
}

static char *checked_access(machine *m, warp *w, int lane, const instruction *in, uint64_t address,
                            size_t size, const char *stored) {
    static const char *const outside[] = {"outside this device's allocations", "outside the shared arrays",
                                          "outside the parameters"};
    uint64_t offset = address;
    region memory = locate(m, in->space, &offset, size);
    int status = !memory.bytes ? ILLEGAL_ADDRESS : address & (size - 1) ? MISALIGNED_ADDRESS : LAUNCH_FAILED;
    const char *problem = status == ILLEGAL_ADDRESS      ? outside[in->space]
                          : status == MISALIGNED_ADDRESS ? "misaligned"
                          : in->space == PARAM ? NULL
                                               : record_access(&m->now, w->first_thread + lane, in, &memory,
                                                               offset, size, stored);
    if (!problem) return memory.bytes + offset;
    char text[160];
    snprintf(text, sizeof text, "%s (%zu bytes at %#llx)", problem, size, (unsigned long long)address);
    stop(m, w, 1u << lane, in, status, text);
}

static inline uint64_t read_item(const char *bytes, size_t size) {
    return size == 4   ? *(const uint32_t *)bytes
           : size == 8 ? *(const uint64_t *)bytes
           : size == 2 ? *(const uint16_t *)bytes
                       : *(const uint8_t *)bytes;
}

static void access_memory(machine *m, warp *w, uint32_t mask, const instruction *in,
                          const uint64_t *const *sources, lanes *results) {
    size_t item = bits_of(in->type) / 8, size = item * in->vector;
    uint64_t sign = sign_of(in->type), kept = low_bits(in->result_bits);
    int scramble = draw() % WARP;
    char *bytes = NULL;
    for (int i = 0; i < WARP; i++) {
        int lane = i ^ scramble;
        if (!(mask >> lane & 1)) continue;
        char stored[24];
        if (in->op == STORE)
            for (int j = 0; j < in->vector; j++) memcpy(stored + j * item, &sources[1 + j][lane], 8);
        if (!bytes || in->space != PARAM || in->sources[0] >= 0) /* A named parameter is checked once. */
            bytes = checked_access(m, w, lane, in, sources[0][lane] + in->offset, size,
                                   in->op == STORE ? stored : NULL);
        for (int j = 0; j < in->result_count; j++)
            results[j][lane] = extend(read_item(bytes + j * item, item), sign) & kept;
        if (in->op == STORE) memcpy(bytes, stored, size);
        if (in->op != ATOMIC) continue;
        uint64_t next =
            atomic_result(in, read_item(bytes, item), sources[1][lane], sources[in->source_count - 1][lane]);
        memcpy(bytes, &next, item);
    }
}

/* Returns false while some member has yet to arrive. */
static bool shuffle(machine *m, warp *w, uint32_t mask, const instruction *in, const uint64_t *const *sources,
                    uint64_t *result) {
    const uint64_t *members = sources[3];
    FOR_LANES(lane, mask) if (members[lane] & w->live & ~mask) return false;
    FOR_LANES(lane, mask) {
        uint32_t segment = sources[2][lane] >> 8 & 31;
        uint32_t last = (lane & segment) | (sources[2][lane] & 31 & ~segment);
        uint32_t other = lane ^ (sources[1][lane] & 31);
        if (other > last) other = lane;
        if (!(members[lane] >> lane & 1) || !((members[lane] & mask) >> other & 1) ||
            members[other] != members[lane])
            stop(m, w, 1u << lane, in, LAUNCH_FAILED, "a shuffle with a thread that takes no part in it");
        result[lane] = sources[0][other];
    }
    return true;
}

static uint32_t lanes_at(const warp *w, uint32_t among, int position) {
    uint32_t found = 0;
    FOR_LANES(lane, among) found |= (uint32_t)(w->position[lane] == position) << lane;
    return found;
}

static int lowest_position(const warp *w, uint32_t among) {
    int lowest = INT_MAX;
    FOR_LANES(lane, among) if (w->position[lane] < lowest) lowest = w->position[lane];
    return lowest;
}

static void move(warp *w, uint32_t mask, int position) { FOR_LANES(lane, mask) w->position[lane] = position; }

/* Runs an instruction that does not change the flow. Returns false if it has to wait. */
static bool step(machine *m, warp *w, uint32_t mask, const instruction *in) {
    const uint64_t *sources[5];
    lanes results[4];
    for (int i = 0; i < in->source_count; i++) sources[i] = read_operand(m, w, mask, in, in->sources[i]);
    if ((in->op == DIV || in->op == REM) && !is_float(in->type) && mask & ~nonzero(sources[1]))
        stop(m, w, mask & ~nonzero(sources[1]), in, LAUNCH_FAILED, "an integer division by zero");
    if (in->op < LOAD) {
        compute(in, sources, results);
    } else if (in->op != SHUFFLE) {
        access_memory(m, w, mask, in, sources, results);
    } else if (!shuffle(m, w, mask, in, sources, results[0])) {
        return false;
    }
    for (int i = 0; i < in->result_count; i++) {
        uint64_t *target = w->registers[in->results[i]];
        w->written[in->results[i]] |= mask;
        if (mask == UINT32_MAX) {
            memcpy(target, results[i], sizeof(lanes));
        } else {
            FOR_LANES(lane, mask) target[lane] = results[i][lane];
        }
    }
    return true;
}

/* Runs the threads of `group` from `position`, until they part, wait, exit or pass `limit`. */
static void run_group(machine *m, warp *w, uint32_t group, int position, int limit) {
    for (uint32_t parted = 0; !parted && position < limit; group &= ~parted) {
        const instruction *in = &m->kernel->code[position++];
        uint32_t mask = group;
        if (in->guard != UNGUARDED) mask &= nonzero(read_operand(m, w, group, in, in->guard)) ^ -in->negated;
        if (!mask) continue;
        switch (in->op) {
        case TRAP: stop(m, w, mask, in, LAUNCH_FAILED, "trap");
        case RETURN:
            w->live &= ~(parted = mask);
            w->at_shuffle = 0; /* They may have been waiting for these threads. */
            break;
        case BARRIER:
            w->at_barrier |= parted = mask;
            move(w, mask, position - 1);
            break;
        case BRANCH:
            if (++w->branches > MAX_BRANCHES) stop(m, w, mask, in, LAUNCH_TIMEOUT, "a loop does not end");
            if (mask == group) position = in->offset;
            if (mask != group) move(w, parted = mask, in->offset);
            break;
        case SHUFFLE:
            mask |= lanes_at(w, w->at_shuffle, position - 1);
            group |= mask;
            w->at_shuffle &= ~mask;
            if (step(m, w, mask, in)) break;
            w->at_shuffle |= parted = mask;
            move(w, mask, position - 1);
            break;
        default: step(m, w, mask, in);
        }
    }
    move(w, group, position);
}

/* Runs a warp until each of its threads has exited or is at a barrier. */
static void run_warp(machine *m, warp *w) {
    for (uint32_t ready; (ready = w->live & ~w->at_barrier & ~w->at_shuffle);) {
        int position = lowest_position(w, ready);
        uint32_t group = lanes_at(w, ready, position);
        run_group(m, w, group, position, lowest_position(w, ready & ~group));
    }
    if (w->at_shuffle)
        stop(m, w, w->at_shuffle, &m->kernel->code[lowest_position(w, w->at_shuffle)], LAUNCH_FAILED,
             "a live member of the shuffle does not reach it");
}

static void start_warp(const machine *m, warp *w) {
    const launch *job = m->job;
    const uint64_t special[] = {w->first_thread, job->threads, m->block[0],
                                m->block[1],     job->grid[0], job->grid[1]};
    memset(w->written, 0, m->kernel->register_count * sizeof *w->written);
    for (int i = 0; i < COUNT(special); i++) {
        w->written[i] = UINT32_MAX;
        for (int lane = 0; lane < WARP; lane++) w->registers[i][lane] = special[i] + (i == TID_X ? lane : 0);
    }
    memset(w->position, 0, sizeof w->position);
    w->live = low_bits(job->threads - w->first_thread);
    w->branches = 0;
}

/* Returns false if every thread has exited. */
static bool pass_barrier(machine *m) {
    int barrier = -1;
    for (warp *w = m->warps; w < m->warps + m->warp_count; w++) {
        if (!w->live) continue;
        if (barrier < 0) barrier = lowest_position(w, w->live);
        uint32_t elsewhere = w->live & ~lanes_at(w, w->live, barrier);
        if (elsewhere)
            stop(m, w, elsewhere, &m->kernel->code[barrier], LAUNCH_FAILED,
                 "a live thread does not reach the barrier");
        move(w, w->live, barrier + 1);
        w->at_barrier = 0;
    }
    return barrier >= 0;
}

static void run_block(machine *m) {
    m->now.block = m->now.stretch;
    memset(m->shared.history, 0, history_bytes(m->shared.size));
    do {
        int stride = draw_step(m->warp_count), first = draw() % m->warp_count;
        for (int i = 0; i < m->warp_count; i++) {
            warp *w = &m->warps[(first + i * stride) % m->warp_count];
            if (m->now.stretch == m->now.block) start_warp(m, w);
            run_warp(m, w);
        }
        if (__builtin_add_overflow(m->now.stretch, m->now.threads + 1, &m->now.stretch))
            stop(m, m->warps, 1, m->kernel->code, LAUNCH_TIMEOUT, "the launch is too large to interpret");
    } while (pass_barrier(m));
}

static void run_grid(machine *m) {
    if (setjmp(m->failed)) return;
    const unsigned *grid = m->job->grid;
    uint64_t count = (uint64_t)grid[0] * grid[1], stride = draw_step(count), block = draw() % count;
    for (uint64_t i = 0; i < count; i++, block = (block + stride) % count) {
        m->block[0] = block % grid[0];
        m->block[1] = block / grid[0];
        run_block(m);
    }
}

int execute(const launch *job, context *owner) {
    static uint32_t launches;
    const kernel *k = job->kernel;
    machine m = {job, k, owner, .now = {++launches, 1, 1, job->threads},
                 .warp_count = (job->threads + WARP - 1) / WARP};
    size_t shared = k->bytes[SHARED];
    m.shared = (region){zeroed(shared + 1), shared, zeroed(history_bytes(shared + 1)), false};
    /* Without a barrier, a warp ends before the next one starts, so they can all use the same registers. */
    size_t stride = k->has_barrier ? k->register_count : 0;
    size_t total = stride * (m.warp_count - 1) + k->register_count;
    lanes *registers = zeroed(total * sizeof *registers);
    uint32_t *written = zeroed(total * sizeof *written);
    for (int i = 0; i < m.warp_count; i++)
        m.warps[i] = (warp){registers + i * stride, written + i * stride, .first_thread = i * WARP};
    run_grid(&m);
    free(written);
    free(registers);
    free(m.shared.history);
    free(m.shared.bytes);
    return m.status;
}
