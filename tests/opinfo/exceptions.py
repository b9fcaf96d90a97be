"""Where a result may differ from eager's by more than OpInfo's tolerance, and why."""

import math
import re
from typing import NamedTuple

# These may apply to any entry, and `checks` establishes each for the very call.
NEARER, AS_NEAR, TRACING, IDLE_STRIDES = "nearer", "as near", "tracing", "idle strides"
REASONS = {
    NEARER: "Eager is the one that rounds: Wick is within the tolerance of eager's float64 result",
    AS_NEAR: "Both round by more than the tolerance: against float64, Wick's error is at most twice "
    "eager's largest",
    TRACING: "The `aot_eager` backend differs in the same way, so Dynamo or AOTAutograd is the cause",
    IDLE_STRIDES: "A dimension of size 1 has another stride, which moves no element",
    "Philox": "The device has its own generator, so values are not compared",
    "uninitialised": "The contents are unspecified, so values are not compared",
}


def why_no_values(entry, front_end, is_random):
    if re.fullmatch(r"(new_)?empty(_like|_strided|_permuted)?|resize_(as_)?", entry):
        return "uninitialised"
    return "Philox" if is_random and front_end != "compile" else None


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
        "mean of infinities",
        "With an infinite input, Wick's mean is infinite, and eager's running update makes it NaN",
        r"(var|std)_mean.*|native_(group|layer|batch)_norm|_native_batch_norm_legit|_batch_norm_with_update",
        "values",
        kinds="special",
        moves_nans=True,
    ),
    Known(
        "order of infinities",
        "With operands that are not finite, the order of operations, and whether a zero is skipped, "
        "decide which results are NaN",
        r"nn\.functional\.(conv.*|bilinear|(group|batch|instance)_norm)|.*_aa|.*scaled_dot_product.*",
        "values",
        kinds="special",
        moves_nans=True,
    ),
    Known(
        "mode of NaNs",
        "Eager sorts NaNs with a comparison that does not order them, so its mode is arbitrary",
        "mode",
        "values",
        kinds="special",
        within=math.inf,
        moves_nans=True,
    ),
    Known(
        "strided targets",
        "Eager finds the start of each concatenated target without their stride",
        r"nn\.CTCLoss|nn\.functional\.ctc_loss",
        "values|gradients",
        kinds="noncontiguous",
        within=math.inf,
        moves_nans=True,
    ),
    Known(
        "cancellation",
        "The samples make large terms cancel, which magnifies another order of summation",
        r"cov|linalg\.householder_product|.*flash_attention_for_cpu|nn\.(Multihead|Transformer).*",
        "values|gradients",
        dtypes="float32",
        within=1e-4,
    ),
    Known(
        "saved statistics",
        "The statistics are saved in half precision, and a batch of two or three magnifies their rounding",
        r"(_?native_|_)batch_norm.*",
        "gradients",
        dtypes="b?float16",
        within=2e-2,
    ),
)
REASONS |= {
    known.name: known.reason
    + (f"; at most {known.within:g} of the largest element" if 0 < known.within < 1 else "")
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
