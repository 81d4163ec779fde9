"""See "The results differ from a plain run" in docs/troubleshooting.md."""

import torch


def warm_up_mkl():
    """Has MKL detect the CPU on one thread. Two that race to it may get kernels of low accuracy."""
    torch.ones(1).cos()
