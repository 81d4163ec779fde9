import re
import subprocess
import sys
from pathlib import Path

import torch

from torchspill import ops
from torchspill.cli import main


def test_doctor_on_a_new_machine_builds_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHSPILL_CACHE_DIR", str(tmp_path / "cache"))
    command = [Path(sys.executable).with_name("torchspill"), "doctor", "--spill-dir", tmp_path / "spill"]
    said = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert torch.__version__ in said and re.search(r"file system +\w+.*\n.*reads [\d.]+ GB/s", said)
    assert len(re.findall(r"(utils|rms_norm|quantized_linear|ggml) +not built", said)) == 4
    assert [path.name for path in tmp_path.rglob("*")] == ["spill"]


def test_what_build_leaves_serves_without_a_compiler(capsys, monkeypatch):
    libraries = 6 + (ops.GGMLBuilder().instruction_set != "portable")  # That has no ggml_int8.
    assert main(["build"]) == 0
    assert [Path(line.partition(": ")[2]).is_file() for line in capsys.readouterr().out.splitlines()] == [
        True
    ] * libraries
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert main(["doctor"]) == 0
    assert len(re.findall(r"\w +built\n", capsys.readouterr().out)) == libraries


def test_failures_are_reported_and_set_the_status(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHSPILL_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CXX", "false")
    assert main(["build", "--instruction-set", "all"]) == 1
    assert "Cannot build the rms_norm op" in capsys.readouterr().err
    assert main(["doctor", "--spill-dir", "/proc/none"]) == 1
    assert re.search(
        r"(?s)PROBLEM +Cannot write in the spill folder /proc/none.*rms_norm", capsys.readouterr().out
    )
