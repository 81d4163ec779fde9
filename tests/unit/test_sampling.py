"""A run of the tests says what it left out."""

import os
import shutil
import subprocess
import sys

import pytest

from support import sampling

SUITE = """
import pytest

@pytest.mark.parametrize("row", range(3))
@pytest.mark.parametrize("column", range(3))
@pytest.mark.sampled(3)
def test_table(row, column):
    assert row + column < 5

@pytest.mark.thorough
def test_slow():
    pass

def test_quick():
    pass
"""
SAID = "Cases left out for time: {} ({} by sampled(n), {} marked thorough). Set THOROUGH=1 to run them"


@pytest.mark.parametrize(
    ("options", "thorough", "passed", "left_out"),
    [
        ([], "", 4, (7, 6, 1)),
        (["-p", "xdist.plugin", "--numprocesses", "2"], "", 4, (7, 6, 1)),
        (["-k", "slow or quick"], "", 1, (1, 0, 1)),
        (["-k", "quick"], "", 1, None),
        ([], "1", 11, None),
    ],
)
def test_the_summary_counts_what_was_left_out(options, thorough, passed, left_out, tmp_path):
    shutil.copy(sampling.__file__, tmp_path / "conftest.py")
    (tmp_path / "test_suite.py").write_text(SUITE)
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers =\n  sampled\n  thorough\n")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    environment |= {"THOROUGH": thorough, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-q", *options]
    output = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert output.splitlines()[-1].startswith(f"{passed} passed")
    assert output.count("left out") == bool(left_out)
    assert not left_out or SAID.format(*left_out) in output


def test_this_run_has_the_plugin(pytestconfig):
    assert pytestconfig.pluginmanager.is_registered(sampling)
