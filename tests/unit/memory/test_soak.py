import subprocess
import sys

from support import ROOT


def test_a_short_soak():
    command = [sys.executable, ROOT / "benchmarks" / "soak.py", "--steps", "100"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    for fault in ("delays", "short transfers", "disk errors\n", "planted exceptions", "by the second thread"):
        assert fault in done.stdout
