"""Stands where ``torch.cuda`` does."""

import contextlib
import sys
from collections import Counter

import torch

from . import streams
from .memory import pinned, range_at, state
from .streams import Event, Stream

__all__ = ["Event", "Stream"]

calls = Counter()
is_capturing = False


def is_available():
    return True


def is_initialized():
    return True


def device_count():
    return 1


def current_device():
    return 0


def set_device(index):
    pass


def get_device_capability(device=None):
    return 9, 0


def device(device):
    return contextlib.nullcontext()


def current_stream(device=None):
    return streams.current()


@contextlib.contextmanager
def stream(chosen):
    before, state.stream = state.stream, chosen.cuda_stream
    try:
        yield
    finally:
        state.stream = before


def is_current_stream_capturing():
    return is_capturing


def synchronize(device=None):
    calls["synchronize"] += 1
    streams.synchronize()


# --- Memory ---


def mem_get_info(device=None):
    return state.capacity - state.used, state.capacity


def get_per_process_memory_fraction(device=None):
    return 1.0


def memory_allocated(device=None):
    return state.used


memory_reserved = memory_allocated


def max_memory_allocated(device=None):
    return state.peak


def reset_peak_memory_stats(device=None):
    state.peak = state.used


def memory_stats_as_nested_dict(device=None):
    counts = {"current": state.used, "peak": state.peak, "allocated": state.turnover}
    return {"allocated_bytes": {"all": counts}, "num_ooms": state.failures}


def cudart():
    return sys.modules[__name__]


def cudaHostRegister(address, nbytes, flags):
    if any(start < address + nbytes and address < start + size for start, size in pinned.items()):
        streams.faults.append("Host memory was pinned twice.")
    pinned[address] = nbytes
    return 0


def cudaHostUnregister(address):
    synchronize()
    del pinned[address]
    return 0


def is_pinned(address, nbytes):
    if (start := range_at(address)) and address + nbytes > start + pinned[start]:
        streams.faults.append("A copy runs past the end of its pinned range.")
    return bool(start)


# --- What torch asks of any device. Random numbers are the CPU's. ---


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def get_rng_state(device=None):
    return torch.get_rng_state()


def set_rng_state(rng_state, device=None):
    torch.set_rng_state(rng_state)


def manual_seed_all(seed):
    pass


def _is_in_bad_fork():
    return False
