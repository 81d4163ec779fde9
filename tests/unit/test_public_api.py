"""What was public in a release keeps working. Add to tests/stored/api-*.txt, and never change a line."""

import argparse
import platform

import pytest

from support import ROOT
from support.signatures import broken, command_lines, describe


def test_every_stored_signature_holds(monkeypatch):
    monkeypatch.setenv("TORCHSPILL_KERNELS", "reference")  # No build is needed.
    stored = [line for path in ROOT.glob("tests/stored/api-*.txt") for line in path.read_text().splitlines()]
    assert "torchspill.manage(model, budget='auto', **options)" in stored
    if platform.machine() != "x86_64":
        stored = [line for line in stored if "--instruction-set may be avx" not in line]
    assert broken(stored, describe()) == []


OLD = ["f(a, b=1, *, c='x')", "g(*items, **options)", "E derives from builtins.ValueError", "S has size"]


def with_one_changed(line):
    return [line if line[0] == old[0] else old for old in OLD]


@pytest.mark.parametrize(
    "line",
    [
        "f(a, b=1, d=None, *, c='x')",
        "f(a, b=1, *, d=0, c='x')",
        "f(a, b=1, c='x')",
        "f(a=0, b=1, *more, c='x', **others)",
        "g(*renamed, new=1, **also)",
    ],
)
def test_growth_passes(line):
    assert broken(OLD, [*with_one_changed(line), "new(a)", "S has more"]) == []


@pytest.mark.parametrize(
    "line",
    [
        "f(a, *, c='x')",
        "f(a, b=1)",
        "f2(a, b=1, *, c='x')",
        "f(z, b=1, *, c='x')",
        "f(a, b=1, *, z='x')",
        "f(b=1, a=0, *, c='x')",
        "f(a, d=0, b=1, *, c='x')",
        "f(a, b=2, *, c='x')",
        "f(a, b=True, *, c='x')",
        "f(a, b, *, c='x')",
        "f(a, b=1, *, c='x', d)",
        "f(a, *, b=1, c='x')",
        "f(a, /, b=1, *, c='x')",
        "g(first=None, *items, **options)",
        "g(*items)",
        "E derives from builtins.TypeError",
        "S has nbytes",
    ],
)
def test_a_break_fails(line):
    assert broken(OLD, with_one_changed(line)) == [old for old in OLD if old[0] == line[0]]


@pytest.mark.parametrize(
    ("flags", "passes"),
    [
        ({"--dtype": {"choices": ["a", "b", "c"]}, "--new": {}}, True),
        ({"--dtype": {"choices": ["a"]}}, False),
        ({"--type": {"choices": ["a", "b"]}}, False),
        ({"--dtype": {"choices": ["a", "b"], "default": "a"}}, False),
        ({"--dtype": {"choices": ["a", "b"]}, "--new": {"required": True}}, False),
        ({"--dtype": {"choices": ["a", "b"]}, "new": {}}, False),
    ],
)
def test_a_command_may_only_grow(flags, passes):
    def lines(flags):
        command = (parser := argparse.ArgumentParser()).add_subparsers().add_parser("plan")
        for flag, options in flags.items():
            command.add_argument(flag, **options)
        return command_lines("tool", parser)

    assert (broken(lines({"--dtype": {"choices": ["a", "b"]}}), lines(flags)) == []) == passes
