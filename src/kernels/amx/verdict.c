#include "kernels/amx/verdict.h"
#include "base/cpu.h"
#include "base/os.h"
#include "base/words.h"

enum { UNDECIDED, USED, UNUSED };

static atomic_int verdict;

/* Threads that come together each check, so that none waits, and all keep the first verdict. */
bool wk_uses_amx(bool (*passes_check)(void)) {
    if (verdict == UNDECIDED) {
        const bool is_usable =
            !wk_is_switched_off("WICK_AMX") && wk_has_amx() && wk_os_permits_amx() && passes_check();
        atomic_compare_exchange_strong(&verdict, &(int){UNDECIDED}, is_usable ? USED : UNUSED);
    }
    return verdict == USED;
}

void wk_forget_amx_verdict(void) { verdict = UNDECIDED; }
