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

/* What the thread that holds the lock has to see to when it leaves. */
typedef struct {
    bool paused;
    void *pause;
    int threads;
    wk_chore *outside_chores;
} visit;

static visit current;

static void lock(void) { pthread_mutex_lock(&mutex); }
static void unlock(void) { pthread_mutex_unlock(&mutex); }

void wk_trace_start(const wk_host *given) {
    host = *given;
    pthread_atfork(lock, unlock, unlock);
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

static void pause_host(visit *pausing) {
    if (pausing->paused) return;
    pausing->pause = host.pause(&pausing->threads);
    pausing->paused = true;
}

void wk_trace_enter(void) {
    if (pthread_mutex_trylock(&mutex) != 0) {
        visit waiting = {0};
        pause_host(&waiting);
        lock();
        current = waiting;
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
    visit ending = current;
    current = (visit){0};
    unlock();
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
