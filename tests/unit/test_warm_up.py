"""Both sides of each comparison have MKL detect the CPU on one thread, and torchspill itself does not.

The race is too rare to test. But until the detection, MKL takes the CPU's type from a variable, and 9 is
what a thread that loses the race reads. So the variable does harm in just those processes that are at risk.
"""

import re
import subprocess
import sys

import pytest
import torch

from support import ROOT, WARM_UP, python, result_of
from support.manual import examples_of

has_the_race = pytest.mark.skipif(
    "Math Kernel Library Version 2024" not in torch.__config__.show()
    or torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"),
    reason="The probe knows only MKL 2024, and selects its AVX2 kernels.",
)
PROBE = """
import json, os, torch

def results(cpu_type):
    reader, writer = os.pipe()
    if not os.fork():
        os.environ.update({"MKL_VML_DEBUG_CPU_TYPE": cpu_type} if cpu_type else {})
        values = [torch.linspace(0.01, 0.99, 64, dtype=dtype) for dtype in (torch.float32, torch.float64)]
        names = "acos asin atan cos erf erfc erfinv exp log log10 log2 sin sqrt tan tanh".split()
        os.write(writer, b"".join(getattr(x, name)().numpy().tobytes() for x in values for name in names))
        os._exit(0)
    assert os.wait()[1] == 0
    return os.read(reader, 1 << 16)

def is_at_risk():
    return results("9") != results(None)
"""


@has_the_race
def test_importing_the_support_warms_up_and_importing_torchspill_does_not():
    program = f"""{PROBE}
import torchspill
before = is_at_risk()
import support
print(json.dumps([before, is_at_risk()]))
"""
    process = subprocess.Popen([sys.executable, "-c", program], cwd=ROOT / "tests", stdout=subprocess.PIPE)
    assert result_of(process) == [True, False]


@has_the_race
def test_a_program_that_a_test_starts_is_warm():
    assert result_of(python(PROBE + "print(json.dumps(is_at_risk()))")) is False


def test_each_rank_imports_the_support():
    """A rank imports its test's file, and no conftest. The harness's own tests compare nothing."""
    paths = [*ROOT.glob("tests/dist/test_*.py"), ROOT / "tests/conftest.py", ROOT / "tests/gpu/conftest.py"]
    without = [
        path.name for path in paths if not re.search(r"^(from|import) support", path.read_text(), re.M)
    ]
    assert without == ["test_harness.py"]


def test_the_examples_the_benchmarks_and_the_manual_have_the_same_line():
    paths = [*ROOT.glob("examples/*.py"), ROOT / "benchmarks" / "warm_up.py"]
    assert len(paths) > 1 and not [path.name for path in paths if WARM_UP not in path.read_text()]
    assert any(WARM_UP in example for example in examples_of("docs/troubleshooting.md"))
