"""Hugging Face models. transformers is imported only when it is used."""

from torchspill.hf.load import from_pretrained

__all__ = ["from_pretrained"]
