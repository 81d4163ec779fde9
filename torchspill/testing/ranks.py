"""Starts the processes of one distributed test, hears how each ended, and leaves none running."""

import contextlib
import faulthandler
import functools
import importlib.util
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
import traceback
import unittest
import warnings
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
import torch.multiprocessing

from torchspill.accelerator import get_accelerator

_SECONDS_TO_START = 300.0
# After a failure, for the other ranks to report theirs.
_SECONDS_OF_GRACE = 1.0
_STARTED = "started"

in_a_rank = False


class Job(NamedTuple):
    module: str
    file: str
    class_name: str
    method: str
    # Unpickled only after the module is imported, as it may define their classes.
    arguments: bytes
    world_size: int


class Outcome(NamedTuple):
    rank: int
    verdict: str
    text: str = ""


def run(job: Job, timeout: float) -> list[Outcome]:
    context = torch.multiprocessing.get_context("spawn")
    processes: dict[Connection, Any] = {}
    with tempfile.TemporaryDirectory(prefix="torchspill-ranks-") as folder:
        try:
            for rank in range(job.world_size):
                ours, theirs = context.Pipe()
                process = context.Process(target=_main, args=(job, rank, folder, theirs), name=str(rank))
                process.start()
                processes[ours] = process
                theirs.close()
            return _listen(processes, timeout, Path(folder))
        finally:
            for connection, process in processes.items():
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)  # With whatever it has started.
                process.kill()
                process.join()
                connection.close()


def _listen(processes: dict[Connection, Any], timeout: float, folder: Path) -> list[Outcome]:
    outcomes: list[Outcome] = []
    running, starting = dict(processes), len(processes)
    deadline, failed = time.monotonic() + _SECONDS_TO_START, False
    while running and (ready := wait(list(running), max(deadline - time.monotonic(), 0))):
        for connection in cast(list[Connection], ready):
            process = running[connection]
            try:
                outcome = connection.recv()
            except (EOFError, ConnectionError):
                process.join(_SECONDS_OF_GRACE)
                outcome = Outcome(int(process.name), "failed", f"it exited with code {process.exitcode}.")
            if outcome.verdict == _STARTED:
                starting -= 1
                deadline = deadline if starting or failed else time.monotonic() + timeout
                continue
            outcomes.append(outcome)
            del running[connection]
            if outcome.verdict == "failed" and not failed:
                deadline, failed = time.monotonic() + _SECONDS_OF_GRACE, True
    if not failed:
        limit = _SECONDS_TO_START if starting else timeout
        for process in running.values():
            text = f"after {limit:g} s it was still at\n{_stacks_of(process, folder)}"
            outcomes.append(Outcome(int(process.name), "timed out", text))
    return outcomes


def _stacks_of(process: Any, folder: Path) -> str:
    path = folder / f"stacks-{process.name}"
    if not path.exists():
        return "its imports."
    with contextlib.suppress(ProcessLookupError):
        os.kill(process.pid, signal.SIGUSR2)
    time.sleep(0.2)
    return path.read_text(errors="replace")


def _main(job: Job, rank: int, folder: str, parent: Connection) -> None:
    global in_a_rank
    in_a_rank = True
    os.setpgid(0, 0)
    threading.Thread(target=_die_with, args=(parent,), daemon=True).start()
    faulthandler.register(signal.SIGUSR2, os.open(f"{folder}/stacks-{rank}", os.O_WRONLY | os.O_CREAT))
    try:
        _join_group(rank, job.world_size, folder)
        test = _load(job)
        parent.send(Outcome(rank, _STARTED))
        test()
        outcome = Outcome(rank, "passed")
    except BaseException as error:
        outcome = _outcome_of(error, rank)
    sys.stdout.flush()
    sys.stderr.flush()
    parent.send(outcome)
    # Leaving now would break the connections of ranks that are still receiving.
    threading.Event().wait()


def _die_with(parent: Connection) -> None:
    parent.poll(None)  # It never sends, so this is its end.
    os.killpg(0, signal.SIGKILL)


def _join_group(rank: int, size: int, folder: str) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(max(torch.get_num_threads() // size, 1))
    accelerator, backend = get_accelerator(), "gloo"
    # NCCL refuses two ranks on one device.
    if accelerator.device_name() != "cpu" and accelerator.device_count() >= size:
        torch.accelerator.set_device_index(rank)
        backend = f"cpu:gloo,{accelerator.device_name()}:{accelerator.communication_backend_name()}"
    dist.init_process_group(backend, init_method=f"file://{folder}/store", rank=rank, world_size=size)


def _load(job: Job) -> Any:
    # By its file, since pytest may have imported it under a name that nothing else could.
    module = sys.modules.get(job.module)
    if module is None:
        spec = importlib.util.spec_from_file_location(job.module, job.file)
        assert spec is not None and spec.loader is not None
        module = sys.modules[job.module] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    instance = cast(Any, functools.reduce(getattr, job.class_name.split("."), module))()
    attributes, args, kwargs, filters = pickle.loads(job.arguments)
    warnings.resetwarnings()
    warnings.filters[:] = filters  # type: ignore[index]
    vars(instance).update({name: pickle.loads(value) for name, value in attributes.items()})
    kwargs = {name: pickle.loads(value) for name, value in kwargs.items()}
    return functools.partial(getattr(instance, job.method), *args, **kwargs)


def _outcome_of(error: BaseException, rank: int) -> Outcome:
    pytest = sys.modules.get("pytest")
    if isinstance(error, unittest.SkipTest) or (pytest and isinstance(error, pytest.skip.Exception)):
        return Outcome(rank, "skipped", str(error))
    if pytest and isinstance(error, pytest.xfail.Exception):
        return Outcome(rank, "xfailed", str(error))
    return Outcome(rank, "failed", "\n" + "".join(traceback.format_exception(error)))
