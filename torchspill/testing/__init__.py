"""For tests that need several processes."""

from torchspill.testing.distributed import DistributedTest

__all__ = ["DistributedTest"]
