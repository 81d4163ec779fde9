"""Measures what is left of the tuning once the merged weights are rounded."""

import math
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from torchspill.errors import OperandError


@dataclass(frozen=True, kw_only=True)
class MergeReport:
    """What ``save_merged`` did. The tuning is the change to all the weights, taken as one vector."""

    path: Path
    #: The format or dtype of each saved tensor that the tuning changed.
    formats: dict[str, str]
    #: How far the saved weights moved in the tuning's direction, as a share of the tuning. 1 is all the way.
    kept: float
    #: The distance from the saved weights to the exact ones, as a share of the tuning. 0 is exact.
    error: float

    def __str__(self) -> str:
        if not self.formats:
            return f"Saved {self.path}. No adapter changed a weight."
        formats = ", ".join(sorted(set(self.formats.values())))
        return (
            f"Saved {self.path}. Rounding {len(self.formats)} tuned tensors to {formats} kept "
            f"{self.kept:.1%} of the tuning, with an error of {self.error:.1%} of its size."
        )


class Rounding:
    def __init__(self) -> None:
        self._formats: dict[str, str] = {}
        self._tuning = self._along = self._error = 0.0

    def add(self, name: str, format: str, original: Tensor, exact: Tensor, saved: Tensor) -> None:
        """Takes a piece of a tensor."""
        tuning, error = (exact - original).reshape(-1), (saved - exact).reshape(-1)
        if not (tuning.sum() + error.sum()).isfinite():
            _check_finite(name, format, original, exact, saved)
            tuning, error = (each.nan_to_num(0, 0, 0) for each in (tuning, error))  # A mask may hold -inf.
        if size := float(tuning @ tuning):
            self._formats[name] = format
        self._tuning += size
        self._along += float(tuning @ error)
        self._error += float(error @ error)

    def report(self, path: Path) -> MergeReport:
        if not self._tuning:
            return MergeReport(path=path, formats=self._formats, kept=1.0, error=0.0)
        kept, error = 1 + self._along / self._tuning, math.sqrt(self._error / self._tuning)
        return MergeReport(path=path, formats=self._formats, kept=kept, error=error)


def _check_finite(name: str, format: str, original: Tensor, exact: Tensor, saved: Tensor) -> None:
    if (original.isfinite() & ~saved.isfinite()).any():
        cause = f"too large for {format}. Choose a wider one"
        if not exact.isfinite().all():
            cause = "NaN or infinite. Load the adapter from before the training diverged"
        raise OperandError(f"Nothing was saved, as merged values of {name!r} are {cause}.")
