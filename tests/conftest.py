import gc
import os

# Tests run side by side, and a thread that spins while it waits takes the other test's core.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest
import torch
from hypothesis import HealthCheck, settings

import torchspill
from torchspill.ops import native
from torchspill.ops.toolchain import REFERENCE, supported_instruction_sets

from support import THOROUGH, sampling
from support.kernels import Guards

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure(config):
    config.pluginmanager.register(sampling)


@pytest.fixture(autouse=True)
def _isolated(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def _quick_collections():
    """close() and some tests collect garbage, which is slow over everything that transformers imports."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def manager():
    return torchspill.Manager("256KiB")


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(autouse=True)
def _one_build_cache(tmp_path_factory, monkeypatch, worker_id):
    base = tmp_path_factory.getbasetemp()
    monkeypatch.setenv(
        "TORCHSPILL_CACHE_DIR", str((base if worker_id == "master" else base.parent) / "built")
    )
    monkeypatch.delenv("TORCHSPILL_KERNELS", raising=False)
    native.library_of.cache_clear()
    yield
    native.library_of.cache_clear()


_SETS = supported_instruction_sets()


@pytest.fixture(params=[REFERENCE, *(_SETS if THOROUGH else dict.fromkeys([_SETS[0], _SETS[-1]]))])
def path(request, monkeypatch):
    """Each implementation that this CPU can run, with guard bytes around what kernels write."""
    monkeypatch.setenv("TORCHSPILL_KERNELS", request.param)
    guards = Guards()
    monkeypatch.setattr(native, "new_output", guards.new_output)
    yield request.param
    guards.check()
    assert bool(guards.buffers) == (request.param != REFERENCE), "The other implementation ran."
