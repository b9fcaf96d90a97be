"""Where a result may differ from eager's by more than OpInfo's tolerance, and why."""

import re
from typing import NamedTuple

# These may apply to any entry, and `checks` establishes each for the very call.
NEARER, AS_NEAR, TRACING = "nearer", "as near", "tracing"
REASONS = {
    NEARER: "Eager is the one that rounds: Wick is within the tolerance of eager's float64 result",
    AS_NEAR: "Both round by more than the tolerance: against float64, Wick's error is at most twice "
    "eager's largest",
    TRACING: "The `aot_eager` backend differs in the same way, so Dynamo or AOTAutograd is the cause",
    "Philox": "The device has its own generator, so values are not compared",
    "uninitialised": "The contents are unspecified, so values are not compared",
}


def why_no_values(entry, front_end, is_random):
    if re.fullmatch(r"(new_)?empty(_like|_strided|_permuted)?|resize_(as_)?", entry):
        return "uninitialised"
    return "Philox" if is_random and front_end == "device" else None


class Known(NamedTuple):
    name: str
    reason: str
    # Patterns: for whole names, for how the mismatch's message starts, and for the rest of the call.
    entries: str
    mismatch: str
    dtypes: str = ".*"
    front_ends: str = ".*"
    kinds: str = ".*"
    # For values: a bound on differences, over eager's largest element or 1; and whether infinities and NaNs
    # may stand elsewhere.
    within: float = 0
    moves_nans: bool = False


KNOWN = (
    Known(
        "sparse",
        "The device has no sparse tensors, and says so",
        r"sparse\..*|to_sparse",
        "error: NotImplementedError",
        front_ends="device",
    ),
)
REASONS |= {
    known.name: known.reason + (f"; at most {known.within:g} of the largest element" if known.within else "")
    for known in KNOWN
}


def find(entry, dtype, front_end, kind, mismatch):
    for known in KNOWN:
        patterns = (known.entries, known.dtypes, known.front_ends, known.kinds)
        if (
            all(map(re.fullmatch, patterns, (entry, str(dtype).removeprefix("torch."), front_end, kind)))
            and re.match(known.mismatch, str(mismatch))
            and (mismatch.size is None or mismatch.size <= known.within)
            and (mismatch.is_finite or known.moves_nans)
        ):
            return known.name
    return None
