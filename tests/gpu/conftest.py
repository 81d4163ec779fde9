"""These tests run on CUDA where there is a GPU, and otherwise on the simulated device."""

import gc
import os

os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # A thread that spins takes another test's core.

import pytest
import torch

import support  # noqa: F401  It warms torch up.
from devices import IS_SIMULATED, forget_faults

# They look inside the simulation.
collect_ignore = [] if IS_SIMULATED else ["test_ordering.py"]


def pytest_report_header():
    return f"device: {'simulated' if IS_SIMULATED else torch.cuda.get_device_name()}"


@pytest.fixture(autouse=True, scope="session")
def _quick_collections():
    gc.collect()
    gc.freeze()  # Collections are slow over everything that transformers imports.


@pytest.fixture(autouse=True)
def _repeatable(request):
    """Otherwise plain PyTorch does not give the same bits twice. Mixtral counts its experts by histc."""
    if not IS_SIMULATED:
        torch.use_deterministic_algorithms(True, warn_only="mixtral" in request.node.name)
        torch.utils.deterministic.fill_uninitialized_memory = False


@pytest.fixture(autouse=True)
def _no_faults():
    torch.manual_seed(0)
    if IS_SIMULATED:
        from simulated import streams

        streams.chance.seed(0)
    yield
    assert not forget_faults()
