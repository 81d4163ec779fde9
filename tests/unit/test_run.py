"""`torchspill run`, on programs that know nothing of torchspill."""

import json
import os
import signal
import subprocess
import sys

import pytest
import torch

from torchspill.cli import main

from support import assert_same_bits

TRAINING = """
import copy, json, os, subprocess, sys
os.environ["OMP_NUM_THREADS"] = "1"
import torch
from torch import nn

class Data(torch.utils.data.Dataset):
    def __init__(self):
        self.rows = torch.load("data.pt")["rows"]

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return self.rows[index, :128], type(nn.Linear(64, 64).weight).__name__

if __name__ == "__main__":
    torch.manual_seed(0)
    torch.save({"rows": torch.randn(3, 1 << 16)}, "data.pt")
    model = nn.Sequential(*(nn.Linear(128, 128) for _ in range(8)))
    if "WORLD_SIZE" in os.environ:
        torch.distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
    twin, scripted = copy.deepcopy(model), torch.jit.load("scripted.pt")
    optimizer, workers = torch.optim.AdamW(model.parameters()), []
    for lap in range(2):
        for rows, kinds in torch.utils.data.DataLoader(Data(), num_workers=1):
            (model(rows) + twin(rows) + scripted(rows)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            workers += kinds
        name = f"{sys.argv[1]}{os.environ.get('RANK', '')}.pt"
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, name)
        with open(name, "rb") as file:
            state = torch.load(file)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
    groups = model.parameters(), twin.parameters(), state["model"].values()
    kinds = [type(next(iter(group))).__name__ for group in groups]
    child = subprocess.getoutput(f"{sys.executable} -c 'import sys; print(\\"torch\\" in sys.modules)'")
    print(json.dumps([sys.argv[2:], kinds, sorted(set(workers)), child.strip(), torch.get_num_threads()]))
    sys.exit(0 if "WORLD_SIZE" in os.environ else 3)
"""
RUN = [sys.executable, "-m", "torchspill", "run"]


@pytest.fixture
def start(tmp_path):
    (tmp_path / "train.py").write_text(TRAINING)
    torch.jit.save(torch.jit.script(torch.nn.Linear(128, 128)), tmp_path / "scripted.pt")
    options = {"cwd": tmp_path, "text": True, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return lambda *command, **more: subprocess.Popen(command, env=os.environ | more, **options)


def test_a_script_is_paged_and_gives_its_plain_bits(start, tmp_path):
    words = ["--budget", "-m", "--", "a b", "--re"]
    plain = start(sys.executable, "train.py", "plain", *words)
    assert "torchspill" not in plain.communicate()[1]
    paged = start(*RUN, "--budget=256KiB", "--report", "--timeline", "t.html", "train.py", "paged", *words)
    output, errors = paged.communicate()
    assert (paged.returncode, plain.returncode) == (3, 3), errors
    kinds = ["PagedParameter", "PagedParameter", "PagedTensor"]
    assert json.loads(output) == [words, kinds, ["Parameter"], "False", 1]
    assert errors.count("of a 256 KiB budget") == 1 and "read 0 B" not in errors
    assert errors.count("UserWarning: The parameter") == 1 and "TorchScript holds it" in errors
    assert "<svg" in (tmp_path / "t.html").read_text()
    assert_same_bits(*(torch.load(tmp_path / name) for name in ("paged.pt", "plain.pt")))


@pytest.mark.thorough
def test_each_rank_of_a_launcher_has_a_budget(start, tmp_path):
    (tmp_path / "train.py").write_text(
        TRAINING.replace('"data.pt"', 'f"data{os.environ["RANK"]}.pt"'.replace('["RANK"]', "['RANK']"))
    )
    launch = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "train.py"]
    start(
        sys.executable, "-m", "torch.distributed.run", *launch, "plain", GLOO_SOCKET_IFNAME="lo"
    ).communicate()
    options = ["--budget", "cpu=256KiB,disk=1GB", "--report", "--timeline=t.html"]
    _, errors = start(*RUN, *options, "torchrun", *launch, "paged", GLOO_SOCKET_IFNAME="lo").communicate()
    assert errors.count("of a 256 KiB budget") == 2 and "torchspill, rank 1" in errors, errors
    assert (tmp_path / "t.html").exists() and (tmp_path / "t-1.html").exists()
    assert_same_bits(*(torch.load(tmp_path / name) for name in ("paged1.pt", "plain1.pt")))


def test_a_module_gets_its_signals_and_its_own_sitecustomize(start, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("WORD = 'own'")
    waiting = (
        "import sitecustomize, sys, time; print(sitecustomize.WORD, __name__, *sys.argv[1:], flush=True)"
    )
    (tmp_path / "waits.py").write_text(f"{waiting}; time.sleep(60)")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    process = start(*RUN, "-m", "waits", "--report", "--", "x", PYTHONPATH=path)
    assert process.stdout.readline() == "own __main__ --report -- x\n"
    process.terminate()
    assert process.communicate()[1] == "" and process.returncode == -signal.SIGTERM


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ([], "Give a script"),
        (["--budget", "8G", "a.py"], "ambiguous"),
        (["--budget", "gpu=1GiB", "a.py"], "tier 'gpu'"),
        (["--eviction", "stack", "a.py"], "'stack'"),
        (["--timeline", "/no/such/t.html", "a.py"], "folder that exists"),
    ],
)
def test_a_bad_option_stops_it_before_it_starts(words, said, capsys):
    assert main(["run", *words]) == 1
    assert said in capsys.readouterr().err
