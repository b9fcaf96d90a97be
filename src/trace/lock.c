/* The one lock on the trace. A thread that holds it never waits for the host or calls code of the host's
 * users, so the host's own lock and this one cannot deadlock, and a fork can always take it. The exception
 * is a program that other processes share: its collectives call the host. */
#include "trace/state.h"
#include <pthread.h>

wk_trace wk_the_trace;
_Thread_local wk_witness *wk_the_witness;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static wk_host host;
static _Atomic(wk_chore *) inside_chores;

static wk_visit current;
static int64_t turn;

static void lock(void) { pthread_mutex_lock(&mutex); }

static void unlock(void) {
    turn++;
    pthread_mutex_unlock(&mutex);
}

/* A child has none of the threads that would end their claims. */
static void prepare_to_fork(void) {
    lock();
    current.paused = true; /* the host cannot be paused here */
    wk_revoke_claims(false);
    current.paused = false;
}

void wk_trace_start(const wk_host *given) {
    host = *given;
    pthread_atfork(prepare_to_fork, unlock, unlock);
}

static void run_chores(wk_chore *next) {
    while (next) {
        wk_chore *chore = next;
        next = next->next;
        chore->run(chore);
    }
}

void wk_run_inside_chores(void) {
    if (atomic_load_explicit(&inside_chores, memory_order_relaxed))
        run_chores(atomic_exchange(&inside_chores, NULL));
}

static void pause_host(wk_visit *pausing) {
    if (pausing->paused) return;
    pausing->pause = host.pause(&pausing->threads);
    pausing->paused = true;
}

static wk_visit end_visit(void) {
    wk_visit ending = current;
    ending.turn = turn + 1;
    current = (wk_visit){0};
    unlock();
    return ending;
}

wk_visit wk_trace_step_out(void) {
    pause_host(&current);
    return end_visit();
}

bool wk_trace_step_in(wk_visit visit) {
    lock();
    wk_chore **end = &visit.outside_chores;
    while (current.outside_chores && *end) end = &(*end)->next;
    if (current.outside_chores) *end = current.outside_chores; /* a fork has left them */
    current = visit;
    return turn != visit.turn;
}

void wk_trace_enter(void) {
    if (pthread_mutex_trylock(&mutex) != 0) {
        wk_visit waiting = {0};
        pause_host(&waiting);
        wk_trace_step_in(waiting);
    }
    wk_run_inside_chores();
}

int64_t wk_trace_thread(void) {
    static int64_t count;
    static _Thread_local int64_t number;
    return number ? number : (number = ++count);
}

int wk_trace_pause_host(void) {
    pause_host(&current);
    return current.threads;
}

void wk_trace_leave(void) {
    wk_run_inside_chores();
    wk_visit ending = end_visit();
    if (ending.paused) host.resume(ending.pause);
    run_chores(ending.outside_chores);
}

void wk_chore_run_inside(wk_chore *chore) {
    if (pthread_mutex_trylock(&mutex) == 0) {
        chore->run(chore);
        wk_trace_leave();
        return;
    }
    chore->next = atomic_load(&inside_chores);
    while (!atomic_compare_exchange_weak(&inside_chores, &chore->next, chore)) continue;
}

void wk_chore_run_outside(wk_chore *chore) {
    chore->next = current.outside_chores;
    current.outside_chores = chore;
}
