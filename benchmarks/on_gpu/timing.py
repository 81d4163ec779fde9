"""Times work that is queued on the device."""

import statistics
import time

from torch import cuda


def now():
    """Once the device has caught up."""
    cuda.synchronize()
    return time.perf_counter()


def seconds_of(run, calls):
    """The median of three batches, after a call to warm up. Within one, Python runs ahead of the device."""
    run()
    times = []
    for _ in range(3):
        start = now()
        for _ in range(calls):
            run()
        times.append((now() - start) / calls)
    return statistics.median(times)
