"""Counts Python calls, which stand for the host's time and, unlike that, repeat."""

import gc
import sys
from unittest import mock


def python_calls(action):
    """Once it is warm, and with the clocks stopped, since memory is measured by the clock."""
    calls = []
    with mock.patch("time.monotonic", float), mock.patch("time.perf_counter", float):
        for _ in range(3):
            action()
        gc.collect()
        sys.setprofile(lambda frame, event, _: calls.append(frame.f_code) if event == "call" else None)
        try:
            action()
        finally:
            sys.setprofile(None)
    return len(calls)
