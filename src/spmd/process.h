/* The devices of this process, and how the front ends compile and run a graph that may be sharded. */
#ifndef WK_SPMD_PROCESS_H
#define WK_SPMD_PROCESS_H

#include "spmd/spmd.h"

/* What a process is about to run. All must say the same before data moves between them. */
typedef struct {
    uint64_t program, values;
} wk_intent;

/* The other processes. `announce` tells them of a run, without waiting; if it succeeds, `conclude` follows
 * that run. `confirm` waits for them, and fails if one has announced something else. So does a collective's
 * start. `conclude` says whether they disagreed, all gave `values`, and all have since freed their garbage.
 */
typedef struct {
    wk_transport transport;
    wk_status (*announce)(void *context, wk_intent intent, wk_error *error);
    wk_status (*confirm)(void *context, wk_error *error);
    bool (*conclude)(void *context);
} wk_peers;

/* Until the first call there is one device. `peers` is NULL if all devices are local, and else lasts for
 * good. No sharded value or partitioned program from before may be used afterwards. */
void wk_process_configure(wk_devices devices, const wk_peers *peers);
wk_devices wk_process_devices(void);

/* wk_spmd_compile if an input or a node is split; else wk_program_get. The lists are as in wk_spmd_request.
 */
wk_status wk_process_compile(const wk_graph *graph, const wk_sharding *inputs, const wk_sharding *outputs,
                             const wk_settings *settings, wk_program **program, wk_error *error);

/* Whether other processes take part in the program's runs. */
bool wk_process_shares(const wk_program *program);

/* wk_program_execute, in step with the other processes. `values` is a hash of the arguments that must be
 * equal in all of them, or 0 from a caller that cannot try again. */
wk_status wk_process_execute(wk_program *program, uint64_t values, const wk_argument *inputs,
                             void *const *outputs, wk_fault *fault, wk_error *error);

/* Whether the processes disagreed on the last run, and all now get this answer. Results that are garbage in
 * all of them, but not yet freed in some, make their graphs differ: they may agree on a new one. */
bool wk_process_take_second_chance(void);

/* Hands over the partitioned program that ran last; NULL if none has run since the last call. */
wk_program *wk_process_take_last_program(void);

#endif
