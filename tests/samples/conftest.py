import gc
import os
from collections import Counter

os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest

from comparing import Judge, Paged

_tally = Counter()


@pytest.fixture(scope="session")
def _paged():
    gc.freeze()
    return [Paged(), Paged(evicts=False)]


@pytest.fixture
def judge(_paged, record_property):
    """Its counts travel with the report, so that xdist's workers can be added up."""
    judge = Judge(_paged)
    yield judge
    record_property("tally", dict(judge.tally))


def pytest_runtest_logreport(report):
    if report.when == "teardown":
        _tally.update(dict(report.user_properties).get("tally", {}))


def pytest_terminal_summary(terminalreporter):
    counts = ", ".join(f"{count:,} {verdict}" for verdict, count in _tally.most_common())
    terminalreporter.write_line(f"Cases: {counts}.")
    if not os.environ.get("THOROUGH"):
        terminalreporter.write_line("To run every sample in every dtype: make check-samples THOROUGH=1")
