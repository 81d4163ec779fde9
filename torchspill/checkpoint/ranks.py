"""Keeps the ranks in step, so that they all go on or all raise."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from torchspill._ranks import rank_count
from torchspill.errors import TorchspillError

Result = TypeVar("Result")


def together(work: Callable[[], Result]) -> list[Result]:
    """Every rank's result. If any rank raises, so do all."""
    if rank_count() == 1:
        return [work()]
    result = error = failure = None
    try:
        result = work()
    except Exception as caught:
        error = caught
        is_ours = isinstance(caught, TorchspillError)
        failure = (type(caught), str(caught)) if is_ours else (TorchspillError, repr(caught))
    reports: list[Any] = [None] * rank_count()
    dist.all_gather_object(reports, (result, failure))
    if error is not None:
        raise error
    for rank, (_, failure) in enumerate(reports):
        if failure is not None:
            raise failure[0](f"Rank {rank}: {failure[1]}")
    return [result for result, _ in reports]
