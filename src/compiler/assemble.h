/* From a schedule to a program. The escapes of all arenas are set. */
#ifndef WK_COMPILER_ASSEMBLE_H
#define WK_COMPILER_ASSEMBLE_H

#include "base/text.h"
#include "passes/schedule.h"
#include "runtime/step.h"

/* An output of any layout is ordered as its node's entry of `layouts` is; without those, row-major. */
wk_signature wk_signature_of(const wk_graph *graph, const wk_map *layouts, wk_arena *arena);
/* Gives the program its signature and steps. */
void wk_assemble(wk_program *program, const wk_schedule *schedule, bool reuses_memory, wk_arena *arena);
/* Has the program take its last inputs, the outputs of wk_fold_frozen's prelude `graph`, from the store. They
 * leave its signature.
 */
void wk_attach_prelude(wk_program *program, const wk_graph *graph, const wk_settings *settings,
                       wk_arena *arena);
/* For profiles: JSON, in the program's arena. "tasks" have a name, a source, flops, a shape, the format of a
 * quantized weight, and the [value, bytes] that they read and write. "steps" are [first task, last task, is a
 * copy], packs apart. "buffers" are [offset, bytes, first task, last task]. */
const char *wk_describe(wk_program *program, const wk_schedule *schedule);
/* Such a program is always described, so that a user can ask which layers stay in float. */
bool wk_has_int8_layers(const wk_graph *graph);
/* One line, without its end: a kernel's node, or a loop's space and instructions. */
void wk_print_task(wk_text *text, const wk_schedule *schedule, const wk_task *task);
/* The same for a step's tasks, in the program's arena. */
const char *wk_label(wk_program *program, const wk_schedule *schedule, const wk_task *first,
                     const wk_task *last);

/* Plans loops into the program's arena, and notes whether it needs its threads. The layers of a model have
 * the same loops, so the latest are remembered: their tables must last as long as `arena`. */
typedef struct {
    wk_program *program;
    wk_arena *arena;
    struct wk_planned_loop *latest[256];
} wk_loop_planner;

wk_work wk_prepare_loop(wk_loop_planner *planner, const wk_loop *loop);
/* For these two, the addresses are those of the group's loops, one after the other. */
wk_work wk_prepare_joined_loops(wk_loop_planner *planner, const wk_schedule *schedule,
                                const wk_task_group *group);
wk_work wk_prepare_row_tiles(wk_loop_planner *planner, const wk_schedule *schedule,
                             const wk_task_group *group);
/* As a family's stage_tasks, for the work of all three. */
int64_t wk_loop_stage_tasks(const wk_work *work);

/* Once all is placed: lets the steps that can be stages run without barriers between them. */
void wk_plan_stages(wk_program *program, const wk_schedule *schedule, wk_arena *arena);

#endif
