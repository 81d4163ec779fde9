"""These tests run on a GPU, or on the stand-in: python tests/gpu/stand_in -m pytest tests/gpu"""

import gc
import os

os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # A thread that spins takes another test's core.

import pytest
import torch

import support  # noqa: F401  It warms torch up.
from devices import IS_STAND_IN, make_repeatable, take_faults

# They look inside the stand-in.
collect_ignore = (
    [] if IS_STAND_IN else ["test_launches.py", "test_ordering.py", "test_stand_in.py", "test_traffic.py"]
)


def pytest_configure():
    if not torch.cuda.is_available():
        raise pytest.UsageError("CUDA found no GPU. `make check-cuda` runs these tests on the stand-in.")


def pytest_report_header():
    return f"torch {torch.__version__} on {torch.cuda.get_device_name()}"


@pytest.fixture(autouse=True, scope="session")
def _quick_collections():
    gc.collect()
    gc.freeze()  # Collections are slow over everything that transformers imports.


@pytest.fixture(autouse=True)
def _repeatable(request):
    make_repeatable(warn_only="mixtral" in request.node.name)  # It counts its experts by histc.
    torch.manual_seed(0)
    if IS_STAND_IN:
        import stand_in

        stand_in.seed(0)


@pytest.fixture(autouse=True)
def _no_faults():
    yield
    assert not take_faults()
