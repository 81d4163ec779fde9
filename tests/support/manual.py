"""Runs the Python examples of a page of the manual, in order, among the names that they take for granted."""

import re

import torch
from torch import nn

import torchspill

from . import ROOT


def examples_of(page):
    return re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


class MyModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))

    def forward(self, x):
        return self.layers(x)


def common_names():
    model = MyModel()
    return {
        "torch": torch,
        "torchspill": torchspill,
        "MyModel": MyModel,
        "model": model,
        "batch": torch.ones(2, 64),
    }
