"""The journal's records as text, and as docs/coverage.md."""

from collections import Counter, defaultdict

import torch

from opinfo import exceptions
from opinfo.entries import ENTRIES, FOREACH, MODULES, OPERATORS
from opinfo.front_ends import FRONT_ENDS

DTYPES = (
    *("float32", "float64", "bfloat16", "float16", "int64", "int32", "int16", "int8", "uint8", "bool"),
    *("complex64", "complex128"),
)
_GROUPS = {
    "`op_db`": OPERATORS,
    "`op_db` outside linalg, FFT, sparse and complex": [entry for entry in OPERATORS if not entry.family],
    "`module_db`": MODULES,
    "`_foreach_` ops": FOREACH,
}


def _short(names):
    return sorted({name.removeprefix("aten::") for name in names})


def line(job, record):
    notes = [f"{part} fall back: {' '.join(_short(ops))}" for part, ops in record["fallbacks"].items() if ops]
    notes += [f"{count} × {name}" for name, count in record["exceptions"].items()]
    notes += [f"{record['failed']} FAILED"] * bool(record["failed"])
    heading = f"{' '.join(job)} ({record['seconds']} s): {'; '.join(notes) or 'native'}"
    return "\n    ".join([heading, *record["failures"]])


def _is_native(record, *parts):
    return not record["failed"] and not any(record["fallbacks"][part] for part in parts)


def _share(records, *parts):
    native = sum(_is_native(record, *parts) for record in records)
    return f"{native} of {len(records)} ({native / len(records):.1%})" if records else ""


def _table(heading, rows):
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (heading, ["---"] * len(heading), *rows))


def _of(records, entries, dtype, front_end):
    return [records[job] for entry in entries if (job := (entry.name, dtype, front_end)) in records]


def _shares(records):
    differentiable = [record for record in records if "gradient" in record["calls"]]
    return [
        _share(records, "samples"),
        _share(differentiable, "samples", "gradients"),
        _share(records, "samples", "gradients", "variants"),
    ]


_SHARES = ["Native", "Native gradients", "Native in every form"]


def summary(records):
    rows = [
        [group, front_end, *_shares(chosen)]
        for group, entries in _GROUPS.items()
        for front_end in FRONT_ENDS
        if (chosen := _of(records, entries, "float32", front_end))
    ]
    return f"{_table(['Float32 entries', 'Front end', *_SHARES], rows)}\n\n{_what_ran(records)}"


def _what_ran(records):
    rows = []
    for dtype in DTYPES:
        supported = sum(entry.supports(getattr(torch, dtype)) for entry in ENTRIES.values())
        for front_end in FRONT_ENDS:
            if chosen := _of(records, ENTRIES.values(), dtype, front_end):
                calls = sum((Counter(record["calls"]) for record in chosen), Counter())
                others = calls["noncontiguous"] + calls["special"] + calls["in-place"] + calls["out"]
                limits = Counter(", ".join(str(limit or "all") for limit in r["limits"]) for r in chosen)
                per_entry = "; ".join(f"{text} ({count})" for text, count in limits.most_common())
                counts = [calls["sample"], others, calls["gradient"], calls["error"]]
                failed = sum(record["failed"] for record in chosen)
                native = _share(chosen, "samples", "gradients")
                rows.append(
                    [dtype, front_end, f"{len(chosen)} of {supported}", per_entry, *counts, failed, native]
                )
    heading = ["Dtype", "Front end", "Entries", "Limits", "Samples", "Other forms", "Gradients", "Errors"]
    return _table([*heading, "Failed", "Native, with gradients"], rows)


def _quoted(names):
    return ", ".join(f"`{name}`" for name in names)


def _fallbacks(records):
    """One row for the entries that fall back alike."""
    by_entry = defaultdict(lambda: defaultdict(set))
    for job, record in records.items():
        for part, names in record["fallbacks"].items() if job.dtype == "float32" else ():
            if names and not (part != "samples" and record["fallbacks"]["samples"]):
                by_entry[job.entry][job.front_end].add(part)
    rows = defaultdict(list)
    for name, parts in sorted(by_entry.items()):
        cells = [
            ", ".join(sorted(parts[end])) or ("native" if (name, "float32", end) in records else "not run")
            for end in FRONT_ENDS
        ]
        rows[ENTRIES[name].family or "other", *cells].append(name)
    heading = ["Family", "On the device", "Under `torch.compile`", "Entries"]
    return _table(heading, [[*key, _quoted(names)] for key, names in sorted(rows.items())])


def _differences(records):
    users = defaultdict(lambda: defaultdict(set))
    for job, record in records.items():
        for name in record["exceptions"]:
            users[name][job.entry].add(job.dtype)
    rows = []
    for name, reason in exceptions.REASONS.items():
        single = sorted(entry for entry, dtypes in users[name].items() if "float32" in dtypes)
        if users[name]:
            rows.append([reason, _quoted(single), _quoted(sorted(users[name].keys() - single))])
    return _table(["Reason", "In float32", "Only in other dtypes"], rows)


def page(records):
    records = {job: record for job, record in records.items() if job.entry in ENTRIES}
    failed = sorted({job.entry for job, record in records.items() if record["failed"]})
    native = [
        name
        for name in sorted(ENTRIES)
        if len(own := [r for end in FRONT_ENDS for r in _of(records, [ENTRIES[name]], "float32", end)]) == 2
        and all(_is_native(record, "samples", "gradients", "variants") for record in own)
    ]
    builds = len({record.get("code") for record in records.values()})
    origin = f" The results are from {builds} builds of Wick, not one." if builds > 1 else ""
    return f"""# Operator coverage

`make opinfo` writes this page from PyTorch {torch.__version__.partition("+")[0]}'s own samples.
`tests/opinfo/__main__.py` says what it compares and how to run it.

## Totals

An entry is native if none of its samples falls back, contiguous or not. Gradients count among the entries
that have them. "Every form" adds special values, and the in-place and `out=` variants. "Limits" are the most
samples taken of one entry, and of how many of those the other forms ran; the number of such entries is in
brackets. The five `jiterator` entries are left out, as they run only on CUDA.

{summary(records)}

Failed: {_quoted(failed) or "none"}.{origin}

## What falls back in float32

A cell names the calls of which at least one falls back. A graph break in Dynamo counts as a fallback.

{_fallbacks(records)}

## What differs

{_differences(records)}

## What is native in float32, in every form and on both front ends

{_quoted(native)}
"""
