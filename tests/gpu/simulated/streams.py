"""Streams and events that keep CUDA's promises about order, and no others.

Kernels run when they are called. A copy is put off until something waits for it, or until a random moment, so
copies on different streams finish late and out of order. Freed memory is filled with NaN, as by the next
kernel on its stream. A kernel that is really still running is played by vector clocks: two accesses to the
same bytes, one a write, with no chain of waits between them, are a *fault*.
"""

import ctypes
import random
import threading
from collections import defaultdict, deque

from . import memory

_CHANCE_OF_PROGRESS = 0.02

faults = []
chance = random.Random(0)
_lock = threading.RLock()
_streams = []
# A clock gives, for each stream, how many of its operations are known to come first.
_host_clock = {}
# By allocation and then by stream: the last tick for each (start, stop, writes).
_accesses = defaultdict(dict)


def _merge(clock, other):
    for stream, tick in other.items():
        if tick > clock.get(stream, 0):
            clock[stream] = tick


def _finish(clock):
    for stream, tick in clock.items():
        pending = stream.pending
        while pending and pending[0][0][stream] <= tick:
            its_clock, *copy = pending.popleft()
            _finish(its_clock)
            ctypes.memmove(*copy)


def _catch_up():
    for freed in memory.just_freed():
        _streams[freed.stream].launch("A reuse of freed memory", [(freed.address, freed.nbytes, True)], False)
        ctypes.memset(freed.address, 0xFF, freed.nbytes)
    if chance.random() < _CHANCE_OF_PROGRESS and (busy := [s for s in _streams if s.pending]):
        _finish(chance.choice(chance.choice(busy).pending)[0])


class Event:
    def __init__(self, clock=None):
        self.clock = clock or {}

    def record(self, stream=None):
        self.clock = (stream or current()).record_event().clock

    def wait(self, stream=None):
        (stream or current()).wait_event(self)

    def synchronize(self):
        with _lock:
            _catch_up()
            _finish(self.clock)
            _merge(_host_clock, self.clock)

    def query(self):
        with _lock:
            if any(s.pending and s.pending[0][0][s] <= tick for s, tick in self.clock.items()):
                return False
            self.synchronize()
            return True


class Stream:
    def __init__(self, device=None, priority=0):
        self.cuda_stream = len(_streams)
        self.clock = {}
        self.pending = deque()
        _streams.append(self)

    def record_event(self):
        with _lock:
            return Event(dict(self.clock))

    def wait_event(self, event):
        with _lock:
            _catch_up()
            _merge(self.clock, event.clock)

    def wait_stream(self, other):
        with _lock:
            _catch_up()
            _merge(self.clock, other.clock)

    def synchronize(self):
        with _lock:
            _catch_up()
            self.record_event().synchronize()

    def launch(self, name, ranges, catch_up=True):
        """For a kernel that is about to run. ``ranges`` are (address, nbytes, writes)."""
        with _lock:
            if catch_up:
                _catch_up()
            self._enqueue(name, ranges)
            _finish(self.clock)

    def copy_later(self, target, source, nbytes):
        with _lock:
            _catch_up()
            self._enqueue("A copy", [(target, nbytes, True), (source, nbytes, False)])
            self.pending.append((dict(self.clock), target, source, nbytes))

    def _enqueue(self, name, ranges):
        _merge(self.clock, _host_clock)
        self.clock[self] = tick = self.clock.get(self, 0) + 1
        for start, nbytes, writes in ranges:
            if not (nbytes and (allocation := memory.range_at(start))):
                continue
            by_stream = _accesses[allocation]
            for other, accesses in list(by_stream.items()):
                for (first, last, wrote), when in accesses.items() if other is not self else ():
                    overlaps = first < start + nbytes and start < last
                    if overlaps and (writes or wrote) and when > self.clock.get(other, 0):
                        faults.append(f"{name} races with an access on stream {other.cuda_stream}.")
            by_stream.setdefault(self, {})[start, start + nbytes, writes] = tick


def current():
    """One for the process, as autograd's thread takes the stream of the forward pass."""
    return _streams[memory.state.stream]


def synchronize():
    with _lock:
        for stream in _streams:
            stream.synchronize()
        _accesses.clear()


Stream()
