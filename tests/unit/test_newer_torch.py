"""A torch that is newer than those tested gets a check, and a message that says what to do."""

import os
import subprocess
import sys

import pytest

PROGRAM = "import torchspill; torchspill.Manager('1MiB'); torchspill.Manager('1MiB')"


@pytest.mark.parametrize(
    ("change", "status", "said"),
    [
        ("pass", 0, "It passed a quick check"),
        ("del torch._C._set_neg", 1, "torch 9.1.0 lacks what torchspill needs"),
        ("torch._C._swap_tensor_impl = None", 1, "failed its check on torch 9.1.0: TypeError"),
    ],
)
@pytest.mark.sampled(3)
def test_it_is_checked(change, status, said, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(f"import torch\ntorch.__version__ = '9.1.0'\n{change}")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    done = subprocess.run([sys.executable, "-c", PROGRAM], env=environment, capture_output=True, text=True)
    assert done.returncode == status and done.stderr.count(said) == 1 and 'install "torch<' in done.stderr
