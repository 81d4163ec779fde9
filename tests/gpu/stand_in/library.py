"""Loads the library that the launcher built. The types mirror those in runtime/state.h."""

import ctypes
import enum
import os
from ctypes import POINTER, c_bool, c_char_p, c_double, c_int, c_int64, c_size_t, c_uint, c_void_p


class Card(ctypes.Structure):
    __slots__ = ()  # So that a misspelt field is an error.
    _fields_ = (
        *((name, c_int64) for name in ("devices", "memory_bytes", "most_registered_bytes")),
        *((name, c_double) for name in ("link_gb_per_s", "memory_gb_per_s", "tflop_per_s")),
    )


_CALLS = (
    *("events_created", "blocking_events_created", "timing_events_created", "event_records", "event_queries"),
    *("stream_waits", "capture_queries", "memory_queries", "launches"),
    *("stream_synchronizes", "device_synchronizes", "event_synchronizes"),
)
_TRAFFIC = (
    *("uploads", "downloads", "pageable_uploads", "pageable_downloads", "device_copies", "memsets"),
    *("registers", "unregisters", "allocations", "frees"),
)
COUNTS = (*_CALLS, *(name for kind in _TRAFFIC for name in (kind, f"{kind}_bytes")))


class Mode(enum.IntEnum):
    VALUES = 1
    TIMING = 2


WaitFilter = ctypes.CFUNCTYPE(c_bool)

if "STAND_IN_LIBRARY" not in os.environ:
    raise ImportError("Start Python through the launcher: python tests/gpu/stand_in ARGS...")
# It keeps the interpreter's lock, as none of these calls waits.
_library = ctypes.PyDLL(os.environ["STAND_IN_LIBRARY"])


def _function(name, result, *arguments):
    return ctypes.PYFUNCTYPE(result, *arguments)((name, _library))


card = _function("stand_in_card", POINTER(Card))().contents
counts = _function("stand_in_counts", POINTER(c_int64 * len(COUNTS)))().contents
FIRST_ADDRESS = _function("stand_in_first_address", c_size_t)()
SPAN = _function("stand_in_span", c_size_t)()

set_mode = _function("stand_in_set_mode", None, c_int64)
set_listing = _function("stand_in_set_listing", None, c_bool)
set_in_op = _function("stand_in_set_in_op", None, c_bool)
set_capturing = _function("stand_in_set_capturing", None, c_void_p, c_bool)
filter_waits = _function("stand_in_filter_waits", None, WaitFilter)
take_launches = _function("stand_in_take_launches", c_char_p)
take_faults = _function("stand_in_take_faults", c_char_p)
used_bytes = _function("stand_in_used_bytes", c_int64)
registered_bytes = _function("stand_in_registered_bytes", c_int64)
seed = _function("stand_in_seed", None, c_uint)
now = _function("stand_in_now", c_double)
hold_host = _function("stand_in_hold_host", None, c_double)
begin_kernel = _function("stand_in_begin_kernel", c_bool, c_void_p, c_char_p, c_void_p, c_size_t)
list_kernel = _function("stand_in_list_kernel", None, c_char_p)
allocate = _function("cudaMalloc", c_int, POINTER(c_void_p), c_size_t)
free = _function("cudaFree", c_int, c_void_p)
