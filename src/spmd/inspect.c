/* What a partitioned program tells about itself. */
#include "spmd/partitioned.h"
#include <inttypes.h>

enum { MOST_MEMBERS_SHOWN = 8 };

static const wk_partitioned *inside(const wk_program *program) { return (const wk_partitioned *)program; }

bool wk_program_is_partitioned(const wk_program *program) {
    return program->run_subprograms == wk_run_partitioned;
}

uint64_t wk_spmd_fingerprint(const wk_program *program) { return inside(program)->fingerprint; }

const wk_spmd_cost *wk_spmd_program_cost(const wk_program *program, int local) {
    return &inside(program)->plans[local].cost;
}

static void describe_transfer(const wk_transfer *transfer, wk_text *text) {
    wk_text_add(text, "%s of %s[%" PRId64 "]", wk_collective_names[transfer->kind],
                wk_dtype_name(transfer->dtype), transfer->count);
    if (transfer->exchange_count > 1) wk_text_add(text, " (%d values)", transfer->exchange_count);
    if (transfer->kind == WK_permute) {
        wk_text_add(text, " from %d, to %d\n", transfer->source, transfer->destination);
        return;
    }
    const wk_group *group = transfer->group;
    for (int i = 0; i < group->count && i < MOST_MEMBERS_SHOWN; i++)
        wk_text_add(text, "%s%d", i ? "," : " among ", group->members[i]);
    wk_text_add(text, "%s\n", group->count > MOST_MEMBERS_SHOWN ? ",..." : "");
}

void wk_spmd_describe(const wk_program *program, wk_text *text) {
    const wk_partitioned *self = inside(program);
    const wk_device_plan *plan = &self->plans[0];
    for (int i = 0; i < self->step_count; i++) {
        const wk_action *step = &self->steps[i];
        const wk_program *subprogram = plan->subprograms[i].program;
        if (subprogram)
            wk_text_add(text, "compute %d step%s\n", subprogram->step_count,
                        subprogram->step_count == 1 ? "" : "s");
        if (step->kind == WK_WAIT) wk_text_add(text, "wait #%d\n", step->bucket);
        if (step->kind != WK_START) continue;
        wk_text_add(text, "start #%d: ", step->bucket);
        describe_transfer(&plan->transfers[step->bucket], text);
    }
}
