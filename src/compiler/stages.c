/* Finds what each share of a step has to wait for: the shares of earlier steps that write what it reads, or
 * touch what it writes. It compares addresses, not values, so memory that the plan reuses is covered too. */
#include "base/numbers.h"
#include "compiler/assemble.h"

enum {
    LOOK_BACK = 12,      /* stages that are compared; all before those are waited for as a whole */
    MOST_LONE_STEPS = 4, /* in a row, of one task each; more are quicker on the leader */
};

/* One array of a step. */
typedef struct {
    wk_region region;
    int port;
    bool writes;
    wk_interval whole;
    wk_interval *by_share; /* or NULL */
} access;

typedef struct {
    const wk_stage *stage;
    int count;
    access accesses[WK_MOST_STAGE_PLACES + 1];
    bool has_tasks[WK_MAX_THREADS];
} footprint;

typedef struct {
    const wk_schedule *schedule;
    wk_arena *arena;
    int threads;
    footprint recent[LOOK_BACK + 1];
    /* Stages are numbered from 1. By share: the latest that it has seen each other finish, and all. */
    int *known, known_of_all[WK_MAX_THREADS];
} planner;

static footprint *footprint_of(planner *self, int number) { return &self->recent[number % (LOOK_BACK + 1)]; }

static int64_t count_tasks(const wk_schedule *schedule, const wk_step *step) {
    if (step->kind != WK_RUNS_TASKS || step->place_count > WK_MOST_STAGE_PLACES) return 0;
    const wk_family *family = wk_task_family(schedule, step->first_task);
    return !family               ? wk_loop_stage_tasks(&step->work)
           : family->stage_tasks ? family->stage_tasks(&step->work)
                                 : 0;
}

static void list_accesses(const planner *self, const wk_step *step, footprint *made) {
    const wk_schedule *schedule = self->schedule;
    made->count = 0;
    for (const wk_task *task = &schedule->tasks[step->first_task]; task <= &schedule->tasks[step->last_task];
         task++)
        for (const wk_reference *it = task->references; it < task->references + task->reference_count; it++) {
            const wk_buffer *buffer = it->value == WK_NO_VALUE ? NULL : schedule->buffers[it->value];
            access *next = &made->accesses[made->count++];
            *next = (access){0};
            if (!buffer || buffer->region > WK_IN_OUTPUT) continue;
            const int64_t first = (int64_t)buffer->offset;
            *next = (access){buffer->region,
                             buffer->region == WK_IN_ARENA ? 0 : buffer->port,
                             it->writes,
                             {first, buffer->bytes ? first + (int64_t)buffer->bytes : INT64_MAX},
                             NULL};
        }
    const int64_t first = (int64_t)step->shared_offset;
    made->accesses[made->count++] =
        (access){WK_IN_ARENA, 0, true, {first, first + (int64_t)step->own_scratch}, NULL};
}

/* Each share gets the hull of its tasks' bounds. */
static void bound_shares(const planner *self, const wk_step *step, footprint *made) {
    const wk_family *family = wk_task_family(self->schedule, step->first_task);
    for (int share = 0; share < self->threads; share++) {
        const wk_interval tasks = wk_tasks_of_share(made->stage, self->threads, share);
        made->has_tasks[share] = tasks.first < tasks.end;
        for (int64_t task = tasks.first; family && family->bound_task && task < tasks.end; task++) {
            wk_interval bytes[WK_MOST_STAGE_PLACES];
            for (int i = 0; i < step->place_count; i++) bytes[i].end = 0;
            family->bound_task(&step->work, task, bytes);
            for (int i = 0; i < step->place_count; i++) {
                access *array = &made->accesses[i];
                if (!array->by_share) array->by_share = WK_NEW(self->arena, wk_interval, self->threads);
                const int64_t start = step->places[i].offset;
                const wk_interval own = bytes[i].end
                                            ? (wk_interval){start + bytes[i].first, start + bytes[i].end}
                                            : array->whole,
                                  before = task > tasks.first ? array->by_share[share] : own;
                array->by_share[share] =
                    (wk_interval){wk_min(own.first, before.first), wk_max(own.end, before.end)};
            }
        }
    }
}

static bool overlap(wk_interval a, wk_interval b) { return wk_max(a.first, b.first) < wk_min(a.end, b.end); }

static bool conflict(const access *a, const access *b) {
    return (a->writes || b->writes) && a->region == b->region && a->port == b->port &&
           overlap(a->whole, b->whole);
}

static bool depends_on(const footprint *later, const footprint *earlier) {
    for (int i = 0; i < later->count; i++)
        for (int j = 0; j < earlier->count; j++)
            if (conflict(&later->accesses[i], &earlier->accesses[j])) return true;
    return false;
}

static wk_interval part_of(const access *array, int share) {
    return array->by_share ? array->by_share[share] : array->whole;
}

/* Widens each later share's range of the earlier shares that it conflicts with. */
static void find_shares(const footprint *later, const access *a, const footprint *earlier, const access *b,
                        int threads, wk_interval *ranges) {
    for (int share = 0; share < threads; share++) {
        wk_interval *range = &ranges[share];
        for (int other = 0; later->has_tasks[share] && other < threads; other++) {
            if (other >= range->first && other < range->end)
                other = (int)range->end - 1;
            else if (earlier->has_tasks[other] && overlap(part_of(a, share), part_of(b, other)))
                *range = (wk_interval){wk_min(range->first, other), wk_max(range->end, other + 1)};
        }
    }
}

