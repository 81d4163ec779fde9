"""Hugging Face models. transformers is imported only when it is used."""

from torchspill.hf.chunked_loss import use_chunked_loss
from torchspill.hf.load import from_pretrained
from torchspill.hf.merging.save import save_merged

__all__ = ["from_pretrained", "save_merged", "use_chunked_loss"]
