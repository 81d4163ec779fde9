"""Checkpoints in torch.distributed.checkpoint's format. docs/checkpoints.md gives the format."""

from torchspill.checkpoint.load import load_checkpoint
from torchspill.checkpoint.save import save_checkpoint

__all__ = ["load_checkpoint", "save_checkpoint"]
