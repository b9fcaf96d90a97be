/* Compiling and running programs outside the lock, so that other threads record and run theirs meanwhile.
 *
 * The barrier claims its records first. They stay on the list, and keep their inputs alive and unchanged, so
 * later records can be built on their outputs. The work never needs the lock. A thread that cannot go on
 * without those records may therefore wait for it inside, end the claim itself, and find the trace as if the
 * barrier had held the lock all along. */
#include "base/os.h"
#include "trace/batch.h"

static wk_claim *claims;
/* Counts the times that work was done or a claim ended. */
static atomic_uint news;
static atomic_int sleepers;

static void announce(void) {
    news++;
    if (sleepers) wk_os_wake_all(&news);
}

static void await_news(unsigned seen) {
    sleepers++;
    wk_os_wait(&news, seen);
    sleepers--;
}

static void set_claimed(const wk_claim *claim, bool is_claimed) {
    for (int r = 0; r < claim->record_count; r++) {
        wk_record *record = claim->records[r];
        record->is_claimed = is_claimed;
        if (!record->is_parked) wk_the_trace.record_count += is_claimed ? -1 : 1;
    }
}

static void end_claim(wk_claim *claim) {
    wk_claim **link = &claims;
    while (*link != claim) link = &(*link)->next;
    *link = claim->next;
    set_claimed(claim, false);
    if (claim->finish) claim->finish(claim->context);
    announce();
}

void wk_work_aside(wk_claim *claim, void (*work)(void *), void (*finish)(void *), void *context) {
    if (!claim) {
        work(context);
        if (finish) finish(context);
        return;
    }
    claim->finish = finish;
    claim->context = context;
    atomic_store_explicit(&claim->is_done, false, memory_order_relaxed);
    claim->next = claims;
    claims = claim;
    set_claimed(claim, true);

    wk_visit visit = wk_trace_step_out();
    work(context);
    claim->is_done = true;
    announce();
    claim->had_company |= wk_trace_step_in(visit);
    if (!claim->is_revoked) end_claim(claim);
}

static bool is_needed(const wk_claim *claim) {
    for (int r = 0; r < claim->record_count; r++)
        if (claim->records[r]->needed) return true;
    return false;
}

static wk_claim *find_claim(bool only_needed) {
    wk_claim *claim = claims;
    while (claim && only_needed && !is_needed(claim)) claim = claim->next;
    return claim;
}

bool wk_has_claims(bool only_needed) { return find_claim(only_needed) != NULL; }

void wk_revoke_claim(wk_claim *claim) {
    wk_trace_pause_host();
    for (unsigned seen = news; !claim->is_done; seen = news) await_news(seen);
    claim->is_revoked = claim->had_company = true;
    end_claim(claim);
}

void wk_revoke_claims(bool only_needed) {
    for (wk_claim *claim; (claim = find_claim(only_needed));) wk_revoke_claim(claim);
}

void wk_await_claims(void) {
    for (wk_record *record = wk_the_trace.first; record; record = record->later) record->needed = false;
    unsigned seen = news;
    wk_visit visit = wk_trace_step_out();
    await_news(seen);
    wk_trace_step_in(visit);
}
