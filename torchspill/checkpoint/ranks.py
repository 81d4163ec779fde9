"""Keeps the ranks in step, so that they all go on or all raise."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from torchspill.errors import TorchspillError

Result = TypeVar("Result")


def _has_peers() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def own_rank() -> int:
    return dist.get_rank() if _has_peers() else 0


def together(work: Callable[[], Result]) -> list[Result]:
    """Every rank's result. If any rank raises, so do all."""
    if not _has_peers():
        return [work()]
    result = error = failure = None
    try:
        result = work()
    except Exception as caught:
        error = caught
        is_ours = isinstance(caught, TorchspillError)
        failure = (type(caught), str(caught)) if is_ours else (TorchspillError, repr(caught))
    reports: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(reports, (result, failure))
    if error is not None:
        raise error
    for rank, (_, failure) in enumerate(reports):
        if failure is not None:
            raise failure[0](f"Rank {rank}: {failure[1]}")
    return [result for result, _ in reports]
