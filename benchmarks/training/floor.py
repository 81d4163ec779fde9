"""The least time that a paged step could take on this disk."""

from pathlib import Path
from typing import NamedTuple

from torchspill.memory.tiers.folder import default_folder
from torchspill.memory.tiers.speed import measure_speed
from torchspill.memory.tiers.spill_file import SpillFile


class Disk(NamedTuple):
    """In bytes a second."""

    reads: float
    writes: float

    @classmethod
    def measure(cls, spill_dir):
        speed = measure_speed(SpillFile(Path(spill_dir or default_folder())), 4 << 30, seconds=10)
        return cls(speed.reads, speed.writes)

    def __str__(self):
        return f"The disk reads {self.reads / 1e9:.2f} GB/s and writes {self.writes / 1e9:.2f} GB/s."

    def seconds(self, paged, phase=""):
        """For the bytes that a step, or a phase of it, moves."""
        return (
            paged.mean(f"{phase}bytes_read") / self.reads + paged.mean(f"{phase}bytes_written") / self.writes
        )

    def floor(self, paged, plain):
        """The backward pass, and the rest, each take the longer of their compute and their transfers."""
        compute, transfers = plain.mean("backward_seconds"), self.seconds(paged, "backward_")
        return max(compute, transfers) + max(plain.seconds - compute, self.seconds(paged) - transfers)
