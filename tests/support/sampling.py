"""A pytest plugin that leaves out cases for time, unless THOROUGH is set, and says how many."""

import os
from collections import Counter, defaultdict

import pytest

_LEFT_OUT = pytest.StashKey[dict]()


def _reasons_to_leave_out(items):
    """Of a test marked ``sampled(n)``, every nth diagonal of its table of cases runs."""
    seen, reasons = defaultdict(list), {}
    for item in items:
        marker, diagonal = item.get_closest_marker("sampled"), 0
        for name, value in item.callspec.params.items() if marker else ():
            values = seen[item.function, name]
            values += [] if value in values else [value]
            diagonal += values.index(value)
        if item.get_closest_marker("thorough"):
            reasons[item] = "thorough"
        elif marker and diagonal % marker.args[0]:
            reasons[item] = "sampled"
    return reasons


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    # Chosen before -k and -m apply, so that they do not change the sample, and counted after.
    reasons = {} if os.environ.get("THOROUGH") else _reasons_to_leave_out(items)
    yield
    left_out = [item for item in items if item in reasons]
    items[:] = [item for item in items if item not in reasons]
    config.hook.pytest_deselected(items=left_out)
    config.stash[_LEFT_OUT] = counts = dict(Counter(reasons[item] for item in left_out))
    if hasattr(config, "workeroutput"):
        config.workeroutput["left_out"] = counts


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    """Under xdist only the workers collect, each of them everything. One that crashed has no output."""
    if counts := getattr(node, "workeroutput", {}).get("left_out"):
        node.config.stash[_LEFT_OUT] = counts


def pytest_terminal_summary(terminalreporter, config):
    if counts := Counter(config.stash.get(_LEFT_OUT, {})):
        terminalreporter.write_line(
            f"Cases left out for time: {counts.total()} ({counts['sampled']} by sampled(n), "
            f"{counts['thorough']} marked thorough). Set THOROUGH=1 to run them: make test THOROUGH=1",
            yellow=True,
        )
