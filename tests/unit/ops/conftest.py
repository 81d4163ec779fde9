import pytest

from torchspill.ops import native
from torchspill.ops.toolchain import REFERENCE, supported_instruction_sets

from support.kernels import Guards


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


@pytest.fixture(params=[REFERENCE, *supported_instruction_sets()])
def path(request, monkeypatch):
    """Each implementation that this CPU can run, with guard bytes around what kernels write."""
    monkeypatch.setenv("TORCHSPILL_KERNELS", request.param)
    guards = Guards()
    monkeypatch.setattr(native, "new_output", guards.new_output)
    yield request.param
    guards.check()
    assert bool(guards.buffers) == (request.param != REFERENCE), "The other implementation ran."
