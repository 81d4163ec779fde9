"""DistributedTest, from a suite that is somebody else's."""

import subprocess
import sys
from xml.etree import ElementTree

import psutil
import pytest

from torchspill.testing import DistributedTest

SUITE = """
import dataclasses, os, subprocess, sys, time, unittest, warnings
import pytest, torch, torch.distributed as dist
from torchspill.testing import DistributedTest

@dataclasses.dataclass
class Setting:
    value: int

@pytest.fixture
def setting():
    return Setting(7)

class Mixin:
    @pytest.mark.parametrize("word", ["a"])
    def test_passes(self, word, setting, tmp_path):
        size, rank = dist.get_world_size(), dist.get_rank()
        total = torch.ones(1)
        dist.all_reduce(total)
        assert (word, setting, self.prepared, total.item()) == ("a", Setting(7), True, size)
        assert [int(os.environ[name]) for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE")] == [rank, rank, size]
        open(f"ran-{rank}-of-{size}", "x").close()

class TestSizes(Mixin, DistributedTest):
    world_size = [1, 2]

    def setup_method(self):
        self.prepared = True

class TestEndings(DistributedTest):
    timeout = 3

    def test_hangs(self):
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        for pid in (os.getpid(), child.pid):
            open(f"pid-{pid}", "x").close()
        time.sleep(600 * dist.get_rank())

    @pytest.mark.filterwarnings("error")
    def test_fails(self):
        if dist.get_rank() == 1:
            warnings.warn("only here")
        dist.barrier()

    def test_dies(self):
        if dist.get_rank() == 1:
            os._exit(3)

    async def test_never_runs(self):
        pass

    def test_unpicklable(self, request):
        pass

class TestOldStyle(DistributedTest, unittest.TestCase):
    def test_skips(self):
        pytest.skip("not today")
"""


def test_each_ending_reaches_pytest(tmp_path):
    (tmp_path / "test_theirs.py").write_text(SUITE)
    command = [sys.executable, "-m", "pytest", "--import-mode=importlib", "--junit-xml=report.xml"]
    subprocess.run(command, cwd=tmp_path, capture_output=True, timeout=280)
    endings = {
        test.get("name"): " ".join(f"{child.tag}: {child.get('message')} {child.text}" for child in test)
        for test in ElementTree.parse(tmp_path / "report.xml").iter("testcase")
    }
    assert endings["test_passes[a]"] == ""
    assert {path.name for path in tmp_path.glob("ran-*")} == {"ran-0-of-1", "ran-0-of-2", "ran-1-of-2"}
    assert "Rank 1 of 2 timed out" in endings["test_hangs"] and "in test_hangs" in endings["test_hangs"]
    assert (
        "Rank 1 of 2 failed" in endings["test_fails"]
        and 'warnings.warn("only here")' in endings["test_fails"]
    )
    assert "Rank 1 of 2 failed: it exited with code 3" in endings["test_dies"]
    assert endings["test_skips"].startswith("skipped: not today")
    assert "'request' cannot be pickled" in endings["test_unpicklable"]
    assert endings["test_never_runs"].startswith("failure")
    pids = [int(path.name.removeprefix("pid-")) for path in tmp_path.glob("pid-*")]
    assert len(pids) == 4
    assert all(not psutil.pid_exists(pid) or psutil.Process(pid).status() == "zombie" for pid in pids)


def test_a_class_that_ranks_cannot_import_is_refused():
    class Local(DistributedTest):
        def test_nothing(self):
            raise AssertionError

    with pytest.raises(TypeError, match="outside any function"):
        Local().test_nothing()
