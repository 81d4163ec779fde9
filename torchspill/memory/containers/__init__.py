"""Containers that choose which tensor to evict."""

from torchspill.memory.containers.base import BaseSTContainer
from torchspill.memory.containers.heap import HeapSTContainer
from torchspill.memory.containers.queue import QueueSTContainer

__all__ = ["BaseSTContainer", "HeapSTContainer", "QueueSTContainer"]
