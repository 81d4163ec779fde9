"""Times contenders against each other.

They take turns, so that a machine whose speed drifts slows all alike. Weights rotate through more memory than
the cache holds. malloc keeps what is freed, so that nobody pays for page faults.
"""

import contextlib
import ctypes
import functools
import itertools
import statistics
import time

ROTATED_BYTES = 128 << 20
SECONDS_OF_A_TURN = 0.1


def keep_freed_memory():
    for setting, value in ((-1, 2**31 - 1), (-3, 32 << 20)):  # M_TRIM_THRESHOLD and M_MMAP_THRESHOLD.
        ctypes.CDLL(None).mallopt(setting, value)


def race(contenders, turns):
    """Each contender's median milliseconds."""
    samples = {name: [] for name in contenders}
    for turn in range(turns + 1):
        for name, run in contenders.items():
            with getattr(run, "context", contextlib.nullcontext()):
                run()  # Brings its input back into the cache.
                end = time.perf_counter() + SECONDS_OF_A_TURN
                while (start := time.perf_counter()) < end:
                    run()
                    if turn:
                        samples[name].append(time.perf_counter() - start)
    return {name: 1000 * statistics.median(each) for name, each in samples.items()}


def within(context, run):
    """A contender whose turns are taken in ``context``."""
    contender = functools.partial(run)
    contender.context = context
    return contender


def compare(title, ours, peers, most, turns, context=None):
    """Whether each of ours takes at most ``most`` times the best peer's time."""
    times = race(ours | peers | (context or {}), turns)
    best = min(times[name] for name in peers)
    print(f"\n{title} (target: at most {most:.2f} times the best peer's time)")
    for name, milliseconds in times.items():
        ratio = milliseconds / best
        verdict = f"{ratio:8.2f}  {'met' if ratio <= most else 'MISSED'}" if name in ours else ""
        print(f"  {name:<44}{milliseconds:9.3f} ms{verdict}", flush=True)
    return all(times[name] <= most * best for name in ours)


def copies_of(weight):
    return max(ROTATED_BYTES // getattr(weight, "qdata", weight).nbytes, 2)


def rotating(weight, run):
    """``run(copy)``, on one copy of the weight after another."""
    copies = itertools.cycle([weight.clone() for _ in range(copies_of(weight))])
    return lambda: run(next(copies))
