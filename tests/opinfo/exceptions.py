"""Where a result may differ from eager's by more than OpInfo's tolerance, and why."""

import re
from typing import NamedTuple

# These apply to any entry, and `checks` establishes each for the very call.
NEARER, AS_NEAR, TRACING, PHILOX = "nearer", "as near", "tracing", "Philox"
REASONS = {
    NEARER: "Within the tolerance of eager's float64 result, where eager's own is not",
    AS_NEAR: "Both round by more than the tolerance; Wick's error against float64 is at most twice eager's largest",
    TRACING: "The `aot_eager` backend differs in the same way, so the graph is already unlike eager",
    PHILOX: "The device has its own generator, so only shapes, dtypes, strides and errors are compared",
}


class Known(NamedTuple):
    name: str
    entries: str  # a pattern
    mismatch: str  # a pattern for how the message starts
    reason: str
    front_end: str | None = None
    dtypes: str = ".*"


KNOWN = (
    Known(
        "uninitialised",
        r"(new_)?empty(_like|_strided|_permuted)?|resize_(as_)?",
        "values",
        "The contents are unspecified",
    ),
    Known(
        "sparse",
        r"sparse\..*|to_sparse",
        "error: NotImplementedError",
        "The device has no sparse tensors, and says so",
        front_end="device",
    ),
)
REASONS |= {known.name: known.reason for known in KNOWN}


def find(entry, dtype, front_end, mismatch):
    for known in KNOWN:
        if (
            re.fullmatch(known.entries, entry)
            and re.match(known.mismatch, str(mismatch))
            and re.fullmatch(known.dtypes, str(dtype).removeprefix("torch."))
            and known.front_end in (None, front_end)
        ):
            return known.name
    return None
