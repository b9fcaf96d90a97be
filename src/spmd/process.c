#include "spmd/process.h"
#include "base/error.h"
#include <stdatomic.h>

static wk_devices devices = {.count = 1, .local_count = 1};
static const wk_peers *peers;
static _Atomic(wk_program *) last_program;
static atomic_bool has_second_chance;

void wk_process_configure(wk_devices new_devices, const wk_peers *new_peers) {
    devices = new_devices;
    peers = new_peers;
}

wk_devices wk_process_devices(void) { return devices; }

/* Devices that would all do the same do better as one. */
static bool splits_anything(const wk_graph *graph, const wk_sharding *inputs) {
    for (int i = 0; inputs && i < graph->input_count; i++)
        if (inputs[i] != WK_REPLICATED) return true;
    for (wk_id id = 0; devices.count > 1 && id < graph->node_count; id++)
        if (graph->nodes[id].op == WK_OP_shard && graph->nodes[id].attributes[0] != WK_REPLICATED)
            return true;
    return false;
}

wk_status wk_process_compile(const wk_graph *graph, const wk_sharding *inputs, const wk_sharding *outputs,
                             const wk_settings *settings, wk_program **program, wk_error *error) {
    if (!splits_anything(graph, inputs)) return wk_program_get(graph, settings, program, error);
    wk_spmd_request request = {devices, peers ? &peers->transport : NULL, inputs, outputs};
    return wk_spmd_compile(graph, &request, settings, program, error);
}

bool wk_process_shares(const wk_program *program) { return peers && wk_program_is_partitioned(program); }

static void remember(wk_program *program) {
    wk_program_retain(program);
    wk_program *earlier = atomic_exchange(&last_program, program);
    if (earlier) wk_program_free(earlier);
}

wk_program *wk_process_take_last_program(void) { return atomic_exchange(&last_program, NULL); }

/* A program without collectives could overwrite an input before the others are heard. */
static bool has_collectives(const wk_program *program) {
    const wk_spmd_cost *cost = wk_spmd_program_cost(program, 0);
    for (int kind = 0; kind < WK_COLLECTIVE_COUNT; kind++)
        if (cost->collectives[kind] > 0) return true;
    return false;
}

wk_status wk_process_execute(wk_program *program, uint64_t values, const wk_argument *inputs,
                             void *const *outputs, wk_fault *fault, wk_error *error) {
    if (wk_program_is_partitioned(program)) remember(program);
    if (!wk_process_shares(program)) return wk_program_execute(program, inputs, outputs, fault, error);
    void *context = peers->transport.context;
    WK_TRY(peers->announce(context, (wk_intent){wk_spmd_fingerprint(program), values}, error));
    wk_status status = has_collectives(program) ? WK_OK : peers->confirm(context, error);
    if (status == WK_OK) status = wk_program_execute(program, inputs, outputs, fault, error);
    if (peers->conclude(context)) has_second_chance = true;
    return status;
}

bool wk_process_take_second_chance(void) { return atomic_exchange(&has_second_chance, false); }
