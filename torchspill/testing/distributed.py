"""A base class whose pytest methods run once in each rank of a process group."""

import functools
import inspect
import pickle
import unittest
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torchspill._optional import require
from torchspill.testing import ranks
from torchspill.testing.ranks import Job, Outcome


class DistributedTest:
    """Each ``test*`` method of a subclass runs in ``world_size`` new processes, with the process group up.

    Fixtures run once, in pytest's process. Their values, parametrized values and the instance's attributes
    are pickled to each rank.
    """

    #: A list runs each size in turn.
    world_size: int | Sequence[int] = 2
    #: The seconds that the method may take, once the ranks have started.
    timeout: float = 300

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name in dir(cls):  # Those of mixins too.
            method = inspect.getattr_static(cls, name)
            if name.startswith("test") and isinstance(method, staticmethod | classmethod):
                raise TypeError(f"{cls.__name__}.{name} must be an ordinary method, to run on each rank.")
            if name.startswith("test") and inspect.isfunction(method) and not hasattr(method, "on_ranks"):
                setattr(cls, name, _on_ranks(name, method))


def _on_ranks(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def test(self: DistributedTest, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if ranks.in_a_rank:
            return method(self, *args, **kwargs)
        cls = type(self)
        if inspect.iscoroutinefunction(method) or inspect.isgeneratorfunction(method):
            raise TypeError(f"{name} would not run when called. Write it with no async def and no yield.")
        if "<locals>" in cls.__qualname__:
            raise TypeError(f"The ranks cannot import {cls.__qualname__}. Define it outside any function.")
        machinery = vars(unittest.TestCase()) if isinstance(self, unittest.TestCase) else {}
        attributes = {key: value for key, value in vars(self).items() if key not in (*machinery, name)}
        arguments = pickle.dumps((_pickled(attributes), args, _pickled(kwargs), warnings.filters))
        for size in _sizes(self.world_size):
            job = Job(cls.__module__, inspect.getfile(cls), cls.__qualname__, name, arguments, size)
            _conclude(ranks.run(job, self.timeout), size)
        return None

    test.on_ranks = True  # type: ignore[attr-defined]
    return test


def _sizes(world_size: Any) -> list[int]:
    sizes = list(world_size) if isinstance(world_size, Sequence) else [world_size]
    if not sizes or not all(type(size) is int and size > 0 for size in sizes):
        raise ValueError(f"world_size must be a positive int, or a list of them, not {world_size!r}.")
    return sizes


def _pickled(values: dict[str, Any]) -> dict[str, bytes]:
    pickled = {}
    for name, value in values.items():
        try:
            pickled[name] = pickle.dumps(value)
        except Exception as error:
            raise TypeError(
                f"{name!r} cannot be pickled for the ranks ({error}). Make it inside the test instead."
            ) from None
    return pickled


def _conclude(outcomes: list[Outcome], size: int) -> None:
    __tracebackhide__ = True
    pytest = require("pytest", "DistributedTest")
    verdicts = {outcome.verdict for outcome in outcomes}
    if verdicts == {"skipped"}:
        pytest.skip(outcomes[0].text)
    if verdicts == {"xfailed"}:
        pytest.xfail(outcomes[0].text)
    if verdicts != {"passed"}:
        # In order of arrival: the first failure is usually the cause of the others.
        reports = [
            f"Rank {o.rank} of {size} {o.verdict}: {o.text}" for o in outcomes if o.verdict != "passed"
        ]
        pytest.fail("\n\n".join(reports), pytrace=False)
