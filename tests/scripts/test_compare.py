"""The comparison of two versions notices bits and schedules, each alone."""

import argparse

import pytest

from scripts import compare

OPTIONS = argparse.Namespace(quick=True, only="random/device/1.$", schedules=False)


def cases():
    return compare.parse(compare.dump(str(compare.ROOT), OPTIONS))


@pytest.mark.slow
def test_a_pass_that_is_off_changes_schedules_and_no_bits(monkeypatch, capsys):
    old = cases()
    monkeypatch.setenv("WICK_DISABLE_PASSES", "fuse")
    assert compare.compare(old, cases(), OPTIONS) == 0
    report = capsys.readouterr().out
    assert "Bits: 0 of 10" in report and "Schedules: 10 of 10" in report


def test_other_bits_fail_and_other_inputs_are_left_out(capsys):
    def case(given, bits, sample):
        return {"given": given, "results": {"y": {"bits": bits, "sample": sample}}, "schedule": ["loop"]}

    old = {"random/device/10": case("a", "1", [2.0, 1.0]), "random/device/11": case("b", "1", [])}
    new = {"random/device/10": case("a", "2", [2.0, 1.5]), "random/device/11": case("c", "2", [])}
    assert compare.compare(old, new, OPTIONS) == 1
    assert capsys.readouterr().out.splitlines() == [
        "1 cases are left out, as the two were given different inputs",
        "Bits: 1 of 1 cases differ",
        "  random/device/10: y; sampled elements are up to 2.5e-01 of the largest apart",
        "Schedules: 0 of 1 cases differ",
    ]