/* Later stages come first, so the last wait can stand for all that find no room. */
static void add_wait(planner *self, wk_wait *waits, int share, int number, int earlier, wk_interval range) {
    int *known = &self->known[share * self->threads];
    known[share] = number;
    while (range.first < range.end && known[range.first] >= earlier) range.first++;
    while (range.first < range.end && known[range.end - 1] >= earlier) range.end--;
    if (range.first >= range.end) return;
    for (int64_t other = range.first; other < range.end; other++)
        known[other] = (int)wk_max(known[other], earlier);
    wk_wait *wait = waits;
    while (wait->back && wait < waits + WK_MOST_WAITS - 1) wait++;
    if (!wait->back) *wait = (wk_wait){(uint16_t)(number - earlier), UINT8_MAX, 0};
    wait->first = (uint8_t)wk_min(wait->first, range.first);
    wait->last = (uint8_t)wk_max(wait->last, range.end - 1);
}

/* Whoever waits for a stage of one task need not look at what that has waited for. */
static void inherit_waits(planner *self, int share, int lone) {
    int *known = &self->known[(ptrdiff_t)share * self->threads];
    const int *inherited = &self->known[(ptrdiff_t)lone * self->threads];
    for (int other = 0; other < self->threads; other++)
        if (other != lone) known[other] = (int)wk_max(known[other], inherited[other]);
}

/* `first` is the number of the first stage since the last barrier. */
static void find_waits(planner *self, int first, int number) {
    const footprint *later = footprint_of(self, number);
    const int threads = self->threads;
    for (int earlier = number - 1; earlier >= wk_max(first, number - LOOK_BACK); earlier--) {
        const footprint *before = footprint_of(self, earlier);
        wk_interval ranges[WK_MAX_THREADS];
        for (int share = 0; share < threads; share++) ranges[share] = (wk_interval){threads, 0};
        for (const access *a = later->accesses; a < later->accesses + later->count; a++)
            for (const access *b = before->accesses; b < before->accesses + before->count; b++)
                if (conflict(a, b)) find_shares(later, a, before, b, threads, ranges);
        for (int share = 0; share < threads; share++) {
            if (!later->has_tasks[share]) continue;
            int *all = &self->known_of_all[share];
            if (earlier == number - LOOK_BACK / 2 && wk_max(*all, first - 1) < number - LOOK_BACK - 1)
                ranges[share] = (wk_interval){0, threads};
            if (ranges[share].end - ranges[share].first == threads) *all = (int)wk_max(*all, earlier);
            add_wait(self, later->stage->waits[share], share, number, earlier, ranges[share]);
            if (earlier == number - 1 && before->stage->tasks == 1 && ranges[share].end)
                inherit_waits(self, share, before->stage->rotation);
        }
    }
}

/* A kernel that leaves threads idle and needs nothing of the step before starts a branch. That goes to other
 * threads, so that the two run side by side. */
static int choose_rotation(planner *self, const wk_step *step, int first, int number) {
    if (number == first || step->stage->tasks >= self->threads) return 0;
    const footprint *before = footprint_of(self, number - 1);
    const bool starts_branch = !self->schedule->tasks[step->first_task].is_loop &&
                               before->stage->tasks < self->threads &&
                               !depends_on(footprint_of(self, number), before);
    return (before->stage->rotation + starts_branch) % self->threads;
}

/* The step with several tasks that can follow this one with no barrier; else 0. */
static int next_shared_step(const wk_program *program, const int64_t *tasks, int index) {
    for (int lone = 0; ++index < program->step_count;) {
        if (program->steps[index].stored) continue;
        if (tasks[index] > 1) return index;
        if (!tasks[index] || ++lone > MOST_LONE_STEPS) break;
    }
    return 0;
}

void wk_plan_stages(wk_program *program, const wk_schedule *schedule, wk_arena *arena) {
    const int threads = program->target.threads;
    if (!program->is_parallel || threads < 2 || threads > WK_MAX_THREADS || program->step_count < 2) return;
    int64_t *tasks = WK_NEW(arena, int64_t, program->step_count);
    for (int i = 0; i < program->step_count; i++) tasks[i] = count_tasks(schedule, &program->steps[i]);
    planner *self = NULL;
    for (int start = 0, last, number = 1; start < program->step_count; start = last + 1) {
        last = start;
        for (int next; tasks[start] > 1 && (next = next_shared_step(program, tasks, last));) last = next;
        if (last == start) continue;
        if (!self) {
            self = WK_NEW(arena, planner, 1);
            self->schedule = schedule, self->arena = arena, self->threads = threads;
            self->known = WK_NEW(arena, int, threads *threads);
        }
        wk_stage *stage = WK_NEW(&program->arena, wk_stage, last - start + 2);
        for (int i = start, first = number; i <= last; i++) {
            wk_step *step = &program->steps[i];
            if (step->stored) continue;
            *stage = (wk_stage){tasks[i], 0, i,
                                wk_arena_alloc(&program->arena, sizeof *stage->waits * (size_t)threads)};
            footprint *made = footprint_of(self, number);
            made->stage = step->stage = stage;
            list_accesses(self, step, made);
            stage++->rotation = choose_rotation(self, step, first, number);
            bound_shares(self, step, made);
            find_waits(self, first, number++);
        }
    }
}
